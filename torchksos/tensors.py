"""Moving user values into float64 tensors, and mapping over the tensors of an object."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterable
from datetime import date, timedelta
from typing import Any, ParamSpec, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from torchksos.errors import UnsupportedError

T = TypeVar("T")
P = ParamSpec("P")

#: Intermediate results with more entries than this are computed in chunks.
CHUNK_ENTRIES = 2**19
_SCALAR_TYPES = frozenset({type(None), bool, int, float, str})


def as_tensor(value: Any, name: str = "the value") -> Tensor:
    """A tensor from a tensor, an array, a DataFrame or numbers, with its own dtype."""
    if isinstance(value, Tensor):
        tensor = value
    elif isinstance(value, list | tuple) and any(isinstance(item, Tensor) for item in value):
        tensor = torch.stack([as_float64(item, name=name) for item in value])
    else:
        try:
            tensor = torch.from_numpy(_as_array(value))
        except (TypeError, ValueError) as error:
            raise TypeError(f"{name} must hold only numbers: {error}.") from error
    if tensor.layout != torch.strided:
        raise TypeError(f"{name} must be dense: call .to_dense().")
    if tensor.is_complex():
        raise TypeError(f"{name} must be real, not complex.")
    return tensor


def _as_array(value: Any) -> np.ndarray:
    """A copy that torch can take, with NaN for masked entries."""
    if hasattr(value, "toarray"):
        raise TypeError("call .toarray() on a sparse matrix first")
    array = np.array(value, order="C")
    if array.dtype.kind in "mM" or (array.size and isinstance(array.flat[0], date | timedelta)):
        raise TypeError("give dates in days since 1970-01-01, and durations in days")
    if np.ma.is_masked(value):
        return np.where(value.mask, np.nan, array)
    if array.dtype.kind not in "biufc" or array.dtype.char == "g":
        return array.astype(float)
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def as_float64(value: Any, device: torch.device | None = None, name: str = "the value") -> Tensor:
    if isinstance(value, float | int):
        return torch.full((), value, dtype=torch.float64, device=device)
    return as_tensor(value, name).to(device, torch.float64)


def register_value(module: nn.Module, name: str, value: Any) -> None:
    """Store a user's value: parameters and tensors are registered, numbers stay exact."""
    if value is None or isinstance(value, nn.Parameter | float | int | str) or callable(value):
        setattr(module, name, value)
    else:
        tensor = as_tensor(value, name)
        module.register_buffer(name, tensor if tensor.is_floating_point() else tensor.double())


def map_tensors[T](value: T, function: Callable[[Tensor], Tensor]) -> T:
    """A copy of nested containers, modules and our own objects, with `function` of each tensor."""
    seen: dict[int, Any] = {}

    def visit(item: Any) -> Any:
        if type(item) in _SCALAR_TYPES:
            return item
        if id(item) not in seen:
            seen[id(item)] = rebuild(item)
        return seen[id(item)]

    def rebuild(item: Any) -> Any:
        if isinstance(item, Tensor):
            return function(item)
        if type(item) in (list, tuple):
            return type(item)(map(visit, item))
        if isinstance(item, dict):
            mapping = copy.copy(item)
            mapping.update({key: visit(entry) for key, entry in item.items()})
            return mapping
        if isinstance(item, nn.Module):
            twin = copy.copy(item)
            held = {**item._parameters, **item._buffers}
            vars(twin).update(
                _parameters={},
                _buffers={key: visit(entry) for key, entry in held.items()},
                _modules={key: visit(entry) for key, entry in item._modules.items()},
            )
            return twin
        if dataclasses.is_dataclass(type(item)) or type(item).__module__.startswith("torchksos."):
            record = seen[id(item)] = copy.copy(item)
            vars(record).update({key: visit(entry) for key, entry in vars(item).items()})
            return record
        return item

    return visit(value)


def apply_in_chunks[T](function: Callable[..., T], width: int, *tensors: Tensor) -> list[T]:
    """All results of `iterate_chunks`."""
    return list(iterate_chunks(function, width, *tensors))


