"""Which constraints an increasing warp of an input preserves, and their form after it."""

import math
from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from torchksos.constraints.conditions import AffineConstraint
from torchksos.domains.box import Box
from torchksos.errors import UnsupportedError
from torchksos.features.warp import BoundWarp


def is_warp_invariant(condition: AffineConstraint, axis: int) -> bool:
    """Whether `g(u(x))` meets the condition exactly when g does, for any increasing `u_axis`.

    The chain rule must leave the expression as it is, or multiply all of it by one positive slope.
    """
    if condition.varying or not isinstance(condition.region, Box | None):
        return False
    orders = {0 if term.order is None else term.order[axis] for term in condition.terms}
    offsets = (entry.offset for entry in condition.entries)
    return orders == {0} or (orders == {1} and all(isinstance(c, float) and not c for c in offsets))


def warp_conditions(
    conditions: Iterable[AffineConstraint], warp: BoundWarp, names: tuple[str, ...]
) -> list[AffineConstraint]:
    """The conditions on g, for conditions on `g(warp(x))`."""
    warped = []
    for condition in conditions:
        for axis in set(warp.term_inputs):
            if not is_warp_invariant(condition, axis):
                raise UnsupportedError(
                    f"A warp of input {axis} does not preserve "
                    f"{names[condition.constraint_index]}. Leave "
                    "that input out of warp=, or give the layer this constraint before tune."
                )
        if condition.points is not None:
            condition = replace(condition, points=warp(condition.points))
        if condition.region is not None:
            region = _warp_box(condition.region.hull, warp, names[condition.constraint_index])
            condition = replace(condition, region=region)
        warped.append(condition)
    return warped


def _warp_box(box: Box, warp: BoundWarp, name: str) -> Box:
    ends = warp.box.new_tensor([box.low, box.high])
    has_inner_face = ((ends > warp.box[0]) & (ends < warp.box[1]))[:, warp.term_inputs].any()
    if has_inner_face and warp.scales.requires_grad and torch.is_grad_enabled():
        raise UnsupportedError(
            f"The region of {name} would move with the warp's parameters, and a region has no "
            "gradient. Use a Warp with learn=False."
        )
    finite = ends.abs() < math.inf
    return Box.from_floats(*warp(ends.where(finite, 0)).where(finite, ends).tolist())


@torch.no_grad()
def compute_chain_factors(
    conditions: Iterable[AffineConstraint], warp: BoundWarp, x: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """What the chain rule multiplies the conditions by: at least, at the points x, and at most."""
    orders = [c.terms[0].order or (0,) * x.shape[-1] for c in conditions]
    exponents = x.new_tensor(orders or [(0,) * x.shape[-1]])
    least, greatest = ((slopes**exponents).prod(-1) for slopes in warp.bound_slopes())
    at_points = (warp.derivative(x).unsqueeze(-2) ** exponents).prod(-1)
    return least.min(), at_points.amin(-1), greatest.max()
