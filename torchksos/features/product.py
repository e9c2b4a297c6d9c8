"""Tensor products of one-input bases, and the Matérn kernel of several inputs as one of them."""

import copy
import itertools
import math
from collections.abc import Sequence
from functools import reduce
from typing import Self

import torch
from torch import Tensor, nn

from torchksos.features.basis import Basis, MaternPieces, Nystrom, build_basis
from torchksos.features.centres import Sites, round_length, select_representer_centres
from torchksos.kernels.base import Order
from torchksos.kernels.radial import Matern

#: The most features of a tensor-product Matérn kernel.
MAX_PRODUCT_RANK = 400
#: The most centres per input for samples outside the domain.
MAX_OUTSIDE_CENTRES = 8


class ProductBasis(Basis):
    """Products of one feature of each factor, where factor j reads input j.

    Args:
        factors: Scalar bases of one input, which all problems of a batch share.
        indices: `(r, d)`, the feature of each factor in each product. No row may repeat.
    """

    separable = True
    indices: Tensor

    def __init__(self, factors: Sequence[Basis], indices: Tensor) -> None:
        super().__init__()
        self.factors = nn.ModuleList(factors)
        self.name = " × ".join(dict.fromkeys(factor.name for factor in factors))
        self.smoothness = min(factor.smoothness or 0 for factor in factors)
        self.bounded_order = min(factor.bounded_order for factor in factors)
        self.useful_degree = min(factor.useful_degree for factor in factors)
        self.lengths = tuple(factor.lengths[0] for factor in factors)
        self.variance = math.prod(factor.variance for factor in factors)
        self.register_buffer("indices", indices)
        self.register_buffer(
            "transform", factors[0].transform.new_ones(1, len(indices)).diag_embed()
        )

    def get_factor(self, axis: int) -> Basis:
        factor = self.factors[axis]
        assert isinstance(factor, Basis)
        return factor

    def factor(self, axis: int, x: Tensor, order: int) -> Tensor:
        basis = self.get_factor(axis)
        sections = basis.sections(x.reshape(1, -1, 1), (order,), 0)[0]
        values = sections @ basis.transform[0].index_select(1, self.indices[:, axis])
        return values.reshape(*x.shape, values.shape[-1])

    def sections(self, x: Tensor, order: Order, channel: int) -> Tensor:
        return reduce(torch.mul, (self.factor(j, x[..., j], n) for j, n in enumerate(order)))

    def _bound_factors(self, order: Order, lower: Tensor, upper: Tensor) -> list[Tensor]:
        return [
            self.get_factor(j).bound((n,), 0, lower[..., j, None], upper[..., j, None])
            for j, n in enumerate(order)
        ]

    def bound(self, order: Order, channel: int, lower: Tensor, upper: Tensor) -> Tensor:
        # The features are a subset of a Kronecker product, whose norm is the product of the norms.
        return reduce(torch.mul, self._bound_factors(order, lower, upper))

    def modulus(self, order: Order, channel: int, lower: Tensor, upper: Tensor) -> Tensor:
        # A telescoping sum, which changes one factor at a time.
        bounds, terms = self._bound_factors(order, lower, upper), []
        for j, n in enumerate(order):
            change = self.get_factor(j).modulus((n,), 0, lower[..., j, None], upper[..., j, None])
            terms.append(reduce(torch.mul, bounds[:j] + bounds[j + 1 :], change))
        return reduce(torch.add, terms)

    @property
    def rounding(self) -> float:
        factors = map(self.get_factor, range(len(self.factors)))
        return self.variance**0.5 * sum(f.rounding / f.variance**0.5 for f in factors)

    def translate(self, origin: Tensor) -> Self:
        translated = copy.copy(self)
        factors = (self.get_factor(j).translate(origin[j, None]) for j in range(len(origin)))
        vars(translated)["_modules"] = {"factors": nn.ModuleList(factors)}
        return translated

    def kinks(self, axis: int = 0) -> Tensor | None:
        return self.get_factor(axis).kinks(0)

    def get_level_count(self, axis: int) -> int | None:
        return self.get_factor(axis).get_level_count(0)


def _build_matern_factor(kernel: Matern, sites: Sites, axis: int) -> tuple[Basis, list[float]]:
    """One input's basis on a dyadic grid, coarse to fine, and each feature's log precision."""
    domain = sites.domain
    low, high = domain.low[axis], domain.high[axis]
    share = round_length(kernel.lengths[axis], domain.widths[axis])
    depth = 0 if high == low else 3 if domain.inputs == 3 else 4 if share > 0.15 else 5
    grid = [(0.5, 1.0)] + [(0.0, 0.5), (1.0, 0.5)] * bool(depth)
    grid += [(i / 2**n, 2.0**-n) for n in range(2, depth + 1) for i in range(1, 2**n, 2)]
    centres = kernel.scale.new_tensor([low + (high - low) * position for position, _ in grid])
    # Given the coarser centres, a centre at spacing h has a variance of about (h / length)^2ν.
    penalties = [math.log1p(share / spacing) for _, spacing in grid]
    if sites.rows is not None:
        values = sites.rows.detach()[..., axis]
        outside = (values < low) | (values > high)
        outside = outside if sites.counted is None else outside & sites.counted
        values = values.expand_as(outside)[outside].unique()
        count = min(len(values), MAX_OUTSIDE_CENTRES)
        centres = torch.cat([centres, values[torch.linspace(0, len(values) - 1, count).long()]])
        penalties += [math.log1p(4 * share)] * count
    factor = kernel.placed(kernel.scale[axis, None], kernel.origin[axis, None])
    assert isinstance(factor, Matern)
    factor.lengths = (kernel.lengths[axis],)
    return MaternPieces(factor, centres[None, :, None]), penalties


@build_basis.register
def _(kernel: Matern, sites: Sites, plan: Tensor | None) -> Basis:
    inputs = sites.domain.inputs
    if inputs == 1:
        return MaternPieces(kernel, select_representer_centres(kernel, sites))
    if kernel.radial or inputs > 3:
        return Nystrom(kernel, select_representer_centres(kernel, sites))
    factors, penalties = zip(*(_build_matern_factor(kernel, sites, j) for j in range(inputs)))
    indices = sorted(
        itertools.product(*(range(len(own)) for own in penalties)),
        key=lambda index: round(sum(own[i] for own, i in zip(penalties, index)), 9),
    )
    return ProductBasis(factors, torch.tensor(indices[:MAX_PRODUCT_RANK], device=sites.device))
