"""The values and derivatives of a batch of fitted functions, which need no solver."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from torchksos.errors import OutsideDomainError, UnsupportedError
from torchksos.features.basis import Basis
from torchksos.features.feature_map import FeatureMap
from torchksos.features.warp import BoundWarp
from torchksos.fits.boundary_slopes import bound_boundary_slopes
from torchksos.fits.outside import Extension
from torchksos.fits.outside_rule import CURVATURE_SIGNS
from torchksos.kernels.base import Order
from torchksos.objectives.problem import Problem
from torchksos.tensors import apply_in_chunks, select_problems


class Predictor(nn.Module):
    """B functions `intercept + Σ sections(x) @ coefficients`, extended beyond their domain.

    Points are float64 `(B, M, d)`, or `(1, M, d)` for all; values are `(B, M, Q)`.

    Args:
        groups: The inputs that each basis reads.
        sizes: The number of sections of each basis.
        coefficients: `(B, sum(sizes), latents)`.
        intercept: `(B, Q)`.
        warp: What is applied to the points first. The bases and the extension take its results.
    """

    problem_buffers = ("coefficients", "intercept")
    bases: Any
    groups: list[tuple[int, ...]]
    sizes: list[int]
    coefficients: Tensor
    intercept: Tensor
    extension: Extension
    warp: BoundWarp | None

    def __init__(
        self,
        bases: Iterable[Basis],
        groups: list[tuple[int, ...]],
        sizes: list[int],
        coefficients: Tensor,
        intercept: Tensor,
        extension: Extension,
        warp: BoundWarp | None = None,
    ) -> None:
        super().__init__()
        # Each call of a layer builds one, and `nn.Module.__setattr__` is slow.
        vars(self).update(groups=groups, sizes=sizes)
        self._modules.update(extension=extension, bases=nn.ModuleList(bases))
        self._buffers.update(coefficients=coefficients, intercept=intercept)
        (vars(self) if warp is None else self._modules)["warp"] = warp

    @property
    def inputs(self) -> int:
        return self.extension.domain.inputs

    @property
    def outputs(self) -> int:
        return self.intercept.shape[-1]

    def select(self, index: Tensor) -> "Predictor":
        """The predictor of some of the problems."""

        predictor = select_problems(self, index)
        if len(self.intercept) == 1:
            predictor._buffers.update(
                {name: getattr(self, name)[index] for name in self.problem_buffers}
            )
        return predictor

    def forward(
        self, x: Tensor, order: Order, precision: float, dtype: torch.dtype, allow_nan: bool = True
    ) -> Tensor:
        """A derivative in float64; the arguments are those of `Extension`."""
        self.validate_order(order)

        def evaluate(u: Tensor, order: Order) -> Tensor:
            return self.extension(self.expansion, u, order, precision, dtype, allow_nan=allow_nan)

        if self.warp is None:
            return evaluate(x, order)
        try:
            return self.warp.compose(evaluate, x, order)
        except OutsideDomainError as error:
            # The message quotes the warped point.
            raise OutsideDomainError(f"A query{str(error).partition(']')[2]}") from None

    def validate_order(self, order: Order) -> None:
        for basis, group in zip(self.bases, self.groups) if any(order) else ():
            # Sections of a kernel have twice the derivatives that its roughest functions have.
            read = sum(order[axis] for axis in group) == sum(order)
            if read and basis.smoothness is not None and sum(order) > 2 * basis.smoothness + 1:
                raise UnsupportedError(
                    f"A fit with {basis.name} has no derivative of order {order}: use a smoother "
                    "kernel."
                )

    def expansion(self, x: Tensor, order: Order) -> Tensor:
        """A derivative of the kernel expansion itself."""
        coefficients, intercept, sizes = self.coefficients, self.intercept, self.sizes
        blocks = coefficients.split(sizes, 1) if len(sizes) > 1 else (coefficients,)

        def evaluate_chunk(x: Tensor) -> Tensor:
            total = None if any(order) else intercept.unsqueeze(1)
            for basis, group, block in zip(self.bases, self.groups, blocks):
                own = tuple(order[axis] for axis in group)
                if sum(own) == sum(order):
                    points = x if len(group) == x.shape[-1] else x[..., list(group)]
                    channels = range(basis.channels or 1)
                    parts = [_contract(basis.sections(points, own, q), block) for q in channels]
                    values = torch.cat(parts, -1) if len(parts) > 1 else parts[0]
                    total = values if total is None else total + values
            if total is None:
                return intercept.new_zeros(intercept.shape[0], x.shape[1], intercept.shape[1])
            return total

        problem_count = max(x.shape[0], *map(_count_problems, self.bases))
        parts = apply_in_chunks(evaluate_chunk, problem_count * max(sizes), x)
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


def build_predictor(
    problem: Problem, z: Tensor, extension: Extension, warp: BoundWarp | None = None
) -> Predictor:
    """The functions of the variables `z` `(B, n)`, which are in the user's units."""
    space, intercept = problem.space, problem.cost.centre
    if space.intercept:
        intercept = intercept + z[:, space.size - space.outputs : space.size]
    else:
        intercept = intercept.expand(len(z), -1)
    if not CURVATURE_SIGNS.keys().isdisjoint(extension.rule.modes):
        extension = extension.replace_slopes(
            bound_boundary_slopes(problem, z, extension.rule.modes)
        )
    bases = [summand.basis for summand in space.summands]
    groups = [summand.inputs for summand in space.summands]
    sizes = [basis.transform.shape[-2] for basis in bases]
    return Predictor(
        bases, groups, sizes, compute_coefficients(space, z), intercept, extension, warp
    )


def compute_coefficients(space: FeatureMap, z: Tensor) -> Tensor:
    """The sections' coefficients `(B, sections, latents)` for the variables `z` `(B, n)`."""
    weights = z[:, : space.latents * space.rank].view(-1, space.latents, space.rank).mT
    if len(space.summands) == 1:
        (summand,) = space.summands
        return _contract(summand.basis.transform, weights * summand.gain).contiguous()
    blocks = zip(space.summands, weights.split([summand.size for summand in space.summands], 1))
    return torch.cat([_contract(s.basis.transform, block * s.gain) for s, block in blocks], 1)


def _count_problems(basis: Any) -> int:
    """How many problems have sections of their own."""
    buffers = basis._buffers
    return max([1, *(buffers[name].shape[0] for name in basis.problem_buffers if name in buffers)])


def _contract(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, where all problems may share `left`."""
    if left.shape[0] == right.shape[0]:
        return torch.bmm(left, right)
    return torch.einsum("mr,brq->bmq", left[0], right)
