"""The error of OptimalTransport's cost beside POT's estimates, on simulated samples.

Arguments select tables: `multimodal`, `gaussian` and `timing`.
"""

import sys

import numpy as np
import ot
import torch
from scipy.special import xlogy
from timing import print_table, seconds

import torchksos as ks

DRAW_COUNT = 5
#: POT holds an N × N matrix, and takes too long past this many samples.
POT_LIMIT = 1000


def create_gaussians(inputs):
    """A sampler of N(0, S) and N(1, A S A), and the closed form of their squared distance."""
    shape = torch.eye(inputs, dtype=torch.float64) + 0.5 * torch.ones(inputs - 1).diag(1)
    matrix = torch.linspace(1.6, 0.6, inputs, dtype=torch.float64).diag() + 0.3 / inputs

    def draw_samples(count):
        x, other = torch.randn(2, count, inputs, dtype=torch.float64) @ shape
        return x, other @ matrix + 1 / inputs

    return draw_samples, (shape @ (matrix - torch.eye(inputs))).square().sum().item() + 1 / inputs


def create_bent_pair(inputs):
    """A Gaussian and its image under `x / 2 + tanh 2x`, which has two modes along each input."""

    def apply_map(x):
        return x / 2 + torch.tanh(2 * x)

    def draw_samples(count):
        x, other = torch.randn(2, count, inputs, dtype=torch.float64)
        return x, apply_map(other)

    quantiles = torch.special.ndtri((torch.arange(10**6, dtype=torch.float64) + 0.5) / 10**6)
    return draw_samples, inputs * (quantiles - apply_map(quantiles)).square().mean().item()


def estimate_cost(x, y):
    return ks.OptimalTransport()(x, y).cost.item()


def compute_exact_cost(x, y):
    return ot.emd2([], [], ot.dist(x.numpy(), y.numpy()), numItermax=10**7)


def compute_sinkhorn_divergence(x, y):
    """The debiased divergence, with a regularisation of a quarter of the mean variance."""
    scale = torch.cat([x.var(0), y.var(0)]).mean().item() / 4

    def compute_entropic_cost(a, b):
        costs = ot.dist(a.numpy(), b.numpy())
        plan = ot.sinkhorn([], [], costs, scale, stopThr=1e-6, numItermax=2000, warn=False)
        return (plan * costs).sum() + scale * xlogy(plan, plan * plan.size).sum()

    return float(
        compute_entropic_cost(x, y)
        - (compute_entropic_cost(x, x) + compute_entropic_cost(y, y)) / 2
    )


ESTIMATORS = estimate_cost, compute_exact_cost, compute_sinkhorn_divergence


def measure_errors(family, inputs, counts):
    draw, exact = family(inputs)
    for count in counts:
        torch.manual_seed(count)
        draws = [draw(count) for _ in range(DRAW_COUNT)]
        errors = [
            sum(abs(estimate(*pair) - exact) for pair in draws) / DRAW_COUNT
            if estimate is estimate_cost or count <= POT_LIMIT
            else ""
            for estimate in ESTIMATORS
        ]
        yield inputs, count, exact, *errors


def sample_mixture(rng, means, deviation, count):
    """Components have random weights and are drawn independently."""
    means = np.array(means, dtype=float)
    components = rng.choice(len(means), count, p=rng.dirichlet([8] * len(means)))
    return rng.normal(means[components], deviation)


def sample_multimodal_pairs():
    rng = np.random.default_rng(2027)

    def mixture(means, deviation, count=800):
        return sample_mixture(rng, means, deviation, count)

    def ring(mode_count, radius, phase):
        angles = 2 * np.pi * (np.arange(mode_count) + phase) / mode_count
        return mixture(radius * np.c_[np.cos(angles), np.sin(angles)], 0.15)

    def normal(inputs):
        return rng.normal(size=(800, inputs))

    grid = np.mgrid[-1:2, -1:2].reshape(2, -1).T
    corners = np.mgrid[:2, :2, :2].reshape(3, -1).T * 2 - 1
    t, z = rng.uniform(0, 1, 800), normal(3)
    arc = np.c_[np.cos(np.pi * t), np.sin(np.pi * t)]
    moons = np.where(np.arange(800)[:, None] % 2, arc, [1, 0.5] - arc) - [0.5, 0.25]
    spiral = (0.5 + 2 * t[:, None]) * np.c_[np.cos(9 * t), np.sin(9 * t)]
    helix = np.c_[np.cos(12 * t), np.sin(12 * t), 3 * t - 1.5]
    return {
        "four modes, two modes": (mixture([[-3], [-1], [1], [3]], 0.2), mixture([[-2], [2]], 0.5)),
        "uniform, its cube": (
            rng.uniform(-1, 1, (800, 1)),
            1.5 * rng.uniform(-1, 1, (500, 1)) ** 3,
        ),
        "rings of 6 and 5 modes": (ring(6, 3, 0), ring(5, 3, 0.3)),
        "rings of 12 modes": (ring(12, 4, 0), ring(12, 4, 0.5)),
        "Gaussian, grid of 9 modes": (1.6 * normal(2), mixture(2 * grid, 0.2)),
        "Gaussian, two moons": (normal(2) * [0.85, 0.5], moons + 0.07 * normal(2)),
        "square, spiral": (rng.uniform(-2, 2, (1000, 2)), spiral + 0.05 * normal(2)),
        "Gaussian, corners of a cube": (normal(3), mixture(corners, 0.2)),
        "Gaussian, helix": (0.8 * normal(3), helix + 0.1 * normal(3)),
        "Gaussian, saddle": (normal(3), np.c_[z[:, :2], z[:, 0] * z[:, 1] + 0.2 * z[:, 2]]),
        "random mixtures, N = 3,000": tuple(
            mixture(2 * rng.normal(size=(6, 2)), 0.25, 3000) for _ in range(2)
        ),
    }


def compare_with_exact_cost(name, x, y):
    exact = compute_exact_cost(torch.tensor(x), torch.tensor(y))
    try:
        cost = estimate_cost(x, y)
    except ks.Error as error:
        return name, x.shape[1], exact, type(error).__name__, ""
    return name, x.shape[1], exact, cost, f"{100 * (cost / exact - 1):+.1f} %"


def print_multimodal_table():
    rows = (
        compare_with_exact_cost(name, *pair) for name, pair in sample_multimodal_pairs().items()
    )
    header = ["distributions", "d", "POT's exact cost", "OptimalTransport", "difference"]
    print_table("Multimodal and bent pairs", header, rows)


def print_gaussian_table():
    header = ["d", "N", "exact", "OptimalTransport", "plug-in", "Sinkhorn"]
    families = ("Gaussians", create_gaussians, (1, 2, 4)), ("A bent map", create_bent_pair, (2,))
    for title, family, sizes in families:
        rows = (row for d in sizes for row in measure_errors(family, d, (100, 500, 50_000)))
        print_table(f"{title}: mean absolute error of the cost, {DRAW_COUNT} draws", header, rows)


def print_timing_table():
    x, y = create_gaussians(2)[0](POT_LIMIT)
    times = [seconds(lambda estimate=estimate: estimate(x, y)) for estimate in ESTIMATORS]
    header = ["OptimalTransport", "plug-in", "Sinkhorn"]
    print_table(f"Seconds at d = 2, N = {POT_LIMIT}", header, [times])


TABLES = {
    "multimodal": print_multimodal_table,
    "gaussian": print_gaussian_table,
    "timing": print_timing_table,
}

if __name__ == "__main__":
    for table in sys.argv[1:] or TABLES:
        TABLES[table]()
