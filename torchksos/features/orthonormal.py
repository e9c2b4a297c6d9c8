"""Making the sections of a kernel orthonormal."""

import torch
from torch import Tensor

#: The jitter per section, as a share of the largest value. It outweighs the factorisation's
#: rounding, which keeps ‖f‖ ≤ ‖w‖.
JITTER_SHARE, MIN_JITTER_SECTIONS = 4e-15, 16


def compute_orthonormal_transform(gram: Tensor, largest: Tensor | float, name: str) -> Tensor:
    """T with `Tᵀ gram T ⪯ I`, for `(B, r, r)` matrices made of values up to `largest` `(B,)`."""
    identity = torch.eye(gram.shape[-1], dtype=gram.dtype, device=gram.device)
    share = JITTER_SHARE * max(len(identity), MIN_JITTER_SECTIONS)
    if isinstance(largest, Tensor):
        jittered = torch.addcmul(gram, identity, share * largest.detach()[:, None, None] + 1e-300)
        jittered = jittered.where(largest.isfinite().all(), torch.nan)
    else:
        jittered = torch.add(gram, identity, alpha=share * largest)
    factor, failed = torch.linalg.cholesky_ex(jittered, upper=True)
    if failed.any():
        raise ValueError(f"{name} is not finite and positive definite on this domain.")
    return torch.linalg.solve_triangular(factor, identity, upper=True)


def compute_max_diagonal(gram: Tensor) -> Tensor:
    return gram.diagonal(dim1=-2, dim2=-1).amax(-1)
