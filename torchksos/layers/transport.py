"""Optimal transport between two samples (Vacher, Muzellec, Rudi, Bach and Vialard, 2021)."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from torchksos.errors import EstimateError, TooLargeError, UnboundedError, UnsupportedError
from torchksos.features.coupling import PotentialFeatures, whiten_both
from torchksos.features.discrete_plan import Cost, match_samples
from torchksos.features.squares import clamp_penalty, validate_operator_size
from torchksos.kernels.base import Kernel
from torchksos.layers.squares_base import SquaresLayer, create_penalty, read_points, validate_kernel
from torchksos.layers.transport_program import (
    PlanReference,
    TransportProgram,
    TransportSamples,
    assemble_transport,
)
from torchksos.objectives.dataset import broadcast_batches
from torchksos.solvers import Solution, Solver, Status
from torchksos.sum_of_squares import map_chunks, read_query_points
from torchksos.tables import ColumnSchema, read_query, read_table
from torchksos.tensors import eager, map_tensors

#: The most inputs: the potentials' quadratic parts alone need d² pairs and more.
MAX_INPUTS = 16
# The gaps to the discrete plan at which the search stops and past which an estimate is rejected,
# each as a fraction of the plan's cost plus a fraction of the independent coupling's.
_TARGET_GAP, _MAX_GAP = (0.05, 1e-3), (0.15, 1e-2)
# Around the discrete plan: the first ridge, its first factor of change, and the trace penalty.
_PLAN_RIDGE, _RIDGE_FACTOR, _PLAN_PENALTY = 1e-2, 16.0, 1e-5
_MAX_RIDGE_STEPS = 6


def squared_distance(x: Tensor, y: Tensor) -> Tensor:
    return (x - y).square().sum(-1)


@dataclass(frozen=True, repr=False)
class Potential:
    """A Kantorovich potential, from points `(..., M, d)` to `(..., M)`."""

    _features: PotentialFeatures
    _weights: Tensor
    _constant: Tensor
    _cost: Cost
    _other_mean: Tensor
    _is_source: bool
    _ok: Tensor
    schema: ColumnSchema | None = None

    @eager
    def __call__(self, x: Any) -> Tensor:
        def compute_values(x: Tensor) -> Tensor:
            pair = (x, self._other_mean) if self._is_source else (self._other_mean, x)
            fitted = self._features(x) @ self._weights + self._constant
            return fitted + self._cost(*pair).unsqueeze(-1)

        return self._evaluate(compute_values, x)[..., 0]

    @eager
    def map(self, x: Any) -> Tensor:
        """Where points go, `(..., M, d)`: `x - ∇potential(x) / 2`."""
        if self._cost is not squared_distance:
            raise UnsupportedError("Only the default cost has a map; differentiate the potential.")

        def compute_images(x: Tensor) -> Tensor:
            return self._other_mean - self._features.compute_gradient(x, self._weights) / 2

        return self._evaluate(compute_images, x)

    def _evaluate(self, function: Callable[[Tensor], Tensor], x: Any) -> Tensor:
        x, single, dtype = read_query_points(
            x, self._other_mean.shape[-1], self._weights.device, self.schema
        )
        values = map_chunks(function, x, self._weights.numel())
        values = values.where(self._ok[..., None, None], 0).to(dtype)
        return values.squeeze(-2) if single else values


@dataclass(frozen=True)
class Transport:
    """An estimate of the optimal transport from x to y for each problem, differentiable.

    Attributes:
        cost: `(...)`, the mean of u over x plus that of v over y.
        u: The potential of x.
        v: The potential of y.
        ok: False where `on_failure="mask"` hid a failure, and all results are zero.
    """

    cost: Tensor
    u: Potential
    v: Potential
    ok: Tensor
    status: Status

    def map(self, x: Any) -> Tensor:
        """Where points of the first distribution go, `(..., M, d)`."""
        return self.u.map(x)

    def inverse_map(self, y: Any) -> Tensor:
        """Where points of the second distribution come from, `(..., M, d)`."""
        return self.v.map(y)

    def detach(self) -> Self:
        """The same estimate without gradients, which can be copied and pickled."""
        return map_tensors(self, Tensor.detach)


class OptimalTransport(SquaresLayer):
    """Estimates the transport cost, potentials and map between two distributions.

    It maximises `mean u(x) + mean v(y) - ridge (‖u‖² + ‖v‖²) - trace_penalty · tr A` over
    `cost - u - v = ⟨φ, A φ⟩` at pairs of points, `A ⪰ 0`. The potentials are quadratic polynomials
    plus functions of the kernel, and φ holds linear terms beside its kernel's features, so that
    linear maps need no kernel. Both penalties refer to a cost scaled to size one.

    The pairs lie around the best linear map if the estimate then agrees with the exact plan between
    subsamples, up to that plan's sampling bias. Otherwise they lie around that plan, and the ridge
    is chosen to agree with it. An estimate that still disagrees raises `EstimateError`.

    Args:
        points: The number of pairs. By default 100 with one input, and 200 or more with several.
        kernel: The kernel of the potentials; by default `Gaussian()`, scaled to each sample.
        square_kernel: The kernel of φ, whose inputs are those of x and then those of y.
        ridge: By default chosen from the data.
        trace_penalty: By default chosen from the data.
        cost: From x and y `(..., d)` that broadcast to `(...)`. By default `‖x - y‖²`.
        solver: `"auto"`, `"cvxpylayers"`, `"torch"` or a solver object.
        on_failure: `"raise"` or `"mask"`.
        learn: Whether the penalties, and the bandwidths of default kernels, are trained.

    Example:
        >>> x = torch.linspace(0, 1, 200)
        >>> transport = OptimalTransport()(x, x + 2)
        >>> round(transport.cost.item(), 2), round(transport.map(0.5).item(), 2)
        (4.0, 2.5)
    """

    def __init__(
        self,
        points: int | None = None,
        *,
        kernel: Kernel | None = None,
        square_kernel: Kernel | None = None,
        ridge: Any = None,
        trace_penalty: Any = None,
        cost: Cost = squared_distance,
        solver: Solver | str = "auto",
        on_failure: str = "raise",
        learn: bool = False,
    ) -> None:
        super().__init__(kernel, trace_penalty, solver, on_failure, learn)
        if points is not None and (points != int(points) or points < 1):
            raise ValueError(f"points must be a positive count, not {points}.")
        if not callable(cost):
            raise TypeError(f"cost must be a function of x and y, not {cost!r}.")
        self.points, self.cost = points and int(points), cost
        validate_operator_size(1, self.points or 1)
        self.square_kernel = validate_kernel("square_kernel", square_kernel, learn)
        self.ridge = create_penalty("ridge", ridge, learn)

    @eager
    def forward(self, x: Any, y: Any) -> Transport:
        """Solve. Leading axes broadcast, and are independent problems.

        Args:
            x: `(..., N, d)`, or `(N,)`.
            y: `(..., N', d)`, or `(N',)`. Columns with the labels of x are matched by label.
        """
        x, x_dtype, x_schema = read_points(x, "x")
        y, y_dtype, y_schema = _read_target(y, x_schema)
        batch = broadcast_batches([x.shape[:-2], y.shape[:-2]])
        pair_count = self._get_pair_count(x.shape[-1], y.shape[-1], batch)
        x, y = x.expand(*batch, -1, -1), y.to(x.device).expand(*batch, -1, -1)
        cost, is_quadratic = self._evaluate_cost, self.cost is squared_distance
        plan = match_samples(x, y, cost)
        samples = TransportSamples((x, y), whiten_both(x, y), plan, cost, is_quadratic)
        result = self._search_estimate(samples, pair_count)
        return replace(
            result,
            cost=result.cost.where(result.ok, 0).to(torch.promote_types(x_dtype, y_dtype)),
            u=replace(result.u, _ok=result.ok, schema=x_schema),
            v=replace(result.v, _ok=result.ok, schema=y_schema),
        )

    def _search_estimate(self, samples: TransportSamples, pair_count: int) -> Transport:
        """Solve around the linear map, then around the discrete plan where the two disagree."""
        x, y = samples.points

        def solve(program: TransportProgram, plan_mask: Tensor, ridge: Tensor) -> Transport:
            solution = program.solve(self.solver, *self._get_penalties(x, y, plan_mask, ridge))
            return self._build_result(samples, program, solution)

        assemble = partial(
            assemble_transport, samples, (self.kernel, self.square_kernel), pair_count
        )
        best_mask = x.new_zeros(x.shape[:-2], dtype=torch.bool)
        ridge = best_ridge = x.new_full(best_mask.shape, _PLAN_RIDGE)
        program = assemble(best_mask)
        reference, result = PlanReference(samples, program.unit), solve(program, best_mask, ridge)
        best_gap = reference.measure_gap(result.u, result.v)
        unbounded_mask = reference.cost - best_gap > reference.independent_cost
        plan_mask = (reference.compare(best_gap, _TARGET_GAP) != 0) & result.ok
        if plan_mask.any():
            program, direction = assemble(plan_mask), torch.zeros_like(ridge)
            step, active_mask = torch.full_like(ridge, _RIDGE_FACTOR), plan_mask
            for _ in range(_MAX_RIDGE_STEPS if self.ridge.reference is None else 1):
                ridge = ridge * step**direction
                result = solve(program, plan_mask, ridge)
                gap = reference.measure_gap(result.u, result.v)
                improved_mask = active_mask & result.ok & (gap.abs() < best_gap.abs())
                best_mask, best_gap = best_mask | improved_mask, gap.where(improved_mask, best_gap)
                best_ridge = ridge.where(improved_mask, best_ridge)
                # The estimate falls as the ridge grows. Once it has crossed the target, bisect.
                previous, direction = direction, reference.compare(gap, _TARGET_GAP) * active_mask
                step = step.where((step == _RIDGE_FACTOR) & (direction != -previous), step.sqrt())
                active_mask = direction != 0
                if not active_mask.any():
                    break
            if not (best_mask.equal(plan_mask) and best_ridge.equal(ridge)):
                result = solve(assemble(best_mask), best_mask, best_ridge)

        solved_mask = self.check_solved(result.ok)
        valid_mask = self.check_problems(
            reference.compare(best_gap, _MAX_GAP, is_final=True) == 0,
            lambda index: (UnboundedError if unbounded_mask[index] else EstimateError)(
                f"The estimated cost, {(reference.cost - best_gap)[index]:.4g}, disagrees with the "
                f"exact cost between subsamples, {reference.cost[index]:.4g}. Use more points "
                f"than {pair_count}, and omit the bandwidths and the penalties."
            ),
        )
        return replace(result, ok=solved_mask & valid_mask)

    def _build_result(
        self, samples: TransportSamples, program: TransportProgram, solution: Solution
    ) -> Transport:
        (x, y), (x_mean, y_mean) = samples.points, (frame.mean for frame in samples.frames)
        z = (solution.z.view(*x.shape[:-2], -1) * program.unit).unsqueeze(-1)
        half = (z[..., :1, :] - samples.cost(x_mean, y_mean).unsqueeze(-1)) / 2
        ok = solution.ok.view(x.shape[:-2])
        sides = zip(program.features, program.means, z[..., 1:, :].chunk(2, -2), (y_mean, x_mean))
        u, v = (
            Potential(features, weights, half - mean @ weights, self.cost, other, side == 0, ok)
            for side, (features, mean, weights, other) in enumerate(sides)
        )
        cost = samples.cost(x, y_mean).mean(-1) + samples.cost(x_mean, y).mean(-1)
        return Transport(cost + 2 * half[..., 0, 0], u, v, ok, solution.status)

    def _get_pair_count(self, inputs: int, other_inputs: int, batch: torch.Size) -> int:
        if inputs != other_inputs:
            raise ValueError(f"x has {inputs} inputs, but y has {other_inputs}.")
        if inputs > MAX_INPUTS:
            raise TooLargeError(
                f"OptimalTransport takes at most {MAX_INPUTS} inputs: project x and y onto fewer."
            )
        count = self.points or (100 if inputs == 1 else max(200, 4 * inputs**2))
        validate_operator_size(batch.numel(), count)
        return count

    def _evaluate_cost(self, x: Tensor, y: Tensor) -> Tensor:
        values = self.cost(x, y)
        if (
            values.shape != torch.broadcast_tensors(x, y)[0].shape[:-1]
            or not values.isfinite().all()
        ):
            raise ValueError("cost must take points (..., d) to finite numbers (...).")
        return values

    def _get_penalties(
        self, x: Tensor, y: Tensor, plan_mask: Tensor, plan_ridge: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The ridge and the trace penalty of each problem."""
        noise = (1 / x.shape[-2] + 1 / y.shape[-2]) / 2
        ridge = plan_ridge.where(plan_mask, 0.02 * noise**0.25)
        if not self.ridge(ridge).all():
            raise UnboundedError(
                "With ridge=0 the potentials grow without bound between the pairs of points: give "
                "a positive ridge, or none."
            )
        # Pairs grow sparse with the dimension, so φ's kernel part needs a stronger penalty.
        penalty = (2e-3 + 0.02 * noise**0.5) * max(1, x.shape[-1] / 2) ** 4
        default = torch.full_like(ridge, penalty).masked_fill(plan_mask, _PLAN_PENALTY)
        return clamp_penalty(self.ridge, ridge), clamp_penalty(self.trace_penalty, default)


def _read_target(
    y: Any, x_schema: ColumnSchema | None
) -> tuple[Tensor, torch.dtype, ColumnSchema | None]:
    """`read_points`, with the columns in the order of x if the two share a label."""
    schema = read_table(y, "y")[1]
    if schema and x_schema and set(schema.labels or ()) & set(x_schema.labels or ()):
        return *read_points(read_query(y, x_schema, "y"), "y")[:2], x_schema
    return read_points(y, "y")
