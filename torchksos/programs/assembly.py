"""Collecting rows and costs in the user's units into a `ConicProgram` of size one."""

from dataclasses import dataclass, field, replace
from functools import reduce

import torch
from torch import Tensor

from torchksos.errors import TooLargeError
from torchksos.objectives.problem import Problem
from torchksos.programs.conic import AffineMap, Block, ConicProgram, Polynomials
from torchksos.programs.forms import Form, MatrixCone, build_equality_form, get_matrix_cone
from torchksos.programs.objective import (
    Norms,
    Scaling,
    build_elastic_objective,
    build_objective,
)
from torchksos.programs.packing import Segment, pack_dense, pack_groups, pack_segments
from torchksos.tensors import cat_problems

#: Every inequality may fail by this share of the data's scale. A bound that an equality or an
#: opposite bound makes tight then keeps an interior.
FEASIBILITY_TOLERANCE = 1e-10
#: The most entries of the matrices of one batch of programs.
MAX_ENTRIES = 2.5e8
#: A larger offset than this cannot bind, and would only spoil the scaling.
MAX_OFFSET = 1e6
#: The most entries of the dense rows of one quadratic program. Larger ones keep their sparsity.
MAX_DENSE_ENTRIES = 6e6
#: The scale of a y that is all zero. The margins are shares of it.
ZERO_DATA_SCALE = 1e-3
#: The absolute and the relative barrier of a program with sums of squares.
SQUARES_BARRIER, SQUARES_RELATIVE_BARRIER = 1e-13, 1e-8


