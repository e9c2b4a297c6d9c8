"""Coordinates, pairs of points and features for the transport between two samples."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torchksos.kernels.base import Kernel, raised

# The factor on the polynomial features, which makes their penalty small.
_POLYNOMIAL_SCALE = 30.0
# The correlation of a pair's two ends in white coordinates.
_CORRELATION = 0.97
# The standard deviation of the pairs' normal scores; that of the samples is one.
_PAIR_SCALE = 1.5


@dataclass(frozen=True)
class Whitening:
    """Coordinates `(x - mean) @ matrix`, in which a sample's covariance is about the identity."""

    mean: Tensor
    matrix: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        return (x - self.mean) @ self.matrix

    def undo(self, white: Tensor) -> Tensor:
        return self.mean + torch.linalg.solve(self.matrix, white, left=False)


def whiten_both(x: Tensor, y: Tensor) -> tuple[Whitening, Whitening]:
    """Coordinates in which the best linear map from x to y is the identity."""
    means = x.mean(-2, keepdim=True), y.mean(-2, keepdim=True)
    source, target = _compute_covariance(x - means[0]), _compute_covariance(y - means[1])
    factor = torch.linalg.cholesky(source)
    root = _compute_matrix_root(factor.mT @ target @ factor)
    second = torch.linalg.solve(root, factor, left=False)
    return Whitening(means[0], torch.linalg.inv(factor).mT), Whitening(means[1], second)


def _compute_covariance(centred: Tensor) -> Tensor:
    """With a jitter, so that the covariance of a degenerate sample has an inverse."""
    covariance = centred.mT @ centred / centred.shape[-2]
    total = covariance.diagonal(dim1=-2, dim2=-1).sum(-1)[..., None, None]
    eye = torch.eye(centred.shape[-1], dtype=centred.dtype, device=centred.device)
    return covariance + (1e-6 * total).where(total > 0, 1e-12) * eye


def _compute_matrix_root(matrix: Tensor) -> Tensor:
    """The symmetric root. A Newton step carries the gradient, which `eigh` loses at ties."""
    values, vectors = torch.linalg.eigh(matrix.detach())
    roots = values.clamp_min(1e-15 * values[..., -1:]).sqrt()
    change = vectors.mT @ (matrix - matrix.detach()) @ vectors
    step = change / (roots.unsqueeze(-1) + roots.unsqueeze(-2))
    return vectors @ (torch.diag_embed(roots) + step) @ vectors.mT


def sample_linear_pairs(
    x: Tensor, y: Tensor, count: int, correlated: bool
) -> tuple[Tensor, Tensor]:
    """Both ends `(..., count, d)` of quasi-random pairs, for two samples in white coordinates.

    Correlated ones concentrate around the diagonal, near which the squared distance moves the mass.
    """
    from scipy.stats import qmc

    levels = qmc.Sobol(2 * x.shape[-1], seed=0).random_base2((count - 1).bit_length())[:count]
    first, second = (_PAIR_SCALE * torch.special.ndtri(x.new_tensor(levels))).chunk(2, -1)
    if correlated:
        second = _CORRELATION * first + math.sqrt(1 - _CORRELATION**2) * second
    # Two pairs at the extremes bound the potentials in the tails.
    first[-2:] = second[-2:] = x.new_tensor([[-9.0], [9.0]])[:count]
    return _compute_quantiles(x, torch.special.ndtr(first)), _compute_quantiles(
        y, torch.special.ndtr(second)
    )


def _compute_quantiles(sample: Tensor, levels: Tensor) -> Tensor:
    """The quantiles of each input at its own levels `(count, d)`."""
    ordered, position = sample.sort(-2)[0], levels * (sample.shape[-2] - 1)
    below, above = (
        ordered.gather(-2, index.long().expand(*ordered.shape[:-2], -1, -1))
        for index in (position.floor(), position.ceil())
    )
    return torch.lerp(below, above, position.frac())


@dataclass(frozen=True)
class PotentialFeatures:
    """A quadratic polynomial's terms, then a kernel's orthonormal features.

    Attributes:
        view: The coordinates of the kernel and its centres.
    """

    white: Whitening
    view: Whitening
    kernel: Kernel
    centres: Tensor
    factor: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        s = self.white(x)
        first, second = torch.triu_indices(s.shape[-1], s.shape[-1], device=s.device)
        terms = torch.cat([s, s[..., first] * s[..., second]], -1)
        sections = self.kernel(self.view(x), self.centres)
        kernel_part = torch.linalg.solve_triangular(
            self.factor.mT, sections, upper=True, left=False
        )
        return torch.cat([_POLYNOMIAL_SCALE * terms, kernel_part], -1)

    def compute_gradient(self, x: Tensor, weights: Tensor) -> Tensor:
        """The gradient `(..., M, d)` of `features(x) @ weights`."""
        inputs, count = x.shape[-1], self.centres.shape[-2]
        first, second = torch.triu_indices(inputs, inputs, device=x.device)
        linear, upper, kernel_part = weights.split([inputs, len(first), count], -2)
        quadratic = weights.new_zeros(*weights.shape[:-2], inputs, inputs)
        quadratic[..., first, second] = upper[..., 0]
        gradient = _POLYNOMIAL_SCALE * (linear.mT + self.white(x) @ (quadratic + quadratic.mT))
        kernel_part = torch.linalg.solve_triangular(self.factor.mT, kernel_part, upper=True)
        orders = (raised((0,) * inputs, axis) for axis in range(inputs))
        gradients = [
            self.kernel(self.view(x), self.centres, order) @ kernel_part for order in orders
        ]
        return gradient @ self.white.matrix.mT + torch.cat(gradients, -1) @ self.view.matrix.mT
