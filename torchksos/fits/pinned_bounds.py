"""The bounds that follow from pinning a monotone function at a corner of its domain."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torchksos.constraints.conditions import AffineConstraint
from torchksos.domains.box import BOUNDARY_TOLERANCE, Box
from torchksos.fits.outside_rule import is_all_true
from torchksos.objectives.problem import Problem


@dataclass(frozen=True)
class PinnedBound:
    """`sign · f[output] + offset ≥ 0` on the domain.

    Attributes:
        offset: `(B, 1)`; infinite for a problem that has no pin at the corner.
    """

    output: int
    sign: int
    offset: Tensor


def find_pinned_bounds(problem: Problem) -> list[PinnedBound]:
    """The minimum and maximum of each output that is monotone in all inputs, if they are pinned."""
    equalities, domain = problem.equalities, problem.domain
    if not equalities:
        return []
    directions = dict(filter(None, (_get_direction(c, domain) for c in problem.inequalities)))
    bounds = []
    for condition in equalities:
        (term, *other_terms), offset = condition.terms, condition.entries[0].offset
        signs = [directions.get((term.output, axis), 0) for axis in range(domain.inputs)]
        is_value = term.order is not None and not any(term.order) and not other_terms
        if not is_value or not all(signs) or condition.varying or condition.points is None:
            continue
        points = condition.points.detach()
        pinned_values = torch.as_tensor(
            -offset / term.coefficient,  # type: ignore[operator]
            dtype=points.dtype,
            device=points.device,
        ).detach()
        for sign in (1, -1):
            corner = [a if s == sign else b for s, a, b in zip(signs, domain.low, domain.high)]
            corner_point, widths = points.new_tensor([corner, domain.widths])
            corner_mask = ((points - corner_point).abs() <= BOUNDARY_TOLERANCE * widths).all(-1)
            if corner_mask.any():
                offsets = (-sign * pinned_values).where(corner_mask, torch.inf)
                bounds.append(PinnedBound(term.output, sign, offsets.amin(1, keepdim=True)))
    return bounds


def is_distribution_function(bounds: list[PinnedBound]) -> bool:
    """Whether an output is pinned at the minimum 0 and the maximum 1, as a CDF is."""
    lower = {b.output for b in bounds if b.sign > 0 and (b.offset == 0).all()}
    return any(b.output in lower and b.sign < 0 and (b.offset == 1).all() for b in bounds)


def _get_direction(condition: AffineConstraint, domain: Box) -> tuple[tuple[int, int], int] | None:
    """`((output, axis), ±1)` if the condition makes that slope's sign constant on the domain."""
    term, *other_terms = condition.terms
    if other_terms or condition.varying or not isinstance(term.coefficient, float):
        return None
    if sum(term.order or ()) != 1 or not term.coefficient or condition.get_region(domain) != domain:
        return None
    if not is_all_true(condition.entries[0].offset <= 0):  # type: ignore[operator]
        return None
    return (term.output, term.order.index(1)), 1 if term.coefficient > 0 else -1
