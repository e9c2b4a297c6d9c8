"""Non-negative regression by a sum of squares."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchksos.errors import EstimateError
from torchksos.features import smoothing
from torchksos.features.clusters import cluster_points
from torchksos.features.squares import (
    clamp_penalty,
    compute_positive_root,
    compute_products,
    evaluate_features,
    factorise_gram,
)
from torchksos.kernels.base import Kernel
from torchksos.layers.squares_base import (
    bind_kernel,
    has_default_bandwidth,
    read_points,
    read_values,
)
from torchksos.layers.squares_model import SquaresFit, SquaresModel, pack_identity
from torchksos.sum_of_squares import Frame, map_chunks, sum_chunks
from torchksos.tables import check_alignment
from torchksos.tensors import eager

# The default number of centres with one, two and more inputs.
_REGRESSION_CENTRES = (80, 160, 240)
# The regression's constant term is this fraction of the targets' range below their minimum.
_FLOOR_MARGIN = 0.25
# The regression's default trace penalty, as a multiple of the pilot's ridge.
_PENALTY_PER_RIDGE = 0.01
# A regression is rejected if its squared error exceeds this multiple of the best constant's.
_MAX_ERROR_RATIO = 2.0
# With little noise the penalty is tiny, and the solver's barrier would limit the accuracy. The
# objective is then scaled to bring the penalty up to this value, by at most this factor.
_MIN_SCALED_PENALTY, _MAX_OBJECTIVE_SCALE = 1e-8, 1e3


class SumOfSquaresRegression(SquaresModel):
    """Regression by a function that is non-negative on all of R^d, in any dimension.

    It minimises `mean (f(x) - y)² + trace_penalty · tr A` over `f = b + ⟨φ, A φ⟩`, `A ⪰ 0`, with φ
    the orthonormal features of the kernel at centres. The constant b ≥ 0 lies below the targets,
    and far from the data f falls to it.

    Args:
        kernel: By default `Gaussian()`. Without a bandwidth, each input gets the one that
            maximises the marginal likelihood of kernel ridge regression.
        trace_penalty: In the units of y. By default y is replaced by the fitted values of that
            kernel ridge regression, and the penalty is small.
        centres: The number of centres, all with a dense A. By default there are up to 240, and A
            is restricted to the span of the first 20 features and of an approximate root of y.
        solver: `"auto"`, `"cvxpylayers"`, `"torch"` or a solver object.
        on_failure: `"raise"` or `"mask"`.
        learn: Whether the penalty, and the bandwidth of the default kernel, are trained.

    Example:
        >>> x = torch.rand(200, 5)
        >>> fit = SumOfSquaresRegression()(x, (x.sum(1) - 2.5).relu())
        >>> bool((fit(10 * torch.randn(1000, 5)) >= 0).all())
        True
    """

    @eager
    def forward(self, x: Any, y: Any) -> SquaresFit:
        """Solve for x `(..., N, d)` or `(N,)`, and y `(..., N)`. Leading axes are problems."""
        check_alignment(x=x, y=y)
        x, _, schema = read_points(x, "x")
        y = read_values(y, "y", x)[0].unsqueeze(-1)
        (sample_count, inputs), batch = x.shape[-2:], y.shape[:-2]
        size = self._get_dense_count(sample_count, batch)
        centres = cluster_points(x, min(sample_count, _REGRESSION_CENTRES[min(inputs, 3) - 1]))[0]
        kernel, frame = bind_kernel(self.kernel, x, 1.0), Frame()
        if has_default_bandwidth(self.kernel):
            frame, start = Frame.of(x), bind_kernel(self.kernel, x, 1.0, learned=False)
            bandwidths = smoothing.select_bandwidths(start, frame(x), y, frame(centres))
            frame = replace(frame, unit=frame.unit * bandwidths)
        u, centres = frame(x), frame(centres)

        floor, unit, targets, penalty = self._prepare_targets(kernel, u, y, centres)
        if self.centres:
            centres = frame(cluster_points(x, size)[0])
        factor = factorise_gram(kernel, centres)
        subspace = torch.eye(centres.shape[-2], size, dtype=x.dtype, device=x.device)
        if centres.shape[-2] > size:
            root = smoothing.fit_square_root(kernel, centres, factor, u, targets, penalty)
            root = root - subspace @ root[..., :size, :]
            root = root / compute_positive_root(root.square().sum(-2, keepdim=True))
            subspace, size = torch.cat([subspace.expand(*batch, -1, -1), root], -1), size + 1

        def compute_features(u: Tensor) -> Tensor:
            return evaluate_features(kernel, centres, factor, u) @ subspace

        def sum_moments(u: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
            return smoothing.compute_moments(compute_products(compute_features(u)), targets)

        width = batch.numel() * max(size**2 // 2, centres.shape[-2])
        gram, moment = sum_chunks(sum_moments, width, u, targets)
        linear = penalty[..., 0] * pack_identity(size, x) - 2 * moment[..., 0] / sample_count
        scale = (_MIN_SCALED_PENALTY / penalty).clamp(1, _MAX_OBJECTIVE_SCALE)
        quadratic, linear = scale * gram / sample_count, scale[..., 0] * linear
        constant = scale * targets.square().mean(-2, keepdim=True)
        operator, _, ok, status = self._solve_operator(size, quadratic, linear, constant=constant)
        operator = operator * unit

        if self.trace_penalty.reference is None:
            with torch.no_grad():
                features = map_chunks(compute_features, u, width)
                fitted = floor + (features @ operator * features).sum(-1, keepdim=True)
                ok = ok & self._check_error(fitted, y)
        mask = ok[..., None, None]
        operator = subspace @ (operator * mask) @ subspace.mT
        model = (kernel, centres, factor, operator, 1, frame)
        return SquaresFit(*model, ok, status, schema=schema, background=floor * mask)

    def _prepare_targets(
        self, kernel: Kernel, u: Tensor, y: Tensor, centres: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The constant b, the unit of `y - b`, and the targets and the penalty in that unit."""
        ridge = y.new_tensor(1e-2 / y.shape[-2])
        if self.trace_penalty.reference is None:
            learned_factor = clamp_penalty(self.trace_penalty, y.new_ones(()))
            y, ridge = smoothing.smooth_targets(kernel, u, y, centres, learned_factor)
        lowest, highest = y.amin(-2, keepdim=True), y.amax(-2, keepdim=True)
        floor = (lowest - _FLOOR_MARGIN * (highest - lowest)).clamp_min(0)
        unit = compute_positive_root((y - floor).square().mean(-2, keepdim=True))
        penalty = clamp_penalty(self.trace_penalty, _PENALTY_PER_RIDGE * ridge * unit) / unit
        return floor, unit, (y - floor) / unit, penalty

    def _check_error(self, fitted: Tensor, y: Tensor) -> Tensor:
        """Which fits are about as close to their targets as a non-negative constant, or closer."""
        constant = y.mean(-2, keepdim=True).clamp_min(0)
        error, baseline = ((values - y).square().mean((-2, -1)) for values in (fitted, constant))
        return self.check_problems(
            (error <= _MAX_ERROR_RATIO * baseline) | (y == y[..., :1, :]).all(-2)[..., 0],
            lambda index: EstimateError(
                f"The fit's mean squared error, {error[index]:.3g}, exceeds that of a constant, "
                f"{baseline[index]:.3g}. Widen the bandwidth or raise centres, or omit both."
            ),
        )
