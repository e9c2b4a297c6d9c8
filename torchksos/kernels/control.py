"""The kernel whose functions are the trajectories of a linear system."""

import math
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from torchksos.domains.box import Box
from torchksos.kernels.base import BaseKernel, Component
from torchksos.tensors import as_float64, register_value


@dataclass(frozen=True)
class LinearSystem:
    """A snapshot of `Controllability`'s arguments."""

    A: Tensor
    B: Tensor
    start: float
    initial_scale: float
    pieces: int


class Trajectory(Protocol):
    def __call__(self, x: Any) -> Tensor: ...

    def derivative(self, x: Any, order: Any) -> Tensor: ...


class Controllability(BaseKernel):
    """`K(s, t) = ∫ exp((s - τ) A) B Bᵀ exp((t - τ) Aᵀ) dτ`, from `start` to `min(s, t)`.

    Its functions are the states of `f' = A f + B u` from `f(start) = 0`, and `‖f‖² = ∫ |u|²`. So
    the function of least norm is the trajectory of least control energy that meets the
    constraints. The input is time, `outputs` is the number of states, and there is no intercept.

    Args:
        A: `(n, n)`. Tensors are differentiable, and an `nn.Parameter` is trained.
        B: `(n, m)`, or `(n,)` for one control; likewise.
        start: The initial time, at or before the domain's lower end.
        initial_scale: If positive, the initial state is free, and `|f(start) / initial_scale|²`
            joins the squared norm. Pin it with `Interpolates`, and make this about its size.
        pieces: The control is continuous, and cubic on each of this many equal intervals. A fast
            system gets a multiple of them.

    Example:
        >>> import torchksos as ks
        >>> cart = Controllability([[0, 1], [0, 0]], [0, 1])
        >>> parked = ks.Interpolates(1.0, [[1.0, 0.0]])
        >>> layer = ks.ShapeConstrainedRegression([parked], outputs=2, kernel=cart)
        >>> fit = layer(domain=Box(0, 1))
        >>> round(fit.norm.item() ** 2, 6), round(cart.control(fit, 0.0).item(), 6)
        (12.0, 6.0)
    """

    allows_intercept = False
    A: Any
    B: Any

    def __init__(
        self, A: Any, B: Any, *, start: float = 0.0, initial_scale: float = 0.0, pieces: int = 48
    ) -> None:
        super().__init__()
        if not (math.isfinite(start) and 0 <= initial_scale < math.inf):
            raise ValueError("start must be finite, and initial_scale finite and not negative.")
        if pieces != int(pieces) or pieces < 1:
            raise ValueError(f"pieces must be a positive integer, not {pieces}.")
        register_value(self, "A", A)
        register_value(self, "B", B)
        self.start, self.initial_scale, self.pieces = (
            float(start),
            float(initial_scale),
            int(pieces),
        )
        self.matrices(None)

    def matrices(self, device: torch.device | None) -> tuple[Tensor, Tensor]:
        """Checked copies of A `(n, n)` and B `(n, m)`."""
        A, B = torch.atleast_2d(as_float64(self.A, device)), as_float64(self.B, device)
        B = B.reshape(-1, 1) if B.ndim < 2 else B
        if B.ndim != 2 or A.shape != (len(B), len(B)):
            raise ValueError(
                f"A must be (n, n) and B (n, m), not {tuple(A.shape)} and {tuple(B.shape)}."
            )
        if not (A.isfinite().all() and B.isfinite().all() and B.any()):
            raise ValueError("A and B must be finite, and B must not be zero.")
        return A.clone(), B.clone()

    def components(self, domain: Box, device: torch.device) -> list[Component]:
        if domain.inputs != 1:
            raise ValueError(f"Controllability has one input, time, but x has {domain.inputs}.")
        if domain.low[0] < self.start or domain.high[0] == self.start:
            raise ValueError(
                f"The domain {domain} must lie after the initial time {self.start}: set start=."
            )
        system = LinearSystem(*self.matrices(device), self.start, self.initial_scale, self.pieces)
        return [Component(system, (0,))]

    def control(self, fit: Trajectory, t: Any) -> Tensor:
        """The control `u = B⁺ (f' - A f)` of a fit with these A and B, `(..., M, m)`.

        Args:
            t: Times in the fit's domain, as the fit takes them.
        """
        times = as_float64(t)
        state, velocity = fit(times), fit.derivative(times, 1)
        A, B = self.matrices(state.device)
        control = (velocity - state @ A.T) @ torch.linalg.pinv(B).T
        return control.to(t.dtype) if isinstance(t, Tensor) and t.is_floating_point() else control

    def extra_repr(self) -> str:
        states, controls = self.matrices(None)[1].shape
        return f"states={states}, controls={controls}, start={self.start}"
