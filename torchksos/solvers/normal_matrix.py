"""Summing and factorising the normal equations `P + Σ Gᵀ D G`, as a dense or a banded matrix."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from torchksos.programs.conic import AffineMap

#: The shares by which the diagonal of a matrix is raised in turn, until it has a factor.
DIAGONAL_SHIFTS = (1e-15, 1e-14, 1e-12, 1e-9)
#: A matrix is banded if it has this many variables, and this many times its bandwidth.
MIN_BANDED_SIZE, MIN_BANDED_RATIO = 200, 4

#: False only if no entry of a mask is true.
type MaskTest = Callable[[Tensor], bool]


@dataclass(frozen=True)
class DenseFactor:
    lower: Tensor

    @classmethod
    def compute(cls, matrix: Tensor, may_hold: MaskTest) -> "DenseFactor":
        """Factorise in place, raising the diagonal of just those matrices that rounding spoilt."""
        diagonal = matrix.diagonal(dim1=-2, dim2=-1)
        diagonal.mul_(1 + DIAGONAL_SHIFTS[0]).add_(1e-20)
        factor, failed = torch.linalg.cholesky_ex(matrix)
        for shift in DIAGONAL_SHIFTS[1:]:
            if not may_hold(failed):
                break
            diagonal.addcmul_(diagonal, (failed > 0).unsqueeze(-1).to(matrix.dtype), value=shift)
            factor, failed = torch.linalg.cholesky_ex(matrix)
        return cls(factor)

    def solve(self, rhs: Tensor) -> Tensor:
        # On CUDA, cholesky_solve reads an error flag back to the host.
        half = torch.linalg.solve_triangular(self.lower, rhs, upper=False)
        return torch.linalg.solve_triangular(self.lower.mT, half, upper=True)


@dataclass(frozen=True)
class DenseNormalMatrix:
    quadratic: Tensor
    maps: list[AffineMap]

    def factorise(self, grams: list[Tensor], may_hold: MaskTest) -> DenseFactor:
        """The factor, given each map's `Gᵀ D G`, `(B, K, c, c)`."""
        matrix = self.quadratic.clone(memory_format=torch.contiguous_format)
        for rows, gram in zip(self.maps, grams):
            rows.add_gram(matrix, gram)
        return DenseFactor.compute(matrix, may_hold)


@dataclass(frozen=True)
class BandedFactor:
    """LAPACK's lower band factors, of the variables in `order`."""

    bands: list[np.ndarray]
    order: np.ndarray

    def solve(self, rhs: Tensor) -> Tensor:
        from scipy.linalg.lapack import dpbtrs

        solution = np.empty(rhs.shape)
        for band, own, result in zip(self.bands, rhs.numpy(), solution):
            result[self.order] = dpbtrs(band, own[self.order], lower=True)[0]
        return torch.from_numpy(solution)


class BandedNormalMatrix:
    """A matrix whose variables, in `order`, are coupled only to the `width` nearest ones.

    Quantile levels that must not cross are such a chain.
    """

    def __init__(
        self, quadratic: Tensor, maps: list[AffineMap], order: np.ndarray, width: int
    ) -> None:
        self.order, self.shape = order, (len(order), width + 1)
        rank = torch.from_numpy(np.argsort(order))
        self.entries = [self._locate(rank[rows.columns]) for rows in maps]
        self.band = quadratic.new_zeros(len(quadratic), len(order) * (width + 1) + 1)
        self.band.index_add_(1, self._locate(rank[None]), quadratic.flatten(1))

    def _locate(self, ranks: Tensor) -> Tensor:
        """Where the entries of `(K, c, c)` matrices go. Those not in the band go to a spare one."""
        size, length = self.shape
        column, distance = ranks[:, None], ranks[:, :, None] - ranks[:, None]
        stored = (distance >= 0) & (distance < length)
        return (column * length + distance).where(stored, size * length).flatten()

    def factorise(self, grams: list[Tensor], may_hold: MaskTest) -> BandedFactor:
        from scipy.linalg.lapack import dpbtrf

        total, factors = self.band.clone(), []
        for entries, gram in zip(self.entries, grams):
            total.index_add_(1, entries, gram.flatten(1).expand(len(total), -1))
        for band in total[:, :-1].unflatten(1, self.shape).numpy():
            for shift in DIAGONAL_SHIFTS:
                band[:, 0] = band[:, 0] * (1 + shift) + 1e-20
                factor, failed = dpbtrf(band.T, lower=True)
                if not failed:
                    break
            factors.append(factor)
        return BandedFactor(factors, self.order)


def select_normal_matrix(
    quadratic: Tensor, maps: list[AffineMap], count: int
) -> DenseNormalMatrix | BandedNormalMatrix:
    """The cheaper representation for `count` problems."""
    size, expanded = quadratic.shape[-1], quadratic.expand(count, -1, -1)
    if size < MIN_BANDED_SIZE or not quadratic.is_cpu or any(m.columns is None for m in maps):
        return DenseNormalMatrix(expanded, maps)
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import reverse_cuthill_mckee

    pattern = quadratic.any(0)
    for columns in (rows.columns for rows in maps if rows.columns is not None):
        pattern[columns[:, :, None], columns[:, None]] = True
    sparse = csr_array(pattern.numpy())
    order = reverse_cuthill_mckee(sparse, symmetric_mode=True).astype(np.int64)
    rank, (rows, columns_) = np.argsort(order), sparse.nonzero()
    width = int(np.abs(rank[rows] - rank[columns_]).max())
    if size < MIN_BANDED_RATIO * width:
        return DenseNormalMatrix(expanded, maps)
    return BandedNormalMatrix(expanded, maps, order, width)
