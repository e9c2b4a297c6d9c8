"""A primal-dual point of a program, and the Newton system of its optimality conditions."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from torchksos.arrays import multiply_vectors
from torchksos.programs.conic import AffineMap, ConicProgram
from torchksos.solvers.adjoint import Sensitivity
from torchksos.solvers.base import Solution, Status
from torchksos.solvers.cones import CONES
from torchksos.solvers.cones.base import State
from torchksos.solvers.normal_matrix import DenseFactor, select_normal_matrix

#: Equalities with a singular value below this are dependent on the others.
MIN_SINGULAR_VALUE = 2e-10
#: The relative residuals that an answer may have.
DUAL_TOLERANCE, EQUALITY_TOLERANCE, INDEPENDENT_EQUALITY_TOLERANCE = 1e-7, 5e-10, 1e-11


@dataclass(frozen=True)
class Point:
    """The variables z, and the state of each block's cone."""

    z: Tensor
    states: tuple[State, ...]

    def matches(self, program: ConicProgram) -> bool:
        """Whether it has the shapes of the program's points, on its device."""
        shapes = [(b.rows.groups, b.rows.matrix.shape[-2]) for b in program.blocks]
        same_z = self.z.shape == program.linear.shape and self.z.device == program.linear.device
        return same_z and shapes == [state[0].shape[1:] for state in self.states]


@dataclass(frozen=True)
class Step:
    """A change of z, of each block's rows and multipliers, and of the equalities' multipliers."""

    z: Tensor
    rows: list[Tensor]
    duals: list[Tensor]
    equalities: Tensor


class Equalities:
    """Equality rows made orthonormal, with the dependent ones zeroed."""

    def __init__(self, rows: AffineMap) -> None:
        left, values, right = torch.linalg.svd(rows.matrix[:, 0], full_matrices=False)
        independent = values > MIN_SINGULAR_VALUE
        self.rows = rows
        self.transform = left.mT * torch.where(independent, 1 / values, 0).unsqueeze(-1)
        self.matrix = right * independent.unsqueeze(-1)
        self.offset = multiply_vectors(self.transform, rows.offset[:, 0])
        self.padding = torch.diag_embed((~independent).to(values.dtype))

    def restore_duals(self, duals: Tensor) -> Tensor:
        """The multipliers `(B, 1, m)` of the rows as they were given."""
        return duals.unsqueeze(1) @ self.transform


