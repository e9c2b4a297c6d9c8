"""Sums of kernels over small groups of inputs, for wide tables."""

import copy
import operator
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchksos.domains.box import Box
from torchksos.kernels.base import BaseKernel, Component, Kernel, Order
from torchksos.kernels.radial import Gaussian
from torchksos.parameters import Positive


class Additive(BaseKernel):
    """`Σ_g weight_g · k(x[g], z[g])` over groups g of one to three inputs.

    Each group is covered on its own, so constraints stay hard with many inputs. Every group has
    its own learned bandwidths and its own learned weight, which starts at one.

    Args:
        groups: The number of inputs, each then a group; or the groups, such as `[0, 1, (2, 3)]`.
            By default each input of the data is a group, and all share one learned bandwidth
            factor unless `domain=` gives their number.
        kernel: The kernel of each group, by default `Gaussian()`. Its bandwidth may be one per
            input of the whole table.
        interactions: Groups to add to the others.
        learn: Whether the groups' weights are trained.

    Example:
        >>> Additive(3, interactions=[(0, 2)]).groups
        [(0,), (1,), (2,), (0, 2)]
    """

    def __init__(
        self,
        groups: int | Sequence[int | Sequence[int]] | None = None,
        kernel: Kernel | None = None,
        *,
        interactions: Sequence[Sequence[int]] = (),
        learn: bool = True,
    ) -> None:
        super().__init__()
        if isinstance(groups, nn.Module):
            raise TypeError("Additive takes the groups first: write Additive(kernel=...).")
        if not isinstance(kernel, Kernel | None):
            raise TypeError("Additive takes one scalar kernel, such as Gaussian() or Matern().")
        kernel = Gaussian() if kernel is None else kernel
        self.kernels: Any = nn.ModuleList([kernel])
        self.weights = Positive("weight of a group", 1.0, learn=learn)
        self.interactions = _as_groups(interactions)
        if any(len(group) < 2 for group in self.interactions):
            raise ValueError(f"interactions lists groups, such as [(0, 1)], not {interactions}.")
        self.groups: list[tuple[int, ...]] | None = None
        self.inputs: int | None = None
        given = kernel.bandwidth.theta.numel()
        if isinstance(groups, Iterable):
            self._set_groups(_as_groups(groups))
        elif groups is not None or given > 1:
            self.set_inputs(given if groups is None else operator.index(groups))

    def _set_groups(self, groups: list[tuple[int, ...]]) -> None:
        self.groups = list(dict.fromkeys(groups + self.interactions))
        if not self.groups:
            raise ValueError("Additive needs at least one group.")
        given, needed = self.kernels[0].bandwidth.theta.numel(), max(map(max, self.groups)) + 1
        if 1 < given < needed:
            raise ValueError(
                f"Additive reads {needed} inputs, but its kernel has {given} bandwidths."
            )
        self.kernels = nn.ModuleList(_restricted(self.kernels[0], group) for group in self.groups)
        self.weights.reshape((len(self.groups),))

    def set_inputs(self, inputs: int) -> None:
        if self.groups is None:
            self.inputs = inputs
            self._set_groups(_as_groups(range(inputs)))

    def _members(self, inputs: int) -> list[tuple[tuple[int, ...], Kernel]]:
        groups = self.groups or list(dict.fromkeys(_as_groups(range(inputs)) + self.interactions))
        if (last := max(map(max, groups))) >= inputs:
            raise ValueError(f"Additive names input {last}, but x has only {inputs} inputs.")
        if self.inputs not in (None, inputs):
            raise ValueError(
                f"Additive was made for {self.inputs} inputs, but x has {inputs}. To leave some "
                "out, list the groups."
            )
        return list(zip(groups, list(self.kernels) * (1 if self.groups else len(groups))))

    def components(self, domain: Box, device: torch.device) -> list[Component]:
        members = self._members(domain.inputs)
        weights = self.weights().to(device).clamp(1e-8, 1e8).expand(len(members))
        return [
            replace(part, inputs=group, weight=weight)
            for (group, kernel), weight in zip(members, weights)
            for part in kernel.components(domain.select(group), device)
        ]

    def forward(self, x: Tensor, z: Tensor, order: Order | None = None) -> Tensor:
        order = order or (0,) * x.shape[-1]
        members = self._members(x.shape[-1])
        total = torch.zeros_like(x[..., :1] * z[..., None, :, 0])
        for (group, kernel), weight in zip(members, self.weights().to(x).expand(len(members))):
            own = tuple(order[j] for j in group)
            if sum(own) == sum(order):
                total = total + weight * kernel(x[..., list(group)], z[..., list(group)], own)
        return total

    def extra_repr(self) -> str:
        return f"groups={self.groups}"


def _as_groups(groups: Any) -> list[tuple[int, ...]]:
    arrays = [np.ravel(group) for group in groups]
    if any(array.dtype.kind not in "iu" or not array.size or array.min() < 0 for array in arrays):
        raise ValueError(f"Each group lists inputs by their index from 0, but got {groups}.")
    return [tuple(np.unique(array).tolist()) for array in arrays]


def _restricted(template: Kernel, group: tuple[int, ...]) -> Kernel:
    """A copy of the kernel with its own bandwidths, for the inputs of one group."""
    kernel, reference = copy.deepcopy(template), template.bandwidth.reference
    if isinstance(reference, Tensor) and reference.numel() > 1:
        reference = reference.detach()[list(group)]
    kernel.bandwidth = Positive("bandwidth", reference, learn=template.bandwidth.learn)
    kernel.set_inputs(len(group))
    return kernel
