"""Subsamples and clusters that cover a set of points, whatever the order of its rows."""

import math

import torch
from torch import Tensor

from torchksos.features.squares import compute_positive_root

# Unequal factors of this relative size break the distance ties of a grid.
_TIE_BREAK = 1e-3


def gather_points(x: Tensor, index: Tensor) -> Tensor:
    """The points `index` `(..., s)` of each problem's x `(..., N, d)`."""
    return x.expand(*index.shape[:-1], -1, -1).take_along_dim(index.unsqueeze(-1), -2)


def select_subsample(x: Tensor, count: int) -> Tensor:
    """`(..., count)` indices of a stratified sample of x `(..., N, d)`; repeated if count > N.

    They are evenly spaced in the order of a k-d tree, so each region keeps its fraction of points.
    """
    from scipy.spatial import KDTree

    sample_count = x.shape[-2]
    positions = ((torch.arange(count, dtype=torch.float64) + 0.5) * sample_count / count).long()
    if count != sample_count:
        problems = x.detach().cpu().reshape(-1, *x.shape[-2:]).numpy()
        orders = [torch.tensor(KDTree(points, leafsize=1).indices) for points in problems]
        positions = torch.stack(orders)[:, positions].view(*x.shape[:-2], count)
    return positions.to(x.device).expand(*x.shape[:-2], count)


@torch.no_grad()
def select_farthest_points(x: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Farthest-point sampling of centred points `(..., N, d)` of unit scale.

    Returns:
        The indices `(..., count)` of the selected points, and for each of the N points the position
        `(..., N)` of the nearest selected one.
    """
    start = 0.1 + _TIE_BREAK * torch.arange(x.shape[-1], device=x.device).to(x).cos()
    distances = torch.linalg.vector_norm(x - start, dim=-1, keepdim=True).neg()
    labels = torch.zeros_like(distances, dtype=torch.long)
    indices = []
    for position in range(count):
        indices.append(distances.argmax(-2, keepdim=True))
        point = x.take_along_dim(indices[-1], -2)
        candidate = torch.linalg.vector_norm(x - point, dim=-1, keepdim=True)
        candidate *= 1 + _TIE_BREAK * math.cos(position)
        labels.masked_fill_(candidate < distances, position)
        distances = distances.minimum(candidate) if position else candidate
    return torch.cat(indices, -2)[..., 0], labels[..., 0]


def cluster_points(x: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Clusters of points `(..., N, d)` around those that farthest-point sampling selects.

    Returns:
        The means `(..., count, d)`, the sizes `(..., count)` and the points' labels `(..., N)`.
    """
    variance, mean = torch.var_mean(x, -2, correction=0, keepdim=True)
    seeds, labels = select_farthest_points((x - mean) / compute_positive_root(variance), count)
    padded = torch.cat([x, torch.ones_like(x[..., :1])], -1)
    totals = padded.new_zeros(*x.shape[:-2], count, padded.shape[-1])
    totals = totals.scatter_add(-2, labels.unsqueeze(-1).expand_as(padded), padded)
    sums, sizes = totals[..., :-1], totals[..., -1:].detach()
    means = (sums / sizes.clamp_min(1)).where(sizes > 0, gather_points(x, seeds))
    return means, sizes[..., 0], labels
