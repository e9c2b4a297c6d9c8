"""Opening a file of any release, whether `torch.save`, `pickle` or `joblib` wrote it."""

import bz2
import gzip
import io
import lzma
import os
import pickle
import zlib
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import IO, Any

import torch

from torchksos.storage.migration import find_format_1_global

_ZIP_SIGNATURE = b"PK\x03\x04"
#: The start of a file that `torch.save` writes without its zip container.
_UNZIPPED_TORCH_SIGNATURE = pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol=2)
#: The formats of joblib's `compress=`, by their first bytes.
_DECOMPRESSORS: dict[bytes, Callable[[bytes], bytes]] = {
    b"\x78": zlib.decompress,
    b"\x1f\x8b": gzip.decompress,
    b"BZh": bz2.decompress,
    b"\xfd7zXZ": lzma.decompress,
    b"\x5d\x00\x00": lzma.decompress,
}


class _Migrating:
    """Makes an unpickler resolve the class paths of format 1."""

    def find_class(self, module: str, name: str) -> Any:
        return find_format_1_global(module, name) or super().find_class(module, name)  # type: ignore[misc]


class _Unpickler(_Migrating, pickle.Unpickler):
    pass


def load(path: str | os.PathLike[str] | IO[bytes], map_location: Any = None) -> Any:
    """Open what any release wrote with `torch.save`, `pickle` or `joblib`, as today's objects.

    The file may hold this library's objects at any depth, as a model or a checkpoint does. Like
    `pickle.load`, this can run arbitrary code: open only files that you trust.

    Args:
        path: A path, or a file that is open for reading bytes.
        map_location: As for `torch.load`, for a file of `torch.save`.
    """
    data = Path(path).read_bytes() if isinstance(path, str | os.PathLike) else path.read()
    for signature, decompress in _DECOMPRESSORS.items():
        if data.startswith(signature):
            data = decompress(data)
    file = io.BytesIO(data)
    if data.startswith(_UNZIPPED_TORCH_SIGNATURE):
        # That format fills its tensors after unpickling, but the migration computes with them.
        raise ValueError(
            "This file was written with _use_new_zipfile_serialization=False. Open it with the "
            "release that wrote it, and save it again without that option."
        )
    if data.startswith(_ZIP_SIGNATURE):
        pickle_module = ModuleType("pickle")
        vars(pickle_module).update(Unpickler=_Unpickler)
        return torch.load(file, map_location, pickle_module, weights_only=False)
    if b"joblib.numpy_pickle" not in data:
        return _Unpickler(file).load()
    from joblib.numpy_pickle import NumpyUnpickler

    class JoblibUnpickler(_Migrating, NumpyUnpickler):
        pass

    return JoblibUnpickler("", file, ensure_native_byte_order=True).load()
