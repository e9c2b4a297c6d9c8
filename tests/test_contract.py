"""One contract for every shape, loss, method and solver, against the evidence of reference.py.

By default the costlier checks give the shapes the losses in turn. `FULL_CONTRACT=1` runs them all.
"""

import itertools
import os
from functools import cache, partial

import numpy as np
import pytest
import reference
import torch
from shape_cases import CASES, T

import torchksos as ks

BANDWIDTH = {1: 0.25, 2: 0.7, 3: 1.2}
RIDGE = 1e-3
#: The step of the central differences. That of the bandwidth alone is longer, because a new
#: bandwidth changes the rounding of the features; but less so where the loss has kinks.
STEP, BANDWIDTH_STEP, PINBALL_BANDWIDTH_STEP = 2e-6, 1e-4, 4e-5
LOSSES = {
    "squared": (ks.Squared(), reference.squared),
    "huber": (ks.Huber(0.1), reference.huber(0.1)),
    "pinball": (ks.Pinball(0.3), reference.pinball(0.3)),
}
#: Points per axis of the methods that sample, by the number of inputs.
SIDE = {1: 12, 2: 4, 3: 2}
METHODS = {
    "SOC": lambda points: ks.SOC(),
    "Sampled": ks.Sampled,
    "KSoS": lambda points: ks.KSoS(points, ks.Laplace(0.5), trace_penalty=1e-4, learn=False),
    "cheap KSoS": lambda points: ks.KSoS(points, ks.Laplace(0.5), trace_penalty=1e-9, learn=False),
}


def pairs(start=0):
    """Shapes with losses: in turn from the loss `start`, or in every way."""
    if os.environ.get("FULL_CONTRACT"):
        return list(itertools.product(CASES, LOSSES))
    return list(zip(CASES, itertools.islice(itertools.cycle(LOSSES), start, None)))


ONE_INPUT = [(name, loss) for name in CASES for loss in LOSSES if CASES[name].inputs == 1]
HARD = list(dict.fromkeys(ONE_INPUT + pairs()))


@cache
def arguments(name):
    """All that the fit is differentiable in."""
    case, random = CASES[name], np.random.default_rng(0)
    x = random.uniform(0.02, 0.98, (40, case.inputs))
    y = case.truth(*x.T)
    values = {
        "x": x,
        "y": y + 0.05 * random.standard_normal(y.shape),
        "weights": random.uniform(0.5, 1.5, y.shape),
        "query": random.uniform(0.02, 0.98, (7, case.inputs)),
        "bandwidth": BANDWIDTH[case.inputs],
        "ridge": RIDGE,
        "bound": T,
    }
    return {key: torch.tensor(value, dtype=torch.float64) for key, value in values.items()}


def solve(name, loss, method="SOC", given=None, plan=None, solver="auto"):
    case, given = CASES[name], given or arguments(name)
    layer = ks.ShapeConstrainedRegression(
        case.constraints(given["bound"]),
        outputs=case.outputs,
        kernel=ks.Gaussian(given["bandwidth"], learn=False),
        ridge=given["ridge"],
        domain=ks.Box(0, 1),
        loss=LOSSES[loss][0],
        learn=False,
        method=METHODS[method](SIDE[case.inputs] ** case.inputs),
        solver=solver,
    )
    return layer(given["x"], given["y"], given["weights"], plan=plan)


def optimum(name, loss, rules, side=None):
    given = {key: value.numpy() for key, value in arguments(name).items()}
    y, weights = (given[key].reshape(len(given["x"]), -1) for key in ("y", "weights"))
    bandwidth = BANDWIDTH[CASES[name].inputs]
    return reference.optimum(given["x"], y, weights, rules, bandwidth, RIDGE, LOSSES[loss][1], side)


@cache
def default_fit(name, loss, method):
    return solve(name, loss, method)


@pytest.mark.parametrize("name", CASES)
def test_the_unconstrained_fit_violates_the_shape(name):
    case, given = CASES[name], arguments(name)
    kernel = ks.Gaussian(BANDWIDTH[case.inputs])
    layer = ks.ShapeConstrainedRegression(outputs=case.outputs, kernel=kernel, ridge=RIDGE)
    assert reference.least_margin(layer(given["x"], given["y"]), case.rules, case.inputs, 9) < -0.05


@pytest.mark.parametrize(("name", "loss"), HARD)
def test_holds_and_is_certified(name, loss):
    case, fit = CASES[name], default_fit(name, loss, "SOC")
    assert reference.least_margin(fit, case.rules, case.inputs) > -1e-9
    assert fit.certify().holds


