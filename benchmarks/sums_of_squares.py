"""The sum-of-squares layers against their peers. All data are simulated.

Arguments select tables by their keys in `TABLES`.
Run `timing` with `OMP_NUM_THREADS=1 RAYON_NUM_THREADS=1` for equal threads.
"""

import sys

import numpy as np
import torch
from global_functions import FUNCTIONS
from scipy.optimize import direct
from scipy.spatial.distance import cdist
from scipy.stats import gaussian_kde
from timing import print_table, seconds

import torchksos as ks

SEED = 2027
DRAW_COUNT = 3

#: By name: the inputs, the samples, the noise's standard deviation and the mean on the unit box.
REGRESSIONS = {
    "Gaussian peak": (1, 150, 0.05, lambda a: np.exp(-80 * (a - 0.6) ** 2)),
    "hinge": (1, 300, 0.05, lambda a: np.maximum(3 * a - 1.5, 0)),
    "chirp, offset 1,000": (1, 400, 0.2, lambda a: 1000 + np.sin(25 * a**2)),
    "square root": (1, 80, 0.03, np.sqrt),
    "product": (2, 200, 0.02, lambda a, b: a * b),
    "ridge": (2, 500, 0.05, lambda a, b: np.exp(-20 * (b - a**2) ** 2)),
    "waves, offset 50": (2, 400, 0.1, lambda a, b: 50 + np.sin(7 * a) + np.cos(5 * a * b)),
    "cone": (3, 500, 0.03, lambda a, b, c: np.sqrt((a - 0.3) ** 2 + (b - 0.6) ** 2 + c**2)),
    "hinge of a sum": (3, 400, 0.1, lambda a, b, c: np.maximum(2 * a + b - c - 1, 0)),
    "Friedman": (3, 500, 0.5, lambda a, b, c: 10 * np.sin(np.pi * a * b) + 20 * (c - 0.5) ** 2),
}


def sample_banana(rng, count):
    a, b = rng.normal(size=(2, count))
    return np.c_[a, a**2 + 0.4 * b]


def sample_spiral(rng, count):
    angle = rng.uniform(1, 10, count)
    return np.c_[angle * np.cos(angle), angle * np.sin(angle)] + 0.4 * rng.normal(size=(count, 2))


DISTRIBUTIONS = {
    "Laplace": lambda rng, n: rng.laplace(size=(n, 1)),
    "gamma(2)": lambda rng, n: rng.gamma(2, size=(n, 1)),
    "beta(2, 5)": lambda rng, n: rng.beta(2, 5, size=(n, 1)),
    "three modes": lambda rng, n: rng.normal(rng.choice([-2, 0, 5], (n, 1)), 0.6),
    "banana": sample_banana,
    "spiral": sample_spiral,
    "triangle": lambda rng, n: rng.dirichlet([1, 1, 1], n)[:, :2],
    "Student(5), correlated": lambda rng, n: rng.standard_t(5, (n, 2)).cumsum(1) * [1, 100],
    "Gaussian, correlated": lambda rng, n: (rng.normal(size=(n, 3)) * [1, 0.2, 0.05]).cumsum(1),
    "two modes": lambda rng, n: rng.normal(size=(n, 4)) + 3 * rng.integers(2, size=(n, 1)),
}


@torch.no_grad()
def measure_minimum(name):
    function, box, minimum = FUNCTIONS[name]
    generator = torch.Generator().manual_seed(SEED)
    unit = torch.rand(DRAW_COUNT, 200, box.inputs, generator=generator, dtype=torch.float64)
    x = torch.lerp(box.lower, box.upper, unit)
    values = function(x)
    estimates = torch.stack([ks.GlobalMinimum()(x, values).value, values.amin(1)])
    errors = (estimates - minimum).abs() / (values.amax(1) - values.amin(1))
    return name, *errors.amax(1).tolist()


def print_minimum_table():
    title = f"Error of the minimum over the samples' range, worst of {DRAW_COUNT} draws of 200"
    print_table(
        title, ["function", "GlobalMinimum", "best sample"], map(measure_minimum, FUNCTIONS)
    )


def measure_search(name):
    """Each box is enlarged at random, because DIRECT evaluates the centre first."""
    function, box, minimum = FUNCTIONS[name]
    rng, errors = np.random.default_rng(SEED), []
    for _ in range(DRAW_COUNT):
        margins = 0.1 * rng.random((2, box.inputs)) * box.widths
        lower, upper = box.low - margins[0], box.high + margins[1]
        search = ks.minimise(function, ks.Box(lower, upper), vectorised=True)
        bounds, budget = list(zip(lower, upper)), search.evaluations
        peer = direct(lambda point: function(torch.tensor(point)).item(), bounds, maxfun=budget)
        errors.append([abs(search.value - minimum), abs(peer.fun - minimum)])
    return name, *np.median(errors, 0).tolist(), sum(int(ours <= peer) for ours, peer in errors)


