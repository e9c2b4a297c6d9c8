"""Categories and missing values in the estimators."""

import io
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch

import torchksos as ks
from torchksos.sklearn import ShapeConstrainedRegressor as Regressor

GRADES = ["low", "medium", "high", "top"]
EFFECTS = {"north": 1.0, "south": -1.0, "west": 0.3, None: 2.0}


def make_table(sample_count=400):
    rng = np.random.default_rng(0)
    area, grade = rng.uniform(size=sample_count), rng.integers(0, 4, sample_count)
    district = rng.choice(np.array(list(EFFECTS)), sample_count)
    has_garden, is_missing = rng.uniform(size=(2, sample_count)) < [[0.5], [0.15]]
    mean = np.where(is_missing, -2, area) + np.array([0, 0.1, 1, 1.2])[grade] + 0.5 * has_garden
    mean += [EFFECTS[level] for level in district]
    columns = {
        "area": np.where(is_missing, np.nan, area),
        "grade": pd.Categorical.from_codes(grade, GRADES, ordered=True),
        "district": district,
        "garden": has_garden,
    }
    return pd.DataFrame(columns), mean + 0.1 * rng.normal(size=sample_count), mean


@pytest.fixture(scope="module")
def model():
    return Regressor({"area": "increasing", "grade": "increasing"}).fit(*make_table()[:2])


def test_every_kind_of_column_has_its_effect(model):
    table, _, expected = make_table()
    assert np.std(model.predict(table) - expected) < 0.03 and model.certify().holds
    assert ("area is missing",) in [term.columns for term in model.summary().terms]


def test_levels_are_matched_by_value_in_every_container(model):
    table = make_table()[0]
    expected, plain = model.predict(table), table.astype({"grade": str})
    recoded = table.assign(
        grade=pd.Categorical(plain["grade"], GRADES[::-1]),
        district=table["district"].astype("category"),
    )
    polars = pl.DataFrame(plain.astype(object).where(plain.notna(), None).to_dict("list"))
    for query in (plain, recoded, table.iloc[:, ::-1], polars):
        np.testing.assert_allclose(model.predict(query), expected)
    enum = polars.with_columns(pl.col("grade").cast(pl.Enum(GRADES)))
    refitted = Regressor(model.constraints).fit(enum, make_table()[1])
    np.testing.assert_allclose(refitted.predict(enum), expected, atol=1e-6)


def test_an_array_of_objects_may_hold_strings():
    table, y, _ = make_table(100)
    table = table[["area", "district"]]
    expected = Regressor().fit(table, y).predict(table)
    array = table.to_numpy()
    np.testing.assert_allclose(Regressor().fit(array, y).predict(array.tolist()), expected)


def test_unseen_levels_follow_the_stated_rule():
    table, y, _ = make_table()
    model = Regressor(interactions=None).fit(table, y)
    rows = table.iloc[[0] * len(table)]
    average = model.predict(rows.assign(district=table["district"].to_numpy())).mean()
    assert model.predict(rows[:1].assign(district="east")) == pytest.approx(average)
    median = table["grade"].sort_values().iloc[(len(table) - 1) // 2]
    unseen, expected = model.predict(rows[:2].assign(grade=["unheard of", median]))
    assert unseen == expected


def test_an_ordered_category_is_monotone_against_its_data():
    table, y, _ = make_table()
    model = Regressor({"grade": "decreasing"}).fit(table, y)
    values = np.array([model.predict(table.assign(grade=grade)) for grade in GRADES])
    assert np.diff(values, axis=0).max() < 1e-9 and model.certify().holds


def test_bounds_and_regions_hold_with_categories_and_missing_values():
    table, y, _ = make_table()
    model = Regressor(ks.Bounded(0.0, 3.0)).fit(table, y)
    values = model.predict(pd.concat([table, table.assign(district="east")]))
    assert values.min() >= 0 and values.max() <= 3 and model.certify().holds
    assert np.corrcoef(values[: len(y)], y)[0, 1] > 0.9
    model = Regressor(ks.Decreasing(region=ks.Box(0.2, 0.8))).fit(table[["area"]], y)
    assert np.diff(model.predict(pd.DataFrame({"area": np.linspace(0.2, 0.8)}))).max() < 1e-9


def test_a_column_of_identifiers_keeps_its_most_frequent_levels():
    table, y, expected = make_table()
    table["identifier"] = [f"house {index}" for index in range(len(table))]
    model = Regressor().fit(table, y)
    assert len(model.encoder_.levels[4]) == 255
    assert np.std(model.predict(table.assign(identifier="new")) - expected) < 0.04


def test_a_stored_estimator_predicts_alike(model):
    table, file = make_table()[0], io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    for loaded in (pickle.loads(pickle.dumps(model)), torch.load(file, weights_only=True)):
        np.testing.assert_array_equal(loaded.predict_interval(table), model.predict_interval(table))
        assert repr(loaded.summary()) == repr(model.summary())


def test_unusable_columns_are_refused_by_name(model):
    table, y, _ = make_table(40)
    with pytest.raises(ValueError, match="'district' .* unordered category"):
        Regressor({"district": "increasing"}).fit(table, y)
    with pytest.raises(ValueError, match="'district' .*kernel='auto'"):
        Regressor(kernel=ks.Additive()).fit(table, y)
    with pytest.raises(ValueError, match="'area' .*missing.*tune=True"):
        Regressor(tune=False).fit(table[["area"]], y)
    with pytest.raises(ValueError, match="'area' .* infinite"):
        Regressor().fit(table.assign(area=np.inf), y)
    with pytest.raises(TypeError, match="'grade' .* another type"):
        model.predict(table.assign(grade=table["grade"].cat.codes))
    with pytest.raises(TypeError, match="not a mapping"):
        Regressor().fit(table.to_dict("list"), y)
    with pytest.raises(TypeError, match="'area' .* string"):
        model.predict(table.assign(area="large"))
    with pytest.raises(ValueError, match="'district'.* missing"):
        model.predict(table.drop(columns="district"))
