"""The bandwidth factors and the warp that a call takes from its data."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchksos.constraints.conditions import AffineConstraint
from torchksos.constraints.warping import is_warp_invariant
from torchksos.domains.box import BOUNDARY_TOLERANCE, Box
from torchksos.features.warp import Warp
from torchksos.features.warp_terms import WarpTerms
from torchksos.fits.summary import Adaptation
from torchksos.kernels.additive import Additive
from torchksos.kernels.base import BaseKernel, Component, Kernel
from torchksos.kernels.radial import Radial
from torchksos.objectives.dataset import Dataset
from torchksos.objectives.evidence import Evidence, predict_additive
from torchksos.objectives.likelihoods import Likelihood
from torchksos.objectives.losses import Loss
from torchksos.objectives.scoring import Targets
from torchksos.objectives.selection import (
    Candidates,
    select_defaults,
    spread_evenly,
)

#: The selection reads at most this many samples, targets, and distinct sets of weights.
MAX_SAMPLES = 4096
MAX_TARGETS = 32
MAX_WEIGHT_SETS = 4
#: With more inputs, or fewer samples for each, the defaults stay.
MAX_INPUTS, MIN_SAMPLES_PER_INPUT = 128, 5
#: Weights are capped at this multiple of their median, so that a few cannot decide.
MAX_WEIGHT_RATIO = 100.0
#: By a kernel's number of inputs: how often its bandwidths may be halved.
MAX_HALVINGS = {1: 3, 2: 1}
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


class RescaledKernel(BaseKernel):
    """A kernel whose default bandwidths are multiplied by a factor per input."""

    def __init__(self, kernel: BaseKernel, factors: tuple[float, ...]) -> None:
        super().__init__()
        self.kernel, self.factors = kernel, factors

    def components(self, domain: Box, device: torch.device) -> list[Component]:
        if len(self.factors) != domain.inputs:
            raise ValueError(
                f"The layer was adapted to {len(self.factors)} input(s), but x has {domain.inputs}."
            )
        parts = self.kernel.components(domain, device)
        for part in parts if len(parts) == 1 else (p for p in parts if len(p.inputs) == 1):
            bound, own_domain = part.kernel, domain.select(part.inputs)
            least_share = bound.range_shares(len(part.inputs))[1]
            factors, least = bound.scale.new_tensor(
                [[self.factors[j] for j in part.inputs], own_domain.widths]
            )
            bound.scale = (bound.scale * factors).maximum(least * least_share)
            bound.lengths = bound.variation_lengths(own_domain)
        return parts


def load_adaptation(layer: nn.Module, state: dict[str, Any], prefix: str) -> None:
    """Give a layer the shapes of a state's bandwidth factors and warp, before the state loads."""
    key, device = f"{prefix}bandwidth_factors", layer.get_buffer("bandwidth_factors").device
    if key not in state:
        if f"{prefix}ridge.theta" not in state:
            return
        # The bandwidths that 0.2.0 learned are relative to the fixed default.
        state[key] = torch.ones(())
    layer.bandwidth_factors = torch.empty_like(state[key], device=device)
    names = ("centres", "scales", "weights", "slopes")
    buffers = [state.get(f"{prefix}warp.{name}") for name in names]
    existing = getattr(layer, "warp", None)
    loaded = None if buffers[0] is None else Warp(*buffers, learn=bool(existing and existing.learn))
    if existing and loaded and existing.theta.shape == loaded.theta.shape:
        # An optimiser may hold this parameter.
        loaded.theta = existing.theta
    layer.warp = loaded and loaded.to(device)  # type: ignore[assignment]


def list_candidates(
    kernel: BaseKernel, input_count: int, conditions: Sequence[AffineConstraint], warps: bool
) -> dict[int, Candidates]:
    """By input, what may be chosen. It is empty unless all kernels are radial, with defaults."""
    members: list[tuple[tuple[int, ...], BaseKernel]] = [(tuple(range(input_count)), kernel)]
    if type(kernel) is Additive:
        members = sorted(kernel._members(input_count), key=lambda member: -len(member[0]))
    candidates = {}
    for group, member in members:
        if not isinstance(member, Radial) or member.bandwidth.reference is not None:
            return {}
        rescalable = member.smoothness == math.inf and 1 in (len(group), len(members))
        share = member.range_shares(len(group))[0] * member.relative_length
        for axis, learned_factor in zip(group, _read_learned_factors(member) * len(group)):
            candidates[axis] = Candidates(
                share,
                MAX_HALVINGS.get(len(group), 0) * rescalable,
                warps and all(is_warp_invariant(condition, axis) for condition in conditions),
                learned_factor,
            )
    return candidates


def _read_learned_factors(kernel: Kernel) -> list[float]:
    thetas: Any = kernel.bandwidth.theta.tolist()
    # Only narrowing matters. With this order of arguments, NaN counts as zero.
    return [math.exp(max(-10, min(0, t))) for t in (thetas if type(thetas) is list else [thetas])]


