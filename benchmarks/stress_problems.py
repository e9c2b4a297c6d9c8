"""The seeded problems of the stress run. Each is feasible, and its data violate its shapes."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import torchksos as ks

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from random_problems import DESIGNS, random_case, sample_design  # noqa: E402
from reference import Values, least_margin  # noqa: E402
from shape_cases import CASES, T  # noqa: E402

FURTHER_SHAPES = {
    1: [ks.NMonotone(3), ks.Affine([ks.Term(1.0, 1), ks.Term(-1.0, 2)])],
    2: [ks.Convex(), ks.Concave(), ks.Supermodular(), ks.Submodular(), ks.MajorisationMonotone()],
    3: [ks.Supermodular()],
}


@dataclass
class Problem:
    """`violation(fit)` is the worst that a dense grid shows, as a share of the data's scale."""

    layer: ks.ShapeConstrainedRegression
    x: torch.Tensor
    y: torch.Tensor
    violation: Callable


def draw_problem(seed):
    family = [draw_catalogue, draw_field][seed // 10 % 2] if seed % 10 == 9 else draw_shapes
    return family.__name__.removeprefix("draw_"), family(seed, np.random.default_rng([seed, 1]))


def draw_method(rng):
    return rng.choice([ks.SOC(), ks.Sampled(49), ks.KSoS(25)], p=[0.8, 0.1, 0.1])


def draw_loss(rng):
    return rng.choice([ks.Squared(), ks.Huber(0.1), ks.Pinball(0.3)], p=[0.6, 0.2, 0.2])


def draw_samples(rng, truth, inputs):
    x = sample_design(rng, rng.choice([12, 40, 120, 300]), inputs, rng.choice(DESIGNS))
    y = truth(*x.T)
    return torch.tensor(x), torch.tensor(y + rng.choice([0, 0.02, 0.3]) * rng.normal(size=y.shape))


def draw_shapes(seed, rng):
    """Up to four shapes at once, in any units, with bandwidths down to the stated limits."""
    inputs = int(rng.choice([1, 2, 3], p=[0.89, 0.1, 0.01]))
    case = random_case(seed, inputs, every_kernel=True, every_loss=True, design=rng.choice(DESIGNS))
    if rng.uniform() < 0.2:
        case.constraints.append(rng.choice(FURTHER_SHAPES[inputs]))
    return Problem(case.layer(method=draw_method(rng)), case.x, case.y, case.violation)


def get_order(rule, fit):
    """The highest derivative that a rule reads."""
    read = mock.Mock(
        wraps=Values(fit, rule.points(fit.domain.inputs, 2)), x=np.ones((3, 1, 1)), one=1
    )
    rule.margin(read)
    return max((len(call.args) for call in read.call_args_list), default=0)


def draw_catalogue(seed, rng):
    """Each named shape of the contract tests, with other kernels and data."""
    case = rng.choice(list(CASES.values()))
    width = {1: 0.1, 2: 0.3, 3: 1.0}[case.inputs] * 3 ** rng.uniform()
    kernels = [ks.Gaussian(width), ks.Cauchy(3 * width), ks.Gaussian(width) + 2 * ks.Polynomial(2)]
    layer = ks.ShapeConstrainedRegression(
        case.constraints(torch.tensor(T, dtype=torch.float64)),
        outputs=case.outputs,
        kernel=rng.choice([*kernels, ks.Matern(3.5, 2 * width)]),
        domain=ks.Box(0, 1),
        loss=draw_loss(rng),
        method=draw_method(rng),
    )

    x, y = draw_samples(rng, case.truth, case.inputs)

    def violation(fit):
        # A derivative's scale is that of y, divided by the bandwidth to its order.
        scaled = (
            least_margin(fit, [r], case.inputs) * width ** get_order(r, fit) for r in case.rules
        )
        return -min(scaled) / y.std().item()

    return Problem(layer, x, y, violation)


def draw_field(seed, rng):
    """Vector fields that must keep the unit square, and carts with a bounded control."""
    method, mixing = draw_method(rng), rng.normal(size=(2, 3))
    options = {"outputs": 2, "domain": ks.Box(0, 1), "loss": draw_loss(rng), "method": method}
    side = torch.linspace(0, 1, 2001, dtype=torch.float64)
    if rng.uniform() < 0.25:
        cart = ks.Controllability([[0, 1], [-rng.uniform(0, 9), -0.2]], [0, 1])
        shapes = [ks.BoundedControl(cart, -1.0, 1.0), ks.Bounded(upper=0.1, output=0)]

        def overshoot(fit):
            return max(cart.control(fit, side).abs().max() - 1, fit(side)[:, 0].max() - 0.1).item()

        layer = ks.ShapeConstrainedRegression(shapes, kernel=cart, **options)
        data = draw_samples(rng, lambda t: np.sin(4 * t[:, None] * mixing[:, 0]), 1)
        return Problem(layer, *data, overshoot)

    plain = ks.Gaussian(0.25 * 3 ** rng.uniform())
    kernels = [plain, ks.CurlFree(plain), ks.Odd(plain, centre=0.5), ks.Even(plain, centre=0.5)]
    kernel = rng.choice([*kernels, ks.DivergenceFree(plain)])

    def outflow(fit):
        worst = 0.0
        for axis, end in np.ndindex(2, 2):
            face = torch.stack([torch.full_like(side, end), side], 1).roll(axis, 1)
            worst = max(worst, ((2 * end - 1) * fit(face)[:, axis]).max().item())
        return worst

    def truth(a, b):
        return np.sin(np.stack([3 * a, 3 * b, a + 1], 1) @ mixing.T)

    layer = ks.ShapeConstrainedRegression([ks.Invariant(ks.Box(0, 1))], kernel=kernel, **options)
    return Problem(layer, *draw_samples(rng, truth, 2), outflow)
