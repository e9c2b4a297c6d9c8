"""Beyond the domain the shape holds, or the error names the remedy."""

import pytest
import torch

import torchksos as ks

X = torch.linspace(0, 1, 40, dtype=torch.float64)
NEAR, FAR = 3 * X - 1, 2e3 * X - 1e3


def fitted(constraints, y, x=X, **options):
    layer = ks.ShapeConstrainedRegression(constraints, solver="torch", **options)
    return layer(x, y + 0.03 * torch.randn_like(y))


def least(values, order):
    """The least difference of that order along the first axis, as a share of the values' size."""
    return values.diff(n=order, dim=0).min() / values.abs().max()


def refused(fit, x):
    with pytest.raises(ks.OutsideDomainError, match="domain=.*outside="):
        fit(x)


@pytest.mark.parametrize("kernel", [ks.Gaussian, ks.Laplace])
def test_bounds(kernel, device):
    fit = fitted([ks.Bounded(0, 1)], (1.4 * X - 0.2).to(device), kernel=kernel())
    for x in (NEAR, FAR, X * 1e-9 - 5e-10, X * 1e200):
        assert fit(x).min() >= 0 and fit(x).max() <= 1


def test_monotone_follows_the_tangent_up_to_its_bounds():
    fit = fitted([ks.Increasing(), ks.Bounded(-1, 2)], X)
    torch.testing.assert_close(fit(1.1), fit(1.0) + 0.1 * fit.derivative(1.0))
    assert fit.derivative(1.0) > 0.1 and fit.derivative(100.0) == 0
    assert fit([-1e3, 1e3]).tolist() == [-1, 2]
    assert least(fit(NEAR), 1) > -1e-9 and least(fit(FAR), 1) > -1e-9


def test_a_least_slope_goes_on_until_it_meets_a_bound():
    fit = fitted([ks.Increasing(min_slope=0.5), ks.Bounded(upper=3)], X**2)
    assert (fit(FAR[:20]).diff() / FAR[:20].diff()).min() > 0.5 - 1e-8
    assert fit(1.01) <= 3
    refused(fit, 10.0)


def test_convex_stays_convex_on_its_floor():
    fit = fitted([ks.Convex(), ks.Decreasing(), ks.NonNegative()], (1.3 - X) ** 2)
    for x in (NEAR, FAR):
        assert least(fit(x), 2) > -1e-9 and least(-fit(x), 1) > -1e-9 and fit(x).min() >= 0
    assert fit(1e3) == 0


def test_concave_cannot_stay_above_a_floor():
    fit = fitted([ks.Concave(), ks.Increasing(), ks.NonNegative()], (X + 0.1).sqrt())
    assert fit(-1e-3) > 0 and least(-fit(1e3 * X), 2) > -1e-9
    refused(fit, -10.0)
    assert fitted([ks.Concave(), ks.NonNegative()], X + 0.1, outside="linear")(-10.0) < 0


@pytest.mark.parametrize(("shape", "sign"), [(ks.Concave, -1), (ks.Convex, 1)])
def test_curved_quantiles_never_cross(shape, sign):
    x = torch.linspace(0, 1, 150, dtype=torch.float64)
    # The noise narrows to the right, so the levels' tangents meet there.
    y = 0.3 * sign * x**2 + (1.1 - x) * torch.randn_like(x)
    fit = fitted([shape()], y, x, loss=ks.Pinball([0.1, 0.5, 0.9]))
    assert (fit(1.0) + 1e3 * fit.derivative(1.0)).diff().min() < 0
    for queries in (NEAR, FAR):
        assert fit(queries).diff(dim=1).min() >= 0 and least(sign * fit(queries), 2) > -1e-9


def test_outputs_of_different_shapes_are_not_mixed():
    constraints = [ks.Convex(output=0), ks.Concave(output=1), ks.NonCrossing()]
    fit = fitted(constraints, torch.stack([X**2, 3 - X**2], 1), outputs=2)
    assert fit(1.01).diff() > 0
    refused(fit, 10.0)


def test_a_bound_on_a_region_binds_only_there():
    floor = ks.NonNegative(region=ks.Box(-torch.inf, 0.5))
    fit = fitted([ks.Concave(), floor], 0.2 + X - 2 * X**2)
    assert fit(10.0) < 0
    refused(fit, -10.0)


def lines(inputs, axis, steps):
    """Points `(steps, lines, inputs)` along one input, through places inside and outside."""
    x = (3 * torch.rand(1, 30, inputs, dtype=torch.float64) - 1).repeat(len(steps), 1, 1)
    x[..., axis] = steps[:, None]
    return x


def test_several_inputs():
    x = torch.rand(60, 2, dtype=torch.float64)
    fit = fitted([ks.Increasing(0), ks.Decreasing(1), ks.NonNegative()], x[:, 0] - x[:, 1], x)
    for steps in (NEAR, FAR):
        first, second = fit(lines(2, 0, steps)), fit(lines(2, 1, steps))
        assert least(first, 1) > -1e-9 and least(-second, 1) > -1e-9 and second.min() >= 0


