"""Draws the README's picture, from Engel's data: python docs/images/make_engel.py"""

from pathlib import Path

import torch
from matplotlib import pyplot
from statsmodels.datasets import engel

import torchksos as ks


@torch.no_grad()
def main():
    table = engel.load_pandas().data
    x, y = table.income, table.foodexp
    laws, quantiles = [ks.Increasing(), ks.Concave()], ks.Pinball([0.1, 0.3, 0.5, 0.7, 0.9])
    figure, axes = pyplot.subplots(1, 2, figsize=(9, 3.2), sharey=True, layout="constrained")

    free, shaped = (ks.ShapeConstrainedRegression(c)(x, y) for c in ([], laws))
    ks.plot.curve(free, ax=axes[0], color="C1", linestyle="--", label="unconstrained")
    ks.plot.curve(shaped, x, y, ax=axes[0], color="C0", label="increasing and concave")
    axes[0].set(title="A mean whose shape is proved", ylabel="food expenditure")
    axes[0].legend(frameon=False, loc="lower right")
    bands = ks.ShapeConstrainedRegression(laws, loss=quantiles)(x, y)
    ks.plot.bands(bands, x, y, ax=axes[1]).set_title("Five quantiles that also never cross")
    assert shaped.certify().holds and bands.certify().holds
    for ax in axes:
        ax.set_xlabel("household income")
        ax.spines[["top", "right"]].set_visible(False)
    figure.savefig(Path(__file__).with_name("engel.png"), dpi=100)


if __name__ == "__main__":
    main()
