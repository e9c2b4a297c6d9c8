"""Rows that must be non-negative."""

import torch
from torch import Tensor

from torchksos.solvers.cones.base import Cone, State, smooth_split


class Orthant(Cone):
    """The state is the multiplier y and the slack s."""

    @property
    def degree(self) -> int:
        return self.rows.groups * self.rows.matrix.shape[-2]

    def initialise(self, u: Tensor, barrier: Tensor, warm_start: State | None) -> None:
        s, y = smooth_split(u if warm_start is None else u - warm_start[0], barrier)
        self.state = (y, s)

    def linearise(self, u: Tensor) -> None:
        y, s = self.state
        self.residual = u - s
        self.weight = y / s

    def compute_gram(self) -> Tensor:
        return self.rows.compute_gram(self.weight)

    def apply_weight(self, du: Tensor) -> Tensor:
        return self.weight * du

    def compute_dual_rhs(
        self, target: Tensor, share: Tensor | float, predicted: State | None
    ) -> Tensor:
        y, s = self.state
        self.removed_residual = self.residual * share
        if predicted is not None:
            target = torch.addcmul(target, *predicted, value=-1)
        return torch.addcmul(target / s - y, self.weight, self.removed_residual, value=-1)

    def complete_step(self, du: Tensor, dy: Tensor) -> State:
        return dy, du + self.removed_residual

    def compute_relative_change(self, step: State) -> Tensor:
        return torch.cat([step[0] / self.state[0], step[1] / self.state[1]], 1).flatten(1)

    def compute_gap(self) -> Tensor:
        return (self.state[0] * self.state[1]).sum((1, 2))