@pytest.mark.parametrize(("name", "loss"), HARD)
def test_is_nearly_optimal(name, loss):
    case, fit, given = CASES[name], default_fit(name, loss, "SOC"), arguments(name)
    costs = LOSSES[loss][0](fit(given["x"]), given["y"])
    value = (costs * given["weights"] / given["weights"].sum(0)).sum() + RIDGE * fit.norm**2
    assert fit.objective.item() == pytest.approx(value.item(), rel=1e-6)
    excess = value.item() / optimum(name, loss, case.rules) - 1
    assert -1e-4 < excess < (1e-3 if case.inputs == 1 else 1e-2)


def readout(fit, query):
    values = fit(query).flatten()
    return values @ torch.linspace(-1, 2, len(values)).to(values)


@pytest.mark.parametrize(
    ("name", "loss", "method"),
    [
        (*pair, method)
        for start, method in enumerate(["SOC", "Sampled", "KSoS"])
        for pair in pairs(start)
    ],
)
def test_solvers_agree_and_gradients_are_right(name, loss, method):
    given, plan = arguments(name), default_fit(name, loss, method).plan
    predictions, gradients = [], []
    for solver in ("torch", "cvxpylayers"):
        leaves = {key: value.clone().requires_grad_() for key, value in given.items()}
        fit = solve(name, loss, method, leaves, plan, solver)
        assert fit.status.solver == solver
        predictions.append(fit(given["query"]))
        value = readout(fit, leaves["query"])
        found = torch.autograd.grad(value, list(leaves.values()), materialize_grads=True)
        gradients.append(dict(zip(leaves, found)))
    torch.testing.assert_close(*predictions, rtol=0, atol=1e-5)

    directions = {key: torch.randn_like(v) if v.ndim else v for key, v in given.items()}
    # What the methods share is checked one argument at a time under SOC.
    single_keys = [[key] for key in given if key != "bandwidth"]
    for keys in single_keys if method == "SOC" else [list(given)]:

        def along(step, keys=keys):
            moved = given | {key: given[key] + step * directions[key] for key in keys}
            return readout(solve(name, loss, method, moved, plan, "torch"), moved["query"])

        slopes = [sum((g[key] * directions[key]).sum().item() for key in keys) for g in gradients]
        difference = (along(STEP) - along(-STEP)).item() / (2 * STEP)
        assert slopes == pytest.approx([difference] * 2, rel=1e-3, abs=1e-6), keys


@pytest.mark.parametrize(("name", "loss"), pairs())
def test_each_prediction_has_the_right_derivative_in_the_bandwidth(name, loss):
    given, plan = arguments(name), default_fit(name, loss, "SOC").plan

    def predict(shift, solver):
        moved = given | {"bandwidth": given["bandwidth"] * (1 + shift)}
        return solve(name, loss, "SOC", moved, plan, solver)(given["query"]).flatten()

    step = PINBALL_BANDWIDTH_STEP if loss == "pinball" else BANDWIDTH_STEP
    expected = (predict(step, "torch") - predict(-step, "torch")) / (2 * step)
    for solver in ("torch", "cvxpylayers"):
        zero = torch.zeros((), dtype=torch.float64)
        actual = torch.autograd.functional.jacobian(partial(predict, solver=solver), zero)
        assert (actual - expected).norm() <= 1e-3 * expected.norm() + 1e-6


@pytest.mark.parametrize(("name", "loss"), pairs(1))
def test_sampled_is_the_optimum_on_its_points(name, loss):
    case, fit = CASES[name], default_fit(name, loss, "Sampled")
    side = SIDE[case.inputs]
    assert reference.least_margin(fit, case.rules, case.inputs, side) > -1e-7
    assert fit.objective.item() == pytest.approx(optimum(name, loss, case.rules, side), rel=1e-3)
    holds = reference.least_margin(fit, case.rules, case.inputs) > -1e-7
    assert holds or "violated" in [report.status for report in fit.certify()]


@pytest.mark.parametrize(("name", "loss"), pairs(2))
def test_sums_of_squares_hold_at_their_points_and_tend_to_sampled(name, loss):
    case, fit = CASES[name], default_fit(name, loss, "KSoS")
    assert reference.least_margin(fit, case.rules, case.inputs, SIDE[case.inputs]) > -1e-6
    # The sampled fit is feasible here too, so only the trace penalty can cost anything.
    cheap, sampled = (solve(name, loss, method) for method in ("cheap KSoS", "Sampled"))
    assert sampled.objective < fit.objective
    assert cheap.objective.item() == pytest.approx(sampled.objective.item(), rel=1e-3)


@pytest.mark.parametrize("name", ["alternating", "piecewise", "system", "convex-2d"])
def test_runs_on_the_device(name, device):
    given = {key: value.to(device) for key, value in arguments(name).items()}
    fit = solve(name, "huber", given=given)
    expected = default_fit(name, "huber", "SOC")(given["query"].cpu()).to(device)
    torch.testing.assert_close(fit(given["query"]), expected, rtol=0, atol=1e-3)
    assert fit.certify().holds
