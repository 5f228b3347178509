"""Parquet and Arrow files. Both are groups of rows, of which only a whole one can be found at random."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rayft import storage
from rayft.data.examples import Origin
from rayft.data.prepared import Stamp
from rayft.data.sources.base import File, Piece, Record
from rayft.data.sources.streams import reading

# Each chunk of a group decodes the whole group. So a group gives few chunks, unless they would be too large to hold.
_MOST_CHUNKS = 16
_LARGEST_CHUNK = 4 << 20
LARGE_GROUP = _MOST_CHUNKS * _LARGEST_CHUNK


class Group(NamedTuple):
    # The group's number or, in an Arrow stream, its byte.
    address: int
    first_row: int
    rows: int
    size: int


def table_rows(batch: pa.RecordBatch | pa.Table) -> list[dict[str, Any]]:
    """Arrow gives nested objects the keys of all their neighbours, with nulls. Those would be learned, so they go."""
    columns = [_values(column) for column in batch.columns]
    return [dict(zip(batch.schema.names, map(_plain, row), strict=True)) for row in zip(*columns, strict=True)]


def _values(column: Any) -> list[Any]:
    if column.type == pa.float32():
        column = column.cast(pa.string())  # As a double, 0.1 would be learned as 0.10000000149011612.
    try:
        return column.to_pylist(maps_as_pydicts="lossy")
    except (OverflowError, UnicodeError):
        # Python cannot hold some cell. As bytes, it costs its row only if the column is used.
        return [b""] if len(column) == 1 else [_values(column.slice(row, 1))[0] for row in range(len(column))]


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and type(value[0]) is not int:
        return [_plain(item) for item in value]
    return value


def _parquet(file: File) -> pq.ParquetFile:
    # With a buffer, a column is read page by page and not whole.
    return pq.ParquetFile(storage.open_file(file.location), buffer_size=1 << 20, pre_buffer=False)


def _batches(file: File, kind: str, group: Group) -> Iterator[pa.RecordBatch]:
    if kind == "parquet":
        with _parquet(file) as reader:
            rows = max(1, _LARGEST_CHUNK * group.rows // group.size)
            yield from reader.iter_batches(min(rows, 4096), [group.address], use_threads=False)
    elif kind == "arrow file":
        yield pa.ipc.open_file(storage.open_file(file.location, mapped=True)).get_batch(group.address)
    else:
        reader = pa.ipc.open_stream(raw := storage.open_file(file.location, mapped=True))
        # Dictionaries may stand anywhere before a batch, so with them there is no jumping to it.
        if "dictionary<" not in reader.schema.to_string(show_schema_metadata=False, element_size_limit=1 << 30):
            raw.seek(group.address)
        while raw.tell() < group.address:
            reader.read_next_batch()
        yield reader.read_next_batch()


@dataclass(frozen=True)
class TableRows:
    file: File
    kind: str
    group: Group
    rows: range
    size: int

    def read(self) -> list[Record]:
        wanted, values, start = np.array(self.rows), [], self.group.first_row
        with reading(self.file.name):
            for batch in _batches(self.file, self.kind, self.group):
                if len(inside := wanted[slice(*np.searchsorted(wanted, (start, start + len(batch))))] - start):
                    values += table_rows(_take(batch, inside))
                if (start := start + len(batch)) > self.rows[-1]:
                    break
        return [Record(Origin(self.file.name, row + 1), value) for row, value in zip(self.rows, values, strict=True)]

    def __str__(self) -> str:
        return f"{self.file.name}, from row {self.rows[0] + 1}"


def _take(batch: pa.RecordBatch, rows: np.ndarray) -> pa.RecordBatch | pa.Table:
    try:
        return batch.take(rows)
    except pa.ArrowNotImplementedError:  # Polars writes view types, which have no `take`.
        return pa.Table.from_batches([batch.slice(row, 1) for row in rows])


class TableFile:
    def __init__(self, file: File, kind: str, chunk_bytes: int) -> None:
        self.file, self.kind = file, kind
        schema, found = _parquet_groups(file) if kind == "parquet" else _arrow_groups(file, kind)
        self.stamp = Stamp.read(file.name, schema.metadata or {})
        starts = accumulate((rows for _, rows, _ in found), initial=0)
        groups = (
            Group(address, first, rows, max(1, size))
            for first, (address, rows, size) in zip(starts, found, strict=False)
        )
        self.groups = [group for group in groups if group.rows]
        counts = (
            min(group.rows, math.ceil(max(min(group.size / chunk_bytes, _MOST_CHUNKS), group.size / _LARGEST_CHUNK)))
            for group in self.groups
        )
        self._before = list(accumulate(counts, initial=0))
        self.count, self.rows = self._before[-1], sum(group.rows for group in self.groups)
        self.size = float(sum(group.size for group in self.groups))

    def piece(self, number: int, scattered: bool) -> Piece:
        """A scattered chunk takes every nth row of its group, which mixes a sorted group at no further cost."""
        index = bisect_right(self._before, number) - 1
        group, part, parts = (
            self.groups[index],
            number - self._before[index],
            self._before[index + 1] - self._before[index],
        )
        rows = range(group.first_row, group.first_row + group.rows)
        rows = rows[part::parts] if scattered else rows[part * group.rows // parts : (part + 1) * group.rows // parts]
        size = group.size * len(rows) / group.rows
        return Piece(TableRows(self.file, self.kind, group, rows, round(size)), size, rows)


def _parquet_groups(file: File) -> tuple[pa.Schema, list[tuple[int, int, int]]]:
    with _parquet(file) as reader:
        # The footer gives sizes after dictionary encoding, which for repeated text is far below the truth.
        first = next(reader.iter_batches(16, use_threads=False), None)
        row_bytes = first.nbytes // len(first) if first else 0
        groups = map(reader.metadata.row_group, range(reader.num_row_groups))
        found = [(i, g.num_rows, max(g.total_byte_size, g.num_rows * row_bytes)) for i, g in enumerate(groups)]
        return reader.schema_arrow, found


def _arrow_groups(file: File, kind: str) -> tuple[pa.Schema, list[tuple[int, int, int]]]:
    """On a local, uncompressed file this touches only the batches' headers."""
    raw, found = storage.open_file(file.location, mapped=True), []
    if kind == "arrow file":
        reader = pa.ipc.open_file(raw)
        for number in range(reader.num_record_batches):
            batch = reader.get_batch(number)
            found.append((number, len(batch), batch.get_total_buffer_size()))
    else:
        reader = pa.ipc.open_stream(raw)
        address = raw.tell()
        for batch in reader:
            found.append((address, len(batch), batch.get_total_buffer_size()))
            address = raw.tell()
    return reader.schema, found
