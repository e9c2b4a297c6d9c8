"""Bounding a function on a cell by the Bernstein coefficients of its interpolant."""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np

MAX_DEGREE = 10


@dataclass(frozen=True)
class Rule:
    """Interpolation of degree p at the Chebyshev-Lobatto nodes of the unit interval.

    On a cell of width h, `|g - Ig| ≤ κ h^(p+1) u(1-u) sup|g^(p+1)|`. That bound vanishes at the
    cell's ends, so a constraint can be tight at a vertex. Degree zero is the cell's centre.

    Attributes:
        to_coefficients: `(p + 1, p + 1)`, from the values at the nodes.
        to_control_values: From the coefficients to the polynomial's values at `i / p`.
        remainder: The Bernstein coefficients of the error bound, per unit of
            `h^(p+1) sup|g^(p+1)|`.
        lebesgue: A bound of the interpolation's norm.
    """

    nodes: np.ndarray
    to_coefficients: np.ndarray
    to_control_values: np.ndarray
    remainder: np.ndarray
    lebesgue: float


@cache
def get_rule(degree: int) -> Rule:
    p, steps = degree, np.arange(degree + 1)
    if not p:
        return Rule(np.array([0.5]), np.eye(1), np.eye(1), np.ones(1), 1.0)

    def evaluate_basis(u: np.ndarray) -> np.ndarray:
        binomials = np.array([math.comb(p, i) for i in steps])
        return binomials * u[:, None] ** steps * (1 - u[:, None]) ** (p - steps)

    nodes = (1 - np.cos(np.pi * steps / p)) / 2
    to_coefficients = np.linalg.inv(evaluate_basis(nodes))
    to_coefficients[[0, -1]] = np.eye(p + 1)[[0, -1]]
    # The node polynomial over u(1-u) is a Chebyshev polynomial of the second kind, greatest at 1.
    kappa = p / 4 ** (p - 1) / math.factorial(p + 1)
    remainder = kappa * steps * (p - steps) / (p * (p - 1)) if p > 1 else np.full(2, 1 / 8)
    lebesgue = 1 + 2 / math.pi * math.log(p)
    return Rule(nodes, to_coefficients, evaluate_basis(steps / p), remainder, lebesgue)
