"""The rows of `SOC`: Bernstein coefficients above their margins, and their verification."""

import math
from dataclasses import dataclass, field, replace
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from torchksos.errors import Error
from torchksos.planning import refinement, working_set
from torchksos.planning.base import Attempt, Discretisation, GapEstimator, Proposals, Settings
from torchksos.planning.covering import Covering
from torchksos.programs.assembly import Assembly
from torchksos.programs.forms import Values, build_section_form, compute_section_values
from torchksos.programs.packing import Segment
from torchksos.solvers import Solver
from torchksos.tensors import cat_problems, take

#: The margin for rounding, as a share of `‖row‖` times the data's scale; with a cone, times `‖w‖`.
ROUNDING_ALLOWANCE, CONIC_ROUNDING_ALLOWANCE = 3e-8, 1e-8
#: How far a row outside the program may fail, as a share of the data's scale.
EXCLUDED_ROW_TOLERANCE = 5e-10
#: A norm bound that is passed becomes the next power of two above this multiple of the norm.
NORM_BOUND_HEADROOM = 1.5
#: It is not raised past this bound, nor if the tightening costs this share of the objective.
MAX_NORM_BOUND, MAX_PRICE_SHARE = 2048.0, 0.2
#: From this round on no row leaves a working set, so that the choice cannot cycle.
MAX_PRUNING_ROUNDS = 50
#: Many rows are nearly equal, and would enter a working set a few at a time. From this round on,
#: with a star of several lattices and without, it gets an allowance that covers them all.
STAR_ALLOWANCE_ROUND, LATE_ALLOWANCE_ROUND = 5, 14
#: The share of the objective that this allowance may cost, and its largest value.
LATE_ALLOWANCE_PRICE, MAX_LATE_ALLOWANCE = 2e-3, 1e-2


@dataclass(frozen=True, eq=False)
class Written:
    """Where a covering's rows are in one assembly."""

    segment: Segment
    floor: range | None
    margins: dict[range | None, Tensor]
    row_norms: list[Tensor]


