"""Repeated least-distance problems that share their rows, with one DAQP workspace each."""

import threading
from dataclasses import dataclass

import daqp
import numpy as np

from torchksos.solvers.active_set import ACTIVE_SET_TOLERANCE, ITERATIONS_PER_VARIABLE
from torchksos.solvers.least_distance import PRIMAL_TOLERANCE

#: Up to this many rows, each workspace holds them all. Beyond it, each holds a working set.
MAX_DIRECT_ROWS = 1000
#: A working set grows by the lowest row of each run of this many, since neighbours are alike.
RUN_LENGTH = 8
#: Per variable: the violated rows that a round adds, and the slack rows that it keeps.
ADDED_SHARE, RETAINED_SHARE = 1.0, 2.0
#: From the first round on no row leaves a working set. The second is the limit.
MAX_PRUNING_ROUNDS, MAX_ROUNDS = 20, 60
_DAQP_INFINITY = 1e30


@dataclass
class _Workspace:
    """A DAQP model of the rows at `index`, and their last multipliers."""

    model: daqp.Model
    index: np.ndarray | slice
    multipliers: np.ndarray


class Workspaces:
    """`min ½‖v‖²` subject to `rows @ v + offsets[b] ≥ 0`, for offsets that change between calls.

    Each problem keeps its factorisation and its active set, so a small change costs few steps.
    Its solution is unique, and so does not depend on earlier calls.
    """

    def __init__(self, rows: np.ndarray) -> None:
        self.rows = np.ascontiguousarray(rows)
        self.workspaces: dict[int, _Workspace] = {}
        self.lock = threading.Lock()

    def solve(self, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The points `(B, n)` for offsets `(B, m)`, and `(B,)` whether each was solved."""
        points, solved = np.zeros((len(offsets), self.rows.shape[1])), np.ones(len(offsets), bool)
        pending, bounds = np.flatnonzero(offsets.min(1) < 0), -offsets
        with self.lock:
            for round_count in range(MAX_ROUNDS):
                for problem in pending.tolist():
                    solved[problem] = self._solve_workspace(problem, bounds[problem], points)
                pending = pending[solved[pending]]
                if len(self.rows) <= MAX_DIRECT_ROWS:
                    return points, solved
                slack = points[pending] @ self.rows.T + offsets[pending]
                is_violated = slack.min(1) < -PRIMAL_TOLERANCE / 2
                pending = pending[is_violated]
                if not len(pending):
                    break
                for problem, own in zip(pending.tolist(), slack[is_violated]):
                    self._extend(problem, own, bounds[problem], round_count < MAX_PRUNING_ROUNDS)
        solved[pending] = False
        return points, solved

    def _solve_workspace(self, problem: int, bounds: np.ndarray, points: np.ndarray) -> bool:
        """Write the problem's point. A failure from an earlier active set is tried from none."""
        for _ in range(2):
            if problem not in self.workspaces:
                is_direct = len(self.rows) <= MAX_DIRECT_ROWS
                index = slice(None) if is_direct else self._select_lowest_rows(-bounds)
                self.workspaces[problem] = self._build_workspace(index, bounds, None)
            workspace = self.workspaces[problem]
            workspace.model.update(blower=bounds[workspace.index])
            point, _, flag, details = workspace.model.solve()
            if flag == 1:
                points[problem], workspace.multipliers = point, details["lam"]
                return True
            del self.workspaces[problem]
        return False

    def _extend(self, problem: int, slack: np.ndarray, bounds: np.ndarray, prune: bool) -> None:
        workspace = self.workspaces[problem]
        index = np.arange(len(slack))[workspace.index]
        active = index[workspace.multipliers != 0]
        if prune:
            retained_count = len(active) + int(RETAINED_SHARE * self.rows.shape[1])
            index = np.union1d(active, index[slack[index].argsort()[:retained_count]])
        index = np.union1d(index, self._select_lowest_rows(slack))
        self.workspaces[problem] = self._build_workspace(index, bounds, np.isin(index, active))

    def _select_lowest_rows(self, slack: np.ndarray) -> np.ndarray:
        padded = np.pad(slack, (0, -len(slack) % RUN_LENGTH), constant_values=np.inf)
        index = padded.reshape(-1, RUN_LENGTH).argmin(1) + np.arange(0, len(padded), RUN_LENGTH)
        return index[slack[index].argsort()[: int(ADDED_SHARE * self.rows.shape[1]) + 1]]

    def _build_workspace(
        self, index: np.ndarray | slice, bounds: np.ndarray, is_active: np.ndarray | None
    ) -> _Workspace:
        rows, model = self.rows[index], daqp.Model()
        row_count, variable_count = rows.shape
        # DAQP's flag 3 starts a row as active at its lower bound.
        sense = np.zeros(row_count, np.intc) if is_active is None else 3 * is_active.astype(np.intc)
        upper = np.full(row_count, _DAQP_INFINITY)
        identity, zero = np.eye(variable_count), np.zeros(variable_count)
        if model.setup(identity, zero, rows, upper, bounds[index], sense)[0] < 0:
            model.setup(identity, zero, rows, upper, bounds[index], 0 * sense)
        model.settings = {
            "primal_tol": ACTIVE_SET_TOLERANCE,
            "iter_limit": ITERATIONS_PER_VARIABLE * (variable_count + 10),
        }
        return _Workspace(model, index, np.zeros(row_count))
