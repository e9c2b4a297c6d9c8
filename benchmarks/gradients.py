"""The bandwidth gradient against the exact secant, on data that violate the shape."""

import argparse
import sys
from pathlib import Path

import numpy as np
from timing import print_table

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from gradient_cases import FAMILIES, compare_gradient  # noqa: E402


def measure_family(name, seeds):
    gradients, secants = np.array([compare_gradient(FAMILIES[name], seed) for seed in seeds]).T
    median, tail = np.percentile(100 * np.abs(gradients / secants - 1), [50, 90]).tolist()
    return name, len(seeds), median, tail, int((gradients * secants < 0).sum())


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=1000, help="the first seed")
    parser.add_argument("--count", type=int, default=40)
    arguments = parser.parse_args(argv)
    seeds = range(arguments.first, arguments.first + arguments.count)
    header = ["fit", "cases", "median error, %", "90th percentile, %", "wrong signs"]
    print_table("The bandwidth gradient", header, (measure_family(n, seeds) for n in FAMILIES))


if __name__ == "__main__":
    main()
