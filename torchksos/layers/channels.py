"""Functions that are laid along one axis of a tensor."""

import torch
from torch import Tensor, nn
from torch.distributions import Transform

from torchksos.constraints.base import as_order
from torchksos.fits.curves import Curves, validate_invertible
from torchksos.fits.fitted import FittedFunction
from torchksos.kernels.base import Order
from torchksos.layers.transform import MonotoneTransform
from torchksos.tensors import as_tensor


class ChannelMap(nn.Module):
    """C functions along the axis `channel_axis`. A subclass supplies them by `get_curves`."""

    channel_axis = -1
    #: 1 if the functions have one input and increase, -1 if they decrease, and otherwise 0.
    sign = 0

    def get_curves(self) -> Curves:
        """The C functions as they are now."""
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        curves = self.get_curves()
        return self._evaluate(curves, x, (0,) * curves.input_count)

    def derivative(self, x: Tensor, order: int | Order = 1) -> Tensor:
        """`∂^order f` at x, laid out like `f(x)`. With several inputs, order is a multi-index."""
        curves = self.get_curves()
        return self._evaluate(curves, x, as_order(order, curves.input_count))

    def inverse(self, y: Tensor) -> Tensor:
        """The x with `f(x) = y`, for a monotone function of one input; NaN where there is none.

        It is differentiable in y and in the parameters.
        """
        validate_invertible(self.sign)
        curves, y = self.get_curves(), as_tensor(y, "y")
        rows = self._flatten(y, curves.count, "y")
        x = curves.invert(rows, self.sign)
        return self._unflatten(x, y, curves.count)

    def to_transform(self) -> Transform:
        """The monotone function as a `torch.distributions.Transform`, which follows training."""
        validate_invertible(self.sign)
        return MonotoneTransform(self, self.inverse, self.derivative, self.sign)

    def _evaluate(self, curves: Curves, x: Tensor, order: Order) -> Tensor:
        x, input_count = as_tensor(x, "x"), curves.input_count
        width = curves.count if input_count == 1 else input_count
        rows = self._flatten(x, width, "x")
        points = rows.unsqueeze(-1) if input_count == 1 else rows.T.unsqueeze(0)
        return self._unflatten(curves.evaluate(points, order), x, width)

    def _flatten(self, tensor: Tensor, width: int, name: str) -> Tensor:
        """`(width, M)`, from the channel axis and all others. A width of one needs no such axis."""
        if width == 1:
            return tensor.reshape(1, -1)
        axis = self.channel_axis
        if not -tensor.ndim <= axis < tensor.ndim or tensor.shape[axis] != width:
            expected = f"be (..., {width})" if axis == -1 else f"have size {width} on axis {axis}"
            raise ValueError(
                f"{name} must {expected}, but has the shape {tuple(tensor.shape)}. "
                "channel_axis= chooses the axis."
            )
        return tensor.movedim(axis, 0).reshape(width, -1)

    def _unflatten(self, values: Tensor, query: Tensor, width: int) -> Tensor:
        """Values `(C, M)` in the layout and the dtype of the query that `_flatten` was given."""
        dtype = get_result_dtype(query)
        if width == 1:
            return values.reshape(query.shape).to(dtype)
        shape = query.movedim(self.channel_axis, 0).shape[1:]
        values = values.reshape(values.shape[0], *shape).movedim(0, self.channel_axis)
        return values.to(dtype).contiguous()


class Channels(ChannelMap):
    """A learnable function without parameters or a solver, from its `to_module()`."""

    def __init__(self, functions: FittedFunction, channel_axis: int = -1, sign: int = 0) -> None:
        super().__init__()
        self.functions, self.channel_axis, self.sign = functions, channel_axis, sign

    def get_curves(self) -> Curves:
        return Curves.from_predictor(self.functions.predictor)

    def extra_repr(self) -> str:
        return f"channel_axis={self.channel_axis}"


def get_result_dtype(query: Tensor) -> torch.dtype:
    return query.dtype if query.is_floating_point() else torch.get_default_dtype()
