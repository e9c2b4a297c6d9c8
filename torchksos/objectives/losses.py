"""The costs of a residual `e = y - f(x)`."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from torchksos.constraints.base import Constraint
from torchksos.constraints.shapes import NonCrossing
from torchksos.tensors import as_float64, register_value


class Loss(nn.Module):
    """A convex cost of each residual. Calling it gives the costs, entry by entry."""

    #: The cost has the units of y to this power.
    power = 2
    #: How many functions are fitted to one y; None for one, without an axis of its own.
    curves: int | None = None

    def forward(self, prediction: Tensor, y: Tensor) -> Tensor:
        raise NotImplementedError

    def hinge(self, weights: Tensor) -> tuple[Tensor, Tensor, Tensor] | None:
        """The parameters of the program's hinge for weights `(B, Q, N)`; None if it is e²."""
        return None

    def ridge(self, squared_ridge: Tensor, noise: Tensor) -> Tensor:
        """The ridge that smooths as much as `squared_ridge` does under the squared loss."""
        return squared_ridge

    def gain(self, size: Tensor) -> Tensor | float:
        """Roughly the cost of a residual of this size, as a share of `size ** power`."""
        return 1.0

    def constraints(self) -> list[Constraint]:
        return []

    def inverse_link(self, prediction: Tensor) -> Tensor:
        """The prediction on the scale of y."""
        return prediction


class Squared(Loss):
    """`e²`. The rows enter only through r × r statistics, so their number costs little.

    Example:
        >>> Squared()(torch.tensor([0.0]), torch.tensor([3.0]))
        tensor([9.])
    """

    def forward(self, prediction: Tensor, y: Tensor) -> Tensor:
        return (y - prediction).square()


class Huber(Loss):
    """`e²` for `|e| ≤ δ`, and `2δ|e| - δ²` beyond.

    Args:
        delta: δ, in the units of y: about the size of an ordinary residual.

    Example:
        >>> Huber(1.0)(torch.zeros(2), torch.tensor([0.5, 3.0]))
        tensor([0.2500, 5.0000])
    """

    delta: Any

    def __init__(self, delta: Any = 1.0) -> None:
        super().__init__()
        register_value(self, "delta", delta)
        self._threshold()

    def _threshold(self, device: torch.device | None = None) -> Tensor:
        """δ, checked on each use because an optimiser may have moved it."""
        value = as_float64(self.delta, name="delta")
        if value.ndim or not 0 < value < torch.inf:
            raise ValueError(f"delta must be one positive number, not {self.delta}.")
        return value.to(device)

    def forward(self, prediction: Tensor, y: Tensor) -> Tensor:
        size = (y - prediction).abs()
        inner = size.minimum(self._threshold().to(size))
        return inner * (2 * size - inner)

    def hinge(self, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        slope = 2 * self._threshold(weights.device) * weights
        return slope, slope, 0.5 / weights

    def ridge(self, squared_ridge: Tensor, noise: Tensor) -> Tensor:
        # E[ψ²] / (E[ψ'] · noise²) under Gaussian noise, where ψ is the clipped residual.
        k = (self._threshold(noise.device) / noise).clamp(1e-100, 10.0)
        inside = (k / math.sqrt(2)).erf()
        edge = k * math.sqrt(2 / math.pi) * (-k.square() / 2).exp()
        # The difference is of order k³, and only rounding where k is tiny.
        clipped = (inside - edge) * (k > 1e-5) + k.square() * (1 - inside)
        return squared_ridge * clipped / inside

    def gain(self, size: Tensor) -> Tensor:
        return (100 * self._threshold(size.device) / size).clamp_max(1)

    def extra_repr(self) -> str:
        return f"delta={self.delta}"


class Pinball(Loss):
    """`max(τe, (τ - 1)e)`, which fits the τ-quantile. All levels are fitted jointly.

    Args:
        levels: Increasing levels τ in (0, 1), which give predictions a last axis; or one number.
        non_crossing: Whether each level's curve must stay above the one before it.

    Example:
        >>> Pinball([0.1, 0.9])(torch.zeros(1, 2), torch.tensor([2.0]))
        tensor([[0.2000, 1.8000]])
    """

    power = 1

    def __init__(self, levels: Any = 0.5, non_crossing: bool = True) -> None:
        super().__init__()
        given = as_float64(levels, name="levels")
        flat = given.reshape(-1)
        inside = ((flat > 0) & (flat < 1)).all()
        if given.ndim > 1 or not len(flat) or not inside or not (flat.diff() > 0).all():
            raise ValueError(f"levels must increase and lie strictly within (0, 1), not {levels}.")
        self.levels, self.non_crossing = tuple(flat.tolist()), non_crossing
        self.curves = len(flat) if given.ndim else None

    def forward(self, prediction: Tensor, y: Tensor) -> Tensor:
        error = (y.unsqueeze(-1) if self.curves else y) - prediction
        levels = error.new_tensor(self.levels)
        return (levels * error).maximum((levels - 1) * error)

    def hinge(self, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        levels = weights.new_tensor(self.levels).unsqueeze(-1)
        return (1 - levels) * weights, levels * weights, weights.new_zeros(1, 1, 1)

    def ridge(self, squared_ridge: Tensor, noise: Tensor) -> Tensor:
        # τ(1 - τ) / (2 · density · noise²), at the median of Gaussian noise.
        return 0.3 * squared_ridge / noise

    def constraints(self) -> list[Constraint]:
        return [NonCrossing()] if self.non_crossing and len(self.levels) > 1 else []

    def extra_repr(self) -> str:
        return f"levels={self.levels}, non_crossing={self.non_crossing}"
