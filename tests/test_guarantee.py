"""The shape holds, costs almost nothing, and survives constraints that touch each other."""

import cvxpy as cp
import numpy as np
import pytest
import torch
from random_problems import random_case
from sklearn.gaussian_process.kernels import RBF, Matern

import torchksos as ks

UNIT = ks.Box(0, 1)
GRID = torch.linspace(0, 1, 5001, dtype=torch.float64)
SOLVERS = ["cvxpylayers", "torch"]


def wavy(rows=80):
    x = torch.rand(rows, dtype=torch.float64)
    return x, x + 0.3 * (9 * x).sin() + 0.1 * torch.randn(rows, dtype=torch.float64)


@pytest.mark.parametrize("seed", range(200))
def test_random_problems_hold_and_are_certified(seed):
    case = random_case(seed, inputs=3 if seed % 50 == 4 else 2 if seed % 10 == 1 else 1)
    with torch.no_grad():
        fit = case.layer()(case.x, case.y)
    assert case.violation(fit) <= 1e-9
    assert fit.certify().holds


def test_certify_finds_where_a_sampled_fit_fails():
    fit = ks.ShapeConstrainedRegression([ks.Increasing()], domain=UNIT, method=ks.Sampled(5))(
        *wavy()
    )
    slopes = fit(GRID).diff() / GRID[1]
    certificate = fit.certify()
    assert not certificate.holds
    assert certificate[0].status == "violated"
    assert certificate[0].lower_bound <= slopes.min() < -0.01
    assert certificate[0].worst_value.item() == pytest.approx(slopes.min().item(), rel=0.02)
    assert abs(certificate[0].worst_point - GRID[slopes.argmin()]) < 0.02


def test_certify_proves_a_sampled_fit_that_holds():
    x = torch.rand(50, 2, dtype=torch.float64)
    fit = ks.ShapeConstrainedRegression([ks.Increasing(0)], method=ks.Sampled(4))(x, x.sum(1))
    report = fit.certify()[0]
    assert report.status == "proved"
    assert -1e-8 < report.lower_bound <= fit.derivative(x, (1, 0)).min()


def dense_optimum(gram, x, y, ridge, order, lower):
    """Plain cvxpy, with `order`-th differences on a grid at least `lower`."""
    grid = np.linspace(0, 1, 301)
    values, vectors = np.linalg.eigh(gram(np.concatenate([x, grid])[:, None]))
    kept = values > 1e-12
    features = vectors[:, kept] * np.sqrt(values[kept])
    w, b = cp.Variable(kept.sum()), cp.Variable()
    rows = (
        np.diff(features[len(x) :], order, axis=0) @ w * 300**order if order else features @ w + b
    )
    cost = cp.sum_squares(features[: len(x)] @ w + b - y) / len(x) + ridge * cp.sum_squares(w)
    return cp.Problem(cp.Minimize(cost), [rows >= lower]).solve(cp.CLARABEL)


@pytest.mark.parametrize(
    ("kernel", "gram", "order", "tolerance"),
    [
        (ks.Gaussian(1.0), RBF(1.0), 1, 1e-3),
        (ks.Gaussian(0.1), RBF(0.1), 1, 1e-3),
        (ks.Gaussian(0.15), RBF(0.15), 2, 1e-3),
        (ks.Gaussian(0.05), RBF(0.05), 0, 1e-3),
        (ks.Laplace(0.2), Matern(0.2, nu=0.5), 0, 1e-2),
        (ks.Matern(1.5, 0.2), Matern(0.2, nu=1.5), 1, 1e-2),
        (ks.Matern(2.5, 0.2), Matern(0.2, nu=2.5), 2, 1e-2),
        (ks.Matern(3.5, 0.1), Matern(0.1, nu=3.5), 1, 1e-2),
    ],
)
def test_objective_is_near_the_exact_one(kernel, gram, order, tolerance):
    x, y = wavy(50)
    shape = [ks.Bounded(0.5), ks.Increasing(), ks.Convex()][order]
    fit = ks.ShapeConstrainedRegression([shape], kernel=kernel, domain=UNIT, ridge=1e-4)(x, y)
    exact = dense_optimum(gram, x.numpy(), y.numpy(), 1e-4, order, 0.0 if order else 0.5)
    assert -1e-4 < fit.objective.item() / exact - 1 < tolerance
    assert fit.certify().holds


def test_gap_and_distance_bound_hold_for_a_coarse_covering():
    x, y = wavy()

    def fit(method):
        options = {"kernel": ks.Gaussian(0.2), "domain": UNIT, "ridge": 1e-3, "method": method}
        return ks.ShapeConstrainedRegression([ks.Increasing()], **options)(x, y)

    coarse, fine = fit(ks.SOC(degree=0, cells=100)), fit(ks.SOC(tolerance=1e-6))
    assert 1e-3 * fine.objective < coarse.objective - fine.objective <= coarse.gap
    assert abs(coarse.norm - fine.norm) <= coarse.distance_bound
    assert coarse.distance_bound.item() == pytest.approx((coarse.gap.item() / 1e-3) ** 0.5)


