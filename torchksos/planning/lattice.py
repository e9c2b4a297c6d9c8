"""A part's Bernstein coefficients on a tensor grid: as numbers for a known fit, and as rows."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import reduce

import torch
from torch import Tensor

from torchksos.features.feature_map import Summand
from torchksos.kernels.base import Order
from torchksos.planning.axes import Axis, RuleMatrix
from torchksos.planning.margins import compute_centre_margins, compute_margins
from torchksos.planning.parts import Part
from torchksos.programs.forms import (
    Form,
    Values,
    build_section_form,
    concatenate,
    convert_to_features,
    evaluate_coefficient,
    interleave,
    list_read_summands,
)
from torchksos.tensors import CHUNK_ENTRIES, apply_in_chunks, take

#: The most kernel values of a lattice that are kept between rounds.
MAX_CACHED_ENTRIES = 2.5e7
#: An infinite bound is slack, and must survive the sums that follow.
MAX_VALUE = 1e150
#: From this degree on, the margin along one input is too small for its gradient to matter.
NEGLIGIBLE_MARGIN_DEGREE = 8

#: Per variables whose norm it multiplies (or None), summands that broadcast to `(B, *shape)`.
type Margins = dict[range | None, list[Tensor]]


@dataclass(frozen=True, eq=False)
class Lattice:
    """A part on the product of its axes' cells.

    Attributes:
        relaxed: Whether it holds the part's values at the nodes, without a margin.
    """

    part: Part
    axes: tuple[Axis, ...]
    relaxed: bool = False
    _cache: dict[object, object] = field(default_factory=dict)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.node_count for axis in self.axes)

    def _memoise[T](self, key: object, compute: Callable[[], T]) -> T:
        """A result with gradients also serves without them."""
        for tracked in (True, torch.is_grad_enabled()):
            if (key, tracked) in self._cache:
                return self._cache[key, tracked]  # type: ignore[return-value]
        self._cache[key, tracked] = result = compute()
        return result

    def apply(self, name: RuleMatrix, values: Tensor) -> Tensor:
        """One of the rule's matrices along every axis of values `(B, nodes, c)`."""
        if self.relaxed:
            return values
        if len(self.axes) == 1:
            return self.axes[0].apply(name, values)
        shape, leading = values.shape, len(values)
        for axis in self.axes:
            values = axis.apply(name, values.reshape(leading, axis.node_count, -1))
            leading *= axis.node_count
        return values.reshape(shape)

    def _get_nodes(self) -> list[Tensor]:
        return self._memoise("nodes", lambda: [axis.compute_nodes() for axis in self.axes])

    def _build_forms(self, coordinates: list[Tensor]) -> list[Form]:
        """Each entry at the points with these coordinates `(B, M)` along the axes."""
        part = self.part
        if part.region.inputs == 1:
            x = coordinates[0].unsqueeze(-1)
        else:
            given = dict(zip(part.inputs, torch.broadcast_tensors(*coordinates)))
            zero = torch.zeros_like(given[part.inputs[0]])
            x = torch.stack([given.get(j, zero) for j in range(part.region.inputs)], -1)
        return [
            build_section_form(part.problem, entry, x, part.summands, constants=part.has_constants)
            for entry in part.entries
        ]

    def _list_coordinates(self) -> list[Tensor]:
        if len(self.axes) == 1:
            return self._get_nodes()
        spread = [self._align(nodes, position) for position, nodes in enumerate(self._get_nodes())]
        return [nodes.expand(-1, *self.shape).flatten(1) for nodes in spread]

    def _align(self, values: Tensor, position: int) -> Tensor:
        """Values `(B, L)` along one axis, shaped to broadcast with the lattice."""
        if len(self.axes) == 1:
            return values
        return values.view(
            len(values), *(-1 if j == position else 1 for j in range(len(self.axes)))
        )

    def _count_kernel_values(self) -> int:
        owners = [*self._get_nodes(), *(basis.transform for basis in self.part.bases)]
        size = math.prod(self.shape) * self.part.rank * len(self.part.entries)
        return size * max(map(len, owners))

    def _get_all_rows(self) -> list[Form]:
        """Each entry's coefficients, as forms of the sections' coefficients."""

        def compute() -> list[Form]:
            forms = self._build_forms(self._list_coordinates())
            return [f.map_rows(lambda rows: self.apply("to_coefficients", rows)) for f in forms]

        return self._memoise("rows", compute)

    def _get_table(self, summand: Summand, order: Order, position: int) -> Tensor:
        """A separable summand's factor along one axis, as coefficients `(B, L, r)`."""
        axis, nodes = self.axes[position], self._get_nodes()[position]
        if axis.input not in summand.inputs:
            return nodes.new_ones(1, axis.node_count, 1)
        own = summand.inputs.index(axis.input)

        def compute() -> Tensor:
            table = summand.basis.factor(own, nodes, order[own])
            return table if self.relaxed else axis.apply("to_coefficients", table)

        return self._memoise((id(summand), position, order[own]), compute)

    def _contract_tables(self, summand: Summand, order: Order, weights: Tensor) -> Tensor:
        """`Σ_r weights[b, r] Π_axes table`, `(B, nodes)`."""
        first, *others = (self._get_table(summand, order, j) for j in range(len(self.axes)))
        last = others.pop().expand(-1, -1, weights.shape[-1]).mT
        width = weights.numel() * math.prod(table.shape[1] for table in others)

        def contract(rows: Tensor) -> Tensor:
            product = rows * weights.unsqueeze(1)
            for table in others:
                product = (product.unsqueeze(2) * table.unsqueeze(1)).flatten(1, 2)
            return (product @ last).flatten(1)

        return torch.cat([contract(c) for c in first.split(max(1, CHUNK_ENTRIES // width), 1)], 1)

    def compute_coefficients(self, values: Values) -> Tensor:
        """A fit's coefficients `(B, nodes, E)`, in the coordinates of the part's cone."""
        part, space = self.part, self.part.problem.space

        def stack(entries: list[Tensor], count: int) -> Tensor:
            expanded = [entry.expand(part.problem.count, count) for entry in entries]
            return torch.stack(expanded, -1).clamp_max(MAX_VALUE)

        def evaluate(*coordinates: Tensor) -> Tensor:
            forms = self._build_forms(list(coordinates))
            return stack([form.evaluate(values) for form in forms], coordinates[0].shape[1])

        if part.is_separable:
            entries, like = [], self._get_nodes()[0]
            for entry in part.entries:
                form = build_section_form(
                    part.problem, entry, like, (), constants=part.has_constants
                )
                entries.append(form.evaluate(values))
                for term in entry.terms:
                    for index, order in list_read_summands(space, term, part.summands):
                        weights = values[space.weight_columns(space.latent(term.output), index)]
                        weights = weights * evaluate_coefficient(term.coefficient, weights)
                        summand = space.summands[index]
                        entries[-1] = entries[-1] + self._contract_tables(summand, order, weights)
            result = stack(entries, math.prod(self.shape))
        elif self._count_kernel_values() <= MAX_CACHED_ENTRIES:
            result = stack(
                [f.evaluate(values) for f in self._get_all_rows()], math.prod(self.shape)
            )
        else:
            width = self._count_kernel_values() // math.prod(self.shape)
            result = torch.cat(apply_in_chunks(evaluate, width, *self._list_coordinates()), 1)
            result = self.apply("to_coefficients", result)
        return result if part.size == 1 else result @ self._compute_mixing().T

    def _compute_mixing(self) -> Tensor:
        return self.part.cone.mixing * self.part.cone.mixing.new_tensor(self.part.scales)

    def build_rows(self, index: Tensor | None) -> Form:
        """The coefficients at `index` `(B, R, axes)`, or all, as rows of the program."""
        part = self.part
        if index is None and not part.is_separable:
            forms, count = self._get_all_rows(), math.prod(self.shape)
        else:
            index = self.list_indices() if index is None else index
            forms, count = self._build_selected_rows(index), index.shape[1]
        forms = [convert_to_features(part.problem.space, form) for form in forms]
        return forms[0] if part.size == 1 else interleave(forms, self._compute_mixing(), count)

    def list_indices(self) -> Tensor:
        """All indices, `(1, nodes, axes)`."""
        ranges = [torch.arange(count, device=self.part.problem.device) for count in self.shape]
        return torch.cartesian_prod(*ranges).view(1, -1, len(ranges))

    def flatten_index(self, index: Tensor) -> Tensor:
        flat = index[..., 0]
        for position, count in enumerate(self.shape[1:], 1):
            flat = flat * count + index[..., position]
        return flat

    def _build_selected_rows(self, index: Tensor) -> list[Form]:
        part, columns = self.part, index.unbind(-1)
        if part.is_separable:

            def multiply_tables(summand: Summand, order: Order, _: int) -> Tensor:
                tables = (self._get_table(summand, order, j) for j in range(len(columns)))
                return reduce(torch.mul, map(take, tables, columns))

            options = {"constants": part.has_constants, "sections": multiply_tables}
            like = self._get_nodes()[0]
            return [
                build_section_form(part.problem, entry, like, part.summands, **options)  # type: ignore[arg-type]
                for entry in part.entries
            ]
        if self.relaxed:
            return self._build_forms(list(map(take, self._get_nodes(), columns)))
        stencil_size = math.prod((axis.degree or 0) + 1 for axis in self.axes)
        cheaper = (
            not torch.is_grad_enabled() or math.prod(self.shape) < stencil_size * index.shape[1]
        )
        if cheaper and self._count_kernel_values() <= MAX_CACHED_ENTRIES:
            flat = self.flatten_index(index)
            return [form.map_rows(lambda rows: take(rows, flat)) for form in self._get_all_rows()]
        width = len(index) * stencil_size * part.rank
        chunks, lengths = zip(*apply_in_chunks(self._combine_stencils, width, index))
        return [concatenate(forms, list(lengths)) for forms in zip(*chunks)]

    def _combine_stencils(self, index: Tensor) -> tuple[list[Form], int]:
        """Rows from the kernel's values at the nodes of their own cells, and their number."""
        coordinates: list[Tensor] = []
        weights = self._get_nodes()[0].new_ones(*index.shape[:2], 1)
        for axis, nodes, own in zip(self.axes, self._get_nodes(), index.unbind(-1)):
            stencil, factors = axis.locate_stencils(own)
            values = take(nodes, stencil.flatten(1)).unflatten(1, stencil.shape[1:])
            coordinates = [c.repeat_interleave(stencil.shape[-1], -1) for c in coordinates]
            coordinates.append(values.repeat(1, 1, weights.shape[-1]))
            weights = (weights.unsqueeze(-1) * factors.unsqueeze(-2)).flatten(-2)

        def combine(rows: Tensor) -> Tensor:
            return (weights.unsqueeze(2) @ rows.unflatten(1, weights.shape[1:])).squeeze(2)

        forms = self._build_forms([c.flatten(1) for c in coordinates])
        return [form.map_rows(combine) for form in forms], index.shape[1]

    def get_margins(self) -> Margins:
        return {} if self.relaxed else self._memoise("margins", self._compute_margins)

    def _compute_margins(self) -> Margins:
        varying = [(j, axis) for j, axis in enumerate(self.axes) if axis.degree is not None]
        margins: Margins = {}
        if varying and not varying[0][1].degree:
            shape = [1 if axis.degree is None else axis.node_count for axis in self.axes]
            for columns, bound in compute_centre_margins(self.part, self.axes).items():
                margins[columns] = [torch.as_tensor(bound).unflatten(1, shape)]
            return margins
        for count, (position, axis) in enumerate(varying):
            negligible = len(varying) == 1 and (axis.degree or 0) >= NEGLIGIBLE_MARGIN_DEGREE
            differentiable = torch.is_grad_enabled() and not negligible
            for columns, bound in compute_margins(self.part, axis, count, differentiable).items():
                margins.setdefault(columns, []).append(
                    self._align(torch.as_tensor(bound), position)
                )
        return margins

    def gather_margins(self, index: Tensor | None) -> dict[range | None, Tensor]:
        """The margins `(B, R)` of the coefficients at `index`, or of all."""

        def gather(margin: Tensor) -> Tensor:
            if index is None:
                return margin if len(self.axes) == 1 else margin.expand(-1, *self.shape).flatten(1)
            problems = torch.arange(len(margin), device=index.device).unsqueeze(-1)
            return margin.expand(-1, *self.shape)[(problems, *index.unbind(-1))]

        margins = self.get_margins()
        return {columns: reduce(torch.add, map(gather, own)) for columns, own in margins.items()}

    def compute_lower_bounds(self, coefficients: Tensor, norms: Values) -> Tensor:
        """The coefficients less their margins, `(B, *shape)`. A cell's least bounds the part.

        Args:
            norms: `(B, 1)` each, bounds of the norms of the variables.
        """
        bounds = self.part.cone.compute_min_eigenvalue(coefficients).unflatten(1, self.shape)
        for columns, summands in self.get_margins().items():
            norm = 1.0 if columns is None else norms[columns].view(-1, *[1] * len(self.axes))
            for margin in summands:
                bounds = bounds - margin * norm
        return bounds
