"""Seeded random problems over all kernels, shapes, losses and methods. Every one is feasible.

A hard fit must pass a dense check and be certified; no value or gradient may be NaN. A kernel that
lacks a constraint's derivatives is refused by name, which is counted apart.
"""

import argparse
import collections
import itertools
import signal
import statistics
import time
import warnings
from concurrent.futures import ProcessPoolExecutor

import torch
from stress_problems import draw_problem
from timing import print_table

import torchksos as ks

SLOW_SECONDS = 10


def solve_and_check(problem):
    try:
        fit = problem.layer(problem.x, problem.y)
    except ks.UnsupportedError:
        return "refused"
    values = fit(problem.x)
    gradients = torch.autograd.grad(
        values.square().sum(), [*problem.layer.parameters()], materialize_grads=True
    )
    if not all(tensor.isfinite().all() for tensor in (values, *gradients)):
        return "NaN"
    if not problem.layer.method.hard:
        return "solved"
    if problem.violation(fit.detach()) > 1e-9:
        return "violated"
    return "solved" if fit.certify().holds else "uncertified"


def raise_timeout(*_):
    raise TimeoutError


def run_seed(seed, timeout):
    """The family, the method, the problem's outcome, and its seconds with the checks."""
    warnings.filterwarnings("ignore", ".*is vacuous")
    start, (family, problem) = time.perf_counter(), draw_problem(seed)
    signal.signal(signal.SIGALRM, raise_timeout)
    signal.alarm(timeout)
    try:
        result = solve_and_check(problem)
    except Exception as error:
        result = type(error).__name__
    signal.alarm(0)
    return family, type(problem.layer.method).__name__, result, time.perf_counter() - start


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=100_000, help="the first seed")
    parser.add_argument("--count", type=int, default=5000)
    parser.add_argument("--timeout", type=int, default=30, help="seconds per problem; 0 for none")
    arguments = parser.parse_args(argv)
    seeds = range(arguments.first, arguments.first + arguments.count)
    times = collections.defaultdict(list)
    with ProcessPoolExecutor(initializer=torch.set_num_threads, initargs=(1,)) as pool:
        results = pool.map(run_seed, seeds, itertools.repeat(arguments.timeout))
        for seed, (*key, seconds) in zip(seeds, results):
            times[tuple(key)].append(seconds)
            if key[-1] not in ("solved", "refused") or seconds > SLOW_SECONDS:
                print(seed, *key, f"{seconds:.1f} s", flush=True)
    rows = [(*key, len(t), statistics.median(t), max(t)) for key, t in sorted(times.items())]
    header = ["family", "method", "outcome", "problems", "median, s", "longest, s"]
    print_table("Random problems", header, rows)


if __name__ == "__main__":
    main()
