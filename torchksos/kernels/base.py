"""What a kernel must offer, and how kernels add up."""

import copy
import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from torchksos.domains.box import Box
from torchksos.errors import UnsupportedError
from torchksos.parameters import Positive
from torchksos.tensors import as_float64, map_tensors, register_value

Order = tuple[int, ...]

#: The upper limit of a learned bandwidth, in ranges of its input.
MAX_RANGE_SHARE = 1000.0
#: The slope of a log bandwidth just past a limit.
LIMIT_LEAK = 0.05


def raised(order: Order, axis: int, by: int = 1) -> Order:
    """The multi-index with `by` more derivatives along one axis."""
    return (*order[:axis], order[axis] + by, *order[axis + 1 :])


def _clamp_with_leak(value: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
    """A clamp that stays strictly increasing, so that gradients and line searches lead back."""
    clamped = value.clamp(lower, upper)
    excess = (value / clamped).log()
    return clamped * (1 + excess.abs()) ** (LIMIT_LEAK * excess.sign())


@dataclass(frozen=True)
class Component:
    """`weight × kernel(x[inputs], z[inputs])`, with the kernel bound to a domain."""

    kernel: Any
    inputs: tuple[int, ...]
    weight: Tensor | float = 1.0


class BaseKernel(nn.Module):
    """Anything that `kernel=` takes. Kernels add with `+` and scale with `*`."""

    #: False where adding a constant would break what the kernel promises.
    allows_intercept = True

    def components(self, domain: Box, device: torch.device) -> list[Component]:
        """Differentiable snapshots of the summands, which later training does not change."""
        raise NotImplementedError

    def set_inputs(self, inputs: int) -> None:
        """Learn one bandwidth for each of this many inputs."""
        for child in self.children():
            for kernel in child if isinstance(child, nn.ModuleList) else [child]:
                if isinstance(kernel, BaseKernel):
                    kernel.set_inputs(inputs)

    def __add__(self, other: "BaseKernel") -> "Sum":
        return Sum(self, other)

    def __mul__(self, factor: Any) -> "Scaled":
        return Scaled(self, factor)

    __rmul__ = __mul__


class Kernel(BaseKernel):
    """A scalar kernel with a bandwidth. Subclass it and write `evaluate`.

    That serves `Sampled` and `KSoS`, with derivatives by autograd. For `SOC` and `certify()`,
    also set `smoothness` and write `derivative_bound`.

    Args:
        bandwidth: In the units of x: a number, or one per input. By default a share of each
            input's range.
        learn: Whether the bandwidth is trained.

    Example:
        >>> class Quadratic(Kernel):
        ...     def evaluate(self, u, v):
        ...         return (1 + (u * v).sum(-1)) ** 2
        >>> x = torch.tensor([[1.0], [2.0]])
        >>> Quadratic(bandwidth=1.0, learn=False)(x, x)
        tensor([[ 4.,  9.],
                [ 9., 25.]])
    """

    #: How many derivatives every function of the kernel has; None if unknown.
    smoothness: float | None = None
    #: Whether the kernel is a product over the inputs, and offers `factor`.
    separable = False
    #: The distance over which its functions vary, in bandwidths.
    relative_length = 1.0

    # Set by `bind`.
    scale: Tensor
    origin: Tensor
    lengths: tuple[float, ...]

    def __init__(self, bandwidth: Any = None, *, learn: bool = True) -> None:
        super().__init__()
        self.bandwidth = Positive("bandwidth", bandwidth, learn=learn)
        if self.bandwidth.theta.ndim > 1:
            raise ValueError("bandwidth must be a number, or one per input.")

    def evaluate(self, u: Tensor, v: Tensor) -> Tensor:
        """k(u, v) at bandwidth one, for points `(..., d)` that broadcast."""
        raise NotImplementedError(f"{type(self).__name__} must define evaluate(u, v).")

    def derivative_bound(self, order: Order, lower: Tensor, upper: Tensor) -> Tensor | float:
        """An upper bound of `sqrt(∂_u^order ∂_v^order k(u, u))` at bandwidth one, over cells.

        `lower` and `upper` are `(..., d)`; the result is a number or `(...)`. It must be proved:
        the hard guarantee rests on it.
        """
        raise UnsupportedError(
            f"{type(self).__name__} declares no derivative bounds, which SOC and certify() need. "
            "Set its smoothness and write derivative_bound, or use method=Sampled(...) or "
            "KSoS(...)."
        )

    def forward(self, x: Tensor, z: Tensor, order: Order | None = None) -> Tensor:
        """The matrix `∂_x^order k(x, z)`, `(..., M, r)`, for x `(..., M, d)`, z `(..., r, d)`."""
        kernel = self
        if "scale" not in self._buffers:
            scale = self.bandwidth().to(x).expand(x.shape[-1])
            kernel = self.placed(scale, torch.zeros_like(scale))
        return kernel.derivative(x, z, order or (0,) * x.shape[-1])

    def set_inputs(self, inputs: int) -> None:
        if inputs > 1 and self.bandwidth.theta.ndim == 0:
            self.bandwidth.reshape((inputs,))

    def components(self, domain: Box, device: torch.device) -> list[Component]:
        return [Component(self.bind(domain, device), tuple(range(domain.inputs)))]

    def bind(self, domain: Box, device: torch.device, default: Tensor | None = None) -> "Kernel":
        """A snapshot with the bandwidth resolved. `default` replaces the share of the range."""
        if self.bandwidth.theta.numel() not in (1, domain.inputs):
            raise ValueError(
                f"{type(self).__name__} has {self.bandwidth.theta.numel()} bandwidths, "
                f"but there are {domain.inputs} inputs."
            )
        widths = torch.tensor(domain.widths, dtype=torch.float64, device=device)
        share, finest = self.range_shares(domain.inputs)
        default = widths * share if default is None else default
        given = self.bandwidth.reference
        scale = self.bandwidth(default).expand(domain.inputs)
        reference = default if given is None else as_float64(given).expand(domain.inputs)
        # The limits keep the rank affordable, and admit the reference.
        limits = [
            (min(width * finest, start / 1.2), max(width * MAX_RANGE_SHARE, start * 2))
            for width, start in zip(domain.widths, reference.tolist())
        ]
        if not all(low <= value <= high for value, (low, high) in zip(scale.tolist(), limits)):
            scale = _clamp_with_leak(scale, *scale.new_tensor(limits).T)
        middle = [(a + b) / 2 if given is None else 0.0 for a, b in zip(domain.low, domain.high)]
        kernel = self.placed(scale, widths.new_tensor(middle))
        kernel.lengths = kernel.variation_lengths(domain)
        return kernel

    def range_shares(self, inputs: int) -> tuple[float, float]:
        """The default bandwidth and the smallest learned one, as shares of an input's range."""
        default, finest = {1: (0.2, 1 / 64), 2: (0.35, 1 / 12), 3: (0.5, 1 / 5)}.get(
            inputs, (0.3 * math.sqrt(inputs), 0.1)
        )
        return default / self.relative_length, finest / self.relative_length

    def variation_lengths(self, domain: Box) -> tuple[float, ...]:
        """Per input, the distance over which functions vary. It sizes the plan."""
        return tuple(self.relative_length * length for length in self.scale.tolist())

    def placed(self, scale: Tensor, origin: Tensor) -> "Kernel":
        """A snapshot that measures inputs from `origin` in units of `scale`."""
        kernel = copy.copy(self)
        vars(kernel)["_modules"] = {k: v for k, v in self._modules.items() if k != "bandwidth"}
        kernel = map_tensors(kernel, lambda tensor: tensor.to(scale.device, copy=True))
        kernel._buffers.update(scale=scale, origin=origin)
        return kernel

    def standardise(self, x: Tensor) -> Tensor:
        return (x - self.origin) / self.scale

    def per_unit(self, order: Order) -> Tensor | float:
        """The chain rule's factor from bandwidth one to this bandwidth."""
        factor: Tensor | float = 1.0
        for axis, count in enumerate(order):
            factor = factor * self.scale[axis] ** -count if count else factor
        return factor

    def derivative(self, x: Tensor, z: Tensor, order: Order) -> Tensor:
        u, v = self.standardise(x).unsqueeze(-2), self.standardise(z).unsqueeze(-3)
        if not any(order):
            return self.evaluate(u, v)
        # One row shows whether anything that `evaluate` reads needs a gradient.
        tracked = torch.is_grad_enabled() and self.evaluate(u[..., :1, :, :], v).requires_grad
        with torch.enable_grad():
            # Each pair gets its own copy of u, so one backward pass gives all pairs' slopes.
            u = u.expand(torch.broadcast_shapes(u.shape, v.shape))
            u = u + torch.zeros_like(u).requires_grad_()
            value = self.evaluate(u, v)
            for axis in (axis for axis, count in enumerate(order) for _ in range(count)):
                total = value.sum() + 0 * u.sum()
                value = torch.autograd.grad(total, u, create_graph=True)[0][..., axis]
        return (value if tracked else value.detach()) * self.per_unit(order)

    def factor(self, axis: int, x: Tensor, z: Tensor, order: int) -> Tensor:
        """One input's factor of a separable kernel's derivative, for x and z that broadcast."""
        raise NotImplementedError

    def bound(self, order: Order, lower: Tensor, upper: Tensor) -> Tensor:
        """`sup |∂^order f| / ‖f‖` over each cell, of a shape that broadcasts to the cells'."""
        bound = self.derivative_bound(order, self.standardise(lower), self.standardise(upper))
        return as_float64(bound, lower.device) * self.per_unit(order)

    def modulus(self, order: Order, lower: Tensor, upper: Tensor) -> Tensor:
        """`sup |∂^order f(x) - ∂^order f(centre)| / ‖f‖` over each cell."""
        if sum(order) + 1 > (self.smoothness or 0):
            raise UnsupportedError(
                f"A bound on derivative {order} needs {type(self).__name__} to have smoothness "
                f"{sum(order) + 1}. Use a smoother kernel, or method=Sampled(...) or KSoS(...)."
            )
        slopes = [self.bound(raised(order, axis), lower, upper) for axis in range(len(order))]
        return (torch.stack(torch.broadcast_tensors(*slopes), -1) * (upper - lower) / 2).sum(-1)


class Sum(BaseKernel):
    """The sum of kernels, also written `first + second`. Each keeps its own bandwidth."""

    def __init__(self, *kernels: BaseKernel) -> None:
        super().__init__()
        if not kernels or not all(isinstance(kernel, BaseKernel) for kernel in kernels):
            raise TypeError("Sum takes one kernel or more.")
        self.kernels: Any = nn.ModuleList(kernels)
        self.allows_intercept = all(kernel.allows_intercept for kernel in kernels)

    def components(self, domain: Box, device: torch.device) -> list[Component]:
        return [part for kernel in self.kernels for part in kernel.components(domain, device)]

    def forward(self, x: Tensor, z: Tensor, order: Order | None = None) -> Tensor:
        return torch.stack([kernel(x, z, order) for kernel in self.kernels]).sum(0)


class Scaled(BaseKernel):
    """A kernel times a positive number, also written `factor * kernel`.

    An `nn.Parameter` as the factor is trained.
    """

    factor: Any

    def __init__(self, kernel: BaseKernel, factor: Any) -> None:
        super().__init__()
        if isinstance(factor, nn.Module):
            raise TypeError("A kernel can be multiplied by a number, not by another kernel.")
        self.kernel = kernel
        self.allows_intercept = kernel.allows_intercept
        register_value(self, "factor", factor)
        self._weight(torch.device("cpu"))

    def _weight(self, device: torch.device) -> Tensor:
        factor = as_float64(self.factor, device)
        if factor.numel() != 1 or not 0 < factor < math.inf:
            raise ValueError(f"A kernel's factor must be one positive number, not {self.factor}.")
        return factor.reshape(())

    def components(self, domain: Box, device: torch.device) -> list[Component]:
        parts, factor = self.kernel.components(domain, device), self._weight(device)
        return [replace(part, weight=part.weight * factor) for part in parts]

    def forward(self, x: Tensor, z: Tensor, order: Order | None = None) -> Tensor:
        return self._weight(x.device).to(x.dtype) * self.kernel(x, z, order)
