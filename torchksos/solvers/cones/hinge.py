"""The pinball and Huber costs, whose slacks eliminate row by row."""

from dataclasses import replace

import torch
from torch import Tensor

from torchksos.programs.conic import Block
from torchksos.solvers.cones.base import Cone, State

#: The most that the residuals of an answer may change its cost.
COST_TOLERANCE = 1e-9


class Hinge(Cone):
    """The state is y and the parts a, b of u, whose complements are `p + y` and `n - y`."""

    def __init__(self, block: Block) -> None:
        super().__init__(block)
        # A tall matrix multiplies twice as fast when its columns are contiguous.
        self.rows = replace(block.rows, matrix=block.rows.matrix.mT.contiguous().mT)

    @property
    def degree(self) -> int:
        return 2 * self.rows.groups * self.rows.matrix.shape[-2]

    def initialise(self, u: Tensor, barrier: Tensor, warm_start: State | None) -> None:
        above, below, softness = self.block.parameters
        width = above + below
        if warm_start is None:
            # The central point for this u, were the cost without its quadratic part.
            spread = (width * u).abs()
            near = 2 * barrier / (2 * barrier + spread + (spread.square() + 4 * barrier**2).sqrt())
            y = torch.where(u > 0, near * width - above, below - near * width)
            self.state = (y, barrier / (above + y), barrier / (below - y))
            return
        linear_part = u + softness * warm_start[0]
        inset = barrier / (linear_part.abs() + 4 * barrier / width).maximum(barrier.sqrt())
        y = warm_start[0].clamp(inset - above, below - inset)
        a, b = barrier / (above + y), barrier / (below - y)
        self.state = (y, a.maximum(linear_part), b.maximum(-linear_part))

    def linearise(self, u: Tensor) -> None:
        y, a, b = self.state
        above, below, softness = self.block.parameters
        self.slack_a, self.slack_b = above + y, below - y
        self.ratio_a, self.ratio_b = a / self.slack_a, b / self.slack_b
        self.residual = (u - a).add_(b).addcmul_(softness, y)
        self.weight = (self.ratio_a + self.ratio_b).add_(softness).reciprocal_()

    def compute_gram(self) -> Tensor:
        return self.rows.compute_gram(self.weight)

    def apply_weight(self, du: Tensor) -> Tensor:
        return self.weight * du

    def compute_dual_rhs(
        self, target: Tensor, share: Tensor | float, predicted: State | None
    ) -> Tensor:
        _, a, b = self.state
        target_a = target_b = target
        if predicted is not None:
            dy, da, db = predicted
            target_a = torch.addcmul(target, da, dy, value=-1)
            target_b = torch.addcmul(target, db, dy)
        self.base_a = (target_a / self.slack_a).sub_(a)
        self.base_b = (target_b / self.slack_b).sub_(b)
        return (self.residual * -share).add_(self.base_a).sub_(self.base_b).mul_(self.weight)

    def complete_step(self, du: Tensor, dy: Tensor) -> State:
        da = self.base_a.addcmul_(self.ratio_a, dy, value=-1)
        return dy, da, self.base_b.addcmul_(self.ratio_b, dy)

    def compute_relative_change(self, step: State) -> Tensor:
        dy, da, db = step
        pairs = ((da, self.state[1]), (db, self.state[2]), (dy, self.slack_a), (-dy, self.slack_b))
        ratios = ((change / value).flatten(1) for change, value in pairs)
        return torch.stack([end for ratio in ratios for end in (ratio.amin(1), ratio.amax(1))], 1)

    def compute_gap(self) -> Tensor:
        return (self.state[1] * self.slack_a).addcmul_(self.state[2], self.slack_b).sum((1, 2))

    def compute_cost(self) -> Tensor:
        y, a, b = self.state
        above, below, softness = self.block.parameters
        return (above * a).addcmul_(below, b).addcmul_(softness * y, y, value=0.5).sum((1, 2))

    def compute_error(self, u: Tensor) -> Tensor:
        # The residual changes the cost and no constraint, so it is weighed like the cost.
        above, below, _ = self.block.parameters
        return self.residual.abs().mul_(above + below).sum((1, 2)) / COST_TOLERANCE

    def compute_parameter_gradients(self, dy: Tensor) -> State:
        return -self.ratio_a * dy, self.ratio_b * dy, -self.state[0] * dy
