"""Engel's law: food expenditure rises with income, and ever more slowly.

The data are the budgets of 235 Belgian households (Engel, 1857; public domain, from statsmodels),
in francs a year. The bandwidth is learned by backprop through the cvxpylayers solve.
"""

import argparse

import matplotlib.pyplot as plt
import torch
from statsmodels.datasets import engel

import torchksos as ks


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", default="engel.png", help="where to save the plot")
    parser.add_argument("--steps", type=int, default=5, help="the most steps of the descent")
    parser.add_argument("--folds", type=int, default=3)
    parser.add_argument("--device", default="auto")
    args = parser.parse_args(argv)

    table = engel.load_pandas().data
    income, food = table["income"], table["foodexp"]
    layer = ks.ShapeConstrainedRegression([ks.Increasing(), ks.Concave()], solver="cvxpylayers")
    first = layer(income, food).detach()
    options = {"folds": args.folds, "steps": args.steps, "device": args.device}
    tuning = ks.tune(layer, income, food, **options)
    fit = layer(income, food).detach()

    print(f"Bandwidth: {first.bandwidth.item():.0f} -> {fit.bandwidth.item():.0f} francs")
    print(f"Ridge: {first.ridge.item():.2g} -> {fit.ridge.item():.2g}")
    print(f"Held-out RMSE: {tuning.history[0] ** 0.5:.2f} -> {tuning.loss**0.5:.2f} francs")
    print(f"Solver: {fit.status.solver} ({fit.status.engine})")
    print(fit.certify())

    free = ks.ShapeConstrainedRegression()
    ks.tune(free, income, food, progress=False, **options)
    plot(income, food, fit, free(income, food).detach(), args.output)
    print(f"Saved {args.output}")
    return fit, tuning


def plot(income, food, fit, free, path):
    grid = torch.linspace(income.min(), income.max(), 400, dtype=torch.float64)
    figure, (values, slopes) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
    values.scatter(income, food, s=10, color="0.65", label="households (Engel, 1857)")
    for curve, style in (
        (free, {"color": "C3", "linestyle": "--", "label": "no constraints, tuned alike"}),
        (fit, {"color": "C0", "linewidth": 2.5, "label": "increasing and concave"}),
    ):
        values.plot(grid, curve(grid), **style)
        slopes.plot(grid, curve.derivative(grid), **style)
    slopes.axhline(0, color="0.65", linewidth=1)
    values.set(xlabel="income (francs)", ylabel="food expenditure (francs)", title="The fit")
    slopes.set(xlabel="income (francs)", ylabel="share of one more franc", title="Its slope")
    values.legend(loc="lower right")
    figure.savefig(path, dpi=120)
    plt.close(figure)


if __name__ == "__main__":
    main()
