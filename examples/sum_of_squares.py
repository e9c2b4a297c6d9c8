"""A regression that is never negative and a density that integrates to one, on simulated data."""

import argparse

import matplotlib.pyplot as plt
import torch

import torchksos as ks


@torch.no_grad()
def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1000)
    parser.add_argument("--output", default="sum_of_squares.png")
    options = parser.parse_args(argv)

    torch.manual_seed(0)
    x = torch.rand(options.rows // 8)
    y = torch.sin(10 * x).relu() + 0.15 * torch.randn_like(x)
    fit = ks.SumOfSquaresRegression()(x, y)

    angle = 1.5 * torch.pi * torch.rand(options.rows)
    arc = torch.stack([angle.cos(), angle.sin()], 1) + 0.15 * torch.randn(options.rows, 2)
    density = ks.SumOfSquaresDensity()(arc)
    quadrature_grid = ks.Box([-6, -6], [6, 6]).points(201**2)
    mass = density(quadrature_grid).sum().item() * (12 / 200) ** 2
    print(f"The density's mass, summed over a grid: {mass:.6f}")

    figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
    line = torch.linspace(-0.3, 1.3, 400)
    left.axhline(0, color="0.8")
    left.plot(x, y, ".", label="simulated data")
    left.plot(line, fit(line), label="fit")
    left.set_title("Non-negative on the whole line")
    left.legend()
    grid = ks.Box([-2, -2], [2, 2]).points(100**2).view(100, 100, 2)
    figure.colorbar(right.contourf(*grid.unbind(-1), density(grid), 20, cmap="Blues"))
    right.plot(*arc.T, "k.", markersize=1)
    right.set(title="A density of simulated points", aspect="equal")
    figure.savefig(options.output, dpi=120)
    return mass


if __name__ == "__main__":
    main()
