"""The validated samples of one call."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchksos.constraints.conditions import flatten_batch
from torchksos.tables import ColumnSchema, check_alignment, check_finite, read_numbers, read_table


@dataclass(frozen=True)
class Dataset:
    """Finite float64 rows. Masked entries are zeros, with a weight of zero.

    Attributes:
        x: `(..., N, d)`.
        y: `(..., N, Q)`, with Q = 1 for a scalar y.
        weights: `(..., N, Q)` or `(..., N, 1)`; None if all are equal.
        dtype: The dtype of the results.
        batched: Whether the problems were given their own x.
        schema: The columns of x; None for unlabelled numbers.
        offset: Shaped like weights; what is added to a prediction before the loss.
        mixture: `(..., N, K)`, the weights of a mixture's components.
    """

    x: Tensor
    y: Tensor
    weights: Tensor | None
    dtype: torch.dtype
    batched: bool
    schema: ColumnSchema | None = None
    offset: Tensor | None = None
    mixture: Tensor | None = None

    @classmethod
    def read(
        cls, x: Any, y: Any, weights: Any, mask: Any, outputs: int | None, offset: Any = None
    ) -> "Dataset":
        if (
            not isinstance(y, Tensor)
            or weights is not None
            or mask is not None
            or offset is not None
        ):
            check_alignment(x=x, y=y, weights=weights, mask=mask, offset=offset)
        sources = {"x": x, "y": y, "weights": weights, "offset": offset}
        (x, schema), y = read_table(x, "x"), read_numbers(y, "y")
        floating = [t.dtype for t in (x, y) if t.is_floating_point()] or [torch.get_default_dtype()]
        dtype = torch.promote_types(floating[0], floating[-1])
        device = y.device if x.device.type == "cpu" else x.device
        shapes = f"x has the shape {tuple(x.shape)} and y {tuple(y.shape)}"
        row_axes = y.ndim - (outputs is not None)
        x = x.unsqueeze(-1) if x.ndim == 1 else x
        y = y.unsqueeze(-1) if outputs is None else y
        if x.ndim < 2 or y.ndim < 2 or x.shape[-2] != y.shape[-2] or y.shape[-1] != (outputs or 1):
            expected_shape = f"(..., N, {outputs})" if outputs else "(..., N)"
            remedy = "A batch of one input needs x.unsqueeze(-1); several outputs need outputs=Q."
            if outputs is None and y.shape[-3:] == (x.shape[-2:-1] + (1, 1)):
                remedy = "Drop the last axis of y, or set outputs=1 to keep it."
            raise ValueError(
                f"x must be (..., N, d), or (N,), and y {expected_shape}, but {shapes}. {remedy}"
            )
        if not x.numel() or not y.numel():
            raise ValueError(f"There is no data: {shapes}. Call layer() for a fit without data.")
        x, y = x.to(device, torch.float64), y.to(device, torch.float64)

        def per_row(value: Any, name: str) -> Tensor | None:
            if value is None:
                return None
            given = read_numbers(value, name).to(device)
            # The number of axes, never their sizes, says whether there is one for the outputs.
            tensor = given if outputs and given.ndim > row_axes else given.unsqueeze(-1)
            if tensor.shape[-2:] not in ((y.shape[-2], 1), y.shape[-2:]):
                raise ValueError(
                    f"{name} needs one entry per row, or the shape of y, but has the shape "
                    f"{tuple(given.shape)} while {shapes}."
                )
            return tensor

        weights, mask = per_row(weights, "weights"), per_row(mask, "mask")
        offset = per_row(offset, "offset")
        broadcast_batches([t.shape[:-2] for t in (x, y, weights, mask, offset) if t is not None])
        batched = x.ndim > 2
        if mask is not None:
            if mask.dtype != torch.bool and not ((mask == 0) | (mask == 1)).all():
                raise ValueError("mask must be true where an entry counts, and false elsewhere.")
            mask = mask.bool()
            x, y = torch.where(mask.any(-1, keepdim=True), x, 0), torch.where(mask, y, 0)
            weights = mask if weights is None else torch.where(mask, weights, 0)
            offset = None if offset is None else torch.where(mask, offset, 0)
        weights = None if weights is None else weights.double()
        _validate_finite(x, "x", sources)
        size = _validate_finite(y, "y", sources)
        if size and not 1e-60 <= size <= 1e150:
            raise ValueError(
                f"y must be between 1e-60 and 1e150 in size, not {size:g}: rescale it."
            )
        if weights is not None:
            _validate_finite(weights, "weights", sources)
            if (weights < 0).any():
                raise ValueError("weights must not be negative.")
        if offset is not None:
            _validate_finite(offset := offset.double(), "offset", sources)
        return cls(x, y, weights, dtype, batched, schema, offset)

    def batch_shapes(self) -> list[torch.Size]:
        tensors = self.x, self.y, self.weights, self.offset, self.mixture
        return [t.shape[:-2] for t in tensors if t is not None]

    def map(self, function: Callable[[Tensor], Tensor]) -> "Dataset":
        """The dataset with `function` of x, y, the weights, the offset and the mixture."""
        optional = self.weights, self.offset, self.mixture
        weights, offset, mixture = (None if t is None else function(t) for t in optional)
        return replace(
            self,
            x=function(self.x),
            y=function(self.y),
            weights=weights,
            offset=offset,
            mixture=mixture,
        )

    def flattened(self, batch: torch.Size) -> "Dataset":
        return self.map(lambda tensor: flatten_batch(tensor, batch, 2))

    def counted(self) -> Tensor | None:
        """Which rows have weight, `(..., N)`; None if all do."""
        counted = None if self.weights is None else (self.weights > 0).any(-1)
        return None if counted is None or counted.all() else counted

    def counted_x(self) -> Tensor:
        """The rows of x that have weight in some problem, `(M, d)`."""
        counted, x = self.counted(), self.x.detach()
        if counted is None:
            return x.reshape(-1, x.shape[-1])
        x, counted = torch.broadcast_tensors(x, counted.unsqueeze(-1))
        return x[counted[..., 0]]


def _validate_finite(tensor: Tensor, name: str, sources: dict[str, Any]) -> float:
    """The largest absolute value. `sources[name]` supplies the column labels for an error."""
    size = tensor.detach().abs().max().item()
    if not math.isfinite(size):
        if schema := read_table(sources[name], name)[1]:
            check_finite(tensor, schema, name, ", or exclude them with mask=")
        raise ValueError(
            f"{name} holds NaN, infinite or masked values. Drop those rows, or leave them out "
            "with mask=."
        )
    return size


def broadcast_batches(shapes: list[torch.Size]) -> torch.Size:
    distinct = set(shapes) - {torch.Size()}
    if len(distinct) < 2:
        return next(iter(distinct), torch.Size())
    try:
        return torch.Size(np.broadcast_shapes(*distinct))
    except ValueError:
        raise ValueError(
            f"The batch shapes of the tensors do not broadcast: {sorted(map(tuple, distinct))}."
        ) from None
