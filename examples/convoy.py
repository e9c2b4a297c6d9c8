"""Six vehicles pass a traffic jam, at least 5 m apart and never reversing. GPS noise hides both.

The task is that of Aubin-Frankowski, Petit and Szabó (2020). The data are simulated.
"""

import argparse

import torch
from matplotlib import pyplot

import torchksos as ks

VEHICLES, GAP, SECONDS = 6, 5.0, 60.0


def positions(time):
    """`(N, 6)` metres. Each vehicle copies the one ahead a second later, and 5.5 m behind."""
    place = torch.arange(VEHICLES)
    own = time[:, None] - place

    def ramp(start):
        return torch.nn.functional.softplus(own - start, beta=0.6)

    return 8 * (own - ramp(15) + ramp(40)) - 5.5 * place


def simulate(fixes):
    """Each vehicle has its own times, so a row holds one position and a mask says whose."""
    generator = torch.Generator().manual_seed(0)
    time = SECONDS * torch.rand(VEHICLES * fixes, generator=generator, dtype=torch.float64)
    seen = torch.eye(VEHICLES, dtype=torch.bool).repeat(fixes, 1)
    noisy = positions(time) + 5 * torch.randn(seen.shape, generator=generator)
    return time, noisy.where(seen, torch.nan), seen


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fixes", type=int, default=40, help="GPS fixes per vehicle")
    parser.add_argument("--output", default="convoy.png")
    arguments = parser.parse_args(argv)
    time, measured, seen = simulate(arguments.fixes)

    rules = [ks.NonCrossing(gap=GAP, order="decreasing"), ks.Increasing()]
    grid = torch.linspace(0, SECONDS, 601, dtype=torch.float64)
    figure, axes = pyplot.subplots(
        3, 2, figsize=(10, 7.5), sharex=True, sharey="row", layout="constrained"
    )
    errors = {}
    for column, (title, constraints) in zip(axes.T, {"free": [], "constrained": rules}.items()):
        layer = ks.ShapeConstrainedRegression(
            constraints, outputs=VEHICLES, domain=ks.Box(0, SECONDS)
        )
        with torch.no_grad():
            fit = layer(time, measured, mask=seen)
        distances, speeds = -fit(grid).diff(), fit.derivative(grid)
        errors[title] = (fit(grid) - positions(grid)).square().mean().sqrt().item()
        print(
            f"{title}: error {errors[title]:.2f} m, least distance {distances.min():.2f} m, "
            f"least speed {speeds.min():.2f} m/s"
        )
        ks.plot.curve(fit, time, measured, ax=column[0]).set_title(f"{title} (simulated data)")
        for ax, values, least in zip(column[1:], (distances, speeds), (GAP, 0)):
            ax.plot(grid, values)
            ax.axhline(least, color="black", linestyle="--", linewidth=1)
        column[2].set_xlabel("time (s)")
    for ax, label in zip(axes[:, 0], ("position (m)", "distance to the next (m)", "speed (m/s)")):
        ax.set_ylabel(label)
    figure.savefig(arguments.output, dpi=120)
    print(fit.certify())
    return fit, errors


if __name__ == "__main__":
    main()
