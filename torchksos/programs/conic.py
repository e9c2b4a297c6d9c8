"""The one description of a convex program that every method writes and every solver reads."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Literal, NamedTuple

import torch
from torch import Tensor

Kind = Literal["orthant", "lorentz", "semidefinite", "hinge", "squares"]


@dataclass(frozen=True)
class AffineMap:
    """K affine maps `u[k] = matrix[k] @ z[columns[k]] + offset[k]`, for B problems.

    An axis B or K of length one is shared.

    Attributes:
        matrix: `(B, K, m, c)`.
        offset: `(B, K, m)`.
        columns: `(K, c)` indices into z, or None for one map of all of z.
    """

    matrix: Tensor
    offset: Tensor
    columns: Tensor | None = None

    @property
    def groups(self) -> int:
        return 1 if self.columns is None else len(self.columns)

    def count_rows(self) -> int:
        return self.groups * self.matrix.shape[-2]

    @staticmethod
    def sum_outer_products(
        left: Tensor, right: Tensor, columns: Tensor | None, shape: torch.Size
    ) -> Tensor:
        """`Σ_i left[..., i] right[:, i, columns]ᵀ` for `(B, K, m, i)` and `(B, i, n)`.

        A matrix of `shape` that all problems and maps share gets the sum over them.
        """
        right = right.unsqueeze(1) if columns is None else right[:, :, columns].transpose(1, 2)
        if shape[0] == shape[1] == 1:
            left = left.permute(2, 0, 1, 3).reshape(shape[2], -1)
            return torch.mm(left, right.reshape(-1, shape[3])).view(shape)
        return left @ right

    def gather(self, z: Tensor) -> Tensor:
        """The variables that each map reads, `(B, K, c)`."""
        return z.unsqueeze(1) if self.columns is None else z[:, self.columns]

    def apply(self, z: Tensor) -> Tensor:
        """The linear part at z, `(B, K, m)`."""
        return _multiply_rows(self.gather(z), self.matrix.mT)

    def __call__(self, z: Tensor) -> Tensor:
        return self.apply(z) + self.offset

    def add_transpose(self, total: Tensor, y: Tensor) -> Tensor:
        """`total + Gᵀy`, `(B, n)`."""
        product = _multiply_rows(y, self.matrix).flatten(1)
        if self.columns is None:
            return total + product
        return total.index_add(1, self.columns.flatten(), product)

    def add_gram(self, total: Tensor, gram: Tensor) -> None:
        """Add each map's matrix `(B, K, c, c)` to its entries of `total` `(B, n, n)`, in place."""
        if self.columns is None:
            total += gram[:, 0]
        else:
            entries = self.columns[:, :, None] * total.shape[-1] + self.columns[:, None]
            total.view(len(total), -1).index_add_(1, entries.flatten(), gram.flatten(1))

    @cached_property
    def _outer_products(self) -> Tensor:
        """`(m, c²)`. With them, the Gram matrices of many weights are one matrix product."""
        rows = self.matrix[0, 0]
        return (rows.unsqueeze(-1) * rows.unsqueeze(-2)).flatten(1)

    def compute_gram(self, weight: Tensor) -> Tensor:
        """`Gᵀ diag(weight) G` of each map, `(B, K, c, c)`."""
        if self.matrix.shape[:2] == (1, 1) and weight.shape[:2].numel() > 2 * self.matrix.shape[-1]:
            return (weight @ self._outer_products).unflatten(-1, (self.matrix.shape[-1], -1))
        if self.matrix.shape[-1] > 300 and not weight.is_cuda:
            return _compute_wide_gram(self.matrix * weight.unsqueeze(-1), self.matrix)
        # Chunks keep the weighted copy in the processor's cache.
        chunk = max(256, 2**18 // (weight[..., 0].numel() * self.matrix.shape[-1]))
        if chunk >= weight.shape[-1] or weight.is_cuda:
            return self.matrix.mT @ (weight.unsqueeze(-1) * self.matrix)
        parts = zip(self.matrix.split(chunk, -2), weight.split(chunk, -1))
        return reduce(Tensor.add_, (_compute_chunk_gram(rows, part) for rows, part in parts))


def _compute_chunk_gram(matrix: Tensor, weight: Tensor) -> Tensor:
    if matrix.shape[:2] != (1, 1):
        return matrix.mT @ (weight.unsqueeze(-1) * matrix)
    # Maps that share their matrix take one wide product, which is faster than many narrow ones.
    rows = matrix[0, 0]
    weighted = weight.unsqueeze(-2) * rows.T
    return (weighted.flatten(0, 2) @ rows).unflatten(0, weighted.shape[:3])


def _compute_wide_gram(weighted: Tensor, matrix: Tensor) -> Tensor:
    """Only the lower triangle is multiplied, strip by strip."""
    width = matrix.shape[-1]
    gram = weighted.new_zeros(*weighted.shape[:2], width, width)
    for first in range(0, width, 128):
        strip = slice(first, first + 128)
        gram[..., first:, strip] = matrix[..., first:].mT @ weighted[..., strip]
    return gram.tril() + gram.tril(-1).mT


def _multiply_rows(vectors: Tensor, matrix: Tensor) -> Tensor:
    if matrix.shape[0] == matrix.shape[1] == 1:
        return vectors @ matrix[0, 0]
    return (vectors.unsqueeze(-2) @ matrix).squeeze(-2)


@dataclass(frozen=True)
class Block:
    """A constraint on, or a cost of, the values u of some rows.

    | kind | meaning | parameters |
    |---|---|---|
    | orthant | `u ≥ 0` | |
    | lorentz | each run of `size` values has `u[0] ≥ ‖u[1:]‖` | |
    | semidefinite | each run holds a `size × size` matrix `⪰ 0`, see `packing` | |
    | hinge | costs `min p·a + n·b + e²/2γ` over `u = a - b + e`, `a, b ≥ 0` | p, n, γ like u |
    | squares | `u = diag(Φ X Φᵀ)`, `X ⪰ 0`; costs `λ tr X` | Φ `(B, K, m, k)`, λ `(B, K, 1)` |
    """

    kind: Kind
    rows: AffineMap
    parameters: tuple[Tensor, ...] = ()
    size: int = 1

    def compute_hinge_cost(self, z: Tensor) -> Tensor:
        """`(B,)`."""
        u, (above, below, softness) = self.rows(z), self.parameters
        slope = (u / softness.clamp_min(1e-200)).detach().clamp(-below, above)
        return (slope * (u - 0.5 * softness * slope)).sum((1, 2))


def packing(size: int, like: Tensor) -> Tensor:
    """Orthonormal map `(size (size + 1) / 2, size²)` from the upper triangle to a full matrix."""
    row, column = torch.triu_indices(size, size, device=like.device)
    eye = torch.eye(size, dtype=like.dtype, device=like.device)
    outer = eye[row, :, None] * eye[column, None, :]
    full = (outer + outer.mT).flatten(1)
    return full / full.norm(dim=1, keepdim=True)


class Polynomials(NamedTuple):
    """The runs of rows that are the Bernstein coefficients of a piecewise polynomial.

    Such a run may be replaced by the weaker requirement that its polynomial is non-negative.

    Attributes:
        spans: Each run's first row and its number of cells. Neighbouring cells share a row.
    """

    degree: int
    spans: tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class ConicProgram:
    """B programs `min ½ zᵀPz + qᵀz + constant + the blocks' costs`, with values near one.

    Unless it is quadratic, the answer is the point of the central path whose barrier weight is
    `barrier + relative_barrier · |objective|`. It is unique and smooth in the data.

    Attributes:
        quadratic: P, `(B, n, n)`.
        linear: q, `(B, n)`. Its first axis always has the full length B.
        constant: `(B,)`.
        equalities: rows of all of z that must vanish.
        polynomials: The structure of a quadratic program's rows, if they have any.
    """

    quadratic: Tensor
    linear: Tensor
    constant: Tensor
    blocks: tuple[Block, ...] = ()
    equalities: AffineMap | None = None
    barrier: float = 1e-16
    relative_barrier: float = 1e-10
    polynomials: Polynomials | None = None

    @property
    def is_quadratic(self) -> bool:
        """Whether all its inequalities are the dense rows of one orthant."""
        dense = all(b.kind == "orthant" and b.rows.columns is None for b in self.blocks)
        return dense and len(self.blocks) <= 1

    def count_rows(self) -> int:
        return sum(block.rows.count_rows() for block in self.blocks)

    def count_entries(self) -> int:
        """Roughly the size of the arrays that a solver needs for one problem."""
        rows = sum(b.rows.count_rows() * b.rows.matrix.shape[-1] for b in self.blocks)
        return self.linear.shape[1] ** 2 + rows

    def quadratic_value(self, z: Tensor) -> Tensor:
        half = 0.5 * (self.quadratic @ z.unsqueeze(-1)).squeeze(-1)
        return ((half + self.linear) * z).sum(-1) + self.constant

    def value(self, z: Tensor, outputs: list[tuple[Tensor, ...]]) -> Tensor:
        """The objective at a solution's z and outputs."""
        value = self.quadratic_value(z)
        for block, output in zip(self.blocks, outputs):
            if block.kind == "squares":
                trace = output[1].diagonal(dim1=-2, dim2=-1)
                value = value + (block.parameters[1] * trace).sum((1, 2))
            elif block.kind == "hinge":
                value = value + block.compute_hinge_cost(z)
        return value

    def tensors(self) -> Iterator[Tensor]:
        """Everything that the answer depends on, in the order of the adjoint's gradients."""
        yield from (self.quadratic, self.linear)
        for block in self.blocks:
            yield from (block.rows.matrix, block.rows.offset, *block.parameters)
        if self.equalities is not None:
            yield from (self.equalities.matrix, self.equalities.offset)

    def map(self, function: Callable[[Tensor], Tensor]) -> "ConicProgram":
        """With `function` of each tensor of data."""
        data = map(function, self.tensors())

        def rows(old: AffineMap) -> AffineMap:
            return AffineMap(next(data), next(data), old.columns)

        return replace(
            self,
            quadratic=next(data),
            linear=next(data),
            constant=function(self.constant),
            blocks=tuple(
                Block(old.kind, rows(old.rows), tuple(next(data) for _ in old.parameters), old.size)
                for old in self.blocks
            ),
            equalities=self.equalities and rows(self.equalities),
        )

    def detach(self) -> "ConicProgram":
        return self.map(Tensor.detach)

    def select(self, index: Tensor) -> "ConicProgram":
        """Some of the problems."""
        return self.map(lambda t: t if len(t) == 1 else t.index_select(0, index))
