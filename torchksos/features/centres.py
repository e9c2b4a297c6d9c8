"""Choosing the points whose kernel sections span the features."""

import math
import operator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from torchksos.domains.box import Box
from torchksos.errors import TooLargeError
from torchksos.kernels.base import Kernel
from torchksos.kernels.radial import Cauchy, Gaussian
from torchksos.tensors import cat_problems, find_true_indices, take

#: The most features of one kernel.
MAX_RANK = 1200
#: The most rows of data that become centres of a rough kernel.
MAX_DATA_CENTRES = 600

# By the number of inputs: the residual at which pivoting stops, and the candidates along an
# input, per length and in any case.
_PIVOTING = {1: (1e-12, 6.0, 24), 2: (1e-10, 2.8, 12), 3: (1e-8, 1.8, 7)}


@dataclass(frozen=True)
class Sites:
    """Where the features must be good, in the kernel's own inputs.

    Attributes:
        rows: The data `(B, N, d)`, or None if there is none that all processes share.
        counted: `(B, N)`, which rows have weight; None for all.
        anchors: `(B, M, d)` each: the points of equalities and of sampled constraints.
    """

    domain: Box
    device: torch.device
    rows: Tensor | None = None
    counted: Tensor | None = None
    anchors: tuple[Tensor, ...] = ()

    def select(self, inputs: tuple[int, ...]) -> "Sites":
        if inputs == tuple(range(self.domain.inputs)):
            return self
        rows = None if self.rows is None else self.rows[..., list(inputs)]
        anchors = tuple(points[..., list(inputs)] for points in self.anchors)
        return Sites(self.domain.select(inputs), self.device, rows, self.counted, anchors)


def round_length(length: float, width: float) -> float:
    """The length as a share of the width, rounded down so that a small change keeps the plan."""
    return 2 ** ((math.floor(4 * math.log2(length / width) + 0.137) - 0.137) / 4)


def pivots(gram: Tensor, tolerance: float) -> np.ndarray:
    """The rows that a pivoted Cholesky factorisation takes until the residual is that small."""
    order, residuals = _pivoted(gram, tolerance)
    return order[: len(residuals)]


def _pivoted(gram: Tensor, tolerance: float) -> tuple[np.ndarray, np.ndarray]:
    """All rows, best first, and the residual's share before each one that was needed."""
    from scipy.linalg.lapack import dpstrf

    matrix = gram.detach().cpu().numpy()
    largest = matrix.diagonal().max()
    factor, order, rank, _ = dpstrf(matrix.T, lower=True, tol=tolerance * largest)
    return order.astype(np.int64) - 1, factor.diagonal()[: max(rank, 1)] ** 2 / (largest or 1)


@torch.no_grad()
def select_spanning_centres(kernel: Kernel, sites: Sites) -> Tensor:
    """Centres of a smooth kernel that span the domain, and any data outside it, best first.

    Each row of the result `(r, d + 1)` ends in the share of k(x, x) that the earlier ones miss.
    """
    domain = sites.domain
    shares = tuple(map(round_length, kernel.lengths, domain.widths))
    free = tuple(b > a for a, b in zip(domain.low, domain.high))
    if math.prod(1 / share + 1 for share, moves in zip(shares, free) if moves) > MAX_RANK / 3:
        raise TooLargeError(
            f"The bandwidth {kernel.scale.tolist()} is too small for {domain}: it would take over "
            f"{MAX_RANK} features. Widen the bandwidth, or use an Additive kernel."
        )
    if (outside_samples := _find_outside_samples(sites)) is None and type(kernel) in (
        Gaussian,
        Cauchy,
    ):
        chosen = _get_unit_pivots(type(kernel), shares, free)  # type: ignore[arg-type]
    else:
        lower, widths = kernel.scale.new_tensor([domain.low, domain.widths])
        rounding = widths.new_tensor(shares) / widths.new_tensor(kernel.lengths)
        probe = kernel.placed(kernel.scale * rounding, (kernel.origin - lower) / widths)
        chosen = _find_pivots(
            probe,
            shares,
            free,
            None if outside_samples is None else (outside_samples - lower) / widths,
        )
    if chosen is None:
        raise ValueError(f"{type(kernel).__name__} overflows on {domain}: widen its bandwidth.")
    return torch.from_numpy(chosen * (*domain.widths, 1) + (*domain.low, 0)).to(sites.device)


@lru_cache(maxsize=512)
def _get_unit_pivots(
    kind: type[Kernel], shares: tuple[float, ...], free: tuple[bool, ...]
) -> np.ndarray | None:
    scale = torch.tensor(shares, dtype=torch.float64) / kind.relative_length
    return _find_pivots(kind(learn=False).placed(scale, 0 * scale), shares, free, None)


