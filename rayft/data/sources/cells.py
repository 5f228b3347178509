"""Turns Arrow's columns into rows of Python objects."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa


def table_rows(batch: pa.RecordBatch | pa.Table) -> list[dict[str, Any]]:
    names = batch.schema.names
    columns = [_column_values(column) for column in batch.columns]
    rows = []
    for cells in zip(*columns, strict=True):
        rows.append({name: without_null_fields(cell) for name, cell in zip(names, cells, strict=True)})
    return rows


def _column_values(column: Any) -> list[Any]:
    if column.type == pa.float32():
        column = column.cast(pa.string())  # As a double, 0.1 would be learned as 0.10000000149011612.
    try:
        return column.to_pylist(maps_as_pydicts="lossy")
    except (OverflowError, ValueError, TypeError):
        # Python cannot represent some cell. As bytes, it gets its row rejected only if the column is used.
        if len(column) == 1:
            return [b""]
        return [_column_values(column.slice(row, 1))[0] for row in range(len(column))]


def without_null_fields(value: Any) -> Any:
    """Arrow gives a nested object the keys of all others in its column, with nulls. Those must not be learned."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, dict):
        # A map's keys may have any type, and JSON's are text.
        return {str(key): without_null_fields(item) for key, item in value.items() if item is not None}
    # Lists of token ids are long and hold no objects, so they are not searched.
    if isinstance(value, list) and value and type(value[0]) is not int:
        return [without_null_fields(item) for item in value]
    return value
