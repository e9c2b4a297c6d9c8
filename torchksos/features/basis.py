"""Orthonormal features of one summand of a kernel."""

import copy
import math
from functools import singledispatch
from typing import Any, Self

import torch
from torch import Tensor, nn

from torchksos.features.centres import Sites, select_representer_centres, select_spanning_centres
from torchksos.features.orthonormal import compute_max_diagonal, compute_orthonormal_transform
from torchksos.kernels.base import Kernel, Order
from torchksos.kernels.radial import Matern, Radial


class Basis(nn.Module):
    """Functions `f = sections(x) @ transform @ w` of some inputs, whose RKHS norm is at most ‖w‖.

    Points x are `(B, M, d)` in the basis's own inputs, and cells are two such tensors. A first
    axis of length one is shared by all problems; every buffer of `problem_buffers` has that axis.
    """

    #: The number of outputs that one function has, or None for a scalar function.
    channels: int | None = None
    #: How many derivatives a constraint may take; None if the kernel does not say.
    smoothness: float | None
    #: The highest derivative that `bound` serves.
    bounded_order: float
    #: The highest interpolation degree that is worth its rows.
    useful_degree: float = math.inf
    #: Whether `factor` is offered.
    separable = False
    #: Per input, the distance over which the functions vary.
    lengths: tuple[float, ...]
    #: The largest value of k(x, x).
    variance: float
    #: The discrete choice that a plan keeps, which `build_basis` takes back.
    plan: Tensor | None = None
    name: str
    problem_buffers: tuple[str, ...] = ("transform",)
    transform: Tensor

    def sections(self, x: Tensor, order: Order, channel: int) -> Tensor:
        """A derivative of the spanning functions, `(B, M, r)`."""
        raise NotImplementedError

    def factor(self, axis: int, x: Tensor, order: int) -> Tensor:
        """One input's factor of the sections at values `(...)` of it, `(..., r)`."""
        raise NotImplementedError

    def bound(self, order: Order, channel: int, lower: Tensor, upper: Tensor) -> Tensor:
        """`sup |∂^order f| / ‖w‖` over cells that no kink crosses; broadcasts to `(B, C)`."""
        raise NotImplementedError

    def get_uniform_bound(self, order: Order) -> float | None:
        """`bound` as a number, if it is the same on all cells."""
        return None

    def translate(self, origin: Tensor) -> Self:
        """The same functions of `x - origin` `(d,)`, whose small steps in x are not rounded."""
        return _translate(self, origin)

    def modulus(self, order: Order, channel: int, lower: Tensor, upper: Tensor) -> Tensor:
        """`sup |∂^order f(x) - ∂^order f(centre)| / ‖w‖` over any cells."""
        raise NotImplementedError

    @property
    def rounding(self) -> float:
        """How much a section's value rounds, relative to a Gaussian's of size one."""
        return self.variance**0.5

    @property
    def solenoidal(self) -> bool:
        """Whether its functions are fields without divergence."""
        return False

    def peak(self) -> Tensor | float:
        """`variance`, with its gradient."""
        return self.variance

    def truncated(self, tolerance: Tensor) -> "Basis":
        """Leading features that miss at most this share `(B,)` of k(x, x); the others are zero."""
        return self

    def kinks(self, axis: int = 0) -> Tensor | None:
        """The values `(B, K)` of one of its inputs between which the functions are smooth."""
        return None

    def get_level_count(self, axis: int) -> int | None:
        """K if that input takes only the values 0 to K - 1; None if it is continuous."""
        return None


#: The buffers of a basis or a kernel that hold points, with a last axis of inputs or of one input.
COORDINATE_BUFFERS = ("centres", "knots", "origin")


def _translate[M: nn.Module](module: M, origin: Tensor) -> M:
    translated, buffers = copy.copy(module), dict(module._buffers)
    for name in buffers.keys() & COORDINATE_BUFFERS:
        buffers[name] = getattr(module, name) - origin
    children = {key: _translate(child, origin) for key, child in module.named_children()}
    vars(translated).update(_buffers=buffers, _modules=children)
    return translated


