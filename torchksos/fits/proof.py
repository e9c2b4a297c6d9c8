"""Proving a fit's constraints from its coefficients, by branch and bound."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from torchksos.constraints.conditions import AffineConstraint
from torchksos.domains.box import Box
from torchksos.features.basis import Basis
from torchksos.features.feature_map import FeatureMap, Summand
from torchksos.fits.certificate import Report
from torchksos.objectives.cost import Cost
from torchksos.objectives.problem import Problem
from torchksos.planning.axes import Axis, split_cells
from torchksos.planning.bernstein import get_rule
from torchksos.planning.covering import Covering, Resolution, build_covering
from torchksos.planning.lattice import MAX_VALUE, Lattice
from torchksos.planning.margins import compute_row_sizes
from torchksos.planning.parts import split_constraint
from torchksos.planning.sampled import build_constraint_form
from torchksos.programs.forms import Values, build_section_form, get_matrix_cone
from torchksos.tensors import take

EPSILON = torch.finfo(torch.float64).eps
#: A constraint may fail by these shares of the data's scale and of the intercept.
SCALE_TOLERANCE, INTERCEPT_TOLERANCE = 1e-9, 1e-14
MAX_DEPTH = 20
#: The degree from each depth on. Small cells need less, and a high degree amplifies rounding.
MAX_DEGREES = {4: 4, 8: 2}
#: A violation is measured to this share.
VIOLATION_ACCURACY = 0.01
#: The points at which a region that is no box is searched for a violation.
SEARCH_POINT_COUNT = 4096
#: How many problems are proved at once, with one input and with several.
CHUNK_SIZE, LATTICE_CHUNK_SIZE = 256, 4


@torch.no_grad()
def certify_coefficients(
    bases: Sequence[Basis],
    groups: Sequence[tuple[int, ...]],
    coefficients: Tensor,
    intercept: Tensor,
    domain: Box,
    constraints: Sequence[AffineConstraint],
    names: tuple[str, ...],
    scale: Tensor,
) -> list[Report]:
    """A report `(B,)` on each constraint of the functions that a `Predictor` holds."""
    gain = sum(basis.variance for basis in bases) ** -0.5
    summands = tuple(Summand(basis, group, gain) for basis, group in zip(bases, groups))
    space = FeatureMap(summands, intercept.shape[1], True, gain**-2)
    cost = Cost(scale[:, 0], None, intercept, scale[:, 0])
    problem = Problem(space, domain, tuple(constraints), names, intercept.shape[:1], cost)
    tolerance = SCALE_TOLERANCE * scale + INTERCEPT_TOLERANCE * intercept.abs()
    size = CHUNK_SIZE if max(map(len, groups)) == 1 else LATTICE_CHUNK_SIZE
    chunks = []
    for first in range(0, problem.count, size):
        index, own = np.arange(problem.count)[first : first + size], slice(first, first + size)
        chunks.append(_Prover(problem.select(index), coefficients[own], tolerance[own]).prove())
    fields = ("lower_bound", "worst_value", "worst_point", "proved", "violated")
    return [
        Report(name, *(torch.cat([getattr(report, key) for report in reports]) for key in fields))
        for name, *reports in zip(names, *chunks)
    ]


def _recover_variables(transform: Tensor, coefficients: Tensor) -> Tensor:
    """The w with `transform @ w = coefficients`, which is zero for a dropped feature."""
    dropped = torch.diag_embed(~transform.any(1))
    orthogonal, triangle = torch.linalg.qr(torch.cat([transform, dropped], 1))
    projection = orthogonal[:, : transform.shape[1]].mT @ coefficients
    return torch.linalg.solve_triangular(triangle, projection, upper=True)


def _merge_reports(first: Report, second: Report) -> Report:
    lower = (second.worst_value < first.worst_value).unsqueeze(-1)
    return Report(
        first.name,
        first.lower_bound.minimum(second.lower_bound),
        first.worst_value.minimum(second.worst_value),
        second.worst_point.where(lower, first.worst_point),
        first.proved & second.proved,
        first.violated | second.violated,
    )


@dataclass(frozen=True)
class _Bounds:
    """What one covering shows, `(B,)`: a lower bound, and the least value with its coordinates.

    Attributes:
        rows: The bound of the least row through each coefficient of each lattice.
    """

    covering: Covering
    lower: Tensor
    value: Tensor
    point: dict[int, Tensor]
    rows: list[Tensor]


class _Prover:
    """The functions of a few problems, with the sections' coefficients `(B, sections, latents)`."""

    def __init__(self, problem: Problem, coefficients: Tensor, tolerance: Tensor) -> None:
        self.problem, self.translated, self.tolerance = problem, problem.translate(), tolerance
        space, zero = problem.space, coefficients.new_zeros(problem.count, 1)
        self.values: Values = dict.fromkeys(map(space.intercept_column, range(space.outputs)), zero)
        self.variables = dict(self.values)
        sizes = [summand.basis.transform.shape[-2] for summand in space.summands]
        for index, (summand, block) in enumerate(zip(space.summands, coefficients.split(sizes, 1))):
            w = _recover_variables(summand.basis.transform, block)
            for latent in range(space.latents):
                columns = space.weight_columns(latent, index)
                self.values[columns] = block[..., latent]
                self.variables[columns] = w[..., latent] / summand.gain
        self.norms = {c: w.norm(dim=1, keepdim=True) for c, w in self.variables.items()}

    def prove(self) -> list[Report]:
        problem = self.problem
        reports: dict[int, list[Report]] = {}
        for constraint, translated in zip(problem.conditions, self.translated.conditions):
            region = constraint.get_region(problem.domain)
            if constraint.points is not None:
                report = self._check_points(constraint, constraint.points)
            elif isinstance(region, Box):
                report = self._prove_on_box(constraint, translated)
            else:
                points = region.points(SEARCH_POINT_COUNT).to(problem.device)[None]
                report = self._check_points(constraint, points)
            reports.setdefault(constraint.constraint_index, []).append(report)
        zero = torch.zeros_like(self.tolerance[:, 0])
        point = problem.domain.lower.to(zero).expand(len(zero), -1)
        return [
            reduce(
                _merge_reports,
                reports.get(
                    constraint_index, [Report(name, zero, zero, point, zero == 0, zero != 0)]
                ),
            )
            for constraint_index, name in enumerate(problem.names)
        ]

    def _get_tolerance(self, constraint: AffineConstraint, unit: Tensor | float) -> Tensor:
        outputs = [term.output for term in constraint.terms]
        own = self.tolerance if self.problem.space.coupled else self.tolerance[:, outputs]
        return (own.amax(1, keepdim=True) * unit)[:, 0]

    def _make_report(
        self,
        constraint: AffineConstraint,
        bound: Tensor,
        value: Tensor,
        point: Tensor,
        limit: Tensor,
    ) -> Report:
        name = self.problem.names[constraint.constraint_index]
        return Report(name, bound, value, point, bound >= -limit, value < -limit)

    def _evaluate_points(self, constraint: AffineConstraint, x: Tensor) -> tuple[Tensor, Tensor]:
        """The constraint's values `(B, M)` at points, and the size of its rows."""
        form = build_constraint_form(self.problem, constraint, x)
        cone = get_matrix_cone(constraint.size, x.device)
        values = form.evaluate(self.variables).expand(
            self.problem.count, x.shape[1] * len(cone.identity)
        )
        return cone.compute_min_eigenvalue(
            values.unflatten(1, (x.shape[1], -1))
        ), form.compute_unit()

    def _check_points(self, constraint: AffineConstraint, x: Tensor) -> Report:
        """Decide an equality. An inequality on a curved region can only be found violated."""
        values, unit = self._evaluate_points(constraint, x)
        exact = constraint.points is not None
        value, index = (-values.abs() if exact else values).min(1)
        bound = value if exact else torch.full_like(value, -torch.inf)
        point = take(x, index.unsqueeze(-1))[:, 0]
        return self._make_report(
            constraint, bound, value, point, self._get_tolerance(constraint, unit)
        )

    def _prove_on_box(self, constraint: AffineConstraint, translated: AffineConstraint) -> Report:
        problem, stars = self.problem, split_constraint(self.translated, translated)
        found = [self._compute_bounds(build_covering(star, Resolution())) for star in stars]
        tolerance = self._get_tolerance(constraint, sum(own.covering.unit for own in found))
        additive = len(stars) > 1 and constraint.size == 1
        constant = torch.zeros_like(tolerance)
        if additive:
            form = build_section_form(problem, constraint.entries[0], constant, ())
            constant = constant + form.evaluate(self.values)[:, 0].clamp_max(MAX_VALUE)

        def combine(values: list[Tensor]) -> Tensor:
            return constant + reduce(torch.add if additive else torch.minimum, values)

        for depth in range(MAX_DEPTH):
            value, lower = combine([b.value for b in found]), combine([b.lower for b in found])
            gap = torch.where(value < -tolerance, -VIOLATION_ACCURACY * value, value + tolerance)
            gap = gap.where(value - lower > gap, torch.inf) * (
                0.999 / len(found) if additive else 0.999
            )
            finer = [
                _split_open_cells(b, (b.value if additive else value) - gap, depth) for b in found
            ]
            if not any(finer):
                break
            found = [self._compute_bounds(new) if new else old for new, old in zip(finer, found)]

        value, lower = combine([b.value for b in found]), combine([b.lower for b in found])
        point = stars[0][0].region.lower.to(value).repeat(problem.count, 1)
        for input, coordinate in (item for own in found for item in own.point.items()):
            point[:, input] = coordinate
        point = point + (problem.domain.lower - self.translated.domain.lower).to(point)
        inputs = [axis.input for own in found for axis in own.covering.axes]
        if len(set(inputs)) < len(inputs) and constraint.size == 1:
            # Groups that share an input have their minima apart, so a real point is needed.
            value = self._evaluate_points(constraint, point[:, None])[0][:, 0]
        return self._make_report(constraint, lower, value, point, tolerance)

    def _compute_bounds(self, covering: Covering) -> _Bounds:
        least, bounds = covering.compute_lower_bounds(self.values, self.norms)
        least = least - self._estimate_rounding(covering).view(-1, *[1] * (least.ndim - 1))
        rows = [least]
        for own in bounds[1:]:
            flat = own.flatten(least.ndim)
            rows.append((flat + (least - flat.amin(-1)).unsqueeze(-1)).view_as(own))
        nodes = Covering(tuple(Lattice(own.part, own.axes, True) for own in covering.lattices))
        values, node_bounds = nodes.compute_lower_bounds(self.values, self.norms)
        value, flat = values.flatten(1).min(1, keepdim=True)
        index = nodes.complete_index(flat, node_bounds).unbind(-1)
        point = {a.input: take(a.compute_nodes(), own)[:, 0] for a, own in zip(nodes.axes, index)}
        return _Bounds(covering, least.flatten(1).amin(1), value[:, 0], point, rows)

    def _estimate_rounding(self, covering: Covering) -> Tensor:
        """`(B, 1)`: the rounding of the sections and the intercepts, after interpolation."""
        space, centre = self.problem.space, self.problem.cost.centre
        total = centre.new_zeros(len(centre), 1)
        for part in (lattice.part for lattice in covering.lattices):
            growth = 1 + get_rule(covering.degree or 0).lebesgue ** len(part.varying_inputs)
            for columns, size in compute_row_sizes(part).items():
                if columns and (summand := space.get_summand(columns)):
                    norm = self.values[columns].norm(dim=1, keepdim=True) * summand.basis.rounding
                    total = total + norm * growth * size / summand.gain
            for term in part.constraint.terms if part.has_constants else ():
                if not any(term.order or ()) and not callable(term.coefficient):
                    total = total + growth * (term.coefficient * centre[:, term.output, None]).abs()
        return EPSILON * total


