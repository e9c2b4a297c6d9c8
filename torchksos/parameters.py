"""Positive quantities that are learned on a log scale."""

from typing import Any

import torch
from torch import Tensor, nn

from torchksos.tensors import as_float64, register_value


class Positive(nn.Module):
    """`reference × exp(theta)`, where theta starts at zero.

    Args:
        name: What the quantity is called in errors.
        reference: The user's value, or None for one that each call derives from its data.
        learn: Whether theta is a parameter, or a fixed buffer.
        zero: Whether the reference may be zero.
    """

    reference: Any
    theta: Tensor

    def __init__(
        self, name: str, reference: Any = None, *, learn: bool = True, zero: bool = False
    ) -> None:
        super().__init__()
        self.name, self.learn = name, learn
        shape: tuple[int, ...] = ()
        if reference is not None:
            value = as_float64(reference, name=name)
            if not (value.isfinite() & ((value >= 0) if zero else (value > 0))).all():
                raise ValueError(f"{name} must be positive and finite, not {reference}.")
            shape = value.shape
        register_value(self, "reference", reference)
        self.reshape(shape)

    def reshape(self, shape: tuple[int, ...]) -> None:
        """Give each entry its own theta."""
        theta = getattr(self, "theta", torch.zeros((), dtype=torch.float64))
        theta = theta.detach().expand(shape).clone()
        if self.learn:
            self.theta = nn.Parameter(theta)
        else:
            self.register_buffer("theta", theta)

    def forward(self, default: Tensor | None = None) -> Tensor:
        """The value in float64, with `default` standing in for a missing reference."""
        if self.reference is None and default is None:
            raise ValueError(f"This {self.name} depends on the data: read it from a fit.")
        device = self.theta.device if default is None else default.device
        reference = as_float64(default if self.reference is None else self.reference, device)
        value = reference * self.theta.to(device, torch.float64).clamp(-200, 200).exp()
        if not (value >= 0).all():
            raise ValueError(
                f"The {self.name} has become negative or NaN: check the loss that trains it."
            )
        return value

    def extra_repr(self) -> str:
        return (
            f"{'from the data' if self.reference is None else self.reference}, learn={self.learn}"
        )
