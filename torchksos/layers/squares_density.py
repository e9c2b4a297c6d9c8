"""Density estimation by a sum of squares."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchksos.errors import UnsupportedError
from torchksos.features import density
from torchksos.features.clusters import cluster_points
from torchksos.features.squares import (
    clamp_penalty,
    evaluate_features,
    factorise_gram,
)
from torchksos.kernels.base import Kernel
from torchksos.kernels.radial import Gaussian
from torchksos.layers.squares_base import (
    bind_kernel,
    has_default_bandwidth,
    read_points,
)
from torchksos.layers.squares_model import SquaresFit, SquaresModel, pack_identity, pack_triangle
from torchksos.programs.conic import AffineMap
from torchksos.solvers import Status
from torchksos.sum_of_squares import Frame, sum_chunks
from torchksos.tensors import eager

# The default number of centres of the kernel density estimate.
_DENSITY_CENTRES = 256
# The density's integrals square the factor's condition number, which this keeps moderate.
_DENSITY_JITTER = 1e-5
# The density's default trace penalty, in multiples of one sample's own part of `2 mean f(x)`.
_DENSITY_PENALTY = 4.0
# The least mass of the density's diagonal term, which keeps it positive wherever there are samples.
_MIN_MIXTURE_MASS = 0.5


class SumOfSquaresDensity(SquaresModel):
    """A probability density on all of R^d, estimated from a sample.

    It minimises the squared error `∫ f² - 2 mean f(x)`, plus `trace_penalty · tr A`, over
    `f = ⟨φ, A φ⟩`, `A ⪰ 0`, `∫ f = 1`. The integrals have closed forms. A is a dense matrix plus a
    multiple of a kernel density estimate on the clusters of x, which is diagonal in the sections.

    Args:
        kernel: A `Gaussian`. Without a bandwidth, the inputs are whitened, the bandwidth maximises
            a leave-one-out likelihood, and a Student tail gets the mass 1 / (N + 1).
        trace_penalty: Without units: it refers to densities measured in the peak of
            `k(·, c)² / ∫ k²`. By default it falls with the number of samples, and the kernel
            density estimate keeps at least half of the mass.
        centres: The number of centres, all with a dense A. By default A is dense on 20, and the
            kernel density estimate has up to 256 more.
        solver: `"auto"`, `"cvxpylayers"`, `"torch"` or a solver object.
        on_failure: `"raise"` or `"mask"`.
        learn: Whether the penalty, and the bandwidth of the default kernel, are trained.

    Example:
        >>> density = SumOfSquaresDensity()(torch.randn(300))
        >>> grid = torch.linspace(-12, 12, 2001)
        >>> round(torch.trapezoid(density(grid), grid).item(), 4)
        1.0
    """

    @eager
    def forward(self, x: Any) -> SquaresFit:
        """Solve for x `(..., N, d)` or `(N,)`. Leading axes are problems."""
        x, _, schema = read_points(x, "x")
        sample_count, inputs = x.shape[-2:]
        if type(self.kernel) is not Gaussian:
            raise UnsupportedError("SumOfSquaresDensity integrates only a Gaussian kernel.")
        size = self._get_dense_count(sample_count, x.shape[:-2])
        # A squared section of bandwidth √2 is a Gaussian of variance one.
        kernel, is_whitened = (
            bind_kernel(self.kernel, x, 2**0.5),
            has_default_bandwidth(self.kernel),
        )
        frame = density.whiten_points(x) if is_whitened else Frame()
        u, cluster_count = frame(x), min(sample_count, self.centres or _DENSITY_CENTRES)
        clusters, sizes, labels = cluster_points(u, cluster_count)
        volume = (math.sqrt(math.pi) * kernel.scale).prod()
        tail_mass, background, decay = 0.0, None, None
        if frame.rotation is not None:
            bandwidth = density.select_density_bandwidth(u, clusters, sizes, labels)
            jacobian = frame.rotation.diagonal(dim1=-2, dim2=-1).unsqueeze(-2) / frame.unit
            jacobian = jacobian.prod(-1, keepdim=True)
            tail_mass, decay = 1 / (sample_count + 1), bandwidth.square() / density.TAIL_DEGREES
            background = tail_mass * density.compute_tail_peak(inputs) * jacobian
            frame = replace(frame, unit=frame.unit * bandwidth)
            u, clusters, volume = u / bandwidth, clusters / bandwidth, volume * bandwidth**inputs
            volume = volume / jacobian

        centres = clusters
        if cluster_count > size:
            centres = torch.cat([cluster_points(u, size)[0], clusters], -2)
        factor = factorise_gram(kernel, centres, _DENSITY_JITTER)
        operator, ok, status = self._fit_operator(kernel, centres, factor, size, u, sizes)
        operator = operator * (1 - tail_mass) / volume
        return SquaresFit(
            *(kernel, centres, factor, operator, 1, frame, ok, status),
            schema=schema,
            background=None if background is None else background * ok[..., None, None],
            background_decay=decay,
        )

    def _fit_operator(
        self, kernel: Kernel, centres: Tensor, factor: Tensor, size: int, u: Tensor, sizes: Tensor
    ) -> tuple[Tensor, Tensor, Status]:
        """A, dense on the first `size` centres; the last centres are clusters of these `sizes`."""
        (sample_count, inputs), cluster_count = u.shape[-2:], sizes.shape[-1]
        clusters, weights = centres[..., -cluster_count:, :], sizes / sample_count
        dense = centres[..., :size, :], factor[..., :size, :size]

        def sum_values(u: Tensor) -> tuple[Tensor, Tensor]:
            features = evaluate_features(kernel, *dense, u)
            return features.mT @ features, kernel(u, clusters).square().sum(-2) * weights

        moments, mixture = sum_chunks(sum_values, sizes.numel(), u)
        values = torch.cat([pack_triangle(moments), mixture.sum(-1, keepdim=True)], -1)
        mass, quadratic = density.compute_integrals(kernel, *dense, clusters, weights)
        # This is 2 ∫ k² / ∫ k⁴, divided by N.
        sample_weight = 2 ** (1 + inputs / 2) / sample_count
        penalty = clamp_penalty(self.trace_penalty, u.new_tensor(_DENSITY_PENALTY * sample_weight))
        linear = penalty * pad(pack_identity(size, u), (0, 1), value=1) - sample_weight * values
        # The last variable is the mixture's mass above its lower bound.
        bound = _MIN_MIXTURE_MASS if self.trace_penalty.reference is None else 0.0
        linear = linear + 2 * bound * quadratic[..., -1]
        equality = AffineMap(
            mass.reshape(-1, 1, 1, mass.shape[-1]), u.new_full((1, 1, 1), bound - 1)
        )
        operator, excess, ok, status = self._solve_operator(
            size, quadratic, linear, equalities=equality
        )
        sections = factor[..., -cluster_count:, :]
        weights = weights * (bound + excess) * ok.unsqueeze(-1)
        padding = (0, centres.shape[-2] - size) * 2
        return pad(operator, padding) + sections.mT @ (weights.unsqueeze(-1) * sections), ok, status
