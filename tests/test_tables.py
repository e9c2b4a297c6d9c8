"""Labelled input, against values that are computed from the arrays behind each table."""

import datetime
import json
import subprocess
import sys
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch

import torchksos as ks
from torchksos.sklearn import ShapeConstrainedRegressor
from torchksos.tables import ColumnSchema, check_alignment, read_numbers, read_query, read_table

LIBRARIES = {
    "pandas": lambda frame: frame,
    "pandas with arrow dtypes": lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
    "pandas with nullable dtypes": lambda frame: frame.convert_dtypes(),
    "polars": pl.from_pandas,
    "pyarrow": pa.Table.from_pandas,
}


@pytest.fixture(params=LIBRARIES)
def convert(request):
    return LIBRARIES[request.param]


def make_frame(seed=0, row_count=30):
    """A frame of each kind of column, and its expected values."""
    rng = np.random.default_rng(seed)
    seconds = rng.integers(-(10**9), 2 * 10**9, (3, row_count))
    columns = {
        "area": rng.uniform(1, 100, row_count),
        "rooms": rng.integers(1, 9, row_count),
        "garden": rng.uniform(size=row_count) < 0.5,
        "built": pd.to_datetime(seconds[0], unit="s"),
        "sold": pd.to_datetime(seconds[1], unit="s", utc=True).tz_convert("Asia/Tokyo"),
        "delay": pd.to_timedelta(seconds[2], unit="s"),
    }
    expected = np.column_stack([*list(columns.values())[:3], *(seconds / 86400)])
    return pd.DataFrame(columns), torch.from_numpy(expected)


def test_each_kind_of_column_is_read(convert):
    frame, expected = make_frame()
    values, schema = read_table(convert(frame))
    torch.testing.assert_close(values, expected, rtol=1e-14, atol=0)
    assert schema.labels == tuple(frame.columns)
    assert schema.kinds == ("number",) * 3 + ("date", "date with time zone", "duration")
    assert ColumnSchema.from_data(json.loads(json.dumps(schema.to_data()))) == schema


@pytest.mark.parametrize("seed", range(3))
def test_query_is_aligned_in_any_order_unit_and_time_zone(convert, seed):
    frame, _ = make_frame(seed)
    expected, schema = read_table(frame)
    rng = np.random.default_rng(seed)
    query = frame.assign(identifier="text", sold=frame.sold.dt.tz_convert("America/Lima"))
    for label in ("built", "sold", "delay"):
        query[label] = query[label].dt.as_unit(str(rng.choice(["ms", "us", "ns"])))
    query = query[rng.permutation(query.columns)]
    assert schema.align(convert(query)).equal(expected)
    assert schema.align(query.iloc[seed]).equal(expected[seed])
    assert schema.align(query.to_dict("list")).equal(expected)
    assert schema.align(frame.to_numpy()).equal(expected)


@pytest.mark.parametrize("label", make_frame()[0].columns)
def test_errors_name_the_column(convert, label):
    frame, _ = make_frame()
    schema = read_table(frame)[1]
    with pytest.raises(ValueError, match=rf"\['{label}'\] missing, \['other'\] unexpected"):
        schema.align(convert(frame.rename(columns={label: "other"})))
    with pytest.raises(TypeError, match=f"'{label}'.*the string 'n/a'"):
        schema.align(convert(frame.assign(**{label: "n/a"})))
    incomplete = frame.assign(**{label: frame[label].where(frame.index != 7)})
    with pytest.raises(ValueError, match=f"'{label}'.*1 missing.*position 7"):
        schema.align(convert(incomplete))
    other_kind = frame.delay if label == "built" else frame.built
    with pytest.raises(TypeError, match=f"'{label}'.*kind"):
        schema.align(convert(frame.assign(**{label: other_kind})))


@pytest.mark.parametrize(
    "dates",
    [
        np.array(["1970-02-01", "NaT"], dtype="datetime64[D]"),
        np.array(["1970-02", "NaT"], dtype="datetime64[M]"),
        np.ma.array(np.array([31, 5], dtype="datetime64[D]"), mask=[False, True]),
        [datetime.date(1970, 2, 1), None],
        pd.DatetimeIndex(["1970-02-01", None]),
        pd.Series([datetime.date(1970, 2, 1), pd.NaT]),
        pl.Series([datetime.date(1970, 2, 1), None]),
        pa.array([datetime.date(1970, 2, 1), None]),
    ],
)
def test_dates_without_labels_are_days(dates):
    values, schema = read_table(dates)
    np.testing.assert_array_equal(values, [31, np.nan])
    assert schema == ColumnSchema(None, ("date",))
    with pytest.raises(TypeError, match="weights.*'date'"):
        read_numbers(dates, "weights")
    with pytest.raises(TypeError, match="fitted as 'number'"):
        read_query(dates, None)


