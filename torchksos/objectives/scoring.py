"""A likelihood with its data, and the pilot fit from which its defaults are chosen.

Tensors are `(..., N)`, with the samples on the last axis.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from torchksos.objectives.likelihoods import Likelihood, Logistic

#: Targets that are all 0, or all 1, move this far inwards, so that the intercept is finite.
BOUNDARY_SHIFT = 1e-9
#: How far a pilot's predictions may leave the range of their start.
MAX_PILOT_EXCURSION = 10.0
#: The limit on the loss's argument for a sample without weight.
MAX_IDLE_ARGUMENT = 50.0
#: Below this share of y's variance within samples, a `Logistic` y counts as binary.
BINARY_TOLERANCE = 0.01
#: The number of steps is fixed, so that the pilot is a smooth function of the data.
SCORING_STEPS = 4


@dataclass(frozen=True)
class Targets:
    """The data of a likelihood. A prediction excludes the offset.

    Attributes:
        y: Valid for the loss, also where the weight is zero.
        weights: Of the shape of y; they sum to one over the samples, or to zero.
        mean: `(..., 1)`, the weighted mean of y.
        total_weight: `(..., 1)`, the sum of the weights as they were given.
    """

    loss: Likelihood
    y: Tensor
    weights: Tensor
    offset: Tensor
    mean: Tensor
    total_weight: Tensor

    @classmethod
    def build(
        cls, loss: Likelihood, y: Tensor, weights: Tensor | None, offset: Tensor | None
    ) -> Self:
        weights = y.new_ones(()) if weights is None else weights
        offset = y.new_zeros(()) if offset is None else offset
        y, weights, offset = torch.broadcast_tensors(y, weights, offset)
        is_supported = loss.is_supported(y)
        if len(invalid := y[~is_supported & (weights > 0)]):
            raise ValueError(
                f"{type(loss).__name__} needs a y that is {loss.support}, but {len(invalid)} "
                f"value(s) are not, such as {invalid[0].item():g}."
            )
        total = weights.sum(-1, keepdim=True)
        neutral = loss.inverse_link(y.new_zeros(()))
        y, weights = y.where(is_supported, neutral), weights / total.where(total > 0, 1)
        mean = (weights * y).sum(-1, keepdim=True).where(total > 0, neutral)
        # The mean of constant targets may round to either side of them.
        lowest, highest = y.where(weights > 0, y.gather(-1, weights.argmax(-1, True))).aminmax(
            dim=-1, keepdim=True
        )
        is_on_boundary = ((lowest == highest) & ~loss.link(lowest).isfinite()).detach()
        shift = BOUNDARY_SHIFT * (neutral - mean) * is_on_boundary
        return cls(loss, y + shift * (weights > 0), weights, offset, mean + shift, total)

    def compute_loss(self, prediction: Tensor) -> Tensor:
        """The weighted mean loss, `(...)`."""
        return (self.weights * self.loss(self.add_offset(prediction), self.y)).sum(-1)

    def add_offset(self, prediction: Tensor) -> Tensor:
        """The loss's argument, kept from overflowing for samples without weight."""
        argument = prediction + self.offset
        return argument.where(
            self.weights > 0, argument.clamp(-MAX_IDLE_ARGUMENT, MAX_IDLE_ARGUMENT)
        )

    def compute_null_prediction(self) -> Tensor:
        """Approximately the best constant, `(..., 1)`."""
        return self.loss.link(self.mean) - (self.weights * self.offset).sum(-1, keepdim=True)

    def linearise(self, prediction: Tensor) -> tuple[Tensor, Tensor]:
        """The targets and weights of a squared loss with this gradient and the expected Hessian."""
        argument = self.add_offset(prediction)
        gradient = self.loss.gradient_hessian(argument, self.y)[0]
        information = self.loss.gradient_hessian(argument, self.loss.inverse_link(argument))[1]
        information = information.clamp_min(1e-150)
        return prediction - gradient / information, self.weights * information / 2

    def count_samples(self) -> Tensor:
        """`(...)`: the samples of positive weight. The weights of a binary y are frequencies."""
        count = (self.weights > 0).sum(-1, dtype=torch.float64)
        return count + self.binarity * (self.total_weight[..., 0] - count).clamp_min(0)

    def estimate_dispersion(self, prediction: Tensor) -> tuple[Tensor, Tensor]:
        """`count_samples` and the mean squared Pearson residual, which is one for a binary y."""
        working_y, weights = self.linearise(prediction)
        pearson = (weights * (working_y - prediction).square()).sum(-1)
        # The posterior has the observed Hessian, which a robust loss makes smaller.
        hessian = self.loss.gradient_hessian(self.add_offset(prediction), self.y)[1]
        pearson = pearson * 2 * weights.sum(-1) / (self.weights * hessian).sum(-1).clamp_min(1e-300)
        return self.count_samples(), (1 - self.binarity) * pearson + self.binarity

    @cached_property
    def unit(self) -> Tensor:
        """`(B,)`, for tensors `(B, Q, N)`: the loss's curvature at a constant, over a square's."""
        return self.linearise(self.compute_null_prediction())[1].sum(-1).mean(1)

    @cached_property
    def binarity(self) -> Tensor:
        """One for a `Logistic` y of zeros and ones, falling to zero for proportions."""
        if not isinstance(self.loss, Logistic):
            return torch.zeros_like(self.mean[..., 0])
        within = (self.weights * self.y * (1 - self.y)).sum(-1)
        total = (self.mean * (1 - self.mean))[..., 0] + BOUNDARY_SHIFT**0.5
        return (1 - within / (BINARY_TOLERANCE * total)).clamp_min(0)

    def run_fisher_scoring(self, smooth: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """Predictions after a few steps; `smooth(targets, weights)` is a least-squares fit."""
        null_mean = self.loss.inverse_link(self.add_offset(self.compute_null_prediction()))
        start = self.loss.link((self.y + null_mean) / 2) - self.offset
        prediction = start = start.where(self.weights > 0, self.compute_null_prediction())
        lowest, highest = start.amin(-1, keepdim=True), start.amax(-1, keepdim=True)
        for _ in range(SCORING_STEPS):
            prediction = smooth(*self.linearise(prediction))
            prediction = prediction.clamp(
                lowest - MAX_PILOT_EXCURSION, highest + MAX_PILOT_EXCURSION
            )
        return prediction
