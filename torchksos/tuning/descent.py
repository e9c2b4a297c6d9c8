"""Minimising a costly function of a few numbers that has small jumps and may fail."""

from collections.abc import Callable

import numpy as np

#: A point's value, infinite where it fails, and a call that gives its gradient.
Objective = Callable[[np.ndarray], tuple[float, Callable[[], np.ndarray]]]

_MAX_STEP_LENGTH = 2.0


def descend(
    objective: Objective, point: np.ndarray, limits: np.ndarray, tolerance: float, max_trials: int
) -> None:
    """BFGS within `limits` `(2, n)`, until two steps in a row gain under `tolerance`.

    SciPy's line searches spend a dozen evaluations on a jump, and stop at an infinite value.
    """
    value, gradient_at = objective(point)
    if not np.isfinite(value):
        return
    gradient, inverse, radius, stall_count = gradient_at(), None, 0.5, 0
    for _ in range(max_trials - 1):
        free_mask = np.where(gradient > 0, point > limits[0], point < limits[1]) & (gradient != 0)
        if not free_mask.any() or not np.isfinite(gradient).all():
            return
        direction = (
            -1.0 * free_mask * (gradient if inverse is None else inverse @ (gradient * free_mask))
        )
        length = np.abs(direction).max()
        direction *= (radius if inverse is None else min(radius, length)) / length
        step = np.clip(point + direction, *limits) - point
        decrease, length = -gradient @ step, np.abs(step).max()
        if abs(decrease) < tolerance / 4:
            return
        trial, gradient_at = objective(point + step)
        if not trial < value:
            radius = length * np.clip(decrease / (2 * (trial - value + abs(decrease))), 0.2, 0.5)
            continue
        change = gradient_at() - gradient
        # A step that lands on a plateau may have skipped a minimum.
        if abs((gradient + change) @ step) < 1e-5 * decrease:
            radius = 0.6 * length
            continue
        inverse = _update_inverse(inverse, step, change)
        stall_count = stall_count + 1 if value - trial < tolerance else 0
        if stall_count == 2:
            return
        radius = min(max(radius, 2 * length), _MAX_STEP_LENGTH)
        point, value, gradient = point + step, trial, gradient + change


def _update_inverse(
    inverse: np.ndarray | None, step: np.ndarray, change: np.ndarray
) -> np.ndarray | None:
    """The inverse Hessian after a step. Under negative curvature, steps should grow."""
    curvature = step @ change
    if not curvature > 0:
        return None if inverse is None else 3 * inverse
    eye = np.eye(len(step))
    inverse = eye * (step @ step) / curvature if inverse is None else inverse
    projection = eye - np.outer(step, change) / curvature
    return projection @ inverse @ projection.T + np.outer(step, step) / curvature
