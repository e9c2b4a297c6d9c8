"""Minimising a likelihood by damped Newton steps, each a constrained weighted least-squares fit.

Only the last step is differentiated. It starts from the converged solution and uses the exact
Hessian, so its implicit gradient is that of the likelihood's own minimiser.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchksos.errors import SolverError, UnsupportedError
from torchksos.features.feature_map import FeatureMap
from torchksos.fits.fit import Fit
from torchksos.fits.interval import LivePosterior
from torchksos.fits.summary import DeferredBound, Plan
from torchksos.layers.adaptation import take_subsample
from torchksos.objectives.cost import Cost
from torchksos.objectives.dataset import Dataset
from torchksos.objectives.likelihoods import Likelihood
from torchksos.objectives.ridge import compute_evidence_ridge
from torchksos.objectives.scoring import Targets
from torchksos.objectives.statistics import Sample
from torchksos.parameters import Positive
from torchksos.tensors import apply_in_chunks

MAX_NEWTON_STEPS = 100
#: Steps are measured by their root mean square, relative to that of the working targets. These
#: are the steps that end the loop, that end it if they no longer shrink, and that freeze the plan.
STEP_TOLERANCE = 1e-6
STALL_TOLERANCE = 1e-3
PLAN_TOLERANCE = 3e-2
#: The Hessian is raised where a working residual would exceed this multiple of the predictions.
MAX_WORKING_RESIDUAL = 1e4
#: Before a feasible point is known, a step may multiply the loss by this factor, or change each
#: prediction by this much.
MAX_LOSS_GROWTH, MAX_SAFE_CHANGE = 10.0, 6.0
#: The share of the objective by which two plans' feasible sets may differ.
PLAN_SLACK = 1e-3
MAX_HALVINGS = 40
#: The ratio between the possible units of a step's objective.
UNIT_RATIO = 8.0
#: The pilot keeps a design matrix of up to this size, and otherwise recomputes it in chunks.
MAX_DESIGN_ENTRIES = 2**22
MAX_PILOT_SAMPLES = 2**14
#: The pseudo-observations of a known dispersion, per sample.
DISPERSION_PRIOR_SHARE = 10.0


@dataclass(frozen=True)
class Newton:
    """The likelihood problems of one call.

    Attributes:
        dataset: Flattened.
        build_cost: The squared loss's cost, for a dataset and a ridge.
        solve: The fit of a cost, under a plan or a new one.
    """

    dataset: Dataset
    space: FeatureMap
    build_cost: Callable[[Dataset, Positive], Cost]
    solve: Callable[[Cost, Plan | None], Fit]

    def run(self, loss: Likelihood, ridge: Positive, plan: Plan | None) -> Fit:
        if self.space.coupled:
            raise UnsupportedError(f"{type(loss).__name__} needs a scalar kernel, not a field's.")
        targets, pilot = self._build_targets(loss), self
        # With a given ridge the pilot is only a starting point, for which a subsample serves.
        weights = self.dataset.weights
        shares_weights = weights is None or weights[:, 0].numel() == 1
        if (
            ridge.reference is not None
            and shares_weights
            and targets.y.shape[-1] > MAX_PILOT_SAMPLES
        ):
            pilot = replace(self, dataset=take_subsample(self.dataset, MAX_PILOT_SAMPLES))
        with torch.set_grad_enabled(torch.is_grad_enabled() and ridge.reference is None):
            pilot_targets = pilot._build_targets(loss) if pilot is not self else targets
            prediction, default_ridge = pilot._run_pilot(pilot_targets, self.dataset.x)
        fit, unit = self._iterate(targets, prediction.detach(), ridge(default_ridge), plan)

        summary = fit._get_summary()
        summary = replace(
            summary,
            objective=summary.objective * unit,
            ridge=summary.ridge * unit,
            lower_bound=DeferredBound(_scale_bound, (summary.lower_bound, unit.detach())),
        )
        counts, pearson = targets.estimate_dispersion(self._predict(fit))
        posterior = fit._posterior
        if isinstance(posterior, LivePosterior):
            posterior = replace(posterior, dispersion=(counts, pearson / unit.unsqueeze(-1)))
        return replace(fit, _summary=summary, _posterior=posterior, _likelihood=loss)

    def _iterate(
        self, targets: Targets, prediction: Tensor, ridge: Tensor, plan: Plan | None
    ) -> tuple[Fit, Tensor]:
        """The fit of the last step, and the unit `(B,)` of its objective."""
        penalty = previous_step = prediction.new_full((1,), torch.inf)
        for _ in range(MAX_NEWTON_STEPS):
            cost, unit, gradient, hessian = self._build_model(targets, prediction, ridge)
            fit = self.solve(cost, plan)
            with torch.no_grad():
                summary = fit._get_summary()
                change = (self._predict(fit) - prediction).where(summary.ok[:, None, None], 0)
                curvature = (hessian * change.square()).sum((1, 2))
                size = cost.target_scale.square() + 1e-12 * prediction.square().mean((1, 2)) + 1e-24
                step = (curvature / (hessian.sum((1, 2)) * size)).sqrt()
                has_stalled = (step < STALL_TOLERANCE) & (step > 0.9 * previous_step)
                if ((step < STEP_TOLERANCE) | has_stalled).all():
                    return fit, unit
                current_loss = targets.compute_loss(prediction).sum(1)
                model_loss = current_loss + (gradient * change).sum((1, 2)) + curvature / 2
                new_penalty = (summary.objective * unit - model_loss).where(summary.ok, 0)
                length = _search_line(targets, prediction, change, penalty, new_penalty)
                prediction = prediction + length[:, None, None] * change
                penalty = ((1 - length) * penalty).where(length < 1, 0) + length * new_penalty
                previous_step = step
                if plan is None and (step < PLAN_TOLERANCE).all():
                    plan = summary.plan
        raise SolverError(
            f"Newton's method did not converge in {MAX_NEWTON_STEPS} steps (relative step "
            f"{step.max():.1e}, tolerance {STEP_TOLERANCE}). Check that the loss is convex and "
            "that the constraints are on the scale of its link, or raise ridge=."
        )

    def _predict(self, fit: Fit) -> Tensor:
        predictor, mixture = fit._function.predictor, self.dataset.mixture
        values = predictor.expansion(
            self.dataset.x[..., : predictor.inputs], (0,) * predictor.inputs
        )
        return (values if mixture is None else (values * mixture).sum(-1, keepdim=True)).mT

    def _build_dataset(self, y: Tensor, weights: Tensor) -> Dataset:
        return replace(self.dataset, y=y.mT, weights=weights.mT, offset=None)

    def _build_targets(self, loss: Likelihood) -> Targets:
        data = self.dataset
        weights, offset = (None if t is None else t.mT for t in (data.weights, data.offset))
        return Targets.build(loss, data.y.mT, weights, offset)

    def _run_pilot(self, targets: Targets, query: Tensor) -> tuple[Tensor, Tensor]:
        """An unconstrained fit's values at `query`, and the ridge `(B,)` of its evidence."""
        space, x = self.space, self.dataset.x
        width = space.rank * targets.y.shape[:2].numel()
        design = space.design(x) if width * x.shape[1] <= MAX_DESIGN_ENTRIES else None
        counts, steps = targets.count_samples(), []
        prior_share = DISPERSION_PRIOR_SHARE * targets.binarity

        def predict(points: Tensor, coefficients: Tensor, centre: Tensor) -> Tensor:
            if design is not None and points is x:
                return (design @ coefficients).squeeze(-1) + centre
            parts = apply_in_chunks(lambda part: space.design(part) @ coefficients, width, points)
            return torch.cat(parts, -2).squeeze(-1) + centre

        def smooth(y: Tensor, weights: Tensor) -> Tensor:
            sample = Sample.of(self._build_dataset(y, weights), space.intercept, lambda t: t)
            gram, moment = sample.moments(space, design)
            # Pseudo-observations hold the dispersion of a binary y at one.
            target_variance = sample.target_variance + prior_share / weights.sum(-1).clamp_min(
                1e-300
            )
            count, typical_weight = counts * (1 + prior_share), sample.compute_typical_values()[0]
            ridge = compute_evidence_ridge(
                space, gram, moment, target_variance, count, typical_weight
            )[0]
            is_penalised = torch.arange(gram.shape[-1], device=gram.device) < space.rank
            precision = gram + torch.diag_embed(ridge[:, None, None] * is_penalised)
            fitted = torch.linalg.solve(precision, moment.unsqueeze(-1)), sample.centre[..., None]
            steps.append((fitted, space.variance * ridge * weights.sum(-1).mean(1)))
            return predict(x, *fitted)

        prediction = targets.run_fisher_scoring(smooth)
        fitted, ridge = steps[-1]
        if query is not x:
            lowest, highest = prediction.aminmax(dim=-1, keepdim=True)
            prediction = predict(query, *fitted).clamp(lowest, highest)
        return prediction, ridge

    def _build_model(
        self, targets: Targets, prediction: Tensor, ridge: Tensor
    ) -> tuple[Cost, Tensor, Tensor, Tensor]:
        """The loss's second-order expansion, its unit, and the weighted derivatives `(B, Q, N)`."""
        loss, weights = targets.loss, targets.weights
        gradient, hessian = loss.gradient_hessian(targets.add_offset(prediction), targets.y)
        if not (gradient.isfinite() & (hessian > -1e-12 * gradient.abs() - 1e-300)).all():
            raise SolverError(
                f"The derivatives of {type(loss).__name__} are not finite, or it is not convex, at "
                f"predictions from {prediction.min():.3g} to {prediction.max():.3g}. Constraints "
                "and offsets are on the scale of the link."
            )
        unit = targets.unit
        with torch.no_grad():
            span = 1 + prediction.amax(-1, True) - prediction.amin(-1, True)
            least = gradient.abs() / (MAX_WORKING_RESIDUAL * span) + 1e-15 * unit[:, None, None]
        hessian = hessian.detach().maximum(least)
        residuals, working_weights = -gradient / hessian, weights * hessian / 2
        # Constraints can hold a fit where the curvature is far above that at a constant. The factor
        # is piecewise constant, so that the ridge's floor does not follow the iterate.
        growth = (working_weights.sum(-1).mean(1) / unit).detach()
        unit = unit * UNIT_RATIO ** (growth.log() / math.log(UNIT_RATIO)).floor().clamp_min(0)
        dataset = self._build_dataset(prediction + residuals, working_weights)
        cost = self.build_cost(dataset, Positive("ridge", ridge / unit, learn=False, zero=True))

        # A squared loss has weights that sum to one; these do not.
        assert cost.squared is not None
        (gram, moment, target_variance), mass = (
            cost.squared,
            working_weights.sum(-1) / unit.unsqueeze(-1),
        )
        constant = targets.compute_loss(prediction) - (working_weights * residuals**2).sum(-1)
        gram, moment = gram * mass[..., None, None], moment * mass[..., None]
        cost = replace(
            cost,
            intercept_ridge=None if cost.intercept_ridge is None else cost.intercept_ridge / unit,
            squared=(gram, moment, target_variance * mass + constant / unit.unsqueeze(-1)),
            squared_proxy=(gram, moment, cost.ridge),
        )
        return cost, unit, weights * gradient, weights * hessian


