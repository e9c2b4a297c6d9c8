"""From a call's constraints to conditions that its kernel and domain can serve."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchksos.constraints.base import Constraint, Signature
from torchksos.constraints.conditions import AffineConstraint
from torchksos.constraints.invariance import Invariant
from torchksos.domains.box import Box
from torchksos.errors import UnsupportedError
from torchksos.features.feature_map import FeatureMap
from torchksos.planning.base import Method
from torchksos.programs.forms import list_read_summands, reads_intercept


def build_conditions(shapes: Sequence[Constraint], signature: Signature) -> list[AffineConstraint]:
    return [
        replace(condition, constraint_index=constraint_index)
        for constraint_index, shape in enumerate(shapes)
        for condition in shape.conditions(signature)
    ]


def hull(x: Tensor, conditions: list[AffineConstraint]) -> Box:
    """The smallest box around points `(N, d)`, the pins and the regions."""
    if not len(x):
        raise ValueError("No row counts: all are masked or have a weight of zero.")
    points = [x, *(c.points.detach().flatten(0, -2) for c in conditions if c.points is not None)]
    for box in (condition.region.hull for condition in conditions if condition.region):
        ends = x.new_tensor([box.low, box.high])
        points.append(ends.where(ends.isfinite(), x[0]))
    return Box.around(torch.cat(points) if len(points) > 1 else x)


def drop_vacuous_constraints(
    conditions: list[AffineConstraint], space: FeatureMap, names: tuple[str, ...]
) -> list[AffineConstraint]:
    """Refuse what the kernel is too rough for, and drop what all its functions meet."""
    kept, everything = [], range(len(space.summands))
    for condition in conditions:
        read = [
            found
            for term in condition.terms
            for found in list_read_summands(space, term, everything)
        ]
        for index, order in read:
            basis = space.summands[index].basis
            if basis.smoothness is not None and sum(order) > basis.smoothness:
                raise UnsupportedError(
                    f"{names[condition.constraint_index]} needs {sum(order)} derivative(s), but "
                    f"the functions of {basis.name} have {basis.smoothness}. Use a smoother "
                    "kernel, such as Gaussian() or Matern(3.5)."
                )
        zero = all(isinstance(e.offset, float) and e.offset == 0 for e in condition.entries)
        if read or not zero or any(reads_intercept(space, term) for term in condition.terms):
            kept.append(condition)
    kept_indices = {c.constraint_index for c in kept}
    for constraint_index in {c.constraint_index for c in conditions} - kept_indices:
        warnings.warn(
            f"{names[constraint_index]} is vacuous: every function of this kernel meets it. With "
            "an Additive kernel, put the inputs that it relates into one group.",
            stacklevel=2,
        )
    return kept


def validate_invariant_sets(shapes: Sequence[Constraint], space: FeatureMap) -> None:
    """No net flow enters a bounded set, so a field without divergence must follow its boundary."""
    for shape in shapes if all(s.basis.solenoidal for s in space.summands) else ():
        bounded = isinstance(shape, Invariant) and math.isfinite(sum(shape.set.hull.widths))
        if bounded and shape.region is None:
            raise UnsupportedError(
                f"A field without divergence meets {shape} only by running along the whole "
                "boundary, an equality that SOC cannot prove. Use method=KSoS(...) or "
                "Sampled(...), or another kernel."
            )


def validate_domain_size(domain: Box) -> None:
    """The margins take high powers of the bandwidth, which must not overflow."""
    if not all(map(math.isfinite, domain.low + domain.high)):
        raise ValueError(f"The domain must be finite, but is {domain}.")
    if not all(1e-20 <= width <= 1e20 for width in domain.widths):
        raise ValueError(
            f"Each input's range must be between 1e-20 and 1e20, but the domain is {domain}: "
            "rescale x."
        )


def collect_anchors(
    method: Method, conditions: list[AffineConstraint], domain: Box, device: torch.device
) -> tuple[Tensor, ...]:
    anchors: dict[Any, Tensor] = {}
    for condition in conditions:
        key = (
            (condition.region, condition.share)
            if condition.points is None
            else condition.constraint_index
        )
        if key not in anchors:
            points = condition.points
            if points is None and (found := method.anchors(condition, domain)) is not None:
                points = found.to(device)[None]
            if points is not None:
                anchors[key] = points
    return tuple(anchors.values())
