"""The default kernel of a fit that must satisfy a differential equation at many points."""

import math
from collections.abc import Iterable, Sequence

import torch

from torchksos.constraints.conditions import AffineConstraint
from torchksos.domains.box import Box
from torchksos.kernels.base import BaseKernel, Component
from torchksos.kernels.dot_product import Exponential
from torchksos.kernels.radial import Gaussian

#: An equality of derivatives at this many points or more is treated as a differential equation.
MIN_EQUATION_POINTS = 8
#: With more inputs the centres follow the points, so their number cannot exhaust the features.
MAX_EQUATION_INPUTS = 3
# The squared norm of the domain's corners, in bandwidths of the exponential kernel.
_CORNER_SQUARED_NORM = 5.0


class EquationKernel(BaseKernel):
    """A kernel plus `exp(x · z / σ²)`.

    No function of a Gaussian kernel but zero is harmonic, so each further point of such an equation
    removes more of the fit. The exponential kernel's functions include all polynomials and all
    `exp(a · x)` for complex a, and so exact solutions of any equation with constant coefficients.
    """

    def __init__(self, kernel: BaseKernel) -> None:
        super().__init__()
        self.kernel = kernel

    def components(self, domain: Box, device: torch.device) -> list[Component]:
        widths = torch.tensor(domain.widths, dtype=torch.float64, device=device)
        bandwidth = widths / 2 * math.sqrt(domain.inputs / _CORNER_SQUARED_NORM)
        exponential = Exponential(learn=False).bind(domain, device, bandwidth)
        extra = Component(exponential, tuple(range(domain.inputs)))
        return [*self.kernel.components(domain, device), extra]


def needs_equation_kernel(kernel: BaseKernel, constraints: Iterable[AffineConstraint]) -> bool:
    """Whether the default kernel is combined with a differential equation."""
    return (
        any(map(_is_differential_equation, constraints))
        and type(kernel) is Gaussian
        and kernel.bandwidth.reference is None
    )


def resolve_outside(
    outside: str, kernel: BaseKernel, constraints: Sequence[AffineConstraint]
) -> str:
    """`outside=`, with the tangent where `"auto"` would follow the exponential kernel's growth."""
    is_extrapolated = outside == "auto" and all(c.points is not None for c in constraints)
    return "linear" if is_extrapolated and needs_equation_kernel(kernel, constraints) else outside


def _is_differential_equation(constraint: AffineConstraint) -> bool:
    if constraint.points is None:
        return False
    point_count, inputs = constraint.points.shape[-2:]
    has_derivative = any(any(term.order or ()) for term in constraint.terms)
    return has_derivative and point_count >= MIN_EQUATION_POINTS and inputs <= MAX_EQUATION_INPUTS
