"""The one place that reads the core's `Result`."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from torchksos.driver import Driver, Result
from torchksos.features.warp import BoundWarp
from torchksos.fits.fit import Fit
from torchksos.fits.fitted import FittedFunction
from torchksos.fits.interval import LivePosterior
from torchksos.fits.outside import build_extension
from torchksos.fits.predictor import build_predictor
from torchksos.fits.squares import InequalitySquares
from torchksos.fits.summary import Adaptation, DeferredBound, Plan, Summary
from torchksos.objectives.dataset import Dataset
from torchksos.objectives.problem import Problem
from torchksos.planning.sampled import Sampled
from torchksos.solvers import AutoSolver


@dataclass(frozen=True)
class LiveSummary:
    """Computes the summary when it is read. `Fit.detach` replaces it with the values."""

    result: Result
    bound: DeferredBound
    adaptation: Adaptation

    def __call__(self) -> Summary:
        return _summarise(self.result, self.bound, self.adaptation)


def build_fit(
    result: Result,
    driver: Driver,
    *,
    outside: str,
    hard: bool,
    clamps: bool,
    vector: bool,
    dataset: Dataset | None,
    warp: BoundWarp | None,
    adaptation: Adaptation,
) -> Fit:
    """The fit of a result. The options are those of `build_extension` and `FittedFunction`."""
    problem, z = result.problem, result.z
    ok = result.ok if result.failures else None
    extension = build_extension(problem, outside, hard, clamps, result.scale, ok)
    predictor = build_predictor(problem, z, extension, warp)
    dtype, schema = (torch.float64, None) if dataset is None else (dataset.dtype, dataset.schema)
    function = FittedFunction(predictor, problem.batch, vector, dtype, schema)
    # The bound outlives `detach`, so it must not keep the layer's warm starts.
    driver = Driver(driver.method, driver.solver)
    bound = DeferredBound(partial(driver.compute_lower_bound, settings=result.settings), problem)
    posterior, is_separable = None, problem.cost.is_separable and not problem.space.coupled
    if dataset is not None and problem.cost.squared is not None and is_separable:
        posterior = LivePosterior(problem, z, predictor, dataset)
    summary = LiveSummary(result, bound, adaptation)
    return Fit(function, problem.conditions, problem.names, summary, posterior)


def compute_sampled_bound(source: tuple[Problem, Tensor | int]) -> Tensor:
    """`(B,)`: the optimum of a problem whose inequalities hold at `Sampled`'s points only."""
    problem, points = source
    return Driver(Sampled(points), AutoSolver()).compute_lower_bound(problem, None)


def _summarise(result: Result, bound: DeferredBound, adaptation: Adaptation) -> Summary:
    (discretisation, attempt), problem, ok = result.last, result.problem, result.ok
    space, z = problem.space, result.z
    weight_norm = z[:, : space.latents * space.rank].norm(dim=1) * ok
    squares = [
        InequalitySquares(
            own.kernel,
            own.centres,
            own.factor,
            own.operator,
            own.size,
            own.frame,
            name=problem.names[constraint.constraint_index],
            points=points,
            _space=space,
            _domain=problem.domain,
            _condition=constraint,
            _weight_norm=weight_norm,
            _intercept=problem.cost.centre
            + z[:, space.size - space.outputs : space.size] * space.intercept,
            _index=torch.arange(problem.count, device=problem.device),
        )
        for own, constraint, points in discretisation.list_squares(attempt)
    ]
    return Summary(
        status=result.status,
        plan=Plan(
            tuple(summand.basis.plan for summand in space.summands), result.settings, adaptation
        ),
        ok=ok,
        errors=result.failures,
        scale=result.scale,
        objective=result.compute_objective(),
        norm=weight_norm / space.variance**0.5,
        ridge=(problem.cost.ridge * space.variance).expand(problem.count),
        squares=squares,
        lower_bound=bound,
    )
