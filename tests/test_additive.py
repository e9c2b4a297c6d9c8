import cvxpy as cp
import numpy as np
import pytest
import torch

import torchksos as ks

UNIT = ks.Box(0, 1)


def Layer(shapes, kernel, **options):
    return ks.ShapeConstrainedRegression(shapes, kernel=kernel, domain=UNIT, **options)


def table(inputs, rows=80, device="cpu"):
    """Rows that break every shape below."""
    x = torch.rand(rows, inputs, dtype=torch.float64)
    y = (6 * x[:, :4]).sin().sum(1) - 3 * x[:, 1] * x[:, 2] + 0.1 * torch.randn(rows)
    return x.to(device), y.to(device)


def lines(fit, starts, axis, side=201):
    """Values `(starts, side, ...)` along one input."""
    points = starts[:, None].repeat(1, side, 1)
    points[..., axis] = torch.linspace(0, 1, side, dtype=torch.float64).to(points)
    return fit(points).detach()


def least(function, inputs, device="cpu"):
    """The least value that coordinate searches find, which is exact for an additive function."""
    points = torch.rand(6, inputs, dtype=torch.float64, device=device)
    for axis in [*range(inputs), *range(min(inputs, 5))]:
        values = lines(function, points, axis)
        points[:, axis] = values.argmin(1).double() / 200
    return values.min().item()


@pytest.mark.parametrize("inputs", [5, 50])
def test_shapes_and_bounds_hold_with_many_inputs(inputs, device):
    x, y = table(inputs, device=device)
    kernel = ks.Additive(inputs, ks.Gaussian(0.7), interactions=[(1, 2)])
    rising = [0, 2, inputs - 1]
    # Predictions are rounded onto a bound without a region, which would hide a violation.
    shapes = [*map(ks.Increasing, rising), ks.Convex(3), ks.Bounded(-2.0, 0.0, region=UNIT)]
    fit = Layer(shapes, kernel, ridge=1e-2, method=ks.SOC(cells=2) if inputs > 5 else None)(x, y)
    assert fit.certify().holds and fit(x).std() > 0.1
    starts = (
        torch.rand(20, inputs, dtype=torch.float64, device=device).mul(1.4).sub(0.2).clamp(0, 1)
    )
    assert min(lines(fit, starts, axis).diff().min() for axis in rising) > -1e-9
    assert lines(fit, starts, 3).diff(2).min() > -1e-9
    assert -2 - 1e-9 <= least(fit, inputs, device) < -1.5
    assert -0.1 < -least(lambda points: -fit(points), inputs, device) <= 1e-9


@pytest.mark.parametrize("inputs, interactions", [(5, [(0, 1)]), (50, [])])
def test_quantiles_do_not_cross_in_any_corner(inputs, interactions):
    x, y = table(inputs, 60)
    kernel = ks.Additive(inputs, ks.Gaussian(0.7), interactions=interactions)
    gaps = []
    for shapes in ([], [ks.NonCrossing(0.05, region=UNIT)]):
        loss = ks.Pinball([0.3, 0.7], non_crossing=False)
        fit = Layer(shapes, kernel, loss=loss, ridge=1e-3, outside="raise")(x, y)
        gaps.append(least(lambda points, fit=fit: fit(points).diff()[..., 0], inputs))
    assert gaps[0] < 0 and gaps[1] > 0.05 - 1e-9 and fit.certify().holds


