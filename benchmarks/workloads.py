"""Simulated data, and the training step that several benchmarks time."""

import torch

import torchksos as ks

LEVELS = [0.1, 0.3, 0.5, 0.7, 0.9]


def rising(*shape, inputs=1, seed=23):
    """Noisy rows of a function that mostly rises, and dips where the constraint must bind."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.rand(*shape, inputs, generator=generator, dtype=torch.float64)
    noise = 0.1 * torch.randn(shape, generator=generator, dtype=torch.float64)
    return x, x.sum(-1) - 0.2 * (8.5 * x[..., 0]).cos() + noise


def curves(*shape, inputs=1):
    """Seven data sets of random rising curves with a wiggle, at noise levels from 0.03 to 0.3."""
    generator = torch.Generator().manual_seed(2027)

    def uniform(*size):
        return torch.rand(size, generator=generator, dtype=torch.float64)

    for _ in range(7):
        x, (power, height, pace, phase, noise) = uniform(*shape, inputs), uniform(5)
        wiggle = 0.3 * height * ((3 + 9 * pace) * x.mean(-1) + 6 * phase).sin()
        errors = 0.03 * 10**noise * torch.randn(shape, generator=generator, dtype=torch.float64)
        yield x, x.pow(3 ** (2 * power - 1)).sum(-1) + wiggle + errors


def monotone(inputs=1, **options):
    domain = ks.Box([0] * inputs, [1] * inputs)
    return ks.ShapeConstrainedRegression([ks.Increasing(0)], domain=domain, **options)


def step(layer, x, y):
    """Forward and backward, with a loss on some predictions."""
    return lambda: layer(x, y)(x[..., :50, :]).square().mean().backward()


def gaussian(x, z, bandwidth):
    """The kernel matrix, and its derivative in the first input of x."""
    gaps = (x.unsqueeze(-2) - z) / bandwidth
    values = (-0.5 * gaps.square().sum(-1)).exp()
    return values, -values * gaps[..., 0] / bandwidth
