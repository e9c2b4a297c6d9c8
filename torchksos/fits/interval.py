"""Pointwise confidence intervals around the constrained fit.

The coefficients have the covariance `s² A⁻¹ (G + κR) A⁻¹`, for the Gram matrix G, the ridge R and
`A = G + R`. The term in G is the sampling variance and the term in R the squared bias; κ = 1 gives
the Gaussian-process posterior. The constrained program's own Hessian would give zero width wherever
a constraint binds.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from torchksos.fits.outside import Extension
from torchksos.fits.outside_rule import CURVATURE_SIGNS
from torchksos.fits.predictor import Predictor, compute_coefficients
from torchksos.kernels.base import Order
from torchksos.objectives.dataset import Dataset
from torchksos.objectives.problem import Problem

#: The least residual degrees of freedom: with fewer, the data say nothing about the noise.
MIN_DEGREES_OF_FREEDOM = 0.5
#: The least κ, which keeps `G + κR` positive definite.
MIN_BIAS_FACTOR = 0.01


@dataclass(frozen=True)
class Posterior:
    """The uncertainty of B fits with Q outputs. It holds no training samples.

    Attributes:
        factors: Its Q × c outputs are functions whose squares sum to each output's variance.
        degrees_of_freedom: `(B, Q)`, those of the estimate of the dispersion.
    """

    factors: Predictor
    degrees_of_freedom: Tensor

    def select(self, index: Tensor) -> "Posterior":
        return Posterior(self.factors.select(index), self.degrees_of_freedom[index])


@dataclass(frozen=True)
class LivePosterior:
    """Computes the posterior when it is read. `Fit.detach` replaces it with the result.

    Attributes:
        z: The variables `(B, n)` in the user's units.
        dispersion: A likelihood's sample counts and mean squared Pearson residuals, `(B, Q)` each.
    """

    problem: Problem
    z: Tensor
    predictor: Predictor
    dataset: Dataset
    dispersion: tuple[Tensor, Tensor] | None = None

    def __call__(self) -> Posterior:
        problem, predictor = self.problem, self.predictor
        space, cost = problem.space, problem.cost
        assert cost.squared is not None
        gram, moment, target_variance = cost.squared
        is_penalised = torch.arange(gram.shape[-1], device=gram.device) < space.rank
        intercept_ridge = (
            0.0 if cost.intercept_ridge is None else cost.intercept_ridge[:, None, None]
        )
        ridges = cost.ridge[:, None, None].where(is_penalised, intercept_ridge)
        cholesky = torch.linalg.cholesky_ex(gram + torch.diag_embed(ridges))[0]
        inverse = torch.cholesky_inverse(cholesky)
        fitted_degrees = (inverse * gram).sum((-2, -1))

        z = self.z[:, space.output_columns(gram.device)]
        if self.dispersion is None:
            weights = self.dataset.weights
            counts = self.dataset.y.shape[1] if weights is None else (weights > 0).sum(1)
            residual = target_variance + (
                z * ((gram @ z.unsqueeze(-1)).squeeze(-1) - 2 * moment)
            ).sum(-1)
        else:
            counts, residual = self.dispersion
        degrees = (counts - fitted_degrees).clamp_min(MIN_DEGREES_OF_FREEDOM)
        variance = residual.clamp_min(1e-300) / degrees
        penalty = cost.ridge.unsqueeze(-1) * z[..., : space.rank].square().sum(-1)
        bias_factor = _estimate_bias_factor(
            penalty / variance, fitted_degrees - int(space.intercept)
        )
        middle = gram + torch.diag_embed(ridges * bias_factor.unsqueeze(-1))
        factors = (
            torch.linalg.cholesky_ex(middle)[0].mT @ inverse * variance.sqrt()[..., None, None]
        )
        factors = factors.expand(problem.count, space.outputs, -1, -1).flatten(1, 2)

        wide_space = replace(space, outputs=factors.shape[1])
        coefficients = compute_coefficients(wide_space, factors[..., : space.rank].flatten(1))
        own = predictor.extension
        modes = tuple("linear" if mode in CURVATURE_SIGNS else mode for mode in own.rule.modes)
        extension = Extension(own.domain, replace(own.rule, modes=modes, limits=()), own.box)
        intercept = factors[..., -1] * space.intercept
        layout = predictor.bases, predictor.groups, predictor.sizes
        return Posterior(
            Predictor(*layout, coefficients, intercept, extension, predictor.warp),
            degrees.detach().expand(problem.count, space.outputs),
        )


def _estimate_bias_factor(penalty: Tensor, degrees: Tensor) -> Tensor:
    """κ, from the penalty in units of the variance and the penalised degrees of freedom.

    Their ratio is one where the ridge maximises the evidence, and near zero where the constraints
    flatten the fit. The second factor allows for the error of a ridge estimated from few degrees.
    """
    ratio = (penalty / degrees.clamp_min(1e-12)).clamp(MIN_BIAS_FACTOR, 1e12)
    return ratio * (1 + ratio.clamp_max(1) / (degrees / 2).clamp_min(1))


@dataclass(frozen=True)
class IntervalPredictor:
    """Stands in for a `Predictor`, with the lower and upper end of each output as its outputs."""

    predictor: Predictor
    posterior: Posterior
    level: float

    def __getattr__(self, name: str) -> Any:
        return getattr(self.predictor, name)

    @property
    def outputs(self) -> int:
        return 2 * self.predictor.outputs

    def select(self, index: Tensor) -> "IntervalPredictor":
        return IntervalPredictor(
            self.predictor.select(index), self.posterior.select(index), self.level
        )

    def __call__(
        self, x: Tensor, order: Order, precision: float, dtype: torch.dtype, allow_nan: bool
    ) -> Tensor:
        from scipy.special import stdtrit

        predictor, degrees = self.predictor, self.posterior.degrees_of_freedom
        centre = predictor(x, order, precision, dtype, allow_nan)
        factors = self.posterior.factors(x, order, precision, dtype)
        deviation = factors.unflatten(-1, (predictor.outputs, -1)).norm(dim=-1)
        quantile = x.new_tensor(stdtrit(degrees.numpy(force=True), (1 + self.level) / 2))
        radius = quantile.unsqueeze(1) * deviation
        # The truth is assumed to meet the bounds, so clipping to them costs no coverage.
        u = x if predictor.warp is None else predictor.warp(x)
        lower, upper = (
            predictor.extension._round_to_limits(end, u, dtype)
            for end in (centre - radius, centre + radius)
        )
        return torch.stack([lower.minimum(centre), upper.maximum(centre)], -1).flatten(-2)
