"""Timing and printing that the benchmarks share. Only ratios within one run mean anything."""

import resource
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context


def seconds(function, budget=2.0, most=25):
    """The median time of warm calls within the budget. A call that exceeds it is timed once."""
    times = []
    while not times or (sum(times) < budget and len(times) <= most):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:] or times)


def _text(value):
    if isinstance(value, float):
        return f"{value:.3g}" if value < 999.5 else f"{value:,.0f}"
    return f"{value:,}" if isinstance(value, int) else str(value)


def spread(values):
    """The median and the range, as text."""
    return f"{_text(statistics.median(values))} ({_text(min(values))} to {_text(max(values))})"


def _measured(function, arguments):
    return function(*arguments), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def in_new_process(function, *arguments):
    """A module-level function's result, and the peak memory in GB of a process that runs it."""
    with ProcessPoolExecutor(1, mp_context=get_context("forkserver")) as pool:
        return pool.submit(_measured, function, arguments).result()


def print_table(title, header, rows):
    print(f"\n### {title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(_text, row))} |", flush=True)
