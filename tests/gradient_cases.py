"""Data that violate their shape, and the bandwidth gradient of an independent dense program."""

from typing import NamedTuple

import cvxpy as cp
import daqp
import numpy as np
import reference
import torch

import torchksos as ks

RIDGE, SAMPLE_COUNT, LEVEL = 1e-3, 120, 0.7
#: The secant spans this share of the bandwidth.
SECANT_WIDTH = 0.01
#: The points per axis at which the dense program takes the constraint.
GRID_SIDE = {1: 3001, 2: 101}


class Family(NamedTuple):
    constraint: ks.Constraint
    axes: tuple[int, ...]
    input_count: int = 1
    pinball: bool = False


FAMILIES = {
    "increasing": Family(ks.Increasing(), (0,)),
    "convex": Family(ks.Convex(), (0, 0)),
    "increasing, pinball": Family(ks.Increasing(), (0,), pinball=True),
    "increasing, two inputs": Family(ks.Increasing(0), (0,), input_count=2),
}


def draw_case(family, seed):
    """Training data, validation data and a bandwidth."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(size=(2 * SAMPLE_COUNT, family.input_count))
    wave = np.sin(rng.uniform(7, 14) * x.mean(1) + rng.uniform(0, 6))
    y = (x ** len(family.axes)).sum(1) + rng.uniform(0.25, 0.5) * wave
    y += 0.1 * rng.normal(size=len(y))
    bandwidth = rng.uniform(0.08, 0.25) if family.input_count == 1 else rng.uniform(0.25, 0.4)
    return (x[::2], y[::2]), (x[1::2], y[1::2]), bandwidth


def compute_exact_error(family, train, validation, bandwidth):
    """The validation error of the fit that meets the constraint on a fine grid."""
    count = family.input_count
    centres, basis = reference.eigenfunctions(count, bandwidth)

    def compute_features(x, axes=()):
        features = reference.sections(x, centres, bandwidth, axes) @ basis
        return np.column_stack([features, np.full(len(x), float(not axes))])

    design, y = compute_features(train[0]), train[1]
    grid = reference.grid([0] * count, [1] * count, GRID_SIDE[count])
    rows = compute_features(grid, family.axes) * bandwidth ** len(family.axes)
    if family.pinball:
        variable = cp.Variable(design.shape[1])
        cost = cp.sum(reference.pinball(LEVEL)(y - design @ variable, 0)) / len(y)
        objective = cp.Minimize(cost + RIDGE * cp.sum_squares(variable[:-1]))
        cp.Problem(objective, [rows @ variable >= 0]).solve(cp.CLARABEL, tol_gap_rel=1e-10)
        z = variable.value
    else:
        hessian = design.T @ design / len(y) + np.diag([RIDGE] * basis.shape[1] + [0])
        bounds = np.full(len(rows), 1e30), np.zeros(len(rows))
        z, _, flag, _ = daqp.solve(hessian, -design.T @ y / len(y), rows, *bounds, primal_tol=1e-11)
        assert flag == 1
    return np.mean((compute_features(validation[0]) @ z - validation[1]) ** 2)


def compare_gradient(family, seed, **options):
    """The layer's gradient of the validation error in the bandwidth, and the exact secant."""
    train, validation, bandwidth = draw_case(family, seed)
    step = SECANT_WIDTH * bandwidth
    lower, upper = (
        compute_exact_error(family, train, validation, bandwidth + share * step)
        for share in (-0.5, 0.5)
    )
    leaf = torch.tensor(bandwidth, dtype=torch.float64, requires_grad=True)
    layer = ks.ShapeConstrainedRegression(
        [family.constraint],
        kernel=ks.Gaussian(leaf, learn=False),
        ridge=RIDGE,
        domain=ks.Box(0, 1),
        loss=ks.Pinball(LEVEL) if family.pinball else None,
        **options,
    )
    x, y = map(torch.tensor, validation)
    error = (layer(*map(torch.tensor, train))(x) - y).square().mean()
    return torch.autograd.grad(error, leaf)[0].item(), (upper - lower) / step