class Newton:
    """The iterate of the interior-point method. The adjoint solves the same system.

    Attributes:
        synchronous: Whether a value is free to read, so that a step may skip needless work.
    """

    def __init__(self, program: ConicProgram, z: Tensor) -> None:
        self.program, self.z, self.synchronous = program, z, z.is_cpu
        self.cones = [CONES[block.kind](block) for block in program.blocks]
        self.degree = max(1, sum(cone.degree for cone in self.cones))
        self.equalities = program.equalities and Equalities(program.equalities)
        quadratic, equality_count = program.quadratic, 0
        if self.equalities:
            quadratic = quadratic + self.equalities.matrix.mT @ self.equalities.matrix
            equality_count = self.equalities.matrix.shape[1]
        self.normal = select_normal_matrix(quadratic, [cone.rows for cone in self.cones], len(z))
        self.equality_duals = z.new_zeros(len(z), equality_count)

    def may_hold(self, mask: Tensor) -> bool:
        """False only if no entry is true, and that is known without stalling a device."""
        return not self.synchronous or bool(mask.any())

    def linearise(self) -> None:
        """Compute the residuals and factorise the normal equations."""
        program, z = self.program, self.z
        self.gradient = multiply_vectors(program.quadratic, z) + program.linear
        force = torch.zeros_like(z)
        self.values = [cone.rows(z) for cone in self.cones]
        for cone, u in zip(self.cones, self.values):
            cone.linearise(u)
            force = cone.rows.add_transpose(force, cone.state[0])
        self.factor = self.normal.factorise([c.compute_gram() for c in self.cones], self.may_hold)
        if self.equalities:
            matrix = self.equalities.matrix
            force = force + multiply_vectors(matrix.mT, self.equality_duals)
            self.equality_residual = multiply_vectors(matrix, z) + self.equalities.offset
            self._coupling = self.factor.solve(matrix.mT.expand(len(z), -1, -1))
            schur = matrix @ self._coupling + self.equalities.padding
            self._schur = DenseFactor.compute(schur, self.may_hold)
        self.dual_residual = self.gradient - force

    def solve(self, force: Tensor, dual_rhs: list[Tensor], residual: Tensor | None = None) -> Step:
        """Solve `PΔz - GᵀΔy - AᵀΔν = force`, `Δy = dual_rhs - D G Δz` and `AΔz = -residual`."""
        for cone, rhs in zip(self.cones, dual_rhs):
            force = cone.rows.add_transpose(force, rhs)
        dz, equalities = self.factor.solve(force.unsqueeze(-1)).squeeze(-1), self.equality_duals
        if self.equalities:
            residual = torch.zeros_like(equalities) if residual is None else residual
            violation = multiply_vectors(self.equalities.matrix, dz) + residual
            correction = -self._schur.solve(violation.unsqueeze(-1)).squeeze(-1)
            dz = dz + multiply_vectors(self._coupling, correction)
            equalities = correction + residual  # undoes the AᵀA in the normal matrix
        rows = [cone.rows.apply(dz) for cone in self.cones]
        duals = [rhs - c.apply_weight(du) for c, rhs, du in zip(self.cones, dual_rhs, rows)]
        return Step(dz, rows, duals, equalities)

    def solve_adjoint(self, cotangents: tuple[Tensor, ...]) -> Sensitivity:
        """The step for these cotangents, with one round of iterative refinement."""
        force, remaining = -cotangents[0], iter(cotangents[1:])
        dual_rhs = [
            cone.compute_adjoint_rhs(tuple(next(remaining) for _ in range(cone.output_count)))
            for cone in self.cones
        ]
        step, residual = self.solve(force, dual_rhs), None
        force = force - multiply_vectors(self.program.quadratic, step.z)
        for cone, dy in zip(self.cones, step.duals):
            force = cone.rows.add_transpose(force, dy)
        if self.equalities:
            force = force + multiply_vectors(self.equalities.matrix.mT, step.equalities)
            residual = multiply_vectors(self.equalities.matrix, step.z)
        correction = self.solve(force, [torch.zeros_like(dy) for dy in step.duals], residual)
        duals = [first + second for first, second in zip(step.duals, correction.duals)]
        equalities: tuple[Tensor, ...] = ()
        if self.equalities:
            pair = (self.equality_duals, step.equalities + correction.equalities)
            equalities = tuple(map(self.equalities.restore_duals, pair))
        gradients = [cone.compute_parameter_gradients(dy) for cone, dy in zip(self.cones, duals)]
        return Sensitivity(step.z + correction.z, duals, gradients, equalities)

    def compute_objective(self) -> Tensor:
        value = 0.5 * ((self.gradient + self.program.linear) * self.z).sum(1)
        return value + self.program.constant + sum(cone.compute_cost() for cone in self.cones)

    def compute_error(self) -> Tensor:
        """The largest residual of the optimality conditions, as a share of its tolerance."""
        size = 1 + self.gradient.abs().amax(1) + self.program.linear.abs().amax(1)
        # Large multipliers cancel in the residual, and leave their rounding.
        duals = [self.equality_duals, *(cone.state[0].flatten(1) for cone in self.cones)]
        size = sum((y.abs().amax(1) for y in duals if y.shape[1]), size)
        errors = [self.dual_residual.abs().amax(1) / (size * DUAL_TOLERANCE)]
        errors += [cone.compute_error(u) for cone, u in zip(self.cones, self.values)]
        if self.equalities:
            size = 1 + self.z.abs().amax(1)
            given = self.equalities.rows(self.z).abs().amax((1, 2)) / EQUALITY_TOLERANCE
            independent = self.equality_residual.abs().amax(1) / INDEPENDENT_EQUALITY_TOLERANCE
            errors.append(given.maximum(independent) / size)
        return torch.stack(errors).amax(0).nan_to_num(torch.inf)

    def make_solution(self, codes: np.ndarray, status: Status) -> Solution:
        """The present iterate as a solution. It must have been linearised."""
        states = tuple(cone.state for cone in self.cones)
        outputs = [cone.state[: cone.output_count] for cone in self.cones]
        duals, objective = [state[0] for state in states], self.compute_objective()
        point = Point(self.z, states)
        return Solution(self.z, duals, outputs, codes, objective, status, self.solve_adjoint, point)