def print_search_table():
    title = f"Error after 404 evaluations, median of {DRAW_COUNT} boxes"
    header = ["function", "minimise", "scipy.optimize.direct", "boxes where minimise is as good"]
    print_table(title, header, map(measure_search, FUNCTIONS))


def predict_kernel_ridge(x, y, query):
    """Kernel ridge regression with the bandwidth and ridge of least leave-one-out error."""
    candidates = []
    for bandwidth in np.geomspace(0.02, 3, 12):
        values, vectors = np.linalg.eigh(np.exp(-cdist(x, x, "sqeuclidean") / (2 * bandwidth**2)))
        for ridge in np.geomspace(1e-8, 10, 19):
            weights = vectors @ (vectors.T @ (y - y.mean()) / (values + ridge))
            residuals = weights / (vectors**2 @ (1 / (values + ridge)))
            candidates.append((np.mean(residuals**2), bandwidth, weights))
    _, bandwidth, weights = min(candidates, key=lambda candidate: candidate[0])
    return y.mean() + np.exp(-cdist(query, x, "sqeuclidean") / (2 * bandwidth**2)) @ weights


@torch.no_grad()
def measure_regression(name):
    inputs, count, noise, function = REGRESSIONS[name]
    rng, errors = np.random.default_rng(SEED), []
    for _ in range(DRAW_COUNT):
        x, query = rng.random((count, inputs)), rng.random((2000, inputs))
        y = function(*x.T) + noise * rng.normal(size=count)
        fits = ks.SumOfSquaresRegression()(x, y)(query).numpy(), predict_kernel_ridge(x, y, query)
        errors.append(np.sqrt(np.mean((np.array(fits) - function(*query.T)) ** 2, 1)))
    return name, inputs, count, *np.mean(errors, 0).tolist(), max(a / b for a, b in errors)


def print_regression_table():
    title = f"RMSE against the true mean, mean of {DRAW_COUNT} draws"
    header = ["mean", "d", "N", "SumOfSquaresRegression", "tuned kernel ridge", "worst ratio"]
    print_table(title, header, map(measure_regression, REGRESSIONS))


@torch.no_grad()
def measure_density(name):
    rng, gains = np.random.default_rng(SEED), []
    for count in [200] * DRAW_COUNT + [2000] * DRAW_COUNT:
        x, query = DISTRIBUTIONS[name](rng, count), DISTRIBUTIONS[name](rng, 2000)
        score = ks.SumOfSquaresDensity()(x)(query).log().mean().item()
        gains.append(score - gaussian_kde(x.T).logpdf(query.T).mean())
    return name, x.shape[1], *np.reshape(gains, (2, -1)).mean(1).tolist(), min(gains)


def print_density_table():
    title = f"Held-out log-likelihood minus that of gaussian_kde, mean of {DRAW_COUNT} draws"
    header = ["distribution", "d", "N = 200", "N = 2,000", "worst draw"]
    print_table(title, header, map(measure_density, DISTRIBUTIONS))


HARMONIC_FUNCTIONS = {
    "sinh(2a) sin(2b)": lambda a, b: (2 * a).sinh() * (2 * b).sin(),
    "a³ - 3ab²": lambda a, b: a**3 - 3 * a * b**2,
    "atan2(b + 0.3, a + 0.3)": lambda a, b: torch.atan2(b + 0.3, a + 0.3),
}
EQUATION_POINT_COUNTS = (25, 49, 100, 225, 400)


@torch.no_grad()
def measure_harmonic_fit(name):
    function, box = HARMONIC_FUNCTIONS[name], ks.Box([0, 0], [1, 1])
    generator = torch.Generator().manual_seed(SEED)
    x, query = torch.rand(2, DRAW_COUNT, 80, 2, generator=generator, dtype=torch.float64)
    y = function(*x.unbind(-1)) + 0.03 * torch.randn(DRAW_COUNT, 80, generator=generator)
    yield name
    for count in EQUATION_POINT_COUNTS:
        equation = ks.Equality([ks.Term(order=(2, 0)), ks.Term(order=(0, 2))], box.points(count))
        fit = ks.ShapeConstrainedRegression([equation], domain=box)(x, y)
        yield (fit(query) - function(*query.unbind(-1))).square().mean().sqrt().item()


