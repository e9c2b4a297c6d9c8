"""The hard method: Bernstein coefficients above a second-order cone margin."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchksos.constraints.conditions import AffineConstraint
from torchksos.domains.box import Box
from torchksos.objectives.problem import Problem
from torchksos.planning.base import Discretisation, Method, Settings
from torchksos.planning.bernstein import MAX_DEGREE
from torchksos.planning.covering import Covering, Resolution, build_covering
from torchksos.planning.lattice import NEGLIGIBLE_MARGIN_DEGREE
from torchksos.planning.parts import split_constraint
from torchksos.planning.refinement import Policy
from torchksos.planning.tightening import Tightening, select_initial_rows, takes_all_rows
from torchksos.planning.tightness import has_implicit_equality
from torchksos.programs.forms import compute_section_values

#: The default tolerance, with one covered input and with several.
ONE_INPUT_TOLERANCE, SEVERAL_INPUTS_TOLERANCE = 5e-4, 5e-3
#: The first bound of the norm in units of the data's scale, where margins are negligible and not.
GENEROUS_NORM_BOUND, INITIAL_NORM_BOUND = 256.0, 16.0
#: Below this degree the margins are large, so that they must read the norm itself.
MIN_FIXED_NORM_DEGREE = 2
#: The most cells whose centres become centres of a rough kernel.
MAX_ANCHOR_COUNT = 10**5


class SOC(Method):
    """Guarantees each inequality on its whole region.

    On each cell of a covering, the constraint is interpolated by a polynomial that must be at
    least `η ‖f‖`, where η is a proved bound on the interpolation error.

    Args:
        degree: The polynomial's degree. By default up to 8, as the kernel's smoothness allows.
            Degree 0 is the tightening of Aubin-Frankowski and Szabó (2020).
        cells: The cells of each constraint: in all, or per input. By default they are sized by the
            bandwidth, and halved while the tightening costs more than the tolerance.
        tolerance: The share of the objective that the tightening may cost, by estimate. By default
            5e-4 for coverings of one input, and 5e-3 otherwise.
    """

    hard = True

    def __init__(
        self,
        degree: int | None = None,
        cells: int | Sequence[int] | None = None,
        tolerance: float | None = None,
    ) -> None:
        super().__init__()
        if degree is not None and degree not in range(MAX_DEGREE + 1):
            raise ValueError(f"degree must be an integer from 0 to {MAX_DEGREE}, not {degree}.")
        counts = [] if cells is None else list(cells) if isinstance(cells, Sequence) else [cells]
        if any(count != int(count) or count < 1 for count in counts):
            raise ValueError(f"cells must be a positive integer, or one per input, not {cells}.")
        if tolerance is not None and not tolerance > 0:
            raise ValueError(f"tolerance must be positive, not {tolerance}.")
        self.degree, self.tolerance = None if degree is None else int(degree), tolerance
        self.cells = (
            tuple(map(int, counts)) if isinstance(cells, Sequence) else cells and int(cells)
        )

    def anchors(self, condition: AffineConstraint, domain: Box) -> Tensor | None:
        region = condition.get_region(domain)
        if domain.inputs > 1 or not isinstance(region, Box):
            return None
        if self.degree == 0 and self.cells:
            count = self.cells[0] if isinstance(self.cells, tuple) else self.cells
            return region.points(2 * min(count, MAX_ANCHOR_COUNT) + 1)[1::2]
        return None if condition.region is None else region.points(2)

    def discretise(
        self, problem: Problem, settings: Settings, previous: Discretisation | None = None
    ) -> Tightening:
        if isinstance(self.cells, tuple) and len(self.cells) != problem.domain.inputs:
            raise ValueError(f"cells={self.cells} needs one count for each input.")
        problem = problem.translate()
        resolution = Resolution(self.degree, self.cells, settings.level, settings.failure_count > 0)
        groups = [
            [
                build_covering(star, resolution, settings.relaxed)
                for star in split_constraint(problem, c)
            ]
            for c in problem.inequalities
        ]
        coverings = [covering for group in groups for covering in group]
        implicit = frozenset(
            id(c.part.constraint) for c in coverings if has_implicit_equality(c.part)
        )
        degree = min((c.degree for c in coverings if c.degree is not None), default=MAX_DEGREE)
        one_input = all(covering.input_count < 2 for covering in coverings)
        negligible = one_input and degree >= NEGLIGIBLE_MARGIN_DEGREE
        norm_bound = GENEROUS_NORM_BOUND if negligible else INITIAL_NORM_BOUND
        conic = settings.conic or implicit or self.cells or degree < MIN_FIXED_NORM_DEGREE
        default_tolerance = ONE_INPUT_TOLERANCE if one_input else SEVERAL_INPUTS_TOLERANCE
        policy = Policy(self.tolerance or default_tolerance, adaptive=not self.cells)
        indices = _select_working_sets(problem, coverings, previous)
        bound = None if conic else norm_bound
        return Tightening(problem, settings, groups, policy, bound, indices, implicit)

    def extra_repr(self) -> str:
        given = {"degree": self.degree, "cells": self.cells, "tolerance": self.tolerance}
        return ", ".join(f"{key}={value}" for key, value in given.items() if value is not None)


@torch.no_grad()
def _select_working_sets(
    problem: Problem, coverings: list[Covering], previous: Discretisation | None
) -> list[Tensor | None]:
    indices: list[Tensor | None] = []
    values = None
    for number, covering in enumerate(coverings):
        earlier = previous.indices[number] if isinstance(previous, Tightening) else None
        if takes_all_rows(covering):
            indices.append(None)
        elif earlier is not None and isinstance(previous, Tightening):
            pairs = zip(covering.axes, previous.coverings[number].axes)
            growth = [(new.node_count - 1) / max(old.node_count - 1, 1) for new, old in pairs]
            indices.append((earlier * torch.tensor(growth, device=problem.device)).round().long())
        else:
            values = values or compute_section_values(problem.space, problem.estimate_free_fit())
            indices.append(select_initial_rows(covering, values))
    return indices
