"""A batch of scalar functions as a layer evaluates them: mixed, interpolated and inverted."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchksos.errors import UnsupportedError
from torchksos.fits.interpolation import Interpolant, interpolate
from torchksos.fits.outside import Expansion
from torchksos.fits.predictor import Predictor
from torchksos.kernels.base import Order
from torchksos.tensors import is_traced

# Bisection leaves 2^-14 of the domain, from where Newton's method reaches rounding error. The
# counts are fixed so that the inverse can be compiled and vectorised.
BISECTION_STEPS = 14
NEWTON_STEPS = 6
# A value that is this far from the function's range, relative to its size, has no preimage.
RANGE_TOLERANCE = 1e-8
# From this many points per curve, mixing the tables costs less than mixing the values.
MIN_POINTS_FOR_MIXED_TABLE = 8
# The share of the domain that converts a derivative to the units of a value, for the probe.
PROBE_LENGTH = 0.25


@dataclass(frozen=True)
class Curves:
    """B scalar functions with a predictor's domain and its extension beyond the domain.

    Attributes:
        expansion: The functions inside the domain.
        count: B.
        weights: `(B, K)` if they are combinations of the predictor's K functions, else None.
        probe: `(B,)` or None. Its gradient is the sum of the absolute gradients of the results.
        get_end_slopes: With one input, the slopes `(K, 2, 1)` at the ends, before `weights`.
    """

    predictor: Predictor
    expansion: Expansion
    count: int
    weights: Tensor | None
    probe: Tensor | None
    get_end_slopes: Callable[[], Tensor]

    @classmethod
    def from_predictor(cls, predictor: Predictor, probe: Tensor | None = None) -> "Curves":
        """The predictor's own functions."""

        def get_end_slopes() -> Tensor:
            return predictor.expansion(predictor.extension.box[None], (1,))

        count = predictor.intercept.shape[0]
        return cls(predictor, interpolate(predictor), count, None, probe, get_end_slopes)

    @property
    def device(self) -> torch.device:
        return self.predictor.intercept.device

    @property
    def input_count(self) -> int:
        return self.predictor.inputs

    def mix(self, weights: Tensor, shift: Tensor) -> "Curves":
        """`shift[b] + Σ_k weights[b, k] f_k` of these K functions, with weights ≥ 0."""
        components = self.expansion
        mixed_table = components.combine(weights) if isinstance(components, Interpolant) else None

        def expand(x: Tensor, order: Order) -> Tensor:
            is_eager = not is_traced()
            if is_eager and len(x) == 1:
                mixed = weights @ components(x, order).squeeze(-1)
            elif is_eager and mixed_table and x.shape[1] >= MIN_POINTS_FOR_MIXED_TABLE:
                mixed = mixed_table(x, order).squeeze(-1)
            else:
                values = components(x.flatten(0, 1).unsqueeze(0), order)
                values = values.reshape(self.count, x.shape[0], x.shape[1])
                mixed = (weights.T.unsqueeze(-1) * values).sum(0)
            return (mixed if any(order) else mixed + shift.unsqueeze(-1)).unsqueeze(-1)

        probe = None if self.probe is None else weights.detach() @ self.probe
        return Curves(self.predictor, expand, weights.shape[0], weights, probe, self.get_end_slopes)

    def evaluate(self, x: Tensor, order: Order) -> Tensor:
        """A derivative `(B, M)`, in float64, at points `(B, M, d)` or `(1, M, d)` of any dtype."""
        self.predictor.validate_order(order)
        extension = self.predictor.extension
        dtype = x.dtype if x.is_floating_point() else torch.get_default_dtype()
        precision = torch.finfo(x.dtype if x.is_floating_point() else torch.float64).eps
        x = x.to(self.device, torch.float64).contiguous()
        values = extension(
            self.expansion,
            x,
            order,
            precision,
            dtype,
            get_end_slopes=self.get_end_slopes,
            weights=self.weights,
        ).squeeze(-1)
        if self.probe is None:
            return values
        lengths = (PROBE_LENGTH * width for width in extension.domain.widths)
        return _Probed.apply(values, self.probe, 1 / math.prod(map(pow, lengths, order)))

    def invert(self, y: Tensor, sign: int) -> Tensor:
        """The x `(B, M)`, in float64, at which monotone functions take the values y `(B, M)`.

        `sign` is 1 for increasing functions and -1 for decreasing ones. The result is NaN where
        y is outside the range. Its first and second derivatives follow the implicit function rule.
        """
        precision = torch.finfo(y.dtype if y.is_floating_point() else torch.float64).eps
        y = y.to(self.device, torch.float64).expand(self.count, -1)
        root, slope = self._find_root(y.detach(), sign)
        residual = self.evaluate(root.unsqueeze(-1), (0,)) - y
        scale = self.expansion(self.predictor.extension.box[None], (0,)).detach().abs().amax(1)
        tolerance = RANGE_TOLERANCE * (scale + y.detach().abs()) + precision * y.detach().abs()
        in_range = residual.detach().abs() <= tolerance
        # Each chord step has the value zero and makes one more order of derivatives exact.
        rate = slope.where(in_range & (sign * slope > 0), torch.inf).reciprocal()
        x = root - rate * (residual - residual.detach())
        residual = self.evaluate(x.unsqueeze(-1), (0,)) - y
        x = x - rate * (residual - residual.detach())
        return x.where(in_range, torch.nan)

    def _find_root(self, y: Tensor, sign: int) -> tuple[Tensor, Tensor]:
        """The x that comes nearest to the values y, and the slope there, without gradients."""
        extension = self.predictor.extension

        def evaluate(x: Tensor, order: int) -> Tensor:
            return self.expansion(x.unsqueeze(-1), (order,)).detach().squeeze(-1)

        first, last = extension.box[:, 0]
        lower, upper = first.expand_as(y), last.expand_as(y)
        x = (lower + upper) / 2
        for step in range(BISECTION_STEPS + NEWTON_STEPS):
            residual = evaluate(x, 0) - y
            is_above = sign * residual > 0
            lower, upper = lower.where(is_above, x), x.where(is_above, upper)
            middle = (lower + upper) / 2
            if step < BISECTION_STEPS:
                x = middle
            else:
                slope = evaluate(x, 1)
                x = (x - residual / slope).clamp(lower, upper).where(sign * slope > 0, middle)

        ends = extension.box.T
        # These are the slopes with which the extension continues.
        values, slopes = evaluate(ends, 0), self.get_end_slopes()[..., 0]
        slopes = (slopes if self.weights is None else self.weights @ slopes).detach()
        slope = evaluate(x, 1)
        for index, outward in ((0, -sign), (1, sign)):
            excess, end_slope = y - values[:, index, None], slopes[:, index, None]
            is_beyond = outward * excess > 0
            step_length = torch.zeros_like(excess)
            if extension.rule.modes[0] == "linear":
                step_length = (excess / end_slope).where(sign * end_slope > 0, 0.0)
            x, slope = (
                (ends[:, index] + step_length).where(is_beyond, x),
                end_slope.where(is_beyond, slope),
            )
        return x, slope


class FeatureCurves:
    """The features of one input as tables, from which `Curves` take one matrix product."""

    def __init__(self, features: Curves) -> None:
        assert isinstance(features.expansion, Interpolant)
        self.predictor, self.interpolant = features.predictor, features.expansion
        self.end_slopes = features.get_end_slopes().squeeze(-1)

    def combine(self, z: Tensor, probe: Tensor | None) -> Curves:
        """The functions with the coefficients `(C, n)`."""

        def get_end_slopes() -> Tensor:
            return (z @ self.end_slopes).unsqueeze(-1)

        return Curves(
            self.predictor, self.interpolant.combine(z), len(z), None, probe, get_end_slopes
        )


class _Probed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, probe: Tensor, factor: float) -> Tensor:
        ctx.factor = factor
        return values.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        return gradient, ctx.factor * gradient.detach().abs().sum(1), None


def validate_invertible(sign: int) -> None:
    if not sign:
        raise UnsupportedError(
            "Only a monotone function of one input has an inverse: add Increasing() or "
            "Decreasing(), without region=, to the constraints."
        )
