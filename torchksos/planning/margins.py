"""Proved bounds on how far a part can fall below its interpolant: the η of the cone constraint."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import add

import torch
from torch import Tensor

from torchksos.constraints.coefficients import Varying
from torchksos.constraints.conditions import Expression
from torchksos.features.feature_map import Summand
from torchksos.kernels.base import Order, raised
from torchksos.planning.axes import Axis
from torchksos.planning.bernstein import get_rule
from torchksos.planning.parts import Part
from torchksos.programs.forms import list_read_summands, reads_intercept

#: A number, or a tensor `(B, C)` with one entry per slab; either axis may be shared.
type Bound = Tensor | float
#: Bounds that multiply the norm of these variables; under None, a bound that stands alone.
type Bounds = dict[range | None, Bound]


@dataclass(frozen=True)
class Slabs:
    """The part's region, cut into the cells of one axis; or whole, without an axis.

    Attributes:
        differentiable: False lets a kernel give its bounds as numbers.
    """

    part: Part
    axis: Axis | None
    differentiable: bool

    @cached_property
    def corners(self) -> tuple[Tensor, Tensor]:
        """The lower and the upper corners, `(B, C, d)`."""
        region, like = self.part.region, self.part.problem.cost.ridge
        lower, upper = like.new_tensor([[[region.low]], [[region.high]]])
        if self.axis is None:
            return lower, upper
        own, edges = (
            torch.arange(region.inputs, device=like.device) == self.axis.input,
            self.axis.edges,
        )
        return edges[:, :-1, None].where(own, lower), edges[:, 1:, None].where(own, upper)


def compute_margins(part: Part, axis: Axis, position: int, differentiable: bool) -> Bounds:
    """Each `(B, L)`: this axis's share of the margin of each coefficient along it.

    Args:
        position: How many axes are interpolated before it, each of which amplifies its remainder.
    """
    assert axis.degree
    slabs, count, zero = (
        Slabs(part, axis, differentiable),
        axis.degree + 1,
        (0,) * part.region.inputs,
    )
    width: Bound = (axis.high - axis.low) / axis.cell_count
    if axis.given_edges is not None:
        width = axis.given_edges.diff()
    factor = width**count * get_rule(axis.degree).lebesgue ** position

    def bound_entry(entry: Expression) -> Iterator[tuple[range | None, Bound]]:
        for columns, coefficient, function in _list_products(slabs, entry):
            leibniz = (
                math.comb(count, m)
                * coefficient.bound(raised(zero, axis.input, m))
                * function.bound(raised(zero, axis.input, count - m))
                for m in range(count + 1 if isinstance(coefficient, _Function) else 1)
            )
            yield columns, reduce(add, leibniz)

    bounds = _bound_operator_norm(part, bound_entry)
    return {columns: axis.spread_remainder(bound * factor) for columns, bound in bounds.items()}


@dataclass(frozen=True)
class _Cells(Slabs):
    """All cells of a lattice, flattened."""

    axes: tuple[Axis, ...]

    @cached_property
    def corners(self) -> tuple[Tensor, Tensor]:
        lower, upper = Slabs(self.part, None, True).corners
        for axis in (axis for axis in self.axes if axis.degree is not None):
            own = torch.arange(lower.shape[-1], device=lower.device) == axis.input
            lower, upper = (
                ends[:, None, :, None].where(own, corner.unsqueeze(2)).flatten(1, 2)
                for ends, corner in ((axis.edges[:, :-1], lower), (axis.edges[:, 1:], upper))
            )
        return lower, upper


def compute_centre_margins(part: Part, axes: tuple[Axis, ...]) -> Bounds:
    """Each `(B, C)`: for degree zero, the change from the centre of each cell of the lattice."""
    cells, zero = _Cells(part, None, True, axes), (0,) * part.region.inputs
    lower, upper = cells.corners

    def bound_entry(entry: Expression) -> Iterator[tuple[range | None, Bound]]:
        for columns, coefficient, function in _list_products(cells, entry):
            change = function.bound_change() * coefficient.bound(zero) + 0 * lower[..., 0]
            for j in part.varying_inputs if isinstance(coefficient, _Function) else ():
                slope = coefficient.bound(raised(zero, j)) * (upper - lower)[..., j] / 2
                change = change + slope * function.bound(zero)
            yield columns, change

    return _bound_operator_norm(part, bound_entry)


@torch.no_grad()
def compute_row_sizes(part: Part) -> Bounds:
    """Each `(B, 1)` or a number: a bound of the part's size per unit of these variables' norm."""
    slabs, zero = Slabs(part, None, False), (0,) * part.region.inputs

    def bound_entry(entry: Expression) -> Iterator[tuple[range | None, Bound]]:
        for columns, coefficient, function in _list_products(slabs, entry):
            if isinstance(function, _Derivative):
                yield columns, coefficient.bound(zero) * function.bound(zero)

    return _bound_operator_norm(part, bound_entry)


def _bound_operator_norm(
    part: Part, bound_entry: Callable[[Expression], Iterator[tuple[range | None, Bound]]]
) -> Bounds:
    """A symmetric matrix's norm is at most its largest sum of sizes along a row."""
    rows: dict[range | None, dict[int, Bound]] = {}
    pairs = itertools.combinations_with_replacement(range(part.size), 2)
    for pair, entry, scale in zip(pairs, part.entries, part.scales):
        for columns, bound in bound_entry(entry):
            sums, bound = rows.setdefault(columns, {}), bound if scale == 1 else bound * scale
            for row in set(pair):
                sums[row] = sums[row] + bound if row in sums else bound
    return {columns: reduce(_take_maximum, sums.values()) for columns, sums in rows.items()}


