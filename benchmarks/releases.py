"""This checkout against a release, which is unpacked from the repository's history."""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from timing import print_table, seconds, spread
from workloads import curves, monotone, step

import torchksos as ks

ROOT = Path(__file__).parents[1]


def time_steps(*shape, inputs=1, count=7, **options):
    datasets = list(curves(*shape, inputs=inputs))[:count]
    return [seconds(step(monotone(inputs, **options), x, y), 0.7) for x, y in datasets]


def time_outputs():
    x, y = next(curves(200))
    noise = torch.randn(200, 150, generator=torch.Generator().manual_seed(0), dtype=y.dtype)
    return [seconds(step(monotone(outputs=150), x, y[:, None] + 0.1 * noise))]


WORKS = {
    "200 rows": lambda: time_steps(200),
    "batch 64": lambda: time_steps(64, 200),
    "two inputs": lambda: time_steps(400, inputs=2),
    "three inputs": lambda: time_steps(400, inputs=3, count=3),
    "99 quantile levels, 500 rows": lambda: time_steps(
        500, count=1, loss=ks.Pinball(np.linspace(0.01, 0.99, 99).tolist())
    ),
    "150 uncoupled outputs": time_outputs,
    "20,000 problems of 50 rows": lambda: time_steps(20_000, 50, count=1),
}


def measure_in_process(directory, name):
    """The seconds of each dataset and the peak GB, with the package of `directory`."""
    command = [sys.executable, __file__, "--work", name]
    environment = os.environ | {"PYTHONPATH": str(directory)}
    return json.loads(subprocess.check_output(command, env=environment))


def compare_work(directory, name):
    (old, old_peak), (new, new_peak) = (measure_in_process(d, name) for d in (directory, ROOT))
    ratios = [first / second for first, second in zip(old, new)]
    return name, 1e3 * float(np.median(new)), spread(ratios), new_peak, old_peak


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--revision", default="1b5c527")
    parser.add_argument("--work", choices=WORKS, help="time one work with the importable package")
    arguments = parser.parse_args(argv)
    if arguments.work:
        monotone()(*next(curves(50)))  # The first call imports cvxpy.
        times = WORKS[arguments.work]()
        print(json.dumps([times, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20]))
        return
    with tempfile.TemporaryDirectory() as directory:
        command = ["git", "archive", arguments.revision, "torchksos"]
        archive = subprocess.check_output(command, cwd=ROOT)
        subprocess.run(["tar", "x", "-C", directory], input=archive, check=True)
        header = ["work", "ms", "× faster than the release", "peak GB", "the release's peak GB"]
        rows = (compare_work(directory, name) for name in WORKS)
        print_table(f"Forward + backward against {arguments.revision}", header, rows)


if __name__ == "__main__":
    main()
