"""Orthonormal features of curl-free and divergence-free kernels."""

import itertools
import math

import torch
from torch import Tensor

from torchksos.features.basis import Basis, build_basis
from torchksos.features.centres import (
    MAX_RANK,
    Sites,
    pivots,
    select_representer_centres,
    select_spanning_centres,
)
from torchksos.features.orthonormal import compute_max_diagonal, compute_orthonormal_transform
from torchksos.kernels.base import Order
from torchksos.kernels.fields import Field

#: Centres that follow each other and take the same column of K: the column, and their number.
Runs = tuple[tuple[int, int], ...]


class FieldBasis(Basis):
    """Columns of a matrix-valued kernel at centres, made orthonormal by a Cholesky factor."""

    problem_buffers = ("transform", "centres")
    centres: Tensor

    def __init__(self, field: Field, centres: Tensor, runs: Runs) -> None:
        super().__init__()
        kernel, kind = field.kernel, "DivergenceFree" if field.solenoidal else "CurlFree"
        self.field, self.runs, self.name = field, runs, f"{kind}({type(kernel).__name__})"
        self.smoothness = self.bounded_order = (kernel.smoothness or 0) - 1
        self.channels, self.lengths, self.variance = (
            field.channels,
            kernel.lengths,
            kernel.moment(1),
        )
        self.register_buffer("centres", centres)
        gram = field_gram(field, centres, runs)
        self.register_buffer(
            "transform", compute_orthonormal_transform(gram, compute_max_diagonal(gram), self.name)
        )

    @property
    def solenoidal(self) -> bool:
        return self.field.solenoidal

    def sections(self, x: Tensor, order: Order, channel: int) -> Tensor:
        if channel not in self.field.outputs:
            return x.new_zeros(1, x.shape[1], self.centres.shape[1])
        row = self.field.outputs.index(channel)
        return _row(self.field, x, order, row, self.centres, self.runs)

    def _spread(self, method: str, order: Order, channel: int, *cells: Tensor) -> Tensor:
        if channel not in self.field.outputs:
            return cells[0].new_zeros(1, 1)
        return self.field.spread(method, order, self.field.outputs.index(channel), *cells)

    def bound(self, order: Order, channel: int, lower: Tensor, upper: Tensor) -> Tensor:
        return self._spread("bound", order, channel, lower, upper)

    def modulus(self, order: Order, channel: int, lower: Tensor, upper: Tensor) -> Tensor:
        return self._spread("modulus", order, channel, lower, upper)


def _split(centres: Tensor, runs: Runs) -> list[tuple[int, Tensor]]:
    columns, counts = zip(*runs)
    return list(zip(columns, centres.split(counts, 1)))


def _row(field: Field, x: Tensor, order: Order, row: int, centres: Tensor, runs: Runs) -> Tensor:
    return torch.cat([field.entry(x, z, order, row, j) for j, z in _split(centres, runs)], -1)


def field_gram(field: Field, centres: Tensor, runs: Runs) -> Tensor:
    """The inner products `(B, r, r)` of the columns at the centres."""
    zero = (0,) * centres.shape[-1]
    return torch.cat([_row(field, z, zero, i, centres, runs) for i, z in _split(centres, runs)], 1)


def _all_columns(centres: Tensor) -> tuple[Tensor, Runs]:
    _, count, inputs = centres.shape
    return centres.repeat(1, inputs, 1), tuple((column, count) for column in range(inputs))


@torch.no_grad()
def _spanning_columns(field: Field, sites: Sites) -> Tensor:
    """`(r, d + 1)`: those columns at the potentials' centres that span the rest, each labelled."""
    centres, runs = _all_columns(select_spanning_centres(field.kernel, sites)[None, :, :-1])
    gram = field_gram(field, centres, runs)[0]
    roots = gram.diagonal().sqrt()
    chosen = pivots(gram / roots / roots[:, None], 1e-11 if len(runs) < 3 else 1e-7)
    index = torch.from_numpy(chosen[: 2 * MAX_RANK]).sort()[0].to(sites.device)
    return torch.column_stack([centres[0, index], index // runs[0][1]])


@build_basis.register
def _(field: Field, sites: Sites, plan: Tensor | None) -> Basis:
    inputs = sites.domain.inputs
    if inputs > 3 or field.kernel.smoothness != math.inf:
        centres = select_representer_centres(field.kernel, sites)
        count = min(centres.shape[1], max(1, 2 * MAX_RANK // inputs))
        kept = torch.arange(count, device=sites.device) * centres.shape[1] // count
        return FieldBasis(field, *_all_columns(centres[:, kept]))
    plan = _spanning_columns(field, sites) if plan is None else plan.to(sites.device)
    groups = itertools.groupby(plan[:, -1].long().tolist())
    runs = tuple((column, len(list(run))) for column, run in groups)
    basis = FieldBasis(field, plan[None, :, :-1], runs)
    basis.plan = plan
    return basis
