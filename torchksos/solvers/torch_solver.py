"""The solver that needs no modelling layer."""

from dataclasses import dataclass

from torchksos.programs.conic import ConicProgram
from torchksos.solvers.active_set import solve_active_set
from torchksos.solvers.base import Solution, Solver, make_status, retry_failures
from torchksos.solvers.central_path import initialise_iterate, run_interior_point
from torchksos.solvers.contacts import polish_contacts
from torchksos.solvers.least_distance import LeastDistance
from torchksos.solvers.newton import Point
from torchksos.solvers.subsample import compute_subsample_start

#: The steps after which a warm start is abandoned for a cold one.
MAX_WARM_ITERATIONS, MAX_SUBSAMPLE_ITERATIONS = 30, 70
#: On CUDA, fewer quadratic programs than this are solved sooner by DAQP on the host.
MIN_CUDA_BATCH = 128


@dataclass(frozen=True)
class TorchSolver(Solver):
    """A batched primal-dual interior-point method on the tensors' device.

    Quadratic programs go to the active-set method DAQP first, except large batches on CUDA.

    Args:
        max_iterations: A problem that needs more interior-point steps has failed.
    """

    max_iterations: int = 200

    def run(self, program: ConicProgram, warm_start: Solution | None) -> Solution:
        whitened = LeastDistance.from_program(program, warm_start)
        large = program.linear.is_cuda and len(program.linear) >= MIN_CUDA_BATCH
        if whitened is None or large or not self.max_iterations:
            solution = self._run_warm(program, warm_start)
        else:
            solution = solve_active_set(whitened, make_status(program, 0), warm_start)
            solution = retry_failures(solution, program, self._run_cold)
        return polish_contacts(program, solution, whitened)

    def _run_cold(self, program: ConicProgram) -> Solution:
        return run_interior_point(initialise_iterate(program), self.max_iterations)

    def _run_warm(self, program: ConicProgram, warm_start: Solution | None) -> Solution:
        point = warm_start and warm_start.workspace
        if isinstance(point, Point) and point.matches(program):
            iterate, limit = initialise_iterate(program, point), MAX_WARM_ITERATIONS
        elif (start := compute_subsample_start(program)) is not None:
            iterate, limit = start, MAX_SUBSAMPLE_ITERATIONS
        else:
            return self._run_cold(program)
        solution = run_interior_point(iterate, min(limit, self.max_iterations))
        return retry_failures(solution, program, self._run_cold)
