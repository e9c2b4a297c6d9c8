"""A long training run whose bandwidth and number of rows keep changing.

It counts failures, follows the memory, and times cvxpy's compilation of programs.
"""

import argparse
import math
import resource
import time
from unittest import mock

import torch
from timing import in_new_process, print_table

import torchksos as ks
from torchksos.solvers import cvxpy_model

QUARTERS = 4


def train(solver, steps):
    """Failures, bandwidths, seconds in all and in compiling, and each quarter's peak memory."""
    torch.manual_seed(0)
    constraints = [ks.Increasing(), ks.Bounded(-1, 1)]
    layer = ks.ShapeConstrainedRegression(constraints, domain=ks.Box(0, 1), solver=solver)
    optimiser = torch.optim.Adam(layer.parameters(), 0.03)
    compile_layer, compiling = cvxpy_model.compile_least_distance_layer, []

    def compile_and_time(*arguments):
        start = time.perf_counter()
        compiled = compile_layer(*arguments)
        compiling.append(time.perf_counter() - start)
        return compiled

    failures, bandwidths, peaks, start = 0, [], {}, time.perf_counter()
    with mock.patch.object(cvxpy_model, "compile_least_distance_layer", compile_and_time):
        for step in range(steps):
            # The truth swings between a gentle slope and a step, so the bandwidth never settles.
            steepness = 10 ** (1 - 0.7 * math.cos(step * 2 * math.pi / 500))
            rows = int(torch.randint(20, 400, ()))
            x = torch.rand(rows + 100)
            y = (steepness * (x - 0.5)).tanh() + 0.1 * torch.randn_like(x)
            optimiser.zero_grad()
            try:
                fit = layer(x[:rows], y[:rows])
            except ks.Error:
                failures += 1
                continue
            (fit(x[rows:]) - y[rows:]).square().mean().log().backward()
            failures += not all(p.grad.isfinite().all() for p in layer.parameters())
            optimiser.step()
            bandwidths.append(fit.bandwidth.item())
            peaks[step * QUARTERS // steps] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    seconds = time.perf_counter() - start
    return [
        solver,
        failures,
        f"{min(bandwidths):.3f} to {max(bandwidths):.3f}",
        1e3 * seconds / steps,
        compile_layer.cache_info().misses,
        100 * sum(compiling) / seconds,
        ", ".join(str(peak // 1024) for peak in peaks.values()),
    ]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--solvers", nargs="+", default=["auto", "torch"])
    arguments = parser.parse_args(argv)
    print_table(
        f"{arguments.steps:,} training steps with a moving bandwidth and 20 to 399 rows",
        ["solver", "failures", "bandwidth", "ms a step", "programs compiled", "% compiling"]
        + ["peak MB by quarter"],
        (in_new_process(train, solver, arguments.steps)[0] for solver in arguments.solvers),
    )


if __name__ == "__main__":
    main()
