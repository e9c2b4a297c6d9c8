"""Variance components by the evidence of a linear Gaussian model, from its Gram matrix."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.linalg import block_diag, lapack

from torchksos.tuning.terms import Term

#: The hyperprior's degrees of freedom, and its variance, which the inputs share.
PRIOR_COUNT, PRIOR_VARIANCE = 0.5, 1e-2
#: The least noise variance, as a share of the targets' variance.
MIN_NOISE = 1e-6


@dataclass(frozen=True)
class Statistics:
    """The weighted moments of features `(N, r)` and targets `(N, Q)` about their means."""

    gram: np.ndarray
    moment: np.ndarray
    sum_of_squares: float
    feature_means: np.ndarray
    target_means: np.ndarray
    sample_count: int

    @classmethod
    def compute(cls, design: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> "Statistics":
        feature_means, target_means = (weights @ a / weights.sum() for a in (design, targets))
        roots = np.sqrt(weights)[:, None]
        design, targets = design - feature_means, (targets - target_means) * roots
        design *= roots
        moments = design.T @ design, design.T @ targets, float(np.square(targets).sum())
        return cls(*moments, feature_means, target_means, len(design))

    def select(self, mask: np.ndarray) -> "Statistics":
        """The statistics of some of the features."""
        moments = self.gram[np.ix_(mask, mask)], self.moment[mask], self.sum_of_squares
        return Statistics(*moments, self.feature_means[mask], self.target_means, self.sample_count)


@dataclass(frozen=True)
class Posterior:
    """The fit without constraints.

    Attributes:
        variances: Per term, those of its components.
        noise: The variance of a target of weight one.
        prior: `(r,)`, the variance of each coefficient.
        coefficients: `(r, Q)`, their posterior mean.
        root: `(r, r)`, with the posterior covariance `root.T @ root`.
    """

    terms: Sequence[Term]
    statistics: Statistics
    variances: list[np.ndarray]
    noise: float
    prior: np.ndarray
    coefficients: np.ndarray
    root: np.ndarray

    @property
    def slices(self) -> list[slice]:
        """The coefficients of each term."""
        stops = np.cumsum([term.spectra.shape[1] for term in self.terms])
        return list(map(slice, [0, *stops], stops))

    def predict(self, design: np.ndarray) -> np.ndarray:
        intercept = self.statistics.target_means - self.statistics.feature_means @ self.coefficients
        return design @ self.coefficients + intercept

    def compute_leverages(self, design: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """How much of its own target each training sample's prediction contains."""
        whitened = (design - self.statistics.feature_means) @ self.root.T
        leverages = weights * np.square(whitened).sum(1) / self.noise
        return np.minimum(leverages + 1 / self.statistics.sample_count, 1 - 1e-6)

    def compute_degrees_of_freedom(self) -> list[float]:
        """Each term's share of the trace of the hat matrix."""
        shares = 1 - np.square(self.root).sum(0) / self.prior
        return [float(shares[own].sum()) for own in self.slices]

    def compute_log_bayes_factor(self, own: slice) -> float:
        """How much the log evidence falls without these coefficients (Savage–Dickey ratio)."""
        scales = np.sqrt(self.prior[own])
        root, mean = self.root[:, own] / scales, self.coefficients[own] / scales[:, None]
        covariance = root.T @ root
        distance = np.sum(mean * np.linalg.solve(covariance, mean))
        return float(distance + mean.shape[1] * np.linalg.slogdet(covariance)[1]) / 2


def maximise_evidence(
    terms: Sequence[Term],
    statistics: Statistics,
    step_count: int,
    start: Posterior | None = None,
    noise_bounds: tuple[float, float] = (0.0, np.inf),
) -> Posterior:
    """MacKay's fixed-point steps, for targets of size one whose columns share all variances.

    Args:
        start: Its noise, and the variances of the terms that it shares, are the initial ones.
    """
    input_count = sum(len(term.inputs) == 1 for term in terms)
    known = {t.inputs: v for t, v in zip(start.terms, start.variances)} if start else {}
    initial = [
        known.get(t.inputs, np.full(len(t.spectra), 0.1 ** len(t.inputs) / input_count))
        for t in terms
    ]
    variances, spectra = np.concatenate(initial), block_diag(*(term.spectra for term in terms))
    gram, moment, total = statistics.gram, statistics.moment, statistics.sum_of_squares
    output_count, sample_count = moment.shape[1], statistics.sample_count
    mean_square = total / (sample_count * output_count) or 1.0
    noise = float(np.clip(start.noise if start else 0.2 * mean_square, *noise_bounds))
    for step in range(step_count + 1):
        prior = variances @ spectra
        precision = gram / noise
        # The jitter outweighs the rounding of the Gram matrix.
        np.fill_diagonal(precision, precision.diagonal() * (1 + 1e-12) + 1 / prior)
        factor = lapack.dpotrf(precision.T, lower=True, overwrite_a=True)[0]
        root = lapack.dtrtri(factor, lower=True, overwrite_c=True)[0]
        coefficients = root.T @ (root @ moment) / noise
        if step == step_count:
            break
        freedom = (1 - np.einsum("ij,ij->j", root, root) / prior).clip(0)
        squares = variances**2 * (spectra @ (np.square(coefficients).mean(1) / prior**2))
        counts = variances * (spectra @ (freedom / prior))
        variances = (squares + PRIOR_COUNT * PRIOR_VARIANCE / input_count) / (counts + PRIOR_COUNT)
        residual = total - np.sum(coefficients * (2 * moment - gram @ coefficients))
        estimate = residual / output_count / max(sample_count - 1 - freedom.sum(), 0.5)
        noise = float(np.clip(max(estimate, MIN_NOISE * mean_square), *noise_bounds))
    per_term = np.split(variances, np.cumsum([len(own) for own in initial])[:-1])
    return Posterior(terms, statistics, per_term, noise, prior, coefficients, root)