class Nystrom(Basis):
    """Sections of a kernel at centres, made orthonormal by a Cholesky factor."""

    problem_buffers = ("transform", "centres")
    kernel: Kernel
    centres: Tensor
    largest: Tensor

    def __init__(self, kernel: Kernel, centres: Tensor) -> None:
        super().__init__()
        # Each call of a layer builds one, and `nn.Module.__setattr__` is slow.
        vars(self).update(
            name=type(kernel).__name__,
            smoothness=kernel.smoothness,
            bounded_order=kernel.smoothness or 0,
            lengths=kernel.lengths,
            separable=kernel.separable and len(centres) == 1,
        )
        self._modules["kernel"], self._buffers["centres"] = kernel, centres
        gram = self.sections(centres, (0,) * centres.shape[-1], 0)
        largest = kernel.moment(0) if isinstance(kernel, Radial) else compute_max_diagonal(gram)
        self._buffers["transform"] = compute_orthonormal_transform(gram, largest, self.name)
        if isinstance(largest, Tensor):
            self.variance, self._buffers["largest"] = largest.max().item(), largest.max()
        else:
            self.variance, self._buffers["largest"] = largest, gram.new_full((), largest)

    def sections(self, x: Tensor, order: Order, channel: int) -> Tensor:
        if self.separable and len(order) == 1:
            return self.kernel.factor(0, x, self.centres.mT, order[0])
        return self.kernel.derivative(x, self.centres, order)

    def peak(self) -> Tensor | float:
        return self.largest if self.largest.requires_grad else self.variance

    def factor(self, axis: int, x: Tensor, order: int) -> Tensor:
        return self.kernel.factor(axis, x.unsqueeze(-1), self.centres[0, :, axis], order)

    def bound(self, order: Order, channel: int, lower: Tensor, upper: Tensor) -> Tensor:
        return self.kernel.bound(order, lower, upper)

    def get_uniform_bound(self, order: Order) -> float | None:
        kernel = self.kernel
        if not isinstance(kernel, Radial) or sum(order) > (kernel.smoothness or 0):
            return None
        scales = (length / kernel.relative_length for length in kernel.lengths)
        return kernel.compute_unit_bound(order) * math.prod(s**-n for s, n in zip(scales, order))

    def modulus(self, order: Order, channel: int, lower: Tensor, upper: Tensor) -> Tensor:
        return self.kernel.modulus(order, lower, upper)


class Pivoted(Nystrom):
    """A smooth kernel on `select_spanning_centres`, whose leading features are a basis too."""

    plan: Tensor

    def __init__(self, kernel: Kernel, plan: Tensor) -> None:
        super().__init__(kernel, plan[None, :, :-1])
        self.plan = plan

    def truncated(self, tolerance: Tensor) -> "Pivoted":
        needed = self.plan[:, -1] > tolerance.unsqueeze(-1)
        # Multiples of four let a moving bandwidth reuse compiled programs.
        counts = (needed.sum(1) + 3).div(4, rounding_mode="floor").clamp_min(1) * 4
        least, most = (min(int(count), len(self.plan)) for count in counts.aminmax())
        transform = self.transform[:, :most, :most]
        if least < most:
            transform = transform * (
                torch.arange(most, device=counts.device) < counts[:, None, None]
            )
        basis = copy.copy(self)
        vars(basis)["_buffers"] = {
            **self._buffers,
            "centres": self.centres[:, :most],
            "transform": transform,
        }
        return basis


class MaternPieces(Nystrom):
    """A Matérn kernel of one input, whose functions are smooth between the centres."""

    kernel: Matern

    def __init__(self, kernel: Matern, centres: Tensor) -> None:
        super().__init__(kernel, centres)
        self.bounded_order, self.useful_degree = math.inf, kernel.smoothness + 2

    @property
    def rounding(self) -> float:
        return 6.0

    def kinks(self, axis: int = 0) -> Tensor:
        return self.centres[..., 0]

    def bound(self, order: Order, channel: int, lower: Tensor, upper: Tensor) -> Tensor:
        if order[0] <= self.kernel.smoothness:
            return super().bound(order, channel, lower, upper)
        equation = self.kernel.piece_equation().to(lower)
        rate = self.kernel.rate / self.kernel.scale[0]
        middle = (lower + upper) / 2
        state = torch.stack(
            [
                (self.sections(middle, (j,), channel) @ self.transform).norm(dim=-1) / rate**j
                for j in range(len(equation))
            ],
            -1,
        )
        readout = torch.linalg.matrix_power(equation, order[0])[0]
        return (
            compute_flow_bound(readout, equation, state, rate * (upper - middle)[..., 0])
            * rate ** order[0]
        )


def compute_flow_bound(readout: Tensor, equation: Tensor, state: Tensor, radius: Tensor) -> Tensor:
    """`sup |readout · s(t)|` for `s' = equation s`, `|t| ≤ radius` and `|s(0)| ≤ state`."""
    growth = torch.linalg.matrix_exp((radius[..., None, None] * equation.abs()).contiguous())
    return (readout.abs() @ growth * state).sum(-1)


@singledispatch
def build_basis(kernel: Any, sites: Sites, plan: Tensor | None) -> Basis:
    """The basis of a bound kernel. `plan` is an earlier basis's, or None to choose afresh."""
    if sites.domain.inputs > 3 or kernel.smoothness not in (None, math.inf):
        return Nystrom(kernel, select_representer_centres(kernel, sites))
    return Pivoted(
        kernel, select_spanning_centres(kernel, sites) if plan is None else plan.to(sites.device)
    )