def compute_midpoint_gap(fit, input_count, axes):
    """The least `(f(a) + f(b)) / 2 - f((a + b) / 2)` over segments along some inputs."""
    middle = 2 * torch.rand(6000, input_count, dtype=torch.float64) - 0.5
    step = torch.zeros_like(middle)
    step[:, axes] = torch.randn(6000, len(axes)).double() * torch.logspace(-2, 1, 6000)[:, None]
    return (fit(middle - step) + fit(middle + step)) / 2 - fit(middle)


@pytest.mark.parametrize(("shape", "sign"), [(ks.Convex, 1), (ks.Concave, -1)])
def test_joint_curvature_holds_outside(shape, sign):
    x = ks.Box([0, 0], [1, 1]).points(64)
    fit = fitted([shape()], sign * (2 * x[:, 0] - x[:, 1]).square(), x)
    assert (sign * compute_midpoint_gap(fit, 2, [0, 1])).min() > -1e-8
    # The steepest slope on the face x₀ = 1 is 8.
    assert 6 < sign * fit.derivative([2.0, 0.5], (1, 0)) < 11
    points = (4 * torch.rand(50, 2, dtype=torch.float64) - 1.5).requires_grad_()
    expected = torch.stack([fit.derivative(points, order) for order in ((1, 0), (0, 1))], 1)
    torch.testing.assert_close(torch.autograd.grad(fit(points).sum(), points)[0], expected)


@pytest.mark.parametrize("kernel", [ks.Gaussian])
def test_convex_extension_keeps_slopes_and_bounds(kernel):
    x = ks.Box([0, 0], [1, 1]).points(49)
    constraints = [ks.Convex(0), ks.Decreasing(0, min_slope=-1), ks.Increasing(1), ks.NonNegative()]
    fit = fitted(constraints, (x[:, 1] - x[:, 0]).relu(), x, kernel=kernel())
    assert compute_midpoint_gap(fit, 2, [0]).min() > -1e-8
    slopes = fit(lines(2, 0, NEAR)).diff(dim=0) / NEAR.diff()[0]
    assert slopes.min() > -1 - 1e-7 and slopes.max() < 1e-7
    assert least(fit(lines(2, 1, NEAR)), 1) > -1e-9 and fit(lines(2, 0, FAR)).min() >= 0


def test_convex_extension_refuses_to_cross_an_upper_bound():
    x = ks.Box([0, 0], [1, 1]).points(36)
    fit = fitted([ks.Convex(), ks.Bounded(upper=3)], x.square().sum(1), x)
    assert fit([1.01, 0.5]) <= 3
    refused(fit, [10.0, 0.5])


def test_additive():
    x = torch.rand(80, 4, dtype=torch.float64)
    y = x[:, 0] ** 2 + x[:, 1].sqrt() - x[:, 2] + x[:, 3]
    constraints = [ks.Convex(0), ks.Concave(1), ks.Increasing(1), ks.Decreasing(2)]
    fit = fitted(constraints, y, x, kernel=ks.Additive())
    for steps in (NEAR, FAR):
        for axis, sign, order in ((0, 1, 2), (1, -1, 2), (1, 1, 1), (2, -1, 1)):
            assert least(sign * fit(lines(4, axis, steps)), order) > -1e-9


def test_a_vacuous_constraint_still_holds_outside():
    x = torch.rand(40, 2, dtype=torch.float64)
    constraints = [ks.Convex(0), ks.Supermodular(), ks.NonNegative()]
    with pytest.warns(UserWarning, match="vacuous"):
        fit = fitted(constraints, 1 + x.sum(1), x, kernel=ks.Additive())
    refused(fit, [-10.0, 0.5])


def test_a_varying_bound_has_no_extension():
    refused(fitted([ks.Bounded(ks.PolynomialFunction([0.0, 0.0, 1.0]))], X), 1.001)


def test_rules_by_name():
    clamped = fitted([ks.Convex()], X**2, outside="clamp")
    assert clamped(5.0) == clamped(1.0) and clamped.derivative(5.0) == 0
    refused(fitted([ks.Increasing()], X, outside="raise"), -1e-4)


def test_rounding_at_the_edge_is_inside_whatever_the_offset():
    fit = fitted([ks.Increasing()], X, 0.1 * X, outside="raise")
    edge = torch.tensor(0.1, requires_grad=True)
    assert edge.item() > 0.1
    fit(edge).backward()
    assert edge.grad.item() == pytest.approx(fit.derivative(0.1).item())
    refused(fitted([ks.Increasing()], X, 1.7e9 + 100 * X, outside="raise"), 1.7e9 + 101)
    seconds = 1_700_000_000 + torch.arange(40)
    refused(fitted([ks.Increasing()], X.float(), seconds, outside="raise"), seconds + 1)
