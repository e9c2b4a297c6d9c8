"""How the table model's fitting time and memory grow with the samples and the quantile levels."""

import time

import numpy as np
from public_tables import DEVELOPMENT
from timing import in_new_process, print_table

from torchksos.sklearn import ShapeConstrainedQuantileRegressor, ShapeConstrainedRegressor

LEVELS = [0.1, 0.3, 0.5, 0.7, 0.9]


def time_fit(model, x, y):
    start = time.process_time()
    model.set_params(verbose=False, device="cpu").fit(x, y)
    return time.process_time() - start


def time_simulated_fit(sample_count):
    """Eight inputs, of which four are monotone and two interact."""
    rng = np.random.default_rng(0)
    x = rng.uniform(size=(sample_count, 8))
    y = 2 * x[:, 0] * x[:, 1] + np.maximum(x[:, 2], 0.5) - x[:, 3] ** 2 + np.sin(6 * x[:, 4])
    y += 0.3 * rng.normal(size=sample_count)
    model = ShapeConstrainedRegressor(monotonic_cst=[1, 1, 1, -1, 0, 0, 0, 0])
    time_fit(model, x[:200], y[:200])
    return time_fit(model, x, y)


def compare_sample_counts():
    previous = None
    for sample_count in (1_000, 10_000, 100_000, 1_000_000):
        seconds, memory = in_new_process(time_simulated_fit, sample_count)
        yield sample_count, seconds, seconds / previous if previous else "", memory
        previous = seconds


def compare_quantiles():
    for table in DEVELOPMENT:
        x, y, signs = table.load()
        mean = ShapeConstrainedRegressor(monotonic_cst=signs)
        quantiles = ShapeConstrainedQuantileRegressor(monotonic_cst=signs, quantile=LEVELS)
        time_fit(mean, x[:100], y[:100])
        first, second = (time_fit(model, x, y) for model in (mean, quantiles))
        yield table.item, len(x), first, second, second / first, quantiles.certify().holds


if __name__ == "__main__":
    print_table("Samples", ["samples", "CPU s", "/ previous", "peak GB"], compare_sample_counts())
    header = ["table", "samples", "mean, CPU s", "five levels, CPU s", "ratio", "certified"]
    print_table("Quantile levels", header, compare_quantiles())
