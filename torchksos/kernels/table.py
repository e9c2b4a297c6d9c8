"""The kernel of a table: a weighted sum of finite terms of one column or a few."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Self

import torch
from torch import Tensor, nn

from torchksos.domains.box import Box
from torchksos.kernels.base import BaseKernel, Component, Order
from torchksos.parameters import Positive
from torchksos.tensors import map_tensors

if TYPE_CHECKING:
    from torchksos.features.basis import Basis


class TableKernel(BaseKernel):
    """`Σ_g weight_g · φ_g(x[g]) · φ_g(z[g])`, as `tune_table` builds it from data.

    The features φ of a number are splines, those of a category are indicators, and those of a
    group of columns are products. The weights can be trained further.

    Args:
        bases: The features of each term.
        groups: The inputs of each term.
        weights: The initial weight of each term.
        domain: The box that the knots span. A layer's domain must lie within it.

    Example:
        >>> import torchksos as ks
        >>> x, layer = torch.rand(200, 2), ks.ShapeConstrainedRegression([ks.Increasing(0)])
        >>> _ = ks.tune_table(layer, x, x.prod(1) + 0.01 * torch.randn(200))
        >>> layer.kernel.groups
        [(0,), (1,), (0, 1)]
    """

    def __init__(
        self,
        bases: Sequence["Basis"],
        groups: Sequence[tuple[int, ...]],
        weights: Sequence[float],
        domain: Box,
    ) -> None:
        super().__init__()
        self.bases, self.groups, self.domain = nn.ModuleList(bases), list(groups), domain
        self.weights = Positive("weight of a term", weights)

    @property
    def interactions(self) -> list[tuple[int, ...]]:
        """The groups of several inputs."""
        return [group for group in self.groups if len(group) > 1]

    def components(self, domain: Box, device: torch.device) -> list[Component]:
        own = self.domain
        if domain.inputs != own.inputs or not own.intersects(domain) or own & domain != domain:
            raise ValueError(
                f"This TableKernel was built for {own}, which does not contain the domain "
                f"{domain}. Set the layer's domain, then call tune_table again."
            )
        bases = map_tensors(self.bases, lambda tensor: tensor.to(device, copy=True))
        weights = self.weights().to(device).clamp(1e-12, 1e8)
        return [Component(*term) for term in zip(bases, self.groups, weights)]

    def forward(self, x: Tensor, z: Tensor, order: Order | None = None) -> Tensor:
        """The matrix `∂_x^order k(x, z)`, `(..., M, r)`, for x `(..., M, d)`, z `(..., r, d)`."""
        order, total = (
            order or (0,) * x.shape[-1],
            torch.zeros_like(x[..., :1] * z[..., None, :, 0]),
        )
        for term in self.components(self.domain, x.device):
            own, basis = tuple(order[j] for j in term.inputs), term.kernel
            if sum(own) == sum(order):
                left, right = (
                    basis.sections(points[..., term.inputs].double(), n, 0) @ basis.transform[0]
                    for points, n in ((x, own), (z, (0,) * len(own)))
                )
                total = total + (term.weight * left @ right.mT).to(x.dtype)
        return total

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # Rounded knots could coincide, or miss the ends of the domain.
        return super()._apply(lambda tensor: tensor.to(fn(tensor).device), recurse)

    def __repr__(self) -> str:
        return f"TableKernel(groups={self.groups})"
