"""Bounds, monotonicity, convexity and interpolation."""

import itertools
import numbers
from collections.abc import Iterator, Sequence
from typing import Any

from torchksos.constraints.base import Constraint, Signature, as_order
from torchksos.constraints.conditions import AffineConstraint, Expression, Term
from torchksos.tensors import as_float64, as_tensor, register_value


class Bounded(Constraint):
    """`lower ≤ f(x) ≤ upper`.

    Args:
        lower: A number, a tensor whose axes are the batch's, a function of x, or None.
        upper: Likewise.
        region: Where it holds; by default the whole domain.
        output: The outputs that it constrains; by default all.

    Example:
        >>> probability = Bounded(0.0, 1.0)
    """

    lower: Any
    upper: Any

    def __init__(self, lower: Any = None, upper: Any = None, **options: Any) -> None:
        super().__init__(**options)
        if lower is None and upper is None:
            raise ValueError("Bounded needs a lower bound, an upper bound or both.")
        register_value(self, "lower", lower)
        register_value(self, "upper", upper)

    def conditions(self, signature: Signature) -> Iterator[AffineConstraint]:
        return self.between(signature, signature.order(), self.lower, self.upper)

    def arguments(self) -> dict[str, Any]:
        return {"lower": self.lower, "upper": self.upper}


class NonNegative(Constraint):
    """`f(x) ≥ 0`.

    Args:
        region: Where it holds; by default the whole domain.
        output: The outputs that it constrains; by default all.

    Example:
        >>> from torchksos import Box
        >>> late = NonNegative(region=Box(0.5, 1.0))
    """

    def conditions(self, signature: Signature) -> Iterator[AffineConstraint]:
        return self.between(signature, signature.order(), 0.0, None)


def _has_sign(slope: Any, sign: int) -> bool:
    """Whether a slope that is a number or a tensor has an entry of this sign."""
    if slope is None or callable(slope):
        return False
    return bool((sign * as_float64(slope, name="A slope") > 0).any())


class _Monotone(Constraint):
    min_slope: Any
    max_slope: Any

    def __init__(self, input: int | None, min_slope: Any, max_slope: Any, **options: Any) -> None:
        super().__init__(**options)
        self.input = input
        register_value(self, "min_slope", min_slope)
        register_value(self, "max_slope", max_slope)

    def conditions(self, signature: Signature) -> Iterator[AffineConstraint]:
        order = signature.order(self.validate_index(self.input, signature.inputs, "input"))
        return self.between(signature, order, self.min_slope, self.max_slope)

    def arguments(self) -> dict[str, Any]:
        slopes = {"min_slope": self.min_slope, "max_slope": self.max_slope}
        given = {k: v for k, v in slopes.items() if not isinstance(v, float | int) or v}
        return {"input": self.input, **given}


class Increasing(_Monotone):
    """`min_slope ≤ ∂f/∂x_input ≤ max_slope`.

    Args:
        input: The index of the input; required when there are several.
        min_slope: At least zero: a number, a tensor whose axes are the batch's, or a function.
        max_slope: Likewise, or None.
        region: Where it holds; by default the whole domain.
        output: The outputs that it constrains; by default all.

    Example:
        >>> bounded_slope = Increasing(input=0, max_slope=2.0)
    """

    def __init__(
        self, input: int | None = None, min_slope: Any = 0.0, max_slope: Any = None, **options: Any
    ) -> None:
        if min_slope is None or _has_sign(min_slope, -1):
            raise ValueError("Increasing needs min_slope ≥ 0. Use Affine for a slope of any sign.")
        super().__init__(input, min_slope, max_slope, **options)


class Decreasing(_Monotone):
    """`min_slope ≤ ∂f/∂x_input ≤ max_slope`, with signed slopes.

    Args:
        input: The index of the input; required when there are several.
        min_slope: The steepest slope allowed, a negative value; or None.
        max_slope: At most zero: a number, a tensor whose axes are the batch's, or a function.
        region: Where it holds; by default the whole domain.
        output: The outputs that it constrains; by default all.

    Example:
        >>> call_price = Decreasing(min_slope=-1.0)
    """

    def __init__(
        self, input: int | None = None, min_slope: Any = None, max_slope: Any = 0.0, **options: Any
    ) -> None:
        if max_slope is None or _has_sign(min_slope, 1) or _has_sign(max_slope, 1):
            raise ValueError("Slopes are signed: those of Decreasing must be at most zero.")
        super().__init__(input, min_slope, max_slope, **options)


class _Curvature(Constraint):
    sign: float

    def __init__(self, input: int | Sequence[int] | None = None, **options: Any) -> None:
        super().__init__(**options)
        self.input = input

    def conditions(self, signature: Signature) -> Iterator[AffineConstraint]:
        axes = sorted(self.validate_indices(self.input, signature.inputs, "input"))
        orders = [
            signature.order(*pair) for pair in itertools.combinations_with_replacement(axes, 2)
        ]
        for output in self.get_output_indices(signature):
            entries = (Expression((Term(self.sign, order, output),)) for order in orders)
            yield self.condition(signature, *entries)

    def arguments(self) -> dict[str, Any]:
        return {"input": self.input}


