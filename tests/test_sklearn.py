import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.metrics import mean_pinball_loss
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import torchksos as ks
from torchksos.sklearn import ShapeConstrainedClassifier as Classifier
from torchksos.sklearn import ShapeConstrainedQuantileRegressor as Quantiles
from torchksos.sklearn import ShapeConstrainedRegressor as Regressor


def make_houses(rows=80, columns=4, seed=0):
    rng = np.random.default_rng(seed)
    unit = rng.uniform(size=(rows, 4))
    table = pd.DataFrame(unit * [200, 90, 5, 1e-3], columns=["area", "age", "rooms", "noise"])
    price = 3 * unit[:, 0] ** 2 + np.cos(5 * unit[:, 1]) * (columns > 1)
    return table.iloc[:, :columns], price + 0.1 * rng.normal(size=rows)


def predict_along(model, table, column):
    """Predictions along one column, from far below its range to far above, through five rows."""
    lines = table.iloc[:5].loc[table.index[:5].repeat(201)].copy()
    lines[column] = np.tile(np.linspace(-2, 3, 201), 5) * table[column].max()
    return model.predict(lines).reshape(5, 201, -1)


@pytest.mark.parametrize("estimator", [Regressor(), Quantiles(), Classifier()], ids=type)
def test_check_estimator(estimator):
    reason = "Weights are relative precisions: the evidence counts the samples of positive weight."
    expected_failures = {"check_sample_weight_equivalence_on_dense_data": reason}
    results = check_estimator(estimator, expected_failed_checks=expected_failures, on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 50


def test_named_shapes_hold_far_outside_the_domain(device):
    table, price = make_houses()
    shapes = {"area": ["increasing", "convex"], "age": ks.Decreasing(min_slope=-0.02)}
    model = Regressor(shapes, device=device).fit(table, price)
    assert isinstance(model.layer_.kernel, ks.TableKernel) and model.certify().holds
    area, age = (predict_along(model, table, column) for column in ("area", "age"))
    assert np.diff(area, axis=1).min() > -1e-9 and np.diff(area, 2, axis=1).min() > -1e-9
    slopes = np.diff(age, axis=1) / (table["age"].max() * 5 / 200)
    assert slopes.max() < 1e-9 and slopes.min() == pytest.approx(-0.02, abs=1e-4)
    assert shapes["age"].input is None
    copied = pickle.loads(pickle.dumps(model))
    assert np.array_equal(copied.predict(table), model.predict(table)) and copied.certify().holds


def test_every_spelling_gives_the_layers_own_fit():
    table, price = make_houses()
    layer = ks.ShapeConstrainedRegression([ks.Increasing(0), ks.Decreasing(1)])
    ks.tune_table(layer, table, price)
    expected = layer(table, price)(table).detach().numpy()
    for options in (
        {"constraints": {"area": "increasing", 1: "decreasing"}},
        {"constraints": [ks.Increasing("area"), ks.Decreasing("age")]},
        {"monotonic_cst": [1, -1, 0, 0]},
        {"monotonic_cst": {"age": -1}, "constraints": ks.Increasing(0)},
    ):
        model = clone(Regressor(**options, kernel="additive")).fit(table, price)
        assert model.predict(table) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"constraints": {"size": "increasing"}}, "no column 'size'.*'area'"),
        ({"constraints": [ks.Convex(["area", "size"])]}, "no column 'size'"),
        ({"monotonic_cst": {"size": 0}}, "no column 'size'"),
        ({"interactions": [("area", "size")]}, "no column 'size'"),
        ({"domain": {"size": (0, 1)}}, "no column 'size'"),
        ({"constraints": {7: "convex"}}, "no column 7"),
        ({"constraints": {"area": "rising"}}, "'rising'"),
        ({"constraints": {"area": ks.NonNegative()}}, "as a list"),
        ({"constraints": "increasing"}, "needs input="),
        ({"monotonic_cst": [1, 0]}, "each of X's 4"),
        ({"monotonic_cst": [2, 0, 0, 0]}, "-1, 0 and 1"),
        ({"kernel": "rbf"}, "kernel must be"),
        ({"interactions": "all"}, "interactions must be"),
        ({"loss": "hinge"}, "loss must be one of"),
        ({"loss": "gamma"}, "positive"),
    ],
)
def test_bad_options_are_refused_by_name(options, message):
    with pytest.raises(ValueError, match=message):
        Regressor(**options).fit(*make_houses())


def test_names_need_a_data_frame_and_certify_a_fit():
    table, price = make_houses()
    with pytest.raises(ValueError, match="set_output"):
        Regressor({"area": "increasing"}).fit(table.to_numpy(), price)
    with pytest.raises(NotFittedError):
        Regressor().certify()


