"""The table model's bases against SciPy, and its evidence against a dense Gaussian process."""

import copy
import io

import numpy as np
import pytest
import torch
from scipy.interpolate import BSpline
from scipy.optimize import minimize
from scipy.stats import multivariate_normal

import torchksos as ks
from torchksos.features.product import ProductBasis
from torchksos.features.spline import LevelBasis, SplineBasis
from torchksos.tuning import evidence
from torchksos.tuning.terms import build_category_column, build_number_column

KNOTS = np.array([-2.0, -1.99, -1.5, 0.0, 0.1, 40.0])


def make_table(sample_count=300, seed=0):
    """y interacts in inputs 0 and 1, has a category in input 2, and ignores input 3."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(size=(sample_count, 4))
    x[:, 2] = rng.integers(0, 4, sample_count)
    mean = 2 * x[:, 0] * x[:, 1] + np.array([0.5, -1, 0.3, 0])[x[:, 2].astype(int)]
    return torch.tensor(x), torch.tensor(mean + 0.1 * rng.normal(size=sample_count)), mean


@pytest.mark.parametrize("degree", [3, 5])
def test_spline_derivatives_match_scipy_and_meet_their_bounds(degree, device):
    rng = np.random.default_rng(0)
    transform = rng.normal(size=(len(KNOTS) + degree - 1, 3))
    basis = SplineBasis(KNOTS, transform).to(device)
    expected = BSpline(np.pad(KNOTS, degree, "edge"), transform, degree)
    x = torch.tensor(KNOTS[:-1, None] + np.diff(KNOTS)[:, None] * rng.uniform(size=50)).to(device)
    lower, upper = x.amin(1)[None, :, None], x.amax(1)[None, :, None]
    for order in range(degree + 2):
        features = basis.sections(x[..., None], (order,), 0) @ basis.transform
        np.testing.assert_allclose(features.cpu(), expected(x.cpu(), order), rtol=1e-8, atol=1e-9)
        assert (
            features.norm(dim=-1).amax(1) <= basis.bound((order,), 0, lower, upper) + 1e-9
        ).all()


def test_product_of_a_spline_and_a_category_meets_its_bound():
    rng = np.random.default_rng(0)
    factors = [SplineBasis(KNOTS, rng.normal(size=(8, 3))), LevelBasis(rng.normal(size=(4, 2)))]
    basis = ProductBasis(factors, torch.tensor([[0, 0], [2, 0], [1, 1]]))
    x = torch.tensor(np.column_stack([rng.uniform(0.2, 30, 40), rng.integers(0, 4, 40)]))[None]
    slopes = BSpline(np.pad(KNOTS, 3, "edge"), factors[0].transform[0], 3)(x[0, :, 0], 1)
    levels = factors[1].transform[0, x[0, :, 1].long()].numpy()
    features = basis.sections(x, (1, 0), 0)[0]
    np.testing.assert_allclose(features, slopes[:, [0, 2, 1]] * levels[:, [0, 0, 1]])
    assert features.norm(dim=1).max() <= basis.bound((1, 0), 0, x.amin(1), x.amax(1))
    assert [basis.get_level_count(axis) for axis in range(2)] == [None, 4]


def test_fixed_point_maximises_the_dense_marginal_likelihood(monkeypatch):
    monkeypatch.setattr(evidence, "PRIOR_COUNT", 1e-12)
    x, y, _ = make_table(60)
    terms = [
        build_number_column(x[:, 0].numpy(), 0, (0.0, 1.0), 1, 1).term,
        build_category_column(x[:, 2].numpy(), 2, 4).term,
    ]
    blocks, weights = [term.evaluate(x).numpy() for term in terms], np.linspace(0.5, 1.5, 60)
    statistics = evidence.Statistics.compute(np.hstack(blocks), y.numpy()[:, None], weights)
    posterior = evidence.maximise_evidence(terms, statistics, 100)

    def compute_deviance(logs):
        first, second, noise = np.exp(logs)
        # A large constant stands for the flat prior of the intercept.
        covariance = first * blocks[0] @ blocks[0].T + second * blocks[1] @ blocks[1].T + 1e4
        return -multivariate_normal(cov=covariance + np.diag(noise / weights)).logpdf(y)

    expected = np.exp(minimize(compute_deviance, np.zeros(3), method="Nelder-Mead").x)
    assert [*np.concatenate(posterior.variances), posterior.noise] == pytest.approx(expected, 1e-2)


def test_tuned_layer_finds_the_interaction_and_is_certified(device):
    (x, y, _), (query, _, expected) = make_table(), make_table(seed=1)
    x, y, query = x.to(device), y.to(device), query.to(device)
    layer = ks.ShapeConstrainedRegression([ks.Increasing(0), ks.Increasing(1)]).to(device)
    tuning = ks.tune_table(layer, x, y, level_counts={2: 4})
    freedom = dict(zip(tuning.groups, tuning.degrees_of_freedom))
    assert (0, 1) in freedom and freedom[2,] == pytest.approx(3, abs=0.05)
    fit = layer(x, y)
    assert fit.certify().holds
    assert np.std(fit(query).detach().cpu().numpy() - expected) < 0.04
    for axis in (0, 1):
        assert fit.derivative(query, torch.eye(4, dtype=int)[axis]).min() > -1e-9


def test_overlapping_pairs_are_solved_near_the_optimum_of_sampled_constraints():
    rng = np.random.default_rng(0)
    x = torch.tensor(rng.uniform(size=(300, 4)))
    y = (x[:, 0] + 0.2 * (9 * x[:, 0]).sin()) * (5 * x[:, 1:]).sin().sum(1)
    y += 0.1 * torch.tensor(rng.normal(size=300))
    layer = ks.ShapeConstrainedRegression([ks.Increasing(0)])
    ks.tune_table(layer, x, y, interactions=[(0, 1), (0, 2), (0, 3)])
    with torch.no_grad():
        fit = layer(x, y)
    assert fit.certify().holds and fit.gap < 0.01 * fit.objective
    query = torch.tensor(rng.uniform(size=(20_000, 4))).lerp(x[:1], 0.05)
    assert 0 <= fit.derivative(query, (1, 0, 0, 0)).min() < 0.05


def test_counts_with_an_offset_equal_rates_with_weights():
    x, _, mean = make_table(500)
    exposure = torch.linspace(0.1, 30, 500, dtype=torch.float64)
    counts, values = torch.poisson(exposure * torch.tensor(mean).exp()), []
    for y, options in (
        (counts, {"offset": exposure.log()}),
        (counts / exposure, {"weights": exposure}),
    ):
        layer = ks.ShapeConstrainedRegression([ks.Increasing(0)], loss=ks.Poisson())
        ks.tune_table(layer, x, y, level_counts={2: 4}, **options)
        values.append(layer(x, y, **options)(x).detach().numpy())
    assert np.abs(values[0] - values[1]).mean() < 0.01 and np.std(values[0] - mean) < 0.06


def test_unconstrained_layer_matches_kernel_ridge_regression_with_its_kernel():
    x, y, _ = make_table(80)
    layer = ks.ShapeConstrainedRegression()
    ks.tune_table(layer, x, y, level_counts={2: 4})
    layer.intercept = False
    with torch.no_grad():
        fit, gram = layer(x, y), layer.kernel(x, x)
        expected = gram @ torch.linalg.solve(gram + 80 * fit.ridge * torch.eye(80), y)
    torch.testing.assert_close(fit(x), expected)


def test_term_weights_have_the_gradient_of_finite_differences():
    x, y, _ = make_table(80)
    layer = ks.ShapeConstrainedRegression()
    ks.tune_table(layer, x, y)
    theta, values = layer.kernel.weights.theta, []
    (gradient,) = torch.autograd.grad(layer(x, y)(x).square().sum(), theta)
    for step in (1e-4, -1e-4):
        theta.data[0] = step
        values.append(layer(x, y)(x).square().sum().item())
    assert gradient[0].item() == pytest.approx((values[0] - values[1]) / 2e-4, rel=1e-4)


def test_tuned_layer_survives_saving_and_a_cast_to_float32():
    x, y, _ = make_table(80)
    layer, file = ks.ShapeConstrainedRegression([ks.Increasing(0)]), io.BytesIO()
    ks.tune_table(layer, x, y, level_counts={2: 4})
    fit = layer(x, y).detach()
    torch.save([layer, fit.to_module()], file)
    file.seek(0)
    loaded, module = torch.load(file, weights_only=True)
    for values in (loaded(x, y)(x), module(x), copy.deepcopy(layer).float()(x, y)(x)):
        torch.testing.assert_close(values, fit(x), rtol=0, atol=1e-5)


def test_invalid_arguments_are_refused_by_name():
    x, y, _ = make_table(40)
    layer = ks.ShapeConstrainedRegression()
    with pytest.raises(ks.UnsupportedError, match="not a batch"):
        ks.tune_table(layer, x, y.expand(2, -1))
    with pytest.raises(ks.UnsupportedError, match="intercept=True"):
        ks.tune_table(ks.ShapeConstrainedRegression(intercept=False), x, y)
    with pytest.raises(ValueError, match="Poisson needs a y that is non-negative"):
        ks.tune_table(ks.ShapeConstrainedRegression(loss=ks.Poisson()), x, y)
    with pytest.raises(ValueError, match="integer codes from 0 to 2"):
        ks.tune_table(layer, x, y, level_counts={2: 3})
    with pytest.raises(ValueError, match="two or three columns"):
        ks.tune_table(layer, x, y, interactions=[0, 1])
    with pytest.raises(ks.TooLargeError, match="at most 500 inputs"):
        ks.tune_table(layer, torch.rand(40, 501), y)
    ks.tune_table(layer, x, y)
    with pytest.raises(ValueError, match="call tune_table again"):
        layer(x, y, domain=ks.Box(-1.0, 9.0))
