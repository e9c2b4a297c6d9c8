"""A fit's discrete choices, and what the driver asks of a method."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from torch import Tensor, nn

from torchksos.constraints.conditions import AffineConstraint
from torchksos.domains.box import Box
from torchksos.errors import Error, SolverError
from torchksos.objectives.problem import Problem
from torchksos.programs.assembly import Assembly
from torchksos.programs.conic import ConicProgram
from torchksos.programs.objective import Scaling
from torchksos.solvers import Solution, Solver
from torchksos.sum_of_squares import SumOfSquares


class Settings(NamedTuple):
    """The choices that refinement makes for one problem.

    Attributes:
        level: How often the default cells are halved.
        conic: Whether the margins read the norm through a cone, and not a fixed bound of it.
        coefficient_penalty: The share of the ridge that falls on the sections' coefficients.
        failure_count: How many solves have failed, each of which makes the rows more forgiving.
        relaxed: Whether the inequalities are taken at points, which bounds the optimum from below.
        points: Under `KSoS`, the indices of each inequality's points that have an equality.
    """

    level: int = 0
    conic: bool = False
    coefficient_penalty: float = 0.0
    failure_count: int = 0
    relaxed: bool = False
    points: tuple[tuple[int, ...], ...] = ()


@dataclass(frozen=True)
class Attempt:
    """A solved program, with the scaling that leads back to the user's units."""

    assembly: Assembly
    program: ConicProgram
    scaling: Scaling
    solution: Solution

    @cached_property
    def z(self) -> Tensor:
        """The variables in the user's units, `(B, n)`."""
        return self.solution.z * self.scaling.variable

    @cached_property
    def is_binding(self) -> bool:
        """False if no inequality has a multiplier."""
        return not self.program.is_quadratic or any(y.any() for y in self.solution.duals)


#: `(B,)`: by what share of the objective each problem is above its relaxation; NaN if unknown.
type GapEstimator = Callable[[], np.ndarray]
#: For some problems, the settings to solve them with next, or why they have no useful answer.
type Proposals = dict[int, Settings | Error]


@dataclass(frozen=True, eq=False)
class Discretisation(ABC):
    """The finitely many rows that stand for the inequalities of B problems with one `Settings`."""

    problem: Problem
    settings: Settings

    @property
    def is_incremental(self) -> bool:
        """Whether it usually takes several rounds, of which only the last needs gradients."""
        return False

    @abstractmethod
    def write_rows(self, assembly: Assembly) -> None:
        """Add the rows of the problem's inequalities."""

    def extend(self, attempt: Attempt) -> "Discretisation | None":
        """A successor with what the answer shows to be missing; None if the answer is verified."""
        return None

    def refine(self, attempt: Attempt, estimate_gap: GapEstimator, frozen: bool) -> Proposals:
        """Proposals for the solved problems. If `frozen`, only those that soundness needs."""
        return {}

    def recover(self, index: int, solver: Solver) -> Settings | Error:
        """The proposal for a problem without an answer whose relaxation is feasible."""
        return SolverError(
            f"The solver found no answer that passes its checks{self.problem.element(index)}. The "
            "constraints may leave almost no room: loosen them, narrow the bandwidth or raise the "
            "ridge."
        )

    def compute_penalty(self, attempt: Attempt) -> Tensor | None:
        """`(B,)`: what the method adds to the objective, in the user's units."""
        return None

    def list_squares(self, attempt: Attempt) -> list[tuple[SumOfSquares, AffineConstraint, Tensor]]:
        """Each inequality's sum of squares, if the method has any, with it and its points."""
        return []


class Method(nn.Module):
    """A way to enforce inequalities."""

    #: Whether the inequalities then hold everywhere, not only at points.
    hard = False
    #: Whether outputs that no constraint couples may be solved as separate problems.
    separates_outputs = True

    def discretise(
        self, problem: Problem, settings: Settings, previous: Discretisation | None = None
    ) -> Discretisation:
        """The first rows. `previous`, of the same problems, may suggest which of them bind."""
        raise NotImplementedError

    def anchors(self, condition: AffineConstraint, domain: Box) -> Tensor | None:
        """The points `(M, d)` where a rough kernel needs centres to reach the optimum."""
        return None

    def set_inputs(self, inputs: int) -> None:
        """Learn one bandwidth per input, if the method has a kernel."""