@dataclass(eq=False, repr=False)
class Assembly:
    """A program under construction.

    Attributes:
        elastic: Whether to ask only how far all constraints must yield to be met at once.
            That distance is then the variable `slack`.
        coefficient_penalty: The share of the ridge that falls on the sections' coefficients.
        cones: The inequalities, by the side of their matrices.
        scaling: Set by `build_program` unless it is given, like `objective`.
    """

    problem: Problem
    elastic: bool = False
    coefficient_penalty: float = 0.0
    scaling: Scaling | None = None
    objective: ConicProgram | None = None
    norms: Norms = field(default_factory=dict)
    cones: dict[int, list[Segment]] = field(default_factory=dict)
    equalities: list[Segment] = field(default_factory=list)
    squares: dict[tuple[int, ...], list[Segment]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.size = self.problem.space.size
        self.slack = self.add_variables(1) if self.elastic else None

    def add_variables(self, count: int) -> range:
        self.size += count
        return range(self.size - count, self.size)

    def get_norm_variable(self, columns: range) -> range:
        """The variable t with `‖z[columns]‖ ≤ t`."""
        if columns not in self.norms:
            self.norms[columns] = self.add_variables(1)
        return self.norms[columns]

    def add_inequality(
        self,
        form: Form,
        constraint_index: int,
        size: int = 1,
        shift: Tensor | None = None,
        degree: int | None = None,
    ) -> Segment:
        """Require `form ≥ 0`, or matrices `⪰ 0` in the coordinates of `get_matrix_cone(size)`.

        The form's rows must be of size about one. The other arguments are those of `Segment`.
        """
        length = form.length if shift is None else max(form.length, shift.shape[1])
        if self.slack:
            form = Form(form.offset, dict(form.parts))
            identity = get_matrix_cone(size, self.problem.device).identity
            form.add(self.slack, identity.repeat(1, length // len(identity)).unsqueeze(-1))
        segment = Segment(form, length, constraint_index, shift=shift, degree=degree)
        self.cones.setdefault(size, []).append(segment)
        return segment

    def add_equalities(self) -> None:
        """Require the problem's own equalities."""
        for constraint in self.problem.equalities:
            form = build_equality_form(self.problem, constraint).normalise()
            if self.slack:
                self.add_inequality(form, constraint.constraint_index)
                self.add_inequality(form.scale(-1.0), constraint.constraint_index)
            else:
                self.equalities.append(Segment(form, form.length, constraint.constraint_index))

    def add_sum_of_squares(
        self, form: Form, unit: Tensor, features: Tensor, penalty: Tensor, constraint_index: int
    ) -> Segment:
        """Require `form = diag(Φ A Φᵀ)` with `A ⪰ 0`, at the cost `penalty · tr A`.

        Args:
            features: Φ, `(B, m, k)`, of size about one.
            penalty: `(B, 1)`. The solution's X is `A / (unit × Scaling.variable)`.
        """
        parameters = (features, penalty * unit)
        segment = Segment(form.scale(1 / unit), features.shape[1], constraint_index, parameters)
        self.squares.setdefault(tuple(features.shape[1:]), []).append(segment)
        return segment

    def build_program(self) -> tuple[ConicProgram, Scaling]:
        problem, row_count = self.problem, self._validate_size()
        scaling = self.scaling = self.scaling or self._compute_scaling()
        if self.slack:
            self.objective = build_elastic_objective(problem, self.size, self.slack)
        elif self.objective is None or self.objective.linear.shape[1] != self.size:
            penalty = self.coefficient_penalty
            self.objective = build_objective(problem, self.size, self.norms, scaling, penalty)
        quadratic = not (self.objective.blocks or self.squares) and set(self.cones) == {1}
        # A floor has no curvature, which an active-set method needs.
        dense = (
            quadratic
            and self.size == problem.space.size
            and row_count * self.size <= MAX_DENSE_ENTRIES
        )
        blocks: list[Block] = []

        def add_block(block: Block, segments: list[Segment]) -> None:
            for segment in segments:
                segment.block = len(blocks)
            blocks.append(block)

        for size, segments in self.cones.items():
            cone = get_matrix_cone(size, problem.device)
            for segment in segments:
                _scale_offset(segment, cone, scaling)
            if dense:
                packed = [(pack_dense(segments, self.size), segments)]
            else:
                packed = pack_segments(segments, self.size, MAX_OFFSET * cone.identity)
            for rows, members in packed:
                add_block(Block(cone.kind, rows, size=cone.size), members)
        for segments in self.squares.values():
            add_block(_build_squares_block(segments, scaling), segments)
        equalities: AffineMap | None = None
        if self.equalities:
            equalities = scaling.scale_rows(pack_dense(self.equalities, self.size))
        program = replace(
            self.objective,
            blocks=(*blocks, *self.objective.blocks),
            equalities=equalities,
            polynomials=_list_polynomials(self.cones[1]) if dense else None,
        )
        if self.squares:
            program = replace(
                program, barrier=SQUARES_BARRIER, relative_barrier=SQUARES_RELATIVE_BARRIER
            )
        return program, scaling

    def _validate_size(self) -> int:
        row_count = sum(segment.length for segments in self.cones.values() for segment in segments)
        width = min(self.size, 2 * self.problem.space.rank)
        if self.problem.count * row_count * width > 2 * MAX_ENTRIES:
            raise TooLargeError(
                f"{self.problem.count:,} programs of {self.size:,} variables and {row_count:,} "
                "rows are too large to solve at once. Split the batch, or widen the bandwidth."
            )
        return row_count

    @torch.no_grad()
    def _compute_scaling(self) -> Scaling:
        """The size of y, or of the change from its mean that the constraints demand."""
        cost, count = self.problem.cost, self.problem.count
        sizes = [cost.target_scale, *(s.form.offset.abs().amax(1) for s in self.equalities)]
        for size, segments in self.cones.items():
            cone = get_matrix_cone(size, self.problem.device)
            for form in (segment.form for segment in segments if segment.form.has_offset):
                matrices = form.offset.clamp_max(1e100).unflatten(1, (-1, len(cone.identity)))
                sizes.append(-cone.compute_min_eigenvalue(matrices).amin(1))
        sizes += [-s.form.offset.amin(1) for segments in self.squares.values() for s in segments]
        scale = reduce(torch.maximum, sizes).unsqueeze(-1)
        scale = scale.masked_fill(scale <= 0, ZERO_DATA_SCALE if cost.squared else 1.0)
        scale = scale if len(scale) == count else scale.expand(count, 1)
        if cost.squared:
            return Scaling(scale, scale * scale)
        if cost.power is None:
            return Scaling(scale, cost.ridge.unsqueeze(-1) * scale**2)
        return Scaling(scale, torch.as_tensor(cost.gain).view(-1, 1).to(scale) * scale**cost.power)


def _scale_offset(segment: Segment, cone: MatrixCone, scaling: Scaling) -> None:
    tolerance: Tensor | float = FEASIBILITY_TOLERANCE
    if cone.kind != "orthant":
        tolerance = tolerance * cone.identity.repeat(segment.length // len(cone.identity))
    offset = segment.form.offset
    if segment.form.has_offset:
        offset = (offset / scaling.variable).clamp_max(MAX_OFFSET)
    if segment.shift is not None:
        offset = offset + segment.shift if segment.form.has_offset else segment.shift
    segment.form = Form(offset + tolerance, segment.form.parts)


def _build_squares_block(segments: list[Segment], scaling: Scaling) -> Block:
    rows = pack_groups([[segment] for segment in segments], scaling.variable.new_ones(1))
    features, penalty = (
        cat_problems([segment.parameters[index].unsqueeze(1) for segment in segments], 1)
        for index in range(2)
    )
    factor = (scaling.variable / scaling.objective).unsqueeze(-1)
    return Block("squares", scaling.scale_rows(rows), (features, penalty * factor))


def _list_polynomials(segments: list[Segment]) -> Polynomials | None:
    """Those of the highest degree. Any others stay plain rows."""
    degree = max(segment.degree or 0 for segment in segments)
    if not degree:
        return None
    chosen = (segment for segment in segments if segment.degree == degree)
    return Polynomials(degree, tuple((s.first, (s.length - 1) // degree) for s in chosen))