def take_subsample(dataset: Dataset, limit: int = MAX_SAMPLES) -> Dataset:
    """At most `limit` samples with weight, of a flattened dataset whose problems share x."""
    count = dataset.x.shape[1]
    if count <= limit:
        return dataset
    counted = dataset.counted()
    index = None if counted is None else counted.any(0).nonzero()[:, 0]
    count = count if index is None else len(index)
    if count > limit:
        # Unlike a fixed stride, this sequence cannot resonate with a periodic design.
        spread = np.unique((np.arange(limit) * _GOLDEN_RATIO % 1 * count).astype(np.int64))
        positions = torch.from_numpy(spread).to(dataset.x.device)
        index = positions if index is None else index[positions]
    return dataset.map(lambda tensor: tensor.detach()[:, index])


def select_adaptation(
    dataset: Dataset, domain: Box, candidates: dict[int, Candidates], loss: Loss
) -> Adaptation:
    """The evidence's choice for the result of `take_subsample`."""
    axes = sorted(candidates)
    if len(axes) > min(MAX_INPUTS, dataset.x.shape[1] / MIN_SAMPLES_PER_INPUT):
        return Adaptation()
    x, widths = dataset.x.numpy(force=True)[0], domain.widths
    unit = np.array([(x[:, axis] - domain.low[axis]) / widths[axis] for axis in axes])
    y, weights, offset = _read_targets(dataset, separate=isinstance(loss, Likelihood))
    options = [candidates[axis] for axis in axes]
    if (
        dataset.weights is not None
        or unit.min() < -BOUNDARY_TOLERANCE
        or unit.max() > 1 + BOUNDARY_TOLERANCE
    ):
        is_inside = (np.abs(unit - 0.5) <= 0.5 + BOUNDARY_TOLERANCE).all(0)
        has_weight = weights.any((0, 1))
        if (has_weight & ~is_inside).any():
            options = [own._replace(warpable=False) for own in options]
        kept, sets = has_weight & is_inside, (weights * is_inside).any((1, 2))
        if not kept.any():
            return Adaptation()
        unit, y, weights, offset = (
            unit[:, kept],
            *(a[sets][..., kept] for a in (y, weights, offset)),
        )
    is_binary = False
    if isinstance(loss, Likelihood):
        y, weights, is_binary = _linearise(
            loss, unit, y, weights, offset, [own.share for own in options]
        )
    if not is_binary and (dataset.weights is not None or isinstance(loss, Likelihood)):
        medians = [np.median(own[own > 0]) for own in weights]
        weights = np.minimum(weights, MAX_WEIGHT_RATIO * np.reshape(medians, (-1, 1, 1)))

    choices = select_defaults(unit, Evidence.build(y, weights, is_binary), options)
    factors = [1.0] * domain.inputs
    terms: list[WarpTerms | None] = [None] * domain.inputs
    for axis, choice in zip(axes, choices):
        factors[axis] = choice.factor
        terms[axis] = choice.terms and choice.terms.rescale(domain.low[axis], widths[axis])
    adaptation = Adaptation(None if set(factors) == {1.0} else tuple(factors))
    if any(terms):
        warp = Warp.from_terms(terms, learn=False).to(dataset.x.device)
        return replace(adaptation, warp=warp)
    return adaptation


def _read_targets(dataset: Dataset, separate: bool) -> list[np.ndarray]:
    """y `(T, P, N)`, the weights `(T, 1, N)` and the offsets. With `separate`, P is one."""

    def read(tensor: Tensor | None, default: float) -> np.ndarray:
        if tensor is None:
            return np.full((1, 1, dataset.x.shape[1]), default)
        return tensor.numpy(force=True).mT

    y, weights, offset = read(dataset.y, 0), read(dataset.weights, 1.0), read(dataset.offset, 0.0)
    if weights.shape[:2] == (1, 1) and not separate:
        y = y.reshape(1, -1, y.shape[-1])
        return [y[:, :: math.ceil(y.shape[1] / MAX_TARGETS)], weights, offset[:1, :1]]
    arrays = np.broadcast_arrays(y, weights, offset)
    target_count = math.prod(arrays[0].shape[:2])
    index = np.arange(0, target_count, math.ceil(target_count / MAX_WEIGHT_SETS))
    return [array[*np.unravel_index(index, array.shape[:2]), None] for array in arrays]


@torch.no_grad()
def _linearise(
    loss: Likelihood,
    unit: np.ndarray,
    y: np.ndarray,
    weights: np.ndarray,
    offset: np.ndarray,
    shares: list[float],
) -> tuple[np.ndarray, np.ndarray, bool]:
    """A pilot fit's working targets and weights, and whether these are exact precisions."""
    unit = np.array([spread_evenly(values) for values in unit])

    def smooth(working_y: Tensor, working_weights: Tensor) -> Tensor:
        return torch.from_numpy(
            predict_additive(unit, working_y.numpy(), working_weights.numpy(), shares)
        )

    targets = Targets.build(loss, *(torch.tensor(array) for array in (y, weights, offset)))
    working_y, working_weights = targets.linearise(targets.run_fisher_scoring(smooth))
    working_weights = working_weights * targets.count_samples().unsqueeze(-1)
    return working_y.numpy(), working_weights.numpy(), bool(targets.binarity.min() > 0.5)
