"""Where other constraints can force an inequality to be an equality, which leaves no margin."""

from torch import Tensor

from torchksos.constraints.implicit_equalities import find_cancelling_groups
from torchksos.errors import UnsupportedError
from torchksos.planning.parts import Part
from torchksos.tensors import cat_problems

#: The most points of one equality that become vertices, with one covered input and with several.
MAX_TIGHT_POINTS, MAX_TIGHT_LATTICE_POINTS = 256, 4


def find_tight_points(part: Part, input: int, thorough: bool) -> Tensor | None:
    """`(B, K)`: the equalities' points and the regions' inner ends, along one input.

    Unless `thorough`, only those of constraints that together read all terms of the part.
    """
    problem, domain = part.problem, part.problem.domain
    keys = {(term.order, term.output) for term in part.constraint.terms}
    others = [
        other
        for other in problem.conditions
        if other.region or other.points is not None
        if thorough or any((term.order, term.output) in keys for term in other.terms)
    ]
    fixed = {(t.order, t.output) for c in others if c is not part.constraint for t in c.terms}
    if not (thorough or keys <= fixed):
        return None
    limit = MAX_TIGHT_POINTS if len(part.varying_inputs) < 2 else MAX_TIGHT_LATTICE_POINTS
    pins = {id(c.points): c.points for c in others if c.points is not None}
    found = [points[..., input] for points in pins.values() if points.shape[1] <= limit]
    # Two bounds on one region have its ends in common, which forces nothing there.
    hulls = [
        c.region.hull
        for c in others
        if c.region and (thorough or c.region != part.constraint.region)
    ]
    ends = {end for hull in hulls for end in (hull.low[input], hull.high[input])}
    if inner := sorted(end for end in ends if domain.low[input] < end < domain.high[input]):
        found.append(problem.cost.ridge.new_tensor([inner]))
    return cat_problems(found, 1) if found else None


def has_implicit_equality(part: Part) -> bool:
    """Whether other inequalities make the part an equality on whole cells of its region."""
    problem, constraint = part.problem, part.constraint
    if not part.has_constants or not any(c is constraint for c in problem.opposed):
        return False
    nearby = [
        c for c in problem.opposed if c.get_region(problem.domain).hull.intersects(part.region)
    ]
    for group in find_cancelling_groups(constraint, nearby):
        hulls = [part.region, *(c.get_region(problem.domain).hull for c in group)]
        overlaps = {
            j: min(hull.high[j] for hull in hulls) - max(hull.low[j] for hull in hulls)
            for j in part.inputs
        }
        shared_count = sum(overlaps[j] > 0 for j in part.varying_inputs)
        if min(overlaps.values()) < 0 or not shared_count:
            continue
        if shared_count < len(part.varying_inputs):
            others = " and ".join(dict.fromkeys(problem.names[c.constraint_index] for c in group))
            raise UnsupportedError(
                f"{part.name} and {others} force an equality along a whole face, which SOC "
                "cannot prove. Leave a gap between their regions, or use an Additive kernel, "
                "Sampled or KSoS."
            )
        return True
    return False
