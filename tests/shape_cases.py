"""Every shape twice: as the library's constraints, and as plain rules on the unit box."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from reference import Rule

import torchksos as ks

#: The value of the bound `t` that a case takes, whose gradient is checked.
T = 0.3


@dataclass(frozen=True)
class Case:
    """`constraints(t)` mean `rules` at t = T, and each output's `truth` breaks them."""

    constraints: Callable
    rules: list
    truth: Callable
    inputs: int = 1
    outputs: int | None = None


def hessian(sign, *axes):
    return Rule(lambda f: [[sign * f(i, j) for j in axes] for i in axes])


def rising(x):
    return x + 0.25 * np.sin(9 * x)


def falling(x):
    return np.exp(-3 * x) + 0.15 * np.sin(9 * x)


def wave(x):
    return np.sin(6 * x)


def bowl(*x):
    return sum((v - 0.5) ** 2 for v in x) + 0.2 * np.sin(4 * x[0] + x[1])


def twisted(a, b, c=0.0):
    return a * b + 0.3 * np.sin(3 * a + 2 * b) + c * (a - b / 4)


def two(x):
    return np.stack([rising(x), 1 - x**2], -1)


def sine(t):
    """`t sin(4x)`."""
    return ks.BoundedFunction(
        lambda x: t * torch.sin(4 * x[..., 0]), lambda order, lower, upper: t * 4.0 ** order[0]
    )


def matrix(t):
    return torch.tensor([[1.0, 0.0], [1.0, 0.0]]).to(t) - t * torch.tensor([[0, 1], [0, 2]]).to(t)


