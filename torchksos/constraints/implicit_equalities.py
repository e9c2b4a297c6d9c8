"""Finding inequalities that together force an equality, and so admit no margin."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from torchksos.constraints.conditions import AffineConstraint

# The relative errors up to which the factors and the offsets of a combination cancel.
_RESIDUAL_TOLERANCE, _OFFSET_TOLERANCE = 1e-12, 1e-15

#: The factors of an expression's terms, by their derivative and output.
_Factors = dict[tuple[Any, int], float]
_Scalar = tuple[AffineConstraint, Any, _Factors]


def find_opposed(conditions: Sequence[AffineConstraint]) -> list[AffineConstraint]:
    """The constraints with an entry whose terms each occur in another one with opposite sign."""
    scalars = [scalar for condition in conditions for scalar in _iterate_scalars(condition)]
    while True:
        signs = {(key, c > 0) for *_, factors in scalars for key, c in factors.items()}
        matches = [s for s in scalars if all((key, c < 0) in signs for key, c in s[2].items())]
        if len(matches) == len(scalars):
            return list({id(condition): condition for condition, *_ in matches}.values())
        scalars = matches


def find_cancelling_groups(
    condition: AffineConstraint, others: Sequence[AffineConstraint]
) -> Iterator[list[AffineConstraint]]:
    """Groups of the others, a positive combination of which is minus the condition.

    Where they all hold, each is an equality, in some problem of the batch at least.
    """
    from scipy.optimize import nnls

    candidates = [
        scalar for other in others if other is not condition for scalar in _iterate_scalars(other)
    ]
    for _, offset, factors in _iterate_scalars(condition):
        # One combination is found at a time, and another may have the offset that cancels.
        singletons = [[scalar] for scalar in candidates if scalar[2].keys() == factors.keys()]
        for group in singletons + [candidates] * (len(candidates) > len(singletons)):
            keys = list(dict.fromkeys(itertools.chain(factors, *(f for *_, f in group))))
            matrix = np.array([[f.get(key, 0.0) for *_, f in group] for key in keys])
            target = np.array([-factors.get(key, 0.0) for key in keys])
            weights, residual = nnls(matrix, target)
            if residual > _RESIDUAL_TOLERANCE * np.abs(target).max():
                continue
            used = [(w, scalar) for w, scalar in zip(weights.tolist(), group) if w > 0]
            total = offset + sum(w * constant for w, (_, constant, _) in used)
            if torch.as_tensor(abs(total) < _OFFSET_TOLERANCE * abs(offset) + 1e-300).any():
                yield [other for _, (other, _, _) in used]


def _iterate_scalars(condition: AffineConstraint) -> Iterator[_Scalar]:
    """The offsets and factors of its entries that cannot be negative, if those are constants."""
    pairs = itertools.combinations_with_replacement(range(condition.size), 2)
    for (row, column), entry in zip(pairs, condition.entries):
        has_constant_factors = all(isinstance(term.coefficient, float) for term in entry.terms)
        if row == column and has_constant_factors and not callable(entry.offset):
            factors: _Factors = {}
            for term in entry.terms:
                key = (term.order, term.output)
                factors[key] = factors.get(key, 0.0) + term.coefficient
            yield condition, entry.offset, factors
