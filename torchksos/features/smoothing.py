"""Kernel ridge regression tuned by the marginal likelihood, as the pilot of a sum of squares."""

import math

import torch
from torch import Tensor

from torchksos.features.clusters import gather_points, select_subsample
from torchksos.features.squares import evaluate_features, factorise_gram
from torchksos.kernels.base import Kernel
from torchksos.sum_of_squares import map_chunks, sum_chunks

# The bandwidths that all inputs try together, as fractions of their ranges, widest first.
_BANDWIDTHS = [2.5 * 0.6**step for step in range(13)]
# The search stops after this many narrower bandwidths in a row that do not improve the evidence.
_MAX_STALL_STEPS = 4
# The factors that each input's bandwidth then tries on its own, with up to this many inputs.
_INPUT_FACTORS, _MAX_TUNED_INPUTS = (4.0, 2.0, 0.7, 1.4), 10
# A candidate replaces the current bandwidths if it raises the log evidence by this much.
_MIN_GAIN = 2.0
# A bandwidth is too narrow for the centres if they span less of the kernel's variance than this.
_MIN_CAPTURED_VARIANCE = 0.8
_MAX_SEARCH_SAMPLES = 1000
# The candidate ridges on the mean loss, as the ends and the size of a logarithmic grid.
_LOG10_RIDGES = (-11.0, 1.0, 37)
_GAUSS_NEWTON_STEPS = 3


