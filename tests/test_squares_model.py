"""Sums of squares as models, against plain cvxpy, quadrature and central differences."""

import cvxpy as cp
import numpy as np
import pytest
import torch
from scipy.stats import gaussian_kde
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import GridSearchCV

import torchksos as ks


def compute_features(fit, x):
    """Orthonormal features of the Gaussian of width 0.15 at the fit's centres."""
    centres = fit.centres[:, 0].detach().cpu().numpy()

    def compute_gram(points):
        return np.exp(-((points[:, None] - centres) ** 2) / (2 * 0.15**2))

    return np.linalg.solve(np.linalg.cholesky(compute_gram(centres)), compute_gram(x).T).T


def compute_values(phi, operator):
    return (phi[:, :, None] * phi[:, None]).reshape(len(phi), -1) @ cp.vec(operator, order="C")


@pytest.mark.parametrize("solver", ["torch", "cvxpylayers"])
def test_regression_matches_plain_cvxpy(solver, device):
    x = torch.rand(40, dtype=torch.float64, device=device)
    y = torch.sin(7 * x) + 0.1 * torch.randn_like(x)
    fit = ks.SumOfSquaresRegression(ks.Gaussian(0.15), 1e-2, centres=5, solver=solver)(x, y)
    operator = cp.Variable((5, 5), PSD=True)
    errors = compute_values(compute_features(fit, x.cpu().numpy()), operator) - y.cpu().numpy()
    problem = cp.Problem(cp.Minimize(cp.sum_squares(errors) / 40 + 1e-2 * cp.trace(operator)))
    objective = (fit(x) - y).square().mean() + 1e-2 * fit.trace
    assert objective.item() == pytest.approx(problem.solve(cp.CLARABEL), rel=1e-4)


@pytest.mark.parametrize("solver", ["torch", "cvxpylayers"])
def test_density_matches_plain_cvxpy(solver, device):
    x = torch.rand(40, dtype=torch.float64, device=device).square()
    density = ks.SumOfSquaresDensity(ks.Gaussian(0.15), 0.0, centres=5, solver=solver)(x)
    grid, step = np.linspace(-1, 2, 150, retstep=True)
    operator = cp.Variable((5, 5), PSD=True)
    on_grid, at_samples = (
        compute_values(compute_features(density, at), operator) for at in (grid, x.cpu().numpy())
    )
    cost = step * cp.sum_squares(on_grid) - 2 * cp.sum(at_samples) / 40
    expected = cp.Problem(cp.Minimize(cost), [step * cp.sum(on_grid) == 1]).solve(cp.CLARABEL)
    objective = step * density(grid).square().sum() - 2 * density(x).mean()
    assert objective.item() == pytest.approx(expected, rel=1e-4)


def test_density_of_two_inputs_integrates_to_one_and_is_close():
    units = torch.tensor([1e3, 1e-2], dtype=torch.float64)
    density = ks.SumOfSquaresDensity()(units * (torch.randn(2000, 2) + 5))
    axis = torch.linspace(-12, 12, 121, dtype=torch.float64)
    grid = torch.cartesian_prod(axis, axis)
    actual = density(units * (grid + 5)) * units.prod()
    exact = (-grid.square().sum(1) / 2).exp() / (2 * torch.pi)
    assert (actual.sum() * 0.2**2).item() == pytest.approx(1, abs=1e-8)
    assert (actual - exact).abs().sum() * 0.2**2 < 0.15


def test_regression_of_ten_inputs_learns_and_is_never_negative():
    x, query = torch.randn(2, 1000, 10)
    fit = ks.SumOfSquaresRegression(centres=20)(x, x[:, :3].sum(1).relu() + 0.1 * torch.randn(1000))
    expected = query[:, :3].sum(1).relu()
    assert (fit(query) - expected).square().mean() < 0.25 * expected.var()
    assert fit(query).dtype == torch.float32
    assert fit(5 * query).min() >= 0
    assert torch.linalg.eigvalsh(fit.operator).min() > 0


@pytest.mark.parametrize(("inputs", "offset"), [(1, 0), (2, 1e6), (3, 100)])
def test_regression_is_within_twice_the_error_of_kernel_ridge(inputs, offset, device):
    x, query = torch.rand(2, 200, inputs, dtype=torch.float64)
    mean, expected = ((6 * points.mean(1)).sin().square() for points in (x, query))
    y = mean + 0.05 * torch.randn(200)
    grid = {"alpha": [1e-4, 1e-2, 1], "gamma": [1, 3, 10, 30]}
    baseline = GridSearchCV(KernelRidge(kernel="rbf"), grid).fit(x, y).predict(query)
    fit = ks.SumOfSquaresRegression()(x.to(device), offset + y.to(device))
    error = fit(query.to(device)).cpu() - offset - expected
    assert error.norm() < 2 * (torch.tensor(baseline) - expected).norm()