@pytest.mark.parametrize("columns", [1, 2, 3])
def test_model_selection_with_test_rows_outside_the_training_range(columns):
    table, price = make_houses(60, columns)
    order = table["area"].argsort().to_numpy()
    table, price = table.iloc[order], price[order]
    shapes = [ks.Increasing("area"), ks.Convex("area"), ks.Bounded(lower=-2)]
    pipeline = make_pipeline(StandardScaler(), Regressor(shapes))
    pipeline.set_output(transform="pandas")
    options = {"cv": 3, "error_score": "raise", "scoring": "neg_mean_squared_error"}
    assert -cross_val_score(pipeline, table, price, **options).mean() < 0.5 * price.var()
    grid = {"shapeconstrainedregressor__ridge": [100.0, 1e-3]}
    search = GridSearchCV(pipeline, grid, **options).fit(table, price)
    assert search.best_index_ == 1
    assert np.diff(predict_along(search, table, "area"), 2, axis=1).min() > -1e-9


def test_a_given_kernel_is_copied_and_the_domain_can_be_widened():
    table, price = make_houses(40, 2)
    kernel, wide = ks.Gaussian([400.0, 100.0]), {"area": (-400, 600)}
    model = Regressor({"area": "convex", "age": "decreasing"}, kernel=kernel, tune=False)
    with pytest.raises(ks.OutsideDomainError, match="domain="):
        predict_along(model.set_params(outside="raise").fit(table, price), table, "area")
    values = predict_along(model.set_params(domain=wide).fit(table, price), table, "area")
    assert np.diff(values, 2, axis=1).min() > -1e-9
    assert model.layer_.kernel is not kernel


def test_mixed_derivatives_get_a_kernel_that_has_them():
    table, price = make_houses(30, 2)
    model = Regressor([ks.Supermodular(["area", "age"])], ridge=0.1).fit(table, price)
    assert model.layer_.kernel.interactions == [(0, 1)] and model.certify().holds


def test_weights_equal_repeats_at_a_fixed_ridge_and_bandwidth():
    table, price = make_houses(25, 1)
    counts = np.arange(25) % 3
    model = Regressor(kernel=ks.Gaussian(40.0), ridge=1e-3, tune=False)
    weighted = clone(model).fit(table, price, sample_weight=counts)
    repeated = clone(model).fit(table.loc[table.index.repeat(counts)], price.repeat(counts))
    assert weighted.predict(table) == pytest.approx(repeated.predict(table), abs=1e-5)


def test_a_given_kernel_is_tuned_on_held_out_loss():
    model = Regressor(monotonic_cst=[1], kernel=ks.Gaussian(), folds=2).fit(*make_houses(40, 1))
    assert model.tuning_.loss < model.tuning_.history[0]


def test_an_interaction_is_found_and_noise_gets_no_importance():
    rng = np.random.default_rng(0)
    x, noise = rng.uniform(size=(400, 4)), 0.05 * rng.normal(size=400)
    y = x[:, 0] + 3 * x[:, 1] * x[:, 3] + noise
    model = Regressor(monotonic_cst=[1, 1, 0, 1]).fit(x[:100], y[:100])
    assert np.square(model.predict(x[100:]) - y[100:]).mean() < 2 * noise.var()
    summary = model.summary()
    terms = {term.columns: term for term in summary.terms}
    # The variances of x0, 1.5 x1, 1.5 x3 and 3 (x1 - 1/2)(x3 - 1/2) are as 4 : 9 : 9 : 3.
    assert terms["x1", "x3"].importance == pytest.approx(3 / 25, abs=0.04)
    assert terms["x2",].importance < 1e-3 and terms["x2",].constraints == ()
    assert terms["x1", "x3"].constraints == tuple((f"Increasing(x{j})", "proved") for j in (1, 3))
    assert "x1 × x3" in repr(summary) and "Every constraint is proved" in repr(summary)


def test_a_multiplicative_target_gets_a_link_that_keeps_the_shapes():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.uniform(size=(1200, 4)), columns=list("abcd"))
    mean = np.exp(1.2 * table.sum(axis=1))
    y = mean * (1 + 0.05 * rng.normal(size=1200))
    model, plain = (
        Regressor(monotonic_cst=[1] * 4, kernel=kernel).fit(table[:600], y[:600])
        for kernel in ("auto", "additive")
    )
    assert model.link_ is not None and plain.link_ is None and model.certify().holds
    errors = [np.square(m.predict(table[600:]) - mean[600:]).mean() for m in (model, plain)]
    assert errors[0] < 0.5 * errors[1]
    assert np.diff(predict_along(model, table, "a"), axis=1).min() > -1e-9
    lower, upper = model.predict_interval(table[600:]).T
    assert ((lower < mean[600:]) & (mean[600:] < upper)).mean() > 0.85
    bounded = Regressor(ks.Bounded(upper=30.0), monotonic_cst=[1] * 4).fit(table[:200], y[:200])
    assert bounded.link_ is None and bounded.predict(table).max() <= 30


