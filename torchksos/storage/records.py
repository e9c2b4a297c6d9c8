"""Format 2: an object is pickled as `torchksos.restore(2, type_name, fields)`.

The fields are the constructor's arguments and a module's parameters, buffers and children. They
hold numbers, strings, containers, tensors and other records, so a file names no class of this
library by its path. A user's subclass is not registered, and pickles as Python's objects do.
"""

import copy
import copyreg
import importlib.util
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from torchksos.parameters import Positive

FORMAT = 2

type Fields = dict[str, Any]


@dataclass(frozen=True)
class Codec:
    """How one class becomes fields and back. `register_type` describes the attributes."""

    cls: type
    name: str
    build: Callable[..., Any] | None
    attributes: tuple[str, ...] | None
    omit: tuple[str, ...]
    prepare: Callable[[Any], Any] | None
    getters: Mapping[str, Callable[[Any], Any]]

    @cached_property
    def arguments(self) -> dict[str, str]:
        """The parameters of `build` by the names of their fields, which have no underscore."""
        names = [] if self.build is None else _list_parameters(self.build)
        excluded = (*(self.attributes or ()), *self.omit)
        return {n.lstrip("_"): n for n in names if n not in excluded}

    def get_fields(self, value: Any) -> Fields:
        value = value if self.prepare is None else self.prepare(value)
        fields = get_members(value) if isinstance(value, nn.Module) else {}
        for field, name in self.arguments.items():
            fields[field] = None if field in self.getters else getattr(value, name)
        attributes = vars(value) if self.attributes is None else self.attributes
        fields |= {name: getattr(value, name) for name in attributes if hasattr(value, name)}
        return fields | {field: get(value) for field, get in self.getters.items()}

    def build_object(self, fields: Fields) -> Any:
        # A constructor takes a number where the module keeps the `Positive` that learns it.
        passed = [n for n in self.arguments if n in fields and not isinstance(fields[n], Positive)]
        arguments = {self.arguments[name]: fields[name] for name in passed}
        value = create_blank(self.cls) if self.build is None else self.build(**arguments)
        for name, field in fields.items():
            if name not in passed or name in getattr(value, "_modules", ()):
                set_member(value, name, field)
        return value


_CODECS: dict[str, Codec] = {}
_CODECS_BY_TYPE: dict[type, Codec] = {}
#: Functions that fields may hold, by their stored names.
FUNCTIONS: dict[str, Callable[..., Any]] = {}


def register_type(
    cls: type,
    name: str | None = None,
    /,
    *,
    build: Callable[..., Any] | bool = True,
    attributes: tuple[str, ...] | None = (),
    omit: tuple[str, ...] = (),
    prepare: Callable[[Any], Any] | None = None,
    **getters: Callable[[Any], Any],
) -> None:
    """Store instances of exactly this class as records.

    Args:
        name: The type's name in files; by default the class's. It must never change.
        build: Takes the stored arguments, each read from the attribute of its name. True is the
            constructor. False skips the constructor, and sets only attributes and members.
        attributes: Attributes to set after `build`, and not to pass to it; None for all.
        omit: Arguments that are not stored, because a member of the module carries them.
        prepare: Gives the object to store in place of the original.
        getters: Per field, a function of the object that replaces the attribute of that name.
    """
    builder = cls if build is True else build or None
    codec = Codec(cls, name or cls.__name__, builder, attributes, omit, prepare, getters)
    _CODECS[codec.name] = _CODECS_BY_TYPE[cls] = codec
    if cls.__module__.partition(".")[0] != "torchksos":
        return
    copyreg.pickle(cls, _reduce)
    # The copy module would use the reducer too, and so run the constructor and drop hooks.
    if not issubclass(cls, BaseException):
        cls.__copy__ = _copy_shallow  # type: ignore[attr-defined]
    if issubclass(cls, nn.Module):
        cls.__deepcopy__ = _copy_deep  # type: ignore[attr-defined]


def find_codec(value: Any) -> Codec | None:
    return _CODECS_BY_TYPE.get(type(value))


def get_codec(type_name: str) -> Codec:
    if type_name not in _CODECS and importlib.util.find_spec("sklearn"):
        # The estimators register their types on import, which is slow and optional.
        importlib.import_module("torchksos.sklearn")
    if type_name not in _CODECS:
        raise ValueError(
            f"This file holds the unknown type {type_name!r}: upgrade torchksos, or install "
            "scikit-learn if the file holds an estimator."
        )
    return _CODECS[type_name]


