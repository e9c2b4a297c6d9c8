"""Which interactions the constraints allow, and which of these the residuals suggest."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from torchksos.constraints.conditions import AffineConstraint
from torchksos.tuning.terms import Column

#: The most pairs that are fitted, and the fewest samples for which any is.
MAX_PAIRS, MIN_SAMPLES = 20, 30
#: How many features of each factor the screening reads.
SCREENED_FEATURES = 3

type Group = tuple[int, ...]


@dataclass(frozen=True)
class Structure:
    """What the constraints ask of the terms.

    Attributes:
        orders: Per input, the highest total order of a derivative that involves it.
        mixed_groups: The inputs of each mixed derivative.
        required_groups: Those without which a constraint would be vacuous.
        allows_overlap: Whether each inequality reads derivatives along the same input, for which
            the covering of overlapping pairs is exact.
        is_monotone: Whether all constraints survive an increasing function of the fit.
    """

    orders: tuple[int, ...]
    mixed_groups: frozenset[Group]
    required_groups: frozenset[Group]
    allows_overlap: bool
    is_monotone: bool

    @classmethod
    def analyse(cls, conditions: Sequence[AffineConstraint], input_count: int) -> "Structure":
        orders, mixed, required = [0] * input_count, set(), set()
        allows_overlap = is_monotone = True
        for condition in conditions:
            read = [term.order for term in condition.terms if term.order is not None]
            groups = {tuple(j for j, count in enumerate(order) if count) for order in read}
            for order in read:
                orders = [max(old, sum(order) * bool(count)) for old, count in zip(orders, order)]
            mixed |= {group for group in groups if len(group) > 1}
            if all(len(group) > 1 for group in groups):
                required |= groups
            if condition.points is None and condition.size == 1:
                allows_overlap &= len(groups) == 1 and () not in groups
            offset = condition.entries[0].offset
            is_homogeneous = isinstance(offset, float) and offset == 0
            is_monotone &= is_homogeneous and len(read) == len(condition.terms)
            is_monotone &= all(sum(order) == 1 for order in read)
        return cls(
            tuple(orders), frozenset(mixed), frozenset(required), allows_overlap, is_monotone
        )

    def allows_pair(self, pair: Group, selected: Sequence[Group]) -> bool:
        """Outside the domain, no extension of a pair keeps a curvature along one of its inputs."""
        is_curved = any(self.orders[j] > 1 for j in pair)
        if pair in selected or (is_curved and pair not in self.mixed_groups):
            return False
        overlaps = any(set(pair) & set(group) for group in selected)
        return not overlaps or (self.allows_overlap and not is_curved)


def screen_pairs(
    columns: Sequence[Column],
    x: Tensor,
    residuals: np.ndarray,
    structure: Structure,
    selected: Sequence[Group],
) -> list[Group]:
    """Further pairs by falling score statistic, for weighted residuals `(N, Q)`."""
    if len(x) < MIN_SAMPLES:
        return []
    factors = [
        (column.factor.factor(0, x[:, j], 0) @ column.factor.transform[0, :, :SCREENED_FEATURES])
        for j, column in enumerate(columns)
    ]
    features = np.hstack([(factor - factor.mean(0)).numpy() for factor in factors])
    starts = np.cumsum([0, *(factor.shape[1] for factor in factors[:-1])])
    products = sum(np.square((features.T * residual) @ features) for residual in residuals.T)
    observed = np.add.reduceat(np.add.reduceat(products, starts), starts, 1)
    norms = np.add.reduceat(np.square(features), starts, 1)
    # A constant column has no score.
    expected = (norms.T * np.square(residuals).sum(1)) @ norms
    scores = observed / (expected + 1e-12 * expected.max() + 1e-300)
    candidates = itertools.combinations(range(len(columns)), 2)
    pairs: list[Group] = []
    for pair in sorted(candidates, key=lambda pair: -scores[pair]):
        if len(pairs) == MAX_PAIRS or scores[pair] < 1e-6:
            break
        if structure.allows_pair(pair, [*selected, *pairs]):
            pairs.append(pair)
    return pairs
