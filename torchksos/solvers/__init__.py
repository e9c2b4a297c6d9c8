"""Solvers of a `ConicProgram`, and the choice between them."""

from dataclasses import dataclass

from torchksos.programs.conic import ConicProgram
from torchksos.solvers.base import Solution, Solver, Status, StatusCode, retry_failures
from torchksos.solvers.cvxpy_layers import CvxpyLayersSolver, count_row_parameters
from torchksos.solvers.torch_solver import TorchSolver

__all__ = [
    "AutoSolver",
    "CvxpyLayersSolver",
    "Solution",
    "Solver",
    "Status",
    "StatusCode",
    "TorchSolver",
    "as_solver",
]

#: A row costs cvxpylayers at least as much as one of this many variables.
_MIN_ROW_WIDTH = 24
#: An answer that needs more centring steps comes from an engine that stalled.
_CVXPYLAYERS, _TORCH = CvxpyLayersSolver(max_iterations=15), TorchSolver()


@dataclass(frozen=True)
class AutoSolver(Solver):
    """cvxpylayers for a single small program, and the torch solver for the rest.

    The torch solver also takes a program whose cvxpylayers answer fails verification.

    Args:
        max_work: The most multiplications in one Newton step, roughly, that go to cvxpylayers.
    """

    max_work: float = 3e5

    def run(self, program: ConicProgram, warm_start: Solution | None) -> Solution:
        count, size = program.linear.shape
        work = size**3 + sum(
            block.rows.count_rows() * max(count_row_parameters(block), _MIN_ROW_WIDTH) ** 2
            for block in program.blocks
        )
        if count > 1 or work > self.max_work:
            return _TORCH.run(program, warm_start)
        solution = _CVXPYLAYERS.run(program, warm_start)
        return retry_failures(solution, program, lambda failed: _TORCH.run(failed, None))


_NAMED_SOLVERS = {"auto": AutoSolver(), "cvxpylayers": CvxpyLayersSolver(), "torch": _TORCH}


def as_solver(solver: Solver | str) -> Solver:
    """The solver that a layer's `solver=` argument names."""
    if isinstance(solver, Solver):
        return solver
    if solver not in (names := list(_NAMED_SOLVERS)):
        raise ValueError(f"solver must be one of {names} or a solver object, not {solver!r}.")
    return _NAMED_SOLVERS[solver]
