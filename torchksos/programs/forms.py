"""Affine functions of the program's variables, and a condition's values as such functions."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache

import torch
from torch import Tensor

from torchksos.arrays import multiply_vectors
from torchksos.constraints.coefficients import Coefficient, Varying
from torchksos.constraints.conditions import AffineConstraint, Expression, Term
from torchksos.features.feature_map import FeatureMap, Summand
from torchksos.objectives.problem import Problem
from torchksos.programs.conic import Kind, packing
from torchksos.tensors import as_float64, get_constant, multiply_batches

#: The values of some variables, `(B, c)` by their columns.
Values = dict[range, Tensor]
#: Sections `(B, m, r)` from a summand, its part of a multi-index and an output.
Sections = Callable[[Summand, tuple[int, ...], int], Tensor]


@dataclass
class Form:
    """m values `Σ parts[columns] @ z[columns] + offset`.

    Parts are `(B, m, c)` and the offset is `(B, m)`. An axis B or m of length one is shared.
    """

    offset: Tensor
    parts: dict[range, Tensor] = field(default_factory=dict)

    def add(self, columns: range, part: Tensor) -> None:
        self.parts[columns] = self.parts[columns] + part if columns in self.parts else part

    @property
    def length(self) -> int:
        return max(tensor.shape[1] for tensor in (self.offset, *self.parts.values()))

    @property
    def has_offset(self) -> bool:
        """False only if the offset is known to be zero."""
        return self.offset is not get_constant((0.0,), self.offset.device)

    def scale(self, factor: Tensor | float) -> "Form":
        """The rows times a number, or times `(B, 1)`."""
        per_row = factor.unsqueeze(-1) if isinstance(factor, Tensor) else factor
        offset = self.offset * factor if self.has_offset else self.offset
        return Form(offset, {columns: part * per_row for columns, part in self.parts.items()})

    def normalise(self) -> "Form":
        """The rows divided by the size of the largest."""
        return self.scale(self.compute_unit().reciprocal())

    def map_rows(self, function: Callable[[Tensor], Tensor]) -> "Form":
        """Apply a map of `(B, m, c)` tensors that keeps constants constant."""

        def mapped(tensor: Tensor) -> Tensor:
            return tensor if tensor.shape[1] == 1 else function(tensor)

        offset = (
            self.offset if self.offset.shape[1] == 1 else function(self.offset[..., None])[..., 0]
        )
        return Form(offset, {columns: mapped(part) for columns, part in self.parts.items()})

    def evaluate(self, values: Values) -> Tensor:
        total = self.offset
        for columns, part in self.parts.items():
            vector = values[columns]
            if len(part) == 1:
                total = total + vector @ part[0].T
            else:
                total = total + (part @ vector.unsqueeze(-1))[..., 0]
        return total

    def compute_unit(self) -> Tensor:
        """`(B, 1)`, without gradients: the size of the largest row, or one if all are zero."""
        squares = (part.detach().square().sum(-1) for part in self.parts.values())
        largest = sum(squares, self.offset.new_zeros(1, 1)).amax(1, keepdim=True).sqrt()
        return torch.where(largest > 0, largest, 1.0)


def join(
    forms: Sequence[Form], combine: Callable[[list[Tensor]], Tensor], lengths: list[int]
) -> Form:
    """Combine forms part by part, each part given in full as `(B, length, c)`."""

    def joined(tensors: list[Tensor | None]) -> Tensor:
        present = [tensor for tensor in tensors if tensor is not None]
        batch, zero = max(map(len, present)), present[0].new_zeros(1, 1, present[0].shape[-1])
        return combine(
            [(zero if t is None else t).expand(batch, m, -1) for t, m in zip(tensors, lengths)]
        )

    keys = dict.fromkeys(columns for form in forms for columns in form.parts)
    offset = joined([form.offset.unsqueeze(-1) for form in forms])[..., 0]
    return Form(offset, {key: joined([form.parts.get(key) for form in forms]) for key in keys})


def concatenate(forms: Sequence[Form], lengths: list[int]) -> Form:
    return forms[0] if len(forms) == 1 else join(forms, lambda parts: torch.cat(parts, 1), lengths)


def interleave(forms: Sequence[Form], mixing: Tensor, length: int) -> Form:
    """For each of `length` points in turn, the rows `mixing @ (each form's row there)`."""
    if len(forms) == 1:
        return forms[0]
    lengths = [length] * len(forms)
    return join(forms, lambda parts: (mixing @ torch.stack(parts, 2)).flatten(1, 2), lengths)


@dataclass(frozen=True)
class MatrixCone:
    """The cone of the program that holds a condition's `size × size` matrices.

    Attributes:
        size: The block's `size`.
        mixing: From the upper triangle to the cone's coordinates.
        identity: The identity matrix in those coordinates.
    """

    kind: Kind
    size: int
    mixing: Tensor
    identity: Tensor

    def compute_min_eigenvalue(self, values: Tensor) -> Tensor:
        """The least eigenvalue of matrices `(..., E)` in the cone's coordinates."""
        if self.kind == "orthant":
            return values[..., 0]
        if self.kind == "lorentz":
            return values[..., 0] - values[..., 1:].norm(dim=-1)
        matrices = (values @ packing(self.size, values)).unflatten(-1, (self.size, -1))
        # CUDA's batched eigensolver refuses large batches.
        parts = matrices.flatten(0, -3).split(2**14)
        return torch.cat([torch.linalg.eigvalsh(part)[:, 0] for part in parts]).view(
            values.shape[:-1]
        )