def test_decimals_and_float32_keep_their_values():
    assert read_table(pl.DataFrame({"a": [Decimal("1.25")]}))[0].tolist() == [[1.25]]
    assert read_table(pd.DataFrame(np.ones((2, 2), np.float32)))[0].dtype == torch.float32


def test_integer_labels_are_labels():
    frame = pd.DataFrame([[10.0, 20.0]], columns=[1, 2])
    schema = read_table(frame)[1]
    assert [schema.get_index(1), schema.get_index(np.int64(2))] == [0, 1]
    with pytest.raises(ValueError, match=r"no column 0: its columns are \[1, 2\]"):
        schema.get_index(0)
    assert schema.align(frame[[2, 1]]).tolist() == [[10, 20]]
    assert read_table(frame.set_axis(["a", "b"], axis=1))[1].get_index(-1) == 1


def test_series_is_matched_by_its_name():
    frame, expected = make_frame()
    schema = read_table(frame.area)[1]
    assert schema.align(frame).equal(expected[:, :1])
    assert schema.align(frame.area.rename(None)).equal(expected[:, 0])
    assert schema.align(frame.iloc[3]).equal(expected[3, :1])
    with pytest.raises(ValueError, match=r"\['rooms'\] unexpected"):
        schema.align(frame.rooms)


def test_only_a_permuted_index_is_refused():
    frame, _ = make_frame()
    check_alignment(x=frame, y=frame.area, weights=frame.area.set_axis(frame.index + 100))
    with pytest.raises(ValueError, match="index of weights is a permutation of the index of x"):
        check_alignment(x=frame, y=frame.area.to_numpy(), weights=frame.area.sort_values())
    with pytest.raises(ValueError, match="columns of weights"):
        check_alignment(y=frame[["area", "rooms"]], weights=frame[["rooms", "area"]])


def test_tensors_and_arrays_do_not_import_narwhals():
    program = (
        "import sys, torch, torchksos as ks\n"
        "x = torch.linspace(0, 1, 9)\n"
        "ks.ShapeConstrainedRegression(solver='torch')(x, x.numpy())([0.5])\n"
        "assert 'narwhals' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def fit_layer(label, x, y, weights=None):
    layer = ks.ShapeConstrainedRegression([ks.Decreasing(label)], kernel=ks.Additive(), learn=False)
    return layer(x, y, weights).detach()


def fit_module(*arguments):
    return fit_layer(*arguments).to_module()


def fit_estimator(label, x, y, weights=None):
    return ShapeConstrainedRegressor({label: "decreasing"}, tune=False).fit(x, y, weights).predict


@pytest.mark.parametrize("fit_model", [fit_layer, fit_module, fit_estimator])
@pytest.mark.parametrize("labels", [("area", "built", "delay"), (1, 2, 0), (7, 1, 2)])
def test_every_entry_point_reads_labelled_input(fit_model, labels):
    frame, values = make_frame()
    frame, values = frame[["area", "built", "delay"]], values[:, [0, 3, 5]].numpy()
    y = frame.area / 30 - values[:, 1] / 1e4
    query = frame.astype({"built": "datetime64[ns]", "delay": "timedelta64[ms]"})
    frame, query = (table.set_axis(labels, axis=1) for table in (frame, query))
    predict, expected = fit_model(labels[1], frame, y), fit_model(1, values, y)(values)
    np.testing.assert_allclose(predict(query.iloc[:, ::-1]), expected, atol=1e-7)

    with pytest.raises(ValueError, match=f"{labels[0]!r}.* missing"):
        predict(query.rename(columns={labels[0]: 99}))
    with pytest.raises(ValueError, match="no column 5"):
        fit_model(5, frame, y)
    with pytest.raises(ValueError, match="index of y is a permutation"):
        fit_model(labels[1], frame, y.sort_values())
    with pytest.raises(ValueError, match="weights? is a permutation"):
        fit_model(labels[1], frame, y, y.abs().sort_values())
    frame.iloc[4, 1] = pd.NaT
    with pytest.raises(ValueError, match=f"Column {labels[1]!r} of .*NaT"):
        predict(frame)
