"""A sum of squares as the model itself (Marteau-Ferey, Bach and Rudi, 2020)."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from torchksos.errors import TooLargeError
from torchksos.features import density
from torchksos.features.squares import (
    MAX_OPERATOR_ENTRIES,
)
from torchksos.kernels.base import Kernel
from torchksos.layers.squares_base import (
    SquaresLayer,
    solve_squares,
)
from torchksos.programs.conic import AffineMap, Block, packing
from torchksos.solvers import Solver, Status
from torchksos.sum_of_squares import SumOfSquares

#: The largest value of `centres`. The program has a variable for every two of them.
MAX_CENTRES = 64
# By default the operator is dense on this many centres, and has one more term on the others.
_DENSE_CENTRES = 20


@dataclass(frozen=True, eq=False, repr=False)
class SquaresFit(SumOfSquares):
    """A fitted sum of squares for each problem, non-negative on all of R^d.

    Attributes:
        ok: False where `on_failure="mask"` hid a failure, and the function is zero.
        background: `(..., 1, 1)`, the peak of one more non-negative term, or None. The term is the
            regression's constant and the density's tail.
        background_decay: `(..., 1, 1)`. The term is `background / (1 + background_decay ‖u‖²)^p` at
            `u = frame(x)`, with p = 4 + d / 2. None for a constant.
    """

    ok: Tensor
    status: Status
    background: Tensor | None = field(default=None, kw_only=True)
    background_decay: Tensor | None = field(default=None, kw_only=True)

    def _evaluate(self, x: Tensor) -> Tensor:
        values, background = super()._evaluate(x).clamp_min(0), self.background
        if background is not None and self.background_decay is not None:
            base = 1 + self.background_decay * self.frame(x).square().sum(-1, keepdim=True)
            background = background * base ** (-(density.TAIL_DEGREES + x.shape[-1]) / 2)
        return values if background is None else values + background


class SquaresModel(SquaresLayer):
    """The arguments and the conic program that the regression and the density share."""

    def __init__(
        self,
        kernel: Kernel | None = None,
        trace_penalty: Any = None,
        *,
        centres: int | None = None,
        solver: Solver | str = "auto",
        on_failure: str = "raise",
        learn: bool = True,
    ) -> None:
        super().__init__(kernel, trace_penalty, solver, on_failure, learn)
        if centres is not None and (centres != int(centres) or centres < 1):
            raise ValueError(f"centres must be a positive count, not {centres}.")
        if (centres or 0) > MAX_CENTRES:
            raise TooLargeError(f"{type(self).__name__} takes at most {MAX_CENTRES} centres.")
        self.centres = centres and int(centres)

    def _get_dense_count(self, sample_count: int, batch: torch.Size) -> int:
        """The number of centres on which the operator is dense."""
        count = min(sample_count, self.centres or _DENSE_CENTRES)
        if batch.numel() * count**4 > 12 * MAX_OPERATOR_ENTRIES:
            raise TooLargeError(
                f"{batch.numel():,} models of {count} centres are too large to fit at once. Split "
                "the batch, or use fewer centres."
            )
        return count

    def _solve_operator(
        self, size: int, quadratic: Tensor, linear: Tensor, **options: Any
    ) -> tuple[Tensor, Tensor, Tensor, Status]:
        """Minimise `zᵀ quadratic z + linear z`, where z is the triangle of `X ⪰ 0`, then `t ≥ 0`.

        Returns:
            X `(..., size, size)`, t `(..., k)`, which problems were solved, and the status.
        """
        batch, variable_count = linear.shape[:-1], linear.shape[-1]
        entry_count = size * (size + 1) // 2
        identity = torch.eye(variable_count, dtype=linear.dtype, device=linear.device)[None, None]
        parts = identity.split([entry_count, variable_count - entry_count], -2)
        triangle, scalars = (AffineMap(part, torch.zeros_like(part[..., 0])) for part in parts)
        blocks = [Block("semidefinite", triangle, size=size)]
        if variable_count > entry_count:
            blocks.append(Block("orthant", scalars))
        linear = linear.reshape(-1, variable_count)
        quadratic = 2 * quadratic.expand(*batch, -1, -1).reshape(len(linear), variable_count, -1)
        solution = solve_squares(self.solver, quadratic, linear, *blocks, **options)
        z = solution.z.view(*batch, -1)
        operator = (z[..., :entry_count] @ packing(size, z)).unflatten(-1, (size, size))
        solved_mask = self.check_solved(solution.ok.view(batch))
        return operator, z[..., entry_count:], solved_mask, solution.status


def pack_triangle(matrix: Tensor) -> Tensor:
    return matrix.flatten(-2) @ packing(matrix.shape[-1], matrix).T


def pack_identity(size: int, like: Tensor) -> Tensor:
    return pack_triangle(torch.eye(size, dtype=like.dtype, device=like.device))
