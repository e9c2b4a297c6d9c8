"""Running small linear algebra in NumPy on the CPU, where a call costs a third of torch's.

Code that takes an `Array` uses only what NumPy and torch spell alike, so it is written once.
"""

import contextlib
import functools
import threading
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import numpy as np
import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor

#: A NumPy array or a tensor. The two share no base class that a type checker could use.
type Array = Any

#: Above this matrix side, torch's multithreaded LAPACK outweighs its dispatch overhead.
MAX_NUMPY_SIDE = 96


@functools.cache
def _find_numpy_blas() -> ThreadpoolController:
    return ThreadpoolController().select(prefix="libscipy_openblas")


@contextlib.contextmanager
def limit_numpy_threads() -> Iterator[None]:
    """Give NumPy's BLAS one thread. Its idle threads spin, which halves the speed of torch's."""
    # The limit is global, so only one thread may set and restore it.
    is_main = threading.current_thread() is threading.main_thread()
    with _find_numpy_blas().limit(limits=1) if is_main else contextlib.nullcontext():
        yield


def select_namespace(matrix: Tensor) -> ModuleType:
    """The faster of NumPy and torch for matrices like this one."""
    return np if matrix.is_cpu and matrix.shape[-1] <= MAX_NUMPY_SIDE else torch


def get_namespace(array: Array) -> ModuleType:
    return np if isinstance(array, np.ndarray) else torch


def to_numpy(array: Array) -> np.ndarray:
    if isinstance(array, np.ndarray):
        return array
    return array.numpy(force=array.requires_grad or not array.is_cpu)


def to_tensor(array: Array) -> Tensor:
    return torch.from_numpy(array) if isinstance(array, np.ndarray) else array


def to_array(tensor: Tensor, xp: ModuleType) -> Array:
    """The tensor's values in the namespace `xp`, without a gradient and without a copy."""
    tensor = tensor.detach() if tensor.requires_grad else tensor
    return tensor.numpy() if xp is np else tensor


def convert_like(array: np.ndarray, like: Array) -> Array:
    """A NumPy array in the namespace and on the device of `like`."""
    return array if isinstance(like, np.ndarray) else torch.from_numpy(array).to(like.device)


def make_identity(size: int, like: Array) -> Array:
    return get_namespace(like).eye(size, dtype=like.dtype, device=like.device)


def multiply_vectors(matrices: Array, vectors: Array) -> Array:
    """`matrices[b] @ vectors[b]`, where one matrix may be shared by all vectors."""
    if len(matrices) == 1:
        return vectors @ matrices[0].mT
    return (matrices @ vectors[..., None])[..., 0]
