"""The constant slopes with which a convex or concave function continues beyond its domain.

`F(x) = f(clamp(x)) + Σ_j s_j (x_j - clamp(x_j))` is convex if f is convex on the box, s_j is at
least `∂_j f` on the whole upper face of input j, and s_j is at most `∂_j f` on the lower face: each
piece of F is convex, and its gradient jumps outwards at every face.
"""

import math

import torch
from torch import Tensor

from torchksos.features.feature_map import Summand
from torchksos.fits.outside_rule import CURVATURE_SIGNS, Mode, is_slope_limit
from torchksos.kernels.base import raised
from torchksos.objectives.problem import Problem

# The grid on a face has this many points per length of the kernel, and at most so many in all.
POINTS_PER_LENGTH = 12
MAX_FACE_POINTS = 1024


def bound_boundary_slopes(problem: Problem, z: Tensor, modes: tuple[Mode, ...]) -> Tensor:
    """`(B, 2, d, Q)`: the slopes below and above each input whose mode needs them; else zero."""
    space = problem.space
    weights = z[:, : space.outputs * space.rank].view(-1, space.outputs, space.rank).mT
    blocks = weights.split([summand.size for summand in space.summands], 1)
    columns = []
    for axis, mode in enumerate(modes):
        slopes = z.new_zeros(len(z), 2, space.outputs)
        if mode in CURVATURE_SIGNS:
            signs = CURVATURE_SIGNS[mode] * z.new_tensor([[-1.0], [1.0]])
            for summand, block in zip(space.summands, blocks):
                if axis in summand.inputs:
                    slopes = slopes + _bound_summand(problem, summand, block, axis, signs)
            slopes = _clamp_to_slope_limits(problem, slopes, axis)
        columns.append(slopes)
    return torch.stack(columns, 2)


def _bound_summand(
    problem: Problem, summand: Summand, weights: Tensor, axis: int, signs: Tensor
) -> Tensor:
    """`(B, 2, Q)`: a bound of one summand's slope on both faces, from above where the sign is 1."""
    basis, box = summand.basis, problem.domain.select(summand.inputs)
    own_axis, input_count = summand.inputs.index(axis), len(summand.inputs)
    order = raised((0,) * input_count, own_axis)
    is_smooth = basis.smoothness == math.inf
    max_count = max(2, int(MAX_FACE_POINTS ** (1 / max(1, input_count - 1))))

    # A smooth function is sampled at the cells' vertices, and any other at their centres.
    grids, spacings = [], []
    for index, (low, high, length) in enumerate(zip(box.low, box.high, basis.lengths)):
        count = min(max_count, math.ceil(POINTS_PER_LENGTH * (high - low) / length) + 1)
        count = count if is_smooth else max_count
        grid = torch.linspace(low, high, 2 * count + 1, dtype=weights.dtype, device=weights.device)
        grids.append(grid[:: 2 * count] if index == own_axis else grid[1 - is_smooth :: 2])
        spacings.append(0.0 if index == own_axis else (high - low) / count)
    points = torch.stack(torch.meshgrid(*grids, indexing="ij"), -1).movedim(own_axis, 0)
    points = points.reshape(1, -1, input_count)
    values = basis.sections(points, order, 0) @ (basis.transform @ weights)

    if input_count == 1:
        return summand.gain * values
    if is_smooth:
        # Multilinear interpolation errs by at most Σ h²/8 times the second derivatives.
        lower, upper = points.new_tensor([[[box.low]], [[box.high]]])
        errors = [
            spacing**2 / 8 * basis.bound(raised(order, index, 2), 0, lower, upper)
            for index, spacing in enumerate(spacings)
        ]
        error = sum(errors[1:], errors[0])
    else:
        radius = points.new_tensor(spacings) / 2
        error = basis.modulus(order, 0, points - radius, points + radius)
    margin = error.unsqueeze(-1) * torch.linalg.vector_norm(weights, dim=1, keepdim=True)
    values, margin = (t.unflatten(1, (2, -1)) for t in torch.broadcast_tensors(values, margin))
    return summand.gain * signs * (signs.unsqueeze(-1) * values + margin).amax(2)


def _clamp_to_slope_limits(problem: Problem, slopes: Tensor, axis: int) -> Tensor:
    """A constraint on the slope is a bound on the faces too, so the tighter one serves."""
    outputs = list(slopes.unbind(-1))
    for condition in problem.inequalities:
        if is_slope_limit(condition, axis):
            (term,), offset = condition.terms, condition.entries[0].offset
            assert isinstance(offset, Tensor | float)
            clamp = torch.clamp_min if term.coefficient > 0 else torch.clamp_max
            outputs[term.output] = clamp(outputs[term.output], -offset / term.coefficient)
    return torch.stack(outputs, -1)
