"""Likelihoods against scikit-learn, plain cvxpy and central differences."""

import pickle

import cvxpy as cp
import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression, TweedieRegressor
from sklearn.metrics import log_loss, mean_tweedie_deviance

import torchksos as ks
from torchksos.objectives.losses import Loss

Layer = ks.ShapeConstrainedRegression
BANDWIDTH, RIDGE = 0.25, 2e-3
LOSSES = [ks.Logistic(), ks.Poisson(), ks.Gamma(), ks.Tweedie(1.4)]
each_loss = pytest.mark.parametrize("loss", LOSSES, ids=repr)
each_solver = pytest.mark.parametrize("solver", ["cvxpylayers", "torch"])


def simulate(loss, sample_count=80, seed=0):
    """x, y, weights and offsets, for a truth that is not monotone."""
    rng = np.random.default_rng(seed)
    x, weights = rng.uniform(size=sample_count), rng.uniform(0.3, 1, sample_count)
    offset = 0.3 * rng.normal(size=sample_count)
    mean = np.exp(2 * x - 0.5 + np.sin(8 * x) + offset)
    y = {
        ks.Logistic: rng.binomial(1, mean / (1 + mean)),
        ks.Poisson: rng.poisson(mean),
        ks.Gamma: rng.gamma(2, mean / 2),
        ks.Tweedie: rng.gamma(rng.poisson(mean)),
    }[type(loss)]
    return x, y.astype(float), weights, offset


def compute_features(x):
    """Orthonormal features of the Gaussian kernel and their slopes, from a dense grid."""
    grid = np.linspace(-0.2, 1.2, 60)
    eigenvalues, vectors = np.linalg.eigh(np.exp(-0.5 * ((grid[:, None] - grid) / BANDWIDTH) ** 2))
    transform = vectors[:, eigenvalues > 1e-13] / np.sqrt(eigenvalues[eigenvalues > 1e-13])
    gaps = (x[:, None] - grid) / BANDWIDTH
    sections = np.exp(-0.5 * gaps**2)
    return sections @ transform, -gaps / BANDWIDTH * sections @ transform


@each_loss
@each_solver
def test_unconstrained_fit_matches_scikit_learn(loss, solver, device):
    x, y, weights, _ = simulate(loss)
    layer = Layer(loss=loss, kernel=ks.Gaussian(BANDWIDTH), ridge=RIDGE, solver=solver).to(device)
    fit = layer(torch.tensor(x, device=device), y, weights)
    features, options = compute_features(x)[0], {"solver": "newton-cholesky", "tol": 1e-12}
    if isinstance(loss, ks.Logistic):
        peer = LogisticRegression(C=1 / (RIDGE * weights.sum()), **options)
        expected = peer.fit(features, y, weights).predict_proba(features)[:, 1]
        deviance = 2 * log_loss(y, expected, sample_weight=weights)
    else:
        peer = TweedieRegressor(power=loss.variance_power, link="log", alpha=RIDGE, **options)
        expected = peer.fit(features, y, weights).predict(features)
        deviance = mean_tweedie_deviance(y, expected, sample_weight=weights, power=peer.power)
    np.testing.assert_allclose(fit.predict_mean(x).numpy(force=True), expected, rtol=1e-6)
    assert fit.objective.item() == pytest.approx(deviance + RIDGE * np.sum(peer.coef_**2), 1e-7)
    assert fit.ridge.item() == pytest.approx(RIDGE)


def express_deviance(loss, prediction, y):
    """The deviance in cvxpy, up to a constant."""
    if isinstance(loss, ks.Logistic):
        return 2 * (cp.logistic(prediction) - cp.multiply(y, prediction))
    first, second = (
        cp.exp(rate * prediction) / rate if rate else prediction
        for rate in (1 - loss.variance_power, 2 - loss.variance_power)
    )
    return 2 * (second - cp.multiply(y, first))


@each_loss
@each_solver
def test_constrained_fit_matches_cvxpy(loss, solver):
    x, y, weights, offset = simulate(loss)
    features, (grid_values, grid_slopes) = compute_features(x)[0], compute_features(np.r_[0:1:400j])
    w, intercept = cp.Variable(features.shape[1]), cp.Variable()
    deviance = express_deviance(loss, features @ w + intercept + offset, y)
    cp.Problem(
        cp.Minimize(weights @ deviance / weights.sum() + RIDGE * cp.sum_squares(w)),
        [grid_slopes @ w >= 0, grid_values @ w + intercept <= 1.2],
    ).solve(cp.CLARABEL)
    prediction = torch.tensor(features @ w.value + intercept.value + offset)
    expected = np.average(loss(prediction, torch.tensor(y)), weights=weights)

    options = {"kernel": ks.Gaussian(BANDWIDTH), "ridge": RIDGE, "domain": ks.Box(0, 1)}
    layer = Layer([ks.Increasing(), ks.Bounded(upper=1.2)], loss=loss, solver=solver, **options)
    fit = layer(x, y, weights, offset=offset)
    assert fit.objective.item() == pytest.approx(expected + RIDGE * w.value @ w.value, rel=1e-3)
    assert fit.certify().holds and fit.gap < 2e-3 * fit.objective
    expected_mean = loss.inverse_link(prediction)
    torch.testing.assert_close(fit.predict_mean(x, offset), expected_mean, rtol=0.03, atol=0)


