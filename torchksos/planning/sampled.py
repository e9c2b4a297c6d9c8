"""Inequalities at finitely many points."""

import numbers
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from torchksos.constraints.conditions import AffineConstraint
from torchksos.domains.box import Box
from torchksos.errors import Error, TooLargeError
from torchksos.objectives.problem import Problem
from torchksos.planning.base import Discretisation, Method, Settings
from torchksos.programs.assembly import MAX_ENTRIES, Assembly
from torchksos.programs.forms import (
    Form,
    build_point_form,
    compute_entry_scales,
    get_matrix_cone,
    interleave,
)
from torchksos.solvers import Solver
from torchksos.tensors import as_float64, register_value

#: The most points of one constraint.
MAX_POINTS = 200_000
#: How much further the rows may fail after each failed solve, as a share of the data's scale.
#: Constraints that together force an equality can leave the solver too thin an interior.
RETRY_TOLERANCES = (1.5e-8, 4.5e-7)


class AtPoints(Method):
    """A method that takes each condition at a count of points, or at given ones."""

    points: Any

    def __init__(self, points: Any) -> None:
        super().__init__()
        if isinstance(points, numbers.Real):
            if points != int(points) or points < 1:  # type: ignore[call-overload]
                raise ValueError(f"points must be a positive count or a tensor, not {points}.")
            points = int(points)  # type: ignore[call-overload]
        register_value(self, "points", points)
        if (points if isinstance(points, int) else len(self.points)) > MAX_POINTS:
            raise TooLargeError(f"A constraint takes at most {MAX_POINTS:,} points.")

    def anchors(self, condition: AffineConstraint, domain: Box) -> Tensor:
        """The condition's points `(M, d)`: its share of the count, or those in its region."""
        region = condition.get_region(domain)
        if isinstance(self.points, int):
            return region.points(max(1, round(self.points * condition.share)))
        points = as_float64(self.points, name="points")
        points = points.unsqueeze(-1) if points.ndim == 1 and domain.inputs == 1 else points
        if points.ndim != 2 or points.shape[1] != domain.inputs or not points.isfinite().all():
            raise ValueError(
                f"points must be finite and of shape (M, {domain.inputs}), "
                f"not {tuple(points.shape)}."
            )
        inside = points[region.contains(points)] if condition.region else points.clone()
        if not len(inside):
            raise ValueError(f"None of the method's points lies in the region {region}.")
        return inside

    def list_points(self, problem: Problem) -> list[Tensor]:
        """The points `(1, M, d)` of each inequality."""
        conditions = problem.inequalities
        points = [self.anchors(c, problem.domain).to(problem.device)[None] for c in conditions]
        rows = sum(x.shape[1] * len(c.entries) for x, c in zip(points, conditions))
        if 2 * rows * problem.space.rank > MAX_ENTRIES:
            raise TooLargeError(
                f"{rows:,} rows of {problem.space.rank} features are too many: use fewer points."
            )
        return points

    def extra_repr(self) -> str:
        return f"points={self.points if isinstance(self.points, int) else len(self.points)}"


class Sampled(AtPoints):
    """Enforces each inequality at points only. Between them it may fail: this is no guarantee.

    Args:
        points: A count per constraint, spread over its region; or the points `(M, d)`, of which
            each constraint takes those in its region.
    """

    def __init__(self, points: Any = 100) -> None:
        super().__init__(points)

    def discretise(
        self, problem: Problem, settings: Settings, previous: Discretisation | None = None
    ) -> "Sampling":
        return Sampling(problem, settings, self.list_points(problem))


def build_constraint_form(problem: Problem, constraint: AffineConstraint, x: Tensor) -> Form:
    """The constraint at points `(B, M, d)`, in the coordinates of its cone."""
    forms = [build_point_form(problem, entry, x) for entry in constraint.entries]
    scales = x.new_tensor(compute_entry_scales(problem, constraint.entries))
    return interleave(forms, get_matrix_cone(constraint.size, x.device).mixing * scales, x.shape[1])


@dataclass(frozen=True, eq=False)
class Sampling(Discretisation):
    """Each inequality at its points `(1, M, d)`."""

    points: list[Tensor]

    def write_rows(self, assembly: Assembly) -> None:
        for constraint, x in zip(self.problem.inequalities, self.points):
            form, shift = build_constraint_form(self.problem, constraint, x).normalise(), None
            if count := self.settings.failure_count:
                identity = get_matrix_cone(constraint.size, x.device).identity
                shift = RETRY_TOLERANCES[count - 1] * identity.repeat(1, x.shape[1])
            assembly.add_inequality(form, constraint.constraint_index, constraint.size, shift)

    def recover(self, index: int, solver: Solver) -> Settings | Error:
        if self.points and (count := self.settings.failure_count) < len(RETRY_TOLERANCES):
            return self.settings._replace(failure_count=count + 1)
        return super().recover(index, solver)
