"""Constraints that name their inputs by column label."""

import copy
from collections.abc import Iterable
from typing import Any

from torchksos.constraints.base import Constraint
from torchksos.tables import ColumnSchema


def resolve_columns(columns: Any, schema: ColumnSchema, name: str = "x") -> int | list[int]:
    """The index of one column, or a list for several."""
    if isinstance(columns, Iterable) and not isinstance(columns, str):
        return [schema.get_index(column, name) for column in columns]
    return schema.get_index(columns, name)


def resolve_labels(
    constraints: Iterable[Constraint], schema: ColumnSchema | None
) -> list[Constraint]:
    """The constraints with indices as `input`. The copies share the originals' parameters."""
    resolved = list(constraints)
    for index, constraint in enumerate(resolved):
        if schema is not None and getattr(constraint, "input", None) is not None:
            resolved[index] = copy.copy(constraint)
            vars(resolved[index])["input"] = resolve_columns(constraint.input, schema)
    return resolved
