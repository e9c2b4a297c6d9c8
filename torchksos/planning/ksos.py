"""Inequalities as equalities with a kernel sum of squares (Aubin-Frankowski and Rudi, 2024)."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from torchksos.constraints.conditions import AffineConstraint
from torchksos.errors import Error, InfeasibleError
from torchksos.features.squares import (
    clamp_penalty,
    round_bandwidth,
    select_gap_points,
    select_spanning_points,
    validate_operator_size,
    validate_point_count,
)
from torchksos.kernels.base import Kernel
from torchksos.kernels.radial import Gaussian
from torchksos.objectives.problem import Problem
from torchksos.parameters import Positive
from torchksos.planning.base import Attempt, Discretisation, Settings
from torchksos.planning.ksos_rows import SquareRows, compute_row_size
from torchksos.planning.sampled import AtPoints, Sampling
from torchksos.programs.assembly import Assembly
from torchksos.programs.forms import build_equality_form
from torchksos.solvers import Solver
from torchksos.sum_of_squares import Frame, SumOfSquares
from torchksos.tensors import as_float64, register_value

#: The first equalities stand at the pivots of the squared kernel, down to this residual.
PIVOT_TOLERANCE = 1e-8
#: A point without an equality gets one if it misses it by this share of the data's scale.
MISFIT_TOLERANCE = 2e-5
#: The default trace penalty, as a share of the loss's slope in one sample.
PENALTY_SHARE = 5e-3


class KSoS(AtPoints):
    """Makes each inequality `g ≥ 0` equal a sum of squares at points. This is no guarantee.

    It requires `g(x_m) = margin + ⟨φ(x_m), A φ(x_m)⟩` with an operator `A ⪰ 0` per inequality, and
    adds `trace_penalty · tr A` to the objective. A matrix inequality gets a matrix-valued sum.

    Args:
        points: A count per constraint, spread over its region; or the points `(M, d)`, of which
            each constraint takes those in its region. They may repeat.
        kernel: The kernel of φ; by default `Gaussian()`. Without a bandwidth of its own it takes
            half of the fit's.
        trace_penalty: In the user's units. By default it is small beside the loss, whatever the
            units; with a `trace_bound`, zero.
        trace_bound: The most that each operator's trace may be.
        margin: ε, in the units of the inequalities.
        learn: Whether the trace penalty, and the bandwidth of the default kernel, are trained.

    Example:
        >>> import torchksos as ks
        >>> x = torch.linspace(0, 1, 50)
        >>> layer = ks.ShapeConstrainedRegression([ks.Increasing()], method=ks.KSoS(30))
        >>> fit = layer(x, x.square() + 0.1 * torch.randn(50))
        >>> bool((fit.derivative(torch.linspace(0, 1, 30)) > -1e-6).all())
        True
    """

    trace_bound: Any
    margin: Any
    separates_outputs = False

    def __init__(
        self,
        points: Any = 100,
        kernel: Kernel | None = None,
        trace_penalty: Any = None,
        *,
        trace_bound: Any = None,
        margin: Any = 0.0,
        learn: bool = True,
    ) -> None:
        super().__init__(points)
        validate_point_count(self.points if isinstance(self.points, int) else len(self.points))
        if kernel is not None and not isinstance(kernel, Kernel):
            raise TypeError(f"kernel must be one scalar kernel such as Gaussian(), not {kernel!r}.")
        self.kernel = kernel or Gaussian(learn=learn)
        if trace_penalty is None and trace_bound is not None:
            trace_penalty, learn = 0.0, False
        self.trace_penalty = Positive("trace_penalty", trace_penalty, learn=learn, zero=True)
        if self.trace_penalty.theta.ndim:
            raise ValueError("trace_penalty must be one number.")
        register_value(self, "trace_bound", trace_bound)
        register_value(self, "margin", margin)
        self._read_limits(torch.device("cpu"))

    def _read_limits(self, device: torch.device) -> tuple[Tensor, Tensor | None]:
        """The margin and the trace bound, each `(1, 1)`."""
        margin = as_float64(self.margin, device, "margin")
        if margin.numel() != 1 or not margin.isfinite():
            raise ValueError(f"margin must be one finite number, not {self.margin}.")
        if self.trace_bound is None:
            return margin.reshape(1, 1), None
        bound = as_float64(self.trace_bound, device, "trace_bound")
        if bound.numel() != 1 or not 0 < bound < torch.inf:
            raise ValueError(f"trace_bound must be one positive number, not {self.trace_bound}.")
        return margin.reshape(1, 1), bound.reshape(1, 1)

    def set_inputs(self, inputs: int) -> None:
        self.kernel.set_inputs(inputs)

    def discretise(
        self, problem: Problem, settings: Settings, previous: Discretisation | None = None
    ) -> Discretisation:
        all_points = self.list_points(problem)
        if settings.relaxed:
            return Sampling(problem, settings, all_points)
        if settings.points and len(settings.points) != len(all_points):
            raise ValueError("This plan was made for other constraints: pass plan=None.")
        half = _find_shortest_bandwidth(problem) / (2 * self.kernel.relative_length)
        kernel = self.kernel.bind(problem.domain, problem.device, half)
        probe = round_bandwidth(kernel, problem.domain)
        margin, bound = self._read_limits(problem.device)
        rows = []
        for index, (condition, x) in enumerate(zip(problem.inequalities, all_points)):
            chosen = (
                torch.tensor(settings.points[index])
                if settings.points
                else _select_first_equalities(probe, x[0])
            )
            validate_operator_size(problem.count, len(chosen) * len(condition.entries))
            rows.append(SquareRows.of(problem, condition, x[0], margin, chosen.to(problem.device)))
        target_scale, cost = _compute_scale(problem, rows), problem.cost
        if cost.power is None:
            slope = cost.ridge.unsqueeze(-1) * target_scale
        else:
            share = as_float64(cost.gain / cost.rows, problem.device).view(-1, 1)
            slope = share * target_scale ** (cost.power - 1)
        penalties = [
            clamp_penalty(self.trace_penalty, PENALTY_SHARE * slope / own.unit) for own in rows
        ]
        adaptive, settings = not settings.points, _record_points(settings, rows)
        return SquareEqualities(
            problem, settings, kernel, rows, target_scale, penalties, margin, bound, adaptive
        )


def _record_points(settings: Settings, rows: list[SquareRows]) -> Settings:
    return settings._replace(points=tuple(tuple(own.chosen.tolist()) for own in rows))


def _select_first_equalities(kernel: Kernel, points: Tensor) -> Tensor:
    """The pivots; or all points, where leaving out so few is not worth a second solve."""
    chosen = select_spanning_points(kernel, points, PIVOT_TOLERANCE)
    few_left = len(points) <= min(1.6 * len(chosen), len(chosen) + 30)
    return torch.arange(len(points), device=points.device) if few_left else chosen


def _find_shortest_bandwidth(problem: Problem) -> Tensor:
    """Per input, the shortest bandwidth of the fit's kernel, as that of a Gaussian."""
    shortest = 30 * as_float64(problem.domain.widths, problem.device)
    for summand in problem.space.summands:
        kernel = next((m for m in summand.basis.modules() if isinstance(m, Kernel)), None)
        lengths = kernel.scale * kernel.relative_length if kernel else summand.basis.lengths
        inputs = torch.tensor(summand.inputs, device=problem.device)
        own = shortest[inputs].minimum(as_float64(lengths, problem.device))
        shortest = shortest.index_copy(0, inputs, own)
    return shortest


