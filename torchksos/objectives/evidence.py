"""The Gaussian-process evidence of one input's smoother, in NumPy on tabulated features."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Self

import numpy as np

#: A residual variance below this share of y's counts as an exact fit.
NOISE_FLOOR = 1e-5
#: The standard errors by which residuals must exceed the noise to show a lack of fit.
NOISE_MARGIN = 6.0
#: The number of intervals on which features are tabulated.
GRID_SIZE = 2048
#: The ridges over which the evidence is maximised, for weights that sum to one.
RIDGES = np.geomspace(1e-6, 10, 15)
#: The ridge and the sweeps of a pilot fit by backfitting.
PILOT_RIDGE, BACKFITTING_SWEEPS = 1e-4, 3
#: A Gaussian kernel resolves polynomials up to about this degree, divided by its bandwidth.
DEGREE_PER_BANDWIDTH = 1.6
#: The test for a lack of fit adds this many degrees, and rejects above this chi-square statistic.
EXTRA_DEGREES, LACK_OF_FIT_THRESHOLD = 12, 26.0


@dataclass(frozen=True)
class Evidence:
    """Scores smoothers for T sets of weights with P targets each. Points lie on the unit interval.

    Attributes:
        root_weights: `(T, 1, N)`, the square roots of weights that sum to one.
        targets: `(T, P, N)`, centred, times `root_weights`.
        counts: `(T, 1, 1)`, the number of samples of positive weight, less one.
        variances: `(T, 1, 1)`, the noise variance of `targets` summed over the samples, if known.
    """

    root_weights: np.ndarray
    targets: np.ndarray
    counts: np.ndarray
    variances: np.ndarray | None = None

    @classmethod
    def build(cls, y: np.ndarray, weights: np.ndarray, are_precisions: bool = False) -> Self:
        """From targets `(T, P, N)` and weights `(T, 1, N)`, each set with a positive entry.

        With `are_precisions`, the weights are exactly the inverse variances.
        """
        counts, mass = (weights > 0).sum(-1, keepdims=True) - 1, weights.sum(-1, keepdims=True)
        weights = weights / mass
        root_weights = np.sqrt(weights)
        targets = (y - y @ weights.mT) * root_weights
        if are_precisions:
            return cls(root_weights, targets, counts, np.maximum(counts, 1) / mass)
        # The squares of squares of targets of extreme size would overflow.
        return cls(root_weights, targets / np.sqrt(_sum_squares(targets) + 1e-300), counts)

    def compute_features(self, unit: np.ndarray, share: float) -> np.ndarray:
        """Centred, weighted features `(..., T, N, r)` at points `(..., N)` of the unit interval."""
        features = _look_up(tabulate_features(share), unit)
        return (features - self.root_weights**2 @ features) * self.root_weights.mT

    def compute_deviance(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Minus twice the log evidence `(...)`, and the best ridges' indices `(..., T, P)`."""
        eigenvalues, vectors = np.linalg.eigh(features.mT @ features)
        shifted = eigenvalues[..., None] + RIDGES
        explained = (self.targets @ features @ vectors) ** 2 @ (1 / shifted)
        misfit = self._compute_misfit((1 + NOISE_FLOOR) * _sum_squares(self.targets) - explained)
        deviance = misfit + np.log(shifted / RIDGES).sum(-2, keepdims=True)
        best = deviance.min(-1)
        return best.sum((-2, -1)) / math.prod(best.shape[-2:]), deviance.argmin(-1)

    def compute_fit(self, unit: np.ndarray, share: float) -> tuple[np.ndarray, np.ndarray]:
        """The fitted `targets` at the median of the best ridges, and the leverages `(T, 1, N)`."""
        features = self.compute_features(unit, share)
        indices = np.sort(self.compute_deviance(features)[1], axis=None)
        smoother = _build_smoother(features, RIDGES[indices[len(indices) // 2]])
        leverages = np.vecdot(smoother, features)[:, None] + self.root_weights**2
        return self.targets @ smoother @ features.mT, leverages

    def estimate_noise_deviance(self, order: np.ndarray) -> float:
        """A bound on the deviance of a fit without bias, from differences of adjacent samples."""
        targets = self.targets.take(order, -1)
        noise = _sum_squares(targets[..., 1:] - targets[..., :-1]) / 2
        return self._average(self._compute_misfit(noise) + NOISE_MARGIN * self.counts**0.5)

    def shows_lack_of_fit(self, unit: np.ndarray, order: np.ndarray, share: float) -> bool:
        """Whether a narrower bandwidth might help, by an F-test of nested polynomials.

        It takes one Cholesky factorisation, where each evidence takes an eigendecomposition.
        """
        size = int(DEGREE_PER_BANDWIDTH / share) + 1
        table = tabulate_polynomials(size + EXTRA_DEGREES)
        columns = np.concatenate([_look_up(table, unit).mT * self.root_weights, self.targets], 1)
        gram = columns @ columns.mT + _get_jitter(columns.shape[1])
        projections = np.linalg.cholesky(gram)[:, table.shape[1] :]
        floor = NOISE_FLOOR * _sum_squares(self.targets)
        coarse = self._compute_misfit(_sum_squares(projections[..., size:]) + floor)
        fine = self._compute_misfit(_sum_squares(projections[..., table.shape[1] :]) + floor)
        if self._average(coarse - fine) > LACK_OF_FIT_THRESHOLD:
            return True
        return self._average(coarse) > self.estimate_noise_deviance(order)

    def _compute_misfit(self, residuals: np.ndarray) -> np.ndarray:
        """Minus twice the log-likelihood of sums of squared residuals `(..., T, P, K)`."""
        if self.variances is None:
            return self.counts * np.log(residuals + 1e-300)
        return self.counts * residuals / self.variances

    @staticmethod
    def _average(values: np.ndarray) -> float:
        return values.sum() / values.size


def fit_additive(unit: np.ndarray, evidence: Evidence, shares: Sequence[float]) -> list[np.ndarray]:
    """Each input's coefficients `(T, P, r)` in an additive pilot fit to `evidence.targets`."""
    blocks = [evidence.compute_features(x, share) for x, share in zip(unit, shares)]
    smoothers = [_build_smoother(block, PILOT_RIDGE) for block in blocks]
    residuals = evidence.targets
    coefficients = [np.zeros((*residuals.shape[:2], block.shape[-1])) for block in blocks]
    for _ in range(BACKFITTING_SWEEPS if len(blocks) > 1 else 1):
        for index, (block, smoother) in enumerate(zip(blocks, smoothers)):
            residuals = residuals + coefficients[index] @ block.mT
            coefficients[index] = residuals @ smoother
            residuals = residuals - coefficients[index] @ block.mT
    return coefficients


def predict_additive(
    unit: np.ndarray, y: np.ndarray, weights: np.ndarray, shares: Sequence[float]
) -> np.ndarray:
    """The values `(T, P, N)` of the additive pilot fit to y, at its own inputs `(d, N)`."""
    coefficients = fit_additive(unit, Evidence.build(y, weights, True), shares)
    values = sum(
        own @ _look_up(tabulate_features(share), x).mT
        for own, x, share in zip(coefficients, unit, shares)
    )
    return values + (y - values) @ weights.mT / weights.sum(-1, keepdims=True)


@cache
def tabulate_features(share: float) -> np.ndarray:
    """The leading eigenfeatures `(GRID_SIZE + 1, r)` of a Gaussian kernel on the unit interval."""
    centres = np.linspace(0, 1, 16 + int(3 / share))
    grid = np.linspace(0, 1, GRID_SIZE + 1)
    gram, sections = (np.exp(-0.5 * ((x[:, None] - centres) / share) ** 2) for x in (centres, grid))
    eigenvalues, vectors = np.linalg.eigh(gram)
    kept = eigenvalues > 0.1 * RIDGES[0] * len(centres)
    return sections @ (vectors[:, kept] / np.sqrt(eigenvalues[kept]))


@cache
def tabulate_polynomials(count: int) -> np.ndarray:
    """The first Legendre polynomials `(GRID_SIZE + 1, count)` on the unit interval."""
    grid = np.linspace(-1, 1, GRID_SIZE + 1)
    return np.ascontiguousarray(np.polynomial.legendre.legvander(grid, count - 1))


@cache
def _get_jitter(size: int) -> np.ndarray:
    return 1e-9 * np.eye(size)


def _sum_squares(values: np.ndarray) -> np.ndarray:
    return np.vecdot(values, values)[..., None]


def _look_up(table: np.ndarray, unit: np.ndarray) -> np.ndarray:
    """The table's rows `(..., 1, N, r)` at the grid points nearest to `unit` `(..., N)`."""
    return table.take((unit * GRID_SIZE + 0.5).astype(np.intp)[..., None, :], 0, mode="clip")


def _build_smoother(features: np.ndarray, ridge: float) -> np.ndarray:
    """The matrix `(T, N, r)` that maps targets to the coefficients of a ridge regression."""
    return features @ np.linalg.inv(features.mT @ features + ridge * np.eye(features.shape[-1]))
