"""The base of all constraints, and the general affine ones."""

import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from torchksos.constraints.coefficients import Coefficient, resolve_coefficient
from torchksos.constraints.conditions import AffineConstraint, Expression, Term
from torchksos.domains.box import Box, Region
from torchksos.kernels.base import Order, raised
from torchksos.tensors import as_float64, as_tensor, register_value


@dataclass(frozen=True)
class Signature:
    """The inputs and outputs of the constrained function.

    Attributes:
        vector: Whether y has an axis of outputs. Quantile levels are outputs that share one y.
    """

    inputs: int
    outputs: int
    vector: bool
    device: torch.device

    def order(self, *axes: int) -> Order:
        """The multi-index of one derivative along each of these inputs."""
        order = (0,) * self.inputs
        for axis in axes:
            order = raised(order, axis)
        return order


def as_order(order: Any, inputs: int) -> Order:
    """A multi-index from a sequence, from an integer with one input, or from 0."""
    given = as_tensor(order, "order")
    counts = tuple(given.reshape(-1).tolist())
    counts = (0,) * inputs if given.ndim == 0 and counts == (0,) else counts
    if len(counts) != inputs or not all(isinstance(n, int) and n >= 0 for n in counts):
        raise ValueError(
            f"order must hold {inputs} non-negative integer(s), one per input, not {order}."
        )
    return counts


def read_points(points: Any, signature: Signature, name: str) -> Tensor:
    """Points `(..., P, d)`. A vector is P points with one input, and one point otherwise."""
    tensor = as_float64(points, signature.device, name)
    if tensor.ndim < 2:
        tensor = tensor.reshape(-1, 1) if signature.inputs == 1 else tensor.reshape(1, -1)
    if tensor.shape[-1] != signature.inputs or not tensor.numel() or not tensor.isfinite().all():
        raise ValueError(
            f"{name} needs finite points of shape (..., P, {signature.inputs}), "
            f"but got {tuple(tensor.shape)}."
        )
    return tensor.clone()


class Constraint(nn.Module):
    """A shape. Subclasses write `conditions`.

    Args:
        region: Where it holds; by default the whole domain.
        output: The output or quantile level that it constrains, or several; by default all.

    Example:
        >>> class Lipschitz(Constraint):
        ...     def conditions(self, signature):
        ...         return self.between(signature, signature.order(0), -1.0, 1.0)  # |f'| ≤ 1
    """

    #: Whether queries outside the domain must be clamped into it.
    clamps_outside = False

    def __init__(
        self, *, region: Region | None = None, output: int | Sequence[int] | None = None
    ) -> None:
        super().__init__()
        if not isinstance(region, Region | None):
            raise TypeError(f"region must be a Box(lower, upper), not {region!r}.")
        self.region, self.output = region, output

    def conditions(self, signature: Signature) -> Iterable[AffineConstraint]:
        raise NotImplementedError

    def inputs(self) -> int | None:
        """The number of inputs, if the constraint determines it."""
        return self.region.hull.inputs if self.region else None

    def get_output_indices(self, signature: Signature) -> list[int]:
        return self.validate_indices(self.output, signature.outputs, "output")

    def validate_indices(self, value: Any, count: int, kind: str) -> list[int]:
        """Checked indices of inputs or outputs, from one or several; None selects all."""
        if value is None:
            return list(range(count))
        is_sequence = isinstance(value, Sequence) and not isinstance(value, str)
        given = value if is_sequence or getattr(value, "ndim", None) else [value]
        indices = [self.validate_index(item, count, kind) for item in given]
        if not indices or len(set(indices)) < len(indices):
            raise ValueError(f"{self} must name at least one {kind}, and none twice.")
        return indices

    def validate_index(self, value: Any, count: int, kind: str) -> int:
        """A checked index of an input or an output; None is valid when there is only one."""
        if value is None and count > 1:
            raise ValueError(f"{self} needs {kind}=, since there are {count} {kind}s.")
        try:
            return range(count)[operator.index(0 if value is None else value)]
        except (IndexError, TypeError):
            raise ValueError(
                f"{self} names {kind} {value!r}, but needs one index from 0 to {count - 1}."
            ) from None

    def resolve_value(self, value: Any, signature: Signature) -> Coefficient:
        return resolve_coefficient(value, signature.device, type(self).__name__)

    def resolve_finite_value(self, value: Any, signature: Signature) -> Coefficient:
        """Like `resolve_value`, for a coefficient that must be finite."""
        resolved = self.resolve_value(value, signature)
        if isinstance(resolved, Tensor | float) and as_float64(resolved).isinf().any():
            raise ValueError(f"{self} has an infinite coefficient or offset.")
        return resolved

    def condition(self, signature: Signature, *entries: Expression) -> AffineConstraint:
        """`entries ≥ 0`, or `⪰ 0`, on the constraint's region."""
        region = self.region
        if isinstance(region, Box):
            region = region.expand(signature.inputs, f"The region of {self}")
        return AffineConstraint(entries, region)

    def read_equality_points(self, points: Any, signature: Signature) -> Tensor:
        """The points `(..., P, d)` of an equality, which must lie in the constraint's region."""
        tensor = read_points(points, signature, type(self).__name__)
        region = self.condition(signature).region
        if region and not region.contains(tensor).all():
            raise ValueError(f"{self} has points outside its region.")
        return tensor

    def between(
        self, signature: Signature, order: Order | None, lower: Any, upper: Any
    ) -> Iterator[AffineConstraint]:
        """`lower ≤ ∂^order f ≤ upper` for each constrained output. None or infinity is no bound."""
        for sign, bound in ((1.0, lower), (-1.0, upper)):
            value = None if bound is None else self.resolve_value(bound, signature)
            if value is None or (isinstance(value, float) and value == -sign * math.inf):
                continue
            if (
                isinstance(value, Tensor | float)
                and torch.as_tensor(value == sign * math.inf).any()
            ):
                raise ValueError(f"{self} has an infinite bound that no function can meet.")
            for output in self.get_output_indices(signature):
                terms = (Term(sign, order, output),)
                yield self.condition(signature, Expression(terms, -value if sign > 0 else value))

    def arguments(self) -> dict[str, Any]:
        """What the repr shows, besides the region and the output."""
        return {}

    def __repr__(self) -> str:
        def format_value(value: Any) -> str:
            if isinstance(value, Tensor):
                is_small = value.numel() <= 4
                return str(value.tolist()) if is_small else f"<tensor {tuple(value.shape)}>"
            return f"<{type(value).__name__}>" if callable(value) else repr(value)

        arguments = {**self.arguments(), "region": self.region, "output": self.output}
        listed = (
            f"{key}={format_value(value)}" for key, value in arguments.items() if value is not None
        )
        return f"{type(self).__name__}({', '.join(listed)})"


