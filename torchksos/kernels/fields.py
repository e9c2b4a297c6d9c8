"""Matrix-valued kernels whose vector fields have no curl, or no divergence."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from torchksos.domains.box import Box
from torchksos.errors import UnsupportedError
from torchksos.kernels.base import BaseKernel, Component, Order, raised
from torchksos.kernels.radial import Gaussian, Radial


class Field(nn.Module):
    """A bound kernel of fields whose entries are first derivatives of scalar potentials.

    Args:
        kernel: The potentials' kernel, bound to a domain.
        solenoidal: Whether `f_i = Σ_j ∂_j V_ij` with antisymmetric V, rather than `f = ∇V`.
        outputs: The output that goes with each of the kernel's inputs.
        channels: The number of all outputs.
    """

    def __init__(
        self, kernel: Radial, solenoidal: bool, outputs: tuple[int, ...], channels: int
    ) -> None:
        super().__init__()
        self.kernel, self.solenoidal = kernel, solenoidal
        self.outputs, self.channels = outputs, channels

    def _sizes(self) -> Tensor:
        """Per axis, the factor from the field at bandwidth one to this one."""
        scale = self.kernel.scale
        sizes = scale / scale.detach().max() if self.solenoidal else scale.detach().min() / scale
        potentials = len(scale) - 1 if self.solenoidal else 1
        return sizes * (potentials * sizes.square().mean()).rsqrt()

    def _slopes(self, axis: int) -> list[int]:
        """The inputs along which one entry differentiates its potentials, each a different one."""
        return [j for j in range(len(self.outputs)) if j != axis] if self.solenoidal else [axis]

    def entry(self, x: Tensor, z: Tensor, order: Order, row: int, column: int) -> Tensor:
        """`∂_x^order K(x, z)[row, column]`, `(..., M, r)`."""
        scale, sizes = self.kernel.scale, self._sizes()
        pairs = [(j, j) for j in self._slopes(row)] if row == column else [(row, column)]
        sign = 1 if self.solenoidal and row != column else -1
        first, *others = (
            self.kernel.derivative(x, z, raised(raised(order, i), j))
            * (sign * sizes[row] * sizes[column] * scale[i] * scale[j])
            for i, j in pairs
        )
        return sum(others, first)

    def spread(self, method: str, order: Order, row: int, lower: Tensor, upper: Tensor) -> Tensor:
        """An entry's `bound` or `modulus`, from those of its independent potentials."""
        of_potential = getattr(self.kernel, method)
        squares = [
            (of_potential(raised(order, j), lower, upper) * self.kernel.scale[j]).square()
            for j in self._slopes(row)
        ]
        return self._sizes()[row] * (sum(squares[1:], squares[0]) + 1e-300).sqrt()


class _FieldKernel(BaseKernel):
    solenoidal: bool

    def __init__(self, kernel: BaseKernel | None = None) -> None:
        super().__init__()
        if not isinstance(kernel, BaseKernel | None):
            raise TypeError(f"{type(self).__name__} takes a kernel such as Gaussian(bandwidth).")
        self.kernel = Gaussian() if kernel is None else kernel

    def components(self, domain: Box, device: torch.device) -> list[Component]:
        name, parts = type(self).__name__, self.kernel.components(domain, device)
        for part in parts:
            if not isinstance(part.kernel, Radial) or (part.kernel.smoothness or 0) < 1:
                raise UnsupportedError(
                    f"{name} differentiates its kernel, which must be Gaussian, Cauchy or Matern "
                    "with nu ≥ 1.5, or a sum of these. Put Even or Odd around it, not inside."
                )
        fields = [
            replace(part, kernel=Field(part.kernel, self.solenoidal, part.inputs, domain.inputs))
            for part in parts
            if len(part.inputs) > self.solenoidal
        ]
        if not fields:
            raise UnsupportedError(
                f"{name} needs a kernel of two inputs or more: with one, only constants have no "
                "divergence."
            )
        return fields


class CurlFree(_FieldKernel):
    """`K(x, z) = σ² ∇_x ∇_zᵀ k(x, z)`, whose fields are gradients. It needs `outputs=d`.

    With one bandwidth per input, `1 / σ²` is the mean of their inverse squares.

    Args:
        kernel: k: `Gaussian()` by default, or `Cauchy`, `Matern` with ν ≥ 1.5, or a sum or an
            `Additive` kernel of these. The fields have one derivative less than its functions.

    Example:
        >>> import torchksos as ks
        >>> x = torch.rand(40, 2, dtype=torch.float64)
        >>> fit = ks.ShapeConstrainedRegression(kernel=CurlFree(), outputs=2)(x, x.flip(-1))
        >>> torch.allclose(fit.derivative(x, (0, 1))[:, 0], fit.derivative(x, (1, 0))[:, 1])
        True
    """

    solenoidal = False


class DivergenceFree(_FieldKernel):
    """`K(x, z) = σ² (∇ ∇ᵀ - Δ I) k(x - z) / (d - 1)`, whose fields have no divergence.

    It needs `outputs=d` with d ≥ 2. With one bandwidth per input, it is this kernel of `x / σ`
    at bandwidth one, with output j stretched by `σ_j / sqrt(mean σ²)`.

    Args:
        kernel: k, as for `CurlFree`.

    Example:
        >>> import torchksos as ks
        >>> x = torch.rand(40, 2, dtype=torch.float64)
        >>> fit = ks.ShapeConstrainedRegression(kernel=DivergenceFree(), outputs=2)(x, x.sin())
        >>> divergence = fit.derivative(x, (1, 0))[:, 0] + fit.derivative(x, (0, 1))[:, 1]
        >>> bool(divergence.abs().max() < 1e-8)
        True
    """

    solenoidal = True
