"""Choosing each input's bandwidth and warp by the Gaussian-process evidence.

It runs in NumPy on tabulated features, so a call dispatches almost no torch operation. The choice
is discrete: away from a switch it is constant in y, and gradients need not pass through it.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from torchksos.features.warp_terms import WarpTerms, measure_unevenness, propose_terms
from torchksos.objectives.evidence import Evidence, fit_additive

#: The gains in twice the log evidence that a narrower bandwidth, and a warp alone, need to replace
#: the start. Few distinct values cannot give much evidence, so a warp then needs half their number.
NARROWING_THRESHOLD = 20.0
WARP_THRESHOLD = 12.0
#: Under a warp, the starting bandwidth is also tried at this multiple.
WIDE_FACTOR = 4.0
#: Fewer samples say nothing about how the noise varies.
MIN_VARIANCE_SAMPLES = 30
#: A gain per sample, that of a quarter of the residual variance, which needs no further check.
DECISIVE_GAIN = math.log(4)
#: The further gain that each halving of the bandwidth, or a less smooth warp, needs.
COMPLEXITY_PENALTY = 4.0
#: Inputs whose distinct values are within this distance of an even grid are never warped.
MIN_UNEVENNESS = 0.2
MIN_DISTINCT_VALUES = 4
#: The least value of one minus a leverage.
MIN_COMPLEMENT = 0.05


class Candidates(NamedTuple):
    """What may be chosen for one input.

    Attributes:
        share: The starting bandwidth, as a share of the range.
        max_halvings: How often it may be halved. If more than once, a warp may also widen it.
        learned_factor: What training has multiplied the starting bandwidth by.
    """

    share: float
    max_halvings: int
    warpable: bool
    learned_factor: float = 1.0


class Choice(NamedTuple):
    """A factor on the starting bandwidth, and a warp of the unit interval."""

    factor: float = 1.0
    terms: WarpTerms | None = None


def spread_evenly(unit: np.ndarray) -> np.ndarray:
    """One input under its smoothed ranks, if it is uneven. That suits a pilot fit of any shape."""
    values = np.unique(unit)
    if len(values) < MIN_DISTINCT_VALUES or measure_unevenness(values) <= MIN_UNEVENNESS:
        return unit
    return propose_terms(values)[-1].evaluate(unit)


def select_defaults(
    unit: np.ndarray, evidence: Evidence, candidates: Sequence[Candidates]
) -> list[Choice]:
    """The choice for each of the inputs `(d, N)`, which lie on the unit interval.

    Several inputs are scored in turn, on the partial residuals of an additive fit.
    """
    if len(unit) == 1:
        return [_select_input(evidence, unit[0], candidates[0])]

    shares = [own.share for own in candidates]
    effects = [
        coefficients @ evidence.compute_features(x, share).mT
        for coefficients, x, share in zip(fit_additive(unit, evidence, shares), unit, shares)
    ]
    residuals, choices = evidence.targets - sum(effects), []
    for x, own, effect in zip(unit, candidates, effects):
        evidence = replace(evidence, targets=residuals + effect)
        choices.append(choice := _select_input(evidence, x, own))
        if choice.terms is not None or choice.factor != 1:
            warped = x if choice.terms is None else choice.terms.evaluate(x)
            fitted = evidence.compute_fit(warped, own.share * choice.factor)[0]
            residuals = evidence.targets - fitted
    return choices


def _select_input(evidence: Evidence, unit: np.ndarray, candidates: Candidates) -> Choice:
    """The best warp, then its best bandwidth, if they clearly beat the start."""

    def score(points: np.ndarray, factor: float) -> np.ndarray:
        features = evidence.compute_features(points, candidates.share * factor)
        return evidence.compute_deviance(features)[0]

    order = unit.argsort()
    values = unit[order]
    values = values if (values[1:] > values[:-1]).all() else np.unique(values)
    if len(values) < MIN_DISTINCT_VALUES:
        return Choice()
    is_uneven = candidates.warpable and measure_unevenness(values) > MIN_UNEVENNESS
    # The data cannot identify a bandwidth below the mean gap between their distinct values.
    narrower = [0.5**k for k in range(1, candidates.max_halvings + 1)]
    narrower = [factor for factor in narrower if candidates.share * factor * (len(values) - 1) >= 1]
    if not (is_uneven or narrower and evidence.shows_lack_of_fit(unit, order, candidates.share)):
        return Choice()

    choice, points = Choice(), unit
    if is_uneven:
        warps = [None, *propose_terms(values)]
        warped = np.array([unit if terms is None else terms.evaluate(unit) for terms in warps])
        factors = (1.0, WIDE_FACTOR) if candidates.max_halvings > 1 else (1.0,)
        deviances = np.array([score(warped, factor) for factor in factors])
        deviances[:, -1] += COMPLEXITY_PENALTY
        # Without a warp the bandwidth is never widened, and widening alone earns a warp nothing.
        start, best = deviances[:, 0].min(), deviances[0, 0]
        row, index = np.unravel_index(deviances.argmin(), deviances.shape)
        if index:
            choice, points, best = (
                Choice(factors[row], warps[index]),
                warped[index],
                deviances.min(),
            )
    else:
        start = best = score(unit, 1.0)
    for factor in narrower if choice.factor == 1 else ():
        if (deviance := score(points, factor)) + COMPLEXITY_PENALTY < best:
            best, choice = deviance, choice._replace(factor=factor)
        elif choice.factor < 1 or best < evidence.estimate_noise_deviance(order):
            break

    threshold = NARROWING_THRESHOLD if choice.factor < 1 else min(WARP_THRESHOLD, len(values) / 2)
    # A bandwidth that training has already narrowed enough is not narrowed a second time.
    half_octaves = min(round(-2 * math.log2(candidates.learned_factor)), 2 * len(narrower))
    if start - best >= threshold and half_octaves > 0:
        start = min(start, score(unit, 0.5 ** (half_octaves / 2)))
    if start - best < threshold:
        return Choice()
    count = evidence.counts.max()
    needs_check = evidence.variances is None and count >= MIN_VARIANCE_SAMPLES
    if needs_check and start - best < DECISIVE_GAIN * count:
        default = evidence.compute_fit(unit, candidates.share)[0]
        fitted, leverages = evidence.compute_fit(points, candidates.share * choice.factor)
        residuals = (evidence.targets - fitted) / np.maximum(1 - leverages, MIN_COMPLEMENT)
        if start - best < threshold * _compute_variance_inflation(fitted - default, residuals):
            return Choice()
    # Binding constraints need more flexibility than the unconstrained evidence shows.
    if choice.factor >= 1 and candidates.max_halvings > 1:
        slack = COMPLEXITY_PENALTY * (choice.factor > 1)
        choice = choice._replace(factor=2.0) if score(points, 2.0) < best + slack else choice
    return choice


def _compute_variance_inflation(changes: np.ndarray, residuals: np.ndarray) -> float:
    """The leave-one-out variance where two fits differ, relative to that of all samples.

    The evidence assumes equal variances, so it overstates a gain in a noisy region by this factor.
    """
    local = np.vecdot(changes**2, residuals**2).sum()
    return local / (np.vecdot(changes, changes) * (residuals**2).mean(-1) + 1e-300).sum()
