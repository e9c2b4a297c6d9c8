"""A surrogate gradient for the inputs of a monotone fit that has come out flat.

If the targets fall where the fit must rise, the fit is a constant, and no small change of x alters
it. An encoder that starts the wrong way round would then never get a gradient.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchksos.driver import Result
from torchksos.fits.outside_rule import is_slope_limit
from torchksos.objectives.dataset import Dataset
from torchksos.objectives.problem import Problem
from torchksos.objectives.statistics import Total
from torchksos.tensors import as_float64

#: A fit is flat if it varies over the samples by less than this share of the data's scale.
FLAT_SHARE = 1e-3


def attach_flat_gradient(result: Result, dataset: Dataset, total: Total) -> Result:
    """The result, whose flat fits give x a gradient that orders the samples by their targets."""
    problem = result.problem
    signs = [[0.0] * problem.domain.inputs for _ in range(problem.space.outputs)]
    for condition in problem.inequalities:
        for axis, width in enumerate(problem.domain.widths):
            if is_slope_limit(condition, axis) and _has_zero_offset(condition.entries[0].offset):
                (term,) = condition.terms
                signs[term.output][axis] += (1 if term.coefficient > 0 else -1) / width
    if not any(map(any, signs)):
        return result
    return replace(
        result, z=_FlatGradient.apply(result.z, dataset.x, result, (dataset, signs, total))
    )


def _has_zero_offset(offset: Any) -> bool:
    return not as_float64(offset).any()


class _FlatGradient(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, z: Tensor, x: Tensor, result: Result, arguments: tuple[Any, ...]
    ) -> Tensor:
        # No fit is flat against a scale of zero, so a failed problem keeps its zero gradient.
        scale = result.scale * result.ok.unsqueeze(-1) if result.failures else result.scale
        ctx.saved = result.problem, z.detach(), scale, *arguments
        return z.view_as(z)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        with torch.no_grad():
            return gradient, _compute_surrogate(gradient, *ctx.saved), None, None


def _compute_surrogate(
    gradient: Tensor,
    problem: Problem,
    z: Tensor,
    scale: Tensor,
    dataset: Dataset,
    signs: list[list[float]],
    total: Total,
) -> Tensor | None:
    """Minus the gradient of each flat fit's covariance of x and y, in the size of `gradient`."""
    y = dataset.y.mT
    weights = torch.ones_like(y) if dataset.weights is None else dataset.weights.mT
    weights = weights / total(weights.sum(-1, keepdim=True)).clamp_min(1e-300)

    def centre(values: Tensor) -> tuple[Tensor, Tensor]:
        centred = values - total((weights * values).sum(-1, keepdim=True))
        return centred, total((weights * centred.square()).sum(-1)).sqrt()

    columns = problem.space.output_columns(z.device)
    values = (problem.space.design(dataset.x) @ z[:, columns].unsqueeze(-1)).squeeze(-1)
    is_flat = centre(values)[1] < FLAT_SHARE * scale
    if not problem.cost.is_separable:
        # A mixture's other components still pass gradients.
        is_flat = is_flat.all(1, keepdim=True)
    if not is_flat.any():
        return None
    targets, target_scale = centre(y)
    gradient_norm = total(gradient)[:, columns].norm(dim=-1)
    strength = is_flat * gradient_norm * scale / target_scale.clamp_min(1e-150)
    surrogate = -(strength.unsqueeze(-1) * weights * targets).mT @ z.new_tensor(signs)
    return surrogate.sum_to_size(dataset.x.shape)
