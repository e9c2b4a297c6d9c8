"""A barrier method on the multipliers alone, for the largest c with `offset - c = diag(Φ X Φᵀ)`."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from torchksos.programs.conic import ConicProgram
from torchksos.solvers.base import Solution, Solver, StatusCode, make_status
from torchksos.solvers.newton import Newton
from torchksos.solvers.torch_solver import TorchSolver

# The barrier falls by this factor whenever the Newton decrement is below `_PATH_DECREMENT`.
_BARRIER_FACTOR, _PATH_DECREMENT = 0.1, 1.0
# A Newton step whose decrement is below this is the last one.
_FINAL_DECREMENT = 3e-3


@dataclass(frozen=True)
class DualNewtonSolver(Solver):
    """Minimises `offset · y - barrier · log det(λI + Φᵀ diag(y) Φ)` over `Σ y = 1`.

    Φ is lower triangular, and the least offset is zero.

    Its steps are far cheaper than the primal-dual method's, which takes over where it fails.

    Args:
        differentiable: Whether to factorise the system that the adjoint needs.
    """

    differentiable: bool

    def run(self, program: ConicProgram, warm_start: Solution | None) -> Solution:
        (block,) = program.blocks
        offset, (features, penalty) = block.rows.offset[:, 0], (p[:, 0] for p in block.parameters)
        result = _follow_central_path(offset, features, penalty.unsqueeze(-1), program.barrier)
        if result is None:
            return TorchSolver().run(program, warm_start)
        level, y, operator, slack, iterations = result
        newton = Newton(program, level)
        newton.cones[0].state = tuple(part.unsqueeze(1) for part in (y, operator, slack))
        newton.gradient = program.linear
        if self.differentiable:
            newton.linearise()
        codes = np.full(len(level), StatusCode.SOLVED)
        return newton.make_solution(codes, make_status(program, iterations))


def _follow_central_path(
    offset: Tensor, features: Tensor, penalty: Tensor, final_barrier: float
) -> tuple[Tensor, Tensor, Tensor, Tensor, int] | None:
    """c, y, X, S and the number of steps; None unless every problem's answer passes the check."""
    count = offset.shape[1]
    penalty_matrix, ones = penalty * torch.eye(count).to(features), torch.ones_like(offset)
    y, barrier = (
        _compute_rank_one_start(offset, features, penalty, final_barrier),
        final_barrier * ones[:, :1],
    )
    for _ in range(2):
        slack = penalty_matrix + features.mT @ (y.unsqueeze(-1) * features)
        factor, failed = torch.linalg.cholesky_ex(slack)
        if not failed.any():
            break
        feasible_mask = failed.unsqueeze(-1) == 0
        y = y.where(feasible_mask, 1 / count)
        barrier = barrier.where(feasible_mask, offset.mean(1, keepdim=True) / count).clamp_min(
            final_barrier
        )
    for iteration in range(100):
        half = torch.linalg.solve_triangular(factor, features.mT, upper=False)
        products = half.mT @ half
        values = products.diagonal(dim1=-2, dim2=-1).clone()
        hessian = products.square_()
        hessian.diagonal(dim1=-2, dim2=-1).mul_(1 + 1e-14)
        root, failed = torch.linalg.cholesky_ex(hessian)
        rhs = torch.stack([barrier * values - offset, -barrier * values, ones], -1)
        rhs = torch.linalg.solve_triangular(root, rhs, upper=False)
        normal = rhs[..., 2:]
        levels = -(normal.mT @ rhs[..., :2]) / normal.square().sum(1, keepdim=True)
        rhs = (rhs[..., :2] + levels * normal) / barrier.unsqueeze(-1)
        decrement = rhs[..., 0].norm(dim=1, keepdim=True)
        if failed.any() or not decrement.isfinite().all():
            return None
        last = ((barrier == final_barrier) & (decrement < _FINAL_DECREMENT)).all()
        # Near the path, follow its tangent to a smaller barrier.
        next_barrier = torch.where(
            decrement < _PATH_DECREMENT,
            (_BARRIER_FACTOR * barrier).clamp_min(final_barrier),
            barrier,
        )
        combined_rhs = rhs[..., :1] + rhs[..., 1:] * (1 - next_barrier / barrier).unsqueeze(-1)
        step, barrier = (
            torch.linalg.solve_triangular(root.mT, combined_rhs, upper=True)[..., 0],
            next_barrier,
        )
        change = features.mT @ (step.unsqueeze(-1) * features)
        if last:
            # The step's own estimate of X meets the equalities.
            inverse, level = torch.cholesky_inverse(factor), levels[..., 0]
            operator = final_barrier * (inverse - inverse @ change @ inverse)
            operator = (operator + operator.mT) / 2
            residual = offset - level - (features @ operator * features).sum(-1)
            is_solved = (residual.abs() < 1e-6 * (1 + offset - level)).all()
            return (level, y + step, operator, slack + change, iteration + 1) if is_solved else None
        length = _compute_step_length(half, step)
        for _ in range(20):
            trial = torch.addcmul(slack, length.unsqueeze(-1), change)
            factor, failed = torch.linalg.cholesky_ex(trial)
            if not failed.any():
                break
            length = length.where(failed.unsqueeze(-1) == 0, length / 2)
        y, slack = y + length * step, trial
    return None


def _compute_rank_one_start(
    offset: Tensor, features: Tensor, penalty: Tensor, final_barrier: float
) -> Tensor:
    """The multipliers if X has rank one, as it often has with a rough kernel.

    Then `v = √(offset - c)` is one function of the kernel, `y = -λ K⁻¹v / v`, and `Σ y = 1`
    determines c. They are the answer exactly when they make S positive.
    """
    fractions = torch.linspace(0, 1, 16).to(offset)
    low, width = offset.new_full((len(offset), 1, 1), -25.0), 30.0
    for _ in range(4):
        logs = low + width * fractions
        v = (offset.unsqueeze(-1) + logs.exp()).sqrt()
        half = torch.linalg.solve_triangular(features, v, upper=False)
        coefficients = torch.linalg.solve_triangular(features.mT, half, upper=True)
        y = (final_barrier / (offset.shape[1] * v) - penalty * coefficients) / v
        last = ((y.sum(1, keepdim=True) > 1).sum(-1, keepdim=True) - 1).clamp_min(0)
        low, width = logs.gather(-1, last), width / 15
    y = y.take_along_dim(last, -1)[..., 0]
    return y.scatter_add(1, offset.argmin(1, keepdim=True), 1 - y.sum(1, keepdim=True))


def _compute_step_length(half: Tensor, step: Tensor) -> Tensor:
    """`(B, 1)`: most of the way to the cone's boundary, which a small Krylov space finds."""
    vectors = [half @ step.clamp_max(0).unsqueeze(-1) + 1e-100]
    for _ in range(5):
        vectors[-1] = vectors[-1] / (vectors[-1].norm(dim=1, keepdim=True) + 1e-300)
        vectors.append(half @ (step.unsqueeze(-1) * (half.mT @ vectors[-1])))
    projected = half.mT @ torch.linalg.qr(torch.cat(vectors, -1))[0]
    least = torch.linalg.eigvalsh(projected.mT @ (step.unsqueeze(-1) * projected))[:, :1]
    return (0.8 / (-least).clamp_min(1e-9)).clamp_max(1)
