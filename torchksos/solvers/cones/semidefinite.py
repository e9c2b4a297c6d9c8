"""Semidefinite cones, with the HKM direction: many small matrices, or one sum of squares."""

import math

import torch
from torch import Tensor

from torchksos.programs.conic import Block, packing
from torchksos.solvers.cones.base import Cone, State, smooth_split

# Past a Cholesky pivot below this share of its diagonal entry, too few digits may be left.
MIN_PIVOT_SHARE = 1e-6


def _symmetrise(matrix: Tensor) -> Tensor:
    return 0.5 * (matrix + matrix.mT)


def _eye(like: Tensor) -> Tensor:
    return torch.eye(like.shape[-1], dtype=like.dtype, device=like.device)


def _invert_cholesky(matrix: Tensor) -> Tensor:
    """The inverse of the Cholesky factor; NaN where there is none."""
    factor, failed = torch.linalg.cholesky_ex(matrix)
    inverse = torch.linalg.solve_triangular(factor, _eye(matrix), upper=False)
    return inverse.masked_fill_(failed[..., None, None] > 0, torch.nan)


def _compute_relative_eigenvalues(roots: Tensor, steps: Tensor) -> Tensor:
    """The eigenvalues of a pair of steps `(2, B, …)` relative to a pair of matrices."""
    # Step lengths need two digits, and single precision halves their cost.
    scaled = (roots @ steps @ roots.mT).float().nan_to_num_(1e15).clamp_(-1e15, 1e15)
    return torch.linalg.eigvalsh(scaled).transpose(0, 1).flatten(1).to(steps.dtype)


def _smooth_split(difference: Tensor, barrier: Tensor) -> tuple[Tensor, Tensor]:
    values, vectors = torch.linalg.eigh(difference)
    first, second = (
        (vectors * v.unsqueeze(-2)) @ vectors.mT for v in smooth_split(values, barrier)
    )
    return first, second


class Semidefinite(Cone):
    """The state is y and s, each a run of packed matrices."""

    def __init__(self, block: Block) -> None:
        super().__init__(block)
        self.packing = packing(block.size, block.rows.matrix)
        self.triangle = torch.triu_indices(block.size, block.size, device=self.packing.device)
        halves = self.packing.sum(1) / 2
        self.shares = halves.outer(halves)

    @property
    def degree(self) -> int:
        return self.rows.groups * self.rows.matrix.shape[-2] // len(self.packing) * self.block.size

    def _unpack(self, flat: Tensor) -> Tensor:
        full = flat.unflatten(-1, (-1, len(self.packing))) @ self.packing
        return full.unflatten(-1, (self.block.size, -1))

    def _pack(self, matrices: Tensor) -> Tensor:
        return (matrices.flatten(-2) @ self.packing.T).flatten(-2)

    def initialise(self, u: Tensor, barrier: Tensor, warm_start: State | None) -> None:
        difference = self._unpack(u if warm_start is None else u - warm_start[0])
        s, y = _smooth_split(difference, barrier.unsqueeze(-1))
        self.state = (self._pack(y), self._pack(s))

    def linearise(self, u: Tensor) -> None:
        self.residual = u - self.state[1]
        pair = self._unpack(torch.stack(self.state))
        self.roots = _invert_cholesky(pair)
        self.dual, self.inverse = pair[0], self.roots[1].mT @ self.roots[1]

    def compute_gram(self) -> Tensor:
        # The symmetric Kronecker product of Y and S⁻¹, read off without their full product.
        first, second = self.triangle
        dual, inverse = (
            [matrix.index_select(-1, index) for index in self.triangle]
            for matrix in (self.dual, self.inverse)
        )
        weight = dual[0].index_select(-2, first) * inverse[1].index_select(-2, second)
        weight.addcmul_(dual[1].index_select(-2, first), inverse[0].index_select(-2, second))
        weight.addcmul_(dual[0].index_select(-2, second), inverse[1].index_select(-2, first))
        weight.addcmul_(dual[1].index_select(-2, second), inverse[0].index_select(-2, first))
        weight.mul_(self.shares)
        weighted = weight @ self.rows.matrix.unflatten(-2, (-1, len(self.packing)))
        return self.rows.matrix.mT @ weighted.flatten(-3, -2)

    def apply_weight(self, du: Tensor) -> Tensor:
        return self._pack(self.dual @ self._unpack(du) @ self.inverse)

    def compute_dual_rhs(
        self, target: Tensor, share: Tensor | float, predicted: State | None
    ) -> Tensor:
        self.removed_residual = self.residual * share
        product = self.dual @ self._unpack(self.removed_residual)
        if predicted is not None:
            product = product + self._unpack(predicted[0]) @ self._unpack(predicted[1])
        return (
            target * self._pack(self.inverse) - self._pack(product @ self.inverse) - self.state[0]
        )

    def complete_step(self, du: Tensor, dy: Tensor) -> State:
        return dy, du + self.removed_residual

    def compute_relative_change(self, step: State) -> Tensor:
        return _compute_relative_eigenvalues(self.roots, self._unpack(torch.stack(step)))

    def compute_gap(self) -> Tensor:
        return (self.state[0] * self.state[1]).sum((1, 2))


