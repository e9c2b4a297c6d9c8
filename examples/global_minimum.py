"""Finds one of the six-hump camel's two tied minima from samples, then refines it by restarts."""

import argparse

import matplotlib.pyplot as plt
import torch

import torchksos as ks

BOX = ks.Box([-2, -1], [2, 1])


def camel(x):
    a, b = x[..., 0], x[..., 1]
    return (4 - 2.1 * a**2 + a**4 / 3) * a**2 + a * b + (4 * b**2 - 4) * b**2


@torch.no_grad()
def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=100)
    parser.add_argument("--output", default="global_minimum.png")
    options = parser.parse_args(argv)

    x = BOX.points(options.samples)
    minimum = ks.GlobalMinimum()(x, camel(x))
    search = ks.minimise(camel, BOX, samples=options.samples, vectorised=True)
    print(f"best sample     {camel(x).min():.7f}")
    print(f"GlobalMinimum   {camel(minimum.point):.7f} (its own estimate: {minimum.value:.7f})")
    print(f"minimise        {search.value:.7f} after {search.evaluations} evaluations")

    grid = BOX.points(100**2).view(100, 100, 2)
    surfaces = {"The function": camel(grid), "Its model": minimum.value + minimum.excess(grid)}
    figure, axes = plt.subplots(2, figsize=(7, 7), layout="constrained")
    for panel, (title, values) in zip(axes, surfaces.items()):
        panel.contourf(*grid.unbind(-1), values, torch.linspace(-1.1, 3, 22), extend="max")
        panel.plot(*x.T, "w.", markersize=3, label="samples")
        panel.plot(*minimum.point, "r*", markersize=12, label="estimated minimiser")
        panel.set(title=title, aspect="equal")
    figure.legend(
        *panel.get_legend_handles_labels(), loc="outside lower center", ncols=2, facecolor="0.7"
    )
    figure.savefig(options.output, dpi=120)
    return search


if __name__ == "__main__":
    main()
