"""Sharing one autograd graph between results that are backpropagated separately."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchksos.tensors import map_tensors


def reuse_graph[T](value: T, leaves: Sequence[Tensor], inputs: Sequence[Tensor]) -> T:
    """A copy of `value` whose tensors depend on `inputs` as its own depend on `leaves`.

    A backward pass through the copy does not free the graph of `value`.
    """
    outputs: dict[int, Tensor] = {}

    def collect(tensor: Tensor) -> Tensor:
        return outputs.setdefault(id(tensor), tensor) if tensor.requires_grad else tensor

    map_tensors(value, collect)
    aliases = dict(zip(outputs, _ReusedGraph.apply(list(outputs.values()), leaves, *inputs)))
    return map_tensors(value, lambda tensor: aliases.get(id(tensor), tensor))


class _ReusedGraph(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, outputs: list[Tensor], leaves: Sequence[Tensor], *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.outputs, ctx.leaves = outputs, leaves
        ctx.set_materialize_grads(False)
        return tuple(output.detach() for output in outputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        validate_first_order()
        used = [(out, grad) for out, grad in zip(ctx.outputs, cotangents) if grad is not None]
        outputs, gradients = zip(*used) if used else ((), ())
        found = torch.autograd.grad(
            outputs, ctx.leaves, gradients, retain_graph=True, allow_unused=True
        )
        return None, None, *found


def validate_first_order() -> None:
    """Raise if the running backward pass through a learnable function builds a graph."""
    if torch.is_grad_enabled():
        raise RuntimeError(
            "torchksos has no second derivatives in a learnable function's parameters: call "
            "backward without create_graph=True, or ask only for derivatives in x."
        )
