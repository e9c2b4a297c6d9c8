"""A sum of squares as a function that can be called."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor

from torchksos.features.squares import compute_positive_root, evaluate_features
from torchksos.kernels.base import Kernel
from torchksos.tables import ColumnSchema, read_query
from torchksos.tensors import apply_in_chunks, eager, map_tensors


def read_query_points(
    x: Any, inputs: int, device: torch.device, schema: ColumnSchema | None
) -> tuple[Tensor, bool, torch.dtype]:
    """Points `(..., M, d)` in float64, whether they were one point, and the result's dtype."""
    x = read_query(x, schema)
    dtype = x.dtype if x.is_floating_point() else torch.float64
    shape, single = tuple(x.shape), x.ndim == 0 or (x.ndim == 1 and inputs > 1)
    if x.ndim < 2:
        x = x.reshape(1, -1) if single else x.unsqueeze(-1)
    if x.shape[-1] != inputs:
        raise ValueError(f"The query must be (..., M, {inputs}), but has the shape {shape}.")
    if not x.isfinite().all():
        raise ValueError("The query holds NaN or infinite values.")
    return x.to(device, torch.float64), single, dtype


def map_chunks(function: Callable[[Tensor], Tensor], x: Tensor, width: int) -> Tensor:
    """`function` from points `(..., M, d)` to `(..., M, c)`, evaluated in chunks."""
    parts = apply_in_chunks(
        lambda part: function(part[0].movedim(0, -2)), width, x.movedim(-2, 0)[None]
    )
    return torch.cat(parts, -2)


def sum_chunks(
    function: Callable[..., tuple[Tensor, ...]], width: int, *samples: Tensor
) -> list[Tensor]:
    """The totals of `function`'s results over slices of tensors `(..., N, c)`."""

    def apply_to_slices(*slices: Tensor) -> tuple[Tensor, ...]:
        return function(*(part[0].movedim(0, -2) for part in slices))

    parts = apply_in_chunks(
        apply_to_slices, width, *(tensor.movedim(-2, 0)[None] for tensor in samples)
    )
    return [sum(others, first) for first, *others in zip(*parts)]


@dataclass(frozen=True)
class Frame:
    """A problem's own coordinates `(x - origin) / unit @ rotation`.

    Attributes:
        origin: `(..., 1, d)` or a number.
        unit: `(..., 1, d)` or a number.
        rotation: `(..., d, d)`, an upper triangular matrix that decorrelates the inputs, or None.
    """

    origin: Tensor | float = 0.0
    unit: Tensor | float = 1.0
    rotation: Tensor | None = None

    @classmethod
    def of(cls, x: Tensor) -> "Frame":
        """From the points' mean, in ranges of a uniform distribution with their variance."""
        variance, mean = torch.var_mean(x, -2, correction=0, keepdim=True)
        return cls(mean, compute_positive_root(12 * variance))

    def __call__(self, x: Tensor) -> Tensor:
        scaled = (x - self.origin) / self.unit
        return scaled if self.rotation is None else scaled @ self.rotation

    def undo(self, x: Tensor) -> Tensor:
        if self.rotation is not None:
            x = torch.linalg.solve_triangular(self.rotation, x, upper=True, left=False)
        return self.origin + x * self.unit


@dataclass(frozen=True, eq=False, repr=False)
class SumOfSquares:
    """`x ↦ ⟨φ(x), A φ(x)⟩`, non-negative everywhere and differentiable.

    It takes points `(..., M, d)` as a `Fit` does and gives `(..., M)`; a matrix-valued one gives
    positive semidefinite matrices `(..., M, size, size)`.

    Attributes:
        kernel: The kernel of φ, with the bandwidth `kernel.scale`.
        centres: `(..., m, d)`, the points whose sections `k(x, centres)` span φ.
        factor: L, `(..., m, m)`, with `φ(x) = L⁻¹ k(centres, x)`.
        operator: A, `(..., m · size, m · size)`, in float64.
        size: The side of a value; one for a scalar.
        frame: The coordinates that the kernel and the centres are in.
        schema: The columns that a labelled query is matched to, or None.
    """

    kernel: Kernel
    centres: Tensor
    factor: Tensor
    operator: Tensor
    size: int
    frame: Frame
    schema: ColumnSchema | None = field(default=None, kw_only=True)

    @eager
    def __call__(self, x: Any) -> Tensor:
        x, single, dtype = read_query_points(
            x, self.centres.shape[-1], self.centres.device, self.schema
        )
        values = map_chunks(self._evaluate, x, self.operator[..., 0].numel() * self.size).to(dtype)
        values = values.squeeze(-2) if single else values
        if self.size == 1:
            return values[..., 0].clamp_min(0)
        return values.unflatten(-1, (self.size, -1))

    def _evaluate(self, x: Tensor) -> Tensor:
        features = evaluate_features(self.kernel, self.centres, self.factor, self.frame(x))
        count = features.shape[-1]
        halves = features @ self.operator.unflatten(-2, (count, -1)).flatten(-2)
        halves = halves.unflatten(-1, (self.size, count, self.size))
        return (halves * features[..., None, :, None]).sum(-2).flatten(-2)

    @property
    def trace(self) -> Tensor:
        """`tr A` of each problem."""
        return self.operator.diagonal(dim1=-2, dim2=-1).sum(-1)

    def detach(self) -> Self:
        """The same function without gradients, which can be copied and pickled."""
        return map_tensors(self, Tensor.detach)

    def __repr__(self) -> str:
        kernel, batch = type(self.kernel).__name__, tuple(self.operator.shape[:-2])
        return f"{type(self).__name__}({kernel}, centres={self.centres.shape[-2]}, batch={batch})"