def _split_open_cells(bounds: _Bounds, threshold: Tensor, depth: int) -> Covering | None:
    """The covering with the cells cut that may be below the threshold, if any."""
    covering, marks = bounds.covering, {}
    for lattice, rows in zip(covering.lattices, bounds.rows):
        undecided = rows < threshold.view(-1, *[1] * (rows.ndim - 1))
        for position, axis in enumerate(lattice.axes, 1):
            if axis.degree is not None and axis not in marks:
                along = (
                    undecided.movedim(position, 1).reshape(len(rows), axis.node_count, -1).any(-1)
                )
                marks[axis] = along.unfold(1, axis.degree + 1, max(axis.degree, 1)).any(-1)
    if not any(marked.any() for marked in marks.values()):
        return None
    parts = 4 if covering.input_count == 1 else 2
    finer: dict[Axis, Axis] = {
        axis: split_cells(axis, marked, parts) for axis, marked in marks.items()
    }
    if limit := MAX_DEGREES.get(depth):
        finer = {
            old: replace(new, degree=min(new.degree or 0, limit)) for old, new in finer.items()
        }
    lattices = (
        Lattice(own.part, tuple(finer.get(a, a) for a in own.axes)) for own in covering.lattices
    )
    covering = replace(covering, lattices=tuple(lattices))
    return covering if covering.is_affordable() else None
