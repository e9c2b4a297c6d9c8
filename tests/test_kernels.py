"""Each kernel against its formula, its derivatives against autograd, and its bounds."""

import math

import numpy as np
import pytest
import torch
from sklearn.gaussian_process.kernels import RBF, Matern

import torchksos as ks
from torchksos.features.basis import build_basis
from torchksos.features.centres import Sites

SCALE = [0.7, 1.3]
CPU = torch.device("cpu")


def squared_distance(x, z):
    return (((x[:, None] - z) / SCALE) ** 2).sum(-1)


def dot(x, z):
    return (x / SCALE) @ (z / SCALE).T


KERNELS = {
    "gaussian": (lambda s: ks.Gaussian(s), RBF(SCALE)),
    "laplace": (lambda s: ks.Laplace(s), Matern(SCALE, nu=0.5)),
    "matern3": (lambda s: ks.Matern(1.5, s), Matern(SCALE, nu=1.5)),
    "matern5": (lambda s: ks.Matern(2.5, s), Matern(SCALE, nu=2.5)),
    "matern7": (lambda s: ks.Matern(3.5, s), Matern(SCALE, nu=3.5)),
    "cauchy": (lambda s: ks.Cauchy(s), lambda x, z: 1 / (1 + squared_distance(x, z))),
    "polynomial": (lambda s: ks.Polynomial(4, s, 0.5), lambda x, z: (dot(x, z) + 0.5) ** 4),
    "exponential": (lambda s: ks.Exponential(s), lambda x, z: np.exp(dot(x, z))),
}


class Bare(ks.Kernel):
    def evaluate(self, u, v):
        return (-0.5 * (u - v).square().sum(-1)).exp()


class Declared(Bare):
    smoothness = math.inf

    def derivative_bound(self, order, lower, upper):
        return math.prod(math.prod(range(1, 2 * n, 2)) for n in order) ** 0.5


def points(count, inputs=2):
    return torch.rand(count, inputs, dtype=torch.float64)


@pytest.mark.parametrize("name", KERNELS)
def test_values_match_the_formula(name, device):
    make, formula = KERNELS[name]
    x, z = points(7), points(5)
    gram = make(SCALE)(x.to(device), z.to(device))
    assert gram.device.type == device
    np.testing.assert_allclose(gram.detach().cpu(), formula(x.numpy(), z.numpy()), rtol=1e-10)


def test_sums_and_scalings():
    x, z = points(7), points(5)
    kernel = 2 * ks.Gaussian(SCALE) + ks.Laplace(SCALE) * 0.5
    expected = 2 * RBF(SCALE)(x, z) + 0.5 * Matern(SCALE, nu=0.5)(x, z)
    np.testing.assert_allclose(kernel(x, z).detach(), expected)


@pytest.mark.parametrize("order", [(1, 0), (0, 2), (1, 1), (2, 1), (3, 2)])
@pytest.mark.parametrize("name", KERNELS)
def test_each_derivative_is_the_slope_of_the_one_before(name, order):
    kernel, x, z = KERNELS[name][0](SCALE), points(7), points(5) + 1
    axis = int(order[0] == 0)
    before = tuple(n - (j == axis) for j, n in enumerate(order))
    step = 1e-5 * torch.eye(2, dtype=torch.float64)[axis]
    slope = (kernel(x + step, z, before) - kernel(x - step, z, before)) / 2e-5
    torch.testing.assert_close(kernel(x, z, order), slope, rtol=1e-5, atol=1e-6)


def test_matern_has_its_curvature_at_a_centre():
    x = torch.zeros(1, 1, dtype=torch.float64, requires_grad=True)
    value = ks.Matern(2.5, 0.5)(x, x.detach())
    (slope,) = torch.autograd.grad(value.sum(), x, create_graph=True)
    assert torch.autograd.grad(slope.sum(), x)[0].item() == pytest.approx(-5 / 3 / 0.25)


@pytest.mark.parametrize("inputs", [1, 2])
@pytest.mark.parametrize("name", KERNELS)
def test_bounds_hold_for_the_worst_function(name, inputs):
    """The worst function of norm one at a point is the normalised feature vector there."""
    domain = ks.Box([0.0] * inputs, [1.0] * inputs)
    kernel = KERNELS[name][0](SCALE[:inputs]).bind(domain, CPU)
    basis = build_basis(kernel, Sites(domain, CPU, points(30, inputs)[None]), None)
    edges = basis.kinks()[0].sort()[0][9:11] if basis.kinks() is not None else [0.4, 0.5]
    lower, upper = (torch.full((1, 1, inputs), float(edge), dtype=torch.float64) for edge in edges)
    x = torch.lerp(lower, upper, 0.05 + 0.9 * points(200, inputs)[None])

    def features(x, order):
        return basis.sections(x, order, 0) @ basis.transform

    for count in range(int(min(basis.bounded_order, 2 * basis.smoothness + 3, 6)) + 1):
        order = (count - count // 2, count // 2) if inputs == 2 else (count,)
        bound = basis.bound(order, 0, lower, upper)
        assert features(x, order).norm(dim=-1).max() <= bound * (1 + 1e-6) + 1e-7
        if count <= basis.smoothness:
            change = features(x, order) - features((lower + upper) / 2, order)
            assert change.norm(dim=-1).max() <= basis.modulus(order, 0, lower, upper) + 1e-7


def test_a_user_kernel_needs_one_method_for_points_and_bounds_for_the_guarantee():
    x = points(40, 1)
    y = 2 * x[:, 0] + (8 * x[:, 0]).sin()

    def fit(kernel, method=None):
        return ks.ShapeConstrainedRegression([ks.Increasing()], kernel=kernel, method=method)(x, y)

    sampled = fit(Bare(0.3), ks.Sampled(20))
    torch.testing.assert_close(
        sampled(x), fit(ks.Gaussian(0.3), ks.Sampled(20))(x), atol=1e-5, rtol=0
    )
    for refused in (sampled.certify, lambda: fit(Bare(0.3))):
        with pytest.raises(ks.UnsupportedError, match="Bare.*Sampled.*KSoS"):
            refused()
    mine, built_in = Declared(0.3), ks.Gaussian(0.3)
    fits = [fit(kernel) for kernel in (mine, built_in)]
    assert fits[0].certify().holds
    for each in fits:
        each(x).square().sum().backward()
    torch.testing.assert_close(
        mine.bandwidth.theta.grad, built_in.bandwidth.theta.grad, rtol=1e-3, atol=0
    )


@pytest.mark.parametrize(
    ("kernel", "shape"), [(ks.Laplace(), ks.Increasing()), (ks.Matern(1.5), ks.Convex())]
)
@pytest.mark.parametrize("method", [ks.SOC(), ks.Sampled(10)])
def test_too_rough_a_kernel_is_refused_by_name(kernel, shape, method):
    layer = ks.ShapeConstrainedRegression([shape], kernel=kernel, method=method)
    with pytest.raises(
        ks.UnsupportedError, match=f"{type(shape).__name__}.*{type(kernel).__name__}"
    ):
        layer(torch.rand(9), torch.rand(9))
