"""The default ridge: the posterior mean of log λ under the fit's Gaussian-process evidence."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx, once_differentiable

from torchksos.arrays import Array, get_namespace, select_namespace, to_array, to_tensor
from torchksos.features.feature_map import FeatureMap

#: The least ridge, for features and y of size one. Below it, rounding alone can break a shape.
RIDGE_FLOOR = 1e-7
RIDGE_CEILING = 1e10
#: The logs of the least and the greatest candidate, and their number.
MIN_LOG_RIDGE, MAX_LOG_RIDGE, CANDIDATE_COUNT = math.log(10 * RIDGE_FLOOR), 2.0, 33
#: The least share of y's variance that counts as unexplained: in the evidence, and in the noise.
MIN_RESIDUAL_SHARE, MIN_NOISE_SHARE = 1e-12, 1e-4


def compute_evidence_ridge(
    space: FeatureMap,
    gram: Tensor,
    moment: Tensor,
    target_variance: Tensor,
    rows: Tensor | float,
    typical_weight: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The squared loss's ridge on w and the noise level, each `(B,)`, ignoring the constraints.

    A mean over candidates, unlike the best of them, is a smooth function of the data.

    Args:
        rows: `(B, Q)`, the number of samples with a positive weight.
        typical_weight: `(B,)`, their weight over the mean one. It lowers the least candidate.
    """
    return _Evidence.apply(
        gram, moment, target_variance, typical_weight, rows, space.intercept, space.coupled
    )


class _Posterior(NamedTuple):
    """Arrays with the axes `(B, Q, candidates, features)`, or those of them that they have."""

    mean: Array
    level: Array
    vectors: Array
    ridges: Array
    shifted: Array
    solutions: Array
    residuals: Array
    above_floor: Array
    degrees: Array
    logs: Array
    probabilities: Array
    variances: Array


def _compute_posterior(
    gram: Array,
    moment: Array,
    target_variance: Array,
    lowest: Array,
    rows: Array,
    intercept: bool,
    coupled: bool,
) -> _Posterior:
    xp, mean, level = get_namespace(gram), None, None
    if intercept:
        mean, level = gram[..., -1, :-1], moment[..., -1:]
        gram = gram[..., :-1, :-1] - mean[..., None] * mean[..., None, :]
        moment, rows = moment[..., :-1] - level * mean, (rows - 1) * (rows > 0)
    rows = rows + 0 * target_variance
    if coupled:
        gram, moment, target_variance, rows = (
            a.sum(1)[:, None] for a in (gram, moment, target_variance, rows)
        )
    shares = xp.arange(CANDIDATE_COUNT, dtype=gram.dtype, device=gram.device) / (
        CANDIDATE_COUNT - 1
    )
    logs = lowest + (MAX_LOG_RIDGE - lowest) * shares[None]
    ridges = xp.exp(logs)[:, None, :, None]
    values, vectors = xp.linalg.eigh(gram)
    rotated = moment[..., None, :] @ vectors
    shifted = values[..., None, :] + ridges
    solutions = rotated / shifted
    residuals = target_variance[..., None] - (solutions * rotated).sum(-1)
    floor = MIN_RESIDUAL_SHARE * target_variance[..., None] + 1e-150
    above_floor, residuals = residuals > floor, xp.maximum(residuals, floor)
    deviance = (rows[..., None] * xp.log(residuals) + xp.log(shifted / ridges).sum(-1)).sum(1)
    odds = xp.exp(-0.5 * (deviance - xp.amin(deviance, -1)[:, None]))
    variances = (residuals + MIN_NOISE_SHARE * target_variance[..., None]).mean(1) + 1e-300
    probabilities = odds / odds.sum(-1)[:, None]
    found = (vectors, ridges, shifted, solutions, residuals, above_floor, rows, logs)
    return _Posterior(mean, level, *found, probabilities, variances)


