"""What every solver takes and returns."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from torchksos.programs.conic import ConicProgram
from torchksos.solvers.adjoint import Adjoint, Sensitivity, attach_adjoint

#: A batch is solved in chunks whose working arrays have at most this many entries.
MAX_CHUNK_ENTRIES = 2**22
CUDA_CHUNK_FACTOR = 32


@dataclass(frozen=True)
class Status:
    """How a program was solved.

    Attributes:
        solver: `"cvxpylayers"` or `"torch"`.
        engine: `"moreau"` or `"diffcp"` under cvxpylayers, else None.
        iterations: Interior-point steps in torch; zero after an active-set method.
        variables: The program's number of variables.
        rows: Its number of constraint rows. With several inputs, most slack rows are left out.
        rounds: How many programs were solved on the way to the final plan.
    """

    solver: str
    engine: str | None
    iterations: int
    variables: int
    rows: int
    rounds: int = 1


class StatusCode(IntEnum):
    """The outcome of one problem."""

    SOLVED = 0
    #: Solved, and moved onto the contact points of its polynomial constraints.
    POLISHED = 1
    NOT_CONVERGED = 2
    #: The engine reported a failure, or its answer missed the optimality conditions.
    REJECTED = 3


@dataclass(frozen=True)
class Solution:
    """The verified answers of B problems.

    Attributes:
        z: The variables, `(B, n)`.
        duals: The multipliers `(B, K, m)` of each block's rows.
        outputs: Per block, the further results: y and X of a sum of squares.
        codes: `(B,)`, a `StatusCode` per problem, on the host.
        objective: `(B,)`, without gradients.
        adjoint: Solves the linearised optimality conditions for the backward pass.
        workspace: What the solver can reuse when this solution is its warm start.
    """

    z: Tensor
    duals: list[Tensor]
    outputs: list[tuple[Tensor, ...]]
    codes: np.ndarray
    objective: Tensor
    status: Status
    adjoint: Adjoint
    workspace: object = None

    @property
    def solved(self) -> np.ndarray:
        """`(B,)`, on the host: whether each problem has an answer."""
        return self.codes <= StatusCode.POLISHED

    @property
    def ok(self) -> Tensor:
        """`solved` as a tensor on the solution's device."""
        return torch.from_numpy(self.solved).to(self.z.device)

    def attach_gradient(self, program: ConicProgram) -> "Solution":
        """With z and the outputs as differentiable functions of the program; zero on failure."""
        ok = None if self.solved.all() else self.ok
        z, outputs = attach_adjoint(program, self.z, self.duals, self.outputs, self.adjoint, ok)
        return replace(self, z=z, outputs=outputs)


class Solver(ABC):
    """Finds the answer of any `ConicProgram`."""

    def solve(self, program: ConicProgram, warm_start: Solution | None = None) -> Solution:
        """The differentiable solution. `warm_start` changes its cost, never its value."""
        return self.solve_detached(program, warm_start).attach_gradient(program)

    def solve_detached(self, program: ConicProgram, warm_start: Solution | None) -> Solution:
        """The solution without gradients, in chunks of bounded memory."""
        count, factor = len(program.linear), CUDA_CHUNK_FACTOR if program.linear.is_cuda else 1
        size = max(1, factor * MAX_CHUNK_ENTRIES // program.count_entries())
        with torch.inference_mode():
            if count <= size:
                return self.run(program, warm_start)
            chunks = torch.arange(count, device=program.linear.device).split(size)
            return concatenate([self.run(program.select(chunk), None) for chunk in chunks])

    @abstractmethod
    def run(self, program: ConicProgram, warm_start: Solution | None) -> Solution:
        """Solve one chunk."""


def make_status(
    program: ConicProgram, iterations: int, solver: str = "torch", engine: str | None = None
) -> Status:
    return Status(solver, engine, iterations, program.linear.shape[1], program.count_rows())


def concatenate(solutions: list[Solution]) -> Solution:
    """The problems of all solutions in turn, with the status of the last."""
    sizes = [len(solution.codes) for solution in solutions]
    adjoints = [solution.adjoint for solution in solutions]

    def join(*tensors: Tensor) -> Tensor:
        return torch.cat(tensors)

    def adjoint(cotangents: tuple[Tensor, ...]) -> Sensitivity:
        pieces = zip(*(cotangent.split(sizes) for cotangent in cotangents))
        return tree_map(join, *(own(piece) for own, piece in zip(adjoints, pieces)))

    fields = ((s.z, s.duals, s.outputs, s.objective) for s in solutions)
    z, duals, outputs, objective = tree_map(join, *fields)
    codes = np.concatenate([solution.codes for solution in solutions])
    return Solution(z, duals, outputs, codes, objective, solutions[-1].status, adjoint)


def substitute(base: Solution, mask: np.ndarray, other: Solution) -> Solution:
    """`base` with the problems of `mask` replaced by those of `other`, in their order."""
    if mask.all():
        return other
    index = torch.from_numpy(np.flatnonzero(mask)).to(base.z.device)
    first, second = base.adjoint, other.adjoint

    def put(tensor: Tensor, part: Tensor) -> Tensor:
        return tensor.index_copy(0, index, part)

    def adjoint(cotangents: tuple[Tensor, ...]) -> Sensitivity:
        return tree_map(put, first(cotangents), second(tuple(c[index] for c in cotangents)))

    fields = ((s.z, s.duals, s.outputs, s.objective) for s in (base, other))
    z, duals, outputs, objective = tree_map(put, *fields)
    codes = base.codes.copy()
    codes[mask] = other.codes
    return Solution(z, duals, outputs, codes, objective, other.status, adjoint, base.workspace)


def retry_failures(
    solution: Solution, program: ConicProgram, solve: Callable[[ConicProgram], Solution]
) -> Solution:
    """Solve the problems that have no answer again, in another way."""
    failed = ~solution.solved
    if not failed.any():
        return solution
    index = torch.from_numpy(np.flatnonzero(failed)).to(solution.z.device)
    return substitute(solution, failed, solve(program.select(index)))
