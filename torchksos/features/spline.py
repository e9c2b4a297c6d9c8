"""Finite bases of one column of a table: splines of a number, and indicators of a category."""

import math

import numpy as np
import torch
from torch import Tensor

from torchksos.features.basis import Basis, build_basis
from torchksos.features.centres import Sites
from torchksos.kernels.base import Order

#: A point that rounding puts this share of the range beyond an end keeps the end's derivatives.
END_TOLERANCE = 1e-7


class SplineBasis(Basis):
    """Linear combinations of B-splines, constant beyond the first and the last knot.

    They are polynomials between the knots, so a covering of at least their degree has no margin.

    Args:
        knots: `(K + 1,)`, strictly increasing.
        transform: `(K + degree, r)`, the B-spline coefficients of each feature.
    """

    separable = True
    bounded_order = math.inf
    knots: Tensor
    #: `(K, degree + 1, degree + 1)`: per cell, power of the position in the cell, and B-spline.
    pieces: Tensor

    def __init__(self, knots: np.ndarray, transform: np.ndarray) -> None:
        super().__init__()
        degree = len(transform) - len(knots) + 1
        self.name, self.smoothness, self.useful_degree = "Spline", degree - 1, degree
        self.lengths = (float(knots[-1] - knots[0]),)
        # B-splines are non-negative and sum to one.
        self.variance = float(np.square(transform).sum(1).max())
        self.register_buffer("knots", torch.tensor(knots))
        self.register_buffer("pieces", torch.tensor(_compute_pieces(knots, degree)))
        self.register_buffer("transform", torch.tensor(transform)[None])

    def _differentiate(self, order: int) -> Tensor:
        """`pieces` of the derivative with respect to x."""
        size = self.pieces.shape[1]
        if not order:
            return self.pieces
        if order >= size:
            return torch.zeros_like(self.pieces[:, :1])
        factors = self.pieces.new_tensor([math.perm(power, order) for power in range(order, size)])
        return self.pieces[:, order:] * factors[:, None] / self.knots.diff()[:, None, None] ** order

    def factor(self, axis: int, x: Tensor, order: int) -> Tensor:
        knots, pieces = self.knots, self._differentiate(order)
        clamped = x.clamp(knots[0], knots[-1]).reshape(-1)
        cell = torch.bucketize(clamped.detach(), knots[1:-1], right=True)
        position = (clamped - knots.index_select(0, cell)) / knots.diff().index_select(0, cell)
        *coefficients, values = pieces.index_select(0, cell).unbind(1)
        for coefficient in reversed(coefficients):
            values = torch.addcmul(coefficient, values, position[:, None])
        if order:
            tolerance = END_TOLERANCE * (knots[-1] - knots[0]) + 1e-15 * clamped.abs()
            values = values * ((clamped - x.reshape(-1)).abs() <= tolerance)[:, None]
        index = cell[:, None] + torch.arange(pieces.shape[2], device=x.device)
        count = len(pieces) + pieces.shape[2] - 1
        return (
            values.new_zeros(values.shape[0], count)
            .scatter_(1, index, values)
            .view(*x.shape, count)
        )

    def sections(self, x: Tensor, order: Order, channel: int) -> Tensor:
        return self.factor(0, x[..., 0], order[0])

    def bound(self, order: Order, channel: int, lower: Tensor, upper: Tensor) -> Tensor:
        pieces = self._differentiate(order[0])
        local = self.transform[0].unfold(0, pieces.shape[2], 1).mT
        per_cell = (pieces @ local).norm(dim=-1).sum(-1)
        overlaps = (self.knots[:-1] <= upper) & (self.knots[1:] >= lower)
        return (per_cell * overlaps).amax(-1)

    def modulus(self, order: Order, channel: int, lower: Tensor, upper: Tensor) -> Tensor:
        return self.bound((order[0] + 1,), channel, lower, upper) * (upper - lower)[..., 0] / 2

    def kinks(self, axis: int = 0) -> Tensor:
        return self.knots[None]


def _compute_pieces(knots: np.ndarray, degree: int) -> np.ndarray:
    """The Cox–de Boor recursion on polynomial coefficients, for all cells at once."""
    padded, cells = np.pad(knots, degree, "edge"), np.arange(len(knots) - 1)[:, None]
    starts, widths = knots[cells], np.diff(knots)[cells]
    pieces = np.zeros((len(cells), degree + 1, degree + 1))
    pieces[:, 0, 0] = 1
    for count in range(1, degree + 1):
        right = cells + degree + 1 + np.arange(count)
        left_knots, spans = padded[right - count], padded[right] - padded[right - count]
        previous = pieces[..., :count]
        rising = previous * ((starts - left_knots) / spans)[:, None]
        rising[:, 1:] += previous[:, :-1] * (widths / spans)[:, None]
        pieces[..., :count] -= rising
        pieces[..., 1 : count + 1] += rising
    return pieces


class LevelBasis(Basis):
    """Functions of a category, whose input is the code of its level.

    Args:
        transform: `(K, r)`, the value of each feature at the codes 0 to K - 1.
    """

    separable = True
    smoothness = bounded_order = math.inf
    codes: Tensor

    def __init__(self, transform: np.ndarray) -> None:
        super().__init__()
        self.name, self.lengths = "Category", (float(len(transform)),)
        self.variance = float(np.square(transform).sum(1).max())
        self.register_buffer("codes", torch.arange(len(transform), dtype=torch.float64))
        self.register_buffer("transform", torch.tensor(transform)[None])

    def factor(self, axis: int, x: Tensor, order: int) -> Tensor:
        code = x.detach().round().clamp(0, len(self.codes) - 1)
        return ((code.unsqueeze(-1) == self.codes) & (order == 0)).to(x.dtype)

    def sections(self, x: Tensor, order: Order, channel: int) -> Tensor:
        return self.factor(0, x[..., 0], order[0])

    def bound(self, order: Order, channel: int, lower: Tensor, upper: Tensor) -> Tensor:
        return lower.new_full((1, 1), 0.0 if order[0] else self.variance**0.5)

    def modulus(self, order: Order, channel: int, lower: Tensor, upper: Tensor) -> Tensor:
        return 2 * self.bound(order, channel, lower, upper) * (upper > lower)[..., 0]

    def get_level_count(self, axis: int) -> int:
        return len(self.codes)


@build_basis.register
def _(basis: Basis, sites: Sites, plan: Tensor | None) -> Basis:
    """A finite basis is its own kernel."""
    return basis
