"""One fit whose rows are spread over the processes of torch.distributed."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from torchksos.constraints.base import Constraint
from torchksos.domains.box import Box
from torchksos.errors import UnsupportedError
from torchksos.features.feature_map import FeatureMap
from torchksos.fits.fit import Fit, Plan
from torchksos.layers.adaptation import take_subsample
from torchksos.layers.regression import ShapeConstrainedRegression, as_constraints
from torchksos.objectives.dataset import Dataset
from torchksos.objectives.losses import Squared
from torchksos.objectives.mixture import attach_mixture
from torchksos.objectives.statistics import Sample, Total
from torchksos.tensors import eager


class ShardedRegression(ShapeConstrainedRegression):
    """`ShapeConstrainedRegression` of the rows that all processes hold together.

    Each process passes its own rows. They sum their r × r statistics, and each then solves the
    same program. The default domain and ridge are those of all rows. To choose the default
    bandwidth and warp, they also exchange up to 4,096 rows each, unless `adaptive=False`.

    Every process must make the same calls, with the same constraints, and run the backward pass.
    As with `SyncBatchNorm`, local tensors get the gradient of the sum of all processes' losses,
    and `DistributedDataParallel` then gives parameters that of their mean.

    It takes the squared loss and kernels whose centres do not depend on the rows: smooth ones of
    up to three inputs, and sums or `Additive` kernels of them.

    Args:
        group: The process group; by default all processes.
        options: Those of `ShapeConstrainedRegression`.
    """

    def __init__(
        self,
        constraints: Iterable[Constraint] | Constraint = (),
        *,
        group: Any = None,
        **options: Any,
    ) -> None:
        super().__init__(constraints, **options)
        if not isinstance(self.loss, Squared):
            raise UnsupportedError(
                f"{type(self.loss).__name__} needs all rows in one program, so they cannot be "
                "sharded. Use Squared(), or gather the rows for ShapeConstrainedRegression."
            )
        self.group = group

    @eager
    def forward(
        self,
        x: Any = None,
        y: Any = None,
        weights: Any = None,
        mask: Any = None,
        constraints: Iterable[Constraint] | Constraint | None = None,
        domain: Box | None = None,
        *,
        offset: Any = None,
        mixture: Any = None,
        plan: Plan | None = None,
    ) -> Fit:
        """Solve, as `ShapeConstrainedRegression` does. Without rows, pass one that is masked."""
        if not dist.is_initialized():
            raise RuntimeError("ShardedRegression needs torch.distributed.init_process_group().")
        # Whatever one process refuses all must refuse, or the others would wait for it forever.
        try:
            rows = Dataset.read(x, y, weights, mask, self.outputs, offset)
            rows = attach_mixture(rows, mixture, self.components)
        except (TypeError, ValueError) as error:
            self._exchange(error)
            raise
        counted = rows.counted_x()
        corners = [counted.amin(0).tolist(), counted.amax(0).tolist()] if len(counted) else []
        layouts, hulls = zip(*self._exchange((_layout(rows), corners)))
        if len(set(layouts)) > 1:
            raise ValueError(f"The shards may differ only in their rows, but have {set(layouts)}.")
        hull = rows.x.new_tensor([corner for pair in hulls for corner in pair])
        hull = hull.reshape(-1, rows.x.shape[-1])

        domain = self.domain if domain is None else domain
        if domain is None and not (rows.batched or _tracked(rows.x)):
            constraints = as_constraints(constraints)
            domain = self.default_domain(hull, constraints, rows.schema)
        if isinstance(domain, Box) and not domain.expand(hull.shape[1]).contains(hull).all():
            raise UnsupportedError(
                f"Sharded rows must lie in the domain {domain}, but span {Box.around(hull)}. Widen "
                "domain=, or mask the rows outside it."
            )
        return super().forward(
            x, y, weights, mask, constraints, domain, offset=offset, mixture=mixture, plan=plan
        )

    def _exchange(self, message: Any) -> list[Any]:
        messages: list[Any] = [None] * dist.get_world_size(self.group)
        dist.all_gather_object(messages, message, self.group)
        for rank, received in enumerate(messages):
            if isinstance(received, Exception):
                raise type(received)(f"In the shard of rank {rank}: {received}")
        return messages

    def _total(self) -> Total:
        return lambda tensor: _Sum.apply(tensor, self.group)

    def _sample(self, rows: Dataset, intercept: bool) -> Sample:
        # Explicit weights, and a row of no weight, give all shards' statistics one shape.
        weights = rows.y.new_ones(1, 1, 1) if rows.weights is None else rows.weights
        weights = weights.expand(-1, rows.x.shape[1], -1)
        x = torch.cat([rows.x, rows.x[:, :1]], 1)
        rows = replace(rows, x=x, y=pad(rows.y, (0, 0, 0, 1)), weights=pad(weights, (0, 0, 0, 1)))
        return Sample.of(rows, intercept, self._total())

    def _take_subsample(self, dataset: Dataset) -> Dataset:
        own = take_subsample(dataset)
        own = replace(own, weights=torch.ones_like(own.x[..., :1])) if own.weights is None else own
        shards = self._exchange(own.map(lambda tensor: tensor.detach().cpu().clone()))
        x, y, weights = (
            torch.cat([getattr(shard, name) for shard in shards], 1).to(dataset.x.device)
            for name in ("x", "y", "weights")
        )
        return take_subsample(replace(dataset, x=x, y=y, weights=weights))

    def _build_space(self, *arguments: Any, **options: Any) -> FeatureMap:
        space = super()._build_space(*arguments, **options)
        for summand in space.summands:
            if summand.basis.plan is None:
                raise UnsupportedError(
                    f"{summand.basis.name} with {len(summand.inputs)} input(s) puts its centres on "
                    "the rows, so they cannot be sharded. Use Gaussian() or Cauchy(), and Additive "
                    "above three inputs."
                )
        return space


class _Sum(torch.autograd.Function):
    """The sum over a group's processes, which is its own adjoint."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Any) -> Tensor:
        ctx.group, total = group, tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None]:
        return _Sum.apply(cotangent, ctx.group), None


def _tracked(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


def _layout(rows: Dataset) -> str:
    """What decides the shapes of a shard's statistics, and which of them have gradients."""
    weights = rows.x.new_ones(1, 1) if rows.weights is None else rows.weights
    named = {"x": rows.x, "y": rows.y, "weights": weights}
    named |= {} if rows.offset is None else {"offset": rows.offset}
    named |= {} if rows.mixture is None else {"mixture": rows.mixture}
    columns = "" if rows.schema is None else f"{rows.schema}, "
    return columns + ", ".join(
        f"{name} {(*t.shape[:-2], 'N', t.shape[-1])}{' with grad' * t.requires_grad}"
        for name, t in named.items()
    )
