"""The KSoS method against the paper's formulation in plain cvxpy, and central differences."""

import pickle

import cvxpy as cp
import numpy as np
import pytest
import torch

import torchksos as ks
from torchksos.planning.base import Settings

UNIT = ks.Box(0, 1)
SOLVERS = ["torch", "cvxpylayers"]


def sample_curve(sample_count=20, device="cpu"):
    x = torch.rand(sample_count, dtype=torch.float64)
    return x.to(device), (x + torch.sin(7 * x) / 2 + 0.1 * torch.randn_like(x)).to(device)


def create_layer(constraints, method, **options):
    options = {"domain": UNIT, "solver": "torch", **options}
    return ks.ShapeConstrainedRegression(constraints, method=method, **options)


def compute_gram(x, z, width):
    return np.exp(-((x[:, None] - z[None]) ** 2).sum(-1) / (2 * width**2))


def compute_transform(centres, width):
    """The map from sections at the centres to orthonormal features."""
    values, vectors = np.linalg.eigh(compute_gram(centres, centres, width))
    kept = values > 1e-12
    return vectors[:, kept] / np.sqrt(values[kept])


def solve_increasing_with_cvxpy(x, y, points, square_width, penalty=0.0, bound=None, margin=0.0):
    x, y, centres = x.numpy()[:, None], y.numpy(), np.linspace(-0.2, 1.2, 40)[:, None]
    transform = compute_transform(centres, 0.2)
    slopes = compute_gram(points, centres, 0.2) * (centres.T - points) / 0.2**2
    root = np.linalg.cholesky(compute_gram(points, points, square_width))
    w, b = cp.Variable(transform.shape[1]), cp.Variable()
    operator = cp.Variable((len(points),) * 2, PSD=True)
    cost = cp.sum_squares(compute_gram(x, centres, 0.2) @ transform @ w + b - y) / len(y)
    cost += 1e-3 * cp.sum_squares(w) + penalty * cp.trace(operator)
    constraints = [slopes @ transform @ w == margin + cp.diag(root @ operator @ root.T)]
    constraints += [] if bound is None else [cp.trace(operator) <= bound]
    return cp.Problem(cp.Minimize(cost), constraints).solve(cp.CLARABEL), np.trace(operator.value)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize(
    ("penalty", "bound", "margin"),
    [(1e-3, None, 0.0), (1e-3, None, 0.2), (0.0, 1.0, 0.0), (1e-3, 1.0, 0.05), (0.0, None, 0.0)],
)
def test_objective_matches_plain_cvxpy(penalty, bound, margin, solver, device):
    x, y = sample_curve(device=device)
    method = ks.KSoS(12, ks.Gaussian(0.1), penalty, trace_bound=bound, margin=margin)
    fit = create_layer(
        [ks.Increasing()], method, kernel=ks.Gaussian(0.2), ridge=1e-3, solver=solver
    )(x, y)
    points = np.linspace(0, 1, 12)[:, None]
    objective, trace = solve_increasing_with_cvxpy(
        x.cpu(), y.cpu(), points, 0.1, penalty, bound, margin
    )
    assert fit.status.solver == solver
    assert fit.objective.item() == pytest.approx(objective, rel=1e-4)
    (squares,) = fit.squares
    if penalty or bound:
        assert squares.trace.item() == pytest.approx(trace, rel=1e-3)
    torch.testing.assert_close(
        squares(squares.points) + margin, fit.derivative(squares.points), atol=1e-4, rtol=0
    )


def test_joint_convexity_matches_plain_cvxpy(device):
    x = torch.rand(30, 2, dtype=torch.float64)
    y = (2 * x - 1).square().sum(1) + torch.sin(6 * x[:, 0]) / 2
    box = ks.Box([0, 0], [1, 1])
    method = ks.KSoS(9, ks.Gaussian(0.4), 1e-4)
    options = {"kernel": ks.Gaussian(0.6), "ridge": 1e-4, "domain": box}
    fit = create_layer([ks.Convex()], method, **options)(x.to(device), y.to(device))

    points, centres = box.points(9).numpy(), ks.Box([-0.3] * 2, [1.3] * 2).points(144).numpy()
    transform, gaps = compute_transform(centres, 0.6), (points[:, None] - centres) / 0.6**2
    root = np.linalg.cholesky(compute_gram(points, points, 0.4))
    w, b, operator = cp.Variable(transform.shape[1]), cp.Variable(), cp.Variable((18, 18), PSD=True)
    constraints = []
    for i, j in ((0, 0), (0, 1), (1, 1)):
        second = compute_gram(points, centres, 0.6) * (
            gaps[..., i] * gaps[..., j] - (i == j) / 0.6**2
        )
        part = operator[9 * i : 9 * i + 9, 9 * j : 9 * j + 9]
        constraints.append(second @ transform @ w == cp.diag(root @ part @ root.T))
    cost = (
        cp.sum_squares(compute_gram(x.numpy(), centres, 0.6) @ transform @ w + b - y.numpy()) / 30
    )
    cost += 1e-4 * (cp.sum_squares(w) + cp.trace(operator))
    expected = cp.Problem(cp.Minimize(cost), constraints).solve(cp.CLARABEL)
    assert fit.objective.item() == pytest.approx(expected, rel=1e-4)
    (squares,) = fit.squares
    mixed = fit.derivative(squares.points, (1, 1))
    torch.testing.assert_close(squares(squares.points)[:, 0, 1], mixed, atol=1e-4, rtol=0)
    assert torch.linalg.eigvalsh(squares(3 * x)).min() > -1e-12


