"""What a call costs, which solver answers it, and the inputs that stress the core."""

import multiprocessing
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from gradient_cases import FAMILIES, compare_gradient
from test_solvers import random_program
from torch.utils._python_dispatch import TorchDispatchMode

import torchksos as ks
from torchksos.solvers import base, central_path, cvxpy_layers, cvxpy_model, normal_matrix
from torchksos.solvers import torch_solver as torch_solver_module

Layer = ks.ShapeConstrainedRegression
HOST_READS = ("_local_scalar_dense", "item", "is_nonzero", "nonzero", "equal", "_unique2")


class OperationCounter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        self.counts[function.overloadpacket.__name__] += 1
        return function(*arguments, **(options or {}))

    def count_host_reads(self):
        return sum(self.counts[name] for name in HOST_READS)


def draw_samples(*shape, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.rand(shape[-1], generator=generator, dtype=torch.float64)
    noise = 0.1 * torch.randn(shape, generator=generator, dtype=torch.float64)
    return x, x + 0.3 * (9 * x).sin() + noise


def raise_if_called(*arguments, **options):
    raise AssertionError("This solver must not run.")


def test_a_warm_step_runs_through_cvxpylayers_alone_in_few_operations(monkeypatch):
    monkeypatch.setattr(torch_solver_module.TorchSolver, "run", raise_if_called)
    monkeypatch.setattr(cvxpy_layers, "run_interior_point", raise_if_called)
    layer, (x, y) = Layer([ks.Increasing()]), draw_samples(200)
    layer(x, y)(x).square().mean().backward()
    with OperationCounter() as counter:
        fit = layer(x, y)
        fit(x).square().mean().backward()
    assert (fit.status.solver, fit.status.rounds) == ("cvxpylayers", 1)
    assert fit.derivative(torch.linspace(0.1, 0.9, 2001)).min() < 1e-3
    assert counter.counts.total() <= 800 and counter.count_host_reads() <= 20


@pytest.mark.parametrize("kind", ["orthant", "lorentz", "pinball", "huber", "equality"])
def test_an_asynchronous_iteration_reads_nothing_back(kind):
    program = random_program(kind)
    newton = central_path.initialise_iterate(program)
    newton.synchronous = False
    progress = central_path.initialise_progress(newton)
    with OperationCounter() as counter:
        for _ in range(40):
            progress = central_path.take_step(
                newton, *central_path.assess_iterate(newton, progress)
            )
    assert counter.count_host_reads() == 0 and progress.converged.all()
    torch.testing.assert_close(newton.z, ks.TorchSolver().solve(program).z, atol=1e-6, rtol=0)


def test_an_engine_failure_falls_back_to_the_torch_solver(monkeypatch):
    layer, (x, y) = Layer([ks.Increasing()]), draw_samples(80)
    expected = layer(x, y)(x)

    def return_wrong_answer(rows):
        return np.ones(rows.shape[1] - 1), np.zeros(len(rows)), True

    def return_nan(key, data):
        return torch.full((key[0],), torch.nan), torch.full((key[1][0].rows,), torch.nan)

    monkeypatch.setattr(cvxpy_model, "call_least_distance_layer", return_wrong_answer)
    monkeypatch.setattr(cvxpy_model, "call_conic_layer", return_nan)
    fit = layer(x, y)
    assert fit.certify().holds
    torch.testing.assert_close(fit(x), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("loss", [ks.Squared(), ks.Pinball(0.3)])
def test_the_torch_solver_never_calls_cvxpylayers(loss, monkeypatch):
    monkeypatch.setattr(cvxpy_layers.CvxpyLayersSolver, "run", raise_if_called)
    x, y = draw_samples(60)
    assert 0 <= Layer([ks.Increasing()], loss=loss, solver="torch")(x, y).gap < 1e-2
    with pytest.raises(ks.InfeasibleError):
        Layer([ks.Bounded(lower=2.0), ks.Interpolates(0.5, 0.0)], solver="torch")(x, y)


def test_diffcp_receives_the_tolerance():
    program = random_program("lorentz")
    expected = ks.TorchSolver().solve(program).z
    loose, tight = (
        (ks.CvxpyLayersSolver("diffcp", tolerance).call_interior_point(program).z - expected).abs()
        for tolerance in (1e-1, 1e-10)
    )
    assert tight.max() < 1e-4 < loose.max()


@pytest.mark.parametrize("name", ["increasing", "convex"])
def test_the_bandwidth_gradient_follows_the_exact_problem(name):
    gradients, secants = np.array([compare_gradient(FAMILIES[name], s) for s in range(40)]).T
    assert np.median(np.abs(gradients / secants - 1)) < 0.05
    assert (gradients * secants < 0).sum() <= 1


def fit_seed(seed):
    x, y = draw_samples(60, seed=seed)
    loss = ks.Huber(0.2) if seed % 4 == 0 else None
    return Layer([ks.Increasing()], loss=loss)(x, y)(x).detach().numpy()


def test_threads_get_the_answers_of_serial_calls():
    expected = list(map(fit_seed, range(24)))
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_allclose(list(pool.map(fit_seed, range(24))), expected, atol=1e-7)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_solves_after_its_parent():
    expected = list(map(fit_seed, range(2)))
    with multiprocessing.get_context("fork").Pool(1, torch.set_num_threads, (1,)) as pool:
        actual = pool.map_async(fit_seed, range(2)).get(timeout=60)
    np.testing.assert_allclose(actual, expected, atol=1e-7)


@pytest.mark.parametrize("offset", [1e9, -1e12])
def test_the_slope_is_non_negative_on_a_domain_far_from_zero(offset):
    x, y = draw_samples(100)
    fit = Layer([ks.Increasing()], domain=ks.Box(offset, offset + 1))(offset + x, y)
    grid = (offset + torch.linspace(0, 1, 20001, dtype=torch.float64)).unique()
    assert fit.certify().holds and fit.derivative(grid).min() > -1e-9
    expected = Layer([ks.Increasing()], domain=ks.Box(0, 1))(x, y)(x)
    torch.testing.assert_close(fit(offset + x), expected, atol=2e-3, rtol=0)


def test_uncoupled_outputs_keep_their_own_scales(device):
    x, y = (tensor.to(device) for tensor in draw_samples(150, 80))
    scales = torch.logspace(-6, 6, 150, dtype=torch.float64, device=device)
    options = {"kernel": ks.Gaussian(0.2), "ridge": 1e-3}
    fit = Layer([ks.Increasing()], outputs=150, **options)(x, y.T * scales)
    for output in (0, 70, 149):
        expected = Layer([ks.Increasing()], **options)(x, y[output])(x)
        torch.testing.assert_close(fit(x)[:, output] / scales[output], expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize("point_count", [14, 20, 60])
def test_dense_interpolation_points_are_met(point_count):
    x, y = draw_samples(200)
    points = torch.linspace(0, 1, point_count, dtype=torch.float64)
    values = (points + 0.1).sqrt()
    fit = Layer([ks.Increasing(), ks.Interpolates(points, values)])(x, y)
    torch.testing.assert_close(fit(points), values, atol=1e-8, rtol=0)
    assert fit.certify().holds and fit(torch.linspace(0, 1, 4001).double()).diff().min() > -1e-10


def test_banded_and_dense_newton_systems_give_the_same_quantiles(monkeypatch):
    x, y = draw_samples(100)
    layer = Layer([ks.Increasing()], loss=ks.Pinball(np.linspace(0.05, 0.95, 19)))
    select = normal_matrix.select_normal_matrix
    kinds = []

    def record_kind(*arguments):
        kinds.append(matrix := select(*arguments))
        return matrix

    monkeypatch.setattr("torchksos.solvers.newton.select_normal_matrix", record_kind)
    banded = layer(x, y)(x)
    monkeypatch.setattr(normal_matrix, "MIN_BANDED_SIZE", 10**9)
    torch.testing.assert_close(banded, layer(x, y)(x), atol=1e-5, rtol=0)
    assert type(kinds[0]) is not type(kinds[-1])


@pytest.mark.parametrize("loss", [ks.Squared(), ks.Huber(0.1)])
def test_chunks_change_neither_values_nor_gradients(loss, monkeypatch, device):
    x, y = (tensor.to(device) for tensor in draw_samples(7, 40))
    layer, y = Layer([ks.Increasing()], loss=loss).to(device), y.requires_grad_()

    def compute_values_and_gradient():
        values = layer(x, y)(x)
        return values, torch.autograd.grad(values.square().sum(), y)[0]

    expected = compute_values_and_gradient()
    monkeypatch.setattr(base, "MAX_CHUNK_ENTRIES", 300)
    torch.testing.assert_close(compute_values_and_gradient(), expected, atol=1e-5, rtol=0)
