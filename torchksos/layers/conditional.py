"""A curve per sample, of a given shape for every context."""

import copy
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchksos.constraints.base import Constraint
from torchksos.constraints.conditions import AffineConstraint
from torchksos.domains.box import Box
from torchksos.fits.fit import Fit
from torchksos.layers.function import ShapeConstrainedFunction, validate_count
from torchksos.layers.mixture import Mixture, ScaleRange
from torchksos.tensors import as_float64, eager

# By the number of inputs, with the last for all larger ones. Each component takes one solve a step.
DEFAULT_COMPONENT_COUNTS = (16, 8)
# Likewise: the width of the step that each component starts with, as a share of the input's range.
STEP_WIDTHS = (0.1, 0.25)
# Their height in units of theta, along an input where the start is flat. If all components start
# on one side of the data, the softmax collapses onto the nearest one.
FLAT_START_RISE = 4.0
# The factor on the unit of theta, so that the components keep pace with the network's weights.
UNIT_FACTOR = 3.0
# With two inputs the default is coarser than a single function's, whose program is 5 times larger.
TWO_INPUT_KNOT_COUNT = 8**2


class ConditionalShapeConstrainedFunction(Mixture):
    """A learnable function `f(x, context)` that has the given shape in x for every context.

        f(x, c) = shift(c) + scale(c) · Σ_k softmax(logits(c))_k f_k(x)

    The components f_k are the channels of a `ShapeConstrainedFunction`. Every constraint is convex,
    so it holds for their mixture, and no program is solved per sample. A small network gives the
    logits, and also the shift and the positive scale if the constraints allow them.

    With one input, x is `(B, M)`, the context `(B, F)` and the result `(B, M)`. With d inputs, x is
    `(B, M, d)`. B stands for any axes that broadcast; x without them is shared by all contexts.

    Args:
        constraints: Shapes such as `Increasing()`. Their bounds are the same for all contexts.
        domain: The box where they hold; its ends give the number of inputs.
        context_features: F, the width of a context.
        components: K, the number of functions that are mixed; by default 16 with one input, else 8.
        hidden_features: The widths of the network's hidden layers. `()` makes it linear, for a
            context that comes from an encoder.
        **options: Passed to `ShapeConstrainedFunction`, such as `initial`, `knots` and `kernel`.

    Example:
        >>> import torchksos as ks
        >>> quantiles = ks.ConditionalShapeConstrainedFunction([ks.Increasing()], ks.Box(0, 1), 5)
        >>> quantiles(torch.rand(10, 3), torch.randn(10, 5)).shape
        torch.Size([10, 3])
        >>> quantiles.fit().certify().holds
        True
    """

    functions: ShapeConstrainedFunction

    def __init__(
        self,
        constraints: Iterable[Constraint] | Constraint,
        domain: Box,
        context_features: int,
        components: int | None = None,
        *,
        hidden_features: Sequence[int] = (64, 64),
        **options: Any,
    ) -> None:
        widths = [validate_count("context_features", context_features)]
        widths += [validate_count("Each of hidden_features", width) for width in hidden_features]
        input_count = domain.inputs if isinstance(domain, Box) else 1
        if components is None:
            components = DEFAULT_COMPONENT_COUNTS[input_count > 1]
        if input_count == 2:
            options = {"knots": TWO_INPUT_KNOT_COUNT, **options}
        components = validate_count("components", components)
        functions = ShapeConstrainedFunction(constraints, domain, components, **options)
        conditions = functions.list_conditions()
        if any(shape.numel() > 1 for c in conditions for shape in c.batch_shapes()):
            raise ValueError(
                "The bounds of a conditional function are the same for all contexts, but one has "
                "batch axes. For bounds that differ per sample, rescale the result."
            )
        if components > 1:
            _diversify_components(functions)

        gate = nn.Sequential()
        for input_width, output_width in itertools.pairwise(widths):
            gate.extend([nn.Linear(input_width, output_width), nn.SiLU()])
        gate.append(nn.Linear(widths[-1], components + 2))
        regression = functions.regression
        has_learned_bounds = any(True for _ in regression.constraints.parameters())
        scale_range = "one" if has_learned_bounds else _find_scale_range(conditions)
        reads_values = any(not any(term.order or ()) for c in conditions for term in c.terms)
        allows_shift = regression.kernel.allows_intercept and not reads_values
        super().__init__(functions, gate, scale_range, functions.unit.mean() * allows_shift)
        functions.unit.mul_(UNIT_FACTOR)

    forward = eager(Mixture.forward)
    derivative = eager(Mixture.derivative)
    inverse = eager(Mixture.inverse)

    def fit(self) -> Fit:
        """The K components as they are now. Their `certify()` holds for every context."""
        return self.functions.fit()

    def to_module(self) -> Mixture:
        """The same map without a solver, to save or export. It has a frozen copy of the network."""
        gate = copy.deepcopy(self.gate).requires_grad_(False)
        return Mixture(self.functions.to_module(), gate, self.scale_range, self.shift_unit.clone())


@torch.no_grad()
def _diversify_components(functions: ShapeConstrainedFunction) -> None:
    """Give each component a step at a position of its own, so that their mean stays near the start.

    Steps are the extreme increasing functions, so their mixtures reach all others. The projection
    turns them into the nearest functions of any other shape.
    """
    knots, start, count = functions.knots, functions.start[0], functions.channels
    input_count = knots.shape[1]
    positions = (knots - knots.amin(0)) / (knots.amax(0) - knots.amin(0)).clamp_min(1e-300)
    centred = positions - positions.mean(0)
    rises = start @ centred / centred.square().sum(0).clamp_min(1e-300)
    unit = functions.unit[0] / input_count
    directions = rises.new_tensor([sign or 1 for sign in functions.list_monotone_signs()])
    missing = (directions * FLAT_START_RISE * unit - rises).where(rises.abs() < unit / 2, 0.0)
    rises = rises + missing
    index = torch.arange(count)
    axes, centres = index % input_count, ((index + 0.5) / count).unsqueeze(-1)
    width, own = STEP_WIDTHS[input_count > 1], positions.T[axes]
    steps = (2 * (own - centres) / width).sigmoid()
    functions.start.add_(rises[axes, None] * (steps - own) + centred @ missing)
    functions.start.copy_(functions.fit()(knots))


def _find_scale_range(conditions: Sequence[AffineConstraint]) -> ScaleRange:
    """`g(f) + offset ≥ 0` is linear in f, so a negative offset allows only factors above one."""
    scale_range: ScaleRange = "positive"
    for condition in conditions:
        for offset in (entry.offset for entry in condition.entries):
            if not isinstance(offset, Tensor | float):
                return "one"
            if not as_float64(offset).any():
                continue
            is_scalar_inequality = condition.points is None and condition.size == 1
            if not is_scalar_inequality or (as_float64(offset) > 0).any():
                return "one"
            scale_range = "at_least_one"
    return scale_range