def _find_pivots(
    probe: Kernel, shares: tuple[float, ...], free: tuple[bool, ...], extra: Tensor | None
) -> np.ndarray | None:
    """The centres on the unit box with their residuals; None if the kernel overflows."""
    tolerance, density, least = _PIVOTING[max(1, sum(free))]
    counts = [least + density / share if moves else 1 for share, moves in zip(shares, free)]
    unit = probe.scale.new_tensor(_candidates(counts))
    unit = unit if extra is None else torch.cat([unit, extra])
    gram = probe(unit, unit)
    if not gram.isfinite().all():
        return None
    order, residuals = _pivoted(gram, tolerance)
    return np.column_stack([unit.numpy(force=True)[order[: len(residuals)]], residuals])[:MAX_RANK]


def _candidates(counts: list[float]) -> np.ndarray:
    """A grid on the unit box that is denser near the faces, where derivatives need it."""
    shrink = min(1.0, (4000 / math.prod(counts)) ** (1 / len(counts)))
    axes = []
    for count in counts:
        even = np.linspace(0, 1, max(1, int(count * shrink)))
        axes.append(0.5 * even + 0.25 * (1 - np.cos(np.pi * even)))
    return np.stack(np.meshgrid(*axes, indexing="ij"), -1).reshape(-1, len(counts))


def _find_outside_samples(sites: Sites) -> Tensor | None:
    """Some of the rows that count and lie outside the domain."""
    if sites.rows is None:
        return None
    lowest, highest = (end.tolist() for end in sites.rows.detach().flatten(0, 1).aminmax(dim=0))
    if all(map(operator.le, (*sites.domain.low, *highest), (*lowest, *sites.domain.high))):
        return None
    outside = ~sites.domain.contains(sites.rows)
    outside = outside if sites.counted is None else outside & sites.counted
    if not outside.any():
        return None
    outside_samples = sites.rows.expand(len(outside), -1, -1)[outside]
    return outside_samples[:: math.ceil(len(outside_samples) / MAX_DATA_CENTRES)]


def select_representer_centres(kernel: Kernel, sites: Sites) -> Tensor:
    """Centres `(B, r, d)` at the data, the anchors and a grid, differentiable in the first two.

    These serve kernels whose rank over the whole domain is out of reach.
    """
    domain = sites.domain
    lengths = 1 / min(map(round_length, kernel.lengths, domain.widths))
    if domain.inputs == 1 and lengths > MAX_RANK / 3:
        raise TooLargeError(
            f"The bandwidth {kernel.scale.tolist()} is too small for {domain}: widen it to at "
            "least 1/370 of the range."
        )
    density = 8 / (1 + (kernel.smoothness or 0) / 2)
    count = min(math.ceil(density * max(8, lengths)), 256) if domain.inputs == 1 else 256
    parts = list(sites.anchors)
    if sites.rows is not None:
        # Along one input, a few of many rows serve a smoother kernel.
        thinned = int(
            MAX_DATA_CENTRES / (1 + (kernel.smoothness or 0 if domain.inputs == 1 else 0))
        )
        parts.append(_select_weighted_samples(sites.rows, sites.counted, domain, thinned))
    if sites.rows is None:
        count = max(count, 256)
    if domain.inputs <= 3 or not parts:
        parts.append(domain.points(count).to(sites.device)[None])
    room = MAX_RANK - sum(part.shape[1] for part in parts[len(sites.anchors) :])
    stride = math.ceil(sum(part.shape[1] for part in sites.anchors) / room)
    parts[: len(sites.anchors)] = [part[:, ::stride] for part in sites.anchors]
    centres = cat_problems(parts, 1)
    return (
        centres if kernel.smoothness == 0 or domain.inputs > 3 else _sort_by_pivots(kernel, centres)
    )


def _sort_by_pivots(kernel: Kernel, centres: Tensor) -> Tensor:
    """In pivoted order. Otherwise large coefficients meet tiny pivots, and predictions round."""
    with torch.no_grad():
        orders = [_pivoted(kernel(own, own), 1e-15)[0] for own in centres]
    return take(centres, torch.from_numpy(np.stack(orders)).to(centres.device))


def _select_weighted_samples(
    rows: Tensor, counted: Tensor | None, domain: Box, thinned: int
) -> Tensor:
    """The rows with weight; if there are too many, `thinned` of them at even ranks."""
    if counted is not None:
        index, real = find_true_indices(counted)
        rows = torch.where(real.unsqueeze(-1), take(rows, index), rows.new_tensor(domain.low))
    if rows.shape[1] <= MAX_DATA_CENTRES:
        return rows
    mixture = torch.arange(2, 2 + domain.inputs, device=rows.device).double().sqrt()
    order = (rows.detach() @ (mixture / rows.new_tensor(domain.widths))).argsort(dim=1)
    ranks = torch.linspace(0, rows.shape[1] - 1, thinned, device=rows.device)
    return take(rows, order[:, ranks.long().clamp_max(rows.shape[1] - 1)])
