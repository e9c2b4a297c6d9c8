"""Finite orthonormal bases of a kernel's functions."""

# These register their kernels with `build_basis`.
from torchksos.features import control, product, spline, symmetric  # noqa: F401
