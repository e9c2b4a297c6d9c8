"""The cells along one input, and the linear maps between values on them."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from torchksos.planning.bernstein import get_rule
from torchksos.tensors import cat_problems, multiply_batches, take

#: Up to this many nodes, a map along an axis is one dense matrix product.
MAX_DENSE_NODES = 260

type RuleMatrix = Literal["to_coefficients", "to_control_values"]


@dataclass(frozen=True)
class Grid:
    """The constant tensors of `cell_count` cells of one degree. Neighbours share their vertex.

    Attributes:
        unit_nodes: `(1, L)`, the nodes of equal cells on the unit interval.
        cell: `(L,)`, the cell of each node, or the later of two.
        remainder: `(1, L)`, each node's entry of `Rule.remainder`.
        matrices: Each of the rule's matrices, for one cell.
        dense_matrices: Likewise for all cells, `(1, L, L)`, if there are few.
    """

    unit_nodes: Tensor
    cell_nodes: Tensor
    cell: Tensor
    remainder: Tensor
    matrices: dict[RuleMatrix, Tensor]
    dense_matrices: dict[RuleMatrix, Tensor]


@lru_cache(maxsize=256)
def get_grid(degree: int, cell_count: int, device: torch.device) -> Grid:
    rule, stride = get_rule(degree), max(degree, 1)
    index = np.arange(cell_count * stride + bool(degree))
    cell = np.minimum(index // stride, cell_count - 1)
    local = index - cell * stride
    names: tuple[RuleMatrix, ...] = ("to_coefficients", "to_control_values")

    def convert(array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(device)

    def build_dense(matrix: np.ndarray) -> Tensor:
        dense = np.zeros((1, len(index), len(index)))
        dense[0, index[:, None], cell[:, None] * stride + np.arange(degree + 1)] = matrix[local]
        return convert(dense)

    with torch.inference_mode(False):
        return Grid(
            convert((cell + rule.nodes[local])[None] / cell_count),
            convert(rule.nodes),
            convert(cell),
            convert(rule.remainder[local][None]),
            {name: convert(getattr(rule, name)) for name in names},
            {n: build_dense(getattr(rule, n)) for n in names if len(index) <= MAX_DENSE_NODES},
        )


@dataclass(frozen=True, eq=False)
class Axis:
    """Cells that cover `[low, high]` along one input.

    Attributes:
        degree: None if the input takes only the `cell_count` values `low, low + 1, …`.
        given_edges: `(B, cell_count + 1)`, or None for equal cells. Cells of no width pad a
            problem to the batch's count.
    """

    input: int
    low: float
    high: float
    degree: int | None
    cell_count: int
    device: torch.device
    given_edges: Tensor | None = None

    @property
    def node_count(self) -> int:
        return self.cell_count * self.degree + 1 if self.degree else self.cell_count

    @property
    def grid(self) -> Grid:
        return get_grid(self.degree or 0, self.cell_count, self.device)

    @cached_property
    def edges(self) -> Tensor:
        if self.given_edges is not None:
            return self.given_edges
        ends = (self.low, self.high, self.cell_count + 1)
        return torch.linspace(*ends, dtype=torch.float64, device=self.device)[None]

    def compute_nodes(self) -> Tensor:
        """`(B, L)`."""
        if self.degree is None:
            return torch.arange(self.cell_count, device=self.device).double()[None] + self.low
        if self.given_edges is None:
            return (self.grid.unit_nodes * (self.high - self.low)).add_(self.low)
        edges, inner = self.given_edges.unsqueeze(-1), self.grid.cell_nodes[: max(self.degree, 1)]
        nodes = torch.lerp(edges[:, :-1], edges[:, 1:], inner).flatten(1)
        return torch.cat([nodes, edges[:, -1]], 1) if self.degree else nodes

    def apply(self, name: RuleMatrix, values: Tensor) -> Tensor:
        """One of the rule's matrices on each cell's part of values `(B, L, c)`."""
        if (degree := self.degree or 0) < 2:
            return values
        if dense := self.grid.dense_matrices:
            return multiply_batches(dense[name], values)
        cells = self.grid.matrices[name][:-1] @ values.unfold(1, degree + 1, degree).mT
        return torch.cat([cells.flatten(1, 2), values[:, -1:]], 1)

    def spread_remainder(self, bound: Tensor | float) -> Tensor:
        """The remainder's coefficients `(B, L)`, from each cell's `h^(p+1) sup|g^(p+1)|`."""
        grid = self.grid
        if isinstance(bound, float) or bound.shape[1] == 1:
            return grid.remainder * bound
        at_nodes = bound[:, grid.cell]
        if self.degree == 1:
            at_nodes = at_nodes.maximum(torch.cat([bound[:, :1], bound], 1))
        return grid.remainder * at_nodes

    def locate_stencils(self, index: Tensor) -> tuple[Tensor, Tensor]:
        """The nodes `(..., p + 1)` that the coefficients `index` combine, and their weights."""
        degree = self.degree or 0
        first = self.grid.cell[index] * max(degree, 1)
        stencil = first.unsqueeze(-1) + torch.arange(degree + 1, device=self.device)
        return stencil, self.grid.matrices["to_coefficients"][index - first]


def build_axis(
    input: int,
    ends: tuple[float, float],
    degree: int,
    max_width: float,
    level: int,
    knots: list[Tensor],
    device: torch.device,
) -> Axis:
    """Cells of at most `max_width` with vertices at the knots `(B, K)`, halved `level` times.

    The cells follow knots that have gradients.
    """
    low, high = ends
    if not knots or not degree:
        count = max(1, math.ceil((high - low) / max_width - 1e-6))
        return Axis(input, low, high, degree, count << level, device)
    inner = cat_problems(knots, 1)
    inner = inner.where((inner > low) & (inner < high), high).sort(dim=1, stable=True)[0]
    vertices = cat_problems([inner.new_full((1, 1), low), inner, inner.new_full((1, 1), high)], 1)
    lengths = np.diff(vertices.numpy(force=True))
    counts = np.maximum(np.ceil(lengths / max_width - 1e-6), lengths > 0).astype(np.int64) << level
    # Each edge as the index of the vertex before it, plus its share of the way to the next.
    positions = np.full((len(counts), counts.sum(1).max() + 1), float(counts.shape[1]))
    for own, row in zip(counts, positions):
        interval = np.repeat(np.arange(len(own)), own)
        step = np.arange(len(interval)) - (np.cumsum(own) - own)[interval]
        row[: len(interval)] = interval + step / own[interval]
    position = torch.from_numpy(positions).to(device)
    first = position.long().clamp_max(counts.shape[1] - 1)
    edges = torch.lerp(take(vertices, first), take(vertices, first + 1), position - first)
    return Axis(input, low, high, degree, edges.shape[1] - 1, device, edges)


def split_cells(axis: Axis, marked: Tensor, parts: int) -> Axis:
    """The axis with each marked cell `(B, C)` cut into equal parts."""
    edges = axis.edges.expand(len(marked), -1)
    shares = torch.arange(1, parts, device=axis.device) / parts
    inner = torch.lerp(edges[:, :-1, None], edges[:, 1:, None], shares.double())
    inner = inner.where(marked.unsqueeze(-1), edges[:, -1:, None]).flatten(1)
    count = axis.cell_count + int(marked.sum(1).max()) * (parts - 1)
    edges = torch.cat([edges, inner], 1).sort(1)[0][:, : count + 1]
    return Axis(axis.input, axis.low, axis.high, axis.degree, count, axis.device, edges)