def _compute_scale(problem: Problem, rows: list[SquareRows]) -> Tensor:
    """`(B, 1)`: the size of y, or of the change from its mean that the constraints demand."""
    sizes = [
        problem.cost.target_scale.unsqueeze(-1),
        *(own.compute_required_change() for own in rows),
    ]
    for condition in problem.equalities:
        form = build_equality_form(problem, condition)
        sizes.append(form.offset.abs().amax(1, keepdim=True) / compute_row_size(form))
    largest = torch.stack(torch.broadcast_tensors(*sizes)).amax(0)
    return torch.where(largest > 0, largest, 1.0)


@dataclass(frozen=True, eq=False)
class SquareEqualities(Discretisation):
    """Equalities at few points, and at more of them wherever the others' do not follow.

    Attributes:
        adaptive: False when a plan gave the points.
    """

    kernel: Kernel
    rows: list[SquareRows]
    target_scale: Tensor
    penalties: list[Tensor]
    margin: Tensor
    bound: Tensor | None
    adaptive: bool

    def write_rows(self, assembly: Assembly) -> None:
        for rows, penalty in zip(self.rows, self.penalties):
            rows.write(assembly, self.kernel, self.target_scale, penalty, self.bound)

    def extend(self, attempt: Attempt) -> "SquareEqualities | None":
        extended, ok = list(self.rows), attempt.solution.ok.unsqueeze(-1)
        for number, rows in enumerate(self.rows if self.adaptive else []):
            others = rows.list_other_points()
            if not len(others):
                continue
            missed = (rows.compute_misfit(attempt, self.kernel) > MISFIT_TOLERANCE) & ok
            if missed.any():
                probe = round_bandwidth(self.kernel, self.problem.domain)
                added = select_gap_points(probe, rows.points, rows.chosen, others[missed.any(0)])
                extended[number] = replace(rows, chosen=torch.cat([rows.chosen, added]))
                equality_count = len(extended[number].chosen) * len(rows.entries)
                validate_operator_size(self.problem.count, equality_count)
        if all(new is old for new, old in zip(extended, self.rows)):
            return None
        return replace(self, rows=extended, settings=_record_points(self.settings, extended))

    def compute_penalty(self, attempt: Attempt) -> Tensor | None:
        traces = (rows.get_operator(attempt).diagonal(dim1=1, dim2=2).sum(1) for rows in self.rows)
        costs = [penalty[:, 0] * trace for penalty, trace in zip(self.penalties, traces)]
        return sum(costs[1:], costs[0]) if costs else None

    def list_squares(self, attempt: Attempt) -> list[tuple[SumOfSquares, AffineConstraint, Tensor]]:
        functions = []
        for rows in self.rows:
            assert rows.factor is not None
            centres = rows.points[rows.chosen]
            undo = rows.balance.reciprocal().repeat(1, len(centres))
            operator = rows.get_operator(attempt) * undo.unsqueeze(-1) * undo.unsqueeze(-2)
            size = rows.condition.size
            function = SumOfSquares(self.kernel, centres, rows.factor, operator, size, Frame())
            functions.append((function, rows.condition, rows.points))
        return functions

    def recover(self, index: int, solver: Solver) -> Settings | Error:
        # The inequalities alone can be met, so only the margin or the bound can be at fault.
        element = self.problem.element(index)
        if self.margin > 0 and self._is_infeasible(index, None, solver):
            cause = f"margin={self.margin.item():g}{element}: lower it"
        elif self.bound is not None and self._is_infeasible(index, self.bound, solver):
            cause = f"trace_bound={self.bound.item():g}{element}: raise it"
        else:
            return super().recover(index, solver)
        names = " and ".join(self.problem.names)
        return InfeasibleError(f"No function of this kernel meets {names} with {cause}.")

    def _is_infeasible(self, index: int, bound: Tensor | None, solver: Solver) -> bool:
        assembly = Assembly(self.problem, elastic=True)
        assert assembly.slack
        for rows, penalty in zip(self.rows, self.penalties):
            replace(rows).write(assembly, self.kernel, self.target_scale, 0 * penalty, bound)
        assembly.add_equalities()
        program = replace(assembly.build_program()[0], barrier=1e-9, relative_barrier=1e-5)
        solution = solver.solve_detached(program, None)
        return bool(solution.z[index, assembly.slack.start] > 1e-6 + 1e-8 * solution.status.rows)
