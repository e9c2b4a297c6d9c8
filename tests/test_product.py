"""The tensor-product Matérn kernel against scikit-learn's kernel and finite differences."""

import numpy as np
import pytest
import torch
from sklearn.gaussian_process.kernels import Matern

import torchksos as ks

UNIT = ks.Box(0.0, 1.0)


def make_data(input_count, sample_count=80):
    rng = np.random.default_rng(0)
    x = rng.uniform(size=(sample_count, input_count))
    y = x.sum(1) + np.sin(5 * x[:, 0]) * x[:, 1] + 0.05 * rng.normal(size=sample_count)
    return torch.tensor(x), torch.tensor(y)


@pytest.mark.parametrize("radial", [False, True])
@pytest.mark.parametrize("input_count", [2, 3])
def test_unconstrained_fit_matches_kernel_ridge_regression(input_count, radial, device):
    x, y = make_data(input_count)
    scales, ridge = [0.6, 0.9, 1.2][:input_count], 1e-3
    columns = [Matern(scale, nu=2.5)(x[:, [j]]) for j, scale in enumerate(scales)]
    gram = Matern(scales, nu=2.5)(x) if radial else np.prod(columns, 0)
    expected = gram @ np.linalg.solve(gram + len(x) * ridge * np.eye(len(x)), y.numpy())
    kernel = ks.Matern(2.5, scales, radial=radial)
    layer = ks.ShapeConstrainedRegression(kernel=kernel, ridge=ridge, intercept=False, domain=UNIT)
    fit = layer.to(device)(x.to(device), y.to(device))
    np.testing.assert_allclose(fit(x.to(device)).detach().cpu(), expected, atol=3e-3)
    assert fit.bandwidth.tolist() == pytest.approx(scales)


def test_bandwidth_gradient_matches_finite_differences():
    x, y = make_data(2)
    layer = ks.ShapeConstrainedRegression(kernel=ks.Matern(1.5, [0.5, 0.7]), ridge=1e-3)
    theta = layer.kernel.bandwidth.theta
    (gradient,) = torch.autograd.grad(layer(x, y).objective, theta)
    values = []
    for step in (1e-4, -1e-4):
        theta.data[0] = step
        values.append(layer(x, y).objective.item())
    assert gradient[0].item() == pytest.approx((values[0] - values[1]) / 2e-4, rel=1e-4)


def test_samples_outside_the_domain_are_fitted():
    x, y = make_data(2)
    layer = ks.ShapeConstrainedRegression(kernel=ks.Matern(), domain=ks.Box(0.0, 0.5))
    assert (layer(x, y)(x) - y).std() < 0.1