def print_harmonic_table():
    title = f"RMSE of a harmonic fit to 80 noisy samples, over {DRAW_COUNT} draws"
    header = ["function", *(f"{count} points" for count in EQUATION_POINT_COUNTS)]
    print_table(title, header, map(measure_harmonic_fit, HARMONIC_FUNCTIONS))


def bowl(x):
    a, b = x[..., 0], x[..., 1]
    return (a - 0.3) ** 2 + 2 * (b + 0.2) ** 2 + 0.3 * torch.sin(3 * a) * torch.cos(2 * b)


def draw_samples(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return 2 * torch.rand(count, 2, generator=generator, dtype=torch.float64) - 1


def solve_with_peer(x, kernel, width, barrier):
    import newton_sos

    problem = newton_sos.Problem(1e-3, barrier, x.numpy(), bowl(x).numpy()[:, None])
    problem.initialize_native_kernel(kernel, width)
    result = newton_sos.solve(problem, max_iter=200)
    if not result.converged:
        raise RuntimeError(result.status)
    return result.cost


def solve_accurately(x, kernel):
    """The same program's value from the general solver, at a hundredth of the layer's barrier."""
    from torchksos.layers.squares_base import build_squares_block, solve_squares

    values, eye = bowl(x), torch.eye(len(x), dtype=x.dtype)
    features = torch.linalg.cholesky(kernel(x, x).detach() + 1e-8 * eye)
    one = x.new_ones(1, 1)
    block = build_squares_block(-one.expand(1, len(x), 1), values[None], features[None], 1e-3 * one)
    return solve_squares(ks.TorchSolver(), 0 * one[None], -one, block, barrier=1e-10).z.item()


@torch.no_grad()
def time_minimum(name, x, kernel, width):
    layer = ks.GlobalMinimum({"gaussian": ks.Gaussian, "laplacian": ks.Laplace}[kernel](width))
    values, exact = bowl(x), solve_accurately(x.double(), layer.kernel)
    error, elapsed = (
        abs(layer(x, values).value.item() - exact),
        seconds(lambda: layer(x, values), 1),
    )
    # The peer gets our own barrier, or else the smallest at which it converges.
    for barrier in (1e-8, 1e-7, 1e-6, 1e-5):
        try:
            peer_error = abs(solve_with_peer(x, kernel, width, barrier) - exact)
        except (RuntimeError, TypeError):
            continue
        peer = seconds(lambda barrier=barrier: solve_with_peer(x, kernel, width, barrier), 1)
        return name, len(x), elapsed, error, peer, peer_error, peer / elapsed
    return name, len(x), elapsed, error, "fails", "", ""


def print_timing_table():
    kernels = [("laplacian", 1.0), ("gaussian", 0.15), ("gaussian", 0.3), ("gaussian", 1.0)]
    cases = [(f"{k}, σ = {s}", draw_samples(n), k, s) for n in (200, 400) for k, s in kernels]
    cases.append(
        ("gaussian, σ = 0.15, each sample twice", draw_samples(100).repeat(2, 1), *kernels[1])
    )
    cases.append(("gaussian, σ = 0.15, float32", draw_samples(200).float(), *kernels[1]))
    header = ["kernel", "samples", "seconds", "error", "newton-sos", "its error", "× ours"]
    print_table("GlobalMinimum, forward", header, (time_minimum(*case) for case in cases))


@torch.no_grad()
def print_minimiser_table():
    truth = torch.tensor([-0.1, -0.2], dtype=torch.float64)
    for _ in range(8):
        truth -= torch.linalg.solve(torch.func.hessian(bowl)(truth), torch.func.grad(bowl)(truth))
    distances = []
    for x in (draw_samples(200, seed) for seed in range(10)):
        points = torch.stack([x[bowl(x).argmin()], ks.GlobalMinimum()(x, bowl(x)).point])
        distances.append((points - truth).norm(dim=1))
    best, ours = torch.stack(distances).T
    row = [value.item() for value in (best.median(), ours.median(), (best / ours).min())]
    header = ["best sample, median", "GlobalMinimum, median", "least ratio"]
    print_table("Distance to the true minimiser, 10 draws of 200 samples", header, [row])


TABLES = {
    "minimum": print_minimum_table,
    "minimiser": print_minimiser_table,
    "minimise": print_search_table,
    "regression": print_regression_table,
    "density": print_density_table,
    "harmonic": print_harmonic_table,
    "timing": print_timing_table,
}

if __name__ == "__main__":
    for table in sys.argv[1:] or TABLES:
        TABLES[table]()
