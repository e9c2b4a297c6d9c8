"""Default fits of discrete data and of extreme weights, against the simulated truth."""

import numpy as np
import pytest
import torch

import torchksos as ks

pytestmark = pytest.mark.parametrize("seed", range(3))

#: For each outcome: its mean at t in [0, 1], and a sampler for that mean.
OUTCOMES = {
    "binary": (lambda t: 0.1 + 0.8 * t, lambda rng, mean: rng.binomial(1, mean)),
    "likert": (lambda t: 1.5 + 3 * t**2, lambda rng, mean: 1 + rng.binomial(4, (mean - 1) / 4)),
    "count": (lambda t: np.exp(2 * t - 1), lambda rng, mean: rng.poisson(mean)),
}


def simulate(outcome, seed, sample_count):
    """x on 2 to 11 levels, y, the levels, and the true means there."""
    rng = np.random.default_rng(seed)
    compute_mean, draw = OUTCOMES[outcome]
    levels = np.arange(float([2, 5, 11][seed]))
    x = rng.permutation(np.resize(levels, sample_count))
    y = draw(rng, compute_mean(x / levels[-1])).astype(float)
    return x, y, levels, compute_mean(levels / levels[-1])


def fit_default(*data):
    return ks.ShapeConstrainedRegression([ks.Increasing()], learn=False)(*data)


@pytest.mark.parametrize("outcome", OUTCOMES)
@pytest.mark.parametrize("sample_count", [500, 50_000])
def test_level_means_are_recovered(outcome, seed, sample_count):
    x, y, levels, expected = simulate(outcome, seed, sample_count)
    standard_error = y.std() * np.sqrt(len(levels) / sample_count)
    assert np.abs(fit_default(x, y)(levels).numpy() - expected).max() < 3 * standard_error


@pytest.mark.parametrize("outcome", OUTCOMES)
def test_tune_recovers_level_means(outcome, seed):
    x, y, levels, expected = simulate(outcome, seed, 1500)
    layer = ks.ShapeConstrainedRegression([ks.Increasing()])
    ks.tune(layer, x, y, seed=seed, device="cpu", progress=False)
    standard_error = y.std() * np.sqrt(len(levels) / len(x))
    assert np.abs(layer(x, y)(levels).detach().numpy() - expected).max() < 3 * standard_error


@pytest.mark.parametrize("outcome", OUTCOMES)
def test_fit_is_continuous_in_tied_targets(outcome, seed):
    x, y, levels, _ = simulate(outcome, seed, 120)
    perturbed = y + 1e-9 * np.random.default_rng(seed).normal(size=len(y))
    change = fit_default(x, perturbed)(levels) - fit_default(x, y)(levels)
    assert change.abs().max() < 1e-6 * y.std()


def test_gradient_at_tied_targets_matches_central_differences(seed):
    x, y, levels, _ = simulate("count", seed, 60)
    y = torch.tensor(y, requires_grad=True)
    direction = torch.randn_like(y)
    (gradient,) = torch.autograd.grad(fit_default(x, y)(levels).square().sum(), y)
    upper, lower = (fit_default(x, y + h * direction)(levels).square().sum() for h in (1e-5, -1e-5))
    assert (gradient @ direction).item() == pytest.approx((upper - lower).item() / 2e-5, rel=1e-3)


def simulate_curve(seed):
    rng = np.random.default_rng(seed)
    x = rng.uniform(size=300)
    return rng, x, 2 * np.sin(1.5 * x)


def compute_rmse(fit, x, expected):
    return np.sqrt(np.mean((fit(x).numpy() - expected) ** 2))


@pytest.mark.parametrize("decades", [2, 5, 8])
def test_inverse_variance_weights_beat_equal_weights(seed, decades):
    rng, x, expected = simulate_curve(seed)
    variances = 10 ** -rng.uniform(0, decades, len(x))
    y = expected + np.sqrt(variances) * rng.normal(size=len(x))
    weighted_error = compute_rmse(fit_default(x, y, 1 / variances), x, expected)
    assert weighted_error < compute_rmse(fit_default(x, y), x, expected)


@pytest.mark.parametrize("decades", [2, 5, 8])
def test_frequency_weights_of_aggregated_rates(seed, decades):
    rng, x, expected = simulate_curve(seed)
    expected = 0.1 + 0.4 * expected
    trial_counts = np.ceil(10 ** rng.uniform(0, decades, len(x))).astype(np.int64)
    rates = rng.binomial(trial_counts, expected) / trial_counts
    assert compute_rmse(fit_default(x, rates, trial_counts), x, expected) < 0.02


@pytest.mark.parametrize("large_weight", [1e4, 1e8])
@pytest.mark.parametrize("large_count", [1, 3])
def test_few_precise_samples_do_not_flatten_the_fit(seed, large_weight, large_count):
    rng, x, expected = simulate_curve(seed)
    weights = np.where(np.arange(len(x)) < large_count, large_weight, 1.0)
    y = expected + 0.1 * rng.normal(size=len(x)) / np.sqrt(weights)
    assert compute_rmse(fit_default(x, y, weights), x, expected) < 0.03
