"""Coefficients and bounds that vary with x."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from torchksos.errors import UnsupportedError
from torchksos.kernels.base import Order
from torchksos.tensors import as_float64, map_tensors, register_value


class Entries(nn.Module):
    """A list of the user's values, each of which may be a parameter; or one tensor of them all."""

    whole: Tensor | None

    def __init__(self, values: Any) -> None:
        super().__init__()
        register_value(self, "whole", values if isinstance(values, Tensor) else None)
        for index, value in enumerate(values if self.whole is None else ()):
            register_value(self, str(index), value)

    def __getitem__(self, index: int) -> Any:
        return getattr(self, str(index)) if self.whole is None else self.whole[index]

    def get_values(self) -> Any:
        """The constructor's argument."""
        if self.whole is not None:
            return self.whole
        indices = itertools.takewhile(lambda index: hasattr(self, str(index)), itertools.count())
        return [self[index] for index in indices]


class BoundedFunction(nn.Module):
    """A function of x with proved bounds on its derivatives, which `SOC` and `certify()` need.

    Args:
        function: From points `(..., M, d)` to values `(..., M)`.
        derivative_bound: From a multi-index and cells' corners `(..., C, d)` to an upper bound of
            that derivative's size over each cell: a number or `(..., C)`.

    Example:
        >>> wave = BoundedFunction(lambda x: x[..., 0].sin(), lambda order, lower, upper: 1.0)
    """

    def __init__(
        self,
        function: Callable[[Tensor], Tensor],
        derivative_bound: Callable[[Order, Tensor, Tensor], Any],
    ) -> None:
        super().__init__()
        if not callable(function) or not callable(derivative_bound):
            raise TypeError(
                "BoundedFunction takes two functions: of x, and of (order, lower, upper)."
            )
        self.function, self.derivative_bound = function, derivative_bound

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


class PolynomialFunction(nn.Module):
    """A polynomial of x, as a coefficient or a bound.

    Args:
        coefficients: With one input, those of 1, x, x², …. Otherwise a mapping from each
            monomial's exponents to its coefficient. Tensors among them are differentiable.

    Example:
        >>> PolynomialFunction({(0, 0): 1.0, (1, 2): 3.0})(torch.tensor([[2.0, 1.0]]))
        tensor([7.])
    """

    def __init__(self, coefficients: Any) -> None:
        super().__init__()
        is_mapping = isinstance(coefficients, Mapping)
        values = list(coefficients.values()) if is_mapping else coefficients
        given = as_float64(values, name="A polynomial's coefficients")
        keys = coefficients if is_mapping else range(given.numel())
        self.exponents = [key if isinstance(key, tuple) else (key,) for key in keys]
        if given.ndim != 1 or len({len(key) for key in self.exponents}) != 1:
            raise ValueError("A polynomial takes one number for each monomial of the same inputs.")
        if not all(isinstance(n, int) and n >= 0 for k in self.exponents for n in k):
            raise ValueError(f"Exponents must be non-negative integers, not {self.exponents}.")
        self.values = Entries(values)

    @property
    def coefficients(self) -> Tensor:
        return as_float64([self.values[index] for index in range(len(self.exponents))])

    def _compute_derivative(self, x: Tensor, order: Order, coefficients: Tensor) -> Tensor:
        if x.shape[-1] != len(self.exponents[0]):
            raise ValueError(
                f"The polynomial has {len(self.exponents[0])} inputs, but x has {x.shape[-1]}."
            )
        total = torch.zeros_like(x[..., 0])
        for key, coefficient in zip(self.exponents, coefficients.to(x)):
            if ways := math.prod(map(math.perm, key, order)):
                # With tensor exponents, second derivatives at zero would be NaN.
                powers = (x[..., j] ** (n - m) for j, (n, m) in enumerate(zip(key, order)))
                total = total + ways * coefficient * math.prod(powers)
        return total

    def forward(self, x: Tensor) -> Tensor:
        return self._compute_derivative(x, (0,) * x.shape[-1], self.coefficients)

    def derivative_bound(self, order: Order, lower: Tensor, upper: Tensor) -> Tensor:
        return self._compute_derivative(
            lower.abs().maximum(upper.abs()), order, self.coefficients.abs()
        )