@dataclass(frozen=True, eq=False)
class Tightening(Discretisation):
    """Per inequality, the coverings of its stars.

    Attributes:
        policy: When the coverings are refined.
        norm_bound: `(B, 1)` or a number: the t in the margins, in units of the data's scale. The
            guarantee holds once `‖w‖ ≤ t` is verified. None if t is a variable of a cone.
        indices: Per covering in turn, its working set; None for all its rows.
        implicit: The constraints that others force to be equalities, which get no allowance.
        late_allowance: `(B, 1)`, the further allowance of the working sets, once it is in force.
    """

    groups: list[list[Covering]]
    policy: refinement.Policy
    norm_bound: Tensor | float | None
    indices: list[Tensor | None]
    implicit: frozenset[int]
    round_count: int = 0
    late_allowance: Tensor | None = None
    _written: list[Written] = field(default_factory=list, init=False)

    @property
    def coverings(self) -> list[Covering]:
        return [covering for group in self.groups for covering in group]

    @property
    def is_incremental(self) -> bool:
        return any(index is not None for index in self.indices)

    def write_rows(self, assembly: Assembly) -> None:
        self._written.clear()
        for group in self.groups:
            part = group[0].part
            if part.has_constants or part.constraint.size > 1:
                for covering in group:
                    self._write_covering(assembly, covering, None)
                continue
            # Each star stays above a floor of its own, and the floors meet the constraint.
            like = self.problem.cost.ridge
            total = build_section_form(self.problem, part.constraint.entries[0], like, ())
            for covering in group:
                floor = assembly.add_variables(1)
                self._write_covering(assembly, covering, floor)
                total.add(floor, (like.new_ones(1, 1) * covering.unit).unsqueeze(-1))
            assembly.add_inequality(total.normalise(), part.constraint.constraint_index)

    def _write_covering(self, assembly: Assembly, covering: Covering, floor: range | None) -> None:
        """Require the covering's rows, less their margins, to be at least the variable `floor`."""
        part, index = covering.part, self.indices[len(self._written)]
        form, margins = covering.build_rows(index)
        form, identity = form.scale(1 / covering.unit), part.cone.identity
        allowance = self._compute_allowance(covering, index)

        def expand_to_cone(per_row: Tensor) -> Tensor:
            return per_row if part.size == 1 else (per_row.unsqueeze(-1) * identity).flatten(1)

        shifts, row_norms = [], []
        for columns, margin in margins.items():
            if columns is None:
                form.offset = form.offset - expand_to_cone(margin / covering.unit)
                continue
            factor = -1 / covering.unit * (1.0 if self.norm_bound is None else self.norm_bound)
            margin = margin * factor
            if self.problem.space.get_summand(columns):
                rows = form.parts[columns].view(len(form.parts[columns]), margin.shape[1], -1)
                row_norms.append(torch.linalg.vector_norm(rows, dim=-1))
                margin = margin - row_norms[-1] * allowance
            if self.norm_bound is None:
                form.add(assembly.get_norm_variable(columns), expand_to_cone(margin).unsqueeze(-1))
            else:
                shifts.append(margin)
        if floor is not None:
            form.add(floor, -identity.view(1, 1, 1))
        shift = expand_to_cone(self._track_scale(reduce(torch.add, shifts))) if shifts else None
        smooth = not self.is_incremental and len(covering.axes) == 1 and not self.settings.relaxed
        degree = covering.degree if smooth and (covering.degree or 0) > 2 else None
        segment = assembly.add_inequality(
            form, part.constraint.constraint_index, part.size, shift, degree
        )
        self._written.append(Written(segment, floor, margins, row_norms))

    def _compute_allowance(self, covering: Covering, index: Tensor | None) -> Tensor | float:
        if id(covering.part.constraint) in self.implicit or self.settings.relaxed:
            return 0.0
        allowance: Tensor | float = ROUNDING_ALLOWANCE
        if self.norm_bound is None:
            allowance = CONIC_ROUNDING_ALLOWANCE * refinement.get_allowance_factor(self.settings)
        if index is not None and self.late_allowance is not None:
            allowance = allowance + self.late_allowance
        fade = covering.compute_fade(index, self.settings.failure_count > 0)
        return allowance if fade is None else allowance * fade

    def _track_scale(self, shift: Tensor) -> Tensor:
        """The same values, whose gradient follows the data's scale, which the program hides."""
        if not (scale := self.problem.cost.target_scale).requires_grad:
            return shift
        return shift * (1 + (scale - scale.detach()) / scale.detach().clamp_min(1e-300))[:, None]

    def _compute_norms(self, attempt: Attempt) -> Values:
        """`(B, 1)` each, in units of the data's scale: the norms that the margins read."""
        spans = {c for written in self._written for c in written.margins if c is not None}
        z = attempt.solution.z
        return {
            c: torch.linalg.vector_norm(z[:, c.start : c.stop], dim=1, keepdim=True) for c in spans
        }

    def _compute_excess_norms(self, attempt: Attempt, norms: Values) -> Tensor | None:
        """`(B, 1)`: the largest norm if it passes the fixed bound, else zero. None if all are."""
        if not norms or self.norm_bound is None:
            return None
        largest, solution = reduce(torch.maximum, norms.values()), attempt.solution
        largest = largest if solution.solved.all() else largest.where(solution.ok[:, None], 0)
        exceeded = largest > self.norm_bound
        return largest * exceeded if exceeded.any() else None

    def _raise_norm_bound(
        self, attempt: Attempt, norms: Values
    ) -> tuple[Tensor | float | None, np.ndarray]:
        """The next bound, and the problems that it serves. The others are left to `refine`."""
        solution, exceeded = attempt.solution, self._compute_excess_norms(attempt, norms)
        if self.norm_bound is None or exceeded is None:
            return self.norm_bound, solution.solved
        raised = 2 ** (NORM_BOUND_HEADROOM * exceeded).log2().ceil()
        # A costly margin drives the norm up itself.
        limit = MAX_PRICE_SHARE * solution.objective.abs().numpy(force=True)
        values = raised[:, 0].numpy(force=True)
        served = (values == 0) | (values <= MAX_NORM_BOUND) & (
            self.estimate_price(attempt) <= limit
        )
        raised = raised * raised.new_tensor(served).unsqueeze(-1)
        bound = raised.clamp_min(self.norm_bound) if raised.any() else self.norm_bound
        return bound, solution.solved & served

    def extend(self, attempt: Attempt) -> "Tightening | None":
        solution, norms = attempt.solution, self._compute_norms(attempt)
        if not solution.solved.any():
            return None
        bound, unfinished = self._raise_norm_bound(attempt, norms)
        indices = self.indices
        if self.is_incremental and unfinished.any():
            norms = norms if bound is None else dict.fromkeys(norms, bound + 0 * solution.z[:, :1])
            indices = self._extend_working_sets(attempt, norms, unfinished)
        if bound is self.norm_bound and indices is self.indices:
            return None
        extended = replace(
            self, norm_bound=bound, indices=indices, round_count=self.round_count + 1
        )
        has_star = any(len(covering.lattices) > 1 for covering in self.coverings)
        is_due = extended.round_count == (
            STAR_ALLOWANCE_ROUND if has_star else LATE_ALLOWANCE_ROUND
        )
        if not is_due or bound is None or self.settings.failure_count:
            return extended
        return replace(extended, late_allowance=self._compute_late_allowance(attempt))

    def _compute_late_allowance(self, attempt: Attempt) -> Tensor:
        solution = attempt.solution
        unit_price = torch.zeros_like(solution.objective)
        for covering, index, written in zip(self.coverings, self.indices, self._written):
            if index is not None:
                identity = covering.part.cone.identity
                duals = written.segment.extract(solution.duals[written.segment.block])
                duals = duals.unflatten(1, (-1, len(identity))) @ identity
                unit_price = unit_price + (duals * sum(written.row_norms)).sum(1)
        allowance = LATE_ALLOWANCE_PRICE * solution.objective / unit_price
        return allowance.nan_to_num(0, 0).clamp(0, MAX_LATE_ALLOWANCE).unsqueeze(-1)

    def _extend_working_sets(
        self, attempt: Attempt, norms: Values, unfinished: np.ndarray
    ) -> list[Tensor | None]:
        """The present list if no row outside it fails."""
        solution, scale = attempt.solution, attempt.scaling.variable
        z = attempt.z if solution.solved.all() else attempt.z.where(solution.ok[:, None], 0)
        values = compute_section_values(self.problem.space, z)
        norms = {columns: norm * scale for columns, norm in norms.items()}
        indices, changed = list(self.indices), False
        for number, (covering, index, written) in enumerate(
            zip(self.coverings, indices, self._written)
        ):
            if index is None:
                continue
            slack, bounds = covering.compute_lower_bounds(values, norms)
            flat = slack.flatten(1) / (covering.unit * scale)
            if written.floor is not None:
                flat = flat - solution.z[:, written.floor.start, None]
            index = index.expand(len(flat), -1, -1)
            if len(covering.lattices) == 1:
                flat = flat.scatter(1, covering.lattices[0].flatten_index(index), torch.inf)
            tolerance = EXCLUDED_ROW_TOLERANCE * (200 if self.settings.relaxed else 1)
            if not (unfinished & (flat.amin(1) < -tolerance).numpy(force=True)).any():
                continue
            budget, changed = compute_budget(covering), True
            spare_count = working_set.SPARE_COUNT if attempt.program.is_quadratic else budget // 2
            if self.round_count < MAX_PRUNING_ROUNDS:
                index = take(index, self._select_retained(attempt, written, covering, spare_count))
            # Neighbouring rows of a star differ in their other lattices, so all may enter.
            choice = (0, 1) if len(covering.lattices) > 1 else (spare_count, working_set.TILE_SIDE)
            added = working_set.select_lowest_rows(flat.view_as(slack), budget, *choice)
            indices[number] = cat_problems([index, covering.complete_index(added, bounds)], 1)
        return indices if changed else self.indices

    def _select_retained(
        self, attempt: Attempt, written: Written, covering: Covering, spare_count: int
    ) -> Tensor:
        segment, cone = written.segment, covering.part.cone
        slack = segment.extract(attempt.program.blocks[segment.block].rows(attempt.solution.z))
        duals = segment.extract(attempt.solution.duals[segment.block])
        slack, duals = (t.unflatten(1, (-1, len(cone.identity))) for t in (slack, duals))
        slack = cone.compute_min_eigenvalue(slack.nan_to_num(0, 0, 0))
        return working_set.select_retained_rows(slack, duals @ cone.identity, spare_count)

    def estimate_price(self, attempt: Attempt) -> np.ndarray:
        """`(B,)`: what the tightening adds to the program's objective, to first order.

        That is each multiplier times the distance from its row to the constraint's own value.
        """
        solution, scale = attempt.solution, attempt.scaling.variable
        values = compute_section_values(self.problem.space, attempt.z.nan_to_num(0, 0, 0))
        norms, total = self._compute_norms(attempt), torch.zeros_like(scale)
        unpolished = scale.new_tensor(solution.codes == 0).view(-1, 1, 1)
        for covering, index, written in zip(self.coverings, self.indices, self._written):
            identity, segment = covering.part.cone.identity, written.segment
            duals = segment.extract(solution.duals[segment.block]).unflatten(1, (-1, len(identity)))
            distance = scale.new_zeros(1, 1, 1)
            for lattice, own in covering.split_index(index):
                coefficients = lattice.compute_coefficients(values)
                change = lattice.apply("to_control_values", coefficients) - coefficients
                change = change.where(coefficients.abs() < 1e100, 0) / scale.unsqueeze(-1)
                change = change if own is None else take(change, lattice.flatten_index(own))
                distance = distance + change * (unpolished if segment.degree else 1)
            for columns, margin in written.margins.items():
                norm: Tensor | float = 1 / scale if columns is None else norms[columns]
                norm = norm if columns is None or self.norm_bound is None else self.norm_bound
                distance = distance + (margin * norm).unsqueeze(-1) * identity
            price = (duals * distance).sum(-1).clamp_min(0).sum(1, keepdim=True)
            total = total + price / covering.unit
        return total[:, 0].numpy(force=True)

    def refine(self, attempt: Attempt, estimate_gap: GapEstimator, frozen: bool) -> Proposals:
        if self.settings.relaxed or not self.groups:
            return {}
        proposals = refinement.limit_coefficients(self.problem, self.settings, attempt)
        if not frozen:
            proposals = refinement.reduce_price(self, attempt, estimate_gap) | proposals
        exceeded = self._compute_excess_norms(attempt, self._compute_norms(attempt))
        for index in [] if exceeded is None else exceeded.nonzero()[:, 0].tolist():
            proposals[index] = refinement.reduce_margins(self)
        return proposals

    def recover(self, index: int, solver: Solver) -> Settings | Error:
        return refinement.recover(self, index) or super().recover(index, solver)


