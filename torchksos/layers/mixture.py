"""Mixing functions of one shape by a context, which keeps the shape."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.distributions import Transform

from torchksos.constraints.base import as_order
from torchksos.fits.curves import Curves, validate_invertible
from torchksos.kernels.base import Order
from torchksos.layers.channels import ChannelMap, get_result_dtype
from torchksos.layers.transform import MonotoneTransform
from torchksos.tensors import as_tensor

#: The factors that keep a function feasible: every positive one, those from one up, or only one.
ScaleRange = Literal["positive", "at_least_one", "one"]


class Mixture(nn.Module):
    """`shift(context) + scale(context) · Σ_k softmax(logits(context))_k f_k(x)`.

    Args:
        functions: The K functions f_k.
        gate: From a context to K logits, then the raw values of the scale and the shift.
        shift_unit: The shift for a raw value of one; zero for no shift.
    """

    shift_unit: Tensor

    def __init__(
        self,
        functions: ChannelMap,
        gate: nn.Sequential,
        scale_range: ScaleRange,
        shift_unit: Tensor,
    ) -> None:
        super().__init__()
        self.functions, self.gate, self.scale_range = functions, gate, scale_range
        self.register_buffer("shift_unit", shift_unit)

    def forward(self, x: Tensor, context: Tensor) -> Tensor:
        components = self.functions.get_curves()
        return self._evaluate(components, x, context, (0,) * components.input_count)

    def derivative(self, x: Tensor, context: Tensor, order: int | Order = 1) -> Tensor:
        """`∂^order f` in x. With several inputs, order is a multi-index."""
        components = self.functions.get_curves()
        return self._evaluate(components, x, context, as_order(order, components.input_count))

    def inverse(self, y: Tensor, context: Tensor) -> Tensor:
        """The x with `f(x, context) = y`, for a monotone f of one input; NaN where there is none.

        It is differentiable in y, the context and the parameters.
        """
        validate_invertible(self.functions.sign)
        y = as_tensor(y, "y")
        curves, points, shape = self._bind(self.functions.get_curves(), y, context, "y")
        x = curves.invert(points.squeeze(-1), self.functions.sign)
        return x.reshape(shape).to(get_result_dtype(y))

    def to_transform(self, context: Tensor, *, pointwise: bool = False) -> Transform:
        """The monotone curves of these contexts as a `torch.distributions.Transform`.

        Args:
            context: `(..., F)`. The transform takes `(..., M)`: M values for each context.
            pointwise: Whether it takes `(...)` instead: one value for each context.
        """
        validate_invertible(self.functions.sign)
        function, inverse, derivative = (
            partial(_apply_pointwise, method, context)
            if pointwise
            else partial(method, context=context)
            for method in (self, self.inverse, self.derivative)
        )
        return MonotoneTransform(function, inverse, derivative, self.functions.sign)

    def _evaluate(self, components: Curves, x: Tensor, context: Tensor, order: Order) -> Tensor:
        x = as_tensor(x, "x")
        curves, points, shape = self._bind(components, x, context, "x")
        return curves.evaluate(points, order).reshape(shape).to(get_result_dtype(x))

    def _bind(
        self, components: Curves, x: Tensor, context: Tensor, name: str
    ) -> tuple[Curves, Tensor, tuple[int, ...]]:
        """The B curves, their points `(B, M, d)` or `(1, M, d)`, and the shape of the result."""
        context, input_count = as_tensor(context, "context"), components.input_count
        points = x.unsqueeze(-1) if input_count == 1 else x
        first_layer: Any = self.gate[0]
        if (
            points.ndim < 2
            or points.shape[-1] != input_count
            or context.shape[-1:] != (first_layer.in_features,)
            or not _can_broadcast(points.shape[:-2], context.shape[:-1])
        ):
            expected = "(B, M)" if input_count == 1 else f"(B, M, {input_count})"
            raise ValueError(
                f"{name} must be {expected} and context (B, {first_layer.in_features}), with axes "
                f"B that broadcast, but they have the shapes {tuple(x.shape)} and "
                f"{tuple(context.shape)}."
            )
        batch = torch.broadcast_shapes(points.shape[:-2], context.shape[:-1])
        with _disable_autocast(context.device):
            outputs = self.gate(context.to(first_layer.weight.dtype)).double()
        outputs = outputs.expand(*batch, -1).reshape(-1, outputs.shape[-1])
        point_shape = points.shape[-2:]
        if points.ndim > 2:
            points = points.expand(*batch, -1, -1).flatten(0, -3)
        else:
            points = points.unsqueeze(0)

        weights = outputs[:, : components.count].softmax(-1)
        raw_scale, raw_shift = outputs[:, components.count :].unbind(-1)
        if self.scale_range != "one":
            # Like softplus, which ONNX Runtime lacks in float64, and one at zero.
            scale = (raw_scale + (raw_scale.square() + 1).sqrt()).clamp_min(0)
            scale = scale if self.scale_range == "positive" else (scale.square() + 1).sqrt()
            weights = weights * scale.unsqueeze(-1)
        curves = components.mix(weights, self.shift_unit * raw_shift)
        return curves, points, (*batch, point_shape[0])

    def extra_repr(self) -> str:
        return f"scale_range={self.scale_range!r}"


def _disable_autocast(device: torch.device) -> AbstractContextManager[object]:
    """Logits in half precision would make the curves, and a flow's densities, noisy."""
    is_enabled = torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if is_enabled else nullcontext()


def _can_broadcast(first: torch.Size, second: torch.Size) -> bool:
    return all(a == b or a == 1 or b == 1 for a, b in zip(reversed(first), reversed(second)))


def _apply_pointwise(method: Callable[..., Tensor], context: Tensor, x: Tensor) -> Tensor:
    return method(x.unsqueeze(-1), context).squeeze(-1)
