"""The pictures show the fit's own numbers."""

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib import pyplot

import torchksos as ks
from torchksos.sklearn import ShapeConstrainedQuantileRegressor, ShapeConstrainedRegressor

X = torch.linspace(0, 1, 40, dtype=torch.float64)
Y = X + 0.3 * (12 * X).sin()


@pytest.fixture(autouse=True)
def closed_figures():
    yield
    pyplot.close("all")


def test_a_curve_shows_the_fit_and_the_data(device):
    x, y = X.to(device), Y.to(device)
    fit = ks.ShapeConstrainedRegression([ks.Increasing()])(x, y)
    ax = ks.plot.overview(fit, x, y).axes[0]
    along, values = ax.lines[0].get_data()
    np.testing.assert_allclose(values, fit(along).detach().cpu())
    np.testing.assert_allclose(ax.collections[0].get_offsets(), torch.stack([X, Y], 1))


@pytest.mark.parametrize(("method", "fails"), [(ks.SOC(), False), (ks.Sampled(4), True)])
def test_margins_are_red_only_where_the_constraint_fails(method, fails):
    slopes, region = torch.tensor([0.0, 0.25]), ks.Box(0.1, 1)
    layer = ks.ShapeConstrainedRegression(
        [ks.InterceptBounds(-9.0), ks.Increasing(min_slope=slopes, region=region)], method=method
    )
    fit = layer(X, Y)[1].detach()
    _, margin, red = ks.plot.margins(fit, 1).lines
    along, values = margin.get_data()
    expected = np.where(along < 0.1, np.nan, fit.derivative(along) - 0.25)
    np.testing.assert_allclose(values, expected, atol=1e-12)
    assert np.isfinite(red.get_ydata()).any() == fails
    np.testing.assert_allclose(ks.plot.margins(fit, 0).lines[1].get_ydata(), fit.intercept + 9)


def test_a_matrix_margin_is_the_least_eigenvalue_on_a_slice():
    x = torch.rand(30, 2, dtype=torch.float64)
    layer = ks.ShapeConstrainedRegression([ks.Convex()], method=ks.Sampled(9), domain=ks.Box(0, 1))
    fit = layer(x, x.prod(1)).detach()
    along, values = ks.plot.margins(fit, input=1, at=[0.3, 0.0]).lines[1].get_data()
    hessian = torch.autograd.functional.hessian(fit, x.new_tensor([0.3, along[400]]))
    assert values[400] == pytest.approx(torch.linalg.eigvalsh(hessian)[0].item())


def test_bands_pair_the_levels_from_outside_in():
    fit = ks.ShapeConstrainedRegression(loss=ks.Pinball([0.1, 0.3, 0.5, 0.7, 0.9]))(X, Y).detach()
    ax = ks.plot.bands(fit)
    assert len(ax.lines) == 5 and len(ax.collections) == 2
    for level, band in enumerate(ax.collections):
        corners = band.get_paths()[0].vertices
        expected = fit(1.0)[[level, 4 - level]]
        np.testing.assert_allclose(np.unique(corners[corners[:, 0] == 1, 1]), expected)


def test_surfaces_and_streams_keep_their_axes_apart():
    x = ks.Box([0, 0], [1, 2]).points(49)
    y = torch.stack([torch.ones(49), 3 * x[:, 0]], 1)
    fit = ks.ShapeConstrainedRegression(outputs=2)(x, y)
    ax = ks.plot.surface(fit, x, y, inputs=(1, 0), output=1)
    assert ax.xy_dataLim.max.tolist() == [2, 1] and ax.zz_dataLim.x1 == pytest.approx(3, abs=0.1)

    ax = ks.plot.stream(fit, x, y, start_points=[[0.0, 0.0]])
    path = np.concatenate(ax.collections[0].get_segments())
    np.testing.assert_allclose(path[:, 1], 1.5 * path[:, 0] ** 2, atol=0.03)
    assert path[:, 0].max() > 0.9


@pytest.mark.parametrize(
    ("draw", "words"),
    [
        (lambda fits: ks.plot.curve(fits), r"fit\[0\]"),
        (lambda fits: ks.plot.curve(fits[0], X, Y[:5]), "x must be"),
        (lambda fits: ks.plot.curve(fits[0], at=[0, 1]), "at needs"),
        (lambda fits: ks.plot.bands(fits[0]), "two curves"),
        (lambda fits: ks.plot.margins(fits[0]), "no inequality"),
        (lambda fits: ks.plot.surface(fits[0]), "needs the inputs"),
        (lambda fits: ks.plot.stream(fits[0]), "needs the inputs"),
    ],
)
def test_a_fit_that_does_not_suit_the_picture_is_refused(draw, words):
    with pytest.raises(ValueError, match=words):
        draw(ks.ShapeConstrainedRegression()(X, torch.stack([Y, -Y])))


def make_table():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"area": rng.uniform(size=201), "side": rng.choice(["a", "b", "b"], 201)})
    return table, table["area"] * (1 + 2 * (table["side"] == "a")) + 0.1 * rng.normal(size=201)


def test_a_curve_of_an_estimator_shows_its_predictions_and_their_band():
    table, y = make_table()
    model = ShapeConstrainedRegressor({"area": "increasing"}).fit(table[["side", "area"]], y)
    ax = ks.plot.curve(model, table, y, input="area", level=0.9)
    along, values = ax.lines[0].get_data()
    query = pd.DataFrame({"area": along, "side": "b"})
    np.testing.assert_allclose(values, model.predict(query))
    heights = ax.collections[0].get_paths()[0].vertices[:, 1]
    np.testing.assert_allclose(np.unique(heights), np.unique(model.predict_interval(query, 0.9)))
    assert ks.plot.overview(model, input="area").axes[1].lines[1].get_ydata().min() > 0


def test_term_panels_show_predictions_at_typical_values():
    table, y = make_table()
    model = ShapeConstrainedRegressor(kernel="additive").fit(table, y)
    panels = {ax.get_title().split(" (")[0]: ax for ax in ks.plot.terms(model, table).axes}
    assert set(panels) == {"area", "side", "area × side"}
    levels = [label.get_text() for label in panels["side"].get_xticklabels()]
    query = pd.DataFrame({"area": table["area"].median(), "side": levels})
    np.testing.assert_allclose(panels["side"].lines[0].get_ydata(), model.predict(query))
    bars = np.array(panels["side"].collections[0].get_segments())[..., 1]
    np.testing.assert_allclose(bars, model.predict_interval(query))
    for line in panels["area × side"].lines[:2]:
        query = pd.DataFrame({"area": line.get_xdata(), "side": line.get_label()})
        np.testing.assert_allclose(line.get_ydata(), model.predict(query))


def test_term_panels_of_quantiles_have_a_curve_per_level():
    table, y = make_table()
    model = ShapeConstrainedQuantileRegressor(quantile=[0.2, 0.8]).fit(table[["area"]], y)
    (ax,) = ks.plot.terms(model).axes
    assert len(ax.lines) == 2 and not ax.collections
