"""Mehrotra's predictor-corrector method, ending on the central path.

A step has fixed shapes. On CUDA it reads nothing back to the host unless the program has a
semidefinite block, and convergence is read every few steps.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchksos.programs.conic import ConicProgram
from torchksos.solvers.base import Solution, StatusCode, make_status
from torchksos.solvers.cones.base import State
from torchksos.solvers.newton import Newton, Point, Step

#: A Newton step that changes no slack or multiplier by more than this share is the last one.
CENTRING_TOLERANCE = 5e-3
#: Where rounding hides the centre, a point is taken after this many full steps at the last barrier.
MAX_STALL_ITERATIONS = 8
#: An iterate whose barrier or dual residual passes this has diverged.
DIVERGENCE_LIMIT = 1e12
MIN_STEP_LENGTH = 1e-8
#: How many steps pass between two reads of convergence, where a read stalls the device.
CONVERGENCE_INTERVAL = 4
#: The initial barrier: a cold start with a small one creeps along the cones' boundaries.
COLD_BARRIER, MAX_COLD_GAP, WARM_GAP = 0.1, 3000.0, 1e-4


class Progress(NamedTuple):
    """Per problem, `(B,)`: what the method knows of its iterate."""

    converged: Tensor
    stopped: Tensor
    centred: Tensor
    took_full_step: Tensor
    stall_count: Tensor


class _Direction(NamedTuple):
    """A Newton step, with its least and greatest change `(B,)` relative to the cones."""

    step: Step
    states: list[State]
    min_change: Tensor
    max_change: Tensor

    def compute_max_length(self) -> Tensor:
        """The share of the step that stays within the cones."""
        return -1 / self.min_change.clamp_max(-1)


def initialise_iterate(
    program: ConicProgram, point: Point | None = None, barrier: Tensor | None = None
) -> Newton:
    """A well-centred iterate near `point`, or near the origin."""
    z = torch.zeros_like(program.linear) if point is None else point.z
    newton = Newton(program, z)
    if barrier is None:
        cold = min(COLD_BARRIER, MAX_COLD_GAP / newton.degree)
        barrier = z.new_full((len(z),), cold if point is None else WARM_GAP / newton.degree)
    for index, cone in enumerate(newton.cones):
        state = point.states[index] if point else ()
        cone.initialise(cone.rows(z), barrier.view(-1, 1, 1), state or None)
    return newton


def initialise_near_solution(program: ConicProgram, point: Point) -> Newton:
    """An iterate at the final barrier, or at a larger one if the point is not that accurate."""
    barrier = program.barrier + program.relative_barrier * program.quadratic_value(point.z).abs()
    for block, (y, *_) in zip(program.blocks, point.states):
        if block.kind == "orthant":
            barrier = barrier.maximum((block.rows(point.z) * y).abs().mean((1, 2)))
        elif block.kind == "lorentz":
            products = (block.rows(point.z) * y).unflatten(-1, (-1, block.size)).sum(-1)
            barrier = barrier.maximum(products.abs().amax((1, 2)))
    return initialise_iterate(program, point, barrier)


def initialise_progress(newton: Newton) -> Progress:
    false = torch.zeros(len(newton.z), dtype=torch.bool, device=newton.z.device)
    return Progress(false, false, false, false, false.long())


def run_interior_point(newton: Newton, max_iterations: int) -> Solution:
    """Step until every problem is at its final barrier with small residuals, or has failed."""
    progress, interval = (
        initialise_progress(newton),
        1 if newton.synchronous else CONVERGENCE_INTERVAL,
    )
    for iteration in range(max_iterations + 1):
        progress, barrier, final = assess_iterate(newton, progress)
        if iteration == max_iterations or (iteration % interval == 0 and progress.stopped.all()):
            break
        progress = take_step(newton, progress, barrier, final)
    converged = progress.converged.numpy(force=True)
    codes = np.where(converged, StatusCode.SOLVED, StatusCode.NOT_CONVERGED)
    return newton.make_solution(codes, make_status(newton.program, iteration))


def assess_iterate(newton: Newton, progress: Progress) -> tuple[Progress, Tensor, Tensor]:
    """Linearise, stop the problems that are done, and give the present and the final barrier."""
    newton.linearise()
    program = newton.program
    final = program.barrier + program.relative_barrier * newton.compute_objective().abs()
    gap = sum((cone.compute_gap() for cone in newton.cones), torch.zeros_like(final))
    barrier = gap / newton.degree
    arrived = barrier < 3 * final
    stall_count = progress.stall_count + (arrived & progress.took_full_step)
    diverged = ~(barrier + newton.dual_residual.abs().sum(1) < DIVERGENCE_LIMIT)
    converged, candidate = (
        progress.converged,
        progress.centred | (stall_count > MAX_STALL_ITERATIONS),
    )
    if newton.may_hold(candidate):
        converged = converged | (arrived & candidate & (newton.compute_error() <= 1))
    stopped = progress.stopped | diverged | converged | (stall_count > 4 * MAX_STALL_ITERATIONS)
    progress = progress._replace(converged=converged, stopped=stopped, stall_count=stall_count)
    return progress, barrier, final


def take_step(newton: Newton, progress: Progress, barrier: Tensor, final: Tensor) -> Progress:
    """Move the problems that have not stopped by one predictor-corrector step."""
    stopped, arrived = progress.stopped, barrier < 3 * final
    direction = _compute_direction(newton, final, 1.0, None)
    centred = direction.max_change.maximum(-direction.min_change) < CENTRING_TOLERANCE
    # A step that only centres, and stays well inside the cones, needs no correction.
    plain = centred | stopped | (arrived & (direction.min_change > -0.9))
    fraction = (0.9 + 0.099 * direction.compute_max_length()).where(~plain, 0.99)
    if newton.may_hold(~plain):
        direction = _correct(newton, direction, barrier.maximum(final), final, arrived | stopped)
    length = (-fraction / direction.min_change.clamp_max(-1e-9)).clamp_max(1)
    stopped = stopped | ~(length > MIN_STEP_LENGTH)
    any_stopped = newton.may_hold(stopped)

    def advance(value: Tensor, change: Tensor) -> Tensor:
        moved = torch.addcmul(value, _broadcast(length, value), change)
        return torch.where(_broadcast(stopped, value), value, moved) if any_stopped else moved

    newton.z = advance(newton.z, direction.step.z)
    newton.equality_duals = advance(newton.equality_duals, direction.step.equalities)
    for cone, state in zip(newton.cones, direction.states):
        cone.state = tuple(map(advance, cone.state, state))
    return progress._replace(stopped=stopped, centred=centred, took_full_step=length > 0.9)


def _broadcast(values: Tensor, like: Tensor) -> Tensor:
    return values.view((-1,) + (1,) * (like.ndim - 1))


def _correct(
    newton: Newton, predictor: _Direction, barrier: Tensor, final: Tensor, centring: Tensor
) -> _Direction:
    length = predictor.compute_max_length()
    sigma = (1 - length) ** 3
    target = torch.lerp(final, barrier, sigma)
    # Removing the whole residual after a short predictor jams the iterate against a cone.
    share = (1 - sigma).where(length < 0.2, 1.0).view(-1, 1, 1)

    def compute_corrector(weight: Tensor) -> _Direction:
        predicted = [tuple(_broadcast(weight, t) * t for t in state) for state in predictor.states]
        return _compute_direction(newton, target, share, predicted)

    # The second-order term misleads after a short predictor, and while only centring.
    weight = length.where(length < 0.3, 1.0).sqrt() * ~centring
    corrector = compute_corrector(weight)
    shortened = (corrector.compute_max_length() < 0.4 * length) & ~centring
    return compute_corrector(weight * ~shortened) if newton.may_hold(shortened) else corrector


def _compute_direction(
    newton: Newton, target: Tensor, share: Tensor | float, predicted: list[State] | None
) -> _Direction:
    right_sides = [
        cone.compute_dual_rhs(target.view(-1, 1, 1), share, predicted[index] if predicted else None)
        for index, cone in enumerate(newton.cones)
    ]
    row_share = share[:, 0] if isinstance(share, Tensor) else share
    residual = newton.equality_residual * row_share if newton.equalities else None
    step = newton.solve(newton.dual_residual * -row_share, right_sides, residual)
    states = [c.complete_step(du, dy) for c, du, dy in zip(newton.cones, step.rows, step.duals)]
    changes = [cone.compute_relative_change(state) for cone, state in zip(newton.cones, states)]
    relative = torch.cat([torch.zeros_like(step.z[:, :1]), *changes], 1)
    return _Direction(step, states, relative.amin(1), relative.amax(1))
