"""GlobalMinimum and minimise against plain cvxpy, known minima and central differences."""

import cvxpy as cp
import numpy as np
import pytest
import scipy.optimize
import torch

import torchksos as ks


def bowl(x):
    a, b = x[..., 0], x[..., 1]
    return (a - 0.3) ** 2 + 2 * (b + 0.2) ** 2 + 0.3 * torch.sin(3 * a) * torch.cos(2 * b)


def himmelblau(x):
    a, b = x[..., 0], x[..., 1]
    return (a**2 + b - 11) ** 2 + (a + b**2 - 7) ** 2


def camel(x):
    a, b = x[..., 0], x[..., 1]
    return (4 - 2.1 * a**2 + a**4 / 3) * a**2 + a * b + (4 * b**2 - 4) * b**2


def rastrigin(x):
    return (10 + x.square() - 10 * (2 * torch.pi * x).cos()).sum(-1)


def refine_minimiser(function, start):
    result = scipy.optimize.minimize(lambda p: function(torch.tensor(p)).item(), start, tol=1e-10)
    return torch.tensor(result.x)


def draw_samples(count):
    return 2 * torch.rand(count, 2, dtype=torch.float64) - 1


@pytest.mark.parametrize("solver", ["torch", "cvxpylayers"])
@pytest.mark.parametrize("kernel", [ks.Gaussian(0.5), ks.Laplace(1.0)])
def test_value_matches_plain_cvxpy(kernel, solver, device):
    x = draw_samples(16)
    values = bowl(x) + 1
    result = ks.GlobalMinimum(kernel, 0.03, solver=solver)(x.to(device), values.to(device))
    distances = torch.cdist(x, x).numpy()
    gram = np.exp(-distances) if isinstance(kernel, ks.Laplace) else np.exp(-2 * distances**2)
    root, c, operator = np.linalg.cholesky(gram), cp.Variable(), cp.Variable((16, 16), PSD=True)
    constraint = values.numpy() - c == cp.diag(root @ operator @ root.T)
    objective = cp.Problem(cp.Maximize(c - 0.03 * cp.trace(operator)), [constraint]).solve(
        cp.CLARABEL
    )
    assert result.status.solver == solver
    assert result.value.item() == pytest.approx(c.value, rel=1e-4)
    assert (result.value - 0.03 * result.excess.trace).item() == pytest.approx(objective, rel=1e-5)
    assert result.weights.sum().item() == pytest.approx(1)


@pytest.mark.parametrize("solver", ["torch", "cvxpylayers"])
@pytest.mark.parametrize("kernel_type", [ks.Gaussian, ks.Laplace])
@pytest.mark.parametrize("varied", ["bandwidth", "penalty", "x", "values"])
def test_gradient_matches_central_differences(varied, kernel_type, solver):
    x, direction = draw_samples(16), draw_samples(16)

    def compute_loss(shift):
        shifts = {
            name: shift * (name == varied) for name in ("bandwidth", "penalty", "x", "values")
        }
        kernel = kernel_type(0.7 + shifts["bandwidth"] if varied == "bandwidth" else None)
        layer = ks.GlobalMinimum(kernel, 0.3 * (1 + shifts["penalty"]), solver=solver)
        result = layer(x + shifts["x"] * direction, bowl(x) + shifts["values"] * direction[:, 0])
        return result.value + result.point[0] + 2 * result.point[1]

    shift = torch.zeros((), dtype=torch.float64, requires_grad=True)
    (gradient,) = torch.autograd.grad(compute_loss(shift), shift)
    expected = (compute_loss(shift + 2e-4) - compute_loss(shift - 2e-4)) / 4e-4
    assert gradient.item() == pytest.approx(expected.item(), rel=1e-3)


@pytest.mark.parametrize("case", ["default", "wide", "repeated", "float32"])
def test_minimiser_is_far_nearer_than_the_best_sample(case):
    x, expected_point = draw_samples(200), refine_minimiser(bowl, [0.0, 0.0])
    x = {"repeated": torch.cat([x[:150], x[:50]]), "float32": x.float()}.get(case, x)
    result = ks.GlobalMinimum(ks.Gaussian(1.0 if case == "wide" else None))(x, bowl(x))
    assert result.point.dtype == result.value.dtype == x.dtype
    assert (result.point - expected_point).norm() < (
        x[bowl(x).argmin()] - expected_point
    ).norm() / 10
    assert result.value.item() == pytest.approx(bowl(expected_point).item(), abs=1e-3)


@pytest.mark.parametrize(
    ("function", "box", "expected_minimum"),
    [(himmelblau, ks.Box([-5, -5], [5, 5]), 0.0), (camel, ks.Box([-2, -1], [2, 1]), -1.031628)],
)
def test_point_is_one_of_tied_minima(function, box, expected_minimum):
    x = box.points(196)  # a symmetric grid, on which the camel's two minima tie exactly
    point = ks.GlobalMinimum()(x, function(x)).point.detach()
    nearest = refine_minimiser(function, point.numpy())
    assert function(nearest).item() == pytest.approx(expected_minimum, abs=1e-5)
    assert (point - nearest).norm() < 1e-2
    laplace_point = ks.GlobalMinimum(ks.Laplace())(x, function(x)).point.detach()
    assert function(refine_minimiser(function, laplace_point.numpy())).item() == pytest.approx(
        expected_minimum, abs=1e-5
    )


