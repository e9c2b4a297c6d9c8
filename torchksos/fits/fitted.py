"""Fitted functions as a plain module: queries of any shape, saving and loading."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from torchksos.constraints.base import as_order
from torchksos.fits.predictor import Predictor
from torchksos.kernels.base import Order
from torchksos.objectives.mixture import mix_components
from torchksos.storage.layout import LAYOUT_KEY, decode_layout, encode_layout
from torchksos.tables import ColumnSchema, read_query


class FittedFunction(nn.Module):
    """A fit's predictions as a plain module, from `Fit.to_module`.

    `module(x)` takes and gives what `fit(x)` does. `module(t, state)` is the field of an
    autonomous ODE, with states `(..., d)`. It can be pickled and exported, and its `state_dict`
    holds only tensors and loads into the module of any fit. Its buffers stay float64 under
    `.to(dtype)`, since their large terms cancel; results have the query's dtype.

    Example:
        >>> import torchksos as ks
        >>> x = torch.linspace(0, 1, 20)
        >>> layer = ks.ShapeConstrainedRegression([ks.Increasing()])
        >>> state = layer(x, x**2).to_module().state_dict()
        >>> ks.FittedFunction.from_state_dict(state)(0.5).round(decimals=2)
        tensor(0.2500)
    """

    predictor: Predictor
    batch: tuple[int, ...]
    vector: bool
    result_dtype: torch.dtype
    schema: ColumnSchema | None

    def __init__(
        self,
        predictor: Predictor,
        batch: Sequence[int],
        vector: bool,
        result_dtype: torch.dtype,
        schema: ColumnSchema | None = None,
    ) -> None:
        super().__init__()
        # Each call of a layer builds one, and `nn.Module.__setattr__` is slow.
        self._modules["predictor"] = predictor
        vars(self).update(
            batch=tuple(batch), vector=vector, result_dtype=result_dtype, schema=schema
        )

    def forward(self, x: Any, state: Tensor | None = None, *, mixture: Any = None) -> Tensor:
        if state is None:
            return self.evaluate(x, (0,) * self.predictor.inputs, mixture=mixture)
        inputs, outputs = self.predictor.inputs, self.predictor.outputs
        if inputs != outputs:
            raise ValueError(
                f"module(t, state) is an ODE's field, which needs outputs={inputs}, not {outputs}."
            )
        # With one input, each entry of the state moves on its own.
        points = state.unsqueeze(-1) if inputs == 1 and state.shape[-1:] != (1,) else state
        values = self.forward(points, mixture=mixture)
        if values.numel() != state.numel():
            raise ValueError(
                f"A batch {self.batch} of fields needs states (*batch, M, {inputs}), but they have "
                f"the shape {tuple(state.shape)}."
            )
        return values.reshape(state.shape)

    def derivative(self, x: Any, order: Any = 1, *, mixture: Any = None) -> Tensor:
        """`∂^order f` at x, for a multi-index; with one input, an integer."""
        return self.evaluate(x, as_order(order, self.predictor.inputs), mixture=mixture)

    def select(self, index: Tensor) -> "FittedFunction":
        """The functions of some problems, by their flat indices in a tensor of any shape."""
        predictor = self.predictor.select(index.flatten())
        return FittedFunction(predictor, index.shape, self.vector, self.result_dtype, self.schema)

    def get_problem_indices(self) -> Tensor:
        """The flat index of each problem, in the batch's shape."""
        device = self.predictor.intercept.device
        return torch.arange(math.prod(self.batch), device=device).view(self.batch)

    def evaluate(
        self, query: Any, order: Order, allow_nan: bool = True, mixture: Any = None
    ) -> Tensor:
        """The derivative of a multi-index. Without `allow_nan`, a NaN query is an error."""
        predictor, inputs, x = self.predictor, len(order), read_query(query, self.schema)
        floating = x.is_floating_point()
        typed = floating and not isinstance(query, list | tuple | float)
        dtype = x.dtype if typed else self.result_dtype
        single = x.ndim == 0 or (x.ndim == 1 and inputs > 1)
        shape = x.shape if x.ndim > 1 else (1, x.numel()) if single else (x.shape[0], 1)
        *leading, count, width = shape
        if width != inputs:
            raise ValueError(
                f"The query must be (..., M, {inputs}), but has the shape {tuple(x.shape)}."
            )
        x = x.to(predictor.intercept.device, torch.float64)
        batch, problem_count = _broadcast(tuple(leading), self.batch), math.prod(self.batch)
        if problem_count == 1 or all(size == 1 for size in leading):
            x = x.reshape(1, -1, inputs)
        else:
            x = x.expand(*batch, count, inputs).flatten(0, -3)
            if x.shape[0] != problem_count:
                predictor = predictor.select(self.get_problem_indices().expand(batch).flatten())
        precision = torch.finfo(dtype if floating else torch.float64).eps
        values = predictor(x, order, precision, dtype, allow_nan)
        point_axes, output_axes = () if single else (count,), (predictor.outputs,) * self.vector
        values = values.reshape((*batch, *point_axes, *output_axes)).to(dtype)
        if mixture is None:
            return values
        if not self.vector:
            raise ValueError("mixture= needs the fit of a layer with components=K.")
        return mix_components(values, mixture, allow_nan)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def keep_precision(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            return moved if moved.dtype == tensor.dtype else tensor.to(moved.device)

        self.result_dtype = fn(torch.empty(0, dtype=self.result_dtype)).dtype
        return super()._apply(keep_precision, recurse)

    def get_extra_state(self) -> Tensor:
        return encode_layout(self)

    def set_extra_state(self, state: Tensor) -> None:
        """Nothing is left to do: `_load_from_state_dict` has read the layout."""

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any], prefix: str = "") -> "FittedFunction":
        """The module whose `state_dict` this is, with no data and no other fit.

        Args:
            state: Tensors by name, as `state_dict`, `torch.load` or safetensors gives them.
            prefix: The module's path in a larger model, such as `"calibrator."`.
        """
        return _read_state(state, prefix.removesuffix(".") + "." if prefix else "", None)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        if prefix + LAYOUT_KEY in state_dict:
            # Another fit has other bases, centres and limits, so the whole predictor is replaced.
            loaded = _read_state(state_dict, prefix, self).to(self.predictor.intercept.device)
            for name in ("predictor", "batch", "vector", "result_dtype", "schema"):
                setattr(self, name, getattr(loaded, name))
            for key in [key for key in state_dict if key.startswith(f"{prefix}predictor.")]:
                del state_dict[key]
            state_dict.update(self.state_dict(prefix=prefix))
        super()._load_from_state_dict(state_dict, prefix, *others)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "format" in state:
            raise ValueError(
                "This FittedFunction was pickled by torchksos 0.2.0 or earlier: open the file "
                "with torchksos.load(path)."
            )
        super().__setstate__(state)

    def extra_repr(self) -> str:
        return (
            f"batch={self.batch}, inputs={self.predictor.inputs}, outputs={self.predictor.outputs}"
        )


