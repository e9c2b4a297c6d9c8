import numpy as np
import pytest
import reference
import torch
from reference import Rule

import torchksos as ks

LEVELS = [0.1, 0.3, 0.5, 0.7, 0.9]


def fan(rows, inputs=1):
    """Skewed noise that fades towards one edge, beyond which free quantiles would cross."""
    x = torch.rand(rows, inputs, dtype=torch.float64)
    noise = torch.empty(rows, dtype=torch.float64).exponential_() - 1
    return x, x.sum(1).sqrt() + 0.5 * x[:, 0] * noise


@pytest.mark.parametrize(
    "constraints",
    [[], [ks.Increasing()], [ks.Increasing(), ks.Concave()], [ks.Convex()]],
    ids=str,
)
def test_quantiles_cover_their_share_and_never_cross(constraints, device):
    x, y = (tensor.to(device) for tensor in fan(2000))
    fit = ks.ShapeConstrainedRegression(constraints, loss=ks.Pinball(LEVELS))(x, y)
    assert fit.certify().holds
    shares = (y[:, None] <= fit(x)).double().mean(0)
    assert shares.tolist() == pytest.approx(LEVELS, abs=0.02)
    for reach in (0, 2, 1e4):
        values = fit(torch.linspace(-reach, 1 + reach, 2001, dtype=torch.float64, device=device))
        assert values.diff(dim=1).min() >= 0
        room = 1e-9 * (1 + reach)
        for constraint in constraints:
            order, sign = {ks.Increasing: (1, 1), ks.Convex: (2, 1), ks.Concave: (2, -1)}[
                type(constraint)
            ]
            assert (sign * values.diff(order, dim=0)).min() > -room


def test_quantiles_of_two_inputs_never_cross():
    layer = ks.ShapeConstrainedRegression(
        [ks.Increasing(1)], loss=ks.Pinball([0.2, 0.5, 0.8]), kernel=ks.Gaussian(0.7)
    )
    fit = layer(*fan(150, 2))
    assert fit.certify().holds
    assert fit(ks.Box([-1, -1], [2, 2]).points(90**2)).diff(dim=1).min() >= 0


@pytest.mark.parametrize("non_crossing", [True, False])
def test_quantiles_cross_only_if_allowed(non_crossing):
    loss = ks.Pinball(LEVELS, non_crossing)
    fit = ks.ShapeConstrainedRegression(loss=loss, ridge=1e-5)(*fan(40))
    assert (fit(fit.domain.points(500)).diff(dim=1).min() >= 0) == non_crossing


def test_joint_quantiles_match_an_independent_solve():
    (x, y), levels = fan(40), [0.3, 0.5, 0.7]
    options = {"kernel": ks.Gaussian(0.25), "ridge": 1e-3, "domain": ks.Box(0, 1)}
    fit = ks.ShapeConstrainedRegression([ks.Increasing()], loss=ks.Pinball(levels), **options)(x, y)
    rules = [Rule(lambda f, q=q: f(0, q=q)) for q in range(3)]
    rules += [Rule(lambda f, q=q: f(q=q + 1) - f(q=q)) for q in range(2)]
    columns = y[:, None].expand(-1, 3).numpy()
    expected = reference.optimum(
        x.numpy(), columns, np.ones_like(columns), rules, 0.25, 1e-3, reference.pinball(*levels)
    )
    assert fit.objective.item() == pytest.approx(expected, rel=1e-3)


def test_huber_runs_from_the_squared_loss_to_the_median():
    x, y = fan(101)

    def predictions(loss, ridge=None):
        return ks.ShapeConstrainedRegression([ks.Increasing()], loss=loss, ridge=ridge)(x, y)(x)

    close = {"rtol": 0, "atol": 2e-3}
    torch.testing.assert_close(predictions(ks.Huber(1e3)), predictions(ks.Squared()), **close)
    # For a small δ the loss is 2δ|e|, which is 4δ times the median's.
    median = predictions(ks.Pinball(0.5), 1e-2)
    torch.testing.assert_close(predictions(ks.Huber(1e-4), 4e-4 * 1e-2), median, **close)
    # The default ridge must shrink with δ, or the fit would flatten.
    median = predictions(ks.Pinball(0.5))
    torch.testing.assert_close(predictions(ks.Huber(1e-3)), median, rtol=0, atol=0.02)


def test_huber_shrugs_off_outliers():
    x = torch.linspace(0, 1, 200, dtype=torch.float64)
    y = x.square() + 0.05 * torch.randn(200) + 5 * (torch.arange(200) % 20 == 7)
    errors = [
        (ks.ShapeConstrainedRegression([ks.Increasing()], loss=loss)(x, y)(x) - x.square()).norm()
        for loss in (ks.Huber(0.1), ks.Squared())
    ]
    assert errors[0] < 0.3 * errors[1]


def test_huber_is_differentiable_in_delta():
    x, y = fan(40)

    def value(delta):
        return ks.ShapeConstrainedRegression(loss=ks.Huber(delta))(x, y)(x).square().sum()

    delta = torch.tensor(0.1, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(value, delta, eps=1e-6, rtol=1e-3, nondet_tol=1e-9)


@pytest.mark.parametrize("levels", [0, 1.0, [], [0.5, 0.5], [0.9, 0.1], [[0.5]], [10, 90], np.nan])
def test_bad_levels_are_refused(levels):
    with pytest.raises(ValueError, match="levels must increase"):
        ks.Pinball(levels)


@pytest.mark.parametrize("delta", [0, -1.0, np.inf, np.nan, [1.0, 2.0]])
def test_a_bad_delta_is_refused(delta):
    with pytest.raises(ValueError, match="delta must be one positive"):
        ks.Huber(delta)


def test_a_delta_that_training_made_negative_is_refused():
    layer = ks.ShapeConstrainedRegression(loss=ks.Huber(torch.nn.Parameter(torch.tensor(1.0))))
    layer.loss.delta.data.neg_()
    with pytest.raises(ValueError, match="delta must be one positive"):
        layer(*fan(10))
