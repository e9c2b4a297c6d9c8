"""Evaluating a fit beyond its domain, and rounding its values onto their bounds."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from torchksos.constraints.conditions import AffineConstraint
from torchksos.domains.box import BOUNDARY_TOLERANCE, Box
from torchksos.errors import OutsideDomainError
from torchksos.fits.outside_rule import (
    CURVATURE_SIGNS,
    Limit,
    Rule,
    as_limit,
    as_local_limit,
    choose_rule,
    value_conditions,
)
from torchksos.fits.pinned_bounds import find_pinned_bounds, is_distribution_function
from torchksos.kernels.base import Order, raised
from torchksos.objectives.problem import Problem
from torchksos.tensors import cat_problems, is_traced

#: A derivative `(B, M, Q)` of the kernel expansion at points `(B, M, d)`.
Expansion = Callable[[Tensor, Order], Tensor]
#: The share of the data's scale by which a value outside the domain may miss a check.
CHECK_TOLERANCE = 1e-9


class Extension(nn.Module):
    """Applies a `Rule` to the functions of B problems. A buffer that is not needed is None.

    Args:
        box: The domain's corners, `(2, d)`.
        local_limits: The limits that hold on a box only, each with its box.
        offsets: `(B, limits)`, those of the rule's limits and then of the local ones.
        checks: `(B, K, Q + 1)`, the coefficients and offsets of the inequalities on values that
            an outside query must meet, each within its box of `check_boxes` `(2, K, d)`.
        tolerance: `(B,)`, by how much a value may miss a check.
        slopes: `(B, 2, d, Q)`, the slopes below and above the convex and the concave inputs.
    """

    problem_buffers = ("offsets", "checks", "tolerance", "slopes")
    domain: Box
    rule: Rule
    local_limits: tuple[tuple[Limit, Box], ...]
    box: Tensor
    offsets: Tensor | None
    checks: Tensor | None
    check_boxes: Tensor | None
    tolerance: Tensor | None
    slopes: Tensor | None

    def __init__(
        self,
        domain: Box,
        rule: Rule,
        box: Tensor,
        local_limits: tuple[tuple[Limit, Box], ...] = (),
        offsets: Tensor | None = None,
        checks: Tensor | None = None,
        check_boxes: Tensor | None = None,
        tolerance: Tensor | None = None,
        slopes: Tensor | None = None,
    ) -> None:
        super().__init__()
        vars(self).update(domain=domain, rule=rule, local_limits=local_limits)
        self._buffers.update(
            box=box,
            offsets=offsets,
            checks=checks,
            check_boxes=check_boxes,
            tolerance=tolerance,
            slopes=slopes,
        )

    def replace_slopes(self, slopes: Tensor) -> "Extension":
        buffers: dict[str, Any] = {**self._buffers, "slopes": slopes}
        return Extension(self.domain, self.rule, local_limits=self.local_limits, **buffers)

    def forward(
        self,
        expansion: Expansion,
        x: Tensor,
        order: Order,
        precision: float,
        dtype: torch.dtype,
        *,
        get_end_slopes: Callable[[], Tensor] | None = None,
        weights: Tensor | None = None,
        allow_nan: bool = True,
    ) -> Tensor:
        """A derivative `(B, M, Q)` of the extended functions, in float64.

        Args:
            precision: The relative rounding error of the points.
            dtype: The dtype in which the values must meet their bounds.
            get_end_slopes: With one input, gives the slopes `(K, 2, Q)` at the ends of the
                K functions that the buffers describe. By default they come from `expansion`.
            weights: `(B, K)`, if `expansion` is this combination of them plus a constant.
            allow_nan: Whether points that are not finite are evaluated, or refused.
        """
        rule, (lower, upper) = self.rule, self.box
        edge = x.clamp(lower, upper)
        if not is_traced():
            # NaN is unequal to itself, so the usual query needs only this one host read.
            if torch.equal(edge, x):
                values = expansion(x, order)
                return values if any(order) else self._round_to_limits(values, x, dtype)
            if not allow_nan and not x.isfinite().all():
                raise ValueError("The query holds NaN or infinite values.")
        if "expansion" in rule.modes:
            return expansion(x, order)

        beyond = (x < lower) | (x > upper)
        if rule.modes != ("linear",):
            edge, beyond = self._absorb_rounding(x, edge, precision)
        slopes = self.slopes
        if rule.modes == ("linear",):
            slopes = get_end_slopes() if get_end_slopes else expansion(self.box[None], (1,))
            slopes = slopes.unsqueeze(2)
        if slopes is not None and weights is not None:
            slopes = (weights @ slopes.flatten(1)).unflatten(1, slopes.shape[1:])
        values = self._extrapolate(expansion, x, edge, beyond, order, slopes)

        refusals = [beyond[..., axis] for axis, mode in enumerate(rule.modes) if mode == "raise"]
        outside = beyond.any(-1, keepdim=True)
        if rule.extrapolates and (rule.limits or self.checks is not None):
            jets = values[None]
            if any(order):
                plain = self._extrapolate(expansion, x, edge, beyond, (0,) * len(order), slopes)
                jets = torch.stack([plain, values])
            jets = self._project_jets(jets).where(outside, jets)
            if self.checks is not None:
                violations = self._find_violations(x, jets[0].detach(), weights)
                refusals.append(outside[..., 0] & violations)
            values = jets[-1]
        if not any(order) and self.offsets is not None:
            is_clamped = [mode in ("clamp", "raise") for mode in rule.modes]
            points = edge.where(torch.tensor(is_clamped, device=x.device), x).detach()
            rounded = self._round_to_limits(values, points, dtype)
            # A tangent that was asked for by name goes unchecked, and may be far past a limit.
            is_unchecked = rule.extrapolates and self.checks is None and rule.limits
            values = values.where(outside, rounded) if is_unchecked else rounded
        for refused in refusals:
            values = self._reject_queries(values, x, refused)
        return values

    def _absorb_rounding(self, x: Tensor, edge: Tensor, precision: float) -> tuple[Tensor, Tensor]:
        """The nearest points of the domain, and which coordinates are beyond rounding error of it.

        A point of the edge that rounding has put just outside keeps its derivatives.
        """
        lower, upper = self.box
        is_linear = torch.tensor([mode == "linear" for mode in self.rule.modes], device=x.device)
        slack = (BOUNDARY_TOLERANCE * (upper - lower) + precision * self.box.abs()) * ~is_linear
        beyond = (x < lower - slack[0]) | (x > upper + slack[1])
        return edge.detach() + (x - x.detach()).where(~beyond, 0.0), beyond

    def _extrapolate(
        self,
        expansion: Expansion,
        x: Tensor,
        edge: Tensor,
        beyond: Tensor,
        order: Order,
        slopes: Tensor | None,
    ) -> Tensor:
        """A derivative of `f(edge) + Σ_j (x_j - edge_j) slope_j`.

        The slope is `∂_j f(edge)` for a linear input of several, and otherwise a constant.
        """
        value, excess = expansion(edge, order), x - edge
        if any(order):
            crossing_count = (beyond * x.new_tensor(order)).sum(-1, keepdim=True)
            is_crossed = crossing_count > 0
            inside_value, value = value, value * ~is_crossed
        for axis, mode in enumerate(self.rule.modes):
            step = excess[..., axis, None]
            if mode == "linear" and len(order) > 1:
                change = step * expansion(edge, raised(order, axis))
                if any(order):
                    is_only_crossing = beyond[..., axis, None] & (crossing_count == 1)
                    change = change * ~is_crossed + inside_value * is_only_crossing * order[axis]
                value = value + change
            elif slopes is not None and (mode == "linear" or mode in CURVATURE_SIGNS):
                slope = slopes[:, :1, axis].where(step < 0, slopes[:, 1:, axis])
                if not any(order):
                    value = torch.addcmul(value, step, slope)
                elif order[axis] == sum(order) == 1:
                    value = slope.where(is_crossed, value)
        return value

    def _round_to_limits(self, values: Tensor, x: Tensor, dtype: torch.dtype) -> Tensor:
        """Values that meet their limits exactly, also in `dtype`. The gradient is unchanged."""
        if not self.rule.exact or self.offsets is None:
            return values
        detached, offsets = values.detach(), self.offsets.detach().unsqueeze(1)
        # Rounding to nearest is monotone, so it cannot cross a bound that `dtype` represents.
        bound_offsets = offsets if dtype == torch.float64 else _round_down(offsets, dtype)
        limits = [*((limit, None) for limit in self.rule.limits), *self.local_limits]
        outputs = list(detached.unbind(-1))
        for index in sorted(range(len(limits)), key=lambda index: None not in limits[index][0]):
            (high, low), box = limits[index]
            offset = (bound_offsets if None in (high, low) else offsets)[..., index]
            if box is not None:
                lower, upper = x.new_tensor([box.low, box.high])
                offset = offset.where(((x >= lower) & (x <= upper)).all(-1), torch.inf)
            if high is not None:
                minimum = (0 if low is None else outputs[low]) - offset
                outputs[high] = outputs[high].maximum(minimum)
            elif low is not None:
                outputs[low] = outputs[low].minimum(offset)
        return torch.stack(outputs, -1) + (values - detached)

    def _project_jets(self, jets: Tensor) -> Tensor:
        """Move values `jets[0]`, `(B, M, Q)`, onto the limits that they cross.

        `jets[1:]` are derivatives, which follow the value that is taken.
        """
        if self.offsets is None:
            return jets
        lifts, lowers = self.rule.lifts, self.rule.lowers
        outputs = list(jets.unbind(-1))
        is_value = (torch.arange(len(jets), device=jets.device) == 0)[:, None, None]
        numbered = list(enumerate(self.rule.limits))
        bounds = [item for item in numbered if None in item[1]]
        orders = [item for item in numbered if None not in item[1]]
        for index, (high, low) in bounds + (orders if lifts else orders[::-1]):
            offset = self.offsets[:, index, None].where(is_value, 0)
            if lifts and high is not None:
                least = (0 if low is None else outputs[low]) - offset
                outputs[high] = torch.where(outputs[high][:1] < least[:1], least, outputs[high])
            elif lowers and low is not None:
                most = (0 if high is None else outputs[high]) + offset
                outputs[low] = torch.where(outputs[low][:1] > most[:1], most, outputs[low])
        return torch.stack(outputs, -1)

    def _find_violations(self, x: Tensor, values: Tensor, weights: Tensor | None) -> Tensor:
        """`(B, M)`: whether the values `(B, M, Q)` at x break an inequality."""
        assert self.checks is not None and self.check_boxes is not None
        assert self.tolerance is not None
        tolerance = self.tolerance if weights is None else weights.detach() @ self.tolerance
        rows, offsets = self.checks[..., :-1].mT, self.checks[..., -1].unsqueeze(1)
        tolerance = tolerance[:, None, None] + 1e-14 * values.abs()
        lower, upper = self.check_boxes
        applies = ((x.unsqueeze(-2) >= lower) & (x.unsqueeze(-2) <= upper)).all(-1)
        return (applies & (values @ rows + offsets < -tolerance @ rows.abs())).any(-1)

    def _reject_queries(self, values: Tensor, x: Tensor, refused: Tensor) -> Tensor:
        """Raise if any query is refused. A traced graph cannot, so it gives NaN for those."""
        if is_traced():
            # A product makes the gradients NaN too.
            return values * torch.ones_like(values).where(~refused.unsqueeze(-1), torch.nan)
        if refused.any():
            point = x.expand(len(refused), -1, -1)[refused][0].tolist()
            raise OutsideDomainError(
                f"The query {point} lies outside {self.domain}, where no extension in force keeps "
                "the constraints. Fit with a wider domain=, or accept outside='clamp' or 'linear'."
            )
        return values

    def extra_repr(self) -> str:
        return f"{self.domain}, modes={self.rule.modes}"


def build_extension(
    problem: Problem, outside: str, hard: bool, clamps: bool, scale: Tensor, ok: Tensor | None
) -> Extension:
    """The extension for a layer's `outside=`.

    Args:
        hard: Whether the method guarantees the constraints.
        clamps: Whether some constraint forbids the tangent.
        scale: `(B, 1)` or `(B, Q)`, the size of each problem's values.
        ok: `(B,)`, which problems were solved; None if all were. The others have no limits.
    """
    domain = problem.domain
    pinned = find_pinned_bounds(problem) if hard else []
    rule = choose_rule(problem, outside, hard, clamps, is_distribution_function(pinned))
    on_values = value_conditions(problem)
    offsets = [c.entries[0].offset for c in on_values if as_limit(c)]
    local_limits = []
    for condition in problem.inequalities if hard else ():
        if local_limit := as_local_limit(condition):
            limit, box = local_limit
            # Only `"auto"` keeps a limit on the part of its box that is outside the domain.
            local_limits.append((limit, box if outside == "auto" else box & domain))
            offsets.append(condition.entries[0].offset)
    for bound in pinned:
        limit = (bound.output, None) if bound.sign > 0 else (None, bound.output)
        local_limits.append((limit, domain))
        offsets.append(bound.offset)

    buffers = {"offsets": _stack_columns(offsets, scale)} if offsets else {}
    if on_values and outside == "auto" and hard and rule.extrapolates:
        everywhere = Box.from_floats([-torch.inf] * domain.inputs, [torch.inf] * domain.inputs)
        hulls = [(c.region or everywhere).hull for c in on_values]
        entries = [entry for c in on_values for entry in _list_check_row(c, problem.space.outputs)]
        buffers["checks"] = _stack_columns(entries, scale).detach().unflatten(1, (len(hulls), -1))
        buffers["check_boxes"] = scale.new_tensor([[h.low for h in hulls], [h.high for h in hulls]])
        buffers["tolerance"] = CHECK_TOLERANCE * scale.detach().amax(1)
    if ok is not None and "offsets" in buffers:
        buffers["offsets"] = buffers["offsets"].where(ok.unsqueeze(-1), torch.inf)
    if ok is not None and "tolerance" in buffers:
        buffers["tolerance"] = buffers["tolerance"].where(ok, 1e300)
    corners = scale.new_tensor([domain.low, domain.high])
    return Extension(domain, rule, corners, tuple(local_limits), **buffers)


def _round_down(values: Tensor, dtype: torch.dtype) -> Tensor:
    """The greatest numbers of `dtype` that are at most the float64 `values`.

    This uses arithmetic alone: ONNX has no `nextafter`, and compilers drop a pair of casts.
    """
    info = torch.finfo(dtype)
    spacing = info.eps * 2.0 ** values.abs().clamp(info.tiny, info.max).log2().floor()
    return (values / spacing).floor() * spacing


def _stack_columns(columns: list[Any], like: Tensor) -> Tensor:
    """`(B, K)` or `(1, K)`, from K numbers or tensors `(B, 1)`."""
    if not any(isinstance(column, Tensor) for column in columns):
        return like.new_tensor([columns])
    return cat_problems(
        [c if isinstance(c, Tensor) else like.new_tensor([[c]]) for c in columns], 1
    )


def _list_check_row(condition: AffineConstraint, outputs: int) -> list[Any]:
    """The coefficient of each output in an inequality on values, and then its offset."""
    row: list[Any] = [0.0] * outputs + [condition.entries[0].offset]
    for term in condition.terms:
        row[term.output] = row[term.output] + term.coefficient
    return row
