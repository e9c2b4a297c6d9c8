"""Kernels of the distance r between two points, with derivatives in closed form."""

import itertools
import math
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchksos.kernels.base import Kernel, Order


@cache
def _pairings(count: int) -> tuple[int, ...]:
    """The ways to choose 0, 1, … pairs among `count` derivatives along one axis."""
    return tuple(
        math.factorial(count) // (math.factorial(m) * math.factorial(count - 2 * m) * 2**m)
        for m in range(count // 2 + 1)
    )


def _horner(coefficients: Any, x: Tensor) -> Tensor | float:
    value = coefficients[0]
    for coefficient in coefficients[1:]:
        value = value * x + coefficient
    return value


def _bell(exponent: Tensor) -> Tensor:
    """The exponential of a tensor that it may overwrite. The floor avoids slow subnormals."""
    return torch.threshold_(exponent, -200, -200).exp()


class Radial(Kernel):
    """`k = ψ(r² / 2)`, with r measured in bandwidths."""

    def profile(self, half_square: Tensor, count: int) -> Tensor:
        """The `count`-th derivative of ψ."""
        raise NotImplementedError

    def moment(self, count: int) -> float:
        """`|ψ^(count)(0)|`."""
        raise NotImplementedError

    def derivative(self, x: Tensor, z: Tensor, order: Order) -> Tensor:
        # Subtracting before scaling keeps the digits of inputs with a large offset.
        rates = self.scale.reciprocal()
        gaps = [(x[..., j, None] - z[..., None, :, j]) * rates[j] for j in range(len(order))]
        half_square = gaps[0].square().mul_(0.5)
        for gap in gaps[1:]:
            half_square = torch.addcmul(half_square, gap, gap, value=0.5)
        if not any(order):
            return self.profile(half_square, 0)
        # Faà di Bruno: a pair of derivatives along one axis leaves one derivative of ψ, not two.
        weights: dict[int, Any] = {}
        for pairs in itertools.product(*(range(count // 2 + 1) for count in order)):
            weight: Any = math.prod([_pairings(count)[m] for count, m in zip(order, pairs)])
            for gap, count, m in zip(gaps, order, pairs):
                weight = weight * gap ** (count - 2 * m) if count > 2 * m else weight
            depth = sum(order) - sum(pairs)
            weights[depth] = weights[depth] + weight if depth in weights else weight
        first, *others = (weight * self.profile(half_square, n) for n, weight in weights.items())
        return sum(others, first) * self.per_unit(order)

    def derivative_bound(self, order: Order, lower: Tensor, upper: Tensor) -> float:
        return self.compute_unit_bound(order)

    def compute_unit_bound(self, order: Order) -> float:
        """`derivative_bound`, which is the same everywhere."""
        pairings = math.prod(_pairings(2 * count)[-1] for count in order)
        return math.sqrt(pairings * self.moment(sum(order)))


class Gaussian(Radial):
    """`exp(-r² / 2σ²)`: the default kernel, and the fastest.

    Args:
        bandwidth: σ in the units of x: a number, or one per input. By default 0.2, 0.35 or 0.5 of
            each input's range, with one, two or three inputs.
        learn: Whether the bandwidth is trained.
    """

    smoothness = math.inf
    separable = True

    def profile(self, half_square: Tensor, count: int) -> Tensor:
        value = _bell(-half_square)
        return -value if count % 2 else value

    def moment(self, count: int) -> float:
        return 1.0

    def factor(self, axis: int, x: Tensor, z: Tensor, order: int) -> Tensor:
        scale = self.scale if len(self.scale) == 1 else self.scale[axis]
        gap, rate = z - x, (scale * scale).reciprocal()
        exponent = (gap * gap).mul_(-0.5) * rate
        if not order:
            return _bell(exponent)
        # Hermite's polynomial, in the exponent -gap²/2σ².
        ways = [
            count * (-1) ** m * (-2) ** (order // 2 - m) for m, count in enumerate(_pairings(order))
        ]
        hermite = _horner(ways, exponent) * (rate ** ((order + 1) // 2) if order > 2 else rate)
        return _bell(exponent.clone() if order > 1 else exponent) * (
            gap * hermite if order % 2 else hermite
        )


class Cauchy(Radial):
    """`1 / (1 + r² / σ²)`: smooth, with heavy tails.

    Args:
        bandwidth: σ in the units of x: a number, or one per input.
        learn: Whether the bandwidth is trained.
    """

    smoothness = math.inf
    relative_length = 0.4

    def profile(self, half_square: Tensor, count: int) -> Tensor:
        return (-1) ** count * self.moment(count) * (1 + 2 * half_square) ** -(count + 1)

    def moment(self, count: int) -> float:
        return 2.0**count * math.factorial(count)


@cache
def _matern_series(smoothness: int, count: int) -> tuple[tuple[float, ...], int]:
    """`ψ^(count) = e^-t · polynomial(t) / t^power` at t = √(2ν) r: its coefficients and power."""
    k = smoothness
    if not count:
        return tuple(math.comb(k, i) * 2**i / math.perm(2 * k, i) for i in range(k, -1, -1)), 0
    previous, power = _matern_series(k, count - 1)
    # d/d(r²/2) is (2ν / t) d/dt.
    # This is plain Python, which torch.compile evaluates while it traces.
    derived = [(len(previous) - 1 - i - power) * value for i, value in enumerate(previous)]
    series = [(2 * k + 1) * (a - b) for a, b in zip([0.0, *derived], [*previous, 0.0])]
    threshold = 1e-12 * max([abs(value) for value in series])
    kept = max([i + 1 for i, value in enumerate(series) if abs(value) > threshold])
    return tuple(series[:kept]), power + 2 - (len(series) - kept)


class _MaternProfile(torch.autograd.Function):
    """Differentiates by r² directly: autograd through the root fails where r = 0."""

    generate_vmap_rule = True

    @staticmethod
    def forward(half_square: Tensor, smoothness: int, count: int) -> Tensor:
        # These matrices are large, so fresh memory would cost more than the arithmetic.
        t = ((4 * smoothness + 2) * half_square).clamp_min_(1e-36).clamp_max_(4e4).sqrt_()
        (leading, *series), power = _matern_series(smoothness, count)
        value = torch.full_like(t, leading)
        for coefficient in series:
            value.mul_(t).add_(coefficient)
        if power:
            value.mul_(t.pow(-power))
        return value.mul_(t.neg_().exp_())

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(inputs[0])
        ctx.smoothness, ctx.count = inputs[1:]

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None, None]:
        slope = _MaternProfile.apply(ctx.saved_tensors[0], ctx.smoothness, ctx.count + 1)
        return cotangent * slope, None, None


class Matern(Radial):
    """The Matérn kernel of `√(2ν) r / σ`, whose functions have `ν - 1/2` derivatives.

    Args:
        nu: ν, one of 0.5, 1.5, 2.5 and 3.5.
        bandwidth: σ in the units of x: a number, or one per input.
        learn: Whether the bandwidth is trained.
        radial: Whether a regression on two or three inputs uses this function of r. By default it
            uses the product of one such kernel per input, which `SOC` bounds far more tightly.
            Fields, `Even`, `Odd` and the sums of squares always use the function of r.
    """

    smoothness: int

    def __init__(
        self, nu: float = 2.5, bandwidth: Any = None, *, learn: bool = True, radial: bool = False
    ) -> None:
        if nu not in (0.5, 1.5, 2.5, 3.5):
            raise ValueError(f"nu must be 0.5, 1.5, 2.5 or 3.5, not {nu}.")
        super().__init__(bandwidth, learn=learn)
        self.nu, self.smoothness, self.rate = nu, int(nu), math.sqrt(2 * nu)
        self.radial = radial

    def profile(self, half_square: Tensor, count: int) -> Tensor:
        return _MaternProfile.apply(half_square, self.smoothness, count)

    def moment(self, count: int) -> float:
        series, power = _matern_series(self.smoothness, count)
        return math.inf if power else abs(series[-1])

    def modulus(self, order: Order, lower: Tensor, upper: Tensor) -> Tensor:
        if sum(order) < self.smoothness:
            return super().modulus(order, lower, upper)
        # |ω|^2k times the spectral density is at most `ratio` times the Laplace kernel's.
        nu, half = self.nu, len(order) / 2
        ratio = math.gamma(nu + half) * math.gamma(0.5) / (math.gamma(nu) * math.gamma(0.5 + half))
        radius = (((upper - lower) / (2 * self.scale)).square().sum(-1) + 1e-300).sqrt()
        spread = -2 * ratio * torch.expm1(-self.rate * radius)
        return spread.sqrt() * self.rate**self.smoothness * self.per_unit(order)

    def piece_equation(self) -> Tensor:
        """The companion matrix of `(D² - 1)^(ν + 1/2) f = 0` in t = √(2ν) x / σ.

        With one input, every sum of kernel sections solves it between its centres.
        """
        roots = [1, -1] * (self.smoothness + 1)
        return torch.from_numpy(np.polynomial.polynomial.polycompanion(np.poly(roots)[::-1]).T)

    def extra_repr(self) -> str:
        return f"nu={self.nu}"


class Laplace(Matern):
    """`exp(-r / σ)`: its functions are continuous and have no derivative.

    Args:
        bandwidth: σ in the units of x: a number, or one per input.
        learn: Whether the bandwidth is trained.
        radial: As for `Matern`.
    """

    def __init__(self, bandwidth: Any = None, *, learn: bool = True, radial: bool = False) -> None:
        super().__init__(0.5, bandwidth, learn=learn, radial=radial)
