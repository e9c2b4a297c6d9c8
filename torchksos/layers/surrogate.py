"""The surrogate gradient of a learnable function's targets."""

from typing import Any

import torch
from torch import Tensor

from torchksos.layers.shared_graph import validate_first_order

# The distance beyond a constraint, in units of theta, near which the targets settle.
SURROGATE_DAMPING = 0.3


def attach_restoring_gradient(targets: Tensor, rejected: Tensor) -> tuple[Tensor, Tensor]:
    """The targets `(C, K)`, with a gradient that also reduces their rejected part `(C, K)`.

    The second result is a probe `(C,)` for `Curves`. Its gradient is the sum of the absolute
    gradients of the channel's outputs, which sets the strength of the added term. Unlike the norm
    of the targets' gradient, that sum is additive over batches.
    """
    return _RestoringGradient.apply(targets, rejected)


class _RestoringGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, targets: Tensor, rejected: Tensor) -> tuple[Tensor, Tensor]:
        ctx.rejected = rejected
        ctx.set_materialize_grads(False)
        return targets.view_as(targets), targets.new_zeros(len(targets))

    @staticmethod
    def backward(
        ctx: Any, gradient: Tensor | None, sensitivity: Tensor | None
    ) -> tuple[Tensor | None, None]:
        validate_first_order()
        if gradient is None:
            return None, None
        if sensitivity is None:
            # A `Fit` is evaluated without the probe.
            sensitivity = gradient.abs().sum(-1)
        mean_square = ctx.rejected.square().mean(-1)
        strength = sensitivity * mean_square.sqrt() / (mean_square + SURROGATE_DAMPING**2)
        factor = 2 / gradient.shape[-1]
        return torch.addcmul(gradient, ctx.rejected, strength.unsqueeze(-1), value=factor), None