def compute_derivatives(function, size=1e-4):
    shift = torch.zeros((), dtype=torch.float64, requires_grad=True)
    (gradient,) = torch.autograd.grad(function(shift), shift)
    with torch.no_grad():
        return gradient.item(), (function(shift + size) - function(shift - size)).item() / (
            2 * size
        )


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("varied", ["bandwidth", "square", "ridge", "penalty", "x", "y", "margin"])
def test_gradient_matches_central_differences(varied, solver, device):
    x, y = sample_curve(device=device)
    direction = torch.randn_like(x)

    def compute_loss(shift):
        def perturb(name, value):
            return value * (1 + shift * (name == varied))

        kernel = ks.Gaussian(perturb("square", 0.12))
        method = ks.KSoS(14, kernel, perturb("penalty", 1e-3), margin=perturb("margin", 0.1))
        options = {
            "kernel": ks.Gaussian(perturb("bandwidth", 0.2)),
            "ridge": perturb("ridge", 1e-3),
        }
        fit = create_layer([ks.Increasing()], method, solver=solver, **options)(
            x + (perturb("x", 1) - 1) * direction / 10, y + (perturb("y", 1) - 1) * direction
        )
        return fit(x).sin().sum() + fit.squares[0](x).mean() + fit.objective

    gradient, expected = compute_derivatives(compute_loss)
    assert gradient == pytest.approx(expected, rel=1e-3)


def create_field_layer(points, solver="torch"):
    box = ks.Box([0, 0], [1, 1])
    constraints = [ks.Invariant(box), ks.Interpolates([[0.0, 0.0]], [[0.0, 0.0]])]
    options = {"outputs": 2, "kernel": ks.Gaussian(1.0), "intercept": False, "domain": box}
    return create_layer(constraints, ks.KSoS(points), solver=solver, **options)


def sample_field():
    x = torch.rand(5, 2, dtype=torch.float64)
    return x, x * (1 - x - x.flip(1) * x.new_tensor([0.2, 0.4])) + 0.01 * torch.randn_like(x)


def compute_parameter_gradients(model, x, y):
    """Each parameter's gradient, and its central difference."""
    fit = model(x, y)
    fit(x).sin().sum().backward()
    for parameter in model.parameters():
        values = []
        for step in (1e-3, -2e-3):
            parameter.data += step
            values.append(model(x, y, plan=fit.plan)(x).sin().sum().item())
        parameter.data += 1e-3
        yield parameter.grad.sum().item(), (values[0] - values[1]) / 2e-3


@pytest.mark.parametrize("solver", SOLVERS)
def test_default_gradients_on_the_papers_field(solver):
    for gradient, expected in compute_parameter_gradients(
        create_field_layer(88, solver), *sample_field()
    ):
        assert gradient == pytest.approx(expected, rel=1e-3, abs=1e-7)


@pytest.mark.parametrize(
    ("method", "loss"),
    [(ks.KSoS(), None), (ks.KSoS(30, trace_bound=2.0), None), (ks.KSoS(30), ks.Huber(0.1))],
)
def test_default_gradients(method, loss):
    model = create_layer([ks.Increasing()], method, loss=loss)
    for gradient, expected in compute_parameter_gradients(model, *sample_curve(40)):
        assert gradient == pytest.approx(expected, rel=1e-3, abs=1e-6)


@pytest.mark.parametrize("kernel", [ks.Gaussian(), ks.Matern(2.5)])
def test_pivoted_equalities_match_the_full_program(kernel):
    x, y = sample_curve(40)
    model = create_layer([ks.Increasing(), ks.Bounded(upper=0.8)], ks.KSoS(150), kernel=kernel)
    fit = model(x, y)
    settings = Settings(points=(tuple(range(150)),) * 2)
    full_fit = model(x, y, plan=ks.Plan(fit.plan.centres, ((settings,),)))
    assert len(fit.squares[0].centres) < len(full_fit.squares[0].centres) == 150
    assert fit.objective.item() == pytest.approx(full_fit.objective.item(), rel=1e-4)
    assert fit.derivative(fit.squares[0].points).min() > -1e-5


