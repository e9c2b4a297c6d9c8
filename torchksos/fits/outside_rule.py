"""Choosing how a fit goes on beyond its domain, so that it keeps its constraints."""

import itertools
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor

from torchksos.constraints.conditions import AffineConstraint
from torchksos.domains.box import Box
from torchksos.kernels.base import Order, raised
from torchksos.objectives.problem import Problem
from torchksos.programs.forms import list_read_summands

#: Along one input: the kernel expansion itself, the value at the edge, the tangent there, a
#: constant slope that keeps the function convex or concave, or none.
Mode = Literal["expansion", "clamp", "linear", "convex", "concave", "raise"]
CURVATURE_SIGNS: dict[Mode, int] = {"convex": 1, "concave": -1}
#: The outputs (high, low) of `f[high] - f[low] + offset ≥ 0`. A bound lacks one of them.
Limit = tuple[int | None, int | None]


@dataclass(frozen=True)
class Rule:
    """The mode of each input, and what to do where a tangent runs into a bound or another output.

    Attributes:
        limits: The bounds and orders that hold everywhere.
        lifts: Whether outside values may be raised to meet a limit, by a running maximum.
        lowers: Likewise for a running minimum.
        exact: Whether values are rounded onto their limits, which they miss by rounding at most.
    """

    modes: tuple[Mode, ...]
    limits: tuple[Limit, ...]
    lifts: bool
    lowers: bool
    exact: bool

    @property
    def extrapolates(self) -> bool:
        """Whether values beyond the domain can differ from all values inside it."""
        return any(mode == "linear" or mode in CURVATURE_SIGNS for mode in self.modes)


def choose_rule(problem: Problem, outside: Any, hard: bool, clamps: bool, saturates: bool) -> Rule:
    """The rule for a layer's `outside=`.

    Args:
        hard: Whether the method guarantees the constraints.
        clamps: Whether some constraint forbids the tangent.
        saturates: Whether the clamp is preferred wherever it keeps the constraints.
    """
    inputs, on_values = problem.domain.inputs, value_conditions(problem)
    limits = tuple(limit for condition in on_values if (limit := as_limit(condition)))
    if outside != "auto" or not problem.inequalities:
        mode: Mode = "expansion" if outside == "auto" else outside
        return Rule((mode,) * inputs, limits, False, False, hard)

    reaching = [c for c in problem.inequalities if _reaches_out(c, problem.domain)]
    shapes = [c for c in reaching if any(any(term.order or ()) for term in c.terms)]
    bounded = any(None in limit for limit in limits)
    ordered = any(None not in limit for limit in limits)
    # A repair swaps in a constant or another output's tangent, which must have the shape too.
    repairable = _shared(problem, shapes) and (not bounded or all(map(_allows_zero, shapes)))
    # A mixed derivative that no additive function has was dropped, but a repair would create one.
    repairable &= inputs == 1 or len({c.constraint_index for c in problem.conditions}) == len(
        problem.names
    )
    lifts, lowers = (repairable and all(_allows_kink(c, sign) for c in shapes) for sign in (1, -1))

    # The tangent lets gradients through, but only the clamp never has to refuse a query.
    mended = len(limits) == len(on_values) and (not limits or lifts or lowers)
    smooth = all(summand.basis.smoothness != 0 for summand in problem.space.summands)
    prefer_tangent = inputs == 1 and smooth and mended and not (ordered and bounded or saturates)

    orders = [_orders_read(problem, condition) for condition in reaching]

    def choose(axis: int) -> Mode:
        clamp = all(_survives_clamp(c, axis) for c in reaching)
        if clamp and not prefer_tangent:
            return "clamp"
        alone = all(s.inputs == (axis,) for s in problem.space.summands if axis in s.inputs)
        survives = (_survives_tangent(*pair, axis, alone) for pair in zip(reaching, orders))
        if not clamps and all(survives):
            return "linear"
        if clamp:
            return "clamp"
        if clamps or not _can_bound_slopes(problem, axis):
            return "raise"
        modes = (mode for mode in CURVATURE_SIGNS if _survive_slope(reaching, axis, mode, inputs))
        return next(modes, "raise")

    return Rule(tuple(map(choose, range(inputs))), limits, lifts, lowers, hard)


def value_conditions(problem: Problem) -> list[AffineConstraint]:
    """The inequalities on values alone that also bind outside the domain."""
    return [c for c in problem.inequalities if _reaches_out(c, problem.domain) and _on_values(c)]


def as_limit(condition: AffineConstraint) -> Limit | None:
    """The limit that an inequality on values states everywhere, if it does."""
    return None if condition.region else _get_limit(condition)


def as_local_limit(condition: AffineConstraint) -> tuple[Limit, Box] | None:
    """The limit that an inequality states on a box, if it does."""
    if not isinstance(condition.region, Box) or not _on_values(condition):
        return None
    limit = _get_limit(condition)
    return limit and (limit, condition.region)


def _get_limit(condition: AffineConstraint) -> Limit | None:
    signs = {t.coefficient: t.output for t in condition.terms if isinstance(t.coefficient, float)}
    if len(signs) != len(condition.terms) or not set(signs) <= {1.0, -1.0}:
        return None
    return signs.get(1.0), signs.get(-1.0)


