"""Cuts Parquet and Arrow files into chunks, each of which has rows of one row group."""

from __future__ import annotations

import math
from bisect import bisect_right
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise

import numpy as np
import pyarrow as pa

from rayft.data.prepared import Stamp
from rayft.data.rows import Origin
from rayft.data.sources.base import MIB, Chunk, File, Opener, Piece, Record
from rayft.data.sources.cells import table_rows
from rayft.data.sources.changes import open_unchanged
from rayft.data.sources.row_groups import RowGroup, list_groups, read_group, wrong_row_count
from rayft.data.sources.streams import reading

# Each chunk of a group decodes the whole group. So a group gives few chunks, unless they would be too large to hold.
_MAX_CHUNKS_PER_GROUP = 16
_MAX_CHUNK_BYTES = 4 * MIB
LARGE_GROUP_BYTES = _MAX_CHUNKS_PER_GROUP * _MAX_CHUNK_BYTES


@dataclass(frozen=True)
class TableChunk:
    """Some rows of one row group."""

    file: File
    kind: str
    group: RowGroup
    # Indices within the file.
    rows: range
    size: int

    def read(self, open_file: Opener | None = None) -> list[Record]:
        return self.fetched(open_file or partial(open_unchanged, mapped=self.kind != "parquet")).read()

    def fetched(self, open_file: Opener) -> Chunk:
        wanted = np.array(self.rows)
        batches = []
        batch_start = self.group.first_row
        with reading(self.file.name):
            for batch in read_group(self.file, self.kind, self.group, open_file):
                batch_end = batch_start + len(batch)
                first, last = np.searchsorted(wanted, (batch_start, batch_end))
                if first < last:
                    batches.append(_take(batch, wanted[first:last] - batch_start))
                if batch_end > self.rows[-1]:
                    break
                batch_start = batch_end
        if sum(map(len, batches)) != len(self.rows):
            raise wrong_row_count(self.file)
        return _ArrowRows(name=self.file.name, rows=self.rows, batches=batches, size=self.size)

    def __str__(self) -> str:
        return f"{self.file.name}, from row {self.rows[0] + 1}"


@dataclass(frozen=True)
class _ArrowRows:
    """A chunk's rows before they become Python objects, which is slow and so is left to a tokenizer."""

    name: str
    rows: range
    batches: list[pa.RecordBatch | pa.Table]
    size: int

    def read(self) -> list[Record]:
        with reading(self.name):
            values = [value for batch in self.batches for value in table_rows(batch)]
        return [
            Record(origin=Origin(source=self.name, line=row + 1), value=value)
            for row, value in zip(self.rows, values, strict=True)
        ]

    def __str__(self) -> str:
        return f"{self.name}, from row {self.rows[0] + 1}"


def _take(batch: pa.RecordBatch, rows: np.ndarray) -> pa.RecordBatch | pa.Table:
    try:
        return batch.take(rows)
    except pa.ArrowNotImplementedError:  # Polars writes view types, which have no `take`.
        return pa.Table.from_batches([batch.slice(row, 1) for row in rows])


class TableFile:
    def __init__(self, file: File, kind: str, chunk_bytes: int) -> None:
        self.file = file
        self.kind = kind
        schema, self.groups = list_groups(file, kind)
        self.stamp = Stamp.read(file.name, schema.metadata or {})
        self._chunks_before = list(accumulate((_count_chunks(group, chunk_bytes) for group in self.groups), initial=0))
        self.num_chunks = self._chunks_before[-1]
        self.num_rows = sum(group.num_rows for group in self.groups)
        self.size = float(sum(group.size for group in self.groups))
        end = file.size if kind == "parquet" else int(self.size)
        self._offsets = list(accumulate([*(group.offset for group in self.groups), end], max))
        self.largest_part = max((stop - start for start, stop in pairwise(self._offsets)), default=0)

    def stored_offset(self, chunk: int) -> int:
        return self._offsets[bisect_right(self._chunks_before, chunk) - 1]

    def bytes_of(self, chunks: range) -> range | None:
        """Arrow's reader does not tell where a batch is."""
        if self.kind != "parquet":
            return None
        return range(self.stored_offset(chunks.start), min(self.stored_offset(chunks.stop), self.file.size))

    def piece(self, index: int, shuffled: bool) -> Piece:
        """A shuffled chunk takes every nth row of its group, which mixes a sorted group at no extra cost."""
        group_index = bisect_right(self._chunks_before, index) - 1
        group = self.groups[group_index]
        index_in_group = index - self._chunks_before[group_index]
        chunks_in_group = self._chunks_before[group_index + 1] - self._chunks_before[group_index]

        group_rows = range(group.first_row, group.first_row + group.num_rows)
        if shuffled:
            rows = group_rows[index_in_group::chunks_in_group]
        else:
            start = index_in_group * group.num_rows // chunks_in_group
            stop = (index_in_group + 1) * group.num_rows // chunks_in_group
            rows = group_rows[start:stop]
        size = group.size * len(rows) / group.num_rows
        chunk = TableChunk(file=self.file, kind=self.kind, group=group, rows=rows, size=round(size))
        return Piece(chunk=chunk, size=size, rows=rows)


def _count_chunks(group: RowGroup, chunk_bytes: int) -> int:
    preferred = min(group.size / chunk_bytes, _MAX_CHUNKS_PER_GROUP)
    needed_to_fit = group.size / _MAX_CHUNK_BYTES
    return min(group.num_rows, math.ceil(max(preferred, needed_to_fit)))