class Squares(Cone):
    """The state is y, X and `S = λI + Φᵀ diag(y) Φ`.

    Each row reads a matrix of rank one, so `D⁻¹ = (Φ X Φᵀ) ∘ (Φ S⁻¹ Φᵀ)`.
    """

    output_count = 2

    def __init__(self, block: Block) -> None:
        super().__init__(block)
        self.features, penalty = block.parameters
        self.trace_cost = penalty.unsqueeze(-1) * _eye(self.features)

    @property
    def degree(self) -> int:
        return self.rows.groups * self.features.shape[-1]

    def _evaluate_squares(self, matrix: Tensor) -> Tensor:
        return (self.features @ matrix * self.features).sum(-1)

    def _combine(self, y: Tensor) -> Tensor:
        return self.features.mT @ (y.unsqueeze(-1) * self.features)

    def initialise(self, u: Tensor, barrier: Tensor, warm_start: State | None) -> None:
        if warm_start is None:
            # Equal multipliers give every row a value near one, however dependent the rows are.
            # They start large, as steps are short wherever they have to grow.
            barrier = barrier.clamp_min(5)
            y = barrier.expand_as(u).clone()
            slack = (
                self.trace_cost
                + self._combine(y)
                + 1e-12 * barrier.unsqueeze(-1) * _eye(self.trace_cost)
            )
            root = _invert_cholesky(slack)
            self.state = (y, barrier.unsqueeze(-1) * (root.mT @ root), slack)
        else:
            y, operator = warm_start[:2]
            self.state = (y, *_smooth_split(operator - self.trace_cost - self._combine(y), barrier))

    def linearise(self, u: Tensor) -> None:
        y, operator, slack = self.state
        self.roots = _invert_cholesky(torch.stack([operator, slack]))
        self.inverse = self.roots[1].mT @ self.roots[1]
        self.features_operator = self.features @ operator
        self.features_inverse = self.features @ self.inverse
        values = self.features_operator @ self.features.mT
        self.residual = u - values.diagonal(dim1=-2, dim2=-1)
        self.dual_residual = self.trace_cost + self._combine(y) - slack
        self.pushed_residual = operator @ self.dual_residual
        schur = values * (self.features_inverse @ self.features.mT)
        self.factor, failed = torch.linalg.cholesky_ex(schur)
        kept = self.factor.diagonal(dim1=-2, dim2=-1).square() / schur.diagonal(dim1=-2, dim2=-1)
        if (failed.any() | (kept < MIN_PIVOT_SHARE).any()).item():
            self.factor = self._compute_split_factor()

    def _compute_split_factor(self) -> Tensor:
        """The factor of D⁻¹, with its few huge directions kept apart from the rest.

        Near the answer X has a low rank, and S⁻¹ is huge on its range. Summed with that part, the
        small pivots that a smooth kernel has would be lost to rounding, and the gradient with them.
        """
        values, vectors = torch.linalg.eigh(self.state[1].nan_to_num(0, 0, 0))
        values, vectors = values.flip(-1).clamp_min(0), vectors.flip(-1)
        # An answer has a rank r with r (r + 1) / 2 ≤ m.
        rank = math.isqrt(2 * self.features.shape[-2])
        turn = torch.linalg.qr(self.roots[1] @ vectors[..., :rank], mode="complete")[0]
        left = self.features @ (vectors * values.sqrt().unsqueeze(-2))
        right = self.features @ (self.roots[1].mT @ turn)
        large, small = left[..., :rank], left[..., rank:]
        right_large, right_small = right[..., :rank], right[..., rank:]
        rest = (small @ small.mT) * (right @ right.mT)
        rest.addcmul_(large @ large.mT, right_small @ right_small.mT)
        rest.diagonal(dim1=-2, dim2=-1).mul_(1 + 1e-14).add_(1e-100)
        products = (large.unsqueeze(-1) * right_large.unsqueeze(-2)).flatten(-2)
        stacked = torch.cat([products, torch.linalg.cholesky_ex(rest)[0]], -1)
        return torch.linalg.qr(stacked.mT, mode="r")[1].mT

    def compute_gram(self) -> Tensor:
        half = torch.linalg.solve_triangular(self.factor, self.rows.matrix, upper=False)
        return half.mT @ half

    def apply_weight(self, du: Tensor) -> Tensor:
        return torch.cholesky_solve(du.unsqueeze(-1), self.factor).squeeze(-1)

    def compute_dual_rhs(
        self, target: Tensor, share: Tensor | float, predicted: State | None
    ) -> Tensor:
        matrix_share = share.unsqueeze(-1) if isinstance(share, Tensor) else share
        self.removed_residual = self.dual_residual * matrix_share
        product = target.unsqueeze(-1) * _eye(self.inverse) - self.pushed_residual * matrix_share
        if predicted is not None:
            product = product - predicted[1] @ predicted[2]
        self.base = product @ self.inverse - self.state[1]
        return self.apply_weight(self._evaluate_squares(self.base) - self.residual * share)

    def _compute_operator_step(self, dy: Tensor) -> Tensor:
        pushed = self.features_operator.mT @ (dy.unsqueeze(-1) * self.features_inverse)
        return _symmetrise(self.base - pushed)

    def complete_step(self, du: Tensor, dy: Tensor) -> State:
        return dy, self._compute_operator_step(dy), self._combine(dy) + self.removed_residual

    def compute_relative_change(self, step: State) -> Tensor:
        return _compute_relative_eigenvalues(self.roots, torch.stack(step[1:]))

    def compute_gap(self) -> Tensor:
        return (self.state[1] * self.state[2]).sum((1, 2, 3))

    def compute_cost(self) -> Tensor:
        return (self.trace_cost * self.state[1]).sum((1, 2, 3))

    def compute_error(self, u: Tensor) -> Tensor:
        # Sums of squares promise nothing between the points, so they need fewer digits.
        dual = self.dual_residual.abs().amax((1, 2, 3)) * 1e8
        return dual.maximum(super().compute_error(u) * 1e-3)

    def compute_adjoint_rhs(self, cotangents: State) -> Tensor:
        self.base = -self.state[1] @ _symmetrise(cotangents[1]) @ self.inverse
        # The base is huge, and this dual_rhs cancels most of it. A second pass mends the rounding.
        self.first_pass = self.apply_weight(self._evaluate_squares(self.base) + cotangents[0])
        self.base = self._compute_operator_step(self.first_pass)
        return self.first_pass + self.apply_weight(
            self._evaluate_squares(self.base) + cotangents[0]
        )

    def compute_parameter_gradients(self, dy: Tensor) -> State:
        step = self._compute_operator_step(dy - self.first_pass)
        moved = self.state[0].unsqueeze(-1) * (self.features @ step)
        trace = step.diagonal(dim1=-2, dim2=-1).sum(-1, keepdim=True)
        return 2 * (dy.unsqueeze(-1) * self.features_operator + moved), trace
