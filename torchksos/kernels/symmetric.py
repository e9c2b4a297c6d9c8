"""Kernels whose functions are even or odd under a reflection."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchksos.domains.box import Box, read_geometry
from torchksos.errors import UnsupportedError
from torchksos.kernels.base import BaseKernel, Component, Kernel, Order
from torchksos.kernels.radial import Gaussian


@dataclass(frozen=True)
class Reflection:
    """`f(Rx) = sign · f(x)`, where R mirrors each input of `centres` about its value there."""

    centres: dict[int, float]
    sign: float

    def fill(self, x: Tensor) -> Tensor:
        """The points `(..., d)`, moved onto the mirror."""
        axes = range(x.shape[-1])
        moved = torch.tensor([axis in self.centres for axis in axes], device=x.device)
        return x.new_tensor([self.centres.get(axis, 0.0) for axis in axes]).where(moved, x)

    def __call__(self, x: Tensor) -> Tensor:
        return 2 * self.fill(x) - x


@dataclass(frozen=True)
class Mirrored:
    """A bound kernel, cut down to the functions that respect reflections which commute."""

    kernel: Any
    reflections: tuple[Reflection, ...] = ()

    def under(self, reflection: Reflection, domain: Box) -> "Mirrored":
        for earlier in self.reflections:
            if any(reflection.centres.get(axis, at) != at for axis, at in earlier.centres.items()):
                raise UnsupportedError("Symmetries that mirror one input must share its centre.")
        kernel = self.kernel
        if isinstance(kernel, Kernel):
            # A kernel of the dot product is symmetric about its origin only.
            kernel = kernel.placed(kernel.scale, reflection.fill(kernel.origin))
            kernel.lengths = kernel.variation_lengths(domain)
        return Mirrored(kernel, (*self.reflections, reflection))


class _Symmetric(BaseKernel):
    sign: float

    def __init__(
        self,
        kernel: BaseKernel | None = None,
        *,
        input: int | Sequence[int] | None = None,
        centre: Any = 0.0,
    ) -> None:
        super().__init__()
        name = type(self).__name__
        if not isinstance(kernel, BaseKernel | None):
            raise TypeError(f"{name} takes a kernel such as Gaussian(bandwidth).")
        self.kernel = Gaussian() if kernel is None else kernel
        self.input = None if input is None else list(map(operator.index, np.ravel(input)))
        self.centre = read_geometry(centre, f"The centre of {name}").ravel().tolist()
        self.allows_intercept = self.sign > 0 and self.kernel.allows_intercept

    def _reflection(self, inputs: int) -> Reflection:
        axes = range(inputs) if self.input is None else self.input
        known = axes and all(-inputs <= axis < inputs for axis in axes)
        if not known or len(self.centre) not in (1, len(axes)):
            raise ValueError(
                f"{type(self).__name__}({self.extra_repr()}) must name inputs among {inputs}, and "
                "one centre or one for each."
            )
        centres = zip(axes, self.centre * len(axes))
        return Reflection({axis % inputs: at for axis, at in centres}, self.sign)

    def components(self, domain: Box, device: torch.device) -> list[Component]:
        centres, parts = self._reflection(domain.inputs).centres, []
        for part in self.kernel.components(domain, device):
            own = {j: centres[axis] for j, axis in enumerate(part.inputs) if axis in centres}
            if own:
                kernel = part.kernel if isinstance(part.kernel, Mirrored) else Mirrored(part.kernel)
                kernel = kernel.under(Reflection(own, self.sign), domain.select(part.inputs))
                parts.append(replace(part, kernel=kernel))
            elif self.sign > 0:
                parts.append(part)
        if not parts:
            raise UnsupportedError("No group of the kernel reads an input that Odd mirrors.")
        return parts

    def forward(self, x: Tensor, z: Tensor, order: Order | None = None) -> Tensor:
        """The matrix `∂_x^order k(x, z)`, as for the kernel that it wraps."""
        mirrored = self._reflection(z.shape[-1])(z)
        return (self.kernel(x, z, order) + self.sign * self.kernel(x, mirrored, order)) / 2

    def extra_repr(self) -> str:
        return f"input={self.input}, centre={self.centre}"


class Even(_Symmetric):
    """`(k(x, z) + k(x, Rz)) / 2`, whose functions have `f(Rx) = f(x)` for a reflection R.

    Args:
        kernel: k, by default `Gaussian()`. It may be a sum, `Additive`, or another `Even` or `Odd`;
            or `CurlFree` or `DivergenceFree` if all inputs are mirrored.
        input: The input that R mirrors, or several at once; by default all.
        centre: The value about which they are mirrored: a number, or one for each.

    Example:
        >>> import torchksos as ks
        >>> x = torch.linspace(-1, 2, 30)
        >>> fit = ks.ShapeConstrainedRegression(kernel=Even())(x, x.exp())
        >>> torch.allclose(fit(0.7), fit(-0.7))
        True
    """

    sign = 1.0


class Odd(_Symmetric):
    """`(k(x, z) - k(x, Rz)) / 2`, whose functions have `f(Rx) = -f(x)`. A fit has no intercept.

    Args:
        kernel: As for `Even`.
        input: Likewise.
        centre: Likewise.

    Example:
        >>> import torchksos as ks
        >>> x = torch.linspace(-1, 2, 30)
        >>> fit = ks.ShapeConstrainedRegression([ks.Increasing()], kernel=Odd())(x, x.tanh() + 0.1)
        >>> torch.allclose(fit(0.7), -fit(-0.7))
        True
    """

    sign = -1.0
