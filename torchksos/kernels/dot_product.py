"""Kernels of the dot product of two points."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor

from torchksos.domains.box import Box
from torchksos.kernels.base import Kernel, Order


class DotProduct(Kernel):
    """`k = ψ(u · v)`, where ψ has a power series without negative terms."""

    smoothness = math.inf

    def profile(self, dot: Tensor, count: int) -> Tensor:
        """The `count`-th derivative of ψ."""
        raise NotImplementedError

    def range_shares(self, inputs: int) -> tuple[float, float]:
        return 0.5 * math.sqrt(inputs), 0.2 * math.sqrt(inputs)

    def derivative(self, x: Tensor, z: Tensor, order: Order) -> Tensor:
        u, v = self.standardise(x), self.standardise(z)
        value = self.profile(u @ v.mT, sum(order))
        for axis, count in enumerate(order):
            value = value * v[..., None, :, axis] ** count if count else value
        return value * self.per_unit(order)

    def derivative_bound(self, order: Order, lower: Tensor, upper: Tensor) -> Tensor:
        # The bound grows with each |u_j|, so it is greatest at the cell's far corner.
        squares = lower.square().maximum(upper.square())
        total = torch.zeros_like(squares[..., 0])
        for shared in itertools.product(*(range(count + 1) for count in order)):
            term = self.profile(squares.sum(-1), 2 * sum(order) - sum(shared))
            for axis, (count, m) in enumerate(zip(order, shared)):
                ways = math.comb(count, m) ** 2 * math.factorial(m)
                term = term * ways * squares[..., axis] ** (count - m)
            total = total + term
        return total.clamp_min(1e-300).sqrt()


class Polynomial(DotProduct):
    """`(x · z / σ² + offset)^degree`.

    Args:
        degree: A positive integer.
        bandwidth: σ: a number, or one per input. By default x is measured from the middle of the
            domain, and σ makes its corners unit vectors.
        offset: A non-negative number.
        learn: Whether the bandwidth is trained.
    """

    def __init__(
        self, degree: int = 3, bandwidth: Any = None, offset: float = 1.0, *, learn: bool = True
    ) -> None:
        if degree != int(degree) or degree < 1 or not offset >= 0:
            raise ValueError("Polynomial needs an integer degree ≥ 1 and an offset ≥ 0.")
        super().__init__(bandwidth, learn=learn)
        self.degree, self.offset = int(degree), float(offset)

    def profile(self, dot: Tensor, count: int) -> Tensor:
        return math.perm(self.degree, count) * (dot + self.offset) ** max(self.degree - count, 0)

    def variation_lengths(self, domain: Box) -> tuple[float, ...]:
        return tuple(width * min(1, 2 / self.degree) for width in domain.widths)

    def extra_repr(self) -> str:
        return f"degree={self.degree}, offset={self.offset}"


class Exponential(DotProduct):
    """`exp(x · z / σ²)`.

    Args:
        bandwidth: σ: a number, or one per input. By default x is measured from the middle of the
            domain, and σ makes its corners unit vectors.
        learn: Whether the bandwidth is trained.
    """

    def profile(self, dot: Tensor, count: int) -> Tensor:
        return dot.exp()

    def variation_lengths(self, domain: Box) -> tuple[float, ...]:
        corners = self.standardise(self.scale.new_tensor([domain.low, domain.high]))
        return tuple((self.scale / corners.abs().amax(0).clamp_min(1)).tolist())
