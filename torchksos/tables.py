"""Labelled input: DataFrames, Series, dates and durations become tensors here and nowhere else.

pandas, polars and pyarrow are read through narwhals, which tensors and arrays never import.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from numbers import Integral, Number
from typing import Any, Literal, Self

import numpy as np
from torch import Tensor

from torchksos.tensors import as_tensor

type Label = str | int
#: A date counts days since 1970-01-01 (in UTC if it has a time zone), and a duration counts days.
type Kind = Literal["number", "date", "date with time zone", "duration"]

_UNLABELLED_TYPES = (Tensor, np.ndarray, list, tuple, Number)


@dataclass(frozen=True)
class ColumnSchema:
    """The labels and kinds of the columns that a model was fitted to.

    Attributes:
        labels: One per column; None for input without labels, such as an array of dates.
        kinds: One per column.
    """

    labels: tuple[Label, ...] | None
    kinds: tuple[Kind, ...]

    @classmethod
    def for_numbers(cls, column_count: int, labels: tuple[Label, ...] | None = None) -> Self:
        """The schema of columns that all hold plain numbers."""
        kind: Kind = "number"
        return cls(labels, (kind,) * column_count)

    def to_data(self) -> dict[str, Any]:
        """Lists of strings and integers, for storage."""
        return {"labels": self.labels and list(self.labels), "kinds": list(self.kinds)}

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> Self:
        return cls(data["labels"] and tuple(data["labels"]), tuple(data["kinds"]))

    def get_index(self, key: Any, name: str = "x") -> int:
        """The index of a column. An integer `key` is a position only if no label is an integer."""
        labels, column_count = self.labels or (), len(self.kinds)
        if isinstance(key, str | Integral) and key in labels:
            return labels.index(_normalise_label(key))
        positional = labels == tuple(range(column_count)) or all(isinstance(k, str) for k in labels)
        if positional and isinstance(key, Integral) and -column_count <= int(key) < column_count:
            return int(key) % column_count
        known = (
            f"its columns are {list(labels)}"
            if labels
            else f"it has {column_count} column(s) without labels. Give an index or fit a "
            "DataFrame (in a Pipeline, call set_output(transform='pandas'))"
        )
        raise ValueError(f"{name} has no column {key!r}: {known}.")

    def describe_column(self, index: int, name: str) -> str:
        """The subject of an error message, such as "Column 'age' of x"."""
        return _describe_column(self.labels[index] if self.labels else index, name)

    def align(self, query: Any, name: str = "the query") -> Tensor:
        """The query with these columns in this order. Additional columns are ignored."""
        return read_query(query, self, name)


@dataclass(frozen=True)
class Table:
    """The result of `read_table` as one argument, which a layer takes as x."""

    values: Tensor
    schema: ColumnSchema | None


def read_table(value: Any, name: str = "x") -> tuple[Tensor, ColumnSchema | None]:
    """The values, with NaN where one is missing, and their schema: None for unlabelled numbers.

    A DataFrame or a mapping of columns gives `(N, d)`, and a Series `(N,)`.
    """
    if isinstance(value, Tensor):
        return as_tensor(value, name), None
    if isinstance(value, Table):
        return value.values, value.schema
    columns, is_table = split_columns(value, name)
    return _read_columns(columns, is_table, name) if columns else _read_unlabelled(value, name)


def read_query(
    query: Any, schema: ColumnSchema | None, name: str = "the query", allow_missing: bool = False
) -> Tensor:
    """A query of a model that was fitted to `schema`, or to unlabelled numbers.

    Labelled columns are matched by label and must have the fitted kinds. Unlabelled numbers are
    taken by position, with dates and durations in days.
    """
    if isinstance(query, Tensor):
        return as_tensor(query, name)
    labels = schema and schema.labels
    if labels and _is_row_series(query, labels):
        query = {label: query.iloc[index] for index, label in enumerate(query.index)}
    columns, is_table = split_columns(query, name)
    if labels and columns and None not in columns:
        if missing := [label for label in labels if label not in columns]:
            unexpected = [label for label in columns if label not in labels]
            raise ValueError(
                f"The columns of {name} differ from the fitted ones {list(labels)}: {missing} "
                f"missing, {unexpected} unexpected. Rename them, or pass an array to match by "
                "position."
            )
        columns = {label: columns[label] for label in labels}
    values, actual = (
        _read_columns(columns, is_table, name) if columns else _read_unlabelled(query, name)
    )
    if actual is not None:
        expected_kinds = schema.kinds if schema else ("number",) * len(actual.kinds)
        for index, (kind, expected) in enumerate(zip(actual.kinds, expected_kinds)):
            if kind != expected:
                raise TypeError(
                    f"{actual.describe_column(index, name)} has the kind {kind!r}, but was fitted "
                    f"as {expected!r}: convert it."
                )
        if not allow_missing:
            check_finite(values, actual, name)
    return values


def read_numbers(value: Any, name: str) -> Tensor:
    """Targets, weights or a mask, whose unit would be ambiguous if they were dates or durations."""
    values, schema = read_table(value, name)
    for index, kind in enumerate(schema.kinds if schema else ()):
        if schema and kind != "number":
            raise TypeError(
                f"{schema.describe_column(index, name)} has the kind {kind!r}: convert dates and "
                "durations to numbers in a unit of your choice."
            )
    return values


def check_finite(values: Tensor, schema: ColumnSchema, name: str, remedy: str = "") -> None:
    """Raise an error that names the first column and row with a missing or infinite value."""
    invalid_mask = ~values.isfinite()
    if not invalid_mask.any():
        return
    invalid_mask = invalid_mask.reshape(-1, len(schema.kinds))
    row_index, column_index = invalid_mask.nonzero()[0].tolist()
    raise ValueError(
        f"{schema.describe_column(column_index, name)} holds "
        f"{int(invalid_mask[:, column_index].sum())} missing (NaN, NaT, null or masked) or "
        f"infinite value(s), the first at position {row_index}. Fill or drop those rows{remedy}."
    )


def check_alignment(**arguments: Any) -> None:
    """Refuse two pandas objects whose row or column labels are the same in another order."""
    labelled = {
        name: value.axes
        for name, value in arguments.items()
        if not isinstance(value, _UNLABELLED_TYPES) and hasattr(value, "iloc")
    }
    names = list(labelled)
    for position, first in enumerate(names):
        for second in names[position + 1 :]:
            # The columns of the inputs are unrelated to those of the outputs.
            axis_names = ("index",) if first in ("x", "X") else ("index", "columns")
            for axis_name, a, b in zip(axis_names, labelled[first], labelled[second]):
                if len(a) == len(b) and not a.equals(b) and a.isin(b).all() and b.isin(a).all():
                    raise ValueError(
                        f"The {axis_name} of {second} is a permutation of the {axis_name} of "
                        f"{first}. Pass {second}.reindex({axis_name}={first}.{axis_name}) to match "
                        f"by label, or {second}.to_numpy() to match by position."
                    )


def split_columns(value: Any, name: str) -> tuple[dict[Label | None, Any], bool]:
    """Unconverted columns by label (None for an unnamed Series), and whether they form a table.

    The dictionary is empty for input that is neither a table nor a Series.
    """
    if isinstance(value, np.ndarray) and value.dtype.names:
        return {label: value[label] for label in value.dtype.names}, True
    if isinstance(value, _UNLABELLED_TYPES) or hasattr(value, "toarray"):
        return {}, False
    if isinstance(value, Mapping):
        return {_normalise_label(label): column for label, column in value.items()}, True
    import narwhals as nw

    value = value.to_series() if nw.dependencies.is_pandas_index(value) else value
    wrapped = nw.from_native(value, allow_series=True, pass_through=True)
    if isinstance(wrapped, nw.LazyFrame):
        raise TypeError(f"{name} is a lazy frame: call .collect() first.")
    if isinstance(wrapped, nw.Series):
        label = None if wrapped.name in (None, "") else _normalise_label(wrapped.name)
        return {label: wrapped}, False
    if isinstance(wrapped, nw.DataFrame):
        return {_normalise_label(column.name): column for column in wrapped.iter_columns()}, True
    return {}, False


def convert_column(column: Any, subject: str) -> tuple[np.ndarray, Kind]:
    """A column of `split_columns`, an array or a scalar as numbers, with NaN for missing values."""
    has_time_zone, missing_mask = False, None
    if hasattr(column, "is_null") and hasattr(column, "to_native"):
        has_time_zone = getattr(column.dtype, "time_zone", None) is not None
        if has_time_zone:
            column = column.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
        missing_mask = column.is_null().to_numpy() if column.null_count() else None
        column = column.to_numpy()
    elif np.ma.is_masked(column):
        missing_mask = np.ma.getmaskarray(column)
    array = np.asarray(column)
    kind: Kind = "date with time zone" if has_time_zone else "number"
    if array.dtype.kind in "OUST":
        array = array.astype(object)
        if missing_mask is not None:
            array[missing_mask] = None
        array, kind = _convert_objects(array, subject)
    elif array.dtype.kind in "mM":
        if not has_time_zone:
            kind = "date" if array.dtype.kind == "M" else "duration"
        array = _convert_to_days(array)
    return (array if missing_mask is None else np.where(missing_mask, np.nan, array)), kind


def _read_columns(
    columns: dict[Label | None, Any], is_table: bool, name: str
) -> tuple[Tensor, ColumnSchema]:
    arrays, kinds = zip(
        *(convert_column(column, _describe_column(key, name)) for key, column in columns.items())
    )
    if len(shapes := {array.shape for array in arrays}) > 1:
        raise ValueError(f"The columns of {name} must have one length, not {sorted(shapes)}.")
    labels = tuple(label for label in columns if label is not None) or None
    values = np.stack(arrays, -1) if is_table else arrays[0]
    return as_tensor(values, name), ColumnSchema(labels, kinds)


def _read_unlabelled(value: Any, name: str) -> tuple[Tensor, ColumnSchema | None]:
    has_tensors = isinstance(value, list | tuple) and any(isinstance(v, Tensor) for v in value)
    if has_tensors or hasattr(value, "toarray"):
        return as_tensor(value, name), None
    try:
        array = np.asanyarray(value)
    except ValueError as error:
        raise TypeError(f"{name} must hold only numbers: {error}.") from error
    if array.dtype.kind in "biufc":
        return as_tensor(array, name), None
    columns = np.moveaxis(array, -1, 0) if array.ndim > 1 else [array]
    values, schema = _read_columns(dict(enumerate(columns)), array.ndim > 1, name)
    return values, None if set(schema.kinds) == {"number"} else ColumnSchema(None, schema.kinds)


def _convert_objects(array: np.ndarray, subject: str) -> tuple[np.ndarray, Kind]:
    """Python objects of one kind, such as `Decimal` or `datetime.date`, as float64."""
    pairs = [_convert_object(item, subject) for item in array.flat]
    kinds = {kind for number, kind in pairs if not np.isnan(number)}
    if len(kinds) > 1:
        raise TypeError(f"{subject} mixes the kinds {sorted(kinds)}: convert it to one of them.")
    values = np.array([number for number, _ in pairs], dtype=np.float64).reshape(array.shape)
    return values, next(iter(kinds), "number")


def _convert_object(item: Any, subject: str) -> tuple[float, Kind]:
    if item is None or type(item).__name__ in ("NAType", "NaTType"):
        return np.nan, "number"
    if isinstance(item, datetime) and item.tzinfo is not None:
        naive = item.astimezone(UTC).replace(tzinfo=None)
        return _convert_object(naive, subject)[0], "date with time zone"
    if isinstance(item, date | np.datetime64):
        return float(_convert_to_days(np.asarray(np.datetime64(item)))), "date"
    if isinstance(item, timedelta | np.timedelta64):
        return float(_convert_to_days(np.asarray(np.timedelta64(item)))), "duration"
    if isinstance(item, str | bytes):
        raise TypeError(
            f"{subject} must hold only numbers, dates or durations, but holds the string {item!r}. "
            "Parse or encode the column, or drop it."
        )
    try:
        return float(item), "number"
    except (TypeError, ValueError) as error:
        raise TypeError(f"{subject} must hold only numbers, dates or durations: {error}.") from None


def _convert_to_days(array: np.ndarray) -> np.ndarray:
    """Whole days and the remainder are converted apart, so every unit gives the same float."""
    durations = array - np.datetime64(0, "D") if array.dtype.kind == "M" else array
    whole_days = durations.astype("timedelta64[D]")
    day = np.timedelta64(1, "D")
    return np.asarray(whole_days / day + (durations - whole_days) / day)


def _is_row_series(query: Any, labels: tuple[Label, ...]) -> bool:
    """Whether a pandas Series is one row, such as `frame.iloc[0]`, and not one column."""
    if not hasattr(query, "iloc") or query.ndim != 1:
        return False
    return len(labels) > 1 or (isinstance(labels[0], str) and labels[0] in query.index)


def _normalise_label(label: object) -> Label:
    return int(label) if isinstance(label, Integral) else str(label)


def _describe_column(label: Label | None, name: str) -> str:
    return name if label is None else f"Column {label!r} of {name}"
