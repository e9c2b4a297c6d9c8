"""Learning a vector field that keeps the unit square invariant, from five simulated velocities.

This is section 4 of Aubin-Frankowski and Rudi, "Approximation of optimization problems with
constraints through kernel Sum-Of-Squares": its Figure 1, Figure 2 and Table 1. The hard method,
which takes no constraint points, is added to each.
"""

import argparse
import time

import matplotlib.pyplot as plt
import torch

import torchksos as ks
from torchksos.tuning import resolve_device

SQUARE = ks.Box([0, 0], [1, 1])
OBSERVATIONS = 5
POINTS = [8, 48, 88, 128, 168, 208]
COLOURS = {
    "unconstrained": "grey",
    "sampled": "tab:blue",
    "kSoS": "tab:orange",
    "hard": "tab:green",
}
CRITERIA = ["angular error", "squared L² error", "L∞ violation", "L¹ violation"]


def compute_true_field(x):
    """A competitive Lotka-Volterra model."""
    return x * (1 - x - x.flip(-1) * x.new_tensor([0.2, 0.4]))


def sample_velocities(count, device="cpu", seed=0):
    """Positions and noisy velocities, each `(count, 5, 2)`."""
    options = {"generator": torch.Generator().manual_seed(seed), "dtype": torch.float64}
    x = torch.rand(count, OBSERVATIONS, 2, **options)
    return x.to(device), (compute_true_field(x) + 1e-2 * torch.randn(x.shape, **options)).to(device)


def create_layer(name, points=None, ridge=None):
    """The paper sums its loss where the layer averages it, so both penalties are divided by N."""
    method = None
    if name == "sampled":
        method = ks.Sampled(points)
    elif name == "kSoS":
        method = ks.KSoS(points, ks.Gaussian(0.5), trace_penalty=1e-3 / OBSERVATIONS)
    return ks.ShapeConstrainedRegression(
        [] if name == "unconstrained" else [ks.Invariant(SQUARE), ks.Interpolates([0, 0], [0, 0])],
        outputs=2,
        kernel=ks.Gaussian(1.0),
        domain=SQUARE,
        ridge=ridge and ridge / OBSERVATIONS,
        intercept=False,
        method=method,
        on_failure="mask",
    )


def compute_criteria(fit, device):
    """The paper's four criteria on 100 points per input, `(4, draws)`."""
    grid = SQUARE.points(100**2).to(device)
    field, expected = fit(grid), compute_true_field(grid)
    nonzero_mask = expected.norm(dim=-1) > 0
    angle = (
        torch.cosine_similarity(field, expected, -1, 1e-300)[:, nonzero_mask].clamp(-1, 1).acos()
    )
    error = (field - expected).square().sum(-1)
    on_grid = field.unflatten(1, (100, 100))
    normal = [
        -on_grid[:, 0, :, 0],
        on_grid[:, -1, :, 0],
        -on_grid[:, :, 0, 1],
        on_grid[:, :, -1, 1],
    ]
    outflow = torch.cat(normal, 1).clamp_min(0)
    return torch.stack([angle.mean(1), error.mean(1), outflow.amax(1), outflow.mean(1)]).cpu()


def measure_exit_distance(fit, device, duration=10.0, steps=200):
    """How far Runge-Kutta trajectories from a 5 × 5 grid, 16 on the boundary, leave the square."""
    x, step, max_distance = SQUARE.points(25).to(device), duration / steps, 0.0
    for _ in range(steps):
        first = fit(x)
        second = fit(x + step / 2 * first)
        third = fit(x + step / 2 * second)
        x = x + step / 6 * (first + 2 * second + 2 * third + fit(x + step * third))
        max_distance = max(max_distance, (x - x.clamp(0, 1)).abs().max().item())
    return max_distance


def compare_methods(x, y, counts, ridge, timed_count):
    """Per method and count of points: the criteria's quartiles, the failures and the seconds."""
    runs = [
        ("unconstrained", None),
        *((n, m) for n in ("sampled", "kSoS") for m in counts),
        ("hard", None),
    ]
    results = {}
    for name, points in runs:
        layer = create_layer(name, points, ridge)
        fit = layer(x, y)
        values = compute_criteria(fit, x.device)[:, fit.ok.cpu()]
        seconds = []
        for index in range(timed_count + 1):
            start = time.perf_counter()
            layer(x[index % len(x)], y[index % len(x)]).objective.item()
            seconds.append(time.perf_counter() - start)
        results[name, points] = {
            "quartiles": values.quantile(values.new_tensor([0.25, 0.5, 0.75]), 1),
            "failures": int((~fit.ok).sum()),
            # The first call compiles what the others reuse.
            "seconds": torch.tensor(seconds[1:]),
            "fit": fit,
        }
    return results


