"""An inequality's sum of squares, with the quantities of Aubin-Frankowski and Rudi's Theorem 3."""

import itertools
import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchksos.constraints.coefficients import Coefficient, Varying
from torchksos.constraints.conditions import AffineConstraint
from torchksos.domains.box import Box
from torchksos.errors import UnsupportedError
from torchksos.features.feature_map import FeatureMap
from torchksos.kernels.base import Order
from torchksos.sum_of_squares import SumOfSquares

# The suprema are taken over this many points of the region.
_DISTANCE_POINTS, _DERIVATIVE_POINTS = 2**16, 2**10


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class InequalitySquares(SumOfSquares):
    """The sum of squares that an inequality, less the margin, equals at its points.

    Attributes:
        name: The constraint that the inequality belongs to.
        points: `(M, d)`, all points of the inequality. The `centres` are some of them.
        _weight_norm: `(B,)`, ‖w‖ of each problem of the call.
        _intercept: `(B, Q)`, likewise.
        _index: The problems that `operator` belongs to, in the shape of its leading axes.
    """

    name: str
    points: Tensor
    _space: FeatureMap
    _domain: Box
    _condition: AffineConstraint
    _weight_norm: Tensor
    _intercept: Tensor
    _index: Tensor

    def select(self, index: Tensor) -> "InequalitySquares":
        """The functions of some problems, by their indices along the operator's first axis."""
        return replace(self, operator=self.operator[index], _index=self._index[index])

    @property
    def fill_distance(self) -> float:
        """h, the farthest that the region gets from the points, measured on a fine grid."""
        from scipy.spatial import KDTree

        region = self._condition.get_region(self._domain)
        tree = KDTree(self.points.detach().cpu().numpy())
        return float(tree.query(region.points(_DISTANCE_POINTS).numpy())[0].max())

    @torch.no_grad()
    def sigma(self, smoothness: int = 1) -> Tensor:
        """Theorem 3's σ for each problem: how far below the margin the inequality can fall.

        With s = 1 it is `(C₁ ‖f‖ + |d|₁) h`. With s ≥ 2 it is
        `C₀ (Cₛ ‖f‖ + |d|ₛ + 2ˢ D² tr A) hˢ`, which assumes a region made of balls of radius
        `18 (s - 1)² h` or more. The suprema come from a grid, so this is an estimate; the proof
        is `fit.certify()`.
        """
        space, inputs = self._space, self.points.shape[-1]
        if smoothness != int(smoothness) or not 1 <= smoothness <= 4:
            raise ValueError(f"smoothness must be 1, 2, 3 or 4, not {smoothness}.")
        if self.size > 1:
            raise UnsupportedError("Theorem 3 covers scalar inequalities: use fit.certify().")
        highest = max(sum(term.order or ()) for term in self._condition.terms)
        needs = [(summand.basis.smoothness, highest + smoothness) for summand in space.summands]
        needs += [(self.kernel.smoothness, smoothness)] * (smoothness > 1)
        if any(has is not None and has < needed for has, needed in needs):
            raise UnsupportedError(
                f"σ of {self.name} at smoothness {smoothness} needs smoother kernels."
            )
        orders = itertools.product(range(smoothness + 1), repeat=inputs)
        lower_orders = [order for order in orders if sum(order) <= smoothness]
        sizes = [self._estimate_derivatives(o) for o in lower_orders if sum(o) == smoothness]
        slope, offset = (torch.stack(found).amax(0) for found in zip(*sizes))
        total = (slope * self._weight_norm + offset)[self._index]
        if smoothness == 1:
            return total * self.fill_distance
        low, high = self.points.new_tensor([self._domain.low, self._domain.high])
        bounds = [self.kernel.bound(order, low, high) for order in lower_orders]
        total = total + 2**smoothness * torch.stack(bounds).max().square() * self.trace
        constant = 3 * (18 * inputs * (smoothness - 1) ** 2) ** smoothness
        return constant / math.factorial(smoothness) * total * self.fill_distance**smoothness

    def _estimate_derivatives(self, order: Order) -> tuple[Tensor, Tensor]:
        """`(B,)` each: the largest derivative of the rows on w, and of all that remains."""
        space, domain, entry = self._space, self._domain, self._condition.entries[0]
        x = self._condition.get_region(domain).points(_DERIVATIVE_POINTS).to(self.points)
        # Differences serve any coefficient function. They look inwards, where it is defined.
        step = 1e-12 ** (1 / (sum(order) + 1)) * x.new_tensor(space.lengths(domain))
        steps = torch.where(2 * x < (domain.lower + domain.upper).to(x), step, -step)
        volume = (step ** x.new_tensor(order)).prod()
        rows: dict[tuple[int, int], Tensor] = {}
        rest = x.new_zeros(len(self._intercept), 1)
        for counts in itertools.product(*(range(count + 1) for count in order)):
            weight = (-1) ** sum(counts) * math.prod(map(math.comb, order, counts)) / volume
            moved = (x + steps * x.new_tensor(counts))[None]
            rest = rest + weight * _evaluate_coefficient(entry.offset, moved)
            for term in entry.terms:
                factor = weight * _evaluate_coefficient(term.coefficient, moved)
                if not any(term.order or ()):
                    rest = rest + factor * self._intercept[:, term.output, None]
                for index, summand in enumerate(space.summands if term.order else ()):
                    if own_order := summand.own_order(term.order):
                        sections = summand.basis.sections(
                            summand.own(moved), own_order, term.output
                        )
                        features = sections @ (summand.basis.transform * summand.gain)
                        key = (space.latent(term.output), index)
                        rows[key] = rows.get(key, 0) + factor.unsqueeze(-1) * features
        squares = sum((part.square().sum(-1) for part in rows.values()), rest.new_zeros(1, 1))
        return squares.amax(1).sqrt(), rest.abs().amax(1)


def _evaluate_coefficient(coefficient: Coefficient, x: Tensor) -> Tensor | float:
    return coefficient(x) if isinstance(coefficient, Varying) else coefficient