@pytest.mark.parametrize(
    ("cells", "norm"),
    [(20, 2.24813), (30, 1.97461), (50, 1.80855), (100, 1.69538), (None, 1.54459)],
)
def test_catenary(cells, norm):
    shapes = [ks.Interpolates([0, 0.5, 1], [0, 1.5, 0]), ks.Bounded(0.5, region=ks.Box(0.2, 0.8))]
    method = ks.SOC(degree=0, cells=cells) if cells else None
    options = {"kernel": ks.Laplace(0.2), "domain": UNIT, "intercept": False, "method": method}
    fit = ks.ShapeConstrainedRegression(shapes, **options)()
    assert fit.norm.item() == pytest.approx(norm, abs=1e-4)
    assert fit.certify().holds


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize(
    ("shapes", "truth"),
    [
        ([ks.NonNegative(), ks.Interpolates(0, 0)], lambda x: x.square()),
        ([ks.NonNegative(), ks.Interpolates(0.5, 0)], lambda x: 4 * (x - 0.5).square()),
        (
            [ks.Increasing(), ks.Bounded(0, 1), ks.Interpolates([0, 1], [0, 1])],
            lambda x: x.square() * (3 - 2 * x),
        ),
        (
            [ks.Increasing(region=ks.Box(0, 0.4)), ks.Decreasing(region=ks.Box(0.4, 1))],
            lambda x: (4 * (x - 0.4)).cos(),
        ),
    ],
)
def test_hidden_equalities_do_not_flatten_the_fit(shapes, truth, solver):
    x = torch.rand(150, dtype=torch.float64)
    layer = ks.ShapeConstrainedRegression(shapes, domain=UNIT, solver=solver)
    fit = layer(x, truth(x) + 0.05 * torch.randn(150))
    assert (fit(GRID) - truth(GRID)).abs().max() < 0.06
    assert fit.certify().holds


def test_a_constraint_that_vanishes_on_a_face_does_not_flatten_the_fit():
    x = torch.rand(40, 2, dtype=torch.float64)
    y = x.square().sum(1) + 0.05 * torch.randn(40)
    fit = ks.ShapeConstrainedRegression([ks.Increasing(0)], kernel=ks.Even(input=0), domain=UNIT)(
        x, y
    )
    assert (fit(x) - y).std() < 0.07


@pytest.mark.parametrize(
    ("inputs", "shapes", "level"),
    [
        (1, [ks.Increasing(), ks.Bounded(0, 1), ks.Interpolates(0.5, 1.0)], 1.0),
        (1, [ks.Decreasing(region=ks.Box(0.3, 0.7)), ks.Affine([(1.0, 1), (-1e-3, 2)])], None),
        (2, [ks.Decreasing(0), ks.MajorisationMonotone()], None),
        (2, [ks.Convex(), ks.Concave(1)], None),
    ],
)
def test_shapes_that_force_an_unstated_equality_leave_the_best_constant(inputs, shapes, level):
    x = torch.rand(60, inputs, dtype=torch.float64)
    y = x.sum(1) + 0.1 * torch.randn(60)
    layer = ks.ShapeConstrainedRegression(shapes, domain=UNIT)
    fit = layer(x, y)
    assert fit.certify().holds
    assert (fit(x) - (level or y.mean())).abs().max() < 5e-3
    torch.testing.assert_close(layer(x, y, plan=fit.plan)(x), fit(x))


def test_sampled_solves_a_fit_that_is_pinned_to_its_ceiling():
    x = torch.rand(60, dtype=torch.float64)
    shapes = [ks.Increasing(), ks.Bounded(0, 1, region=UNIT), ks.Interpolates(0.5, 1.0)]
    layer = ks.ShapeConstrainedRegression(shapes, domain=UNIT, method=ks.Sampled(49))
    values = layer(x, x + 0.1 * torch.randn(60))(torch.linspace(0, 1, 49, dtype=torch.float64))
    assert (values[24:] - 1).abs().max() < 1e-6 and values[0] < 0.9


def test_a_covering_that_forces_a_constant_is_an_error():
    layer = ks.ShapeConstrainedRegression(
        [ks.Increasing()], kernel=ks.Gaussian(0.1), method=ks.SOC(degree=0, cells=16)
    )
    with pytest.raises(ks.CoveringError, match="only a constant.*more cells"):
        layer(*wavy())


def test_opposite_curvatures_leave_the_line_of_a_polynomial_kernel():
    x, y = wavy()
    shapes = [ks.Convex(), ks.Concave()]
    fit = ks.ShapeConstrainedRegression(shapes, kernel=ks.Polynomial(3), ridge=1e-6)(x, y)
    np.testing.assert_allclose(fit(x).detach(), np.polyval(np.polyfit(x, y, 1), x), atol=1e-4)


def test_a_rough_kernel_of_two_inputs_holds_and_reports_its_gap():
    x = torch.rand(40, 2, dtype=torch.float64)
    method = ks.SOC(cells=400)
    layer = ks.ShapeConstrainedRegression([ks.NonNegative()], kernel=ks.Laplace(), method=method)
    fit = layer(x, x.sum(1) - 0.5)
    assert fit.certify().holds
    assert 0 < fit.gap < fit.objective
