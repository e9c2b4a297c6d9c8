"""Narrow features for interpolation points that are too dense for a smooth kernel.

To rounding, a smooth kernel has only a few features per length, which cannot meet more equalities.
"""

import math
from collections.abc import Sequence

import torch

from torchksos.constraints.conditions import AffineConstraint
from torchksos.domains.box import Box
from torchksos.kernels.base import Component
from torchksos.kernels.radial import Gaussian, Radial

#: Fewer points than this never need the narrow features.
MIN_POINT_COUNT = 10
#: Points are dense if this quantile of their distances to a neighbour is below this many lengths.
SPACING_QUANTILE, MAX_SPACING = 0.25, 0.5
#: The narrow kernel's variance relative to the given one's, so that it is used only where needed.
NARROW_WEIGHT = 1e-4
#: Its least bandwidth as a share of the range, by the number of inputs.
MIN_BANDWIDTH_SHARE = {1: 1 / 300, 2: 1 / 12, 3: 1 / 5}


def build_narrow_component(
    components: Sequence[Component],
    constraints: Sequence[AffineConstraint],
    domain: Box,
    required: bool | None,
) -> Component | None:
    """A Gaussian whose bandwidth is the points' spacing, if the kernel needs one.

    Args:
        required: A plan's decision; None to decide by the spacing.
    """
    pins = {
        id(c.points): c.points for c in constraints if c.points is not None and len(c.terms) == 1
    }
    if required is False or sum(points.shape[1] for points in pins.values()) < MIN_POINT_COUNT:
        return None
    kernels = [component.kernel for component in components]
    smooth = all(isinstance(k, Radial) and k.smoothness == math.inf for k in kernels)
    joint = all(len(component.inputs) == domain.inputs for component in components)
    if not (smooth and joint and domain.inputs in MIN_BANDWIDTH_SHARE):
        return None
    widths = kernels[0].scale.new_tensor(domain.widths)
    points = torch.cat([own[0].detach() for own in pins.values()]).unique(dim=0) / widths
    if len(points) < MIN_POINT_COUNT:
        return None
    distances = torch.cdist(points, points, compute_mode="donot_use_mm_for_euclid_dist")
    spacing = distances.fill_diagonal_(math.inf).amin(1).quantile(SPACING_QUANTILE).item()
    length = min(a / b for kernel in kernels for a, b in zip(kernel.lengths, domain.widths))
    share = max(spacing, MIN_BANDWIDTH_SHARE[domain.inputs])
    if not required and share > MAX_SPACING * length:
        return None
    narrow = Gaussian(widths * share, learn=False).bind(domain, widths.device)
    return Component(narrow, components[0].inputs, NARROW_WEIGHT * components[0].weight)
