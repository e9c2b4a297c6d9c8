"""Format 1, of releases 0.1.0 and 0.2.0, which pickled each object's attributes and class path.

The unpickler gets a record class in place of each old class. A record of a type that still exists
turns its attributes into the fields of format 2, and becomes the restored object. The names of
classes and attributes in this module are those of 0.2.0, whatever the code calls them today.
"""

import re
from ast import literal_eval
from collections.abc import Callable, Mapping
from functools import cache, partial
from itertools import count, takewhile
from typing import Any

from torch import Tensor, nn

from torchksos.domains.ball import Ball, InwardNormal
from torchksos.fits.fitted import FittedFunction
from torchksos.storage.layout import MODULE_INTERNALS, build_subclass
from torchksos.storage.migration_fit import build_schema, convert_fit, convert_squares
from torchksos.storage.records import FORMAT, FUNCTIONS, Fields, get_codec, restore, set_member

_KERNELS = ("Gaussian", "Cauchy", "Matern", "Laplace", "Polynomial", "Exponential")
_ESTIMATORS = ("ShapeConstrainedRegressor", "ShapeConstrainedQuantileRegressor")
_RENAMED = {"Condition": "AffineConstraint", "Space": "FeatureMap", "_Entries": "Entries"}
#: The old classes that are restored.
_RESTORED = {
    *_KERNELS,
    *_ESTIMATORS,
    *_RENAMED,
    *"""
    Additive Controllability CurlFree DivergenceFree Even Field Odd Scaled Sum Positive
    Affine AffineSystem AlternatingMonotone Bounded BoundedControl Concave Convex Decreasing
    Equality Increasing InterceptBounds Interpolates Invariant MajorisationMonotone NMonotone
    NonCrossing NonNegative Submodular Supermodular BoundedFunction Differential Piecewise
    PolynomialFunction Expression Term Varying Ball Box Hull Polytope Sphere Huber Pinball Squared
    KSoS SOC Sampled AutoSolver CvxpyLayersSolver Status TorchSolver Certificate Report Extension
    Fit FittedFunction Plan Predictor Rule FieldBasis MaternPieces Nystrom Pivoted Responses Summand
    Channels ShapeConstrainedFunction ShapeConstrainedRegression ShardedRegression Tuning Search
    Frame GlobalMinimum InequalitySquares Minimum OptimalTransport Potential PotentialFeatures
    SquaresFit SumOfSquares SumOfSquaresDensity SumOfSquaresRegression Transport Whitening
    """.split(),  # noqa: SIM905
}
#: The old modules whose other classes were the solver's workspace.
_WORKSPACE_MODULES = ("driver", "methods", "problems", "program", "solvers")


class OldRecord:
    """The attributes of an old object that no longer has a class, for its owner's migration."""


def find_format_1_global(module: str, name: str) -> Any:
    """What replaces a global of a format 1 pickle; None if it can be imported as it is."""
    if name == "getattr" and module in ("builtins", "__builtin__"):
        return _get_attribute
    package, submodule, *_ = (*module.split("."), None)
    if package != "torchksos":
        return None
    if submodule == "errors":
        return get_codec(name).cls
    if name in _RESTORED and module != "torchksos.methods.bernstein":
        return _create_record_class(_RENAMED.get(name, name))
    if submodule in _WORKSPACE_MODULES or name == "Face":
        return OldRecord
    return FUNCTIONS.get(name)


@cache
def _create_record_class(type_name: str) -> type:
    """A class whose instances turn into today's objects when the unpickler sets their state."""

    def set_state(record: Any, state: Fields) -> None:
        members: Fields = {}
        for kind in ("_parameters", "_buffers", "_modules"):
            members |= state.get(kind, {})
        if state.get("training") is False:
            members["training"] = False
        attributes = {name: state[name] for name in state if name not in MODULE_INTERNALS}
        if type_name not in _ESTIMATORS:
            attributes = {name.lstrip("_"): value for name, value in attributes.items()}
        restored = _migrate_object(type_name, attributes, members)
        # The unpickler has already handed out references to the record, so it changes in place.
        vars(record).update(vars(restored))
        object.__setattr__(record, "__class__", type(restored))

    # `__class__` can only change between classes of the same memory layout.
    return type(type_name, (get_codec(type_name).cls,), {"__setstate__": set_state})


def _get_attribute(owner: Any, name: str) -> Any:
    """`getattr`, by which pickle restores a bound method. `Ball._inward` became a class."""
    if isinstance(owner, Ball) and name == "_inward":
        return partial(InwardNormal, owner)
    return getattr(owner, name)


def _migrate_object(type_name: str, attributes: Fields, members: Fields) -> Any:
    """Today's object. Old attributes that format 2 does not store are derived, and are dropped."""
    old, codec = attributes | members, get_codec(type_name)
    stored_names = old if codec.attributes is None else (*codec.arguments, *codec.attributes)
    fields = {name: old[name] for name in stored_names if name in old} | members
    if convert := _CONVERTERS.get(type_name):
        fields |= convert(old)
    fields.pop("_sklearn_version", None)
    if type_name == "Predictor":
        _move_tolerance(fields)
    restored = restore(FORMAT, type_name, fields)
    if isinstance(old.get("plan"), Tensor):
        vars(restored)["plan"] = old["plan"]
    return restored


def _move_tolerance(predictor: Fields) -> None:
    extension, tolerance = predictor["extension"], predictor.pop("room")
    extension.tolerance = None if extension.checks is None else tolerance


def _list_numbered(old: Fields, prefix: str) -> list[Any]:
    return [old[name] for name in takewhile(old.__contains__, (f"{prefix}{i}" for i in count()))]


