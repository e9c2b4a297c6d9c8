"""The search for a table model's terms and variances, on a subsample and without constraints."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from torchksos.tuning.evidence import Posterior, Statistics, maximise_evidence
from torchksos.tuning.interactions import Group, Structure, screen_pairs
from torchksos.tuning.link import Smoother, transform_targets
from torchksos.tuning.responses import Response
from torchksos.tuning.terms import Column, Term, build_interaction

#: Fixed-point steps for a quadratic loss, and per linearisation of another loss.
STEP_COUNT, STEPS_PER_ROUND = 10, 3
#: Linearisations stop when the predictions change by this share of the noise, or at this count.
ROUND_TOLERANCE, MAX_ROUNDS = 0.02, 10
#: The least gain in log evidence for which a pair is kept.
MIN_LOG_BAYES_FACTOR = 0.5
#: Limits on the product of an interaction's frequencies, of which the largest affordable is used.
MAX_FREQUENCIES = (6, 12, 24)
#: The most features of all interactions, for few samples and for `LARGE_SAMPLE_COUNT` or more.
INTERACTION_BUDGETS, LARGE_SAMPLE_COUNT = (150, 550), 5000
#: The most samples whose leave-one-out errors are computed.
MAX_SCORED_SAMPLES = 3000
#: A link is charged this many degrees of freedom, which covers its selection too.
LINK_PENALTY = 8


def build_design(terms: Sequence[Term], x: Tensor) -> np.ndarray:
    return torch.cat([term.evaluate(x) for term in terms], 1).numpy()


@dataclass(frozen=True)
class Candidate:
    """A model, with the features `(N, r)` and the working targets and weights of its last step."""

    posterior: Posterior
    design: np.ndarray
    targets: np.ndarray
    weights: np.ndarray

    def predict(self) -> np.ndarray:
        return self.posterior.predict(self.design)

    def score_targets(self, y: np.ndarray, has_link: bool) -> list[float]:
        """For each column of the targets, the leave-one-out squared error in y `(N, 1)`."""
        scored = slice(None, None, math.ceil(len(y) / MAX_SCORED_SAMPLES))
        design, targets, weights = self.design[scored], self.targets[scored], self.weights[scored]
        fitted, y = self.posterior.predict(design), y[scored]
        leverages = self.posterior.compute_leverages(design, weights)
        left_out = targets - (targets - fitted) / (1 - leverages[:, None])
        if not has_link:
            return (weights @ np.square(y - left_out)).tolist()
        # Left-out predictions depend on their own y, so the link is not fitted to them.
        errors = (
            y - Smoother(own[:, None], y, weights).evaluate(points)
            for own, points in zip(fitted.T, left_out.T)
        )
        penalty = 1 + 2 * LINK_PENALTY / len(y)
        return [penalty * float(weights @ np.square(error)[:, 0]) for error in errors]


@dataclass(frozen=True)
class TableSearch:
    """Fits candidate models to the samples x `(N, d)`.

    Attributes:
        groups: The interactions that every model has.
        screens_pairs: Whether further pairs are searched for.
        report: Called with the name of each stage.
    """

    x: Tensor
    columns: Sequence[Column]
    structure: Structure
    groups: Sequence[Group]
    screens_pairs: bool
    report: Callable[[str], None]

    def fit_terms(
        self, terms: Sequence[Term], design: np.ndarray, response: Response, start: Candidate | None
    ) -> Candidate:
        step_count = STEP_COUNT if response.is_quadratic else STEPS_PER_ROUND
        prediction = start.predict() if start else None
        for _ in range(MAX_ROUNDS):
            targets, weights = response.linearise(prediction)
            statistics = Statistics.compute(design, targets, weights)
            posterior = maximise_evidence(
                terms,
                statistics,
                step_count,
                start.posterior if start else None,
                response.noise_bounds,
            )
            start, previous = Candidate(posterior, design, targets, weights), prediction
            prediction = start.predict()
            change = np.inf if previous is None else weights @ (prediction - previous)[:, 0] ** 2
            if response.is_quadratic or change < ROUND_TOLERANCE**2 * len(design) * posterior.noise:
                break
        assert start is not None
        return start

    def fit_main_effects(self, response: Response) -> Candidate:
        self.report("main effects")
        terms = [column.term for column in self.columns]
        return self.fit_terms(terms, build_design(terms, self.x), response, None)

    def add_interactions(self, additive: Candidate, response: Response) -> Candidate:
        """Fit the screened pairs together, then drop those that the evidence does not support."""
        groups = list(self.groups)
        if self.screens_pairs:
            residuals = (additive.targets - additive.predict()) * additive.weights[:, None]
            groups += screen_pairs(self.columns, self.x, residuals, self.structure, self.groups)
        if not groups:
            return additive
        self.report("interactions")
        interactions: list[Term] = []
        for max_frequency in MAX_FREQUENCIES:
            larger = [build_interaction(self.columns, group, max_frequency) for group in groups]
            size = sum(term.spectra.shape[1] for term in larger)
            if interactions and size > INTERACTION_BUDGETS[len(self.x) >= LARGE_SAMPLE_COUNT]:
                break
            interactions = larger
        terms = [*additive.posterior.terms, *interactions]
        design = np.hstack([additive.design, build_design(interactions, self.x)])
        full = self.fit_terms(terms, design, response, additive)

        posterior, required_count = full.posterior, len(self.columns) + len(self.groups)
        kept = [
            index < required_count or posterior.compute_log_bayes_factor(own) > MIN_LOG_BAYES_FACTOR
            for index, own in enumerate(posterior.slices)
        ]
        mask = np.repeat(kept, [term.spectra.shape[1] for term in terms])
        terms = [term for term, is_kept in zip(terms, kept) if is_kept]
        statistics = posterior.statistics.select(mask)
        posterior = maximise_evidence(terms, statistics, 2, posterior, response.noise_bounds)
        return replace(full, posterior=posterior, design=design[:, mask])

    def find_link(
        self, additive: Candidate, plain: Candidate, response: Response
    ) -> tuple[Candidate, Smoother] | None:
        """A model of a transformed target and its link, if it predicts y better than `plain`."""
        self.report("link")
        y, weights, posterior = additive.targets, additive.weights, additive.posterior

        # The candidates are screened with the additive model's variances, and so its factorisation.
        targets = transform_targets(y)
        means = weights @ targets / weights.sum()
        moment = additive.design.T @ ((targets - means) * weights[:, None])
        screening = replace(
            posterior,
            statistics=replace(posterior.statistics, target_means=means),
            coefficients=posterior.root.T @ (posterior.root @ moment) / posterior.noise,
        )
        scores = replace(additive, posterior=screening, targets=targets).score_targets(y, True)
        if min(scores) >= additive.score_targets(y, has_link=False)[0]:
            return None
        response = replace(response, y=targets[:, [np.argmin(scores)]])
        model = self.fit_terms(posterior.terms, additive.design, response, None)
        model = self.add_interactions(model, response)
        if model.score_targets(y, has_link=True) >= plain.score_targets(y, has_link=False):
            return None
        return model, Smoother(model.predict(), y, weights)
