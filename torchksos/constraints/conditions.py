"""The affine form that methods see: `Σ c_j(x) ∂^{r_j} f_{q_j}(x) + d(x)`."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from torchksos.constraints.coefficients import Coefficient, Piecewise, Varying, resolve_coefficient
from torchksos.domains.box import Box, Region
from torchksos.tensors import as_float64


@dataclass(frozen=True)
class Term:
    """`coefficient(x) · ∂^order f_output(x)`.

    Args:
        coefficient: A number, a tensor whose axes are the batch's, or a function of x.
        order: A multi-index; an integer with one input; 0 for the value; None for the output's
            intercept alone.
        output: By default, each output that the constraint applies to, in turn.

    Example:
        >>> curvature = Term(2.0, order=(0, 2), output=1)  # 2 ∂²f₁/∂x₁²
    """

    coefficient: Any = 1.0
    order: Any = 0
    output: Any = None


@dataclass(frozen=True)
class Expression:
    """A sum of terms with explicit multi-indices and outputs, plus an offset."""

    terms: tuple[Term, ...]
    offset: Coefficient = 0.0

    def coefficients(self) -> list[Coefficient]:
        return [*(term.coefficient for term in self.terms), self.offset]

    def map(self, function: Callable[[Coefficient], Coefficient]) -> "Expression":
        terms = (Term(function(t.coefficient), t.order, t.output) for t in self.terms)
        return Expression(tuple(terms), function(self.offset))


@dataclass(frozen=True)
class AffineConstraint:
    """An expression `≥ 0` on a region or `= 0` at points, or a matrix of them `⪰ 0` on a region.

    Attributes:
        entries: One expression, or a symmetric matrix's upper triangle row by row.
        region: None for the whole domain.
        points: `(..., P, d)` for an equality, whose tensors then end in an axis of P or 1.
        share: Its fraction of a constraint's sampling points.
        constraint_index: The index of the constraint that it comes from.
    """

    entries: tuple[Expression, ...]
    region: Region | None = None
    points: Tensor | None = None
    share: float = 1.0
    constraint_index: int = 0

    @property
    def size(self) -> int:
        """The side of the matrix."""
        return math.isqrt(2 * len(self.entries))

    @property
    def terms(self) -> list[Term]:
        return [term for entry in self.entries for term in entry.terms]

    @property
    def varying(self) -> list[Varying]:
        return [c for entry in self.entries for c in entry.coefficients() if isinstance(c, Varying)]

    def get_region(self, domain: Box) -> Region:
        """The part of the region that lies in the domain."""
        return self.region.within(domain) if self.region else domain

    def batch_shapes(self) -> Iterator[torch.Size]:
        for entry in self.entries:
            yield from (c.shape[:-1] for c in entry.coefficients() if isinstance(c, Tensor))
        if self.points is not None:
            yield self.points.shape[:-2]

    def map(self, function: Callable[[Coefficient], Coefficient]) -> "AffineConstraint":
        return replace(self, entries=tuple(entry.map(function) for entry in self.entries))

    def flattened(self, batch: torch.Size) -> "AffineConstraint":
        """With one batch axis on every tensor."""
        flat = self.map(lambda c: flatten_batch(c, batch, 1) if isinstance(c, Tensor) else c)
        if self.points is None:
            return flat
        return replace(flat, points=flatten_batch(self.points, batch, 2))

    def select(self, index: Tensor) -> "AffineConstraint":
        """The flattened constraint of the problems `index`, a vector."""

        def select_rows(value: Any) -> Any:
            return value[index] if isinstance(value, Tensor) and len(value) > 1 else value

        return replace(self.map(select_rows), points=select_rows(self.points))

    def split_pieces(self, domain: Box, device: torch.device) -> list["AffineConstraint"]:
        """One condition for each piece of its piecewise coefficients."""
        varying = next((c for c in self.varying if isinstance(c.function, Piecewise)), None)
        if varying is None:
            return [self]
        region, function = self.get_region(domain), varying.function
        if not isinstance(region, Box) or self.points is not None:
            raise ValueError("A Piecewise coefficient needs an inequality on a box.")
        axis, conditions = function.input, []
        if axis not in range(domain.inputs):
            raise ValueError(f"Piecewise names input {axis!r}, but there are {domain.inputs}.")
        # The outer pieces extend past the domain, so that the rule outside it keeps them.
        bounds = (self.region or Box(-math.inf, math.inf)).hull.expand(domain.inputs)
        first, last = region.low[axis], region.high[axis]
        ends = itertools.pairwise([-math.inf, *function.breaks, math.inf])
        for index, (start, stop) in enumerate(ends):
            if start > last or stop < first:
                continue
            piece = resolve_coefficient(function.get_piece(index), device, "Piecewise")
            piece = piece if varying.factor > 0 else -piece
            if not isinstance(piece, Varying) and (size := as_float64(piece)).isinf().any():
                if varying is not self.entries[0].offset or size.isneginf().any():
                    raise ValueError("Piecewise has an infinite piece that no function can meet.")
                if not isinstance(piece, Tensor):
                    continue
            low, high = list(bounds.low), list(bounds.high)
            low[axis], high[axis] = max(low[axis], start), min(high[axis], stop)
            narrowed = self.map(lambda c, piece=piece: piece if c is varying else c)  # type: ignore[misc]
            narrowed = replace(narrowed, region=Box.from_floats(low, high))
            conditions += narrowed.split_pieces(domain, device)
        return conditions


def flatten_batch(tensor: Tensor, batch: torch.Size, trailing: int) -> Tensor:
    """Merge the leading axes into one, of length one if the whole batch shares the tensor."""
    tail = tensor.shape[tensor.ndim - trailing :]
    if tensor.numel() == tail.numel():
        return tensor.reshape(1, *tail)
    return tensor.expand(*batch, *tail).reshape(-1, *tail)
