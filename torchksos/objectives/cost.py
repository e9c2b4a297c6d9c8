"""The loss and the ridge of one call, in features."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchksos.features.feature_map import FeatureMap
from torchksos.objectives.losses import Loss
from torchksos.objectives.ridge import RIDGE_CEILING, RIDGE_FLOOR, compute_evidence_ridge
from torchksos.objectives.statistics import Sample
from torchksos.parameters import Positive
from torchksos.programs.conic import AffineMap, Block
from torchksos.tensors import as_float64

#: A y whose variance is below the first share of its squared mean is constant to rounding. It takes
#: the second share as its variance.
ROUNDING_VARIANCE_SHARE, CONSTANT_VARIANCE_SHARE = 1e-29, 1e-12
#: A weight of this share in place of zero leaves the hinge's multiplier an interior.
MIN_HINGE_WEIGHT = 1e-12
#: The noise level that sets a robust loss's ridge is at least this share of y's size.
MIN_NOISE_SHARE = 1e-2


@dataclass(frozen=True)
class Cost:
    """The objective in the user's units, as a function of w and the centred intercepts.

    The first axis of every tensor has the length B, or one.

    Attributes:
        ridge: `(B,)`, the factor of ‖w‖².
        intercept_ridge: `(1,)` or None, the factor of the squared intercepts.
        centre: `(B, Q)`, what is added to the intercepts' variables.
        target_scale: `(B,)`, the size of y about its centre; zero without data.
        rows: How many samples there are.
        power: The objective has the units of y to this power; None without data.
        gain: `(B,)`, what `Loss.gain` gives at that size.
        squared: The Gram matrix, the moment and the variance of y of a squared loss.
        hinge: Any other loss.
        squared_proxy: The Gram matrix, the moment and the ridge of a similar squared loss.
        output_target_scale: `(B, Q)`, the size of each of several outputs.
        is_separable: Whether it is a sum of one term for each output's function. If not, it is
            one term of all variables, and the ridge also falls on the intercepts' deviations from
            their mean.
    """

    ridge: Tensor
    intercept_ridge: Tensor | None
    centre: Tensor
    target_scale: Tensor
    rows: Tensor | float = 1.0
    power: int | None = None
    gain: Tensor | float = 1.0
    squared: tuple[Tensor, Tensor, Tensor] | None = None
    hinge: Block | None = None
    squared_proxy: tuple[Tensor, Tensor, Tensor] | None = None
    output_target_scale: Tensor | None = None
    is_separable: bool = True

    def select(self, pick: Callable[[Tensor], Tensor]) -> "Cost":
        """With `pick` of each tensor that has an axis of problems."""

        def visit(value: object) -> object:
            if isinstance(value, Block):
                rows = replace(
                    value.rows, matrix=pick(value.rows.matrix), offset=pick(value.rows.offset)
                )
                return replace(value, rows=rows, parameters=tuple(map(pick, value.parameters)))
            if isinstance(value, tuple):
                return tuple(map(visit, value))
            return pick(value) if isinstance(value, Tensor) and value.ndim else value

        return Cost(**{key: visit(value) for key, value in vars(self).items()})  # type: ignore[arg-type]


def build_cost(
    space: FeatureMap,
    sample: Sample | None,
    loss: Loss,
    ridge: Positive,
    intercept_ridge: Tensor | float | None,
    device: torch.device,
) -> Cost:
    """The data's cost with its ridge, which is chosen from the data unless the user gave one."""
    penalty = None if intercept_ridge is None else as_float64(intercept_ridge, device).reshape(1)
    if sample is None:
        one = torch.ones(1, dtype=torch.float64, device=device)
        value = (ridge(one) / space.variance).clamp(1e-100, 1e100).reshape(1)
        return Cost(value, penalty, one.new_zeros(1, space.outputs), 0 * one)

    typical_weight, variance = sample.compute_typical_values()
    target_scale = _compute_target_scale(variance.mean(1), sample.centre.square().mean(1))
    hinge = loss.hinge(sample.get_weights().clamp_min(MIN_HINGE_WEIGHT / sample.y.shape[-1]))
    design = None if hinge is None else space.design(sample.x)
    size = target_scale if hinge is None else target_scale.where(target_scale > 0, 1.0)
    default, squared, squared_proxy, count = target_scale, None, None, sample.count_samples()
    if hinge is None or ridge.reference is None:
        squared = (*sample.moments(space, design), sample.target_variance)
    if squared is not None and ridge.reference is None:
        default, noise = compute_evidence_ridge(space, *squared, count, typical_weight)
        squared_proxy = (*squared[:2], default)
        default = (
            default if hinge is None else loss.ridge(default, noise.maximum(MIN_NOISE_SHARE * size))
        )
        default = _multiply(default, space.variance)
    gain = loss.gain(size)
    unit = gain if loss.power == 2 else gain * size ** (loss.power - 2)
    floor = RIDGE_FLOOR * unit if typical_weight is None else RIDGE_FLOOR * unit * typical_weight
    value = _multiply(ridge(default), 1 / space.variance)
    value = value.clamp(floor, 0 * floor + RIDGE_CEILING * unit)  # type: ignore[arg-type]
    cost = Cost(
        value if value.ndim else value.reshape(1),
        penalty,
        sample.centre
        if sample.centre.shape[1] == space.outputs
        else sample.centre.expand(-1, space.outputs),
        target_scale,
        count.mean(1) if isinstance(count, Tensor) else count,
        loss.power,
        gain,
        output_target_scale=_compute_target_scale(variance, sample.centre.square())
        if variance.shape[1] > 1
        else None,
    )
    if hinge is None or design is None:
        return replace(cost, squared=squared, squared_proxy=squared and (*squared[:2], cost.ridge))
    targets = sample.y if sample.weights is None else sample.y.where(sample.weights > 0, 0)
    rows = AffineMap(design, -targets, space.output_columns(device))
    return replace(cost, hinge=Block("hinge", rows, hinge), squared_proxy=squared_proxy)


def _multiply(value: Tensor, factor: Tensor | float) -> Tensor:
    return value if isinstance(factor, float) and factor == 1 else value * factor


def _compute_target_scale(variance: Tensor, level: Tensor) -> Tensor:
    """The standard deviation, or a share of the mean of a constant y. Zero only if y is."""
    variance = variance.where(
        variance > ROUNDING_VARIANCE_SHARE * level, CONSTANT_VARIANCE_SHARE * level
    )
    return (
        variance.sqrt()
        if not variance.requires_grad
        else (variance + 1e-300).sqrt() * (variance > 0)
    )
