"""Quantiles of food expenditure that never cross, and follow Engel's law: increasing and concave.

The data are Engel's (1857) 235 Belgian households, in the public domain, from statsmodels.
"""

import argparse

import torch
from matplotlib import pyplot
from statsmodels.datasets import engel

import torchksos as ks

LEVELS = [0.1, 0.3, 0.5, 0.7, 0.9]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=235, help="households to use")
    parser.add_argument("--output", default="engel_quantiles.png")
    arguments = parser.parse_args(argv)
    table = engel.load_pandas().data[: arguments.rows]
    x, y = torch.tensor(table.income.to_numpy()), torch.tensor(table.foodexp.to_numpy())

    free = ks.ShapeConstrainedRegression(loss=ks.Pinball(LEVELS, non_crossing=False))
    shaped = ks.ShapeConstrainedRegression([ks.Increasing(), ks.Concave()], loss=ks.Pinball(LEVELS))
    with torch.no_grad():
        fits = {"unconstrained": free(x, y), "non-crossing, increasing, concave": shaped(x, y)}

    figure, axes = pyplot.subplots(1, 2, figsize=(10, 4), sharey=True, layout="constrained")
    for ax, (title, fit) in zip(axes, fits.items()):
        shares = (y[:, None] <= fit(x)).double().mean(0)
        print(f"{title}: shares of rows below the curves {shares.numpy().round(2)}")
        ks.plot.bands(fit, x, y, ax=ax).set(title=title, xlabel="annual income (francs)")
    axes[0].set_ylabel("food expenditure (francs)")
    figure.savefig(arguments.output, dpi=120)
    print(fit.certify())
    return fit


if __name__ == "__main__":
    main()
