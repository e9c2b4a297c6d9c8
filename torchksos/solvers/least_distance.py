"""A quadratic program as the point of a polyhedron nearest to the origin, and the way back."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from torchksos.arrays import (
    Array,
    get_namespace,
    make_identity,
    multiply_vectors,
    select_namespace,
    to_array,
    to_numpy,
    to_tensor,
)
from torchksos.programs.conic import ConicProgram
from torchksos.solvers.adjoint import Adjoint, Sensitivity
from torchksos.solvers.base import Solution, Status, StatusCode
from torchksos.solvers.newton import Equalities

#: How far a row or an equality of a verified answer may fail, as a share of the data's scale.
PRIMAL_TOLERANCE = 3e-10
#: The relative residual of stationarity and complementarity that an answer may have.
DUAL_TOLERANCE = 1e-7
#: The share of an active row's norm that keeps the adjoint defined when rows are dependent.
ADJOINT_REGULARISATION = 1e-10


@dataclass(frozen=True)
class Whitening:
    """`z = origin + basis @ v`, which meets the equalities and costs `minimum + ½‖v‖²`.

    Attributes:
        source: The quadratic that it was computed from.
        hessian: Its values, like `linear`.
        basis: `(B, n, n)`. With equalities, it maps the directions that break them to zero.
        to_multipliers: `(B, m, n)`, from a force to the equalities' multipliers that balance it.
        valid: `(B,)`, whether the equalities are consistent.
    """

    source: Tensor
    hessian: Array
    linear: Array
    origin: Array
    basis: Array
    minimum: Array
    to_multipliers: Array | None
    valid: Array


def compute_whitening(program: ConicProgram) -> Whitening | None:
    """None if a quadratic is not positive definite on the null space of its equalities."""
    xp = select_namespace(program.quadratic)
    quadratic, linear = to_array(program.quadratic, xp), to_array(program.linear, xp)
    hessian, gradient, equalities = quadratic, linear, None
    if program.equalities is not None:
        equalities = Equalities(program.equalities)
        matrix, offset = to_array(equalities.matrix, xp), to_array(equalities.offset, xp)
        hessian = hessian + matrix.mT @ matrix
        gradient = gradient + multiply_vectors(matrix.mT, offset)
    try:
        basis = _invert_cholesky(hessian).mT
    except (np.linalg.LinAlgError, torch.linalg.LinAlgError):
        return None
    origin = -multiply_vectors(basis, multiply_vectors(basis.mT, gradient))
    to_multipliers, valid = None, xp.isfinite(origin).all(-1)
    if program.equalities is not None and equalities is not None:
        whitened = matrix @ basis
        gram = whitened @ whitened.mT + to_array(equalities.padding, xp)
        correction = basis @ xp.linalg.solve(gram, whitened).mT
        # The second pass removes the rounding of the first.
        for _ in range(2):
            residual = multiply_vectors(matrix, origin) + offset
            origin = origin - multiply_vectors(correction, residual)
            basis = basis - correction @ (matrix @ basis)
        to_multipliers = to_array(equalities.transform, xp).mT @ matrix
        residual = to_array(program.equalities(to_tensor(origin)), xp)[:, 0]
        valid = valid & (xp.amax(abs(residual), -1) <= PRIMAL_TOLERANCE)
    half_gradient = 0.5 * multiply_vectors(quadratic, origin) + linear
    minimum = (half_gradient * origin).sum(-1) + to_array(program.constant, xp)
    return Whitening(
        program.quadratic, quadratic, linear, origin, basis, minimum, to_multipliers, valid
    )


def _invert_cholesky(matrix: Array) -> Array:
    factor = get_namespace(matrix).linalg.cholesky(matrix)
    if isinstance(factor, np.ndarray):
        return np.linalg.inv(factor)
    return torch.linalg.solve_triangular(
        factor, make_identity(matrix.shape[-1], factor), upper=False
    )


@dataclass(frozen=True)
class LeastDistance:
    """`min ½‖v‖²` subject to `matrix @ basis @ v + offset ≥ 0`, for B problems.

    Attributes:
        matrix: The program's rows, `(B, m, n)`, where B may be one.
        offset: Their values at the origin, `(B, m)`.
        has_block: False for a program without rows, which gets one that always holds.
    """

    whitening: Whitening
    matrix: Array
    offset: Array
    has_block: bool

    @classmethod
    def from_program(
        cls, program: ConicProgram, warm_start: Solution | None = None
    ) -> "LeastDistance | None":
        """None unless the program is a strictly convex quadratic one with dense rows."""
        if not program.is_quadratic:
            return None
        whitening = warm_start and warm_start.workspace
        if not isinstance(whitening, Whitening) or whitening.source is not program.quadratic:
            whitening = compute_whitening(program)
        if whitening is None:
            return None
        origin, xp = whitening.origin, get_namespace(whitening.origin)
        if not program.blocks:
            return cls(
                whitening, xp.zeros_like(origin[:1, None]), xp.ones_like(origin[:, :1]), False
            )
        rows = program.blocks[0].rows
        matrix, offset = to_array(rows.matrix, xp)[:, 0], to_array(rows.offset, xp)[:, 0]
        return cls(whitening, matrix, multiply_vectors(matrix, origin) + offset, True)

    def select(self, mask: Array) -> "LeastDistance":
        """The problems where `mask` is true."""

        def pick(array: Array) -> Array:
            return array if array is None or len(array) == 1 else array[mask]

        fields = {
            key: pick(value) for key, value in vars(self.whitening).items() if key != "source"
        }
        whitening = replace(self.whitening, **fields)
        return LeastDistance(whitening, pick(self.matrix), pick(self.offset), self.has_block)

    def whiten_rows(self) -> Array:
        return self.matrix @ self.whitening.basis

    def compute_slack(self, v: Array) -> Array:
        return (
            multiply_vectors(self.matrix, multiply_vectors(self.whitening.basis, v)) + self.offset
        )

    def verify(self, v: Array, y: Array) -> np.ndarray:
        """`(B,)`: whether v and the multipliers y meet the optimality conditions."""
        xp, slack = get_namespace(v), self.compute_slack(v)
        force = multiply_vectors(self.whitening.basis.mT, multiply_vectors(self.matrix.mT, y))
        limit = DUAL_TOLERANCE * (1 + (v * v).sum(-1) + abs(y).sum(-1))
        dual_error = xp.amax(abs(v - force), -1) + (abs(y * slack) + (abs(y) - y)).sum(-1)
        feasible = xp.amin(slack, -1) >= -PRIMAL_TOLERANCE
        return to_numpy(feasible & (dual_error <= limit) & self.whitening.valid)

    def make_solution(
        self,
        v: Array,
        y: Array,
        codes: np.ndarray,
        status: Status,
        contacts: tuple[Array, Array] | None = None,
    ) -> Solution:
        """The program's solution.

        Args:
            contacts: The combinations `(B, k, m)` of rows that a perturbation must keep at zero,
                and the compliance `(B, k)` of each. By default the active rows, rigidly.
        """
        whitening = self.whitening
        z = whitening.origin + multiply_vectors(whitening.basis, v)
        objective = to_tensor(whitening.minimum + 0.5 * (v * v).sum(-1))
        duals = [to_tensor(y[:, None])] * self.has_block
        adjoint = self._make_adjoint(z, y, contacts)
        outputs: list[tuple[Tensor, ...]] = [()] * self.has_block
        return Solution(to_tensor(z), duals, outputs, codes, objective, status, adjoint, whitening)

    def _make_adjoint(self, z: Array, y: Array, contacts: tuple[Array, Array] | None) -> Adjoint:
        xp, whitening = get_namespace(z), self.whitening

        def adjoint(cotangents: tuple[Tensor, ...]) -> Sensitivity:
            cotangent = to_array(cotangents[0], xp)
            combinations, compliance = contacts or _select_active_rows(y)
            force = multiply_vectors(whitening.basis.mT, cotangent)[..., None]
            jacobian = combinations @ self.matrix @ whitening.basis
            # Least squares by QR: the Gram matrix of nearly dependent rows would lose all digits.
            damping = compliance + ADJOINT_REGULARISATION**2 * ((jacobian * jacobian).sum(-1) + 1)
            damping = xp.sqrt(damping)[..., None] * make_identity(damping.shape[-1], z)
            orthogonal, triangle = xp.linalg.qr(xp.concatenate([jacobian.mT, damping], -2))
            orthogonal = orthogonal[:, : z.shape[-1]]
            projection = orthogonal.mT @ force
            dz = multiply_vectors(whitening.basis, (orthogonal @ projection - force)[..., 0])
            dy = xp.linalg.solve(triangle, projection).mT @ combinations
            equalities: tuple[Tensor, ...] = ()
            if whitening.to_multipliers is not None:
                forces = xp.stack([z, dz], 1) @ whitening.hessian
                forces = forces + xp.stack([whitening.linear, cotangent], 1)
                forces = forces - xp.concatenate([y[:, None], dy], 1) @ self.matrix
                equalities = to_tensor(forces @ whitening.to_multipliers.mT).split(1, 1)
            count = int(self.has_block)
            return Sensitivity(to_tensor(dz), [to_tensor(dy)] * count, [()] * count, equalities)

        return adjoint


def _select_active_rows(y: Array) -> tuple[Array, Array]:
    xp, active = get_namespace(y), y > 0
    ranks = xp.cumsum(active, -1) * active
    slots = xp.arange(1, max(1, int(ranks.max())) + 1, device=y.device)
    combinations = xp.asarray(ranks[:, None] == slots[:, None], dtype=y.dtype)
    return combinations, 1 - combinations.sum(-1)


def encode_status(solved: np.ndarray) -> np.ndarray:
    return np.where(solved, StatusCode.SOLVED, StatusCode.REJECTED)
