"""Categories and missing values as numeric inputs."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any, Self

import narwhals as nw
import numpy as np
import torch
from torch import Tensor

from torchksos.tables import ColumnSchema, check_finite, read_query, read_table, split_columns
from torchksos.tuning.table import MAX_LEVELS

#: None is the level of missing values.
type Level = str | int | float | None

_TABLE_MODEL_REMEDY = ", or use the table model (kernel='auto' and tune=True)"


@dataclass(frozen=True)
class TableEncoder:
    """The inputs of a model: one per column of X, then an indicator per column with missing values.

    Attributes:
        levels: By column, a category's levels in the order of their codes. An unordered category
            has one more code, for any other level.
        ordered_columns: The categories whose levels have an order.
        typical_values: Each column's median, or its most frequent level. It replaces a missing one.
            Without them, missing values are refused.
        indicator_columns: The columns that had missing values.
    """

    schema: ColumnSchema
    levels: dict[int, tuple[Level, ...]] = field(default_factory=dict)
    ordered_columns: tuple[int, ...] = ()
    typical_values: tuple[float, ...] = ()
    indicator_columns: tuple[int, ...] = ()

    @classmethod
    def fit_encode(
        cls, table: Any, sample_mask: Tensor | slice, is_table_model: bool
    ) -> tuple[Self, Tensor]:
        """The encoder of a table, and the inputs of the samples that `sample_mask` selects.

        Only the table model takes missing values and unordered categories.
        """
        levels, ordered_columns = {}, []
        for index, column in enumerate(_split_table(table).values()):
            if isinstance(column, nw.Series) and isinstance(column.dtype, nw.Enum):
                levels[index] = tuple(map(_normalise_level, column.dtype.categories))
                ordered_columns.append(index)
            elif _is_category(column):
                counts = Counter(_read_levels(column))
                ranked = sorted(counts, key=lambda level: (-counts[level], str(level)))
                levels[index] = tuple(ranked[: MAX_LEVELS - 1])
        encoder = cls(ColumnSchema(None, ()), levels, tuple(ordered_columns))
        values, schema = read_table(encoder._replace_levels(table), "X")
        values = values.double()[sample_mask]
        typical_values = [
            0.0 if j in encoder.level_counts else column.nanmedian().nan_to_num().item()
            for j, column in enumerate(values.T)
        ]
        encoder = replace(
            encoder,
            schema=schema or ColumnSchema.for_numbers(values.shape[1]),
            typical_values=tuple(typical_values) if is_table_model else (),
            indicator_columns=tuple(values.isnan().any(0).nonzero()[:, 0].tolist()),
        )
        if encoder.level_counts and not is_table_model:
            raise ValueError(
                f"{encoder.schema.describe_column(min(encoder.level_counts), 'X')} is an unordered "
                f"category. Encode it{_TABLE_MODEL_REMEDY}."
            )
        return encoder, encoder._fill_missing(values)

    def encode(self, table: Any) -> Tensor:
        """The inputs `(N, d)` of a query."""
        values = read_query(self._replace_levels(table), self.schema, "X", allow_missing=True)
        return self._fill_missing(values.double())

    @property
    def level_counts(self) -> dict[int, int]:
        """The number of codes of each unordered category."""
        return {j: len(own) + 1 for j, own in self.levels.items() if j not in self.ordered_columns}

    @property
    def input_names(self) -> tuple[str, ...]:
        labels = self.schema.labels or [f"x{j}" for j in range(len(self.schema.kinds))]
        return (*map(str, labels), *(f"{labels[j]} is missing" for j in self.indicator_columns))

    def _replace_levels(self, table: Any) -> Any:
        """The table with codes in place of levels."""
        if not self.levels:
            return table
        columns, is_table = _split_table(table), split_columns(table, "X")[1]
        keys = self.schema.labels if is_table and self.schema.labels else list(columns)
        for index, levels in self.levels.items():
            if index >= len(keys) or keys[index] not in columns:
                continue
            values = _read_levels(columns[keys[index]])
            known, actual = (
                {isinstance(v, str) for v in set(s) - {None}} for s in (levels, values)
            )
            if known and actual and not known & actual:
                raise TypeError(
                    f"Column {keys[index]!r} of X was fitted with levels such as {levels[0]!r}, "
                    f"but holds values of another type, such as {values[0]!r}."
                )
            codes = {level: code for code, level in enumerate(levels)}
            default = np.nan if index in self.ordered_columns else len(levels)
            columns[keys[index]] = np.array([codes.get(v, default) for v in values], np.float64)
        return columns if is_table else np.column_stack(list(columns.values()))

    def _fill_missing(self, values: Tensor) -> Tensor:
        missing_mask = values.isnan()
        if self.typical_values and missing_mask.any():
            values = values.where(~missing_mask, values.new_tensor(self.typical_values))
        check_finite(values, self.schema, "X", "" if self.typical_values else _TABLE_MODEL_REMEDY)
        if not self.indicator_columns:
            return values
        return torch.cat([values, missing_mask[:, self.indicator_columns]], 1)


def _split_table(table: Any) -> dict[Any, Any]:
    """The columns by label; those of an array by position."""
    columns = split_columns(table, "X")[0]
    if columns or isinstance(table, Tensor):
        return columns
    # NumPy would turn the numbers of a list that also holds strings into strings.
    return dict(enumerate(np.asarray(table, object if isinstance(table, list) else None).T))


def _is_category(column: Any) -> bool:
    if isinstance(column, nw.Series):
        if column.dtype != nw.Object:
            return column.dtype in (nw.String, nw.Categorical)
        column = column.to_numpy()
    array = np.asarray(column)
    return array.dtype.kind in "OUT" and any(isinstance(value, str) for value in array.tolist())


def _normalise_level(value: Any) -> Level:
    """A value that can be stored, and compared with the levels of another table."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, str | int | float):
        return None if value != value else value
    return None if value is None or type(value).__name__ in ("NAType", "NaTType") else str(value)


def _read_levels(column: Any) -> list[Level]:
    values = column.to_list() if isinstance(column, nw.Series) else list(column)
    normalised = {value: _normalise_level(value) for value in set(values)}
    return [normalised[value] for value in values]