@pytest.mark.parametrize("kernel", [ks.Gaussian(), ks.Laplace()])
def test_dual_newton_matches_the_primal_dual_solver(kernel, device, monkeypatch):
    x = draw_samples(100).to(device).requires_grad_()

    def compute_results(solver):
        result = ks.GlobalMinimum(kernel, solver=solver)(x, bowl(x))
        return (
            result.value,
            result.point,
            *torch.autograd.grad(result.value + result.point.sum(), x),
        )

    general = compute_results(ks.TorchSolver(max_iterations=100))
    monkeypatch.setattr(ks.TorchSolver, "run", None)
    for actual, expected in zip(compute_results("auto"), general):
        torch.testing.assert_close(
            actual, expected, atol=1e-3 * expected.abs().max().item(), rtol=0
        )


def test_minimum_on_the_boundary_stays_in_the_box():
    x = ks.Box([0, 0], [1, 1]).points(49)
    point = ks.GlobalMinimum()(x, x[:, 0] + (x[:, 1] - 0.4).square()).point
    assert point.min() >= -1e-12
    torch.testing.assert_close(point, x.new_tensor([0.0, 0.4]), atol=2e-2, rtol=0)


def test_batches_and_units(device):
    x = draw_samples(30).to(device)
    single = ks.GlobalMinimum()(x, bowl(x))
    batched = ks.GlobalMinimum()(
        torch.stack([x, 1e4 * x + 7]), torch.stack([bowl(x), bowl(x) / 50 - 3])
    )
    torch.testing.assert_close(batched.value, torch.stack([single.value, single.value / 50 - 3]))
    torch.testing.assert_close(
        batched.point, torch.stack([single.point, 1e4 * single.point + 7]), atol=0, rtol=1e-5
    )
    assert ks.GlobalMinimum()(x, bowl(x).expand(2, 3, -1)).point.shape == (2, 3, 2)


@pytest.mark.parametrize(
    ("x", "values"), [([0.5], [2.0]), ([0.0, 1.0, 1.0], [3.0, 2.0, 9.0]), ([0, 1, 2], [2, 2, 2])]
)
def test_degenerate_samples(x, values):
    result = ks.GlobalMinimum()(x, values)
    assert result.value.item() == pytest.approx(2, abs=1e-3)
    assert min(x) - 1e-12 <= result.point.item() <= max(x) + 1e-12


def test_minimise_refines_by_restarts():
    calls = []
    box = ks.Box([-2, -1], [2, 1])
    result = ks.minimise(lambda p: calls.append(p) or camel(p).item(), box, samples=60, rounds=2)
    assert result.value == pytest.approx(-1.0316285, abs=1e-6)
    assert result.evaluations == len(calls) == 122
    assert box.contains(torch.stack(calls)).all()
    assert ks.minimise(camel, box, samples=60, rounds=2, vectorised=True).value == pytest.approx(
        result.value
    )


def test_minimise_follows_a_curved_valley_with_a_fixed_input():
    def rosenbrock(x):
        return 100 * (x[:, 2] - x[:, 0] ** 2) ** 2 + (x[:, 1] - x[:, 0]) ** 2

    result = ks.minimise(rosenbrock, ks.Box([-2, 1, -2], [2, 1, 2]), rounds=2, vectorised=True)
    torch.testing.assert_close(result.point, torch.ones(3).double(), atol=1e-4, rtol=0)


def test_minimise_reaches_a_minimum_on_the_boundary():
    def function(x):
        return x[:, 0] - x[:, 1] + (x[:, 2] - 0.4).square()

    result = ks.minimise(function, ks.Box([0] * 3, 1), samples=40, rounds=1, vectorised=True)
    assert result.value == pytest.approx(-1, abs=1e-4)


def test_undersampled_function_gets_a_narrow_bandwidth_in_any_batch(device):
    x = ks.Box([-4, -4], [6, 6]).points(120).to(device)
    values = torch.stack([rastrigin(x), bowl(x / 5)])
    result = ks.GlobalMinimum()(x, values)
    assert abs(result.value[0]) < values[0].std()
    torch.testing.assert_close(result.value[1], ks.GlobalMinimum()(x, values[1]).value)


def test_implausible_value_raises_or_is_masked():
    x = ks.Box([-4, -4], [6, 6]).points(120)
    with pytest.raises(ks.EstimateError, match="Narrow the bandwidth"):
        ks.GlobalMinimum(ks.Gaussian(3.0))(x, rastrigin(x))
    result = ks.GlobalMinimum(ks.Gaussian(3.0), on_failure="mask")(x, rastrigin(x))
    assert not result.ok
    assert result.value == rastrigin(x).min()
    assert result.point.equal(x[rastrigin(x).argmin()])


def test_invalid_input_raises():
    with pytest.raises(ks.TooLargeError, match="1,500"):
        ks.GlobalMinimum()(torch.rand(10**5, 2), torch.rand(10**5))
    with pytest.raises(ValueError, match="NaN"):
        ks.GlobalMinimum()([0.0, 1.0], [0.0, torch.nan])
    with pytest.raises(ValueError, match="one for each row"):
        ks.GlobalMinimum()(torch.rand(5, 2), torch.rand(5, 1))
    with pytest.raises(ValueError, match="finite number"):
        ks.minimise(lambda p: p.log(), ks.Box(-1, 1))
