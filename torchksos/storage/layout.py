"""A module's records as JSON in one `uint8` tensor, so that its `state_dict` holds only tensors.

A node is a JSON scalar, a list, or an object with one of the keys "tuple", "dict", "dtype",
"tensor" (a key of the state), "values" (a tensor that is no buffer), "type" (a record) and
"subclass" (a user's module).
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from torchksos.kernels.base import BaseKernel
from torchksos.storage.records import (
    FORMAT,
    Fields,
    check_format,
    create_blank,
    find_codec,
    get_members,
    restore,
    set_member,
)
from torchksos.tensors import map_tensors

#: The entry of a `state_dict` that holds the layout.
LAYOUT_KEY = "_extra_state"
MODULE_INTERNALS = frozenset(vars(nn.Module()))


def encode_layout(module: nn.Module) -> Tensor:
    """Everything but the values of the module's buffers."""
    keys = {id(buffer): key for key, buffer in module.named_buffers()}
    paths = {id(child): path for path, child in module.named_modules()}

    def encode_fields(fields: Fields) -> dict[str, Any]:
        return {name: encode(field) for name, field in fields.items()}

    def encode(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(encode, value))
        if isinstance(value, tuple):
            return {"tuple": list(map(encode, value))}
        if isinstance(value, dict):
            return {"dict": [list(map(encode, pair)) for pair in value.items()]}
        if isinstance(value, torch.dtype):
            return {"dtype": str(value).removeprefix("torch.")}
        if isinstance(value, Tensor) and id(value) in keys:
            return {"tensor": keys[id(value)]}
        if isinstance(value, Tensor):
            return {"values": value.tolist(), "of": encode(value.dtype)}
        if codec := find_codec(value):
            return {"type": codec.name, "fields": encode_fields(codec.get_fields(value))}
        if isinstance(value, nn.Module):
            own = {k: v for k, v in vars(value).items() if k not in MODULE_INTERNALS}
            plain = {name: field for name, field in own.items() if _is_plain(field)}
            return {
                "subclass": type(value).__name__,
                "path": paths[id(value)],
                "complete": len(plain) == len(own),
                "fields": encode_fields(plain | get_members(value)),
            }
        return value

    text = json.dumps({"format": FORMAT, "root": encode(module)}, separators=(",", ":"))
    return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8).clone()


def decode_layout(state: Mapping[str, Tensor], template: nn.Module | None) -> Any:
    """The module of a state, with copies of its tensors. `template` is as in `build_subclass`."""
    layout = json.loads(bytes(state[LAYOUT_KEY].to(torch.uint8).tolist()))
    check_format(layout["format"])

    def decode(node: Any) -> Any:
        match node:
            case list():
                return list(map(decode, node))
            case {"tuple": items}:
                return tuple(map(decode, items))
            case {"dict": pairs}:
                return dict(map(decode, pairs))
            case {"dtype": name}:
                return getattr(torch, name)
            case {"tensor": key}:
                return state[key].detach().clone()
            case {"values": values, "of": dtype}:
                return torch.tensor(values, dtype=decode(dtype))
            case {"type": name, "fields": fields}:
                return restore(FORMAT, name, {key: decode(item) for key, item in fields.items()})
            case {"subclass": name, "path": path, "complete": complete, "fields": fields}:
                decoded = {key: decode(item) for key, item in fields.items()}
                return build_subclass(name, path, decoded, template, complete)
        return node

    return decode(layout["root"])


def build_subclass(
    name: str, path: str, fields: Fields, template: nn.Module | None, complete: bool
) -> nn.Module:
    """A user-defined module, whose code no state holds.

    Args:
        template: Its child at `path` is copied, if it has the class `name`. Otherwise the class
            must be a kernel that the running program has defined: a state never causes an import.
        complete: Whether the fields hold all attributes of the stored module.
    """
    existing = dict(template.named_modules()).get(path) if template is not None else None
    if type(existing).__name__ == name:
        module: Any = map_tensors(existing, lambda tensor: tensor)
    else:
        classes = {cls for cls in _list_subclasses(BaseKernel) if cls.__name__ == name}
        if len(classes) != 1 or not complete:
            raise ValueError(
                f"This state was saved from a kernel with the user-defined class {name}, which it "
                "cannot rebuild. Define that class once, with numbers and tensors as attributes, "
                "or call load_state_dict on the module of a fit with the same kernel."
            )
        module = create_blank(classes.pop())
    for key, value in fields.items():
        set_member(module, key, value)
    return module


def _list_subclasses(cls: type) -> Iterator[type]:
    subclasses: list[type] = cls.__subclasses__()
    for subclass in subclasses:
        yield subclass
        yield from _list_subclasses(subclass)


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, int | float | str | Tensor)