class PseudoHuber(ks.Likelihood):
    def forward(self, prediction, y):
        return 2 * (1 + (y - prediction).square()).sqrt() - 2


@pytest.mark.parametrize("loss", [*LOSSES, PseudoHuber()], ids=repr)
@each_solver
def test_gradients_match_central_differences(loss, solver):
    x, y, weights, offset = simulate(loss if type(loss) is not PseudoHuber else ks.Gamma(), 50)
    y = 0.05 + 0.9 * y
    leaves = [torch.tensor(a, requires_grad=True) for a in (0.01 + 0.98 * x, y, weights, offset)]
    layer = Layer([ks.Increasing()], loss=loss, domain=ks.Box(0, 1), solver=solver)
    query = torch.linspace(0, 1, 7, dtype=torch.float64)
    plan = layer(*leaves[:3], offset=leaves[3]).plan

    def compute_score():
        fit = layer(*leaves[:3], offset=leaves[3], plan=plan)
        return fit(query).sin().sum() + fit.objective

    tensors = [*leaves, *layer.parameters()]
    for tensor, gradient in zip(tensors, torch.autograd.grad(compute_score(), tensors)):
        direction, scores = gradient.sign() + 0.3 * torch.randn_like(tensor), []
        with torch.no_grad():
            for step in (1e-5, -2e-5):
                tensor += step * direction
                scores.append(compute_score().item())
            tensor += 1e-5 * direction
        expected = (scores[0] - scores[1]) / 2e-5
        assert (gradient * direction).sum().item() == pytest.approx(expected, rel=1e-3, abs=1e-5)


@each_loss
def test_batch_with_masks_matches_separate_fits(loss, device):
    samples = np.array([simulate(loss, 40, seed) for seed in range(3)]).transpose(1, 0, 2)
    x, y, _, offset = torch.tensor(samples, device=device)
    mask = torch.rand_like(x) < 0.8
    layer = Layer([ks.Increasing()], loss=loss, domain=ks.Box(0, 1), adaptive=False).to(device)
    fits = layer(x[..., None], y.where(mask, torch.nan), mask=mask, offset=offset)
    for fit, own_x, own_y, own_offset, kept in zip(fits, x, y, offset, mask):
        expected = layer(own_x[kept], own_y[kept], offset=own_offset[kept])
        torch.testing.assert_close(fit.objective, expected.objective, rtol=1e-3, atol=0)
        torch.testing.assert_close(fit(own_x), expected(own_x), rtol=0, atol=0.03)


def test_outputs_of_different_size_each_minimise_their_own_deviance():
    x, y, _, _ = simulate(ks.Poisson())
    targets, options = np.stack([y, 50 * y[::-1]], -1), {"loss": ks.Poisson(), "ridge": 0.01}
    joint = Layer(outputs=2, adaptive=False, **options)(x, targets)(x)
    for output in range(2):
        expected = Layer(adaptive=False, **options)(x, targets[:, output])(x)
        torch.testing.assert_close(joint[:, output], expected, rtol=0, atol=1e-6)


@each_solver
@pytest.mark.parametrize("threshold", [-1.0, 0.4, 2.0], ids=["ones", "separable", "zeros"])
def test_separable_classes_give_a_finite_fit(threshold, solver):
    x = torch.rand(100, dtype=torch.float64)
    y = (x > threshold).double().requires_grad_()
    fit = Layer([ks.Increasing()], loss=ks.Logistic(), solver=solver)(x, y)
    fit(x).sum().backward()
    assert fit(x).abs().max() < 30 and y.grad.isfinite().all() and fit.certify().holds
    assert ((fit.predict_mean(x) - y).abs() < 0.5).double().mean() > 0.96


@pytest.mark.parametrize("loss", [ks.Poisson(), ks.Gamma()], ids=repr)
@pytest.mark.parametrize("slope", [-15, 15])
def test_means_over_many_decades_converge(loss, slope):
    rng = np.random.default_rng(0)
    x = rng.uniform(size=200)
    expected = 10 + slope * (x - 0.5)
    y = (
        rng.poisson(np.exp(expected))
        if type(loss) is ks.Poisson
        else rng.gamma(50, np.exp(expected) / 50)
    )
    fit = Layer([ks.Increasing()], loss=loss, learn=False)(x, y)
    expected = expected if slope > 0 else np.log(y.mean())
    errors = np.abs(fit(x).numpy() - expected)
    # A Poisson sample's weight is its mean, and the ridge's floor smooths the lightest samples.
    assert errors[x > 0.3 * isinstance(loss, ks.Poisson)].mean() < 0.05 and errors.max() < 1.5


