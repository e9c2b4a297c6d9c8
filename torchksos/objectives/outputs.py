"""Solving outputs that no constraint couples as a batch of scalar problems."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from torchksos.constraints.coefficients import Coefficient
from torchksos.constraints.conditions import AffineConstraint, Expression
from torchksos.objectives.cost import Cost
from torchksos.objectives.problem import Problem
from torchksos.programs.conic import AffineMap


def split_outputs(problem: Problem) -> list[tuple[list[int], Problem]] | None:
    """The outputs that share each structure of constraints, with their problems in a batch.

    Output q of problem b is problem `b × len(outputs) + q`. None if outputs are coupled.
    """
    if problem.space.latents == 1 or not problem.cost.is_separable:
        return None
    by_output: list[list[AffineConstraint]] = [[] for _ in range(problem.space.outputs)]
    for constraint in problem.conditions:
        if len(outputs := {term.output for term in constraint.terms}) != 1:
            return None
        by_output[outputs.pop()].append(constraint)
    groups: dict[object, list[int]] = {}
    for output, constraints in enumerate(by_output):
        groups.setdefault(tuple(map(_describe_structure, constraints)), []).append(output)
    return [(own, _stack_outputs(problem, own, by_output)) for own in groups.values()]


def _describe_structure(constraint: AffineConstraint) -> object:
    def describe(coefficient: Coefficient) -> object:
        if isinstance(coefficient, Tensor):
            return coefficient.shape[1:]
        return coefficient if isinstance(coefficient, float) else id(coefficient)

    entries = tuple(
        (describe(e.offset), *((describe(t.coefficient), t.order) for t in e.terms))
        for e in constraint.entries
    )
    region = constraint.region and constraint.region.hull, type(constraint.region)
    points = None if constraint.points is None else constraint.points.shape[1:]
    return constraint.constraint_index, constraint.share, region, points, entries


def _stack_outputs(
    problem: Problem, outputs: list[int], by_output: list[list[AffineConstraint]]
) -> Problem:
    count = problem.count

    def fold(tensor: Tensor) -> Tensor:
        """From `(B, Q, …)` to `(B × len(outputs), 1, …)`, where either axis may be shared."""
        if tensor.shape[:2] == (1, 1):
            return tensor
        tensor = tensor if tensor.shape[1] == 1 else tensor[:, outputs]
        return tensor.expand(count, len(outputs), *tensor.shape[2:]).flatten(0, 1).unsqueeze(1)

    def stack[T](values: list[T]) -> T:
        if not isinstance(first := values[0], Tensor):
            return first
        if len(first) == 1 and not first.requires_grad and all(map(first.equal, values)):  # type: ignore[arg-type]
            return first
        return torch.stack([v.expand(count, *v.shape[1:]) for v in values], 1).flatten(0, 1)  # type: ignore[attr-defined,return-value]

    def stack_entries(entries: list[Expression]) -> Expression:
        terms = (
            replace(alike[0], coefficient=stack([term.coefficient for term in alike]), output=0)
            for alike in zip(*(entry.terms for entry in entries))
        )
        return Expression(tuple(terms), stack([entry.offset for entry in entries]))

    constraints = tuple(
        replace(
            alike[0],
            entries=tuple(stack_entries(list(own)) for own in zip(*(c.entries for c in alike))),
            points=stack([constraint.points for constraint in alike]),
        )
        for alike in zip(*(by_output[output] for output in outputs))
    )
    index = np.repeat(np.arange(count), len(outputs))
    space = replace(problem.space.select(torch.from_numpy(index).to(problem.device)), outputs=1)

    def repeat[T](value: T) -> T:
        return fold(value.view(-1, 1))[:, 0] if isinstance(value, Tensor) else value  # type: ignore[return-value]

    old = problem.cost
    target_scale = (
        old.target_scale.unsqueeze(-1)
        if old.output_target_scale is None
        else old.output_target_scale
    )
    cost = Cost(
        repeat(old.ridge),
        old.intercept_ridge,
        fold(old.centre),
        fold(target_scale)[:, 0],
        repeat(old.rows),
        old.power,
        repeat(old.gain),
        old.squared and (fold(old.squared[0]), fold(old.squared[1]), fold(old.squared[2])),
        squared_proxy=old.squared_proxy
        and (fold(old.squared_proxy[0]), fold(old.squared_proxy[1]), repeat(old.squared_proxy[2])),
    )
    if old.hinge is not None:
        rows, columns = old.hinge.rows, space.output_columns(problem.device)
        rows = AffineMap(fold(rows.matrix), fold(rows.offset), columns)
        parameters = tuple(map(fold, old.hinge.parameters))
        cost = replace(cost, hinge=replace(old.hinge, rows=rows, parameters=parameters))
    origins = problem.list_origins()[index]
    return replace(problem, space=space, conditions=constraints, cost=cost, origins=origins)


def join_outputs(
    problem: Problem, groups: list[list[int]], results: list[tuple[Tensor, Tensor]]
) -> tuple[Tensor, Tensor]:
    """z `(B, n)` and the scale `(B, Q)`, from those of each group's batch."""
    order = torch.from_numpy(np.argsort(sum(groups, []))).to(problem.device)
    z, scale = (
        torch.cat([tensor.unflatten(0, (problem.count, -1)) for tensor in tensors], 1)[:, order]
        for tensors in zip(*results)
    )
    rank = problem.space.rank
    return torch.cat([z[..., :rank].flatten(1), z[..., rank:].flatten(1)], 1), scale[..., 0]