CASES = {
    "non-negative": Case(lambda t: [ks.NonNegative()], [Rule(lambda f: f())], wave),
    "bounded": Case(
        lambda t: [ks.Bounded(-t, 2 * t)],
        [Rule(lambda f: f() + T * f.one), Rule(lambda f: 2 * T * f.one - f())],
        wave,
    ),
    "increasing": Case(lambda t: [ks.Increasing()], [Rule(lambda f: f(0))], rising),
    "slopes": Case(
        lambda t: [ks.Decreasing(min_slope=-5 * t, max_slope=-t)],
        [Rule(lambda f: f(0) + 5 * T * f.one), Rule(lambda f: -T * f.one - f(0))],
        falling,
    ),
    "convex": Case(lambda t: [ks.Convex()], [hessian(1, 0)], falling),
    "concave-increasing": Case(
        lambda t: [ks.Concave(), ks.Increasing(min_slope=t)],
        [hessian(-1, 0), Rule(lambda f: f(0) - T * f.one)],
        lambda x: -falling(x),
    ),
    "regions": Case(
        lambda t: [
            ks.Increasing(region=ks.Box(-np.inf, 0.4)),
            ks.Decreasing(region=ks.Box(0.4, 1)),
            ks.Bounded(lower=-t, region=ks.Box(0.5, 0.9)),
        ],
        [
            Rule(lambda f: f(0), 0, 0.4),
            Rule(lambda f: -f(0), 0.4, 1),
            Rule(lambda f: f() + T * f.one, 0.5, 0.9),
        ],
        wave,
    ),
    "pinned": Case(
        lambda t: [ks.Increasing(), ks.Interpolates(0.0, -t), ks.Interpolates(0.9, t, order=1)],
        [
            Rule(lambda f: f(0)),
            Rule(lambda f: f() + T * f.one, 0, 0, equal=True),
            Rule(lambda f: f(0) - T * f.one, 0.9, 0.9, equal=True),
        ],
        rising,
    ),
    "equality": Case(
        lambda t: [ks.Equality([ks.Term(1.0, 1), ks.Term(t)], [0.5], offset=1.0), ks.NonNegative()],
        [Rule(lambda f: f(0) + T * f() + f.one, 0.5, 0.5, equal=True), Rule(lambda f: f())],
        wave,
    ),
    "3-monotone": Case(
        lambda t: [ks.NMonotone(3)], [Rule(lambda f: f(0, 0, 0))], lambda x: wave(1.2 * x)
    ),
    "alternating": Case(
        lambda t: [ks.AlternatingMonotone(3)],
        [Rule(lambda f, n=n: (-1) ** n * f(*[0] * n)) for n in range(4)],
        falling,
    ),
    "polynomial-coefficients": Case(
        lambda t: [
            ks.Affine(
                [ks.Term(ks.PolynomialFunction([1.0, t]), 1), ks.Term(t)],
                ks.PolynomialFunction([0.0, -0.5, 0.2]),
            )
        ],
        [
            Rule(
                lambda f: (
                    (1 + T * f.x[0]) * f(0) + T * f() + (0.2 * f.x[0] ** 2 - 0.5 * f.x[0]) * f.one
                )
            )
        ],
        rising,
    ),
    "bounded-coefficients": Case(
        lambda t: [ks.Affine([ks.Term(1.0, 1), ks.Term(sine(t))], sine(t))],
        [Rule(lambda f: f(0) + T * np.sin(4 * f.x[0]) * (f() + f.one))],
        rising,
    ),
    "piecewise": Case(
        lambda t: [
            ks.Bounded(upper=ks.Piecewise([0.3, 0.7], [2 * t, np.inf, sine(t)])),
            ks.Affine([ks.Term(ks.Piecewise([0.5], [2.0, 1.0]))], t),
        ],
        [
            Rule(lambda f: 2 * T * f.one - f(), 0, 0.3),
            Rule(lambda f: T * np.sin(4 * f.x[0]) * f.one - f(), 0.7, 1),
            Rule(lambda f: 2 * f() + T * f.one, 0, 0.5),
            Rule(lambda f: f() + T * f.one, 0.5, 1),
        ],
        wave,
    ),
    "intercept-bounds": Case(
        lambda t: [ks.InterceptBounds(upper=-t), ks.Increasing()],
        [Rule(lambda f: -T * f.one - f.intercept(), 0, 0), Rule(lambda f: f(0))],
        rising,
    ),
    "non-crossing": Case(
        lambda t: [ks.NonCrossing(gap=t), ks.Increasing(output=0)],
        [Rule(lambda f: f(q=1) - f() - T * f.one), Rule(lambda f: f(0))],
        two,
        outputs=2,
    ),
    "system": Case(
        lambda t: [
            ks.AffineSystem(
                W=matrix(t),
                D=[{0: 1.0, 1: 0.5}, 1],
                f0=[None, ks.PolynomialFunction([0.0, 0.0, t])],
                U=[[0.5, -0.2], [0.0, 0.1]],
                b0=[0.4, 0.1],
            )
        ],
        [
            Rule(
                lambda f: (
                    (f() - f.intercept() + 0.5 * f(0))
                    - T * (f(q=1) - f.intercept(1) + 0.5 * f(0, q=1))
                    - (0.4 * f.one - 0.5 * f.intercept() + 0.2 * f.intercept(1))
                )
            ),
            Rule(
                lambda f: (
                    (f(0) - 2 * T * f(0, q=1) - 2 * T * f.x[0] * f.one)
                    - (0.1 * f.one - 0.1 * f.intercept(1))
                )
            ),
        ],
        two,
        outputs=2,
    ),
    "monotone-2d": Case(
        lambda t: [ks.Increasing(0, min_slope=t), ks.Concave(1, region=ks.Box([0, 0], [0.6, 1]))],
        [Rule(lambda f: f(0) - T * f.one), Rule(lambda f: -f(1, 1), 0, (0.6, 1))],
        twisted,
        inputs=2,
    ),
    "majorisation": Case(
        lambda t: [ks.MajorisationMonotone()],
        [Rule(lambda f: f(0) - f(1)), Rule(lambda f: f(1))],
        twisted,
        inputs=2,
    ),
    "supermodular": Case(lambda t: [ks.Supermodular()], [Rule(lambda f: f(0, 1))], twisted, 2),
    "submodular": Case(lambda t: [ks.Submodular()], [Rule(lambda f: -f(0, 1))], twisted, 2),
    "convex-2d": Case(lambda t: [ks.Convex()], [hessian(1, 0, 1)], bowl, 2),
    "concave-3d": Case(lambda t: [ks.Concave()], [hessian(-1, 0, 1, 2)], lambda *x: -bowl(*x), 3),
}