def compute_budget(covering: Covering) -> int:
    """How many rows of the covering a round adds."""
    part = covering.part
    if len(covering.lattices) > 1:
        return math.prod(covering.lattices[0].shape)
    cheap_rounds = part.size == 1 and part.problem.cost.hinge is None
    return (
        max(
            int(part.rank * (working_set.BUDGET_SHARE if cheap_rounds else 2)),
            working_set.MIN_BUDGET,
        )
        // part.size
    )


@torch.no_grad()
def select_initial_rows(covering: Covering, values: Values) -> Tensor:
    """Rows all over the covering, and those where the fit without constraints is lowest."""
    zero = covering.part.problem.cost.ridge.new_zeros(1, 1)
    norms = {c: zero for own in covering.lattices for c in own.get_margins() if c is not None}
    slack, bounds = covering.compute_lower_bounds(values, norms)
    spread = working_set.select_spread_rows(slack, compute_budget(covering))
    return covering.complete_index(spread, bounds)


def takes_all_rows(covering: Covering) -> bool:
    if len(covering.lattices) > 1:
        return False
    part, size = covering.part, math.prod(covering.lattices[0].shape) * len(covering.part.entries)
    one_input = covering.input_count < 2 and covering.degree != 0
    # A dense row has an entry for every feature, also for those of other parts.
    work = size * part.problem.space.rank**2
    return one_input or work <= working_set.MAX_DIRECT_WORK or size <= 2 * part.rank
