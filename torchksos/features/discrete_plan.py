"""The exact transport plan between subsamples, which places the pairs and checks the estimate."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from torchksos.features.clusters import gather_points, select_farthest_points, select_subsample
from torchksos.features.coupling import Whitening
from torchksos.features.squares import compute_positive_root

type Cost = Callable[[Tensor, Tensor], Tensor]

#: The size of the subsamples. The assignment's work grows with its cube.
MAX_PLAN_SAMPLES = 1000
# The most Gaussian points that are simulated to estimate the plan's sampling bias.
_MAX_SIMULATED_SAMPLES = 8000
# The two-sample test rejects a linear map at this many standard deviations.
_TEST_THRESHOLD = 2.5
# Its kernels are `exp(-rate ‖x - y‖² / d)`: wide ones see a bent map, narrow ones many modes.
_TEST_RATES = (2, 16, 128)
# The least spacing, relative to a sample's standard deviation.
_MIN_SPACING = 2e-3


@dataclass(frozen=True)
class DiscretePlan:
    """Subsamples `(..., n, d)`, ordered so that the optimal plan pairs equal positions."""

    source: Tensor
    target: Tensor


def match_samples(x: Tensor, y: Tensor, cost: Cost) -> DiscretePlan:
    """Solve the assignment problem between stratified subsamples of x and y `(..., N, d)`."""
    from scipy.optimize import linear_sum_assignment

    count = min(max(x.shape[-2], y.shape[-2]), MAX_PLAN_SAMPLES)
    x, y = (gather_points(sample, select_subsample(sample, count)) for sample in (x, y))
    columns = []
    with torch.no_grad():
        for source, target in zip(x.reshape(-1, *x.shape[-2:]), y.reshape(-1, *y.shape[-2:])):
            matrix = cost(source.unsqueeze(1), target.unsqueeze(0))
            # Removing the row and column means keeps the plan and shortens the search.
            matrix = matrix - matrix.mean(0, keepdim=True)
            matrix = matrix - matrix.mean(1, keepdim=True)
            columns.append(torch.from_numpy(linear_sum_assignment(matrix.cpu().numpy())[1]))
    index = torch.stack(columns).to(x.device).view(x.shape[:-1])
    return DiscretePlan(x, gather_points(y, index))


@torch.no_grad()
def estimate_sampling_bias(
    frames: tuple[Whitening, Whitening], sample_counts: tuple[int, int], cost: Cost
) -> Tensor:
    """`(...)`: what sampling adds to the plan's cost, for Gaussians with the samples' moments."""
    generator, mean = torch.Generator().manual_seed(0), frames[0].mean
    shapes = [(min(count, _MAX_SIMULATED_SAMPLES), mean.shape[-1]) for count in sample_counts]
    draws = [torch.randn(shape, generator=generator, dtype=mean.dtype) for shape in shapes]
    x, y = (
        frame.undo(draw.to(mean.device).expand(*mean.shape[:-2], -1, -1))
        for frame, draw in zip(frames, draws)
    )
    plan = match_samples(x, y, cost)
    images = frames[1].undo(frames[0](plan.source)), frames[0].undo(frames[1](plan.target))
    linear_cost = (cost(plan.source, images[0]) + cost(images[1], plan.target)) / 2
    return (cost(plan.source, plan.target) - linear_cost).mean(-1).clamp_min(0)


@torch.no_grad()
def detect_nonlinear_map(x: Tensor, y: Tensor) -> Tensor:
    """`(...)`: whether a kernel two-sample test tells whitened samples `(..., N, d)` apart."""
    count = min(x.shape[-2], y.shape[-2], MAX_PLAN_SAMPLES)
    x, y = (gather_points(sample, select_subsample(sample, count)) for sample in (x, y))
    off_diagonal = 1 - torch.eye(count, dtype=x.dtype, device=x.device)
    discrepancy, variance = x.new_zeros(2, len(_TEST_RATES), *x.shape[:-2])
    for first, second, weight in ((x, x, 1), (y, y, 1), (x, y, -2)):
        exponents = torch.cdist(first, second).square_().div_(-x.shape[-1])
        for index, rate in enumerate(_TEST_RATES):
            # The clamp avoids slow subnormal numbers.
            gram = (rate * exponents).clamp_min_(-200).exp_().mul_(off_diagonal)
            discrepancy[index] += weight * gram.mean((-2, -1))
            gram -= gram.mean(-1, keepdim=True)
            gram -= gram.mean(-2, keepdim=True)
            variance[index] += 2 * abs(weight) * gram.mul_(off_diagonal).square_().mean((-2, -1))
    return (discrepancy > _TEST_THRESHOLD * variance.sqrt() / count).any(0)


def normalise_sample(x: Tensor) -> Whitening:
    """Coordinates with mean zero and total variance one that keep the sample's shape."""
    variance, mean = torch.var_mean(x, -2, correction=0, keepdim=True)
    identity = torch.eye(x.shape[-1], dtype=x.dtype, device=x.device)
    return Whitening(mean, identity / compute_positive_root(variance.sum(-1, keepdim=True)))


def select_plan_pairs(
    plan: DiscretePlan, anchor_count: int, pair_count: int, cost: Cost
) -> tuple[Tensor, Tensor]:
    """Both ends `(..., pair_count, d)` of pairs on and around the plan.

    The first `anchor_count` are matched pairs that cover the plan. Each of the others joins the
    source of one of those to the target of another, where exchanging the targets costs least.
    """
    sides = plan.source, plan.target
    joint = torch.cat([normalise_sample(side)(side) for side in sides], -1)
    anchors = select_farthest_points(joint, anchor_count)[0]
    source, target = (gather_points(side, anchors) for side in sides)
    with torch.no_grad():
        matrix = cost(source.unsqueeze(-2), target.unsqueeze(-3))
        matrix = matrix - matrix.diagonal(dim1=-2, dim2=-1).unsqueeze(-1)
        exchange_cost = matrix + matrix.mT
        exchange_cost.diagonal(dim1=-2, dim2=-1).fill_(-math.inf)
        ranks = exchange_cost.argsort(dim=-1, stable=True).argsort(-1)
        order = ranks.minimum(ranks.mT).flatten(-2).argsort(dim=-1, stable=True)
        order = order[..., torch.arange(pair_count, device=order.device) % anchor_count**2]
    return gather_points(source, order // anchor_count), gather_points(target, order % anchor_count)


def measure_spacing(points: Tensor, anchors: Tensor) -> Tensor:
    """`(..., 1, 1)`: the root mean square distance from a point to its second nearest anchor."""
    distances = torch.cdist(points.detach(), anchors.detach())
    index = distances.topk(min(2, anchors.shape[-2]), largest=False)[1][..., -1]
    squares = (points - gather_points(anchors, index)).square().sum(-1, keepdim=True)
    return (squares.mean(-2, keepdim=True) + _MIN_SPACING**2).sqrt()
