"""Quadratic programs on the CPU by DAQP's dual active-set method.

Arnström, Bemporad and Axehill, "A dual active-set solver for embedded quadratic programming using
recursive LDLᵀ updates" (2022).
"""

import daqp
import numpy as np

from torchksos.arrays import convert_like, multiply_vectors, to_numpy
from torchksos.solvers.base import Solution, Status
from torchksos.solvers.least_distance import LeastDistance, encode_status

#: The violation of a normalised row at which an active-set method stops.
ACTIVE_SET_TOLERANCE = 1e-13
#: A row whose slack at the warm start is below this starts in the active set.
WARM_START_SLACK = 1e-9
ITERATIONS_PER_VARIABLE = 50
_DAQP_INFINITY = 1e30


def solve_active_set(
    program: LeastDistance, status: Status, warm_start: Solution | None
) -> Solution:
    """Solve each problem in turn, and verify the answers."""
    rows, offsets = to_numpy(program.whiten_rows()), to_numpy(program.offset)
    origin = to_numpy(program.whitening.origin)
    active = np.zeros(offsets.shape, dtype=np.intc)
    if warm_start is not None and warm_start.z.shape == origin.shape:
        change = to_numpy(warm_start.z) - origin
        slack = offsets + multiply_vectors(to_numpy(program.matrix), change)
        active += np.abs(slack) < WARM_START_SLACK
    v, y = np.zeros(origin.shape), np.zeros(offsets.shape)
    upper = np.full(offsets.shape[1], _DAQP_INFINITY)
    for index in np.flatnonzero(offsets.min(1) < 0):
        own = rows[index % len(rows)]
        # A warm start with dependent rows is refused, and then a cold one is tried.
        for sense in [active[index]] * bool(active[index].any()) + [0 * active[index]]:
            point, _, flag, details = daqp.solve(
                None,
                None,
                own,
                upper,
                -offsets[index],
                sense,
                primal_tol=ACTIVE_SET_TOLERANCE,
                iter_limit=ITERATIONS_PER_VARIABLE * (own.shape[1] + 10),
            )
            if flag == 1:
                v[index], y[index] = point, -details["lam"]
                break
    v, y = convert_like(v, program.offset), convert_like(y, program.offset)
    return program.make_solution(v, y, encode_status(program.verify(v, y)), status)