class Convex(_Curvature):
    """The Hessian is positive semidefinite.

    Args:
        input: One input or several, jointly in which f is convex; by default all.
        region: Where it holds; by default the whole domain.
        output: The outputs that it constrains; by default all.

    Example:
        >>> jointly, separately = Convex([0, 1]), [Convex(0), Convex(1)]
    """

    sign = 1.0


class Concave(_Curvature):
    """The Hessian is negative semidefinite.

    Args:
        input: One input or several, jointly in which f is concave; by default all.
        region: Where it holds; by default the whole domain.
        output: The outputs that it constrains; by default all.

    Example:
        >>> diminishing_returns = [Increasing(), Concave()]
    """

    sign = -1.0


class NonCrossing(Constraint):
    """Each output stays at least `gap` above the one before it.

    Args:
        gap: A number, a tensor whose axes are the batch's, or a function of x.
        order: `"increasing"`; `"decreasing"` if the first output is the highest; or the outputs'
            indices from the lowest to the highest.
        region: Where it holds; by default the whole domain.
        output: The outputs that it constrains; by default all.

    Example:
        >>> convoy = NonCrossing(gap=5.0, order="decreasing")
    """

    gap: Any

    def __init__(
        self, gap: Any = 0.0, order: str | Sequence[int] = "increasing", **options: Any
    ) -> None:
        super().__init__(**options)
        if isinstance(order, str) and order not in ("increasing", "decreasing"):
            raise ValueError(f"order must be 'increasing', 'decreasing' or indices, not {order!r}.")
        if not isinstance(order, str) and self.output is not None:
            raise ValueError("order already lists the outputs, so output= would be ignored.")
        self.order = order
        register_value(self, "gap", gap)

    def conditions(self, signature: Signature) -> Iterator[AffineConstraint]:
        if isinstance(self.order, str):
            chain = self.get_output_indices(signature)[:: 1 if self.order == "increasing" else -1]
        else:
            chain = self.validate_indices(self.order, signature.outputs, "output")
        if len(chain) < 2:
            raise ValueError(
                "NonCrossing needs two outputs or more: set outputs= or Pinball levels."
            )
        value = signature.order()
        for low, high in itertools.pairwise(chain):
            terms = (Term(1.0, value, high), Term(-1.0, value, low))
            yield self.condition(
                signature, Expression(terms, -self.resolve_finite_value(self.gap, signature))
            )

    def arguments(self) -> dict[str, Any]:
        return {"gap": self.gap, "order": self.order}


class Interpolates(Constraint):
    """`∂^order f(x_p) = y_p` at given points.

    Args:
        x: `(..., P, d)`. With one input also a number or `(P,)`; otherwise `(d,)` is one point.
        y: `(..., P)`, or `(..., P, Q)` with `outputs=Q` unless `output` names just one.
        order: The derivative that is interpolated; by default the value.
        output: The outputs that it constrains; by default all.

    Example:
        >>> ends = Interpolates([0.0, 1.0], [0.0, 1.0])
        >>> flat_start = Interpolates(0.0, 0.0, order=1)
    """

    x: Any
    y: Any

    def __init__(self, x: Any, y: Any, order: Any = 0, **options: Any) -> None:
        super().__init__(**options)
        register_value(self, "x", x)
        register_value(self, "y", y)
        self.order = order

    def inputs(self) -> int | None:
        x, y = as_tensor(self.x), as_tensor(self.y)
        return x.shape[-1] if x.ndim > 1 or (x.ndim == 1 and y.ndim == 0) else None

    def conditions(self, signature: Signature) -> Iterator[AffineConstraint]:
        points = self.read_equality_points(self.x, signature)
        y, outputs = as_float64(self.y, signature.device), self.get_output_indices(signature)
        if not signature.vector or isinstance(self.output, numbers.Integral):
            y = y.unsqueeze(-1)
        y = y.reshape(1, -1) if y.ndim < 2 else y
        if y.shape[-2] not in (1, points.shape[-2]) or y.shape[-1] not in (1, len(outputs)):
            raise ValueError(
                f"Interpolates has {points.shape[-2]} point(s) and {len(outputs)} output(s), "
                f"but y has the shape {tuple(as_tensor(self.y).shape)}."
            )
        if not y.isfinite().all():
            raise ValueError("Interpolates needs finite values y.")
        order = as_order(self.order, signature.inputs)
        for column, output in enumerate(outputs):
            entry = Expression((Term(1.0, order, output),), -y[..., column % y.shape[-1]])
            yield AffineConstraint((entry,), points=points)

    def arguments(self) -> dict[str, Any]:
        return {"x": self.x, "y": self.y, "order": self.order or None}