def _take_maximum(first: Bound, second: Bound) -> Bound:
    if isinstance(first, Tensor):
        return first.clamp_min(second)
    return second.clamp_min(first) if isinstance(second, Tensor) else max(first, second)


@dataclass(frozen=True)
class _Function:
    """Bounds on the derivatives of a coefficient that varies."""

    function: Varying
    slabs: Slabs

    def bound(self, order: Order) -> Bound:
        return torch.atleast_2d(self.function.bound(order, *self.slabs.corners))


@dataclass(frozen=True)
class _Constant:
    """Bounds on the derivatives of a constant."""

    size: Bound

    def bound(self, order: Order) -> Bound:
        return 0.0 if any(order) else self.size

    def bound_change(self) -> Bound:
        return 0.0


@dataclass(frozen=True)
class _Derivative:
    """Bounds on further derivatives of one summand's derivative, per unit of ‖w‖."""

    summand: Summand
    order: Order
    channel: int
    slabs: Slabs

    def bound(self, order: Order) -> Bound:
        summand, own = self.summand, self.summand.own_order(order)
        if own is None:
            return 0.0
        total, gain = tuple(map(add, self.order, own)), summand.gain
        uniform = None if self.slabs.differentiable else summand.basis.get_uniform_bound(total)
        if uniform is not None:
            return uniform * (gain.detach().view(1, 1) if isinstance(gain, Tensor) else gain)
        corners = map(summand.own, self.slabs.corners)
        return torch.atleast_2d(summand.basis.bound(total, self.channel, *corners) * gain)

    def bound_change(self) -> Bound:
        corners = map(self.summand.own, self.slabs.corners)
        return self.summand.basis.modulus(self.order, self.channel, *corners) * self.summand.gain


def _list_products(
    slabs: Slabs, entry: Expression
) -> Iterator[tuple[range | None, _Function | _Constant, _Constant | _Derivative]]:
    """The entry's products of a coefficient and a function, less those that are constant."""
    part, one = slabs.part, _Constant(1.0)
    space = part.problem.space
    if isinstance(entry.offset, Varying):
        yield None, _Function(entry.offset, slabs), one
    for term in entry.terms:
        coefficient: _Function | _Constant
        if isinstance(term.coefficient, Varying):
            coefficient = _Function(term.coefficient, slabs)
            if reads_intercept(space, term):
                yield space.intercept_column(term.output), coefficient, one
                centre = part.problem.cost.centre[:, term.output, None]
                yield None, coefficient, _Constant(centre.abs())
        else:
            coefficient = _Constant(abs(term.coefficient))
        for index, order in list_read_summands(space, term, part.summands):
            function = _Derivative(space.summands[index], order, term.output, slabs)
            yield space.weight_columns(space.latent(term.output), index), coefficient, function
