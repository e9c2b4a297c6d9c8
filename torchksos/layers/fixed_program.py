"""One quadratic program for all targets of a learnable function: only its linear term changes."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from torchksos.arrays import to_numpy
from torchksos.objectives.problem import Problem
from torchksos.planning.base import Method, Settings
from torchksos.planning.lattice import NEGLIGIBLE_MARGIN_DEGREE
from torchksos.planning.refinement import COEFFICIENT_LIMIT
from torchksos.planning.tightening import Tightening
from torchksos.programs.assembly import MAX_DENSE_ENTRIES, Assembly
from torchksos.programs.objective import Scaling
from torchksos.solvers.base import Status, make_status
from torchksos.solvers.least_distance import PRIMAL_TOLERANCE, LeastDistance
from torchksos.solvers.workspaces import Workspaces

#: The bound of the norm in the margins, in units of the scale. It is verified after each solve.
NORM_BOUND = 1024.0
#: A constant penalty that keeps the sections' coefficients below their limit for usual targets.
SETTINGS = Settings(coefficient_penalty=1e-9)


def _replace_targets(problem: Problem, design: Tensor, targets: Tensor, centre: Tensor) -> Problem:
    """The problem with the targets `(C, K)` at knots whose features are `design` `(K, n)`."""
    assert problem.cost.squared is not None
    centred = targets - centre
    moment, target_variance = (
        (centred @ design / len(design)).unsqueeze(1),
        centred.square().mean(1, True),
    )
    gram = problem.cost.squared[0]
    cost = replace(
        problem.cost,
        centre=centre,
        target_scale=targets.std(1, correction=0),
        squared=(gram, moment, target_variance),
        squared_proxy=(gram, moment, problem.cost.ridge),
    )
    return replace(problem, cost=cost, batch=torch.Size([len(targets)]))


@dataclass(frozen=True)
class FixedProgram:
    """The program of C channels, in units of their scales, and its solver's workspaces.

    Attributes:
        design: `(K, n)`, the features at the knots.
        scale: `(C, 1)`.
        origin: `(C, n)`, the solution without inequalities for the problem's own targets.
        smoother: `(K, n)`, from a change of the targets to the change of that solution.
        basis: `(n, n)`, which maps the least-distance problem's variables to the program's.
        rows: `(m, n)`, of the inequalities `rows @ z + offsets ≥ 0`.
        to_coefficients: `(n, r)`, to the sections' coefficients, as shares of their limit.
    """

    problem: Problem
    design: Tensor
    targets: np.ndarray
    scale: np.ndarray
    origin: np.ndarray
    smoother: np.ndarray
    basis: np.ndarray
    rows: np.ndarray
    offsets: np.ndarray
    to_coefficients: np.ndarray
    status: Status
    workspaces: Workspaces

    def pose(self, targets: Tensor) -> Problem:
        """The problem with other targets, for a general solve."""
        return _replace_targets(self.problem, self.design, targets, self.problem.cost.centre)

    def solve(self, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The variables `(C, n)` with and without the inequalities, and which are verified."""
        origin = self.origin + (targets - self.targets) / self.scale @ self.smoother
        points, solved = self.workspaces.solve(origin @ self.rows.T + self.offsets)
        z = origin + points @ self.basis.T
        solved &= (z @ self.rows.T + self.offsets).min(1) >= -PRIMAL_TOLERANCE
        solved &= np.linalg.norm(z[:, : self.problem.space.rank], axis=1) <= NORM_BOUND
        solved &= np.linalg.norm(z @ self.to_coefficients, axis=1) <= 1
        return z * self.scale, origin * self.scale, solved


@torch.no_grad()
def build_fixed_program(
    template: Problem, method: Method, knots: Tensor, targets: Tensor, scale: Tensor
) -> FixedProgram | None:
    """The program of the template's constraints and these targets `(C, K)`, at the scales `(C, 1)`.

    None unless it is a quadratic program with negligible margins and rows that all channels share.
    """
    space = template.space
    if len(space.summands) > 1:
        return None
    design, centre = space.design(knots[None])[0, 0], targets.mean(1, True) * space.intercept
    problem = _replace_targets(template, design, targets, centre)
    tightening = method.discretise(problem, SETTINGS)
    if not isinstance(tightening, Tightening) or tightening.norm_bound is None:
        return None
    coverings = tightening.coverings
    row_count = sum(np.prod(covering.lattices[0].shape) for covering in coverings)
    degrees = [covering.degree for covering in coverings if covering.degree is not None]
    if (
        row_count * space.size > MAX_DENSE_ENTRIES
        or any(covering.part.size > 1 for covering in coverings)
        or any(degree < NEGLIGIBLE_MARGIN_DEGREE for degree in degrees)
    ):
        return None

    tightening = replace(tightening, norm_bound=NORM_BOUND, indices=[None] * len(coverings))
    scaling = Scaling(scale, scale.square())
    assembly = Assembly(tightening.problem, False, SETTINGS.coefficient_penalty, scaling)
    tightening.write_rows(assembly)
    assembly.add_equalities()
    program = assembly.build_program()[0]
    whitened = LeastDistance.from_program(program)
    if whitened is None or len(whitened.matrix) > 1 or len(whitened.whitening.basis) > 1:
        return None
    if not whitened.whitening.valid.all():
        return None

    rows, basis = to_numpy(whitened.matrix)[0], to_numpy(whitened.whitening.basis)[0]
    origin, (summand,) = to_numpy(whitened.whitening.origin), space.summands
    factor = summand.gain * summand.basis.rounding / COEFFICIENT_LIMIT
    to_coefficients = to_numpy(summand.basis.transform[0].T * factor)
    return FixedProgram(
        problem=problem,
        design=design,
        targets=to_numpy(targets).copy(),
        scale=to_numpy(scale),
        origin=origin,
        smoother=2 / len(design) * to_numpy(design) @ basis @ basis.T,
        basis=basis,
        rows=rows,
        offsets=to_numpy(program.blocks[0].rows.offset[:, 0]) if program.blocks else np.ones(1),
        to_coefficients=np.pad(to_coefficients, ((0, space.size - space.rank), (0, 0))),
        status=make_status(program, 0),
        workspaces=Workspaces(rows @ basis),
    )
