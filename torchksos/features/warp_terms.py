"""Candidate warps of one input, from the distribution of its values."""

import math
from typing import NamedTuple

import numpy as np

#: Arctangents whose scales have this ratio sum to a logarithm, with a ripple of 0.6 % in slope.
LOG_SCALE_RATIO = 4.5
#: The smallest scale, as a share of the range.
MIN_SCALE = 1e-10
#: The number of arctangents that approximate the ranks.
RANK_TERM_COUNT = 8


class WarpTerms(NamedTuple):
    """`slope · x + Σ_k atan((x - centres_k) / scales_k)`."""

    centres: np.ndarray
    scales: np.ndarray
    slope: float

    def evaluate(self, unit: np.ndarray) -> np.ndarray:
        """The warp at points of the unit interval, rescaled to map that interval onto itself."""
        x = np.concatenate([unit, (0.0, 1.0)])
        u = np.arctan((x - self.centres[:, None]) / self.scales[:, None]).sum(0) + self.slope * x
        return (u[:-2] - u[-2]) / (u[-1] - u[-2])

    def measure_unevenness(self, sorted_unit: np.ndarray) -> float:
        return measure_unevenness(self.evaluate(sorted_unit))

    def rescale(self, lower: float, width: float) -> "WarpTerms":
        """The same warp of `lower + width · x`."""
        return WarpTerms(lower + width * self.centres, width * self.scales, self.slope / width)


def measure_unevenness(sorted_unit: np.ndarray) -> float:
    """The largest distance of sorted values from an even grid on the unit interval."""
    return np.abs(sorted_unit - np.arange(len(sorted_unit)) / (len(sorted_unit) - 1)).max()


def propose_terms(values: np.ndarray) -> list[WarpTerms]:
    """Warps that even out sorted distinct values of the unit interval, the smoothest first.

    They are a mild and a full logarithm for skewed values, one arctangent for outliers, and
    smoothed ranks for clusters.
    """
    count = len(values)
    median = (values[count // 2] + values[(count - 1) // 2]) / 2
    distance = min(median, 1 - median, 0.4)
    # `log(x + shift)` maps the median to the middle of the interval.
    shift = max(distance**2 / (1 - 2 * distance), MIN_SCALE)
    logarithms = [_build_logarithm(s, median > 0.5) for s in (math.sqrt(shift), shift)]

    spread = max(values[count * 9 // 10] - values[count // 10], MIN_SCALE)
    arctangent = WarpTerms(np.array([median]), np.array([0.75 * spread]), 0.25)

    term_count = min(RANK_TERM_COUNT, count)
    centres = values[(2 * np.arange(term_count) + 1) * count // (2 * term_count)]
    gaps = np.concatenate([[np.inf], centres[1:] - centres[:-1], [np.inf]])
    scales = np.maximum(3 * np.minimum(gaps[1:], gaps[:-1]), MIN_SCALE)
    return [*logarithms, arctangent, WarpTerms(centres, scales, 0.25 * term_count)]


def _build_logarithm(shift: float, mirrored: bool) -> WarpTerms:
    """Approximately `log(x + shift)`, or `-log(1 + shift - x)`."""
    count = math.ceil(math.log(1 + 1 / shift, LOG_SCALE_RATIO)) + 3
    scales = shift * LOG_SCALE_RATIO ** np.arange(-1.0, count - 1)
    centres = np.full(count, 1 + shift if mirrored else -shift)
    # The terms of larger scales are linear on the interval.
    return WarpTerms(centres, scales, 1 / ((LOG_SCALE_RATIO - 1) * scales[-1]))
