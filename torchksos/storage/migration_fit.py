"""The summary of a format 1 fit, read from the records of the workspace that it stored."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchksos.fits.fit import Fit
from torchksos.fits.result import compute_sampled_bound
from torchksos.fits.squares import InequalitySquares
from torchksos.fits.summary import DeferredBound, Plan, Summary
from torchksos.objectives.cost import Cost
from torchksos.objectives.problem import Problem
from torchksos.programs.conic import AffineMap, Block
from torchksos.storage.records import Fields
from torchksos.sum_of_squares import Frame
from torchksos.tables import ColumnSchema, Kind

#: The points per constraint of the relaxation that gives the gap of a fit under `SOC`.
RELAXATION_POINT_COUNT = 2048


@torch.no_grad()
def convert_fit(old: Fields) -> Fields:
    result, function = old["result"], old["function"]
    scheme, answer, problem = result.scheme, result.answer, result.scheme.problem
    space, scale, ok = problem.space, answer.scaling.variable, answer.solution.ok.clone()
    ok[list(result.failures)] = False
    z = answer.solution.z * scale.unsqueeze(-1)
    objective = (_evaluate_objective(answer) * answer.scaling.objective).where(ok, 0)
    square_rows = getattr(scheme, "rows", [])
    points = torch.cat([rows.points for rows in square_rows]) if square_rows else None
    # Only `Sampled` has points of its own, and it is its own relaxation.
    source = (_convert_problem(problem), RELAXATION_POINT_COUNT if points is None else points)
    bound = objective if hasattr(scheme, "points") else DeferredBound(compute_sampled_bound, source)
    summary = Summary(
        status=answer.solution.status,
        plan=Plan(tuple(summand.basis.plan for summand in space.summands), None),
        ok=ok,
        errors=result.failures,
        scale=scale.expand(len(z)).unsqueeze(-1),
        objective=objective,
        norm=z[:, : space.latents * space.rank].norm(dim=1) * ok / space.variance**0.5,
        ridge=(problem.cost.ridge * space.variance).expand(len(z)),
        squares=[_build_squares(scheme, answer, rows, z) for rows in square_rows],
        lower_bound=bound,
    )
    if labels := old.get("columns"):
        function.schema = build_schema(labels, len(labels))
    # An indexed fit kept the whole batch's workspace, beside the functions of its own problems.
    index = old["index"].flatten()
    constraints = tuple(constraint.select(index) for constraint in problem.conditions)
    fit = Fit(function, constraints, problem.names, summary.select(index)).detach()
    return {name.lstrip("_"): value for name, value in vars(fit).items()}


def build_schema(labels: tuple[str, ...] | None, column_count: int) -> ColumnSchema:
    """Format 1 knew numeric columns only."""
    kind: Kind = "number"
    return ColumnSchema(labels, (kind,) * column_count)


def convert_squares(old: Fields) -> Fields:
    problem, z = old["problem"], old["z"]
    space, intercept = problem.space, problem.cost.centre.expand(len(z), -1)
    if space.intercept:
        intercept = intercept + z[:, space.size - space.outputs : space.size]
    weight_norm = z[:, : space.latents * space.rank].norm(dim=1)
    return {
        "space": space,
        "domain": problem.domain,
        "weight_norm": weight_norm,
        "intercept": intercept,
    }


def _build_squares(scheme: Any, answer: Any, rows: Any, z: Tensor) -> InequalitySquares:
    condition, piece, centres = rows.condition, rows.piece, rows.points[rows.chosen]
    side = len(centres) * condition.size
    operator = answer.solution.outputs[piece.block][1][:, piece.group, :side, :side]
    unit = (rows.scale * answer.scaling.variable.unsqueeze(-1)).unsqueeze(-1)
    balance = rows.balance.repeat(1, len(centres))
    fields = convert_squares({"problem": scheme.problem, "z": z})
    return InequalitySquares(
        kernel=scheme.kernel,
        centres=centres,
        factor=rows.factor,
        operator=operator * unit / (balance.unsqueeze(-1) * balance.unsqueeze(-2)),
        size=condition.size,
        frame=Frame(),
        name=scheme.problem.names[condition.constraint_index],
        points=rows.points,
        _condition=condition,
        _index=torch.arange(len(z), device=z.device),
        **{f"_{name}": value for name, value in fields.items()},
    )


def _evaluate_objective(answer: Any) -> Tensor:
    """The value `(B,)` of the stored program at its solution."""
    program, z = answer.program, answer.solution.z
    slope = 0.5 * (program.quadratic @ z.unsqueeze(-1)).squeeze(-1) + program.linear
    value = (slope * z).sum(-1) + program.constant
    for block, output in zip(program.blocks, answer.solution.outputs):
        if block.kind == "squares":
            value = value + (block.parameters[1] * output[1].diagonal(0, -2, -1)).sum((1, 2))
        elif block.kind == "hinge":
            residual, (above, below, softness) = _convert_rows(block.rows)(z), block.parameters
            slope = (residual / softness.clamp_min(1e-200)).clamp(-below, above)
            value = value + (slope * (residual - 0.5 * softness * slope)).sum((1, 2))
    return value


def _convert_rows(rows: Any) -> AffineMap:
    return AffineMap(rows.matrix, rows.offset, rows.columns)


def _convert_problem(problem: Any) -> Problem:
    renamed = {"spread": "target_scale", "guide": "squared_proxy"}
    cost = Cost(**{renamed.get(key, key): value for key, value in vars(problem.cost).items()})
    if (hinge := cost.hinge) is not None:
        cost = replace(cost, hinge=Block("hinge", _convert_rows(hinge.rows), hinge.parameters))
    fields = (problem.space, problem.domain, problem.conditions, problem.names, problem.batch)
    return Problem(*fields, cost)