class Piecewise(nn.Module):
    """A coefficient or a bound given piece by piece along one input.

    At a break, the constraint holds with both neighbouring pieces. Pieces that lie wholly outside
    the domain are ignored.

    Args:
        breaks: K increasing numbers.
        pieces: K + 1 numbers, tensors or functions. An infinite bound leaves its piece free.
        input: The input that the breaks lie on.

    Example:
        >>> lower_bound = Piecewise([0.5], [0.0, 1.0])
        >>> lower_bound(torch.tensor([[0.2], [0.7]]))
        tensor([0., 1.])
    """

    def __init__(self, breaks: Any, pieces: Sequence[Any], input: int = 0) -> None:
        super().__init__()
        self.breaks, self.input = as_float64(breaks).reshape(-1).tolist(), input
        ends = itertools.pairwise([-math.inf, *self.breaks, math.inf])
        if len(pieces) != len(self.breaks) + 1 or not all(start < stop for start, stop in ends):
            raise ValueError("Piecewise takes increasing breaks, and one more piece than breaks.")
        if any(piece is None for piece in pieces):
            raise TypeError("A piece cannot be None: leave it free with an infinite bound.")
        self.values = Entries(pieces)

    def get_piece(self, index: int) -> Any:
        return self.values[index]

    def forward(self, x: Tensor) -> Tensor:
        """Values `(..., M)` at points `(..., M, d)`; at a break, that of the later piece."""
        value = x.new_zeros(())
        for index, start in enumerate([-math.inf, *self.breaks]):
            piece = self.get_piece(index)
            piece_value = piece(x) if callable(piece) else as_float64(piece).to(x).unsqueeze(-1)
            value = torch.where(x[..., self.input] >= start, piece_value, value)
        return value


class Differential(nn.Module):
    """`constant + Σ gain · ∂^order function(x)`, for an operator `{order: gain}`."""

    constant: Any

    def __init__(self, function: Any, operator: Mapping[Order, float], constant: Any) -> None:
        super().__init__()
        self.function, self.operator = function, operator
        register_value(self, "constant", constant)

    def forward(self, x: Tensor) -> Tensor:
        total = as_float64(self.constant, x.device)
        for order, gain in self.operator.items():
            function = self.function
            for axis in (axis for axis, count in enumerate(order) for _ in range(count)):
                function = functools.partial(_compute_partial_derivative, function, axis)
            total = total + gain * function(x).reshape(x.shape[:-1])
        return total

    def derivative_bound(self, order: Order, lower: Tensor, upper: Tensor) -> Tensor:
        total = as_float64(0.0 if any(order) else self.constant, lower.device).abs()
        for term_order, gain in self.operator.items():
            total_order = tuple(a + b for a, b in zip(term_order, order))
            total = total + Varying(self.function, gain).bound(total_order, lower, upper)
        return total


def _compute_partial_derivative(
    function: Callable[[Tensor], Tensor], axis: int, x: Tensor
) -> Tensor:
    # Each value depends on its own point alone, so the sum's gradient holds every slope.
    return torch.func.grad(lambda points: function(points).sum())(x)[..., axis]


@dataclass(frozen=True)
class Translated:
    """`function(x + origin)`."""

    function: Callable[[Tensor], Tensor]
    origin: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        return self.function(x + self.origin)

    def derivative_bound(self, order: Order, lower: Tensor, upper: Tensor) -> Tensor:
        return Varying(self.function).bound(order, lower + self.origin, upper + self.origin)


@dataclass(frozen=True)
class Varying:
    """`factor × function(x)`, as a condition holds it."""

    function: Any
    factor: float = 1.0

    def __neg__(self) -> "Varying":
        return replace(self, factor=-self.factor)

    def __call__(self, x: Tensor) -> Tensor:
        """Values `(B, M)` at points `(B, M, d)`."""
        value = as_float64(self.function(x), x.device)
        if value.shape == (*x.shape[:-1], 1):
            value = value[..., 0]
        if value.shape not in ((), x.shape[:-1]):
            raise ValueError(
                f"A constraint's function must map points {tuple(x.shape)} to values "
                f"{tuple(x.shape[:-1])}, but gave {tuple(value.shape)}. Index inputs as x[..., j]."
            )
        if not value.isfinite().all():
            raise ValueError("A constraint's function is NaN or infinite: narrow its region=.")
        return self.factor * value.expand(x.shape[:-1])

    def bound(self, order: Order, lower: Tensor, upper: Tensor) -> Tensor:
        if not hasattr(self.function, "derivative_bound"):
            raise UnsupportedError(
                "SOC and certify() need bounds on the derivatives of a coefficient that varies. "
                "Give a PolynomialFunction, Piecewise or BoundedFunction, or use "
                "method=Sampled(...) or KSoS(...)."
            )
        bound = as_float64(self.function.derivative_bound(order, lower, upper), lower.device)
        if bound.shape not in ((), lower.shape[:-1]) or not (bound.isfinite() & (bound >= 0)).all():
            raise ValueError(
                f"derivative_bound must give a finite number ≥ 0, or one per cell "
                f"{tuple(lower.shape[:-1])}, but did not for the order {order}."
            )
        return abs(self.factor) * bound


Coefficient = float | Tensor | Varying


def resolve_coefficient(value: Any, device: torch.device, name: str) -> Coefficient:
    """A number, a snapshot `(..., 1)` of a tensor, or a function; a module is a snapshot too."""
    if callable(value):
        return Varying(map_tensors(value, Tensor.clone))
    tensor = None if isinstance(value, float | int) else as_float64(value, device, name)
    if math.isnan(value) if tensor is None else tensor.isnan().any():
        raise ValueError(f"{name} has a NaN among its bounds or coefficients.")
    return float(value) if tensor is None else tensor.unsqueeze(-1).clone()
