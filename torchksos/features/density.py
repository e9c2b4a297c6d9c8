"""Coordinates, bandwidths and integrals of a density that is a sum of squares of Gaussians."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchksos.features.clusters import gather_points, select_subsample
from torchksos.features.squares import compute_positive_root, compute_products, factorise_gram
from torchksos.kernels.base import Kernel
from torchksos.sum_of_squares import Frame

#: The degrees of freedom of the Student distribution that gives the density its tails.
TAIL_DEGREES = 8
# The candidate bandwidths, as multiples of that of Scott's rule.
_SCOTT_MULTIPLES = [2 ** (step / 3) for step in range(-12, 5)]
_MAX_SEARCH_SAMPLES = 2000
# The widest bandwidth whose total log-likelihood is this close to the best one is taken.
_SCORE_TOLERANCE = 1.0
# Added to the diagonal of the correlation matrix, so that collinear inputs have an inverse.
_CORRELATION_JITTER = 1e-10


def whiten_points(x: Tensor) -> Frame:
    """Coordinates in which points `(..., N, d)` have mean zero and the identity as covariance."""
    variance, mean = torch.var_mean(x, -2, correction=0, keepdim=True)
    unit = compute_positive_root(variance)
    scaled = (x - mean) / unit
    identity = torch.eye(x.shape[-1], dtype=x.dtype, device=x.device)
    correlation = (scaled.mT @ scaled / x.shape[-2]) * (1 - identity)
    factor = torch.linalg.cholesky(correlation + (1 + _CORRELATION_JITTER) * identity)
    return Frame(mean, unit, torch.linalg.solve_triangular(factor.mT, identity, upper=True))


def compute_tail_peak(inputs: int) -> float:
    """The density at the origin of the standard Student distribution with `TAIL_DEGREES`."""
    log_ratio = math.lgamma((TAIL_DEGREES + inputs) / 2) - math.lgamma(TAIL_DEGREES / 2)
    return math.exp(log_ratio - inputs / 2 * math.log(TAIL_DEGREES * math.pi))


@torch.no_grad()
def select_density_bandwidth(x: Tensor, centres: Tensor, sizes: Tensor, labels: Tensor) -> Tensor:
    """`(..., 1, 1)`: the standard deviation of Gaussians at the cluster means that predicts best.

    The score is the leave-one-out log-likelihood of the mixture with its Student tail: each point
    is removed from the size and the mean of its cluster. x `(..., N, d)` is whitened.
    """
    count, inputs = x.shape[-2:]
    index = select_subsample(x, min(count, _MAX_SEARCH_SAMPLES))
    x, labels = gather_points(x, index), labels.gather(-1, index)
    member_mask = labels.unsqueeze(-1) == torch.arange(sizes.shape[-1], device=x.device)
    remaining = sizes.unsqueeze(-2) - member_mask.to(x)
    distances = torch.cdist(x, centres) * sizes.unsqueeze(-2) / remaining.clamp_min(1)
    exponents, weights = -distances.square() / 2, remaining / count
    tail = (1 + x.square().sum(-1) / TAIL_DEGREES) ** (-(TAIL_DEGREES + inputs) / 2)
    tail = tail * compute_tail_peak(inputs) / count
    candidates = [multiple * count ** (-1 / (inputs + 4)) for multiple in _SCOTT_MULTIPLES]
    if count == 1:
        # A single point is treated like a repeated one.
        return x.new_full((*x.shape[:-2], 1, 1), candidates[0])
    scores = []
    for bandwidth in candidates:
        # The clamp avoids slow subnormal numbers.
        mixture = ((exponents / bandwidth**2).clamp_min_(-200).exp_() * weights).sum(-1)
        scores.append((mixture / (2 * math.pi * bandwidth**2) ** (inputs / 2) + tail).log().sum(-1))
    totals = torch.stack(scores[::-1], -1)
    best = (totals >= totals.amax(-1, keepdim=True) - _SCORE_TOLERANCE).int().argmax(-1)
    return x.new_tensor(candidates[::-1])[best][..., None, None]


def compute_integrals(
    kernel: Kernel, centres: Tensor, factor: Tensor, mixture_centres: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    """`∫ f` as a linear form and `∫ f²` as a quadratic form of z, in units of `∫ k²` and `∫ k⁴`.

    Here `f = ⟨φ, X φ⟩ + t Σ_j weights[j] k(·, mixture_centres[j])²`, and z is X's triangle and
    then t. The product of Gaussians at a and b is `k(a, b)^½ k(·, (a + b) / 2)²`.
    """
    count = centres.shape[-2]
    identity = torch.eye(count, dtype=centres.dtype, device=centres.device)
    inverse = torch.linalg.solve_triangular(factor, identity, upper=False)
    heights = kernel.placed(kernel.scale * math.sqrt(2), kernel.origin)(centres, centres)
    first, second = torch.triu_indices(count, count, device=centres.device)
    left, right = inverse[..., first].mT, inverse[..., second].mT
    outer = (compute_products(left + right) - compute_products(left - right)) / 4
    multiplicities = 2 - (first == second).to(centres)
    # The coefficient of each squared section in f, per entry of z.
    coefficients = torch.cat(
        [
            pad(outer * (heights[..., first, second] * multiplicities).unsqueeze(-1), (0, 1)),
            pad(weights.unsqueeze(-1), (len(first), 0)),
        ],
        -2,
    )
    midpoints = (centres[..., first, :] + centres[..., second, :]) / 2
    locations = torch.cat([midpoints, mixture_centres], -2)
    # Through a Cholesky factor, rounding cannot make the form indefinite.
    root = coefficients.mT @ factorise_gram(kernel, locations, 1e-15 * locations.shape[-2])
    return coefficients.sum(-2), root @ root.mT