def print_tables(results, counts):
    print(f"| method | M | {' | '.join(CRITERIA)} | failures |\n|{'---|' * 7}")
    for (name, points), result in results.items():
        medians = " | ".join(f"{value:.2g}" for value in result["quartiles"][1])
        print(f"| {name} | {points or ''} | {medians} | {result['failures']} |")

    def format_duration(name, points):
        times = results[name, points]["seconds"]
        return f"{times.mean():.3f} ± {times.std(correction=0):.3f}"

    print(f"\n| M | sampled (s) | kSoS (s) | hard (s) |\n|{'---|' * 4}")
    for m in counts:
        keys = ("sampled", m), ("kSoS", m), ("hard", None)
        print(f"| {m} | {' | '.join(format_duration(*key) for key in keys)} |")


def plot_fields(figure, x, y, ridge):
    grid = SQUARE.points(40**2).to(x.device)
    fields = {"true field": compute_true_field} | {
        n: create_layer(n, 20, ridge)(x, y) for n in COLOURS
    }
    line = torch.linspace(0, 1, 40, dtype=torch.float64).numpy()
    sampled = torch.cat([face.region.points(5) for face in SQUARE.faces()])
    for axes, (name, field) in zip(figure.subplots(1, 5, sharey=True), fields.items()):
        u, v = field(grid).view(40, 40, 2).permute(2, 1, 0).cpu().numpy()
        axes.streamplot(
            line, line, u, v, color=COLOURS.get(name, "black"), density=0.8, linewidth=0.7
        )
        axes.quiver(*x.T.cpu(), *y.T.cpu(), color="red", angles="xy", scale=2, zorder=3)
        if name in ("sampled", "kSoS"):
            axes.plot(*sampled.T, "k.", clip_on=False)
        axes.set(title=name, xlim=(0, 1), ylim=(0, 1), aspect="equal", xlabel="$x_1$")
    figure.suptitle("One draw: five simulated velocities (red) and 20 constraint points (black)")


def plot_criteria(figure, results, counts, draws):
    for index, axes in enumerate(figure.subplots(1, 4)):
        for name, colour in COLOURS.items():
            method_results = [results.get((name, m)) or results[name, None] for m in counts]
            quartiles = torch.stack([result["quartiles"][:, index] for result in method_results], 1)
            lower, median, upper = quartiles.clamp_min(1e-16)
            axes.plot(counts, median, color=colour, label=name)
            axes.fill_between(counts, lower, upper, color=colour, alpha=0.2, linewidth=0)
        axes.set(title=CRITERIA[index], yscale="log", xlabel="constraint points M")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.suptitle(f"Medians and quartiles of {draws} draws; no violation is drawn at 1e-16")


@torch.no_grad()
def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=100)
    parser.add_argument("--points", type=int, nargs="+", default=POINTS, help="the values of M")
    parser.add_argument("--ridge", default="1e-3", help="on the summed loss; or auto, per draw")
    parser.add_argument("--timed", type=int, default=5, help="draws that are also solved alone")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--output", default="lotka_volterra.png")
    options = parser.parse_args(argv)
    ridge = None if options.ridge == "auto" else float(options.ridge)
    x, y = sample_velocities(options.draws, resolve_device(options.device))

    results = compare_methods(x, y, options.points, ridge, options.timed)
    print_tables(results, options.points)
    hard = results["hard", None]["fit"]
    print(f"\nThe hard fields are proved invariant: {hard.certify().holds}")
    for (name, points), result in results.items():
        if points in (None, *options.points[:2]):
            label = f"{name} fields" + (f" at M = {points}" if points else "")
            distance = measure_exit_distance(result["fit"], x.device)
            print(f"Trajectories of the {label} leave the square by up to {distance:.2g}")

    figure = plt.figure(figsize=(15, 7.5), layout="constrained")
    top, bottom = figure.subfigures(2)
    plot_fields(top, x[0], y[0], ridge)
    plot_criteria(bottom, results, options.points, options.draws)
    figure.savefig(options.output, dpi=110)
    plt.close(figure)
    return results


if __name__ == "__main__":
    main()
