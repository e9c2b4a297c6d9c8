"""Resolving the column labels in an estimator's arguments to indices of inputs."""

import copy
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchksos.constraints.base import Constraint
from torchksos.constraints.labels import resolve_columns
from torchksos.constraints.shapes import Concave, Convex, Decreasing, Increasing
from torchksos.domains.box import Box
from torchksos.tables import ColumnSchema, read_table

_SHAPES_BY_NAME = {
    "increasing": Increasing,
    "decreasing": Decreasing,
    "convex": Convex,
    "concave": Concave,
}


@dataclass(frozen=True)
class Columns:
    """A table's columns, which the model's inputs continue with indicators of missing values."""

    schema: ColumnSchema
    indicator_count: int = 0

    @property
    def count(self) -> int:
        return len(self.schema.kinds)

    def get_index(self, column: Any) -> int:
        return self.schema.get_index(column, "X")

    def get_indices(self, columns: Any) -> Any:
        """The index of one column, or a list for several."""
        return resolve_columns(columns, self.schema, "X")

    def resolve_constraints(self, given: Any) -> list[Constraint]:
        """Copies whose inputs are indices, from a list or from `{column: shapes}`."""
        if isinstance(given, Mapping):
            return [
                self._resolve_shape(shape, column)
                for column, shapes in given.items()
                for shape in _as_list(shapes)
            ]
        return [self._resolve_shape(shape, None) for shape in _as_list(given)]

    def _resolve_shape(self, shape: Any, column: Any) -> Constraint:
        if isinstance(shape, str) and shape in _SHAPES_BY_NAME:
            shape = _SHAPES_BY_NAME[shape]()
        if not isinstance(shape, Constraint):
            raise ValueError(
                f"A shape is one of {list(_SHAPES_BY_NAME)}, or an object such as "
                f"Increasing('age'), not {shape!r}."
            )
        own = getattr(shape, "input", None)
        if column is not None and (own is not None or not hasattr(shape, "input")):
            raise ValueError(
                f"{shape} cannot be tied to the column {column!r}: give the constraints as a list."
            )
        resolved: Any = copy.deepcopy(shape)
        if column is not None or own is not None:
            resolved.input = self.get_indices(own if column is None else column)
        elif self.indicator_count and hasattr(shape, "input"):
            resolved.input = list(range(self.count)) if self.count > 1 else 0
        if self.indicator_count and isinstance(shape.region, Box):
            resolved.region = self.extend_box(shape.region, math.inf)
        return resolved

    def extend_box(self, box: Box, margin: float = 0.0) -> Box:
        """A box of the columns as one of all inputs, with `margin` around the indicators."""
        box, count = box.expand(self.count), self.indicator_count
        return Box.from_floats(box.low + (0 - margin,) * count, box.high + (1 + margin,) * count)

    def resolve_signs(self, signs: Any) -> list[Constraint]:
        """The constraints of scikit-learn's `monotonic_cst`."""
        if signs is None:
            return []
        if not isinstance(signs, Mapping):
            if np.shape(signs) != (self.count,):
                raise ValueError(
                    f"monotonic_cst needs one entry for each of X's {self.count} feature(s), but "
                    f"is {signs!r}."
                )
            signs = dict(enumerate(signs))
        if any(sign not in (-1, 0, 1) for sign in signs.values()):
            raise ValueError(f"monotonic_cst holds only -1, 0 and 1, not {list(signs.values())}.")
        pairs = [(self.get_index(column), sign) for column, sign in signs.items()]
        return [Increasing(j) if sign > 0 else Decreasing(j) for j, sign in pairs if sign]

    def resolve_domain(self, given: Any, around: Box) -> Box:
        """The box around the rows, with the ranges of `{column: (lower, upper)}` in place."""
        if given is not None and not isinstance(given, Mapping):
            raise TypeError(f"domain must be a Box or {{column: (lower, upper)}}, not {given!r}.")
        low, high = list(around.low), list(around.high)
        for column, ends in (given or {}).items():
            if np.shape(ends) != (2,):
                raise ValueError(f"The domain of {column!r} must be (lower, upper), not {ends!r}.")
            low[self.get_index(column)], high[self.get_index(column)] = read_table(ends)[0].tolist()
        return Box(low, high)


def _is_collection(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str)


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if _is_collection(value) else [value]