class Affine(Constraint):
    """`Σ_j c_j(x) ∂^{r_j} f_{q_j}(x) + offset(x) ≥ 0` on a region.

    Args:
        terms: Each a `Term`, or a tuple of its arguments.
        offset: A number, a tensor whose axes are the batch's, or a function of x.
        region: Where it holds; by default the whole domain.
        output: The outputs that terms without their own stand for in turn; by default all.

    Example:
        >>> decays = Affine([Term(-1.0, order=1), Term(-0.5)])  # f' ≤ -f / 2
    """

    offset: Any

    def __init__(self, terms: Sequence[Any], offset: Any = 0.0, **options: Any) -> None:
        super().__init__(**options)
        given = [terms] if isinstance(terms, Term) else terms
        if not isinstance(given, Sequence) or not all(isinstance(t, Term | tuple) for t in given):
            raise TypeError(f"terms must be a list of Term(coefficient, order), not {terms!r}.")
        listed = [term if isinstance(term, Term) else Term(*term) for term in given]
        if not listed:
            raise ValueError(f"{type(self).__name__} needs at least one term.")
        self.derivatives = [(term.order, term.output) for term in listed]
        for index, term in enumerate(listed):
            register_value(self, f"coefficient{index}", term.coefficient)
        register_value(self, "offset", offset)
        if self.output is not None and all(term.output is not None for term in listed):
            raise ValueError("Every term names its own output, so output= would be ignored.")

    def build_expressions(self, signature: Signature) -> Iterator[Expression]:
        has_explicit_outputs = all(output is not None for _, output in self.derivatives)
        for bound in [0] if has_explicit_outputs else self.get_output_indices(signature):
            terms = (
                Term(
                    self.resolve_finite_value(getattr(self, f"coefficient{index}"), signature),
                    None if order is None else as_order(order, signature.inputs),
                    bound
                    if output is None
                    else self.validate_index(output, signature.outputs, "output"),
                )
                for index, (order, output) in enumerate(self.derivatives)
            )
            yield Expression(tuple(terms), self.resolve_finite_value(self.offset, signature))

    def conditions(self, signature: Signature) -> Iterator[AffineConstraint]:
        return (self.condition(signature, entry) for entry in self.build_expressions(signature))

    def arguments(self) -> dict[str, Any]:
        return {"orders": [order for order, _ in self.derivatives]}


class Equality(Affine):
    """`Σ_j c_j(x) ∂^{r_j} f_{q_j}(x) + offset(x) = 0` at points.

    Args:
        terms: As for `Affine`.
        points: `(..., P, d)`.
        offset: As for `Affine`.
        output: As for `Affine`.

    Example:
        >>> grid = Box([0, 0], [1, 1]).points(25)
        >>> harmonic = Equality([Term(order=(2, 0)), Term(order=(0, 2))], grid)
    """

    points: Any

    def __init__(
        self, terms: Sequence[Any], points: Any, offset: Any = 0.0, **options: Any
    ) -> None:
        super().__init__(terms, offset, **options)
        register_value(self, "points", points)

    def inputs(self) -> int | None:
        points = as_tensor(self.points)
        return points.shape[-1] if points.ndim > 1 else None

    def conditions(self, signature: Signature) -> Iterator[AffineConstraint]:
        points = self.read_equality_points(self.points, signature)
        return (
            AffineConstraint((entry,), points=points) for entry in self.build_expressions(signature)
        )
