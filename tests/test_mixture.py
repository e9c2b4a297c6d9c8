"""`components=` and `mixture=`: a regression that has its shape for every context."""

import pickle

import cvxpy as cp
import numpy as np
import pytest
import torch

import torchksos as ks

UNIT, GRID = ks.Box(0, 1), torch.linspace(0, 1, 101, dtype=torch.float64)


def simulate(*shape):
    """Samples of a mixture of a rising and a partly falling function."""
    x = torch.rand(*shape, 1, dtype=torch.float64)
    mixture = (2 * torch.randn(*shape, 2, dtype=torch.float64)).softmax(-1)
    values = torch.cat([2 * x.square(), 1 + (4 * x).sin()], -1)
    return x, (mixture * values).sum(-1) + 0.05 * torch.randn(shape), mixture


def build_layer(constraints=(), **options):
    constraints = [ks.Increasing(), *constraints]
    return ks.ShapeConstrainedRegression(constraints, domain=UNIT, components=2, **options)


@pytest.mark.parametrize("loss", [ks.Squared(), ks.Pinball(0.3)])
def test_objective_equals_a_plain_cvxpy_model(loss):
    (x, y, mixture), ridge = simulate(60), 1e-3
    fit = build_layer(kernel=ks.Gaussian(0.3), ridge=ridge, loss=loss)(x, y, mixture=mixture)
    centres, grid = np.linspace(0, 1, 30), np.linspace(0, 1, 300)[:, None]

    def evaluate_kernel(points):
        return np.exp(-0.5 * ((points - centres) / 0.3) ** 2)

    eigenvalues, vectors = np.linalg.eigh(evaluate_kernel(centres[:, None]))
    transform = vectors[:, -13:] / np.sqrt(eigenvalues[-13:])
    w, b = cp.Variable((13, 2)), cp.Variable(2)
    values = evaluate_kernel(x.numpy()) @ transform @ w
    error = y.numpy() - cp.sum(cp.multiply(mixture.numpy(), values), 1) - mixture.numpy() @ b
    costs = cp.square(error) if loss.power == 2 else cp.maximum(0.3 * error, -0.7 * error)
    penalty = cp.sum_squares(w) + cp.sum_squares(b - cp.mean(b))
    slopes = (evaluate_kernel(grid) * (centres - grid)) @ transform @ w
    expected = cp.Problem(cp.Minimize(cp.mean(costs) + ridge * penalty), [slopes >= 0]).solve()
    assert fit.objective.item() == pytest.approx(expected, rel=2e-3)
    residual_loss = loss(fit(x, mixture=mixture), y).mean().item()
    assert residual_loss == pytest.approx(cp.mean(costs).value, rel=2e-2)


def test_shape_holds_for_every_mixture(device):
    x, y, mixture = (tensor.to(device) for tensor in simulate(3, 50))
    fit = build_layer([ks.Bounded(0.1, 1.7)]).to(device)(x, y, mixture=mixture)
    assert fit.certify().holds and fit(GRID).shape == (3, 101, 2)
    weights = torch.randn(40, 1, 1, 2).softmax(-1)
    values = fit(3 * GRID - 1, mixture=weights)
    assert values.shape == (40, 3, 101) and values.diff().min() > -1e-9
    assert values.min() >= 0.1 and values.max() <= 1.7
    assert fit.derivative(GRID, mixture=weights).min() > -1e-8


def test_gradient_in_the_mixture_matches_finite_differences():
    (x, y, mixture), layer = simulate(30), build_layer()

    def predict(logits):
        return layer(x, y, mixture=logits.softmax(-1))(x, mixture=logits.softmax(-1))

    logits = mixture.log().requires_grad_()
    assert torch.autograd.gradcheck(predict, logits, eps=1e-5, atol=1e-4, rtol=1e-2, fast_mode=True)


def test_equal_weights_give_equal_components():
    x, y, mixture = simulate(40)
    values = build_layer()(x, y, mixture=torch.full_like(mixture, 0.5))(GRID)
    torch.testing.assert_close(values[:, 0], values[:, 1], atol=1e-6, rtol=0)


def test_masked_samples_are_ignored():
    (x, y, mixture), mask, layer = simulate(40), torch.arange(40) < 30, build_layer()
    masked = layer(x, y, mask=mask, mixture=mixture.where(mask[:, None], torch.nan))
    expected = layer(x[:30], y[:30], mixture=mixture[:30])(GRID)
    torch.testing.assert_close(masked(GRID), expected, atol=1e-5, rtol=0)


def test_likelihood_recovers_the_components():
    x, _, mixture = simulate(1500)
    rates = (mixture * torch.cat([2 * x, 3 + 0 * x], 1)).sum(1).exp()
    fit = build_layer(loss=ks.Poisson())(x, torch.poisson(rates), mixture=mixture)
    assert (fit.predict_mean(x, mixture=mixture) / rates - 1).abs().mean() < 0.05


def test_module_is_stored_and_gives_nan_for_bad_weights_under_vmap():
    x, y, mixture = simulate(40)
    fit = pickle.loads(pickle.dumps(build_layer()))(x, y, mixture=mixture)
    module = ks.FittedFunction.from_state_dict(fit.to_module().state_dict())
    torch.testing.assert_close(module(x, mixture=mixture), fit(x, mixture=mixture))
    mixture[0] = torch.tensor([1.5, -0.5])
    values = torch.func.vmap(lambda weights: module(x, mixture=weights))(mixture)
    assert values[0].isnan().all() and values[1:].isfinite().all()


def test_bad_input():
    (x, y, mixture), layer = simulate(10), build_layer()
    with pytest.raises(TypeError, match="components=2"):
        layer(x, y)
    with pytest.raises(TypeError, match="components=None"):
        ks.ShapeConstrainedRegression()(x, y, mixture=mixture)
    with pytest.raises(ValueError, match=r"\(\.\.\., 10, 2\)"):
        layer(x, y, mixture=mixture.T)
    for bad in (2 * mixture, 3 * mixture - 1, mixture * torch.nan):
        with pytest.raises(ValueError, match="softmax"):
            layer(x, y, mixture=bad)
        with pytest.raises(ValueError, match="softmax"):
            layer(x, y, mixture=mixture)(x, mixture=bad)
    with pytest.raises(ks.UnsupportedError, match="components="):
        build_layer(outputs=2)
    with pytest.raises(ValueError, match="components="):
        ks.ShapeConstrainedRegression()(x, y)(x, mixture=mixture)
