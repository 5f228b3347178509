"""Lists and reads the row groups of Parquet, and the record batches of Arrow. Each can only be read whole."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from rayft.data.sources.base import BLOCK_BYTES, MIB, File, Opener
from rayft.data.sources.changes import open_unchanged
from rayft.errors import InputError

_MAX_BATCH_BYTES = 4 * MIB
_MAX_BATCH_ROWS = 4096
_KEPT_FOOTERS = 64
# How many rows of a Parquet file are decoded to estimate the size of a row.
_SIZE_SAMPLE_ROWS = 16
_BYTES_FOR_TEXT = {pa.string(): pa.binary(), pa.large_string(): pa.large_binary(), pa.string_view(): pa.binary_view()}


class RowGroup(NamedTuple):
    """A row group of Parquet, or a record batch of Arrow."""

    # The group's index or, in an Arrow stream, its byte offset.
    address: int
    first_row: int
    num_rows: int
    size: int
    # Where its bytes begin. For Arrow, the sizes of the batches before it stand in for that.
    offset: int


def list_groups(file: File, kind: str) -> tuple[pa.Schema, list[RowGroup]]:
    """Those that have any cells."""
    schema, groups = _list_parquet_groups(file) if kind == "parquet" else _list_arrow_batches(file, kind)
    for name, count in Counter(schema.names).items():
        if count > 1:
            raise InputError(f"{file.name} has two columns named {name[:50]!r}. Give each its own name.")
    return schema, [group for group in groups if group.num_rows and schema.names]


def wrong_row_count(file: File) -> InputError:
    return InputError(f"{file.name} is damaged: it does not have the rows that its metadata counts. Write it again.")


def _append_group(groups: list[RowGroup], address: int, num_rows: int, size: int, offset: int | None = None) -> None:
    first_row = groups[-1].first_row + groups[-1].num_rows if groups else 0
    if offset is None:
        offset = groups[-1].offset + groups[-1].size if groups else 0
    groups.append(RowGroup(address=address, first_row=first_row, num_rows=num_rows, size=max(1, size), offset=offset))


def _first_byte(group: pq.RowGroupMetaData) -> int:
    if not group.num_columns:
        return 0
    column = group.column(0)
    return column.dictionary_page_offset or column.data_page_offset


def _list_parquet_groups(file: File) -> tuple[pa.Schema, list[RowGroup]]:
    groups: list[RowGroup] = []
    with _open_parquet(file) as reader:
        # The footer gives sizes after dictionary encoding, which for repeated text are far too small.
        sample = next(reader.iter_batches(batch_size=_SIZE_SAMPLE_ROWS, use_threads=False), None)
        bytes_per_row = sample.nbytes // len(sample) if sample else 0
        for index in range(reader.num_row_groups):
            metadata = reader.metadata.row_group(index)
            size = max(metadata.total_byte_size, metadata.num_rows * bytes_per_row)
            _append_group(groups, address=index, num_rows=metadata.num_rows, size=size, offset=_first_byte(metadata))
        # Some old writers leave the total at 0.
        total = reader.metadata.num_rows
        counts = [group.num_rows for group in groups]
        if min(counts, default=0) < 0 or total not in (0, sum(counts)):
            raise wrong_row_count(file)
        return reader.schema_arrow, groups


def _list_arrow_batches(file: File, kind: str) -> tuple[pa.Schema, list[RowGroup]]:
    """In a local, uncompressed file this touches only the headers of the batches."""
    groups: list[RowGroup] = []
    raw = open_unchanged(file, mapped=True, read_ahead=BLOCK_BYTES)
    if kind == "arrow file":
        reader = pa.ipc.open_file(raw)
        for index in range(reader.num_record_batches):
            batch = reader.get_batch(index)
            batch.validate()
            _append_group(groups, address=index, num_rows=len(batch), size=batch.get_total_buffer_size())
    else:
        reader = pa.ipc.open_stream(raw)
        offset = raw.tell()
        for batch in reader:
            batch.validate()
            _append_group(groups, address=offset, num_rows=len(batch), size=batch.get_total_buffer_size())
            offset = raw.tell()
    return reader.schema, groups


def _open_parquet(file: File, open_file: Opener = open_unchanged) -> pq.ParquetFile:
    # With a buffer, a column is read page by page and not whole.
    return pq.ParquetFile(open_file(file), metadata=_footer(file), buffer_size=MIB, pre_buffer=False)


@lru_cache(maxsize=_KEPT_FOOTERS)
def _footer(file: File) -> pq.FileMetaData:
    """It may be larger than a chunk, and costs two requests on a remote store."""
    with open_unchanged(file) as raw:
        return pq.read_metadata(raw)


def read_group(file: File, kind: str, group: RowGroup, open_file: Opener) -> Iterator[pa.RecordBatch]:
    if kind == "parquet":
        rows_that_fit = max(1, _MAX_BATCH_BYTES * group.num_rows // group.size)
        batch_size = min(rows_that_fit, _MAX_BATCH_ROWS)
        with _open_parquet(file, open_file) as reader:
            yield from reader.iter_batches(batch_size=batch_size, row_groups=[group.address], use_threads=False)
    else:
        batch = _read_arrow_batch(open_file(file), kind, group.address)
        _check_offsets(batch)
        yield batch


def _read_arrow_batch(raw: pa.NativeFile, kind: str, address: int) -> pa.RecordBatch:
    if kind == "arrow file":
        return pa.ipc.open_file(raw).get_batch(address)

    reader = pa.ipc.open_stream(raw)
    # Dictionaries may be anywhere before a batch, so a stream that has them is read from its beginning.
    if not any(_has_dictionary(field.type) for field in reader.schema):
        raw.seek(address)
    while raw.tell() < address:
        reader.read_next_batch()
    return reader.read_next_batch()


def _has_dictionary(data_type: pa.DataType) -> bool:
    if isinstance(data_type, pa.BaseExtensionType):
        return _has_dictionary(data_type.storage_type)
    if pa.types.is_dictionary(data_type):
        return True
    return any(_has_dictionary(data_type.field(index).type) for index in range(data_type.num_fields))


def _check_offsets(batch: pa.RecordBatch) -> None:
    """Arrow uses a file's offsets as they are, so a damaged one would crash the process or give other memory's text."""
    batch.validate()
    for column in batch.columns:
        has_offsets = not (pa.types.is_primitive(column.type) or pa.types.is_decimal(column.type))
        if not has_offsets:
            continue
        # As bytes, the text itself is not read. That is faster, and text that is not UTF-8 costs only its row.
        as_bytes = _with_bytes_for_text(column.type)
        checked = column if as_bytes == column.type else column.view(as_bytes)
        checked.validate(full=True)


def _with_bytes_for_text(data_type: pa.DataType) -> pa.DataType:
    if pa.types.is_struct(data_type):
        return pa.struct([(field.name, _with_bytes_for_text(field.type)) for field in data_type])
    if pa.types.is_list(data_type):
        return pa.list_(_with_bytes_for_text(data_type.value_type))
    if pa.types.is_large_list(data_type):
        return pa.large_list(_with_bytes_for_text(data_type.value_type))
    return next((binary for text, binary in _BYTES_FOR_TEXT.items() if data_type == text), data_type)
