"""Quantiles of an aircraft's altitude after take-off: non-crossing and increasing.

The task is that of Aubin-Frankowski and Szabó (2020). Their radar data are not public, so these
flights are simulated.
"""

import argparse

import torch
from matplotlib import pyplot

import torchksos as ks

LEVELS = [0.1, 0.3, 0.5, 0.7, 0.9]


def simulate(rows):
    """Radar echoes (s, m) of 300 flights. Each rolls, climbs, and is held level for a while."""
    generator = torch.Generator().manual_seed(0)
    roll, rate, hold, pause = torch.rand(4, 300, generator=generator, dtype=torch.float64)
    flight = torch.randint(300, (rows,), generator=generator)
    time = 400 * torch.rand(rows, generator=generator, dtype=torch.float64)
    airborne = (time - 15 - 25 * roll[flight]).clamp_min(0)
    held = (airborne - 90 - 30 * hold[flight]).clamp_min(0).minimum(40 + 50 * pause[flight])
    altitude = 9000 * (1 - (-(airborne - held) * (9 + 6 * rate[flight]) / 9000).exp())
    return time, altitude + 25 * torch.randn(rows, generator=generator)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=15_657, help="radar echoes")
    parser.add_argument("--output", default="takeoff.png")
    arguments = parser.parse_args(argv)
    time, altitude = simulate(arguments.rows)

    layer = ks.ShapeConstrainedRegression(
        [ks.Increasing()], loss=ks.Pinball(LEVELS), kernel=ks.Gaussian(40.0)
    )
    with torch.no_grad():
        fit = layer(time, altitude)
    print(fit.certify())
    shares = (altitude[:, None] <= fit(time)).double().mean(0)
    print(f"Shares of rows below the curves: {shares.numpy().round(3)}")

    figure, ax = pyplot.subplots(figsize=(7, 4.5), layout="constrained")
    ks.plot.bands(fit, time, altitude, ax=ax)
    title = f"Quantiles 0.1 to 0.9 of {arguments.rows:,} simulated radar echoes"
    ax.set(title=title, xlabel="time (s)", ylabel="altitude (m)")
    figure.savefig(arguments.output, dpi=120)
    return fit


if __name__ == "__main__":
    main()