def _convert_terms(old: Fields) -> Fields:
    pairs = zip(_list_numbered(old, "coefficient"), old["derivatives"])
    return {"terms": [(coefficient, *derivative) for coefficient, derivative in pairs]}


def _convert_varying(old: Fields) -> Fields:
    method = getattr(old["function"], "func", None)
    is_normal = isinstance(method, partial) and method.func is InwardNormal
    return {"function": InwardNormal(*method.args, *old["function"].args)} if is_normal else {}  # type: ignore[union-attr]


def _convert_extension(old: Fields) -> Fields:
    fields: Fields = {} if old["offsets"].numel() else {"offsets": None}
    return fields if old["checks"].numel() else fields | {"checks": None, "check_boxes": None}


def _convert_estimator(old: Fields) -> Fields:
    if "fit_" not in old:
        return {}
    from torchksos.sklearn.encoding import TableEncoder

    labels = tuple(old.get("feature_names_in_", ())) or None
    encoder = TableEncoder(build_schema(labels, old["n_features_in_"]))
    return {"encoder_": encoder, "link_": None, "importances_": ()}


def _convert_kernel(old: Fields) -> Fields:
    # Matérn kernels of several inputs were functions of the distance, not tensor products.
    return {"bandwidth": old.get("bandwidth")} | ({"radial": True} if "nu" in old else {})


#: By type, the fields that differ from the old attributes of the same names.
_CONVERTERS: dict[str, Callable[[Fields], Fields]] = {
    **dict.fromkeys(_KERNELS, _convert_kernel),
    **dict.fromkeys(_ESTIMATORS, _convert_estimator),
    **dict.fromkeys(("Affine", "Equality"), _convert_terms),
    **dict.fromkeys(
        ("ShapeConstrainedRegression", "ShardedRegression"),
        lambda old: {"warm_start": old["warm"] is not None, "adaptive": False},
    ),
    "AffineSystem": lambda old: {"D": old["operators"], "f0": _list_numbered(old, "reference")},
    "Box": lambda old: {
        "lower": old["low"][0] if old["scalar"] else old["low"],
        "upper": old["high"][0] if old["scalar"] else old["high"],
    },
    "AffineConstraint": lambda old: {"constraint_index": old["owner"]},
    "Entries": lambda old: {
        "values": _list_numbered(old, "") if old["whole"] is None else old["whole"]
    },
    "Extension": _convert_extension,
    "Fit": convert_fit,
    "InequalitySquares": convert_squares,
    "Pinball": lambda old: {"levels": old["levels"] if old["curves"] else old["levels"][0]},
    "Plan": lambda old: {"settings": None},
    "Varying": _convert_varying,
}


def migrate_state_dict(state: Mapping[str, Any], template: nn.Module | None) -> FittedFunction:
    """The module of an old `state_dict`, which names its classes only in the text of a repr."""

    def get_tensors(path: str) -> Fields:
        """Copies of the buffers of the module at `path` and of its children."""
        keys = (
            key for key in state if key.startswith(path + ".") and isinstance(state[key], Tensor)
        )
        return {key.removeprefix(path + "."): state[key].detach().clone() for key in keys}

    def migrate(type_name: str, path: str, attributes: Fields, **children: Any) -> Any:
        buffers = {name: tensor for name, tensor in get_tensors(path).items() if "." not in name}
        return _migrate_object(type_name, attributes, buffers | children)

    def migrate_kernel(type_name: str, path: str, attributes: Fields) -> Any:
        if type_name in _KERNELS:
            return migrate(type_name, path, attributes)
        tensors = get_tensors(path)
        kernel = build_subclass(type_name, path, attributes, template, "." not in "".join(tensors))
        for key, tensor in tensors.items():
            owner, _, name = key.rpartition(".")
            set_member(kernel.get_submodule(owner), name, tensor)
        return kernel

    function, predictor = state["_extra_state"], state["predictor._extra_state"]
    # Each basis's attributes come before those of its children.
    settings = predictor["settings"]
    starts = [
        index
        for index, attributes in enumerate(settings)
        if "bounded_order" in attributes or "step" in attributes
    ]
    summands = re.findall(r"(\w+)\((.*?)\) of (\([\d, ]+\))", function["kernel"])
    bases = nn.ModuleList()
    for index, (start, (basis_name, body, _)) in enumerate(zip(starts, summands, strict=True)):
        path, attributes, children = f"predictor.bases.{index}", dict(settings[start]), {}
        if match := re.search(r"\(kernel\): (\w+)", body):
            attributes = {"name": match[1], "smoothness": None} | attributes
            if basis_name == "FieldBasis":
                field = settings[start + 1]
                kernel = migrate_kernel(match[1], f"{path}.field.kernel", settings[start + 2])
                children["field"] = migrate("Field", f"{path}.field", field, kernel=kernel)
                kind = "DivergenceFree" if field["solenoidal"] else "CurlFree"
                attributes["name"] = f"{kind}({match[1]})"
            else:
                children["kernel"] = migrate_kernel(match[1], f"{path}.kernel", settings[start + 1])
        bases.append(migrate(basis_name, path, attributes, **children))

    outside = state["predictor.extension._extra_state"]
    domain = restore(FORMAT, "Box", dict(zip(("lower", "upper"), outside["domain"])))
    attributes = {"domain": domain, "rule": _migrate_object("Rule", outside["rule"], {})}
    extension = migrate("Extension", "predictor.extension", attributes)
    attributes = {"groups": [literal_eval(s[2]) for s in summands], "sizes": predictor["sizes"]}
    restored = migrate("Predictor", "predictor", attributes, extension=extension, bases=bases)
    return FittedFunction(restored, function["batch"], function["vector"], function["dtype"])
