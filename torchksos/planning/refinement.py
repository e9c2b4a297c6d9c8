"""When the coverings of `SOC` change: after a failure, a costly margin or large coefficients."""

import math
import warnings
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch

from torchksos.arrays import to_numpy
from torchksos.errors import CoveringError, Error
from torchksos.objectives.problem import Problem
from torchksos.planning.base import Attempt, GapEstimator, Proposals, Settings
from torchksos.planning.lattice import NEGLIGIBLE_MARGIN_DEGREE
from torchksos.programs.forms import compute_section_values
from torchksos.solvers import StatusCode

if TYPE_CHECKING:
    from torchksos.planning.tightening import Tightening

#: Sections cancel, so evaluating a fit rounds by about 4e-16 of its coefficients' norm. That norm
#: is kept below this multiple of the data's scale.
COEFFICIENT_LIMIT = 7e5
#: The penalty on the coefficients that the features' own jitter amounts to, and the largest one.
MIN_COEFFICIENT_PENALTY, MAX_COEFFICIENT_PENALTY = 1e-13, 1.0
#: A penalty that was not enough grows by at least this factor.
MIN_PENALTY_GROWTH = 256.0
#: A norm below this share of the data's scale counts as a flat fit.
FLAT_NORM = 0.03
#: A flat fit is an error if it is this share above its relaxation; any fit warns from the second.
MAX_FLAT_GAP, WARNING_PRICE = 0.02, 0.2
#: Above this price on the finest cells, the margins read the norm itself.
MAX_FIXED_NORM_PRICE = 0.05
#: The size of an objective that counts as zero, in the program's units.
MIN_OBJECTIVE = 1e-9
MAX_LEVEL = 8
#: After this many failures the norm becomes a cone. Each further one multiplies the allowance.
FIXED_NORM_FAILURES, ALLOWANCE_GROWTH, MAX_FAILURES = 3, 100.0, 6


@dataclass(frozen=True)
class Policy:
    """The share of the objective that the tightening may cost, and whether cells may be halved."""

    tolerance: float
    adaptive: bool


def get_allowance_factor(settings: Settings) -> float:
    """Constraints that force an equality leave a feasible set as thin as the allowance.

    Its multipliers are as large as the inverse. A larger allowance gives the same fit, well
    conditioned.
    """
    return ALLOWANCE_GROWTH ** min(2, max(0, settings.failure_count - FIXED_NORM_FAILURES))


def _can_halve(tightening: "Tightening", times: int = 1) -> bool:
    affordable = all(covering.is_affordable(2**times) for covering in tightening.coverings)
    return (
        tightening.policy.adaptive and affordable and tightening.settings.level + times <= MAX_LEVEL
    )


def _count_halvings(tightening: "Tightening", limit: int) -> int:
    """How often the cells can be halved, up to `limit`."""
    return next((times for times in range(limit, 0, -1) if _can_halve(tightening, times)), 0)


def _switch_to_cone(settings: Settings) -> Settings:
    return settings._replace(level=0, conic=True, failure_count=FIXED_NORM_FAILURES)


def reduce_margins(tightening: "Tightening") -> Settings:
    """Finer cells, or else the cone, for a problem whose norm outgrows every fixed bound."""
    settings = tightening.settings
    if not _has_negligible_margins(tightening):
        times = _count_halvings(tightening, 2)
        return settings._replace(level=settings.level + times, conic=not times)
    return _switch_to_cone(settings)


def _has_negligible_margins(tightening: "Tightening") -> bool:
    return all(
        c.degree is None or (c.input_count == 1 and c.degree >= NEGLIGIBLE_MARGIN_DEGREE)
        for c in tightening.coverings
    )


def recover(tightening: "Tightening", index: int) -> Settings | Error | None:
    """Finer cells, then the cone, then larger allowances. None if the solver is at fault."""
    settings = tightening.settings._replace(failure_count=tightening.settings.failure_count + 1)
    low_degree = any(covering.degree in (0, 1) for covering in tightening.coverings)
    finer = settings._replace(level=settings.level + 1)
    if tightening.norm_bound is not None:
        if settings.failure_count < FIXED_NORM_FAILURES and _can_halve(tightening):
            return finer
        return _switch_to_cone(settings)
    if tightening.policy.adaptive and settings.failure_count <= MAX_FAILURES:
        needs_cells = not settings.conic or settings.failure_count == MAX_FAILURES
        return (
            finer
            if needs_cells and _can_halve(tightening) and not tightening.implicit
            else settings
        )
    if tightening.policy.adaptive and not low_degree and not tightening.implicit:
        return None
    return CoveringError(
        f"The constraints can be met{tightening.problem.element(index)}, but not with this "
        f"covering's margin. {_describe_remedy(tightening)}"
    )


