"""The usual monotone layers of deep learning, which benchmarks/networks.py compares with."""

import math

import torch
from torch import nn
from torch.nn.functional import pad, softplus


def build_mlp(input_count, output_count, width=64):
    return nn.Sequential(
        nn.Linear(input_count, width),
        nn.SiLU(),
        nn.Linear(width, width),
        nn.SiLU(),
        nn.Linear(width, output_count),
    )


def interpolate_linearly(values, position):
    """Values `(B, K)` at the knots 0 to K - 1, read at positions `(B, M)`, with linear tails."""
    index = position.detach().floor().clamp(0, values.shape[1] - 2).long()
    return torch.lerp(values.gather(1, index), values.gather(1, index + 1), position - index)


class PiecewiseLinear(nn.Module):
    """An increasing function per channel with softplus slopes. It starts as the identity."""

    def __init__(self, channel_count, lower=-3.0, upper=3.0, knot_count=32):
        super().__init__()
        self.lower, self.spacing = lower, (upper - lower) / (knot_count - 1)
        self.slopes = nn.Parameter(
            torch.full((channel_count, knot_count - 1), math.log(math.e - 1))
        )
        self.bias = nn.Parameter(torch.full((channel_count, 1), lower))

    def forward(self, x):
        values = self.bias + self.spacing * pad(softplus(self.slopes), (1, 0)).cumsum(1)
        return interpolate_linearly(values, (x.T - self.lower) / self.spacing).T


class CumulativeSoftplus(nn.Module):
    """An increasing curve on [0, 1] per context: a start value and softplus increments."""

    def __init__(self, context_features, knot_count=32):
        super().__init__()
        self.network = build_mlp(context_features, knot_count)

    def forward(self, x, context):
        outputs = self.network(context)
        increments = softplus(outputs[:, 1:]) / (outputs.shape[1] - 1)
        values = torch.cat([outputs[:, :1], increments], 1).cumsum(1)
        return interpolate_linearly(values, x * (values.shape[1] - 1))


class CumulativeSoftplusSurface(nn.Module):
    """A surface on the unit square per context, bilinear between the nodes of a grid.

    Two cumulative sums make it convex and decreasing in the first input. Nothing binds the second.
    """

    def __init__(self, context_features, shape=(17, 8)):
        super().__init__()
        self.shape, self.network = shape, build_mlp(context_features, math.prod(shape))

    def forward(self, x, context):
        rows, columns = self.shape
        increments = softplus(self.network(context).view(-1, rows, columns) - 2.5) / rows
        levels, slopes = increments[:, :1] * rows, increments[:, 1:].cumsum(1) / 2
        grid = torch.cat([levels, slopes], 1).cumsum(1).flip(1).unsqueeze(1)
        points = (2 * x - 1).flip(-1).unsqueeze(1)
        return nn.functional.grid_sample(grid, points, align_corners=True)[:, 0, 0]
