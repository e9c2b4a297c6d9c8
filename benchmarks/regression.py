"""The layer against the literal formulation, its solvers against each other, and its scaling."""

import cvxpy as cp
import torch
from cvxpylayers.torch import CvxpyLayer
from timing import in_new_process, print_table, seconds
from workloads import LEVELS, gaussian, monotone, rising, step

import torchksos as ks

BANDWIDTH, RIDGE, CELLS = 0.1, 1e-4, 512


def literal_step(x, y, engine):
    """The degree-0 tightening on a full Cholesky factor over the rows and the cells' centres."""
    size = len(x) + CELLS
    w, b, t = cp.Variable(size), cp.Variable(), cp.Variable()
    data, slopes, eta = cp.Parameter((len(x), size)), cp.Parameter((CELLS, size)), cp.Parameter()
    cost = cp.sum_squares(data @ w + b - y.numpy()) / len(x) + RIDGE * cp.sum_squares(w)
    problem = cp.Problem(cp.Minimize(cost), [slopes @ w >= eta * t, cp.norm(w) <= t])
    layer = CvxpyLayer(problem, [data, slopes, eta], [w, b], solver=engine)
    centres = (torch.arange(CELLS, dtype=torch.float64)[:, None] + 0.5) / CELLS
    bandwidth = torch.tensor(BANDWIDTH, dtype=torch.float64, requires_grad=True)

    def run():
        cross = gaussian(centres, x, bandwidth)[1]
        gaps = (centres - centres.T) / bandwidth
        curvature = (1 - gaps.square()) * (-0.5 * gaps.square()).exp() / bandwidth**2
        top = torch.cat([gaussian(x, x, bandwidth)[0], cross.T], 1)
        gram = torch.cat([top, torch.cat([cross, curvature], 1)])
        factor = torch.linalg.cholesky(gram + 1e-8 * torch.eye(size))
        margin = 3**0.5 / bandwidth**2 / (2 * CELLS)
        weights, level = layer(factor[: len(x)], factor[len(x) :], margin)
        (factor[:50] @ weights + level).square().mean().backward()

    return run


def literal_table():
    x, y = rising(200)
    literal = {engine: seconds(literal_step(x, y, engine), 8) for engine in ("DIFFCP", "MOREAU")}
    rows = [(f"literal, {engine.lower()}", 1e3 * time, "") for engine, time in literal.items()]
    same = {"kernel": ks.Gaussian(BANDWIDTH), "ridge": RIDGE}
    for name, options in [("the same bandwidth and ridge", same), ("defaults", {})]:
        for solver in ("auto", "torch"):
            time = seconds(step(monotone(solver=solver, **options), x, y))
            rows.append((f"{name}, {solver}", 1e3 * time, min(literal.values()) / time))
    print_table("One input, N = 200, forward + backward", ["program", "ms", "× literal"], rows)


def solver_table():
    works = {
        "batch 64": (rising(64, 200), {}),
        "two inputs": (rising(400, inputs=2), {"inputs": 2}),
        "two inputs, σ = 0.15": (rising(400, inputs=2), {"inputs": 2, "kernel": ks.Gaussian(0.15)}),
        "5 quantiles, N = 2,000": (rising(2000), {"loss": ks.Pinball(LEVELS)}),
    }
    rows = []
    for name, (data, options) in works.items():
        ours, theirs = (
            seconds(step(monotone(solver=solver, **options), *data), 4)
            for solver in ("torch", "cvxpylayers")
        )
        rows.append((name, 1e3 * ours, 1e3 * theirs, theirs / ours))
    header = ["work", "torch, ms", "cvxpylayers, ms", "ratio"]
    print_table("The two solvers, forward + backward", header, rows)


def scaled_seconds(shape, quantiles):
    layer = monotone(loss=ks.Pinball(LEVELS) if quantiles else None)
    run = step(layer, *rising(*shape))
    run()
    return seconds(run, 3)


def scaling_table():
    works = {
        "100,000 → 1,000,000 rows": ((100_000,), (1_000_000,), False),
        "batch 64 → 640": ((64, 200), (640, 200), False),
        "5 quantiles, 15,657 → 156,570 rows": ((15_657,), (156_570,), True),
    }
    rows = []
    for name, (*shapes, quantiles) in works.items():
        small, large = (in_new_process(scaled_seconds, shape, quantiles) for shape in shapes)
        rows.append((name, small[0], large[0], large[0] / small[0], small[1], large[1]))
    header = ["work", "small, s", "large, s", "ratio", "small, GB", "large, GB"]
    print_table("Ten times the work, forward + backward", header, rows)


def main():
    scaling_table()
    solver_table()
    literal_table()


if __name__ == "__main__":
    main()
