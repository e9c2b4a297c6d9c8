"""The warp as a function, against autograd and its defining properties."""

import numpy as np
import pytest
import torch

import torchksos as ks
from torchksos.features.warp import Warp

SAMPLERS = {
    "lognormal": lambda rng: rng.lognormal(0, 2, 300),
    "mirrored": lambda rng: 1e9 - rng.lognormal(0, 2, 300),
    "outlier": lambda rng: np.append(rng.uniform(size=299), 1e6),
    "clusters": lambda rng: rng.uniform(size=300) + 100 * (np.arange(300) % 2),
}


def bind_samples(name):
    x = torch.from_numpy(np.sort(SAMPLERS[name](np.random.default_rng(0))))[:, None]
    return x, Warp.from_samples(x, learn=False).bind(ks.Box.around(x))


@pytest.mark.parametrize("name", SAMPLERS)
def test_warp_spreads_samples_and_maps_the_domain_onto_itself(name, device):
    x, warp = bind_samples(name)
    x, warp = x.to(device), warp.to(device)
    u, width = warp(x), x[-1] - x[0]
    assert u[[0, -1]].equal(x[[0, -1]]) and (u.diff(dim=0) > 0).all()
    assert (u[140] - u[10]) / width > 0.2
    torch.testing.assert_close(warp(warp.invert(u)), u, rtol=0, atol=1e-5 * width.item())
    least, greatest = warp.bound_slopes()
    assert ((least <= warp.derivative(x)) & (warp.derivative(x) <= greatest)).all()


@pytest.mark.parametrize("order", [(1, 0), (0, 2), (2, 1), (3, 2), (4, 0)])
@pytest.mark.parametrize("inputs", [[0], [0, 1]])
def test_chain_rule_matches_autograd_inside_and_outside_the_domain(order, inputs):
    samples = torch.randn(50, 2, dtype=torch.float64).exp()
    warp = Warp.from_samples(samples, inputs).bind(ks.Box.around(samples))
    rates = torch.tensor([0.7, -0.4], dtype=torch.float64)

    def exponential(u, inner_order):
        return (u @ rates).exp().unsqueeze(-1) * (rates ** torch.tensor(inner_order)).prod()

    x = torch.cat([samples, samples.amin(0, True) - 0.01, samples.amax(0, True) + 1])
    expected = exponential(warp(x.requires_grad_()), (0, 0))
    for axis in np.repeat([0, 1], order):
        expected = torch.autograd.grad(expected.sum(), x, create_graph=True)[0][:, axis, None]
    torch.testing.assert_close(warp.compose(exponential, x, order), expected)


def test_invalid_arguments_are_refused():
    with pytest.raises(ValueError, match="positive scales"):
        Warp([0.0], [-1.0], [[1.0]], [1.0])
    with pytest.raises(ValueError, match="two distinct values"):
        Warp.from_samples([1.0, 1.0])
    with pytest.raises(ValueError, match="has 1 inputs, but x has 2"):
        Warp.from_samples([1.0, 2.0]).bind(ks.Box([0, 0], [1, 1]))