def compute_moments(features: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """`ΦᵀΦ` and `Φᵀy` for features `(..., N, m)` and targets `(..., N, 1)`."""
    return features.mT @ features, features.mT @ targets


def solve_ridge(gram: Tensor, moment: Tensor, ridge: Tensor) -> Tensor:
    identity = torch.eye(gram.shape[-1], dtype=gram.dtype, device=gram.device)
    return torch.linalg.solve(gram + ridge * identity, moment)


@torch.no_grad()
def maximise_evidence(gram: Tensor, moment: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The greatest log marginal likelihood over the ridges, and that ridge; both `(..., 1, 1)`.

    The noise variance is profiled out. `gram` and `moment` are sums over centred samples.
    """
    count = targets.shape[-2]
    eigenvalues, eigenvectors = torch.linalg.eigh(gram / count)
    eigenvalues = eigenvalues.clamp_min(0).unsqueeze(-1)
    ridges = torch.logspace(*_LOG10_RIDGES, dtype=gram.dtype, device=gram.device)
    explained = (eigenvectors.mT @ moment / count).square() / (eigenvalues + ridges)
    variance = targets.square().mean(-2, keepdim=True)
    residual = variance - explained.sum(-2, keepdim=True)
    residual = residual.maximum(1e-12 * variance).clamp_min(torch.finfo(gram.dtype).tiny)
    complexity = (eigenvalues / ridges).log1p().sum(-2, keepdim=True)
    evidence, index = (-((count - 1) * residual.log() + complexity) / 2).max(-1, keepdim=True)
    return evidence, ridges[index]


@torch.no_grad()
def select_bandwidths(kernel: Kernel, x: Tensor, y: Tensor, centres: Tensor) -> Tensor:
    """`(..., 1, d)`: the factors on the kernel's bandwidth that maximise the marginal likelihood.

    Args:
        kernel: A snapshot whose bandwidth is one range of x.
        x: `(..., N, d)`.
        y: `(..., N, 1)`.
        centres: `(..., m, d)`, in the coordinates of x.
    """
    index = select_subsample(x, min(x.shape[-2], _MAX_SEARCH_SAMPLES))
    x, y = gather_points(x, index), gather_points(y, index.expand(*y.shape[:-2], -1))
    y = y - y.mean(-2, keepdim=True)

    def compute_evidence(bandwidths: Tensor) -> Tensor:
        scaled = centres / bandwidths
        factor = factorise_gram(kernel, scaled)
        features = evaluate_features(kernel, scaled, factor, x / bandwidths)
        captured = features.square().sum(-1).mean(-1) / factor.square().sum(-1).mean(-1)
        features = features - features.mean(-2, keepdim=True)
        evidence = maximise_evidence(*compute_moments(features, y), y)[0]
        return evidence.where(captured[..., None, None] > _MIN_CAPTURED_VARIANCE, -math.inf)

    inputs = x.shape[-1]
    growth = math.sqrt(max(1, inputs / 3))
    best = x.new_full((*y.shape[:-2], 1, inputs), _BANDWIDTHS[0] * growth)
    best_evidence = torch.full_like(best[..., :1], -math.inf)
    stall_count = torch.zeros_like(best_evidence)
    for bandwidth in _BANDWIDTHS:
        candidate = torch.full_like(best, bandwidth * growth)
        evidence = compute_evidence(candidate)
        # A plateau, on which no bandwidth explains anything yet, does not count as a stall.
        active_mask = stall_count < _MAX_STALL_STEPS
        improved_mask = active_mask & (evidence > best_evidence + _MIN_GAIN)
        stall_count = (stall_count + (evidence < best_evidence - 5 * _MIN_GAIN)) * ~improved_mask
        best = candidate.where(improved_mask, best)
        best_evidence = evidence.where(improved_mask, best_evidence)
        if (stall_count >= _MAX_STALL_STEPS).all():
            break
    for factor in _INPUT_FACTORS:
        for axis in range(inputs if inputs <= _MAX_TUNED_INPUTS else 0):
            candidate = best.clone()
            candidate[..., axis] *= factor
            evidence = compute_evidence(candidate)
            improved_mask = evidence > best_evidence + _MIN_GAIN
            best = candidate.where(improved_mask, best)
            best_evidence = evidence.where(improved_mask, best_evidence)
    return best


def smooth_targets(
    kernel: Kernel, x: Tensor, y: Tensor, centres: Tensor, ridge_factor: Tensor
) -> tuple[Tensor, Tensor]:
    """The fitted values `(..., N, 1)` of kernel ridge regression with an intercept, and its ridge.

    The ridge `(..., 1, 1)` maximises the marginal likelihood; the fit uses `ridge_factor` times it.
    """
    factor, count = factorise_gram(kernel, centres), x.shape[-2]
    level = y.mean(-2, keepdim=True)
    y, width = y - level, level.numel() * centres.shape[-2]

    def sum_moments(x: Tensor, y: Tensor) -> tuple[Tensor, ...]:
        features = evaluate_features(kernel, centres, factor, x)
        return *compute_moments(features, y), features.sum(-2, keepdim=True)

    gram, moment, total = sum_chunks(sum_moments, width, x, y)
    gram = gram - total.mT @ total / count
    ridge = maximise_evidence(gram, moment, y)[1]
    weights = solve_ridge(gram / count, moment / count, ridge * ridge_factor)
    fitted = map_chunks(lambda x: evaluate_features(kernel, centres, factor, x) @ weights, x, width)
    return level + fitted - total @ weights / count, ridge


def fit_square_root(
    kernel: Kernel, centres: Tensor, factor: Tensor, x: Tensor, y: Tensor, penalty: Tensor
) -> Tensor:
    """w `(..., m, 1)` that nearly minimises `mean (⟨φ(x), w⟩² - y)² + penalty ‖w‖²`.

    y `(..., N, 1)` has a size near one. Each Gauss-Newton step is a ridge regression.
    """
    count, width = x.shape[-2], y[..., 0, 0].numel() * centres.shape[-2]

    def sum_moments(x: Tensor, y: Tensor, root: Tensor) -> tuple[Tensor, Tensor]:
        jacobian = 2 * root * evaluate_features(kernel, centres, factor, x)
        return compute_moments(jacobian, y + root.square())

    def evaluate_root(weights: Tensor) -> Tensor:
        return map_chunks(
            lambda x: evaluate_features(kernel, centres, factor, x) @ weights, x, width
        )

    root, weights = torch.nn.functional.softplus(y, beta=100).clamp_min(1e-12).sqrt(), None
    for _ in range(_GAUSS_NEWTON_STEPS):
        root = root if weights is None else evaluate_root(weights)
        gram, moment = sum_chunks(sum_moments, width, x, y, root)
        weights = solve_ridge(gram / count, moment / count, penalty)
    assert weights is not None
    return weights
