"""The candidate terms of a table model: their features, and the spectra of their priors."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor

from torchksos.features.basis import Basis
from torchksos.features.product import ProductBasis
from torchksos.features.spline import LevelBasis, SplineBasis

#: The variance of mode i falls like i to minus these powers: one bandwidth each, smooth to rough.
SPECTRAL_POWERS = (8, 4, 2)
#: The same power for a product of modes, in the product of their numbers.
INTERACTION_POWER = 3
#: The most cells of a spline, and the most levels of a category, within an interaction.
MAX_FACTOR_CELLS, MAX_FACTOR_LEVELS = 10, 8
#: The least distance between knots as a share of the range, by the highest constrained derivative.
MIN_KNOT_SPACINGS = (1e-11, 1e-11, 1e-8, 1e-4)

_MODE_GRID = np.linspace(0, 1, 257)
_LOG_SCALES = np.array([2, 5, 15, 50, 200, *np.logspace(3, 11, 9)])[:, None]


@dataclass(frozen=True)
class Term:
    """Features whose coefficients have independent priors with the variances `v @ spectra`.

    Attributes:
        spectra: `(C, r)`, one row for each variance component v.
    """

    basis: Basis
    inputs: tuple[int, ...]
    spectra: np.ndarray

    def evaluate(self, x: Tensor) -> Tensor:
        """The features `(N, r)` of samples `(N, d)`."""
        sections = self.basis.sections(x[None, :, self.inputs], (0,) * len(self.inputs), 0)[0]
        return sections if len(self.inputs) > 1 else sections @ self.basis.transform[0]

    def absorb_prior(self, prior: np.ndarray) -> tuple[Basis, float]:
        """A basis and a weight whose kernel is the prior with these variances `(r,)`."""
        if isinstance(self.basis, ProductBasis):
            return self.basis, float(prior[0])
        weight = float(prior.sum() if isinstance(self.basis, SplineBasis) else prior[0])
        scaled = self.basis.transform[0].numpy() * np.sqrt(prior / weight)
        vectors, values, _ = np.linalg.svd(scaled, full_matrices=False)
        transform = (vectors * values)[:, : max(1, np.sum(values > 1e-9 * values[0]))]
        if isinstance(self.basis, SplineBasis):
            return SplineBasis(self.basis.knots.numpy(), transform), weight
        return LevelBasis(transform), weight


@dataclass(frozen=True)
class Column:
    """One input's main effect, and its factor in interactions.

    Attributes:
        frequencies: For each feature of `factor`, how fast it varies, from 1 up.
    """

    term: Term
    factor: Basis
    frequencies: np.ndarray


@cache
def _get_modes() -> np.ndarray:
    """The line and the eigenfunctions of the curvature penalty on [0, 1], of mean square one."""
    differences = np.diff(np.eye(len(_MODE_GRID)), 2, axis=0)
    modes = np.linalg.eigh(differences.T @ differences)[1][:, 2:] * len(_MODE_GRID) ** 0.5
    return np.column_stack([(_MODE_GRID - 0.5) * 12**0.5, modes])


def _evaluate_modes(positions: np.ndarray, count: int) -> np.ndarray:
    return np.column_stack([np.interp(positions, _MODE_GRID, m) for m in _get_modes().T[:count]])


def _equalise(points: np.ndarray, samples: np.ndarray, rank_share: float) -> np.ndarray:
    """Positions in [0, 1] for points of [0, 1], under which the sorted samples are about uniform.

    They mix the ranks with the best of a family of logarithms, which keeps distances in the tails.
    """

    def apply_logarithms(t: np.ndarray) -> np.ndarray:
        left, right = (np.log1p(_LOG_SCALES * s) / np.log1p(_LOG_SCALES) for s in (t, 1 - t))
        return np.vstack([t, left, 1 - right])

    def compute_ranks(t: np.ndarray) -> np.ndarray:
        return (samples.searchsorted(t) + samples.searchsorted(t, "right")) / (2 * len(samples))

    quantiles = samples[np.linspace(0, len(samples) - 1, 201).astype(int)]
    nodes = np.unique(quantiles[::10])
    if len(nodes) < 2:
        return points
    errors = apply_logarithms(quantiles) - compute_ranks(quantiles)
    logarithm = apply_logarithms(points)[errors.var(1).argmin()]
    ranks = np.interp(points, nodes, compute_ranks(nodes))
    return (1 - rank_share) * logarithm + rank_share * (ranks - ranks.min()) / (np.ptp(ranks) or 1)


def _place_knots(samples: np.ndarray, cell_count: int, spacing: float) -> np.ndarray:
    """Knots on [0, 1] for sorted samples: at their distinct values if these are few."""
    knots = np.unique(np.concatenate([[0.0, 1.0], samples]))
    if 2 < len(knots) <= cell_count // 2 + 1:
        knots = np.interp(np.arange(2 * len(knots) - 1) / 2, np.arange(len(knots)), knots)
    elif len(knots) > cell_count + 1:
        knots = np.interp(np.linspace(0, 1, cell_count + 1), _equalise(knots, samples, 0.5), knots)
    inner = knots[1:-1]
    return np.concatenate(
        [[0], inner[(np.diff(knots)[:-1] > spacing) & (inner < 1 - spacing)], [1]]
    )


def build_number_column(
    values: np.ndarray, index: int, ends: tuple[float, float], cell_count: int, order: int
) -> Column:
    """Splines on `ends` that are smooth in the equalised position of x, and in x itself.

    Args:
        values: The column's samples.
        index: Its index among the inputs.
        order: The highest derivative that a constraint takes.
    """
    low, high = ends
    samples, degree = np.sort((values - low) / (high - low)), max(3, order + 1)
    spacing = max(MIN_KNOT_SPACINGS[min(order, 3)], 64 * math.ulp(max(-low, high)) / (high - low))
    knots = _place_knots(samples, cell_count, spacing)
    quantiles = torch.tensor(low + (high - low) * samples[:: math.ceil(len(samples) / 1000)])

    def build_spline(knots: np.ndarray, mode_count: int, plain_count: int) -> SplineBasis:
        # A spline follows its coefficients at these abscissae, and reproduces lines exactly.
        abscissae = (
            np.convolve(np.pad(knots, degree - 1, "edge"), np.ones(degree), "valid") / degree
        )
        abscissae = abscissae.clip(0, 1)
        # The ranks would put noise into a constrained curvature.
        positions = _equalise(abscissae, samples, 0.5 if order < 2 else 0.0)
        modes = [_evaluate_modes(abscissae, plain_count)] if plain_count else []
        modes += [_evaluate_modes(positions, mode_count)] if mode_count else []
        basis = SplineBasis(np.append(low + (high - low) * knots[:-1], high), np.hstack(modes))
        means = basis.factor(0, quantiles, 0).mean(0) @ basis.transform[0]
        return SplineBasis(basis.knots.numpy(), np.hstack(modes) - means.numpy())

    if len(knots) == 2:
        line = build_spline(knots, 0, 1)
        return Column(Term(line, (index,), np.ones((1, 1))), line, np.ones(1))
    numbers: np.ndarray = np.arange(1.0, len(knots) + degree - 1)
    spectra = np.zeros((2 + len(SPECTRAL_POWERS), 2 + len(numbers)))
    spectra[0, :2], spectra[1, 2] = (1, 2.0**-4), 1
    spectra[2:, 3:] = [(numbers[1:] / 2) ** -power for power in SPECTRAL_POWERS]
    term = Term(build_spline(knots, len(numbers), 2), (index,), spectra)

    coarse = np.append(knots[: -1 : math.ceil((len(knots) - 1) / MAX_FACTOR_CELLS)], 1)
    frequencies = numbers[: min(len(coarse) + 1, max(1, len(np.unique(samples)) - 1))]
    # Under a constraint on curvature, the factor's modes are those of x, which include the line.
    counts = (len(frequencies), 0) if order < 2 else (0, len(frequencies))
    factor = build_spline(coarse, *counts)
    transform = factor.transform[0].numpy() * frequencies ** (-INTERACTION_POWER / 2)
    return Column(term, SplineBasis(factor.knots.numpy(), transform), frequencies)


def build_category_column(codes: np.ndarray, index: int, level_count: int) -> Column:
    """Centred indicators. A level without samples has no feature, and so the average effect."""
    counts = np.bincount(codes.astype(int), minlength=level_count)
    observed = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
    # A basis needs a feature that is not zero, so a single level is not centred.
    means = counts[observed] / len(codes) if len(observed) > 1 else 0.0
    features = (np.eye(level_count)[:, observed] - means) * (counts > 0)[:, None]
    term = Term(LevelBasis(features), (index,), np.ones((1, len(observed))))
    factor = features[:, : 1 if len(observed) == 2 else MAX_FACTOR_LEVELS]
    frequencies = np.full(factor.shape[1], 1 if len(observed) <= 3 else 2)
    return Column(term, LevelBasis(factor * (2 if len(observed) == 2 else 1)), frequencies)


def build_interaction(
    columns: Sequence[Column], inputs: tuple[int, ...], max_frequency: int
) -> Term:
    """The products of the inputs' factors whose frequencies multiply to at most `max_frequency`."""
    frequencies = [columns[j].frequencies for j in inputs]
    limit = max(max_frequency, math.prod(own[0] for own in frequencies))
    indices = [
        index
        for index in itertools.product(*(range(len(own)) for own in frequencies))
        if math.prod(own[i] for own, i in zip(frequencies, index)) <= limit
    ]
    basis = ProductBasis([columns[j].factor for j in inputs], torch.tensor(indices))
    return Term(basis, inputs, np.ones((1, len(indices))))
