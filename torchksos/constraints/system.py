"""Constraints that see the intercepts apart from the kernel's part of each output."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from torchksos.constraints.base import Constraint, Signature, as_order
from torchksos.constraints.coefficients import Coefficient, Differential, Piecewise
from torchksos.constraints.conditions import AffineConstraint, Expression, Term
from torchksos.tensors import as_float64, register_value


class InterceptBounds(Constraint):
    """`lower ≤ b ≤ upper` for each output's intercept b, which is `fit.intercept`.

    Args:
        lower: A number, a tensor whose axes are the batch's, or None.
        upper: Likewise.
        output: The outputs that it constrains; by default all.

    Example:
        >>> InterceptBounds(lower=0.0, output=1)
        InterceptBounds(lower=0.0, output=1)
    """

    lower: Any
    upper: Any

    def __init__(self, lower: Any = None, upper: Any = None, *, output: Any = None) -> None:
        super().__init__(output=output)
        if lower is None and upper is None:
            raise ValueError("InterceptBounds needs a lower bound, an upper bound or both.")
        if callable(lower) or callable(upper):
            raise TypeError("An intercept does not vary with x: bound it by numbers or tensors.")
        register_value(self, "lower", lower)
        register_value(self, "upper", upper)

    def conditions(self, signature: Signature) -> Iterator[AffineConstraint]:
        return self.between(signature, None, self.lower, self.upper)

    def arguments(self) -> dict[str, Any]:
        return {"lower": self.lower, "upper": self.upper}


class AffineSystem(Constraint):
    """`(b0 - U b)_i ≤ D_i (W f - f0)_i (x)` for each row i (Aubin-Frankowski and Szabó, 2020).

    Output q of the fit is `f_q + b_q`: the kernel's part and the intercept. Rows that hold on
    different regions go into different systems.

    Args:
        W: `(..., I, Q)`.
        D: One operator for all rows, or a list of I. An operator is an order of derivative (an
            integer or a tuple), or a mapping from orders to the numbers that multiply them.
        f0: None, one function of x for all rows, or a list of I functions or Nones. `SOC` needs
            each to be a `PolynomialFunction` or a `BoundedFunction`.
        U: `(..., I, Q)`. By default each intercept goes with its function: `D_i (W (f + b))_i`.
        b0: A number or `(..., I)`.
        region: Where it holds; by default the whole domain.

    Example:
        Two vehicles stay 5 apart, and neither reverses:

        >>> convoy = AffineSystem(W=[[1, -1], [1, 0], [0, 1]], D=[0, 1, 1], b0=[5, 0, 0])
    """

    W: Tensor
    U: Tensor | None
    b0: Any

    def __init__(
        self,
        W: Any,
        D: Any = 0,
        f0: Any = None,
        U: Any = None,
        b0: Any = 0.0,
        *,
        region: Any = None,
    ) -> None:
        super().__init__(region=region)
        shape = as_float64(W, name="W").shape
        if len(shape) < 2 or not shape.numel():
            raise ValueError(f"W must be a matrix (..., I, Q), but has the shape {tuple(shape)}.")
        if U is not None and as_float64(U, name="U").shape[-2:] != shape[-2:]:
            raise ValueError(f"U must have the rows and columns of W, {tuple(shape[-2:])}.")
        if as_float64(b0, name="b0").shape[-1:] not in ((), shape[-2:-1]):
            raise ValueError(f"b0 must be a number, or end in an axis of {shape[-2]}, as W's rows.")
        for name, value in (("W", W), ("U", U), ("b0", b0)):
            register_value(self, name, value)
        self.operators = [_read_operator(given) for given in _broadcast_to_rows(D, shape[-2], "D")]
        for row, function in enumerate(_broadcast_to_rows(f0, shape[-2], "f0")):
            if isinstance(function, Piecewise) or not (function is None or callable(function)):
                raise TypeError(f"f0 must hold smooth functions of x or None, not {function!r}.")
            setattr(self, f"reference{row}", function)

    def _resolve_entry(self, matrix: Tensor, row: int, output: int, signature: Signature) -> Any:
        """A fixed entry is a number, so that zeros add no term."""
        entry = matrix[..., row, output]
        if not entry.isfinite().all():
            raise ValueError("AffineSystem needs finite matrices W and U.")
        return self.resolve_value(
            entry if entry.ndim or entry.requires_grad else entry.item(), signature
        )

    def _build_terms(
        self, row: int, operator: dict[Any, float], signature: Signature
    ) -> Iterator[Term]:
        for output in range(signature.outputs):
            weight = self._resolve_entry(self.W, row, output, signature)
            yield from (Term(gain * weight, order, output) for order, gain in operator.items())
            if self.U is not None:
                # A term on values already holds the intercept.
                included_intercept = operator.get(signature.order(), 0.0) * weight
                yield Term(
                    self._resolve_entry(self.U, row, output, signature) - included_intercept,
                    None,
                    output,
                )

    def _build_offset(
        self, row: int, operator: dict[Any, float], signature: Signature
    ) -> Coefficient:
        b0 = self.b0[..., row] if isinstance(self.b0, Tensor) and self.b0.ndim else self.b0
        reference = getattr(self, f"reference{row}")
        if reference is None:
            return -self.resolve_value(b0, signature)
        if torch.as_tensor(b0).ndim:
            raise ValueError("With f0, all problems of a batch share b0: give it the shape (I,).")
        return -self.resolve_value(Differential(reference, operator, b0), signature)

    def conditions(self, signature: Signature) -> Iterator[AffineConstraint]:
        if self.W.shape[-1] != signature.outputs:
            raise ValueError(
                f"W has {self.W.shape[-1]} column(s) for {signature.outputs} output(s)."
            )
        for row, given in enumerate(self.operators):
            operator: dict[Any, float] = {}
            for order, gain in given.items():
                key = as_order(order, signature.inputs)
                operator[key] = operator.get(key, 0.0) + gain
            terms = tuple(
                term
                for term in self._build_terms(row, operator, signature)
                if isinstance(term.coefficient, Tensor) or term.coefficient
            )
            if not terms:
                raise ValueError(f"Row {row} of {self} is all zeros, so it constrains nothing.")
            offset = self._build_offset(row, operator, signature)
            yield self.condition(signature, Expression(terms, offset))

    def arguments(self) -> dict[str, Any]:
        return {"W": self.W}


def _broadcast_to_rows(value: Any, rows: int, name: str) -> list[Any]:
    listed = list(value) if isinstance(value, list | nn.ModuleList) else [value] * rows
    if len(listed) != rows:
        raise ValueError(f"{name} is a list of {len(listed)}, but W has {rows} row(s).")
    return listed


def _read_operator(given: Any) -> dict[Any, float]:
    pairs = given.items() if isinstance(given, Mapping) else [(given, 1.0)]
    operator = {tuple(o) if isinstance(o, list) else o: gain for o, gain in pairs}
    if not all(isinstance(g, float | int) and abs(g) < torch.inf for g in operator.values()):
        raise TypeError("D takes finite numbers as its factors. For other ones, use Affine.")
    return operator