def test_poisson_rates_with_exposure_are_recovered():
    rng = np.random.default_rng(0)
    x, exposure = rng.uniform(size=(1500, 2)), rng.uniform(0.1, 3, 1500)
    rate = np.exp(1.5 * x[:, 0] ** 2 + np.sin(4 * x[:, 1]))
    counts = rng.poisson(rate * exposure)
    model = Regressor(monotonic_cst=[1, 0], loss="poisson").fit(x, counts / exposure, exposure)
    assert np.std(np.log(model.predict(x) / rate)) < 0.07 and model.certify().holds
    assert model.predict(x) @ exposure == pytest.approx(counts.sum(), rel=1e-4)


@pytest.mark.parametrize("loss", ["absolute_error", ks.Huber(0.2)], ids=str)
def test_robust_losses_ignore_gross_outliers(loss):
    rng = np.random.default_rng(0)
    x = rng.uniform(size=(300, 1))
    expected = np.tanh(10 * x[:, 0] - 5)
    y = expected + 0.1 * rng.normal(size=300) + 1e3 * (np.arange(300) % 20 == 0)
    assert np.std(Regressor(monotonic_cst=[1], loss=loss).fit(x, y).predict(x) - expected) < 0.05


def test_classifier_calibrates_a_score_and_stays_finite_on_separable_classes(device):
    rng = np.random.default_rng(0)
    score = rng.uniform(size=(3000, 1))
    labels = np.where(rng.uniform(size=3000) < score[:, 0] ** 3, "yes", "no")
    model = Classifier(monotonic_cst=[1], device=device).fit(score, labels)
    assert np.abs(model.predict_proba(score)[:, 1] - score[:, 0] ** 3).mean() < 0.015
    assert model.certify().holds and model.predict([[0.1], [0.95]]).tolist() == ["no", "yes"]
    logits = model.fit(score[:100], score[:100, 0] > 0.5).decision_function(score[:100])
    assert np.isfinite(logits).all() and np.mean((logits > 0) == (score[:100, 0] > 0.5)) > 0.97


def test_an_input_that_moves_only_the_spread_moves_the_quantiles():
    rng = np.random.default_rng(0)
    x = rng.uniform(size=(800, 2))
    y = 3 * x[:, 0] + (0.1 + x[:, 1]) * rng.normal(size=800)
    lower, upper = Quantiles(quantile=[0.1, 0.9]).fit(x, y).predict([[0.5, 0.1], [0.5, 0.9]]).T
    assert upper - lower == pytest.approx(2 * 1.2816 * np.array([0.2, 1.0]), abs=0.3)


def test_joint_concavity_keeps_its_interaction():
    rng = np.random.default_rng(0)
    x = rng.uniform(1, 10, (600, 2))
    expected = x.prod(1) ** 0.45
    model = Regressor({0: "increasing", 1: "increasing", (0, 1): "concave"})
    model.fit(x[:300], expected[:300] + 0.1 * rng.normal(size=300))
    assert np.std(model.predict(x[300:]) - expected[300:]) < 0.06 and model.certify().holds


@pytest.mark.parametrize("shapes", ["increasing", ["increasing", "concave"]], ids=str)
def test_an_outlier_in_x_does_not_coarsen_the_fit(shapes):
    rng = np.random.default_rng(0)
    x = np.append(rng.uniform(size=499), 1000)[:, None]
    expected = np.tanh(5 * x[:, 0])
    model = Regressor({0: shapes}).fit(x, expected + 0.1 * rng.normal(size=500))
    assert np.std(model.predict(x) - expected) < 0.03 and model.certify().holds


def test_progress_is_shown_on_request_only_for_a_short_fit(capsys):
    table, price = make_houses(40, 1)
    Regressor(verbose=False).fit(table, price)
    assert not capsys.readouterr().err
    Regressor(verbose=True).fit(table, price)
    assert "main effects" in capsys.readouterr().err


def test_quantiles_cover_their_share_and_never_cross(device):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"area": rng.uniform(size=200)})
    price = np.sqrt(table["area"]) * (2 + rng.normal(size=200) / 2)
    levels = [0.2, 0.8]
    model = Quantiles({"area": ["increasing", "concave"]}, quantile=levels, device=device)
    curves = model.fit(table, price).predict(table)
    assert (price.to_numpy()[:, None] < curves).mean(0) == pytest.approx(levels, abs=0.03)
    values = predict_along(model, table, "area")
    assert np.diff(values).min() >= 0 and np.diff(values, 2, axis=1).max() < 1e-9
    saved = [
        1
        - mean_pinball_loss(price, curve, alpha=level)
        / mean_pinball_loss(price, np.full(200, price.quantile(level)), alpha=level)
        for level, curve in zip(levels, curves.T)
    ]
    assert model.score(table, price) == pytest.approx(np.mean(saved), abs=1e-3)
