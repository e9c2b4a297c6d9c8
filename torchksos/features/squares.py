"""The features φ of a sum of squares `⟨φ(x), A φ(x)⟩`, and the points that determine it."""

import numpy as np
import torch
from torch import Tensor

from torchksos.domains.box import Box
from torchksos.errors import TooLargeError
from torchksos.features.centres import pivots, round_length
from torchksos.kernels.base import Kernel
from torchksos.parameters import Positive
from torchksos.tensors import as_float64

#: The most points of one sum of squares.
MAX_POINTS = 5000
#: The most equalities of one sum of squares.
MAX_EQUALITIES = 1500
#: The most entries of all operators of a batch. The solver holds about forty copies.
MAX_OPERATOR_ENTRIES = 1e7
#: Each point gets a feature of its own, of this squared length, so the equalities are independent.
JITTER = 1e-8


def validate_point_count(count: int) -> None:
    if count > MAX_POINTS:
        raise TooLargeError(
            f"A sum of squares takes at most {MAX_POINTS:,} points, not {count:,}: use fewer."
        )


def validate_operator_size(problems: int, equalities: int) -> None:
    if equalities > MAX_EQUALITIES:
        raise TooLargeError(
            f"This sum of squares needs {equalities:,} equalities, and the limit is "
            f"{MAX_EQUALITIES:,}. Use fewer points, or a smoother or wider kernel."
        )
    if problems * equalities**2 > MAX_OPERATOR_ENTRIES:
        raise TooLargeError(
            f"{problems:,} sums of squares of {equalities:,} equalities each are too large to "
            "solve at once. Split the batch, or use fewer points."
        )


def clamp_penalty(penalty: Positive, default: Tensor) -> Tensor:
    """A penalty shaped like its default, clamped to a range in which the program is solvable."""
    lower, upper = default / 1e3, default * 1e4
    if penalty.reference is not None:
        reference = as_float64(penalty.reference, default.device)
        # Without any penalty, float64 could not hold the operator of a smooth kernel.
        lower, upper = (
            lower.minimum(reference / 2).maximum(default / 1e8),
            upper.maximum(reference * 2),
        )
    return penalty(default).clamp(lower, upper)


def compute_positive_root(square: Tensor) -> Tensor:
    """The square root, or one where `square` is zero."""
    return torch.where(square > 0, square, 1.0).sqrt()


def compute_gram(kernel: Kernel, x: Tensor, z: Tensor) -> Tensor:
    return kernel.derivative(x, z, (0,) * x.shape[-1])


def factorise_gram(kernel: Kernel, points: Tensor, jitter: float = JITTER) -> Tensor:
    """Φ `(..., m, m)`, lower triangular, with `ΦΦᵀ` the points' Gram matrix plus the jitter."""
    matrix = compute_gram(kernel, points, points)
    diagonal = matrix.diagonal(dim1=-2, dim2=-1)
    factor, failed = torch.linalg.cholesky_ex(matrix + torch.diag_embed(jitter * diagonal + 1e-300))
    if failed.any():
        raise ValueError(f"{type(kernel).__name__} is not finite and positive definite here.")
    return factor


def evaluate_features(kernel: Kernel, points: Tensor, factor: Tensor, x: Tensor) -> Tensor:
    """φ(x), `(..., M, m)`, in the coordinates of `factor = factorise_gram(kernel, points)`."""
    return torch.linalg.solve_triangular(
        factor.mT, compute_gram(kernel, x, points), upper=True, left=False
    )


def round_bandwidth(kernel: Kernel, domain: Box) -> Kernel:
    """The kernel with its bandwidth rounded down, so that a small change keeps the plan."""
    lengths = [w * round_length(s, w) for s, w in zip(kernel.scale.tolist(), domain.widths)]
    return kernel.placed(kernel.scale.new_tensor(lengths), kernel.origin)


@torch.no_grad()
def select_spanning_points(
    kernel: Kernel, points: Tensor, tolerance: float, power: int = 2
) -> Tensor:
    """Indices of the points `(M, d)` whose sections of `kernel ** power` span the others'.

    Sums of squares are functions of the squared kernel, so its pivots determine them.
    """
    matrix = compute_gram(kernel, points, points)
    weights = _compute_tie_breakers(points) * matrix.diagonal().clamp_min(1e-300).rsqrt()
    matrix = (matrix * weights).mul_(weights.unsqueeze(-1)).pow_(power)
    return torch.from_numpy(np.ascontiguousarray(pivots(matrix, tolerance))).to(points.device)


@torch.no_grad()
def select_gap_points(
    kernel: Kernel, points: Tensor, selected: Tensor, candidates: Tensor
) -> Tensor:
    """Indices of candidates that fill the gaps between the selected points; as many at most."""
    scaled = kernel.standardise(points)
    candidate_points = scaled[candidates]
    exact = "donot_use_mm_for_euclid_dist"
    distances = torch.cdist(candidate_points, scaled[selected], compute_mode=exact).amin(1)
    tie_breakers = _compute_tie_breakers(points)[candidates]
    indices: list[int] = []
    for _ in range(min(len(selected), len(candidates))):
        index = int((distances * tie_breakers).argmax())
        if indices and distances[index] == 0:
            break
        indices.append(index)
        distances = distances.minimum((candidate_points - candidate_points[index]).norm(dim=1))
    return candidates[indices]


def _compute_tie_breakers(points: Tensor) -> Tensor:
    """Slightly unequal weights break the ties of a grid, which rounding would break at random."""
    return 1 + 1e-2 * torch.arange(len(points), device=points.device).double().cos()


def compute_products(features: Tensor) -> Tensor:
    """`φφᵀ` in the coordinates of `packing`, so that `⟨φ, A φ⟩` is linear in A's triangle."""
    first, second = torch.triu_indices(*[features.shape[-1]] * 2, device=features.device)
    return features[..., first] * features[..., second] * (2.0 - (first == second).double()).sqrt()
