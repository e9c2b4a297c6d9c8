"""Confidence intervals against the closed-form posterior and simulated coverage."""

import pickle

import numpy as np
import pytest
import statsmodels.api as sm
import torch

import torchksos as ks

Layer = ks.ShapeConstrainedRegression


def simulate(*shape):
    x = torch.rand(*shape, 1, dtype=torch.float64)
    return x, x[..., 0].square() + 0.1 * torch.randn(shape, dtype=torch.float64)


def test_interval_of_a_line_matches_weighted_least_squares(device):
    (x, y), weights = simulate(40), 0.5 + np.random.default_rng(0).uniform(size=40)
    layer = Layer(kernel=ks.Polynomial(1), ridge=1e-7).to(device)
    actual = layer(x.to(device), y, weights).predict_interval(x, 0.9).numpy(force=True)
    peer = sm.WLS(y.numpy(), sm.add_constant(x.numpy()), weights).fit()
    np.testing.assert_allclose(actual, peer.get_prediction().conf_int(alpha=0.1), atol=1e-5)


def test_interval_of_a_poisson_rate_matches_a_quasi_poisson_model():
    x, offset = torch.rand(2, 300, dtype=torch.float64)
    y = torch.poisson((2 * x + offset).exp())
    fit = Layer(kernel=ks.Polynomial(1), ridge=1e-6, loss=ks.Poisson())(x, y, offset=offset)
    design, family = sm.add_constant(x.numpy()), sm.families.Poisson()
    peer = sm.GLM(y.numpy(), design, family, offset.numpy()).fit(scale="X2", use_t=True)
    expected = peer.get_prediction(design, offset=offset.numpy()).conf_int()
    np.testing.assert_allclose(fit.predict_interval(x, offset=offset).detach(), expected, rtol=1e-3)


@pytest.mark.parametrize("loss", [ks.Squared(), ks.Logistic()], ids=repr)
@pytest.mark.parametrize(
    "truth",
    [lambda x: (4 * x - 2).tanh(), lambda x: 0 * x + 0.3, lambda x: 4 * (x - 0.5).relu() - 0.5],
    ids=["smooth", "flat", "kinked"],
)
def test_average_coverage_is_near_the_level(loss, truth):
    x, query = torch.rand(150, 200, 1, dtype=torch.float64), torch.linspace(0, 1, 41).double()
    mean = loss.inverse_link(truth(x[..., 0]))
    y = mean.bernoulli() if isinstance(loss, ks.Logistic) else mean + 0.3 * torch.randn_like(mean)
    layer = Layer([ks.Increasing()], loss=loss, domain=ks.Box(0, 1), learn=False, solver="torch")
    lower, upper = layer(x, y).predict_interval(query).unbind(-1)
    expected = loss.inverse_link(truth(query))
    # The margin around 92 to 98 % allows for the sampling error of 150 replicates.
    assert 0.91 < ((lower <= expected) & (expected <= upper)).double().mean() < 0.99


def test_shapes_follow_the_predictions_and_problems_can_be_selected():
    x, y = simulate(3, 30)
    layer = Layer([ks.Increasing()], outputs=2, domain=ks.Box(0, 1))
    fit = layer(x, torch.stack([y, 100 * y], -1))
    ends = fit.predict_interval(x)
    assert ends.shape == (3, 30, 2, 2) and fit.predict_interval(0.5).shape == (3, 2, 2)
    torch.testing.assert_close(ends.mean(-1), fit(x))
    torch.testing.assert_close(
        100 * ends[..., 0, :].diff(), ends[..., 1, :].diff(), rtol=1e-2, atol=0
    )
    torch.testing.assert_close(fit[1].predict_interval(x[1]), ends[1])
    torch.testing.assert_close(fit.predict_interval(x.expand(2, -1, -1, -1))[1], ends)


def test_interval_respects_bounds_and_widens_outside_the_domain():
    fit = Layer([ks.Increasing(), ks.Bounded(lower=0.1)])(*simulate(50))
    lower, upper = fit.predict_interval([0.05, 0.9, 1.5, 3.0]).unbind(-1)
    assert lower[0].item() == 0.1 < upper[0] and ((upper - lower)[1:].diff() > 0).all()


@pytest.mark.parametrize("loss", [ks.Squared(), ks.Poisson()], ids=repr)
def test_stored_fit_keeps_its_intervals_without_the_samples(loss):
    sizes = []
    for sample_count in (100, 10_000):
        x, y = simulate(sample_count)
        fit = Layer([ks.Increasing()], loss=loss)(x, y.exp())
        sizes.append(len(data := pickle.dumps(fit)))
        torch.testing.assert_close(pickle.loads(data).predict_interval(x), fit.predict_interval(x))
    assert sizes[1] < sizes[0] + 10_000


def test_unsupported_requests_are_refused():
    x, y = simulate(20)
    with pytest.raises(ValueError, match="level must lie strictly between 0 and 1"):
        Layer()(x, y).predict_interval(x, 95)
    with pytest.raises(ks.UnsupportedError, match="Squared"):
        Layer(loss=ks.Pinball(0.5))(x, y).predict_interval(x)