def plain_objective(x, y, groups, bandwidth, ridge, rising, upper):
    """The same problem on dense grids, with features from an eigendecomposition."""
    fitted, penalty, constraints = cp.Variable(), 0, []
    ceilings, floors = [fitted], {axis: [] for axis in rising}
    for group in groups:
        grid = UNIT.expand(len(group)).points(201 if len(group) == 1 else 21**2).numpy()

        def gram(points, grid=grid):
            return np.exp(-np.square(points[:, None] - grid).sum(-1) / (2 * bandwidth**2))

        values, vectors = np.linalg.eigh(gram(grid))
        basis = vectors[:, values > 1e-9] / np.sqrt(values[values > 1e-9])
        w = cp.Variable(basis.shape[1])
        fitted, penalty = fitted + gram(x[:, group]) @ basis @ w, penalty + cp.sum_squares(w)
        ceilings.append(cp.max(gram(grid) @ basis @ w))
        for own, axis in enumerate(group):
            slopes = (grid[:, own] - grid[:, own, None]) / bandwidth**2 * gram(grid)
            if axis in floors:
                floors[axis].append(cp.min(slopes @ basis @ w))
    constraints = [sum(ceilings) <= upper] + [sum(parts) >= 0 for parts in floors.values()]
    cost = cp.sum_squares(fitted - y) / len(y) + ridge * penalty
    return cp.Problem(cp.Minimize(cost), constraints).solve(cp.CLARABEL)


@pytest.mark.parametrize("groups", [[[0], [1, 2], [3], [4]], [[j] for j in range(50)]], ids=len)
def test_the_objective_is_that_of_plain_cvxpy(groups):
    x, y = table(groups[-1][-1] + 1)
    shapes = [ks.Increasing(0), ks.Increasing(2), ks.Bounded(upper=0.5)]
    fit = Layer(shapes, ks.Additive(groups, ks.Gaussian(0.5)), ridge=1e-3)(x, y)
    exact = plain_objective(x.numpy(), y.numpy(), groups, 0.5, 1e-3, [0, 2], 0.5)
    assert exact * (1 - 1e-5) < fit.objective.item() < exact * 1.01


def test_gradients_of_bandwidths_and_weights():
    x, y = table(4, 40)
    layer = Layer([ks.Increasing(0), ks.Bounded(upper=1.0)], ks.Additive(4), solver="torch")
    fit = layer(x, y)
    parameters = list(layer.parameters())
    direction = [torch.randn_like(p) for p in parameters]
    gradients = torch.autograd.grad(fit(1 - x).square().sum(), parameters)
    values = []
    for step in (1e-5, -1e-5):
        with torch.no_grad():
            for parameter, change in zip(parameters, direction):
                parameter.copy_(step * change)
            values.append(layer(x, y, plan=fit.plan)(1 - x).square().sum().item())
    slope = sum((g * d).sum() for g, d in zip(gradients, direction)).item()
    assert slope == pytest.approx((values[0] - values[1]) / 2e-5, rel=1e-3)


def test_the_kernel_is_the_sum_of_its_groups():
    x, z = torch.rand(2, 6, 3, dtype=torch.float64)
    squares = ((x[:, None] - z) / x.new_tensor([1.0, 2.0, 3.0])).square() / 2
    pair = (-squares[..., 0] - squares[..., 2]).exp()
    for groups in (None, 3):
        kernel = ks.Additive(groups, ks.Gaussian([1.0, 2.0, 3.0]), interactions=[(2, 0)])
        assert torch.allclose(kernel(x, z), (-squares).exp().sum(-1) + pair)
        assert torch.allclose(
            kernel(x, z, (1, 0, 0)), (z - x[:, None])[..., 0] * (pair + (-squares[..., 0]).exp())
        )


def test_bad_groups_are_named():
    x, y = table(5, 10)
    for groups in ([[]], [-1], [0.5], ["age"], 0):
        with pytest.raises(ValueError, match="group"):
            ks.Additive(groups)
    with pytest.raises(ValueError, match="interactions"):
        ks.Additive(5, interactions=(0, 1))
    with pytest.raises(ValueError, match="bandwidths"):
        ks.Additive(3, ks.Gaussian([1.0, 2.0]))
    with pytest.raises(ValueError, match="only 5 inputs"):
        Layer([], ks.Additive(6))(x, y)
    with pytest.raises(ValueError, match="x has 5"):
        Layer([], ks.Additive(4))(x, y)
    with pytest.raises(ks.TooLargeError, match="Additive"):
        Layer([ks.Increasing(0)], ks.Additive([(0, 1, 2, 3), 4]))(x, y)
