"""The conic program of a transport estimate, and its comparison with the discrete plan."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from torchksos.features.coupling import PotentialFeatures, Whitening, sample_linear_pairs
from torchksos.features.discrete_plan import (
    Cost,
    DiscretePlan,
    detect_nonlinear_map,
    estimate_sampling_bias,
    measure_spacing,
    normalise_sample,
    select_plan_pairs,
)
from torchksos.features.squares import compute_positive_root, factorise_gram
from torchksos.kernels.base import Kernel
from torchksos.layers.squares_base import (
    bind_kernel,
    build_squares_block,
    has_default_bandwidth,
    solve_squares,
)
from torchksos.solvers import Solution, Solver
from torchksos.sum_of_squares import sum_chunks

# Pairs per centre of a potential, around the linear map and around the discrete plan.
_LINEAR_PAIRS_PER_CENTRE, _PLAN_PAIRS_PER_CENTRE = 5, 3
# Around the discrete plan: the bandwidths of the potentials and of φ, in spacings of the anchors.
_POTENTIAL_SPACINGS, _SQUARE_SPACINGS = 2.0, 0.6
_BARRIER = 1e-8
# The errors of a cost that are always allowed, relative to the program's unit and to the cost.
_SOLVER_TOLERANCE, _ROUNDING = 1e-4, 1e-12
# With more inputs than this, the discrete plan's sampling bias is always allowed for.
_MAX_UNBIASED_INPUTS = 3
# The allowance for that bias, as a multiple of its value for Gaussians.
_BIAS_MULTIPLE = 2.5


@dataclass(frozen=True)
class TransportSamples:
    """The data of a batch of transport problems.

    Attributes:
        points: x and y, `(..., N, d)` and `(..., N', d)`.
        frames: Coordinates in which the best linear map is the identity.
        is_quadratic: Whether the cost is the squared distance.
    """

    points: tuple[Tensor, Tensor]
    frames: tuple[Whitening, Whitening]
    plan: DiscretePlan
    cost: Cost
    is_quadratic: bool


@dataclass(frozen=True)
class TransportProgram:
    """`matrix @ z + offset = diag(Φ A Φᵀ)`, where z is the cost and then the potentials' weights.

    Attributes:
        features: Those of the two potentials.
        means: `(..., 1, n)` each, their means over the samples.
        unit: `(..., 1)`, the unit of z and of `offset`.
    """

    features: list[PotentialFeatures]
    means: list[Tensor]
    matrix: Tensor
    offset: Tensor
    square_features: Tensor
    unit: Tensor

    def solve(self, solver: Solver, ridge: Tensor, penalty: Tensor) -> Solution:
        """Solve with the penalties `(...)` of each problem."""
        pair_count, variable_count = self.matrix.shape[-2:]
        offset = self.offset.reshape(-1, pair_count)
        matrix, features = (
            tensor.reshape(len(offset), pair_count, -1)
            for tensor in (self.matrix, self.square_features)
        )
        block = build_squares_block(matrix, offset, features, penalty)
        first = torch.eye(variable_count, dtype=offset.dtype, device=offset.device)[0]
        quadratic = torch.diag_embed(2 * ridge.reshape(-1, 1) * (1 - first))
        linear = -first.expand(len(offset), -1)
        return solve_squares(solver, quadratic, linear, block, barrier=_BARRIER)


def assemble_transport(
    samples: TransportSamples, kernels: tuple[Kernel, Kernel], pair_count: int, plan_mask: Tensor
) -> TransportProgram:
    """The program on pairs around the discrete plan where `plan_mask`, else the linear map.

    `kernels` are those of the potentials and of φ.
    """
    frames, cost, mask = samples.frames, samples.cost, plan_mask[..., None, None]
    white_points = [frame(points) for frame, points in zip(frames, samples.points)]
    white_ends = sample_linear_pairs(
        white_points[0], white_points[1], pair_count, samples.is_quadratic
    )
    ends = [frame.undo(end) for frame, end in zip(frames, white_ends)]
    inputs, square_points = ends[0].shape[-1], torch.cat(white_ends, -1)
    bandwidth, square_bandwidth = 0.6 * inputs, 0.6 * inputs**1.5
    views = list(frames)
    centre_count = linear_count = math.ceil(pair_count / _LINEAR_PAIRS_PER_CENTRE)
    if plan_mask.any():
        centre_count = math.ceil(pair_count / _PLAN_PAIRS_PER_CENTRE)
        plan_ends = select_plan_pairs(samples.plan, centre_count, pair_count, cost)
        ends = [plan_end.where(mask, end) for plan_end, end in zip(plan_ends, ends)]
        matched, paired = [], []
        for side, points in enumerate((samples.plan.source, samples.plan.target)):
            view = normalise_sample(points)
            matched.append(view(points))
            paired.append(view(plan_ends[side]))
            spacing = measure_spacing(matched[side], paired[side][..., :centre_count, :])
            matrix = view.matrix * bandwidth / (_POTENTIAL_SPACINGS * spacing)
            views[side] = Whitening(frames[side].mean, matrix.where(mask, frames[side].matrix))
        joint = torch.cat(paired, -1)
        spacing = measure_spacing(torch.cat(matched, -1), joint[..., :centre_count, :])
        joint = joint * square_bandwidth / (_SQUARE_SPACINGS * spacing)
        square_points = joint.where(mask, square_points)

    features, means, columns = [], [], [torch.ones_like(ends[0][..., :1])]
    for points, frame, view, end in zip(samples.points, frames, views, ends):
        kernel = bind_kernel(kernels[0], end, bandwidth)
        if not has_default_bandwidth(kernels[0]):
            view = Whitening(end.new_zeros(()), torch.eye(inputs).to(end))
        centres = view(end[..., :centre_count, :])
        features.append(
            PotentialFeatures(frame, view, kernel, centres, factorise_gram(kernel, centres))
        )
        means.append(_compute_mean(features[-1], points))
        # The features are nested, so without the last ones a problem is the same in any batch.
        width = means[-1].shape[-1]
        used_mask = torch.arange(width, device=end.device) < width - centre_count + linear_count
        columns.append((features[-1](end) - means[-1]) * (used_mask | mask))

    # What depends on one side alone goes straight into its potential.
    x_mean, y_mean = (frame.mean for frame in frames)
    coupling = cost(*ends) - cost(ends[0], y_mean) - cost(x_mean, ends[1]) + cost(x_mean, y_mean)
    unit = compute_positive_root(coupling.square().mean(-1, keepdim=True))
    if not has_default_bandwidth(kernels[1]):
        square_points = torch.cat(ends, -1)
    square_kernel = bind_kernel(kernels[1], square_points, square_bandwidth)
    affine = torch.cat([columns[0], *(frame(end) for frame, end in zip(frames, ends))], -1)
    # This factor keeps the penalty on the affine features small in any dimension.
    affine = 10 * max(1, inputs / 2) ** 2 * affine
    square_features = torch.cat([affine, factorise_gram(square_kernel, square_points)], -1)
    matrix = -torch.cat(columns, -1)
    return TransportProgram(features, means, matrix, coupling / unit, square_features, unit)


def _compute_mean(features: PotentialFeatures, sample: Tensor) -> Tensor:
    width = features.factor[..., 0].numel() + sample[..., 0, :].numel() * sample.shape[-1]
    (total,) = sum_chunks(lambda x: (features(x).sum(-2, keepdim=True),), width, sample)
    return total / sample.shape[-2]


class PlanReference:
    """The cost `(...)` of the discrete plan, as a reference for estimates."""

    @torch.no_grad()
    def __init__(self, samples: TransportSamples, unit: Tensor) -> None:
        self.samples = samples
        source, target, cost = samples.plan.source, samples.plan.target, samples.cost
        x_mean, y_mean = (frame.mean for frame in samples.frames)
        self.cost = cost(source, target).mean(-1)
        self._solver_tolerance = _SOLVER_TOLERANCE * unit[..., 0] + _ROUNDING * self.cost.abs()
        self._translation = cost(x_mean, y_mean)[..., 0]
        marginal_costs = (cost(source, y_mean) + cost(x_mean, target)).mean(-1)
        #: The cost of the independent coupling; exact for a quadratic cost.
        self.independent_cost = marginal_costs - self._translation

    @torch.no_grad()
    def measure_gap(self, u: Callable[[Tensor], Tensor], v: Callable[[Tensor], Tensor]) -> Tensor:
        """The plan's cost minus the mean of the potentials over the plan's subsamples."""
        return self.cost - (u(self.samples.plan.source) + v(self.samples.plan.target)).mean(-1)

    def compare(
        self, gap: Tensor, tolerances: tuple[float, float], is_final: bool = False
    ) -> Tensor:
        """1 where an estimate is too high, -1 where it is too low, and 0 elsewhere.

        Args:
            gap: The result of `measure_gap`.
            tolerances: Fractions of the plan's cost and of the independent coupling's.
            is_final: Whether a failure rejects the estimate. Only then does the cost of the
                translation, which is estimated exactly, widen the tolerance.
        """
        scale = (self.cost - self._translation).abs()
        scale = scale.maximum(self.cost.abs()) if is_final else scale
        variation = (self.independent_cost - self._translation).abs()
        tolerance = tolerances[0] * scale + tolerances[1] * variation + self._solver_tolerance
        low_mask = gap > tolerance
        if low_mask.any() and self._bias_mask.any():
            low_mask = gap > tolerance + _BIAS_MULTIPLE * self._sampling_bias * self._bias_mask
        return (gap < -tolerance).to(gap) - low_mask.to(gap)

    @cached_property
    def _bias_mask(self) -> Tensor:
        (x, y), frames = self.samples.points, self.samples.frames
        if x.shape[-1] > _MAX_UNBIASED_INPUTS:
            return torch.ones_like(self.cost, dtype=torch.bool)
        return ~detect_nonlinear_map(frames[0](x), frames[1](y))

    @cached_property
    def _sampling_bias(self) -> Tensor:
        x, y = self.samples.points
        counts = x.shape[-2], y.shape[-2]
        return estimate_sampling_bias(self.samples.frames, counts, self.samples.cost)
