"""The layer's calling conventions, its gradients with default settings, and its errors."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from sklearn.kernel_ridge import KernelRidge

import torchksos as ks
from torchksos.solvers import CvxpyLayersSolver
from torchksos.solvers.newton import Point

UNIT = ks.Box(0, 1)
Layer = ks.ShapeConstrainedRegression


def wavy(*shape, inputs=1):
    x = torch.rand(*shape, inputs, dtype=torch.float64)
    return x, x.sum(-1) + 0.4 * (8 * x[..., 0]).sin() + 0.1 * torch.randn(shape, dtype=x.dtype)


@pytest.mark.parametrize("inputs", [1, 2, 6])
def test_without_constraints_it_is_kernel_ridge_regression(inputs):
    (x, y), weights = wavy(60, inputs=inputs), torch.rand(60, dtype=torch.float64)
    fit = Layer(kernel=ks.Gaussian(0.4), ridge=1e-3, intercept=False)(x, y, weights)
    peer = KernelRidge(alpha=1e-3, kernel="rbf", gamma=0.5 / 0.4**2)
    peer.fit(x.numpy(), y.numpy(), (weights / weights.sum()).numpy())
    query = torch.rand(20, inputs, dtype=torch.float64)
    np.testing.assert_allclose(fit(query).detach(), peer.predict(query.numpy()), atol=1e-5)


def test_auto_shares_the_work():
    layer = Layer([ks.Increasing(0)], domain=UNIT)
    assert layer(*wavy(200)).status.solver == "cvxpylayers"
    assert layer(*wavy(64, 30)).status.solver == "torch"
    assert layer(*wavy(100, inputs=2)).status.solver == "torch"


@pytest.mark.parametrize("kernel", [ks.Gaussian, ks.Matern])
@pytest.mark.parametrize("inputs", [1, 2])
def test_each_problem_gets_the_answer_it_would_get_alone(inputs, kernel, device):
    if kernel is ks.Matern and inputs == 2:
        kernel = ks.Polynomial
    x, y = (tensor.to(device) for tensor in wavy(2, 2, 30, inputs=inputs))
    y = y * torch.tensor([[1.0, -1e3], [1e-3, 5]], device=device)[..., None]
    mask, lower = torch.rand(2, 2, 30, device=device) < 0.8, y.median(-1)[0]
    layer = Layer([ks.Increasing(0)], kernel=kernel(), domain=UNIT).to(device)
    fit = layer(x, y.where(mask, torch.nan), mask=mask, constraints=[ks.Bounded(lower)])
    assert fit.certify().holds
    for i in np.ndindex(2, 2):
        alone = layer(x[i][mask[i]], y[i][mask[i]], constraints=[ks.Bounded(lower[i])])
        torch.testing.assert_close(fit(x)[i], alone(x[i]), rtol=0, atol=1e-5 * y[i].std().item())


def test_equal_sizes_decide_no_meaning():
    x, y = wavy(3, 3, inputs=3)
    layer = Layer([ks.Increasing(0)], kernel=ks.Gaussian(1.5), domain=UNIT, ridge=1e-2)
    fit = layer(x, y)
    assert fit(x).shape == fit(x[0]).shape == (3, 3)
    assert fit(x[0, 0]).shape == (3,)
    torch.testing.assert_close(fit(x)[1], layer(x[1], y[1])(x[1]), atol=1e-5, rtol=0)
    torch.testing.assert_close(layer(x[0], y)(x[0])[1], layer(x[0], y[1])(x[0]), atol=1e-5, rtol=0)
    vector = Layer([ks.Increasing(0)], outputs=3, kernel=ks.Gaussian(1.5), domain=UNIT, ridge=1e-2)
    torch.testing.assert_close(
        vector(x[0], y)(x[0])[:, 1], layer(x[0], y[:, 1])(x[0]), atol=2e-2, rtol=0
    )


def test_tables_arrays_and_lists_agree():
    x, y = wavy(30, inputs=2)
    layer = Layer([ks.Increasing(1)])
    expected = layer(x, y)(x)
    table = pd.DataFrame(x.numpy(), columns=["a", "b"])
    torch.testing.assert_close(layer(table, pd.Series(y.numpy()))(table), expected)
    torch.testing.assert_close(layer(x.tolist(), y.numpy())(x.numpy()[::-1]).flip(0), expected)
    for dtype in (">f8", np.longdouble):
        torch.testing.assert_close(layer(x.numpy().astype(dtype), y)(x), expected)
    torch.testing.assert_close(layer(x, y, weights=0 * y + 1e-310)(x), expected)


def test_a_table_is_queried_by_the_names_of_its_columns():
    x, y = wavy(30, inputs=2)
    table = pd.DataFrame(x.numpy(), columns=["a", "b"])
    fit, shuffled = Layer([ks.Increasing(1)])(table, y), table.assign(y=y.numpy())[["y", "b", "a"]]
    assert fit(shuffled).equal(fit(x))
    assert fit.derivative(shuffled, (0, 1)).equal(fit.derivative(x, (0, 1)))


def test_only_a_batch_of_fits_can_be_listed():
    layer = Layer([ks.Increasing()], domain=UNIT)
    assert [fit.batch_shape for fit in layer(*wavy(3, 20))] == [()] * 3
    with pytest.raises(TypeError, match="not a batch"):
        list(layer(*wavy(20)))


def test_a_functional_transform_of_a_solve_names_the_remedy():
    x, y = wavy(20)
    with pytest.raises(ks.UnsupportedError, match="leading axes"):
        torch.func.grad(lambda y: Layer([ks.Increasing()])(x, y)(x).sum())(y)


@pytest.mark.parametrize(
    ("solver", "kernel", "inputs"),
    [
        ("cvxpylayers", ks.Gaussian, 1),
        (CvxpyLayersSolver("diffcp"), ks.Gaussian, 1),
        *(("torch", kernel, 1) for kernel in (ks.Gaussian, ks.Matern, ks.Cauchy, ks.Exponential)),
        ("torch", ks.Laplace, 1),
        ("torch", ks.Gaussian, 2),
        ("torch", ks.Additive, 2),
    ],
)
def test_gradients_with_the_default_ridge_and_no_frozen_plan(solver, kernel, inputs, device):
    x, y = wavy(40, inputs=inputs)
    given = [0.02 + 0.96 * x, y, 0.5 + torch.rand(40), torch.rand(9, inputs), y.quantile(0.2)]
    given = [tensor.to(device, torch.float64).requires_grad_() for tensor in given]
    shapes = [] if kernel is ks.Laplace else [ks.Increasing(0)]
    domain = ks.Box([0] * inputs, [1] * inputs)
    layer = Layer(shapes, kernel=kernel(), domain=domain, solver=solver).to(device)

    def loss():
        x, y, weights, query, lower = given
        fit = layer(x, y, weights, constraints=[ks.Bounded(lower)])
        return fit(query).sin().sum() + fit.objective

    leaves = [*given, *layer.parameters()]
    for leaf, gradient in zip(leaves, torch.autograd.grad(loss(), leaves)):
        direction, sides = gradient.sign() + 0.3 * torch.randn_like(leaf), []
        with torch.no_grad():
            for step in (1e-5, -2e-5, 1e-5):
                leaf += step * direction
                sides.append(loss().item() if len(sides) < 2 else None)
        expected = (sides[0] - sides[1]) / 2e-5
        assert (gradient * direction).sum().item() == pytest.approx(expected, rel=1e-3, abs=2e-6)


@pytest.mark.parametrize("solver", ["cvxpylayers", "torch"])
@pytest.mark.parametrize("slope", [-1.0, 0.0, 1.0])
def test_gradients_when_the_fit_is_constant_or_free(slope, solver):
    x = torch.linspace(0, 1, 30, dtype=torch.float64)
    y = (slope * x).requires_grad_()
    layer = Layer([ks.Increasing()], solver=solver)
    layer(x, y)(x).mean().backward()
    assert all(parameter.grad.isfinite().all() for parameter in layer.parameters())
    torch.testing.assert_close(y.grad, torch.full_like(y, 1 / 30), rtol=1e-3, atol=0)


def test_a_bound_given_as_a_parameter_is_trained():
    bound = torch.nn.Parameter(torch.tensor(0.8))
    layer = Layer([ks.Bounded(upper=bound)], learn=False)
    assert list(layer.parameters()) == [bound]
    x, y = wavy(40)
    layer(x, y).objective.backward()
    assert bound.grad < 0


def test_many_rows_are_taken_in_chunks_with_the_same_gradient():
    x, y = wavy(50)
    gradients = []
    for repeats in (1, 6000):
        layer = Layer([ks.Increasing()], kernel=ks.Gaussian(0.2), ridge=1e-3, solver="torch")
        layer(x.repeat(repeats, 1), y.repeat(repeats))(x).square().sum().backward()
        gradients.append(torch.stack([parameter.grad for parameter in layer.parameters()]))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=0)


@pytest.mark.parametrize("solver", ["auto", "cvxpylayers", "torch"])
def test_contradictions_are_named_with_their_batch_element(solver):
    shapes = [ks.Convex(), ks.Increasing(), ks.Interpolates([0, 1], [[0, 1], [1, 0], [0, 2]])]
    with pytest.raises(ks.InfeasibleError, match=r"meets Increasing\(\) and Interp.*element 1"):
        Layer(shapes, solver=solver)(*wavy(20))


@pytest.mark.parametrize(
    "shapes",
    [
        [ks.Bounded(1, 0)],
        [ks.Bounded(upper=-1), ks.NonNegative(region=ks.Box(0.3, 0.31))],
        [ks.Interpolates([0.5, 0.5], [0, 1])],
        [ks.Increasing(min_slope=2), ks.Bounded(0, 1)],
    ],
)
def test_contradictions_are_infeasible(shapes):
    with pytest.raises(ks.InfeasibleError, match=type(shapes[0]).__name__):
        Layer(shapes, domain=UNIT)(*wavy(20))


def test_no_unchecked_answer_is_returned(monkeypatch):
    x, y = wavy(40)
    expected = Layer([ks.Increasing()], solver="torch")(x, y)(x)
    active_set, interior_point = (
        CvxpyLayersSolver.call_active_set,
        CvxpyLayersSolver.call_interior_point,
    )

    def zero_active_set(self, program):
        v, duals, converged = active_set(self, program)
        return 0 * v, 0 * duals, converged

    def zero_interior_point(self, program):
        point = interior_point(self, program)
        return Point(0 * point.z, tuple((0 * state[0],) for state in point.states))

    monkeypatch.setattr(CvxpyLayersSolver, "call_active_set", zero_active_set)
    monkeypatch.setattr(CvxpyLayersSolver, "call_interior_point", zero_interior_point)
    torch.testing.assert_close(Layer([ks.Increasing()])(x, y)(x), expected, atol=1e-6, rtol=0)
    for solver in (CvxpyLayersSolver(max_iterations=3), ks.TorchSolver(max_iterations=0)):
        with pytest.raises(ks.SolverError):
            Layer([ks.Increasing()], solver=solver)(x, y)


X, Y = torch.rand(10), torch.rand(10)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": X.where(X.min() < X, torch.nan), "y": Y}, "x holds NaN.*mask="),
        ({"x": X, "y": Y / 0}, "y holds NaN, infinite"),
        ({"x": X, "y": np.ma.masked_greater(Y.numpy(), Y.median())}, "y holds.*masked"),
        ({"x": X, "y": 1e200 * Y.double()}, "rescale it"),
        ({"x": X, "y": 1e-100 * Y.double()}, "rescale it"),
        ({"x": 1e60 * X.double(), "y": Y}, "rescale x"),
        ({"x": 1e-60 * X.double(), "y": Y}, "rescale x"),
        ({"x": X, "y": pd.date_range("2020", periods=10, tz="UTC").to_series()}, "dates"),
        ({"x": X.to_sparse(), "y": Y}, "to_dense"),
        ({"x": scipy.sparse.csr_array(X[:, None].numpy()), "y": Y}, "toarray"),
        ({"x": X, "y": Y[:9]}, r"x has the shape \(10,\) and y \(9,\)"),
        ({"x": X, "y": Y[:, None]}, "Drop the last axis of y"),
        ({"x": X, "y": Y[:, None].expand(10, 2)}, "outputs=Q"),
        ({"x": X.expand(3, 10), "y": Y.expand(3, 10)}, "unsqueeze"),
        ({"x": X[:0], "y": Y[:0]}, "no data"),
        ({"x": X, "y": Y, "weights": -Y}, "negative"),
        ({"x": X, "y": Y, "weights": Y[:3]}, "one entry per row"),
        ({"x": X, "y": Y, "mask": Y < 0}, "No row counts"),
        ({"x": X.expand(2, 10)[..., None], "y": Y}, "domain="),
        ({"x": X.clone().requires_grad_(), "y": Y}, "domain="),
        ({"x": X, "y": Y, "domain": ks.Box([0, 0], [1, 1])}, "2 inputs, but x has 1"),
        ({"x": torch.rand(10, 2), "y": Y}, "input="),
        ({"x": X, "y": Y.expand(3, 10), "constraints": ks.Bounded(torch.zeros(2))}, "broadcast"),
        ({"x": X}, "both x and y"),
        ({"x": ["a"] * 10, "y": Y}, "only numbers"),
        ({}, "domain="),
    ],
)
def test_bad_input_is_explained(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Layer([ks.Increasing()])(**arguments)


@pytest.mark.parametrize(
    "options",
    [
        {"constraints": [ks.Increasing]},
        {"kernel": "gaussian"},
        {"domain": (0, 1)},
        {"ridge": -1},
        {"solver": "fast"},
        {"outside": "wrap"},
        {"on_failure": "ignore"},
        {"outputs": 0},
    ],
)
def test_bad_options_are_named(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options)).rstrip("s")):
        Layer(**options)


@pytest.mark.parametrize(
    ("options", "shape", "remedy"),
    [
        ({}, (20, 5), "Additive.*Sampled"),
        ({"kernel": ks.Gaussian(1e-4)}, (20, 1), "Widen the bandwidth"),
        ({"kernel": ks.Gaussian(0.02)}, (20, 3), "Widen the bandwidth"),
        ({"kernel": ks.Matern(2.5, 1e-4)}, (20, 1), "widen"),
        ({"method": ks.SOC(cells=10**8)}, (20, 2), "fewer cells"),
        ({"kernel": ks.Additive()}, (20, 400), "fewer groups"),
        ({"loss": ks.Pinball([0.2, 0.8]), "solver": "cvxpylayers"}, (20_000, 1), "solver='torch'"),
        ({"domain": UNIT}, (50_000, 20, 3), "Split the batch"),
    ],
)
def test_sizes_past_the_limits_are_refused(options, shape, remedy):
    with pytest.raises(ks.TooLargeError, match=remedy):
        Layer([ks.Increasing(0)], **options)(torch.rand(shape), torch.rand(shape[:-1]))
