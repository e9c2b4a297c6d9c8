"""The layer against pyGAM, LightGBM, qpth and proxsuite, each with its default settings.

qpth's pins clash with this library's, though its code runs beside it: `pip install --no-deps qpth`.
"""

from functools import partial

import torch
from lightgbm import LGBMRegressor
from proxsuite.torch.qplayer import QPFunction as ProxQP
from pygam import LinearGAM, s
from qpth.qp import QPFunction
from timing import print_table, seconds, spread
from workloads import LEVELS, curves, gaussian, monotone, step

import torchksos as ks

TWO_INPUT_POINT_COUNT = 32**2


def compare_fit(fit_peer, x, y, **options):
    """Our milliseconds for a new layer's fit, and the peer's time over that of each solver."""
    theirs = seconds(lambda: fit_peer(x.numpy(), y.numpy()), 1.0)
    with torch.no_grad():
        auto, direct = (
            seconds(lambda solver=solver: monotone(solver=solver, **options)(x, y), 0.5)
            for solver in ("auto", "torch")
        )
    return 1e3 * auto, theirs / auto, theirs / direct


def fit_gam(x, y):
    return LinearGAM(s(0, constraints="monotonic_inc")).fit(x, y)


def fit_boosted_quantiles(x, y):
    return [LGBMRegressor(objective="quantile", alpha=a, verbose=-1).fit(x, y) for a in LEVELS]


def build_sampled_step(solve, x, y, fit, count):
    """A QP with the fit's centres, bandwidth and ridge, and slopes ≥ 0 at `count` points."""
    basis = fit.to_module().predictor.bases[0]
    centres, points = basis.centres[0].detach(), fit.domain.points(count)
    bandwidth = fit.bandwidth[0].detach().requires_grad_()
    x, y = x.reshape(-1, *x.shape[-2:]), y.reshape(-1, y.shape[-1], 1)
    ridge = fit.ridge.detach().reshape(-1, 1, 1) * torch.eye(len(centres) + 1)
    ridge[:, -1, -1] = 0

    def run():
        gram = gaussian(centres, centres, bandwidth)[0] + 1e-12 * torch.eye(len(centres))
        back = torch.linalg.inv(torch.linalg.cholesky(gram)).T
        features = torch.cat([gaussian(x, centres, bandwidth)[0] @ back, 1 + 0 * y], -1)
        slopes = torch.nn.functional.pad(gaussian(points, centres, bandwidth)[1] @ back, (0, 1))
        quadratic = features.mT @ features / y.shape[1] + ridge
        linear = -(features.mT @ y)[..., 0] / y.shape[1]
        z = solve(quadratic, linear, -bandwidth * slopes.expand(len(x), -1, -1))
        (features[:, :50] @ z.unsqueeze(-1)).square().mean().backward()

    return run


def solve_with_qpth(quadratic, linear, rows):
    none = linear.new_empty(0)
    return QPFunction(verbose=-1)(quadratic, linear, rows, 0 * rows[..., 0].detach(), none, none)


def solve_with_proxsuite(quadratic, linear, rows):
    none, upper = linear.new_empty(0), 0 * rows[..., 0].detach()
    solve = ProxQP(omp_parallel=len(linear) > 1)
    return solve(quadratic, linear, none, none, rows, upper - 1e20, upper)[0]


def compare_step(x, y):
    """The peers' points, our milliseconds, and each peer's time over ours."""
    layer = monotone(x.shape[-1])
    fit, ours = layer(x, y), seconds(step(layer, x, y), 0.7)
    # With two inputs the status counts only the working set of the lattice.
    count = fit.status.rows if x.shape[-1] == 1 else TWO_INPUT_POINT_COUNT
    solvers = (solve_with_qpth, solve_with_proxsuite)
    times = [seconds(build_sampled_step(solve, x, y, fit, count), 1) for solve in solvers]
    return count, 1e3 * ours, *(time / ours for time in times)


def summarise(data_sets, measure):
    return map(spread, zip(*(measure(x, y) for x, y in data_sets)))


def main():
    monotone()(*next(curves(50)))  # the first call imports cvxpy
    against_gam = partial(compare_fit, fit_gam)
    against_boosting = partial(compare_fit, fit_boosted_quantiles, loss=ks.Pinball(LEVELS))
    rows = [
        ("monotone, N = 200", "pyGAM", *summarise(curves(200), against_gam)),
        ("monotone, N = 100,000", "pyGAM", *summarise(curves(100_000), against_gam)),
        ("5 quantiles, N = 15,657", "LightGBM", *summarise(curves(15_657), against_boosting)),
    ]
    print_table("Fitting", ["work", "peer", "ours, ms", "× peer", "× peer, torch solver"], rows)
    rows = [
        ("batch 64", *summarise(curves(64, 200), compare_step)),
        ("two inputs", *summarise(curves(400, inputs=2), compare_step)),
    ]
    header = ["work", "peer's rows", "ours, ms", "× qpth", "× proxsuite"]
    print_table("Differentiable QP layers, forward + backward", header, rows)


if __name__ == "__main__":
    main()
