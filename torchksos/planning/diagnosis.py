"""Finding out why a problem has no useful answer, in words that name the remedy."""

import numpy as np
import torch

from torchksos.errors import Error, InfeasibleError, UnsupportedError
from torchksos.planning.base import Attempt, Discretisation
from torchksos.programs.assembly import Assembly
from torchksos.solvers import Solver
from torchksos.solvers.newton import Equalities

#: The least violation that proves a conflict: in all, per row of the barrier, and per unit of z.
MIN_CONFLICT, CONFLICT_PER_ROW, CONFLICT_PER_UNIT = 1e-7, 1e-12, 1e-9
#: A constraint with this share of the largest sum of multipliers takes part in a conflict.
MIN_DUAL_MASS_SHARE = 1e-4
#: Fewer equalities than this never count as overdetermined.
MIN_OVERDETERMINED_COUNT = 16


@torch.no_grad()
def find_infeasible(
    relaxation: Discretisation, failed: np.ndarray, solver: Solver
) -> dict[int, Error]:
    """The failed problems whose constraints conflict even at points, by the multipliers' names."""
    problem, assembly = relaxation.problem, Assembly(relaxation.problem, elastic=True)
    relaxation.write_rows(assembly)
    assembly.add_equalities()
    assert assembly.slack
    program = assembly.build_program()[0]
    solution = solver.solve_detached(program, None)
    # The multipliers must show the violation too: z alone can stop short of the least one.
    pairs = zip(program.blocks, solution.duals)
    dual_bound = -sum((y * block.rows.offset).sum((1, 2)) for block, y in pairs)
    violation = solution.z[:, assembly.slack.start].clamp_max(dual_bound)
    threshold = MIN_CONFLICT + CONFLICT_PER_ROW * solution.status.rows
    conflict = violation > threshold + CONFLICT_PER_UNIT * solution.z.abs().amax(1)
    dual_mass = solution.z.new_zeros(problem.count, len(problem.names))
    for segment in (segment for segments in assembly.cones.values() for segment in segments):
        duals = segment.extract(solution.duals[segment.block])
        dual_mass[:, segment.constraint_index] += duals.abs().sum(1)
    errors: dict[int, Error] = {}
    for index in np.flatnonzero(failed & solution.solved & conflict.numpy(force=True)).tolist():
        involved = dual_mass[index] > MIN_DUAL_MASS_SHARE * dual_mass[index].max()
        names = " and ".join(name for name, flag in zip(problem.names, involved.tolist()) if flag)
        errors[index] = InfeasibleError(
            f"No function of this kernel meets {names}{problem.element(index)} on "
            f"{problem.describe_domain()}. Remove or loosen a constraint; if they do not "
            "contradict each other, narrow the bandwidth."
        )
    return errors


def validate_equality_rank(attempt: Attempt) -> None:
    """Homogeneous equalities of full rank leave only a constant, whatever the data say."""
    problem, rows = attempt.assembly.problem, attempt.program.equalities
    feature_count = problem.space.latents * problem.space.rank
    if rows is None or problem.cost.power is None:
        return
    if rows.matrix.shape[-2] < max(feature_count, MIN_OVERDETERMINED_COUNT):
        return
    ranks = Equalities(rows).matrix.detach().any(-1).sum(-1)
    if (ranks >= feature_count).any() and not rows.offset.any():
        names = dict.fromkeys(
            problem.names[constraint.constraint_index] for constraint in problem.equalities
        )
        raise UnsupportedError(
            f"At this many points, only a constant of this kernel meets {' and '.join(names)}. Use "
            "fewer points, or a kernel with exact solutions, such as Gaussian() + Polynomial(6)."
        )