class _Evidence(torch.autograd.Function):
    """The gradient is written out: that of `eigh` is unstable here, and a graph costs 130 calls."""

    @staticmethod
    def forward(
        ctx: FunctionCtx,
        gram: Tensor,
        moment: Tensor,
        target_variance: Tensor,
        typical_weight: Tensor | None,
        rows: Tensor | float,
        intercept: bool,
        coupled: bool,
    ) -> tuple[Tensor, Tensor]:
        xp = select_namespace(gram)
        arrays = [to_array(tensor, xp) for tensor in (gram, moment, target_variance)]
        weight = None if typical_weight is None else to_array(typical_weight, xp)[:, None]
        lowest = MIN_LOG_RIDGE if weight is None else MIN_LOG_RIDGE + xp.log(weight)
        count = to_array(rows, xp) if isinstance(rows, Tensor) else rows
        posterior = _compute_posterior(*arrays, lowest, count, intercept, coupled)  # type: ignore[call-arg]
        ridge = xp.exp((posterior.probabilities * posterior.logs).sum(-1))
        noise = xp.sqrt((posterior.probabilities * posterior.variances).sum(-1))
        shapes = [t.shape for t in (gram, moment, target_variance, typical_weight) if t is not None]
        vars(ctx).update(saved=(posterior, ridge, noise, weight, shapes))
        return to_tensor(1 * ridge), to_tensor(1 * noise)

    @staticmethod
    @once_differentiable
    def backward(ctx: FunctionCtx, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        posterior, ridge, noise, weight, shapes = vars(ctx)["saved"]
        xp, p = get_namespace(ridge), posterior.probabilities
        by_log, by_variance = (to_array(cotangent, xp)[:, None] for cotangent in cotangents)
        by_log, by_variance = by_log * ridge[:, None], by_variance / (2 * noise[:, None])
        score = by_log * posterior.logs + by_variance * posterior.variances
        by_deviance = (-0.5 * p * (score - (p * score).sum(-1)[:, None]))[:, None]
        by_variances = (by_variance * p)[:, None] / posterior.residuals.shape[1]
        by_residual = (
            by_deviance * posterior.degrees[..., None] / posterior.residuals + by_variances
        )
        by_fit = (by_residual * posterior.above_floor)[..., None]
        by_energy = by_fit[..., 0] + MIN_NOISE_SHARE * by_variances
        by_energy = (by_energy + MIN_RESIDUAL_SHARE * by_residual * ~posterior.above_floor).sum(-1)
        vectors, solutions = posterior.vectors, posterior.solutions @ posterior.vectors.mT
        by_moment = -2 * (by_fit * solutions).sum(-2)
        inverses = (by_deviance[..., None] / posterior.shifted).sum(-2)[..., None, :]
        by_gram = solutions.mT @ (by_fit * solutions) + (vectors * inverses) @ vectors.mT
        if posterior.mean is not None:
            by_gram, by_moment = _undo_centring(by_gram, by_moment, posterior.mean, posterior.level)
        gradients = [by_gram, by_moment, by_energy]
        if weight is not None:
            by_ridge = by_fit * solutions**2 + by_deviance[..., None] * (
                1 / posterior.shifted - 1 / posterior.ridges
            )
            by_logs = by_log * p + (by_ridge * posterior.ridges).sum((1, 3))
            remaining = (MAX_LOG_RIDGE - posterior.logs) / (MAX_LOG_RIDGE - posterior.logs[:, :1])
            gradients.append((by_logs * remaining / weight).sum(-1))
        reduced = [_reduce_to(to_tensor(g), shape) for g, shape in zip(gradients, shapes)]
        return *reduced, *[None] * (7 - len(reduced))


def _undo_centring(
    by_gram: Array, by_moment: Array, mean: Array, level: Array
) -> tuple[Array, Array]:
    """The gradients of the statistics whose last feature is the intercept's."""
    xp = get_namespace(by_gram)
    by_mean = -2 * (mean[..., None, :] @ by_gram)[..., 0, :] - level * by_moment
    by_level = -(by_moment * mean).sum(-1)[..., None]
    size = by_mean.shape[-1] + 1
    full = xp.zeros((*by_mean.shape[:-1], size, size), dtype=mean.dtype, device=mean.device)
    full[..., :-1, :-1], full[..., -1, :-1] = by_gram, by_mean
    return full, xp.concatenate([by_moment + 0 * by_mean, by_level], -1)


def _reduce_to(gradient: Tensor, shape: torch.Size) -> Tensor:
    if gradient.shape == shape:
        return gradient
    return gradient.expand(torch.broadcast_shapes(gradient.shape, shape)).sum_to_size(shape)
