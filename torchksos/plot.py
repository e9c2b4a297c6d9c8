"""Pictures of a fit. They need matplotlib: `pip install torchksos[plot]`.

Each takes one problem, so pass `fit[i]` of a batch. With more inputs than the picture has axes it
shows a slice, with the other inputs at `at`: by default the middle of the domain.

A fitted estimator serves as a fit. Its inputs may be named, and stand at their typical values.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from torchksos.constraints.conditions import AffineConstraint, Expression
from torchksos.fits.fit import Fit
from torchksos.plot_terms import get_typical_inputs, terms
from torchksos.programs.forms import evaluate_coefficient
from torchksos.tables import read_query
from torchksos.tensors import as_float64

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from torchksos.sklearn.base import TableEstimator

__all__ = ["bands", "curve", "margins", "overview", "stream", "surface", "terms"]

type Model = Fit | TableEstimator

# A negative margin smaller than this share of the margin's range is rounding.
_VIOLATION_TOLERANCE = 1e-7


def curve(
    fit: Model,
    x: Any = None,
    y: Any = None,
    *,
    input: int | str = 0,
    at: Any = None,
    level: float | None = None,
    ax: "Axes | None" = None,
    **style: Any,
) -> "Axes":
    """A line for each output along one input, over the data.

    Args:
        fit: One problem's fit.
        x: The data's inputs, `(N, d)` or `(N,)`.
        y: Their values, `(N,)` or `(N, Q)`; NaN is not drawn.
        input: The input on the horizontal axis.
        at: `(d,)`, where the other inputs stand.
        level: The coverage of a pointwise confidence band; by default there is none.
        ax: Where to draw; by default in a new figure.
        style: Passed to `Axes.plot`.

    Example:
        >>> import torchksos as ks
        >>> x = torch.linspace(0, 1, 30)
        >>> fit = ks.ShapeConstrainedRegression([ks.Increasing()])(x, x.square())
        >>> ax = ks.plot.curve(fit, x, x.square(), label="increasing")
    """
    input = _get_index(fit, input)
    points = _build_grid(fit, [input], at, 400)
    data, ax = _read_data(fit, x, y), _get_axes(ax)
    lines = ax.plot(points[:, input], _predict_values(fit, points), **style)
    if level is not None:
        predict = fit.predict_interval if isinstance(fit, Fit) else fit._predict_interval
        ends = _as_array(predict(as_float64(points), level)).reshape(len(points), -1, 2)
        for own, line in zip(ends.swapaxes(0, 1), lines):
            ax.fill_between(
                points[:, input], *own.T, color=line.get_color(), alpha=0.2, linewidth=0
            )
    if data:
        shared = data[1].shape[1] == 1
        for column, line in zip(data[1].T, lines):
            _draw_samples(ax, [data[0][:, input], column], "0.45" if shared else line.get_color())
    return ax


def bands(
    fit: Model,
    x: Any = None,
    y: Any = None,
    *,
    input: int | str = 0,
    at: Any = None,
    ax: "Axes | None" = None,
    color: Any = "C0",
) -> "Axes":
    """Quantile curves with the bands between them, darker towards the middle.

    Args:
        fit: One problem's fit, with two levels or outputs or more, from the lowest to the highest.
        x: As for `curve`, and likewise `y`, `input`, `at` and `ax`.
        color: The colour of the curves and the bands.

    Example:
        >>> import torchksos as ks
        >>> x, y = torch.rand(100), torch.randn(100)
        >>> fit = ks.ShapeConstrainedRegression(loss=ks.Pinball([0.1, 0.5, 0.9]))(x, y)
        >>> ax = ks.plot.bands(fit, x, y)
    """
    input = _get_index(fit, input)
    points = _build_grid(fit, [input], at, 400)
    values = _predict_values(fit, points)
    if values.shape[1] < 2:
        raise ValueError("Bands need two curves or more: fit with loss=Pinball([0.1, 0.9]).")
    ax = curve(fit, x, y, input=input, at=at, ax=ax, color=color, linewidth=1.2)
    for level in range(values.shape[1] // 2):
        lower, upper = values[:, level], values[:, -1 - level]
        ax.fill_between(points[:, input], lower, upper, color=color, alpha=0.18, linewidth=0)
    return ax


def margins(
    fit: Model,
    constraint: int = 0,
    *,
    input: int | str = 0,
    at: Any = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """The value of a constraint `g(x) ≥ 0` along one input, in red where it fails.

    A constraint of several inequalities shows their least g, and a matrix its least eigenvalue.

    Args:
        fit: One problem's fit.
        constraint: The constraint's index, as in `fit.certify()`.
        input: As for `curve`, and likewise `at` and `ax`.

    Example:
        >>> import torchksos as ks
        >>> x = torch.linspace(0, 1, 30)
        >>> layer = ks.ShapeConstrainedRegression([ks.Increasing()], method=ks.Sampled(4))
        >>> ax = ks.plot.margins(layer(x, (9 * x).sin()))
    """
    input = _get_index(fit, input)
    points, fit = _build_grid(fit, [input], at, 1000), _get_fit(fit)
    conditions = [
        c for c in fit._constraints if c.points is None and c.constraint_index == constraint
    ]
    if not conditions:
        raise ValueError(f"{fit} has no inequality as its constraint {constraint}.")
    least = np.fmin.reduce([_compute_margin(fit, condition, points) for condition in conditions])
    fails = least < -_VIOLATION_TOLERANCE * np.abs(np.nan_to_num(least)).max()
    ax = _get_axes(ax)
    ax.axhline(0, color="0.3", linewidth=0.8)
    ax.plot(points[:, input], least, color="C2")
    ax.plot(points[:, input], np.where(fails, least, np.nan), color="C3", linewidth=2)
    ax.fill_between(points[:, input], least, where=fails.tolist(), color="C3", alpha=0.4)
    ax.set_title(f"margin of {fit._names[constraint]}", fontsize="medium", loc="left")
    return ax


def overview(
    fit: Model, x: Any = None, y: Any = None, *, input: int | str = 0, at: Any = None
) -> "Figure":
    """A new figure: the `curve` with its data, above the `margins` of each inequality.

    Example:
        >>> import torchksos as ks
        >>> x = torch.linspace(0, 1, 30)
        >>> fit = ks.ShapeConstrainedRegression([ks.Increasing(), ks.Concave()])(x, x.sqrt())
        >>> len(ks.plot.overview(fit, x, x.sqrt()).axes)
        3
    """
    from matplotlib import pyplot

    constraint_indices = sorted(
        {c.constraint_index for c in _get_fit(fit)._constraints if c.points is None}
    )
    heights = [3.0] + [1.3] * len(constraint_indices)
    figure = pyplot.figure(figsize=(6.4, sum(heights)), layout="constrained")
    axes = figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    curve(fit, x, y, input=input, at=at, ax=axes[0])
    for constraint_index, ax in zip(constraint_indices, axes[1:]):
        margins(fit, constraint_index, input=input, at=at, ax=ax)
    return figure


def surface(
    fit: Model,
    x: Any = None,
    y: Any = None,
    *,
    inputs: Sequence[int | str] = (0, 1),
    output: int = 0,
    at: Any = None,
    ax: Any = None,
    **style: Any,
) -> "Axes":
    """One output over two inputs, with the data.

    Args:
        fit: One problem's fit, of two inputs or more.
        x: As for `curve`, and likewise `y` and `at`.
        inputs: The inputs on the two horizontal axes.
        output: The output or quantile level.
        ax: Axes made with `projection="3d"`; by default in a new figure.
        style: Passed to `Axes3D.plot_surface`.

    Example:
        >>> import torchksos as ks
        >>> x = torch.rand(40, 2)
        >>> fit = ks.ShapeConstrainedRegression([ks.Supermodular()])(x, x.prod(1))
        >>> ax = ks.plot.surface(fit, x, x.prod(1))
    """
    first, second = (_get_index(fit, key) for key in inputs)
    points = _build_grid(fit, (first, second), at, 40)
    data, ax = _read_data(fit, x, y), _get_axes(ax, "3d")
    columns = (points[:, first], points[:, second], _predict_values(fit, points)[:, output])
    style = {"cmap": "viridis", "alpha": 0.8, "linewidth": 0, **style}
    ax.plot_surface(*(column.reshape(40, 40) for column in columns), **style)
    if data:
        heights = data[1][:, output if data[1].shape[1] > 1 else 0]
        _draw_samples(ax, [data[0][:, first], data[0][:, second], heights], "0.2", depthshade=False)
        ax.computed_zorder = False  # or the surface hides the points above it too
    return ax


def stream(
    fit: Model, x: Any = None, y: Any = None, *, ax: "Axes | None" = None, **style: Any
) -> "Axes":
    """The trajectories of a field `x' = f(x)` in the plane, with the data as arrows.

    Args:
        fit: One problem's fit, of two inputs and two outputs.
        x: The data's points, `(N, 2)`.
        y: Their velocities, `(N, 2)`.
        ax: Where to draw; by default in a new figure.
        style: Passed to `Axes.streamplot`.

    Example:
        >>> import torchksos as ks
        >>> x = torch.rand(20, 2)
        >>> ax = ks.plot.stream(ks.ShapeConstrainedRegression(outputs=2)(x, 0.5 - x))
    """
    points = _build_grid(fit, [0, 1], None, 50)
    values = _predict_values(fit, points)
    if values.shape != points.shape or values.shape[1] != 2:
        raise ValueError("A stream plot needs a fit of two inputs and outputs=2.")
    data, ax = _read_data(fit, x, y), _get_axes(ax)
    field = (column.reshape(50, 50).T for column in (*points.T, *values.T))
    ax.streamplot(*field, **{"color": "C0", "linewidth": 0.8, "arrowsize": 0.8, **style})
    if data:
        ax.quiver(*data[0].T, *data[1].T, angles="xy", color="C1", zorder=3)
    return ax


def _get_fit(model: Model) -> Fit:
    if isinstance(model, Fit):
        return model
    if not hasattr(model, "fit_"):
        raise TypeError(f"Plots take a Fit or a fitted estimator, not {model!r}.")
    return model.fit_


def _get_index(model: Model, key: int | str) -> int:
    """The index of an input, from an index or the name of a column."""
    fit = _get_fit(model)
    schema = fit._function.schema if isinstance(model, Fit) else model.encoder_.schema
    if isinstance(key, str) and schema is None:
        raise ValueError(f"This fit has no column {key!r}: give the index of an input.")
    return schema.get_index(key) if schema and isinstance(key, str) else int(key)


def _get_axes(ax: Any, projection: str | None = None) -> Any:
    from matplotlib import pyplot

    return ax or pyplot.figure(layout="constrained").add_subplot(projection=projection)


def _as_array(value: Any, name: str = "The value") -> np.ndarray:
    return as_float64(value, name=name).detach().cpu().numpy()


def _build_grid(model: Model, inputs: Sequence[int], at: Any, side: int) -> np.ndarray:
    """`side` points along each of these inputs, the last of which moves fastest."""
    fit = _get_fit(model)
    if fit.batch_shape:
        raise ValueError(f"This fit is a batch {tuple(fit.batch_shape)}: plot one, as in fit[0].")
    low, high, count = np.array(fit.domain.low), np.array(fit.domain.high), fit.domain.inputs
    if len(set(inputs) & set(range(count))) != len(inputs):
        raise ValueError(f"This picture needs the inputs {list(inputs)}, but the fit has {count}.")
    centre = (low + high) / 2 if isinstance(model, Fit) else get_typical_inputs(model)
    centre = centre if at is None else _as_array(at, "at")
    if centre.shape != (count,):
        raise ValueError(f"at needs a value for each of the {count} inputs.")
    mesh = np.meshgrid(*(np.linspace(low[j], high[j], side) for j in inputs), indexing="ij")
    points = np.tile(centre, (mesh[0].size, 1))
    points[:, list(inputs)] = np.stack(mesh, -1).reshape(len(points), -1)
    return points


@torch.no_grad()
def _predict_values(fit: Model, points: np.ndarray) -> np.ndarray:
    predict = fit.predict_mean if isinstance(fit, Fit) else fit._predict_mean
    return _as_array(predict(as_float64(points))).reshape(len(points), -1)


def _read_data(fit: Model, x: Any, y: Any) -> tuple[np.ndarray, np.ndarray] | None:
    """x `(N, d)` and y `(N, Q)`."""
    if x is None and y is None:
        return None
    if x is None or y is None:
        raise TypeError("Give both x and y, or neither.")
    x = read_query(x, fit._function.schema, "x") if isinstance(fit, Fit) else fit._encode(x)
    if hasattr(fit, "classes_"):
        y = np.asarray(y) == fit.classes_[1]
    x, y = (_as_array(value).reshape(len(value), -1) for value in (x, y))
    if x.shape != (len(y), input_count := _get_fit(fit).domain.inputs):
        raise ValueError(f"x must be ({len(y)}, {input_count}), but is {x.shape}.")
    return x, y


def _draw_samples(ax: Any, columns: list[np.ndarray], color: Any, **more: Any) -> None:
    """Points that get smaller and fainter with their number."""
    weight = min(1.0, (300 / len(columns[0])) ** 0.5)
    style = {"s": 10 * weight, "alpha": 0.3 + 0.3 * weight, "linewidths": 0, "zorder": 1.5}
    ax.scatter(*columns, color=color, **style, **more)


@torch.no_grad()
def _compute_margin(fit: Fit, condition: AffineConstraint, points: np.ndarray) -> np.ndarray:
    """The condition's least eigenvalue at the points, and NaN off its region."""
    x = as_float64(points, fit.ok.device)

    def factor(coefficient: Any) -> Tensor:
        return evaluate_coefficient(coefficient, x[None])[0]

    def value(entry: Expression) -> Tensor:
        total = factor(entry.offset).expand(len(x))
        for term in entry.terms:
            own = fit.intercept[None] if term.order is None else fit.derivative(x, term.order)
            total = total + factor(term.coefficient) * own.reshape(len(own), -1)[:, term.output]
        return total

    matrices = np.zeros((len(x), condition.size, condition.size))
    for row, column, entry in zip(*np.triu_indices(condition.size), condition.entries):
        matrices[:, row, column] = _as_array(value(entry))
    least = matrices[:, 0, 0] if condition.size == 1 else np.linalg.eigvalsh(matrices, "U")[:, 0]
    return np.where(condition.get_region(fit.domain).contains(x).cpu(), least, np.nan)
