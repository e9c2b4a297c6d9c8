"""Steering a vehicle through a simulated cavern with the least control energy.

The vehicle moves ahead at unit speed, and its height follows z'' = -z' + u from rest. The hard
method keeps it between the walls at all times. Enforcing them at points does not. The task is from
Aubin-Frankowski and Szabó's slides on hard shape constraints.
"""

import argparse

import matplotlib.pyplot as plt
import numpy as np
import torch
from scipy.integrate import solve_ivp

import torchksos as ks

A = [[0.0, 1.0], [0.0, -1.0]]
B = [0.0, 1.0]


def generate_cavern(sections, seed=0):
    """The ends of its sections, and the floor and the ceiling of each."""
    generator = np.random.default_rng(seed)
    ends = np.linspace(0, 1, sections + 1)
    course = 0.6 * ends**0.7 * np.sin(3 * np.pi * ends)
    below, above = generator.uniform(0.02, 0.12, (2, sections))
    floor = np.minimum(course[:-1], course[1:]) - below
    ceiling = np.maximum(course[:-1], course[1:]) + above
    return ends, floor, ceiling


def solve_control(system, walls, method=None):
    ends, floor, ceiling = walls
    height_bounds = ks.Bounded(
        ks.Piecewise(ends[1:-1], floor), ks.Piecewise(ends[1:-1], ceiling), output=0
    )
    layer = ks.ShapeConstrainedRegression(
        [height_bounds], outputs=2, kernel=system, domain=ks.Box(0, 1), method=method
    )
    return layer()


def measure_violation(walls, height):
    """The greatest violation of the bounds by a function of time; negative if there is none."""
    ends, floor, ceiling = walls
    times = np.linspace(ends[:-1], ends[1:], 501)
    heights = height(times.ravel()).reshape(times.shape)
    return np.maximum(floor - heights, heights - ceiling).max()


def integrate_state(system, fit):
    """The state as a function of time, from SciPy and the fit's control alone."""

    def compute_velocity(t, state):
        return np.dot(A, state) + np.multiply(B, system.control(fit, t).item())

    options = {"rtol": 1e-9, "atol": 1e-11, "max_step": 0.01, "dense_output": True}
    return solve_ivp(compute_velocity, (0, 1), [0, 0], **options).sol


@torch.no_grad()
def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sections", type=int, default=20, help="of the cavern")
    parser.add_argument("--output", default="underwater_vehicle.png")
    options = parser.parse_args(argv)

    system, walls = ks.Controllability(A, B), generate_cavern(options.sections)
    ends, floor, ceiling = walls
    middles = (ends[:-1] + ends[1:]) / 2
    fits = {
        "hard": solve_control(system, walls),
        "sampled": solve_control(system, walls, ks.Sampled(middles)),
    }

    figure, (top, bottom) = plt.subplots(2, sharex=True, figsize=(8, 6), height_ratios=[2, 1])
    top.stairs(floor, ends, baseline=floor.min() - 0.1, fill=True, color="lightgrey")
    top.stairs(ceiling, ends, baseline=ceiling.max() + 0.1, fill=True, color="lightgrey")
    times, results = np.linspace(0, 1, 2001), {}
    for (name, fit), colour in zip(fits.items(), ["tab:green", "tab:red"]):
        violation = measure_violation(walls, lambda t, fit=fit: fit(t)[:, 0].numpy())
        energy, certificate = fit.norm.item() ** 2, fit.certify()
        print(f"{name}: energy {energy:.5g}, max violation {violation:.2g}\n{certificate}")
        results[name] = {"violation": violation, "proved": certificate.holds}
        top.plot(times, fit(times)[:, 0], color=colour, label=f"{name}: energy {energy:.1f}")
        bottom.plot(times, system.control(fit, times), color=colour)
    top.plot(middles, fits["sampled"](middles)[:, 0], ".", color="tab:red")
    top.set(title="A simulated cavern; the dots are the sampled times", ylabel="height z")
    top.margins(0)
    top.legend()
    bottom.set(xlabel="time, and distance ahead", ylabel="control u")
    figure.savefig(options.output, dpi=120, bbox_inches="tight")
    plt.close(figure)

    integration_error = np.abs(
        integrate_state(system, fits["hard"])(times).T - fits["hard"](times).numpy()
    ).max()
    print(
        f"Integrating the hard control with SciPy reproduces the state to {integration_error:.1g}"
    )
    return results | {"integration_error": integration_error}


if __name__ == "__main__":
    main()
