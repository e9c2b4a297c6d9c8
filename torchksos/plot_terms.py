"""The terms of a fitted estimator, each in a panel with its confidence band."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from torchksos.sklearn.base import TableEstimator

#: The most levels along a panel's axis, and the most curves in a panel.
MAX_LEVELS, MAX_CURVES = 12, 3
POINT_COUNT, PANEL_COLUMNS = 200, 4


def terms(
    estimator: "TableEstimator", X: Any = None, *, level: float = 0.95, max_terms: int = 12
) -> "Figure":
    """A new figure: the prediction along each term of an estimator, the most important first.

    The other columns stay at their medians or most frequent levels. A pair shows its first column
    at up to three values of its second.

    Args:
        estimator: A fitted estimator of `torchksos.sklearn`.
        X: Samples to mark along the axes.
        level: The coverage of the pointwise bands, which the fit of a robust loss lacks.
        max_terms: The most panels.

    Example:
        >>> import torchksos as ks
        >>> x = np.random.default_rng(0).uniform(size=(100, 2))
        >>> model = ks.sklearn.ShapeConstrainedRegressor(monotonic_cst=[1, 0], interactions=None)
        >>> len(ks.plot.terms(model.fit(x, x.sum(1) + 0.1 * np.sin(99 * x[:, 0])), x).axes)
        2
    """
    from matplotlib import pyplot

    if not hasattr(estimator, "summary"):
        raise TypeError(f"terms takes a fitted estimator, not {type(estimator).__name__}.")
    summaries = estimator.summary().terms[:max_terms]
    samples = None if X is None else estimator._encode(X).numpy()
    column_count = min(len(summaries), PANEL_COLUMNS)
    row_count = math.ceil(len(summaries) / column_count)
    size = (1 + 3 * column_count, 0.3 + 2.8 * row_count)
    figure, names = (
        pyplot.figure(figsize=size, layout="constrained"),
        estimator.encoder_.input_names,
    )
    for index, summary in enumerate(summaries):
        ax = figure.add_subplot(
            row_count, column_count, index + 1, sharey=next(iter(figure.axes), None)
        )
        inputs = [names.index(name) for name in summary.columns]
        inputs.sort(key=lambda j: -len(_get_grid(estimator, j)[0]))
        _draw_term(ax, estimator, inputs, level)
        ax.set_title(f"{' × '.join(summary.columns)} ({summary.importance:.1%})", fontsize="medium")
        if samples is not None and _get_grid(estimator, inputs[0])[1] is None:
            marks = np.unique(samples[:, inputs[0]])
            marks = np.append(marks[:: math.ceil(len(marks) / 300)], marks[-1])
            heights, transform = np.full(len(marks), 0.015), ax.get_xaxis_transform()
            ax.plot(marks, heights, "|", color="0.3", alpha=0.4, transform=transform)
    figure.supylabel(
        "probability" if hasattr(estimator, "classes_") else "prediction", size="medium"
    )
    return figure


def get_typical_inputs(estimator: "TableEstimator") -> np.ndarray:
    """The inputs `(d,)` of a sample with typical values, none of which is missing."""
    domain, typical = estimator.fit_.domain, estimator.encoder_.typical_values
    if not typical:
        return np.add(domain.low, domain.high) / 2
    return np.pad(typical, (0, domain.inputs - len(typical))).clip(domain.low, domain.high)


def _get_grid(estimator: "TableEstimator", index: int) -> tuple[np.ndarray, list[str] | None]:
    """The values of an input that a panel shows, and their labels if they are discrete."""
    encoder, domain = estimator.encoder_, estimator.fit_.domain
    low, high = domain.low[index], domain.high[index]
    if index >= len(encoder.schema.kinds):
        return np.arange(2.0), ["no", "yes"]
    if index not in encoder.levels:
        return np.linspace(low, high, POINT_COUNT), None
    levels = encoder.levels[index]
    codes = np.arange(int(low), min(int(high) + 1, len(levels)))
    is_ordered = index in encoder.ordered_columns
    codes = codes[:: math.ceil(len(codes) / MAX_LEVELS)] if is_ordered else codes[:MAX_LEVELS]
    return codes.astype(float), ["missing" if levels[c] is None else str(levels[c]) for c in codes]


def _get_slices(estimator: "TableEstimator", index: int) -> list[tuple[float, str]]:
    """Up to three values of a pair's second input, with their labels."""
    values, labels = _get_grid(estimator, index)
    if labels is not None:
        is_ordered = index in estimator.encoder_.ordered_columns
        last = len(values) - 1 if is_ordered else min(len(values), MAX_CURVES) - 1
        return [
            (values[i], labels[i]) for i in np.unique(np.linspace(0, last, MAX_CURVES, dtype=int))
        ]
    # The knots of a main effect follow the distribution of the samples.
    predictor = estimator.fit_._function.predictor
    for basis, group in zip(predictor.bases, predictor.groups):
        if group == (index,) and (knots := basis.kinks()) is not None:
            values = knots[0].numpy(force=True)
    chosen = np.unique(np.quantile(values, np.linspace(0.15, 0.85, MAX_CURVES), method="nearest"))
    return [(value, f"{value:.4g}") for value in chosen]


def _draw_term(ax: "Axes", estimator: "TableEstimator", inputs: list[int], level: float) -> None:
    names, (grid, labels) = estimator.encoder_.input_names, _get_grid(estimator, inputs[0])
    has_band = estimator.layer_.loss.hinge(torch.ones(1, 1, 1)) is None
    slices = _get_slices(estimator, inputs[1]) if len(inputs) > 1 else [(math.nan, "")]
    for number, (value, label) in enumerate(slices):
        points = np.tile(get_typical_inputs(estimator), (len(grid), 1))
        points[:, inputs[0]], points[:, inputs[1:2]] = grid, value
        x, color = torch.tensor(points), f"C{number}"
        shift = 0.0 if labels is None else 0.15 * (number - (len(slices) - 1) / 2)
        curves = estimator._predict_mean(x).reshape(len(grid), -1)
        lines = ax.plot(grid + shift, curves, "-" if labels is None else "o", color=color, ms=4)
        lines[0].set_label(label)
        if has_band:
            for ends in (
                estimator._predict_interval(x, level).reshape(len(grid), -1, 2).swapaxes(0, 1)
            ):
                if labels is None:
                    ax.fill_between(grid, *ends.T, color=color, alpha=0.2, linewidth=0)
                else:
                    ax.vlines(grid + shift, *ends.T, color=color, alpha=0.6)
    ax.set_xlabel(names[inputs[0]])
    if labels is not None:
        is_crowded = sum(map(len, labels)) > 24
        ax.set_xticks(
            grid, labels, rotation=45 * is_crowded, ha="right" if is_crowded else "center"
        )
        ax.margins(x=0.5 / len(grid))
    else:
        ax.locator_params("x", nbins=5)
    if len(inputs) > 1:
        ax.legend(title=names[inputs[1]], fontsize="small", title_fontsize="small")