def _read_state(
    state: Mapping[str, Any], prefix: str, template: FittedFunction | None
) -> FittedFunction:
    """A module with copies of the tensors. `template` supplies user-defined kernels."""
    own = {key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)}
    if LAYOUT_KEY not in own or "predictor.coefficients" not in own:
        suffix = "predictor.coefficients"
        prefixes = [key.removesuffix(suffix) for key in state if key.endswith(suffix)]
        raise KeyError(
            f"The state holds no complete FittedFunction at prefix={prefix!r}. The prefixes with "
            f"one are {prefixes}."
        )
    if (dtype := own["predictor.coefficients"].dtype) != torch.float64:
        raise ValueError(
            f"The state at prefix={prefix!r} was cast to {dtype}. The terms of a fit cancel, "
            "so it needs float64: leave its entries out of the cast."
        )
    if isinstance(own[LAYOUT_KEY], Tensor):
        return decode_layout(own, template)
    # The migration builds FittedFunctions, so it cannot be imported before this module.
    from torchksos.storage.migration import migrate_state_dict

    return migrate_state_dict(own, template)


def _broadcast(query: tuple[int, ...], batch: tuple[int, ...]) -> tuple[int, ...]:
    if not batch or not query or query == batch:
        return query or batch
    try:
        return tuple(torch.broadcast_shapes(query, batch))
    except RuntimeError:
        raise ValueError(
            f"The query's leading axes {query} do not broadcast with the fit's batch {batch}."
        ) from None
