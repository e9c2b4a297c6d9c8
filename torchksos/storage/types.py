"""The table of stored types. A public class that keeps its arguments as attributes needs no entry.

Files hold the names of the types and of the fields, so these never change. After a rename in the
code, pass the stored name to `register_type`, or give the field a getter.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from torchksos.constraints.coefficients import Differential, Entries, Varying
from torchksos.constraints.conditions import AffineConstraint, Expression, Term
from torchksos.domains.ball import InwardNormal, Sphere
from torchksos.domains.polytope import Hull
from torchksos.errors import Error
from torchksos.features.basis import MaternPieces, Nystrom, Pivoted
from torchksos.features.control import Responses
from torchksos.features.coupling import PotentialFeatures, Whitening
from torchksos.features.feature_map import FeatureMap, Summand
from torchksos.features.fields import FieldBasis
from torchksos.features.product import ProductBasis
from torchksos.features.spline import LevelBasis, SplineBasis
from torchksos.features.warp import BoundWarp
from torchksos.fits.fit import Fit
from torchksos.fits.interval import Posterior
from torchksos.fits.outside import Extension
from torchksos.fits.outside_rule import Rule
from torchksos.fits.predictor import Predictor
from torchksos.fits.squares import InequalitySquares
from torchksos.fits.summary import Adaptation, Summary
from torchksos.kernels.base import Kernel, Sum
from torchksos.kernels.fields import Field
from torchksos.layers.channels import Channels
from torchksos.layers.mixture import Mixture
from torchksos.layers.transport import Potential, squared_distance
from torchksos.parameters import Positive
from torchksos.storage.records import FUNCTIONS, register_type
from torchksos.sum_of_squares import Frame
from torchksos.tables import ColumnSchema

#: What a basis computes in its constructor, which is not run again.
BASIS_ATTRIBUTES = (
    "name",
    "channels",
    "smoothness",
    "bounded_order",
    "useful_degree",
    "separable",
    "lengths",
    "variance",
)
_POLYTOPE = {"build": False, "attributes": ("vertices", "normals", "offsets")}
# Training may have moved a slope that is a parameter to a value that the constructor refuses.
_MONOTONE = {"attributes": ("min_slope", "max_slope")}
_REGRESSION = {
    # Given a domain, the constructor would reshape the kernel's parameters.
    "attributes": ("domain",),
    "warm_start": lambda layer: layer._warm is not None,
}


def _get_terms(constraint: Any) -> list[Term]:
    return [
        Term(getattr(constraint, f"coefficient{index}"), order, output)
        for index, (order, output) in enumerate(constraint.derivatives)
    ]


def _build_error(cls: type[Error], message: str) -> Error:
    return cls(message)


def _prepare_fit(fit: Fit) -> Fit:
    """The fit without its graph, and with the lower bound in place of the problem that gives it."""
    summary = fit._get_summary()
    try:
        lower_bound = summary.compute_lower_bound()
    except Error:
        lower_bound = torch.full_like(summary.objective, torch.nan)
    summary = replace(summary, lower_bound=lower_bound, bound_index=None)
    return replace(fit, _summary=summary).detach()


#: The arguments of `register_type` for the public classes that need any.
_PUBLIC_OPTIONS: dict[str, dict[str, Any]] = {
    "Additive": {"attributes": ("groups", "interactions", "inputs"), "omit": ("kernel",)},
    "Affine": {"terms": _get_terms},
    "AffineSystem": {
        "D": lambda system: system.operators,
        "f0": lambda s: [getattr(s, f"reference{row}") for row in range(len(s.operators))],
    },
    "Box": {
        "lower": lambda box: box.low[0] if box.scalar else box.low,
        "upper": lambda box: box.high[0] if box.scalar else box.high,
    },
    "ConditionalShapeConstrainedFunction": {"build": False, "attributes": ("scale_range",)},
    "Decreasing": _MONOTONE,
    "Equality": {"terms": _get_terms},
    "Fit": {"prepare": _prepare_fit},
    "Increasing": _MONOTONE,
    "Piecewise": {"build": False, "attributes": ("breaks", "input")},
    "Pinball": {"levels": lambda loss: loss.levels if loss.curves else loss.levels[0]},
    "PolynomialFunction": {"build": False, "attributes": ("exponents",)},
    "Polytope": _POLYTOPE,
    "ShapeConstrainedFunction": {
        "build": False,
        "attributes": ("channels", "surrogate", "knots", "blur", "channel_axis"),
    },
    "ShapeConstrainedRegression": _REGRESSION,
    "ShardedRegression": _REGRESSION,
    "TableKernel": {"build": False, "attributes": ("groups", "domain")},
    "Sum": {"build": lambda kernels: Sum(*kernels)},
    "Tweedie": {"power": lambda loss: loss.variance_power},
    "Warp": {"build": False, "attributes": ("learn", "term_inputs")},
}


def register_public_types(namespace: Mapping[str, Any]) -> None:
    """Register each class under its public name, whichever module defines it."""
    for name, cls in namespace.items():
        if not isinstance(cls, type):
            continue
        options = dict(_PUBLIC_OPTIONS.get(name, {}))
        # Each `Positive` member records whether it is learned.
        options["omit"] = (*options.get("omit", ()), "learn")
        if issubclass(cls, Error):
            options |= {"build": partial(_build_error, cls), "message": str}
            options["attributes"] = ("__notes__",)
        if issubclass(cls, Kernel):
            # A kernel that is bound to a domain has `lengths` and buffers, and no `bandwidth`.
            options["attributes"] = ("bandwidth", "lengths")
            options["bandwidth"] = lambda kernel: getattr(kernel, "bandwidth", None)
        register_type(cls, name, **options)


for _cls in (
    *(AffineConstraint, Expression, Varying, Differential, Sphere, InwardNormal, ColumnSchema),
    *(Predictor, Extension, Rule, Summary, InequalitySquares, FeatureMap, Summand, Field, Channels),
    *(Adaptation, Posterior),
    *(Mixture, Frame, Potential, PotentialFeatures, Whitening),
):
    register_type(_cls)
for _basis in (Nystrom, Pivoted, MaternPieces, ProductBasis, SplineBasis, LevelBasis):
    register_type(_basis, build=False, attributes=BASIS_ATTRIBUTES)
register_type(BoundWarp, build=False, attributes=("term_inputs",))
register_type(FieldBasis, build=False, attributes=(*BASIS_ATTRIBUTES, "runs"))
register_type(Responses, build=False, attributes=(*BASIS_ATTRIBUTES, "step"))
register_type(Positive, build=False, attributes=("name", "learn", "reference"))
register_type(Entries, values=Entries.get_values)
register_type(Hull, **_POLYTOPE)  # type: ignore[arg-type]
FUNCTIONS["squared_distance"] = squared_distance

# Types of other libraries that `weights_only=True` refuses.
register_type(nn.ModuleList, build=False)
register_type(nn.Sequential, build=False)
register_type(nn.SiLU)
register_type(nn.Linear, build=False, attributes=("in_features", "out_features"))
register_type(
    np.ndarray,
    "Array",
    build=lambda values, shape, dtype: np.array(values, dtype).reshape(shape),
    values=np.ndarray.tolist,
    dtype=lambda array: array.dtype.str,
)
register_type(range, "Range", build=lambda start, stop, step: range(start, stop, step))