def _reaches_out(condition: AffineConstraint, domain: Box) -> bool:
    return condition.region is None or (condition.region.hull & domain) != condition.region.hull


def _on_values(condition: AffineConstraint) -> bool:
    plain = condition.size == 1 and not condition.varying
    return plain and all(term.order is not None and not any(term.order) for term in condition.terms)


def _allows_zero(condition: AffineConstraint) -> bool:
    """Whether the condition holds where all its derivatives vanish."""
    if condition.varying or any(term.order is None for term in condition.terms):
        return False
    offsets: list[Any] = [entry.offset for entry in condition.entries]
    return all(is_all_true(o >= 0 if condition.size == 1 else o == 0) for o in offsets)


def is_all_true(mask: Tensor | bool) -> bool:
    """A comparison of numbers needs no tensor operation and no host read."""
    return mask if isinstance(mask, bool) else bool(mask.all())


def _allows_kink(condition: AffineConstraint, sign: int) -> bool:
    """Whether the maximum (sign 1) or the minimum of two functions that meet it meets it too."""
    return all(
        sum(order := term.order or ()) <= 1
        or (
            sum(order) == 2
            and (max(order) == 2 or condition.size > 1)
            and is_all_true(sign * term.coefficient >= 0)
        )
        for term in ([] if condition.varying else condition.terms)
    )


def _shared(problem: Problem, shapes: list[AffineConstraint]) -> bool:
    """Whether every shape binds each output alike, so that one output's tangent suits another."""
    bound: dict[int, set[int]] = {}
    for condition in shapes:
        outputs = {term.output for term in condition.terms}
        if len(outputs) > 1:
            return False
        bound.setdefault(condition.constraint_index, set()).update(outputs)
    return all(len(outputs) == problem.space.outputs for outputs in bound.values())


def _survives_clamp(condition: AffineConstraint, axis: int) -> bool:
    counts = {term.order[axis] for term in condition.terms if term.order is not None}
    if condition.varying or counts <= {0}:
        return not condition.varying
    return counts == {1} and condition.size == 1 and _allows_zero(condition)


def _orders_read(problem: Problem, condition: AffineConstraint) -> list[Order]:
    """Its derivatives that some function of the kernel has."""
    everything = range(len(problem.space.summands))
    return [t.order for t in condition.terms if list_read_summands(problem.space, t, everything)]


def _survives_tangent(
    condition: AffineConstraint, orders: list[Order], axis: int, alone: bool
) -> bool:
    """Inequalities on values pass here, since each query is checked against them."""
    if condition.varying or _on_values(condition):
        return not condition.varying
    if not all(map(any, orders)):
        return False
    along = {(order[axis], sum(order)) for order in orders}
    if alone:
        # The input adds a function of its own, which no other input's derivative sees.
        own = {pair for pair in along if pair[0]}
        if own <= {(1, 1)} or (condition.size > 1 and own == {(2, 2)}):
            return own <= {(1, 1)} or _allows_zero(condition)
    return along <= {(1, 1)} or (along == {(2, 2)} and _allows_zero(condition))


def is_slope_limit(condition: AffineConstraint, axis: int) -> bool:
    """Whether the condition is a constant bound on `∂f/∂x_axis` on the whole domain."""
    if condition.region or condition.varying or len(condition.terms) != 1:
        return False
    (term,) = condition.terms
    is_slope = term.order is not None and term.order[axis] == sum(term.order) == 1
    return is_slope and isinstance(term.coefficient, float) and term.coefficient != 0


def _can_bound_slopes(problem: Problem, axis: int) -> bool:
    """Whether the bases prove a bound of `∂f/∂x_axis` on the faces of that input."""
    summands = [summand for summand in problem.space.summands if axis in summand.inputs]
    return not problem.space.coupled and all(
        (s.basis.smoothness or 0) >= 2
        and not any(s.basis.get_level_count(index) for index in range(len(s.inputs)))
        for s in summands
    )


def _survive_slope(conditions: list[AffineConstraint], axis: int, mode: Mode, inputs: int) -> bool:
    """Whether all conditions hold under a constant slope along the input."""

    def survives(condition: AffineConstraint) -> bool:
        if _on_values(condition) or is_slope_limit(condition, axis):
            return True
        orders = [term.order or (0,) * inputs for term in condition.terms]
        if condition.varying or not all(map(any, orders)):
            return False
        if not any(order[axis] for order in orders):
            return True
        is_mixed = condition.size == 1 and all(1 == order[axis] < sum(order) for order in orders)
        is_curvature = _is_hessian(condition, CURVATURE_SIGNS[mode], inputs)
        return _allows_zero(condition) and (is_mixed or is_curvature)

    return all(map(survives, conditions))


def _is_hessian(condition: AffineConstraint, sign: int, inputs: int) -> bool:
    """Whether the entries are `sign` times one output's Hessian in some inputs."""
    terms, zero = condition.terms, (0,) * inputs
    axes = [axis for axis in range(inputs) if any(term.order[axis] for term in terms)]
    pairs = itertools.combinations_with_replacement(axes, 2)
    return (
        all(len(entry.terms) == 1 for entry in condition.entries)
        and [term.order for term in terms] == [raised(raised(zero, i), j) for i, j in pairs]
        and all(isinstance(term.coefficient, float) and term.coefficient == sign for term in terms)
        and len({term.output for term in terms}) == 1
    )