@cache
@torch.inference_mode(False)
def get_matrix_cone(size: int, device: torch.device) -> MatrixCone:
    pairs = list(itertools.combinations_with_replacement(range(size), 2))
    diagonal = as_float64([float(i == j) for i, j in pairs], device)
    if size == 2:
        mixing = as_float64([[0.5, 0, 0.5], [0.5, 0, -0.5], [0, 1, 0]], device)
        return MatrixCone("lorentz", 3, mixing, mixing @ diagonal)
    kind: Kind = "orthant" if size == 1 else "semidefinite"
    return MatrixCone(kind, size, (2 - diagonal).sqrt().diag(), diagonal)


def evaluate_coefficient(coefficient: Coefficient, x: Tensor) -> Tensor:
    """`(B, m)`, either of whose axes may be one."""
    if isinstance(coefficient, Varying):
        return coefficient(x)
    return (
        coefficient if isinstance(coefficient, Tensor) else get_constant((coefficient,), x.device)
    )


def list_read_summands(
    space: FeatureMap, term: Term, summands: Iterable[int]
) -> list[tuple[int, tuple[int, ...]]]:
    """The summands in which the term's derivative is not zero, each with its own multi-index."""
    if term.order is None:
        return []
    orders = ((index, space.summands[index].own_order(term.order)) for index in summands)
    return [(index, order) for index, order in orders if order is not None]


def reads_intercept(space: FeatureMap, term: Term) -> bool:
    return space.intercept and not any(term.order or ())


def build_section_form(
    problem: Problem,
    expression: Expression,
    x: Tensor,
    summands: Iterable[int] | None = None,
    *,
    constants: bool = True,
    sections: Sections | None = None,
) -> Form:
    """The expression at points `(B, m, d)`, in the coefficients of the kernel's sections.

    Args:
        summands: Those that take part; by default all.
        constants: Whether the offset and the intercepts take part.
        sections: What stands in for the sections at x.
    """
    space = problem.space
    form = Form(evaluate_coefficient(expression.offset if constants else 0.0, x))
    for term in expression.terms:
        factor = evaluate_coefficient(term.coefficient, x)
        plain = isinstance(term.coefficient, float) and term.coefficient == 1
        chosen = range(len(space.summands)) if summands is None else summands
        for index, order in list_read_summands(space, term, chosen):
            summand = space.summands[index]
            if sections is None:
                part = summand.basis.sections(summand.own(x), order, term.output)
            else:
                part = sections(summand, order, term.output)
            columns = space.weight_columns(space.latent(term.output), index)
            form.add(columns, part if plain else part * factor.unsqueeze(-1))
        if constants and reads_intercept(space, term):
            form.add(space.intercept_column(term.output), factor.unsqueeze(-1))
            form.offset = form.offset + factor * problem.cost.centre[:, term.output, None]
    return form


def convert_to_features(space: FeatureMap, form: Form) -> Form:
    """A form of the sections' coefficients, rewritten in w."""
    parts = dict(form.parts)
    for columns, part in form.parts.items():
        if summand := space.get_summand(columns):
            parts[columns] = multiply_batches(part, summand.transform)
    return Form(form.offset, parts)


def build_point_form(problem: Problem, expression: Expression, x: Tensor) -> Form:
    """The expression at points `(B, m, d)`, in the program's variables."""
    return convert_to_features(problem.space, build_section_form(problem, expression, x))


def build_equality_form(problem: Problem, condition: AffineConstraint) -> Form:
    """An equality's expression at its points."""
    assert condition.points is not None
    return build_point_form(problem, condition.entries[0], condition.points)


def compute_section_values(space: FeatureMap, z: Tensor, intercepts: bool = True) -> Values:
    """What a form of the sections multiplies, from the variables `(B, n)`."""
    values = {}
    for latent, (index, summand) in itertools.product(
        range(space.latents), enumerate(space.summands)
    ):
        columns = space.weight_columns(latent, index)
        values[columns] = multiply_vectors(summand.transform, z[:, columns.start : columns.stop])
    for columns in map(
        space.intercept_column, range(space.outputs * (space.intercept and intercepts))
    ):
        values[columns] = z[:, columns.start : columns.stop]
    return values


def compute_entry_scales(problem: Problem, entries: Sequence[Expression]) -> list[float]:
    """Factors `s_i s_j` that bring a matrix's entries to one size, and keep it semidefinite."""
    if len(entries) == 1:
        return [1.0]
    pairs = list(itertools.combinations_with_replacement(range(int((2 * len(entries)) ** 0.5)), 2))
    roots = {}
    for (i, j), entry in zip(pairs, entries):
        if i == j:
            order = next((term.order for term in entry.terms if term.order), ())
            size = 1.0
            for length, count in zip(problem.space.lengths(problem.domain), order):
                size *= length**count
            roots[i] = size**0.5
    return [roots[i] * roots[j] for i, j in pairs]