def _describe_remedy(tightening: "Tightening") -> str:
    if tightening.implicit:
        return "Opposite constraints leave it no room: give them a band between them."
    if tightening.policy.adaptive:
        return "Use a smoother or an Additive kernel, or method=Sampled(...) or KSoS(...)."
    return "Use more cells or a higher degree, or let SOC() choose them."


def limit_coefficients(problem: Problem, settings: Settings, attempt: Attempt) -> Proposals:
    """A larger penalty for the problems whose coefficients are too large to evaluate well."""
    space, solution = problem.space, attempt.solution
    proposals: Proposals = {}
    sizes = np.zeros(problem.count)
    for columns, coefficients in compute_section_values(space, solution.z, False).items():
        summand = space.get_summand(columns)
        assert summand is not None
        norm = to_numpy(torch.linalg.vector_norm(coefficients, dim=1))
        sizes = np.fmax(sizes, norm * summand.basis.rounding / COEFFICIENT_LIMIT)
    present = max(settings.coefficient_penalty, MIN_COEFFICIENT_PENALTY)
    for index in np.flatnonzero((sizes > 1) & solution.solved).tolist():
        # The coefficients shrink as about the penalty's inverse root.
        penalty = 4.0 ** math.ceil(math.log(2 * present * min(sizes[index], 1e3) ** 2, 4))
        penalty = max(penalty, MIN_PENALTY_GROWTH * settings.coefficient_penalty)
        if present < MAX_COEFFICIENT_PENALTY:
            penalty = min(penalty, MAX_COEFFICIENT_PENALTY)
            proposals[index] = settings._replace(coefficient_penalty=penalty)
        else:
            proposals[index] = CoveringError(
                f"The constraints{problem.element(index)} need coefficients over "
                f"{COEFFICIENT_LIMIT:g} times the data's scale, whose rounding would break them. "
                "Narrow the bandwidth."
            )
    return proposals


def reduce_price(
    tightening: "Tightening", attempt: Attempt, estimate_gap: GapEstimator
) -> Proposals:
    """Finer cells for the problems whose tightening costs more than the tolerance."""
    solution, settings, policy = attempt.solution, tightening.settings, tightening.policy
    if not attempt.is_binding:
        return {}
    conic = tightening.norm_bound is None
    negligible = _has_negligible_margins(tightening)
    if negligible and not conic and attempt.program.is_quadratic:
        binding = to_numpy(solution.duals[0]).any((1, 2))
        if not (binding & (solution.codes == StatusCode.SOLVED)).any():
            return {}
    objective = np.abs(solution.objective.numpy(force=True)) + MIN_OBJECTIVE
    price = np.where(solution.solved, tightening.estimate_price(attempt) / objective, 0)
    flat = solution.solved & (conic and _find_flat_fits(tightening.problem, attempt))
    proposals: Proposals = {}
    if np.any(flat) and (tightening.implicit or not (negligible or settings.conic)):
        # A margin that has flattened a fit has no price to first order.
        price = np.where(flat, np.nan_to_num(estimate_gap()), price)
        if tightening.implicit or not _can_halve(tightening):
            for index in np.flatnonzero(flat & (price > MAX_FLAT_GAP)).tolist():
                proposals[index] = CoveringError(
                    f"The covering's margin leaves only a constant fit"
                    f"{tightening.problem.element(index)}, though the constraints allow a better "
                    f"one. {_describe_remedy(tightening)}"
                )
    if tightening.implicit or not policy.adaptive:
        return proposals
    for index in set(np.flatnonzero(price > policy.tolerance).tolist()) - set(proposals):
        # Halving the cells quarters the price.
        times = min(3, math.ceil(math.log(price[index] / policy.tolerance, 4)))
        times = _count_halvings(tightening, times)
        if times:
            proposals[index] = settings._replace(level=settings.level + times)
        elif not conic and price[index] > MAX_FIXED_NORM_PRICE:
            proposals[index] = settings._replace(conic=True)
        elif price[index] > WARNING_PRICE:
            warnings.warn(
                "The covering reached its limit while its margin still costs a large share of "
                f"the objective: see fit.gap. The shape holds. {_describe_remedy(tightening)}",
                stacklevel=2,
            )
    return proposals


def _find_flat_fits(problem: Problem, attempt: Attempt) -> np.ndarray:
    space = problem.space
    w = attempt.solution.z[:, : space.latents * space.rank].unflatten(1, (space.latents, -1))
    return (w.norm(dim=-1).amin(1) < FLAT_NORM).numpy(force=True)