def check_format(version: int) -> None:
    if version != FORMAT:
        raise ValueError(
            f"This file has format {version}, and this version of torchksos reads formats 1 and "
            f"{FORMAT}: upgrade torchksos."
        )


def restore(version: int, type_name: str, fields: Fields) -> Any:
    """Rebuild an object from its record. Pickles call this, also under `weights_only=True`."""
    check_format(version)
    # Loading must not shift the caller's random stream, nor leave tensors that cannot be trained.
    with torch.inference_mode(False), torch.random.fork_rng(devices=[]):
        return get_codec(type_name).build_object(fields)


# The only path that files contain, so it is the public one.
restore.__module__ = "torchksos"
torch.serialization.add_safe_globals([restore])


def get_members(module: nn.Module) -> Fields:
    """The parameters, buffers and children, whose names are those of `state_dict`."""
    members = {**module._parameters, **module._buffers, **module._modules}
    return members if module.training else members | {"training": False}


def set_member(owner: Any, name: str, value: Any) -> None:
    """Set an attribute. On a module a tensor is a buffer, and None removes a child."""
    if not isinstance(owner, nn.Module):
        vars(owner)[name] = value
    elif value is None and name in owner._modules:
        delattr(owner, name)
    elif isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
        owner._parameters.pop(name, None)
        vars(owner).pop(name, None)
        owner._buffers[name] = value
    else:
        setattr(owner, name, value)


def create_blank(cls: type) -> Any:
    value: Any = object.__new__(cls)
    if isinstance(value, nn.Module):
        nn.Module.__init__(value)
    return value


@dataclass(frozen=True)
class FunctionReference:
    """Stands in for an entry of `FUNCTIONS`, which pickle would name by its path."""

    name: str


@dataclass(frozen=True)
class _ForeignRecord:
    """Pickles a registered object of another library, for which no reducer is installed."""

    value: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return _reduce(self.value)


def _reduce(value: Any) -> tuple[Any, ...]:
    codec = _CODECS_BY_TYPE[type(value)]
    return restore, (FORMAT, codec.name, _encode(codec.get_fields(value)))


def _encode(value: Any) -> Any:
    """Plain data for pickle, which then reduces this library's objects and keeps their sharing."""
    if type(value) in (list, tuple):
        return type(value)(map(_encode, value))
    if type(value) is dict:
        return {_encode(key): _encode(item) for key, item in value.items()}
    if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
        tensor = value if value.is_leaf else value.detach()
        # A view would be stored with all of its base, which may be the training data.
        oversized = tensor.untyped_storage().nbytes() > tensor.nbytes
        return tensor.detach().clone().requires_grad_(tensor.requires_grad) if oversized else tensor
    if inspect.isfunction(value) and FUNCTIONS.get(value.__name__) is value:
        return FunctionReference(value.__name__)
    if type(value) in _CODECS_BY_TYPE and type(value) not in copyreg.dispatch_table:
        return _ForeignRecord(value)
    return value.item() if type(value).__module__ == "numpy" and not value.shape else value


def _list_parameters(build: Callable[..., Any]) -> list[str]:
    """The named parameters, with those that a constructor forwards to its base classes."""
    functions = [build]
    if isinstance(build, type):
        functions = [vars(base)["__init__"] for base in build.__mro__ if "__init__" in vars(base)]
    names = []
    for function in functions:
        if function in (nn.Module.__init__, object.__init__):
            break
        parameters = inspect.signature(function).parameters.values()
        names += [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            break
    return [name for name in names if name != "self"]


def _set_state(value: Any, state: Any) -> Any:
    if hasattr(value, "__setstate__"):
        value.__setstate__(state)
    else:
        vars(value).update(state or {})
    return value


def _copy_shallow(value: Any) -> Any:
    return _set_state(object.__new__(type(value)), value.__getstate__())


def _copy_deep(module: nn.Module, memo: dict[int, Any]) -> nn.Module:
    duplicate = memo[id(module)] = object.__new__(type(module))
    for buffer in module._buffers.values():
        if buffer is not None and not buffer.is_leaf:
            memo[id(buffer)] = buffer.detach().clone()
    state = type_before_parametrizations(module).__getstate__(module)  # type: ignore[call-arg]
    return _set_state(duplicate, copy.deepcopy(state, memo))


register_type(FunctionReference, "Function", build=lambda name: FUNCTIONS[name])
