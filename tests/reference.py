"""Independent evidence: constrained Gaussian kernel regression in NumPy and plain cvxpy.

A `Rule` states a constraint as arithmetic on a function's derivatives. The same arithmetic gives
the rows of the cvxpy model and, from `fit(x)` alone, the values of the dense check.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import cvxpy as cp
import numpy as np
import torch
from scipy.special import eval_hermitenorm

#: Points per axis of the dense grid, by the number of inputs.
DENSE = {1: 1001, 2: 61, 3: 17}


def grid(lower, upper, side):
    axes = [np.linspace(a, b, side if b > a else 1) for a, b in zip(lower, upper)]
    return np.array(list(itertools.product(*axes)))


@dataclass(frozen=True)
class Rule:
    """`margin(f) ≥ 0` on a box; a list of lists is a matrix `⪰ 0`. With `equal`, `= 0`."""

    margin: Callable
    lower: float | tuple = 0.0
    upper: float | tuple = 1.0
    equal: bool = False

    def points(self, inputs, side=None):
        lower, upper = (np.broadcast_to(end, inputs) for end in (self.lower, self.upper))
        return grid(lower, upper, side or DENSE[inputs])

    def matrices(self, f):
        """`(M, k, k, columns)`."""
        value = self.margin(f)
        return np.array(value if isinstance(value, list) else [[value]]).transpose(2, 0, 1, 3)


class Values:
    """What a rule reads of a fit: `f(i, j, q=0)` is ∂ᵢ∂ⱼ of output q, by autograd, as a column."""

    def __init__(self, fit, points):
        self.x, self.one = points.T[..., None], np.ones((len(points), 1))
        self.points = torch.tensor(points, requires_grad=True)
        self.values = fit(self.points).reshape(len(points), -1)
        self.intercepts = fit.intercept.detach().reshape(-1).numpy()

    def __call__(self, *axes, q=0):
        value = self.values[:, q]
        for axis in axes:
            value = torch.autograd.grad(value.sum(), self.points, create_graph=True)[0][:, axis]
        return value.detach().numpy()[:, None]

    def intercept(self, q=0):
        return self.intercepts[q] * self.one


def least_margin(fit, rules, inputs, side=None):
    """The least value that any rule takes on its grid."""
    least = []
    for rule in rules:
        matrices = rule.matrices(Values(fit, rule.points(inputs, side)))[..., 0]
        least.append((-abs(matrices) if rule.equal else np.linalg.eigvalsh(matrices)).min())
    return min(least)


def sections(x, centres, bandwidth, axes=()):
    """A derivative of the Gaussian kernel in its first argument."""
    value = 1.0
    for axis in range(x.shape[1]):
        gap, count = (x[:, axis, None] - centres[:, axis]) / bandwidth, axes.count(axis)
        value = value * eval_hermitenorm(count, -gap) * np.exp(-(gap**2) / 2) / bandwidth**count
    return value


@cache
def eigenfunctions(inputs, bandwidth):
    """Centres, and the coefficients of functions that are orthonormal in the RKHS."""
    centres = grid([-0.2] * inputs, [1.2] * inputs, {1: 60, 2: 14, 3: 7}[inputs])
    values, vectors = np.linalg.eigh(sections(centres, centres, bandwidth))
    kept = values > {1: 1e-12, 2: 1e-10, 3: 1e-7}[inputs] * values[-1]
    return centres, vectors[:, kept] / np.sqrt(values[kept])


class AffineMap:
    """Like `Values`, but rows that multiply `(each output's w and intercept, 1)`."""

    def __init__(self, points, bandwidth, outputs):
        self.points, self.bandwidth, self.x = points, bandwidth, points.T[..., None]
        self.centres, self.basis = eigenfunctions(points.shape[1], bandwidth)
        self.block = self.basis.shape[1] + 1
        self.width = outputs * self.block + 1
        self.one = self.unit(self.width - 1)

    def unit(self, column):
        return np.tile(np.arange(self.width) == column, (len(self.points), 1)).astype(float)

    def intercept(self, q=0):
        return self.unit((q + 1) * self.block - 1)

    def __call__(self, *axes, q=0):
        rows = self.intercept(q) * (not axes)
        features = sections(self.points, self.centres, self.bandwidth, axes) @ self.basis
        rows[:, q * self.block : (q + 1) * self.block - 1] = features
        return rows


def squared(error, q):
    return cp.square(error)


def huber(delta):
    return lambda error, q: cp.huber(error, delta)


def pinball(*levels):
    """One level for all outputs, or one for each."""
    return lambda error, q: cp.abs(error) / 2 + (levels[q % len(levels)] - 0.5) * error


def _cone(rows, z):
    """Symmetric matrices `(M, k, k, columns) @ z` are positive semidefinite."""
    rows = rows / abs(rows).max()
    if rows.shape[1] == 1:
        return [rows[:, 0, 0] @ z >= 0]
    if rows.shape[1] == 2:
        a, b, c = (rows[:, i, j] @ z for i, j in ((0, 0), (0, 1), (1, 1)))
        return [cp.SOC(a + c, cp.vstack([a - c, 2 * b]), axis=0)]
    return [cp.reshape(m.reshape(-1, z.size) @ z, m.shape[:2], order="C") >> 0 for m in rows]


def optimum(x, y, weights, rules, bandwidth, ridge, loss=squared, side=None, intercept_ridge=0.0):
    """The least objective with the rules on their grids, for y and weights `(N, Q)`.

    Grid points join the model once they are violated, which keeps it small.
    """
    inputs, outputs = x.shape[1], y.shape[1]
    data = AffineMap(x, bandwidth, outputs)
    z = cp.Variable(data.width)
    objective = 0
    for q, share in enumerate((weights / weights.sum(0)).T):
        own = z[q * data.block : (q + 1) * data.block]
        objective += share @ loss(y[:, q] - data(q=q) @ z, q) + ridge * cp.sum_squares(own[:-1])
        objective += intercept_ridge * cp.square(own[-1])

    fixed, dense = [z[-1] == 1], []
    for rule in rules:
        rows = rule.matrices(AffineMap(rule.points(inputs, side), bandwidth, outputs))
        if rule.equal:
            fixed.append(rows[:, 0, 0] @ z == 0)
        else:
            dense.append(rows)
    chosen = [_spread(np.arange(len(rows))) for rows in dense]
    previous = -np.inf
    while True:
        cones = [c for rows, index in zip(dense, chosen) for c in _cone(rows[index], z)]
        problem = cp.Problem(cp.Minimize(objective), fixed + cones)
        problem.solve(cp.CLARABEL)
        assert problem.status == cp.OPTIMAL
        least = [np.linalg.eigvalsh(rows @ z.value)[:, 0] for rows in dense]
        violated = [np.argsort(values)[: (values < -1e-6).sum()] for values in least]
        settled = problem.value - previous < (1e-5 if inputs == 1 else 2e-4) * problem.value
        if settled or not any(map(len, violated)):
            return problem.value
        chosen = [np.union1d(old, _spread(new)) for old, new in zip(chosen, violated)]
        previous = problem.value


def _spread(index, most=60):
    """Evenly spaced entries, the first among them."""
    return index[np.linspace(0, len(index) - 1, min(most, len(index))).astype(int)]