def test_regression_that_is_worse_than_a_constant_raises():
    x = torch.rand(200)
    with pytest.raises(ks.EstimateError, match="Widen the bandwidth"):
        ks.SumOfSquaresRegression(ks.Gaussian(0.02), centres=2)(x, x.sqrt())


@pytest.mark.parametrize("distribution", ["correlated", "lognormal", "uniform"])
def test_density_predicts_as_well_as_gaussian_kde(distribution, device):
    z = torch.randn(2, 500, 2, dtype=torch.float64)
    x, query = {
        "correlated": z @ z.new_tensor([[1, 1], [0, 0.01]]),
        "lognormal": z.exp(),
        "uniform": torch.special.ndtr(z),
    }[distribution]
    score = ks.SumOfSquaresDensity()(x.to(device))(query.to(device)).log().mean().item()
    assert score > gaussian_kde(x.T).logpdf(query.T).mean() - 0.05


def test_density_of_correlated_inputs_integrates_to_one_and_has_tails():
    mixing = torch.tensor([[2.0, 3.0], [0.0, 0.1]], dtype=torch.float64)
    density = ks.SumOfSquaresDensity()(torch.randn(300, 2).double() @ mixing)
    axis = torch.linspace(-12, 12, 121, dtype=torch.float64)
    mass = density(torch.cartesian_prod(axis, axis) @ mixing).sum() * 0.2**2 * mixing.det()
    assert mass.item() == pytest.approx(1, abs=1e-6)
    assert density(torch.tensor([0.0, 10.0])) > 0


def fit_model(layer_type, x, y, **options):
    layer = layer_type(solver="torch", **options)
    return layer(x, y) if layer_type is ks.SumOfSquaresRegression else layer(x)


LAYER_TYPES = [ks.SumOfSquaresRegression, ks.SumOfSquaresDensity]


@pytest.mark.parametrize("layer_type", LAYER_TYPES)
@pytest.mark.parametrize("varied", ["bandwidth", "penalty", "data"])
def test_gradient_matches_central_differences(varied, layer_type):
    x, direction, noise = torch.rand(3, 60, dtype=torch.float64)

    def compute_loss(shift):
        kernel = ks.Gaussian(0.15 * (1 + shift) if varied == "bandwidth" else None)
        penalty = 0.01 * (1 + shift) if varied == "penalty" else None
        step = shift * (varied == "data") * direction
        y = torch.sin(7 * x) + noise / 5 + step
        return (
            fit_model(layer_type, x + step / 10, y, kernel=kernel, trace_penalty=penalty)(x)
            .sin()
            .sum()
        )

    shift = torch.zeros((), dtype=torch.float64, requires_grad=True)
    (gradient,) = torch.autograd.grad(compute_loss(shift), shift)
    expected = (compute_loss(shift + 1e-4) - compute_loss(shift - 1e-4)) / 2e-4
    assert gradient.item() == pytest.approx(expected.item(), rel=1e-3)


@pytest.mark.parametrize("layer_type", LAYER_TYPES)
def test_batches_and_the_order_of_rows(layer_type):
    x = torch.rand(2, 50, 2, dtype=torch.float64) * torch.tensor([1.0, 9.0]).view(2, 1, 1)
    y = x.sum(-1).sin()
    batched, single = (
        fit_model(layer_type, x, y, centres=8),
        fit_model(layer_type, x[1].flip(0), y[1].flip(0), centres=8),
    )
    torch.testing.assert_close(batched(x)[1], single(x[1]), atol=1e-6, rtol=0)


@pytest.mark.parametrize("layer_type", LAYER_TYPES)
@pytest.mark.parametrize("x", [[1.0], [1.0, 1.0, 1.0], [0, 1] * 15])
def test_degenerate_rows(x, layer_type):
    assert fit_model(layer_type, x, [2.0] * len(x))(x).min() > 0.5


def test_invalid_input_raises():
    with pytest.raises(ks.TooLargeError, match="64 centres"):
        ks.SumOfSquaresRegression(centres=1000)
    with pytest.raises(ks.TooLargeError, match="Split the batch"):
        ks.SumOfSquaresDensity()(torch.rand(1000, 40, 2))
    with pytest.raises(ks.UnsupportedError, match="Gaussian"):
        ks.SumOfSquaresDensity(ks.Laplace())(torch.rand(9))