def _scale_bound(source: tuple[Tensor | DeferredBound, Tensor]) -> Tensor:
    bound, unit = source
    return unit * (bound if isinstance(bound, Tensor) else bound())


def _search_line(
    targets: Targets, prediction: Tensor, change: Tensor, penalty: Tensor, new_penalty: Tensor
) -> Tensor:
    """Each problem's longest step `(B,)` of 1, 1/2, ... that does not raise its objective.

    The penalty is convex, so interpolating it gives an upper bound. It is infinite at the pilot,
    which need not be feasible.
    """
    current_loss = targets.compute_loss(prediction).sum(1)
    null_loss = targets.compute_loss(targets.compute_null_prediction()).sum(1)
    is_feasible = penalty.isfinite()
    penalty_change = (new_penalty - penalty).where(is_feasible, 0)
    slack = PLAN_SLACK * (current_loss + new_penalty).abs() + 1e-12 * null_loss.abs() + 1e-15
    limit = (current_loss + slack).where(
        is_feasible, MAX_LOSS_GROWTH * (current_loss + null_loss) + slack
    )
    length = torch.ones_like(new_penalty)
    for _ in range(MAX_HALVINGS):
        trial_loss = targets.compute_loss(prediction + length[:, None, None] * change).sum(1)
        is_accepted = trial_loss + length * penalty_change <= limit
        is_accepted |= ~is_feasible & (length * change.abs().amax((1, 2)) <= MAX_SAFE_CHANGE)
        if is_accepted.all():
            break
        length = length.where(is_accepted, length / 2)
    return length
