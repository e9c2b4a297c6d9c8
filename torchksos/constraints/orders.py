"""Shapes on higher derivatives, and monotonicity in other orders than that of one input."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from torchksos.constraints.base import Constraint, Signature
from torchksos.constraints.conditions import AffineConstraint, Expression, Term


class _HigherOrder(Constraint):
    n: int
    input: int | None

    def __init__(self, n: int, input: int | None = None, **options: Any) -> None:
        super().__init__(**options)
        if not isinstance(n, int | np.integer) or n < 0:
            raise ValueError(f"{type(self).__name__} needs an integer n ≥ 0, not {n!r}.")
        self.n, self.input = int(n), input

    def signed(self, signature: Signature, count: int, sign: int) -> Iterator[AffineConstraint]:
        """The `count`-th derivative has this sign."""
        order = signature.order(
            *[self.validate_index(self.input, signature.inputs, "input")] * count
        )
        return self.between(signature, order, *((0.0, None) if sign > 0 else (None, 0.0)))

    def arguments(self) -> dict[str, Any]:
        return {"n": self.n, "input": self.input}


class NMonotone(_HigherOrder):
    """`sign · f⁽ⁿ⁾(x) ≥ 0`: non-negative for n = 0, increasing for 1, convex for 2, and so on.

    Args:
        n: The order of the derivative.
        input: The input that it is taken along; required when there are several.
        sign: 1, or -1 for `f⁽ⁿ⁾ ≤ 0`.
        region: Where it holds; by default the whole domain.
        output: The outputs that it constrains; by default all.

    Example:
        >>> NMonotone(3)  # a convex slope
        NMonotone(n=3)
    """

    def __init__(self, n: int, input: int | None = None, sign: int = 1, **options: Any) -> None:
        super().__init__(n, input, **options)
        if sign not in (1, -1):
            raise ValueError(f"sign must be 1 or -1, not {sign!r}.")
        self.sign = sign

    def conditions(self, signature: Signature) -> Iterator[AffineConstraint]:
        return self.signed(signature, self.n, self.sign)

    def arguments(self) -> dict[str, Any]:
        return {**super().arguments(), "sign": -1 if self.sign < 0 else None}


class AlternatingMonotone(_HigherOrder):
    """`(-1)ʲ f⁽ʲ⁾(x) ≥ 0` for j = 0, …, n, like `exp(-x)` or an Archimedean copula's generator.

    So `(-1)ʲ f⁽ʲ⁾` is non-negative, decreasing and convex for each j up to n - 2.

    Args:
        n: The highest derivative that has a sign.
        input: The input that it is taken along; required when there are several.
        region: Where it holds; by default the whole domain.
        output: The outputs that it constrains; by default all.

    Example:
        >>> AlternatingMonotone(2)  # non-negative, decreasing and convex
        AlternatingMonotone(n=2)
    """

    def conditions(self, signature: Signature) -> Iterator[AffineConstraint]:
        for count in range(self.n + 1):
            yield from self.signed(signature, count, (-1) ** count)


class _MultiInput(Constraint):
    def __init__(self, input: Sequence[int] | None = None, **options: Any) -> None:
        super().__init__(**options)
        self.input = input

    def arguments(self) -> dict[str, Any]:
        return {"input": self.input}


class MajorisationMonotone(_MultiInput):
    """`∂₁f ≥ ∂₂f ≥ … ≥ ∂_d f ≥ 0`: f increases in every input, and faster in an earlier one.

    That is monotonicity under unordered weak majorisation: `f(u) ≤ f(v)` whenever each partial
    sum `u₁ + … + uᵢ` is at most that of v. The inputs should share their units.

    Args:
        input: The inputs, from the steepest to the flattest; by default all, in their order.
        region: Where it holds; by default the whole domain.
        output: The outputs that it constrains; by default all.

    Example:
        >>> MajorisationMonotone([2, 0])  # ∂f/∂x₂ ≥ ∂f/∂x₀ ≥ 0
        MajorisationMonotone(input=[2, 0])
    """

    def conditions(self, signature: Signature) -> Iterator[AffineConstraint]:
        slopes = [
            signature.order(j) for j in self.validate_indices(self.input, signature.inputs, "input")
        ]
        for output in self.get_output_indices(signature):
            for steeper, flatter in itertools.pairwise(slopes):
                terms = (Term(1.0, steeper, output), Term(-1.0, flatter, output))
                yield self.condition(signature, Expression(terms))
        yield from self.between(signature, slopes[-1], 0.0, None)


class _Modular(_MultiInput):
    limits: tuple[float | None, float | None]

    def conditions(self, signature: Signature) -> Iterator[AffineConstraint]:
        axes = self.validate_indices(self.input, signature.inputs, "input")
        if len(axes) < 2:
            raise ValueError(f"{self} relates two inputs or more, but has only one.")
        for pair in itertools.combinations(axes, 2):
            yield from self.between(signature, signature.order(*pair), *self.limits)


class Supermodular(_Modular):
    """`∂²f/∂xᵢ∂xⱼ ≥ 0` for i ≠ j: the slope in one input increases with the others.

    That is, `f(max(u, v)) + f(min(u, v)) ≥ f(u) + f(v)`. Inputs in different groups of an
    `Additive` kernel do not interact, so there it is vacuous.

    Args:
        input: Two inputs or more, all of whose pairs it constrains; by default all.
        region: Where it holds; by default the whole domain.
        output: The outputs that it constrains; by default all.

    Example:
        >>> Supermodular([0, 1])
        Supermodular(input=[0, 1])
    """

    limits = (0.0, None)


class Submodular(_Modular):
    """`∂²f/∂xᵢ∂xⱼ ≤ 0` for i ≠ j: the slope in one input decreases with the others.

    Args:
        input: Two inputs or more, all of whose pairs it constrains; by default all.
        region: Where it holds; by default the whole domain.
        output: The outputs that it constrains; by default all.

    Example:
        >>> Submodular()
        Submodular()
    """

    limits = (None, 0.0)
