"""Gradients of a program's answer, from the optimality conditions at that answer."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from torchksos.programs.conic import AffineMap, ConicProgram


class Sensitivity(NamedTuple):
    """The Newton step of the optimality conditions when the loss joins the Lagrangian.

    The gradient of a datum is how far this step changes the Lagrangian's derivative by it.

    Attributes:
        z: The step of the variables, `(B, n)`.
        duals: That of each block's multipliers.
        parameters: Per block, the gradients of its parameters.
        equalities: The equalities' multipliers and their step, each `(B, 1, m)`; or empty.
    """

    z: Tensor
    duals: list[Tensor]
    parameters: list[tuple[Tensor, ...]]
    equalities: tuple[Tensor, ...]


#: From the cotangents of z and of each block's outputs.
type Adjoint = Callable[[tuple[Tensor, ...]], Sensitivity]


class _Saved(NamedTuple):
    results: tuple[Tensor, ...]
    duals: list[Tensor]
    adjoint: Adjoint
    ok: Tensor | None
    columns: list[Tensor | None]


def attach_adjoint(
    program: ConicProgram,
    z: Tensor,
    duals: list[Tensor],
    outputs: list[tuple[Tensor, ...]],
    adjoint: Adjoint,
    ok: Tensor | None,
) -> tuple[Tensor, list[tuple[Tensor, ...]]]:
    """z and the outputs with gradients. Problems that are not `ok` get zeros for both."""
    results = (z, *(output for block in outputs for output in block))
    saved = _Saved(results, duals, adjoint, ok, [block.rows.columns for block in program.blocks])
    z, *flat = _ImplicitFunction.apply(saved, *program.tensors())
    remaining = iter(flat)
    return z, [tuple(next(remaining) for _ in block) for block in outputs]


def _mask_failures(value: Tensor, ok: Tensor | None) -> Tensor:
    return value if ok is None else value.where(ok.view((-1,) + (1,) * (value.ndim - 1)), 0)


class _ImplicitFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, saved: _Saved, *data: Tensor) -> tuple[Tensor, ...]:
        vars(ctx).update(saved=saved, shapes=[tensor.shape for tensor in data])
        return tuple(_mask_failures(result, saved.ok).clone() for result in saved.results)

    @staticmethod
    def backward(ctx: FunctionCtx, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "torchksos has no second derivatives through a solve: call backward without "
                "create_graph=True, or differentiate fit.detach() for derivatives in the query."
            )
        saved: _Saved = vars(ctx)["saved"]
        shapes, needs_grad = vars(ctx)["shapes"], ctx.needs_input_grad[1:]  # type: ignore[attr-defined]
        step, ok = saved.adjoint(cotangents), saved.ok
        z, dz = _mask_failures(saved.results[0], ok), _mask_failures(step.z, ok)
        primal = torch.stack([z, dz], 1)
        # z dzᵀ + dz zᵀ, halved.
        quadratic = torch.bmm(primal.mT, primal.flip(1)).mul_(0.5) if needs_grad[0] else None
        gradients: list[Tensor | None] = [quadratic, dz]

        def add_row_gradients(columns: Tensor | None, y: Tensor, dy: Tensor) -> None:
            position, dy = len(gradients), _mask_failures(-dy, ok)
            matrix = None
            if needs_grad[position]:
                dual = torch.stack([dy, _mask_failures(-y, ok)], -1)
                matrix = AffineMap.sum_outer_products(dual, primal, columns, shapes[position])
            gradients.extend([matrix, dy])

        for columns, y, dy, own in zip(saved.columns, saved.duals, step.duals, step.parameters):
            add_row_gradients(columns, y, dy)
            gradients.extend(_mask_failures(gradient, ok) for gradient in own)
        if step.equalities:
            add_row_gradients(None, *step.equalities)
        return None, *(
            gradient.sum_to_size(shape) if needed and gradient is not None else None
            for gradient, shape, needed in zip(gradients, shapes, needs_grad)
        )