def test_a_thousand_points_need_few_equalities():
    fit = create_field_layer(1000)(*sample_field())
    assert [len(squares.points) for squares in fit.squares] == [250] * 4
    assert all(len(squares.centres) < 100 for squares in fit.squares)
    assert fit(fit.squares[0].points)[:, 0].min() > -1e-6


@pytest.mark.parametrize("copies", [2, 5])
def test_repeated_points_change_nothing(copies):
    x, y, points = *sample_curve(), torch.linspace(0, 1, 10)
    expected_fit, repeated_fit = (
        create_layer([ks.Increasing()], ks.KSoS(p))(x, y) for p in (points, points.repeat(copies))
    )
    torch.testing.assert_close(repeated_fit(x), expected_fit(x), atol=1e-4, rtol=0)


def test_defaults_are_scale_invariant():
    x, y = sample_curve()
    expected_fit = create_layer([ks.Concave()], ks.KSoS(40))(x, y)
    scaled = create_layer([ks.Concave()], ks.KSoS(40), domain=ks.Box(1e9, 1e9 + 1e6))(
        1e9 + 1e6 * x, 1e-7 * y
    )
    torch.testing.assert_close(1e7 * scaled(1e9 + 1e6 * x), expected_fit(x), atol=1e-5, rtol=0)


def test_batch_matches_single_problems(device):
    x, y = sample_curve(device=device)
    model = create_layer([ks.Increasing()], ks.KSoS(30), loss=ks.Pinball([0.3, 0.7]))
    fit = model(x, torch.stack([y, 5 * y.flip(0)]))
    single = model(x, 5 * y.flip(0))
    torch.testing.assert_close(fit(x)[1], single(x), atol=1e-5, rtol=0)
    torch.testing.assert_close(fit[1].squares[0](x), single.squares[0](x), atol=1e-4, rtol=0)
    copied = pickle.loads(pickle.dumps(fit.detach()))
    torch.testing.assert_close(copied.squares[0](x), fit.squares[0](x))


def test_fill_distance_and_sigma():
    fit = create_layer([ks.Increasing()], ks.KSoS(11), kernel=ks.Gaussian(0.2))(*sample_curve())
    (squares,) = fit.squares
    assert squares.fill_distance == pytest.approx(0.05, rel=1e-3)
    # For a Gaussian, ‖∂ⁿ k(·, x)‖² = (2n - 1)!! / σ²ⁿ, and φ has half the bandwidth.
    first_order_bound = 3**0.5 / 0.2**2 * fit.norm * 0.05
    second_order_bound = (
        486 * (15**0.5 / 0.2**3 * fit.norm + 4 * 3 / 0.1**4 * squares.trace) * 0.05**2
    )
    assert squares.sigma().item() == pytest.approx(first_order_bound.item(), rel=1e-2)
    assert squares.sigma(2).item() == pytest.approx(second_order_bound.item(), rel=1e-2)
    assert fit.derivative(torch.linspace(0, 1, 2000)).min() >= -squares.sigma()


@pytest.mark.parametrize(
    ("constraints", "options", "message"),
    [
        ([ks.Bounded(lower=1.0), ks.Bounded(upper=0.0)], {}, "Bounded"),
        ([ks.Bounded(0.0, 1.0)], {"margin": 0.6}, "margin=0.6"),
        ([ks.Increasing(), ks.Interpolates([0, 1], [0, 1])], {"trace_bound": 0.5}, "trace_bound"),
    ],
)
def test_infeasible_programs_name_their_cause(constraints, options, message):
    with pytest.raises(ks.InfeasibleError, match=message):
        create_layer(constraints, ks.KSoS(20, **options))(*sample_curve())


def test_invalid_input_raises():
    with pytest.raises(ks.TooLargeError, match="5,000 points"):
        ks.KSoS(10**5)
    with pytest.raises(ks.TooLargeError, match="equalities"):
        create_layer([ks.NonNegative()], ks.KSoS(1600, ks.Laplace()))(*sample_curve())
    with pytest.raises(ks.TooLargeError, match="Split the batch"):
        create_layer([ks.NonNegative()], ks.KSoS(200, ks.Laplace()))(
            sample_curve()[0], torch.randn(500, 20)
        )
    with pytest.raises(ValueError, match="trace_bound"):
        ks.KSoS(trace_bound=0)
    with pytest.raises(TypeError, match="one scalar kernel"):
        ks.KSoS(kernel=ks.Gaussian() + ks.Laplace())
