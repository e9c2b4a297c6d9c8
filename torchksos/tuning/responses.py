"""Weighted least-squares problems that stand in for a loss while its evidence is maximised."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from torchksos.objectives.likelihoods import Likelihood, Logistic, Poisson
from torchksos.objectives.losses import Loss, Pinball, Squared
from torchksos.objectives.scoring import Targets

#: Robust losses clip residuals at this multiple of their median size.
CLIP_THRESHOLD = 4.0
#: Times the size of a Gaussian residual, this has the residual's variance.
SPREAD_FACTOR = 1.66
#: The largest distance of a likelihood's prediction from the initial ones, in units of `scale`.
MAX_PREDICTION_CHANGE = 10.0


@dataclass(frozen=True)
class Response:
    """The targets of a loss.

    Attributes:
        y: `(N, Q)`.
        weights: `(N,)`, with a mean of one.
        offset: `(N, 1)`, or zero.
        mean_weight: The mean of the weights as they were given.
    """

    loss: Loss
    y: np.ndarray
    weights: np.ndarray
    offset: np.ndarray | float = 0.0
    mean_weight: float = 1.0

    @property
    def is_quadratic(self) -> bool:
        return isinstance(self.loss, Squared)

    @cached_property
    def targets(self) -> Targets:
        """A likelihood's validated data, `(Q, N)`."""
        assert isinstance(self.loss, Likelihood)
        arrays = (self.y.T, self.weights, np.transpose(self.offset))
        return Targets.build(self.loss, *(torch.tensor(a, dtype=torch.float64) for a in arrays))

    @cached_property
    def start(self) -> np.ndarray:
        """Initial predictions `(N, Q)`, without the offset."""
        if isinstance(self.loss, Likelihood):
            return self.loss.link((self.targets.y + self.targets.mean) / 2).numpy().T - self.offset
        y = self.y - self.offset
        return y if self.is_quadratic else y.clip(*np.quantile(y, [0.02, 0.98], axis=0))

    @cached_property
    def scale(self) -> np.ndarray:
        """`(Q,)`, the unit of the working targets and of the predictions."""
        # A few very precise samples must not decide the size of the function.
        weights = np.minimum(self.weights, np.median(self.weights))
        centred = self.start - np.average(self.start, 0, weights)
        scale = np.sqrt(np.average(np.square(centred), 0, weights))
        if isinstance(self.loss, Likelihood) and type(self.loss).link is not Likelihood.link:
            return np.ones_like(scale)
        return np.where(scale > 1e-14 * np.abs(self.start).max(0), scale, 1.0)

    @cached_property
    def noise_bounds(self) -> tuple[float, float]:
        """Binary outcomes have a dispersion of one, and counts are given at least that."""
        if isinstance(self.loss, Logistic) and np.isin(self.y, (0, 1)).all():
            return (1 / max(1.0, self.mean_weight),) * 2
        if isinstance(self.loss, Poisson):
            counts = self.y * self.weights[:, None] * self.mean_weight
            if np.allclose(counts, counts.round(), rtol=1e-6, atol=0):
                return 1 / self.mean_weight, np.inf
        return 0.0, np.inf

    def linearise(self, prediction: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """Working targets and weights `(N,)` around a prediction of the targets; None to start."""
        scale, output_count = self.scale, self.y.shape[1]
        if not isinstance(self.loss, Likelihood):
            if prediction is None or self.is_quadratic:
                return self.start / scale, self.weights
            prediction = prediction[:, :output_count]
            residuals = (self.y - self.offset) / scale - prediction
            limit = CLIP_THRESHOLD * np.median(np.abs(residuals), 0)
            residuals = residuals.clip(-np.maximum(limit, 0.05), np.maximum(limit, 0.05))
            if isinstance(self.loss, Pinball) and self.loss.levels != (0.5,):
                # An input may move the outer quantiles and not the centre.
                spread = SPREAD_FACTOR * np.abs(residuals)
                residuals = np.hstack([residuals, spread, -spread])
            return prediction + residuals, self.weights

        margin = MAX_PREDICTION_CHANGE * scale
        point = self.start if prediction is None else prediction * scale
        point = point.clip(self.start.min(0) - margin, self.start.max(0) + margin)
        targets, weights = self.targets.linearise(torch.tensor(point.T))
        # The outputs share their weights.
        return targets.numpy().T / scale, len(self.y) * weights.mean(0).numpy()
