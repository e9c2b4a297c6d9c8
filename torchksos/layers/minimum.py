"""The global minimum of a function from samples of it (Rudi, Marteau-Ferey and Bach, 2020)."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from torchksos.errors import EstimateError
from torchksos.features.clusters import gather_points
from torchksos.features.squares import clamp_penalty, factorise_gram, validate_operator_size
from torchksos.kernels.base import Kernel
from torchksos.layers.minimiser import find_minimiser
from torchksos.layers.squares_base import (
    SquaresLayer,
    bind_kernel,
    build_squares_block,
    has_default_bandwidth,
    read_points,
    read_values,
    solve_squares,
)
from torchksos.solvers import AutoSolver, Solution, Solver, Status, TorchSolver
from torchksos.solvers.dual_newton import DualNewtonSolver
from torchksos.sum_of_squares import Frame, SumOfSquares
from torchksos.tables import check_alignment
from torchksos.tensors import eager

# With more samples than this, `solver="auto"` does not use cvxpylayers.
_MAX_CVXPYLAYERS_SAMPLES = 12
# The ratio of consecutive candidate bandwidths, and their number.
_BANDWIDTH_RATIO, _BANDWIDTH_COUNT = 2**-0.5, 10
# How often the default bandwidth is halved while the value is implausibly low.
_MAX_RETRIES = 3
_DEFAULT_PENALTY, _BARRIER = 1e-3, 1e-8
# The barrier lowers the value of a constant function by less than this.
_VALUE_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Minimum:
    """An estimate of a global minimum for each problem, differentiable.

    Attributes:
        value: `(...)`. It is at most the best sample's, and is no bound of the true minimum.
        point: `(..., d)`, in the box around the samples.
        weights: `(..., M)`, the multipliers of the samples. They sum to one.
        excess: The sum of squares, so that `value + excess(x)` models the function.
        ok: False where `on_failure="mask"` hid a failure, and the best sample is returned instead.
    """

    value: Tensor
    point: Tensor
    weights: Tensor
    excess: SumOfSquares
    ok: Tensor
    status: Status


class GlobalMinimum(SquaresLayer):
    """Estimates a function's global minimum and a minimiser from its values at samples.

    It solves `max c - trace_penalty · tr A` over `values[m] - c = ⟨φ(x_m), A φ(x_m)⟩`, `A ⪰ 0`.
    The minimiser is the lowest point of that sum of squares, so of tied minima it is one. A value
    that lies below the best sample by more than the range of the samples raises `EstimateError`.

    Args:
        kernel: The kernel of φ, by default `Gaussian()`. Without a bandwidth it gets the one, of
            at most four sample spacings, that maximises the marginal likelihood of the values.
        trace_penalty: A number without units; by default 1e-3.
        solver: `"auto"`, `"cvxpylayers"`, `"torch"` or a solver object.
        on_failure: `"raise"` or `"mask"`.
        learn: Whether the penalty, and the bandwidth of the default kernel, are trained.

    Example:
        >>> x = torch.linspace(-1, 1, 20)
        >>> found = GlobalMinimum()(x, (x - 0.3).square() + 2)
        >>> round(found.value.item(), 3), round(found.point.item(), 3)
        (2.0, 0.3)
    """

    def __init__(
        self,
        kernel: Kernel | None = None,
        trace_penalty: Any = None,
        *,
        solver: Solver | str = "auto",
        on_failure: str = "raise",
        learn: bool = True,
    ) -> None:
        super().__init__(kernel, trace_penalty, solver, on_failure, learn)

    @eager
    def forward(self, x: Any, values: Any) -> Minimum:
        """Solve. Leading axes broadcast, and are independent problems.

        Args:
            x: `(..., M, d)`, or `(M,)`. Of a repeated point the least value counts.
            values: `(..., M)`.
        """
        check_alignment(x=x, values=values)
        x, x_dtype, schema = read_points(x, "x")
        values, dtype = read_values(values, "values", x)
        dtype = torch.promote_types(x_dtype, dtype)
        batch, (count, inputs) = values.shape[:-1], x.shape[-2:]
        validate_operator_size(batch.numel(), count)
        x = x if x.ndim == 2 else x.expand(*batch, count, inputs)
        duplicate_mask = torch.cdist(x.detach(), x.detach(), p=1) == 0
        if duplicate_mask.sum() > duplicate_mask[..., 0].numel():
            values = values.unsqueeze(-2).where(duplicate_mask, torch.inf).amin(-1)
        best = values.amin(-1, keepdim=True)
        unit = (values - best).detach().mean(-1, keepdim=True)
        unit = unit.where(unit > 0, 1.0)
        offset = (values - best.detach()) / unit

        model, solution = self._fit_model(x, offset)
        depth = -solution.z.view_as(best)
        max_depth = offset.amax(-1, keepdim=True) + _VALUE_TOLERANCE
        ok = self.check_solved(solution.ok.view(batch)) & self.check_problems(
            (depth <= max_depth)[..., 0],
            lambda index: EstimateError(
                f"The estimated minimum, {(best - unit * depth)[index].item():.4g}, lies below the "
                f"samples ({best[index].item():.4g} to {values[index].max():.4g}) by more than "
                "their range. Narrow the bandwidth or omit it, or add samples."
            ),
        )
        weights = solution.outputs[0][0].reshape(*batch, count) * ok.unsqueeze(-1)
        point = model.frame.undo(find_minimiser(model, offset.detach(), weights))
        best_sample = gather_points(x.detach(), values.argmin(-1, keepdim=True))
        point = point.where(ok[..., None, None], best_sample)[..., 0, :]
        unit = unit * ok.unsqueeze(-1)
        value = (best.detach() - unit * depth)[..., 0]
        excess = replace(model, operator=model.operator * unit.unsqueeze(-1), schema=schema)
        results = (value.to(dtype), point.to(dtype), weights.to(dtype))
        return Minimum(*results, excess, ok, solution.status)

    def _fit_model(self, x: Tensor, offset: Tensor) -> tuple[SumOfSquares, Solution]:
        """Solve for the values `offset` `(..., M)`, whose minimum is zero and whose mean is one."""
        count, inputs = x.shape[-2:]
        max_bandwidth = min(4 / count ** (1 / inputs), 0.35 * math.sqrt(inputs))
        kernel = bind_kernel(self.kernel, x, max_bandwidth)
        if not has_default_bandwidth(self.kernel):
            return self._solve_program(kernel, Frame(), x, offset)
        frame, start = Frame.of(x), bind_kernel(self.kernel, x, max_bandwidth, learned=False)
        factor = _select_bandwidth_factor(start, frame(x), offset)
        max_depth = offset.detach().std(-1, correction=0) + _VALUE_TOLERANCE
        for _ in range(_MAX_RETRIES + 1):
            scaled_frame = replace(frame, unit=frame.unit * factor)
            model, solution = self._solve_program(kernel, scaled_frame, x, offset)
            implausible_mask = -solution.z.view_as(max_depth) > max_depth
            if not implausible_mask.any():
                break
            factor = factor.where(~implausible_mask[..., None, None], factor / 2)
        return model, solution

    def _solve_program(
        self, kernel: Kernel, frame: Frame, x: Tensor, offset: Tensor
    ) -> tuple[SumOfSquares, Solution]:
        batch, count, centres = offset.shape[:-1], x.shape[-2], frame(x)
        factor = factorise_gram(kernel, centres)
        offset, features = offset.reshape(-1, count), factor.reshape(-1, count, count)
        penalty = clamp_penalty(self.trace_penalty, x.new_tensor(_DEFAULT_PENALTY))
        block = build_squares_block(x.new_full((1, count, 1), -1.0), offset, features, penalty)
        linear = x.new_full((len(offset), 1), -1.0)
        solver = self.solver
        if solver == TorchSolver() or (solver == AutoSolver() and count > _MAX_CVXPYLAYERS_SAMPLES):
            solver = DualNewtonSolver(any(t.requires_grad for t in (offset, features, penalty)))
        solution = solve_squares(solver, x.new_zeros(1, 1, 1), linear, block, barrier=_BARRIER)
        operator = solution.outputs[0][1].reshape(*batch, count, count)
        return SumOfSquares(kernel, centres, factor, operator, 1, frame), solution


@torch.no_grad()
def _select_bandwidth_factor(kernel: Kernel, x: Tensor, values: Tensor) -> Tensor:
    """`(..., 1, 1)`: the factor ≤ 1 on the bandwidth at the first peak of the marginal likelihood.

    The likelihood is that of a Gaussian process that interpolates the centred values `(..., M)`.
    """
    centred = (values - values.mean(-1, keepdim=True)).unsqueeze(-1)
    best_factor = torch.ones_like(centred[..., :1, :])
    best_evidence = torch.full_like(best_factor, -math.inf)
    improved_mask = torch.ones_like(best_factor, dtype=torch.bool)
    for step in range(_BANDWIDTH_COUNT):
        cholesky = factorise_gram(kernel, x / _BANDWIDTH_RATIO**step)
        whitened = torch.linalg.solve_triangular(cholesky, centred, upper=False)
        log_scale = cholesky.diagonal(dim1=-2, dim2=-1).log().mean(-1)[..., None, None]
        evidence = -whitened.norm(dim=-2, keepdim=True).log() - log_scale
        improved_mask = improved_mask & (evidence > best_evidence + 1 / x.shape[-2])
        if not improved_mask.any():
            break
        best_factor = best_factor.masked_fill(improved_mask, _BANDWIDTH_RATIO**step)
        best_evidence = evidence
    return best_factor