def iterate_chunks[T](function: Callable[..., T], width: int, *tensors: Tensor) -> Iterable[T]:
    """`function` of slices along axis 1, each of whose rows makes `width` entries.

    Past a few slices they are recomputed in the backward pass, so memory does not grow.
    """
    rows = tensors[0].shape[1]
    size = max(32, CHUNK_ENTRIES * (64 if tensors[0].is_cuda else 1) // width)
    if is_traced() or rows <= size:
        return [function(*tensors)]
    if torch.is_grad_enabled() and rows > 8 * size:
        function = functools.partial(
            checkpoint, function, use_reentrant=False, preserve_rng_state=False
        )
    return (function(*parts) for parts in zip(*(tensor.split(size, 1) for tensor in tensors)))


@functools.lru_cache(maxsize=512)
def get_constant(values: tuple[float, ...], device: torch.device) -> Tensor:
    """The numbers as a float64 tensor `(1, n)`, which is shared and must not be changed."""
    with torch.inference_mode(False):
        return torch.tensor([values], dtype=torch.float64, device=device)


def multiply_batches(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` for batches of matrices, either of which may be shared by all problems."""
    if len(left) == len(right):
        return torch.bmm(left, right)
    return left @ (right[0] if len(right) == 1 else right)


def select_problems[M: nn.Module](module: M, index: Tensor) -> M:
    """A shallow copy with only these problems of each unshared buffer of `problem_buffers`."""
    selected, buffers = copy.copy(module), dict(module._buffers)
    for name in getattr(module, "problem_buffers", ()):
        if (buffer := buffers.get(name)) is not None and len(buffer) > 1:
            buffers[name] = buffer[index]
    children = {key: select_problems(child, index) for key, child in module.named_children()}
    vars(selected).update(_buffers=buffers, _modules=children)
    return selected


def cat_problems(tensors: list[Tensor], dim: int) -> Tensor:
    """Concatenate tensors whose first axis has the length B or one."""
    if len(tensors) == 1:
        return tensors[0]
    batch = max(map(len, tensors))
    return torch.cat(
        [t if len(t) == batch else t.expand(batch, *t.shape[1:]) for t in tensors], dim
    )


def take(values: Tensor, index: Tensor) -> Tensor:
    """`values[b, index[b]]`, where either may be shared by all problems."""
    if len(values) == 1:
        return values[0].index_select(0, index.flatten()).unflatten(0, index.shape)
    return values[torch.arange(len(values), device=index.device).unsqueeze(1), index]


def find_true_indices(mask: Tensor) -> tuple[Tensor, Tensor]:
    """The indices of each row's true entries, padded to one length, and which are real."""
    counts = mask.sum(1, keepdim=True)
    real = torch.arange(max(1, int(counts.max())), device=mask.device) < counts
    index = torch.zeros_like(real, dtype=torch.long)
    return index.masked_scatter_(real, mask.nonzero()[:, 1]), real


def is_traced() -> bool:
    """Whether a compiler, an exporter or `torch.func` runs the code, so it cannot read values."""
    return (
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or torch.jit.is_tracing()
    )


def validate_no_function_transform() -> None:
    if torch._C._are_functorch_transforms_active():
        raise UnsupportedError(
            "A solve cannot run inside torch.func. For a batch, give the tensors leading axes; for "
            "gradients, use backward() or torch.autograd.grad."
        )


def eager[**P, T](method: Callable[P, T]) -> Callable[P, T]:
    """Run outside `torch.compile` and inference mode: plans branch on values and are cached."""

    def plain(*args: P.args, **kwargs: P.kwargs) -> T:
        if torch.compiler.is_exporting():
            raise UnsupportedError(
                "A solve cannot be exported. Export the `to_module()` of the fit or the function."
            )
        if torch.is_inference_mode_enabled():
            with torch.inference_mode(False), torch.no_grad():
                return method(*args, **kwargs)
        return method(*args, **kwargs)

    @functools.wraps(method)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        # Decorating at import would import the compiler, which takes seconds.
        if torch.compiler.is_compiling():
            return torch.compiler.disable(plain)(*args, **kwargs)
        return plain(*args, **kwargs)

    return wrapper