@pytest.mark.parametrize(
    "loss, value, expected", [(LOSSES[0], 0.0, -1), (LOSSES[1], 0.0, -1), (LOSSES[2], 1e8, 1)]
)
def test_bounds_far_from_constant_targets_are_attained(loss, value, expected):
    x = torch.rand(12, dtype=torch.float64)
    fit = Layer([ks.Increasing(), ks.Bounded(-1, 1)], loss=loss, solver="torch")(x, 0 * x + value)
    torch.testing.assert_close(fit(x), 0 * x + expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("ridge", [None, 1e-3])
def test_chunked_and_subsampled_pilots_give_the_same_fit(ridge, monkeypatch):
    x, y, weights, offset = simulate(ks.Logistic(), 600)
    results = []
    for _ in range(2):
        layer = Layer([ks.Increasing()], loss=ks.Logistic(), ridge=ridge, solver="torch")
        values = layer(x, y, weights, offset=offset)(x)
        results.append([values, *torch.autograd.grad(values.square().mean(), layer.parameters())])
        monkeypatch.setattr("torchksos.layers.newton.MAX_DESIGN_ENTRIES", 0)
        monkeypatch.setattr("torchksos.layers.newton.MAX_PILOT_SAMPLES", 20)
        monkeypatch.setattr("torchksos.tensors.CHUNK_ENTRIES", 2**10)
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


def test_aggregated_binary_data_give_the_fit_of_the_expanded_data():
    x, y = np.repeat(np.arange(5.0), 2), np.tile([0.0, 1.0], 5)
    counts = np.array([90, 10, 70, 30, 55, 45, 30, 70, 10, 90])
    layer = Layer([ks.Increasing()], loss=ks.Logistic(), learn=False)
    aggregated, expanded = layer(x, y, counts), layer(x.repeat(counts), y.repeat(counts))
    torch.testing.assert_close(
        aggregated.predict_interval(x), expanded.predict_interval(x), rtol=1e-3, atol=0
    )


def test_tune_with_exposures_recovers_the_rate_and_the_fit_can_be_stored():
    rng = np.random.default_rng(0)
    x, exposure = rng.uniform(size=400), rng.lognormal(1, 1, 400)
    y, offset = rng.poisson(exposure * (0.5 + 2 * x**2)), np.log(exposure)
    layer = Layer([ks.Increasing()], loss=ks.Tweedie(1.0))
    tuning = ks.tune(layer, x, y, offset=offset, folds=2, steps=2, device="cpu", progress=False)
    assert tuning.loss == pytest.approx(1, abs=0.2)
    layer = pickle.loads(pickle.dumps(layer))
    fit = pickle.loads(pickle.dumps(layer(x, y, offset=offset)))
    assert np.abs(fit.predict_mean(x).numpy() / (0.5 + 2 * x**2) - 1).mean() < 0.06


def test_offset_shifts_the_targets_of_other_losses():
    x, y, _, offset = simulate(ks.Gamma())
    layer = Layer([ks.Increasing()], loss=ks.Huber(1.0))
    fit = layer(x, y, offset=offset)
    torch.testing.assert_close(
        fit.predict_mean(x, offset), layer(x, y - offset)(x) + torch.tensor(offset)
    )


def test_overriding_forward_replaces_the_inherited_derivatives():
    class DoubledPoisson(ks.Poisson):
        def forward(self, prediction, y):
            return 2 * super().forward(prediction, y)

    x, y, _, _ = simulate(ks.Poisson())
    doubled = Layer(loss=DoubledPoisson(), ridge=0.02, adaptive=False)(x, y)
    torch.testing.assert_close(
        doubled(x), Layer(loss=ks.Poisson(), ridge=0.01, adaptive=False)(x, y)(x)
    )


@pytest.mark.parametrize("base", [Loss, ks.Squared, ks.Huber])
def test_unknown_loss_is_refused_with_the_supported_ones(base):
    class Quartic(base):
        def forward(self, prediction, y):
            return (y - prediction) ** 4

    with pytest.raises(ks.UnsupportedError, match="Quartic.*Squared.*Tweedie.*Likelihood"):
        Layer(loss=Quartic())


@pytest.mark.parametrize(
    "loss, value, message",
    [
        (LOSSES[0], 2, "between 0 and 1"),
        (LOSSES[1], -1, "non-negative"),
        (LOSSES[2], 0, "positive"),
    ],
)
def test_invalid_targets_are_refused(loss, value, message):
    x, y, _, _ = simulate(loss)
    y[3] = value
    with pytest.raises(ValueError, match=f"{message}, but 1 value.*{value}"):
        Layer(loss=loss)(x, y)


def test_invalid_power_and_offset_are_refused():
    x, y, _, offset = simulate(ks.Poisson())
    with pytest.raises(ValueError, match="between 1 and 2"):
        ks.Tweedie(3)
    with pytest.raises(ValueError, match="offset holds NaN, infinite"):
        Layer(loss=ks.Poisson())(x, y, offset=np.append(offset[1:], -np.inf))
    with pytest.raises(ValueError, match=r"offset has the shape \(80, 1\)"):
        Layer(loss=ks.Poisson())(x, y).predict_mean(x, offset[:, None])
