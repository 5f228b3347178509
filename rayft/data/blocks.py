"""The Arrow tables that pass through Ray Data: one row for each window going in, one for each data row coming out."""

from __future__ import annotations

import os
import pickle
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from rayft.data.examples import Example, ImageFile, Images, Sequence
from rayft.data.parsing import valid_unicode
from rayft.data.rows import Origin, Reject, Row, RowKind
from rayft.data.split import Split
from rayft.data.windows import Span, Window
from rayft.errors import InputError

# Ray Data's target_max_block_size, which is one setting for both directions. A reader's output is held back until it is
# larger than this, and a tokenizer's output is cut into blocks of this size. So the table of a window is padded to it:
# then every window moves on at once, and its rows usually come back in one block.
BLOCK_BYTES = 1 << 20

WINDOW_SCHEMA = pa.schema(
    {
        "span": pa.struct({"epoch": pa.int64(), "number": pa.int64(), "start": pa.float64(), "end": pa.float64()}),
        "shuffle_seed": pa.uint64(),
        "split": pa.struct({"ratio": pa.float64(), "seed": pa.int64(), "held_out": pa.bool_(), "by_place": pa.bool_()}),
        # Pickled, since each kind of source has its own class of chunk, which knows how to read itself.
        "chunks": pa.large_binary(),
        "padding": pa.binary(),
    }
)

_IMAGE = pa.struct(
    {
        "name": pa.string(),
        # One of these two is null.
        "location": pa.binary(),
        "content": pa.large_binary(),
        "digest": pa.binary(),
        "size": pa.list_(pa.int64()),
        "start": pa.int64(),
        "stop": pa.int64(),
    }
)
_IMAGES = pa.list_(pa.list_(_IMAGE))

ROW_SCHEMA = pa.schema(
    {
        # Bytes, since a file's name need not be valid UTF-8.
        "source": pa.binary(),
        "line": pa.int64(),
        "offset": pa.int64(),
        "entry": pa.int64(),
        "chunk_bytes": pa.int64(),
        "chunk_lines": pa.int64(),
        # By example, by sequence and by token.
        "input_ids": pa.list_(pa.list_(pa.large_list(pa.int32()))),
        "loss_mask": pa.list_(pa.list_(pa.large_list(pa.bool_()))),
        # For the few rows that have weights: those of all their tokens, as float32.
        "weights": pa.large_binary(),
        # For the rows that have an example which is not good: a byte for each example, which is 1 if it is.
        "is_good": pa.binary(),
        # For the rows that have images: by sequence, and by image.
        "images": _IMAGES,
        "content_hash": pa.int64(),
        "reject_reason": pa.string(),
        "reject_detail": pa.string(),
        "kind": pa.string(),
        "format": pa.string(),
        "truncated": pa.bool_(),
        # How many data rows this row's window has. Ray may split and join blocks, so this tells where a window ends.
        # Ray drops empty blocks, so a window with no rows sends one placeholder, which has 0 here.
        "window_rows": pa.int64(),
        # In a placeholder: why the window could not be read.
        "error": pa.string(),
    }
)


def window_to_table(window: Window) -> pa.Table:
    chunks = pickle.dumps(window.chunks, pickle.HIGHEST_PROTOCOL)
    values = {
        "span": window.span._asdict(),
        "shuffle_seed": window.shuffle_seed,
        "split": asdict(window.split) if window.split else None,
        "chunks": chunks,
        "padding": bytes(max(0, BLOCK_BYTES - len(chunks))),
    }
    return pa.Table.from_pylist([values], WINDOW_SCHEMA)


def table_to_window(table: pa.Table) -> Window:
    [values] = table.drop_columns("padding").to_pylist()
    return Window(
        span=Span(**values["span"]),
        chunks=pickle.loads(values["chunks"]),
        shuffle_seed=values["shuffle_seed"],
        split=Split(**values["split"]) if values["split"] else None,
    )


def rows_to_table(rows: list[Row]) -> pa.Table:
    """All rows of one window."""
    if not rows:
        return pa.Table.from_pylist([{"window_rows": 0}], ROW_SCHEMA)
    examples = [example for row in rows for example in row.examples]
    sequences = [sequence for example in examples for sequence in example.sequences]
    row_offsets = _offsets([len(row.examples) for row in rows])
    example_offsets = _offsets([len(example.sequences) for example in examples])
    sequence_offsets = _offsets([len(sequence.input_ids) for sequence in sequences])

    def nest(arrays: list[np.ndarray], dtype: type) -> pa.Array:
        flat: np.ndarray = np.concatenate(arrays, dtype=dtype, casting="unsafe") if arrays else np.zeros(0, dtype)
        by_sequence = pa.LargeListArray.from_arrays(sequence_offsets, flat)
        by_example = pa.ListArray.from_arrays(example_offsets, by_sequence)
        return pa.ListArray.from_arrays(row_offsets, by_example)

    has_weights = any(sequence.loss_mask.dtype != bool for sequence in sequences)
    has_bad = not all(example.is_good for example in examples)
    has_images = any(sequence.images for sequence in sequences)
    source_bytes = {source: os.fsencode(source) for source in {row.origin.source for row in rows}}
    columns = {
        "source": [source_bytes[row.origin.source] for row in rows],
        "line": [row.origin.line for row in rows],
        "offset": [row.origin.offset for row in rows],
        "entry": [row.origin.entry for row in rows],
        "chunk_bytes": [row.origin.chunk_bytes for row in rows],
        "chunk_lines": [row.origin.chunk_lines for row in rows],
        "input_ids": nest([sequence.input_ids for sequence in sequences], np.int32),
        "loss_mask": nest([sequence.loss_mask for sequence in sequences], np.bool_),
        "weights": [_weights_of(row) for row in rows] if has_weights else pa.nulls(len(rows), pa.large_binary()),
        "is_good": [_goodness_of(row) for row in rows] if has_bad else pa.nulls(len(rows), pa.binary()),
        "images": [_images_of(row) for row in rows] if has_images else pa.nulls(len(rows), _IMAGES),
        "content_hash": [row.content_hash for row in rows],
        "reject_reason": [row.reject.reason if row.reject else None for row in rows],
        "reject_detail": [row.reject.detail if row.reject else None for row in rows],
        "kind": [row.kind for row in rows],
        "format": [row.format for row in rows],
        "truncated": [row.truncated for row in rows],
        "window_rows": np.full(len(rows), len(rows)),
        "error": pa.nulls(len(rows), pa.string()),
    }
    return pa.table(columns, schema=ROW_SCHEMA)


def _weights_of(row: Row) -> bytes | None:
    masks = [sequence.loss_mask for example in row.examples for sequence in example.sequences]
    return np.concatenate(masks).tobytes() if any(mask.dtype != bool for mask in masks) else None


def _goodness_of(row: Row) -> bytes | None:
    is_good = [example.is_good for example in row.examples]
    return None if all(is_good) else bytes(is_good)


def _images_of(row: Row) -> list[list[dict[str, Any]]] | None:
    by_sequence = [sequence.images for example in row.examples for sequence in example.sequences]
    if not any(by_sequence):
        return None
    return [list(map(_image_values, images.files, images.spans)) if images else [] for images in by_sequence]


def _image_values(file: ImageFile, span: range) -> dict[str, Any]:
    source = {"content": file.source} if isinstance(file.source, bytes) else {"location": os.fsencode(file.source)}
    return {
        "name": file.name,
        "digest": file.digest,
        "size": file.size,
        "start": span.start,
        "stop": span.stop,
    } | source


def _set_images(row: Row, by_sequence: list[list[dict[str, Any]]]) -> None:
    stored = iter(by_sequence)
    for example in row.examples:
        example.sequences = tuple(sequence._replace(images=_as_images(next(stored))) for sequence in example.sequences)


def _as_images(stored: list[dict[str, Any]]) -> Images | None:
    files = []
    for values in stored:
        source = values["content"] or os.fsdecode(values["location"])
        files.append(ImageFile(name=values["name"], source=source, digest=values["digest"], size=tuple(values["size"])))
    spans = tuple(range(values["start"], values["stop"]) for values in stored)
    return Images(files=tuple(files), spans=spans) if files else None


def _set_goodness(row: Row, stored: bytes) -> None:
    for example, is_good in zip(row.examples, stored, strict=True):
        example.is_good = bool(is_good)


def _set_weights(row: Row, stored: bytes) -> None:
    weights = np.frombuffer(stored, np.float32).copy()
    for example in row.examples:
        sequences = []
        for input_ids, loss_mask, _ in example.sequences:
            own, weights = np.split(weights, [len(input_ids)])
            sequences.append(Sequence(input_ids, loss_mask if np.array_equal(own, loss_mask) else own))
        example.sequences = tuple(sequences)


def error_to_table(message: str) -> pa.Table:
    """In place of the rows of a window that could not be read."""
    return pa.Table.from_pylist([{"window_rows": 0, "error": valid_unicode(message)}], ROW_SCHEMA)


def whole_windows(blocks: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Regroups blocks into one table for each window, which is yielded as soon as its last row has come."""
    pending = ROW_SCHEMA.empty_table()
    for block in blocks:
        if not len(block):
            continue  # An empty block may have no columns.
        pending = pa.concat_tables([pending, block]) if len(pending) else block
        while len(pending):
            size = max(1, pending["window_rows"][0].as_py())
            if len(pending) < size:
                break
            yield pending.slice(0, size)
            pending = pending.slice(size)


def table_to_rows(table: pa.Table) -> list[Row]:
    """The rows of one whole window. Raises `InputError` if the window could not be read."""
    error = table["error"][0].as_py()
    if error is not None:
        raise InputError(error)
    if table["window_rows"][0].as_py() == 0:
        return []
    sources = _convert_distinct(table["source"], os.fsdecode)
    origins = map(Origin, sources, *(_to_list(table[name]) for name in Origin._fields[1:]))
    kinds = _convert_distinct(table["kind"], RowKind)
    formats = _convert_distinct(table["format"], str)
    rejects = [None] * len(table)
    # By column, and in the order of Row's fields: one process does this for every row of the data.
    flags = (_to_list(table["truncated"]), _to_list(table["content_hash"]))
    rows = list(map(Row, origins, _examples_by_row(table), rejects, kinds, formats, *flags))
    for index, weights in _filled_cells(table, "weights"):
        _set_weights(rows[index], weights)
    for index, is_good in _filled_cells(table, "is_good"):
        _set_goodness(rows[index], is_good)
    for index, images in _filled_cells(table, "images"):
        _set_images(rows[index], images)
    details = table["reject_detail"]
    for index, reason in _filled_cells(table, "reject_reason"):
        row = rows[index]
        row.reject = Reject(origin=row.origin, reason=reason, detail=details[index].as_py())
    return rows


def _filled_cells(table: pa.Table, name: str) -> Iterator[tuple[int, Any]]:
    """The index and the value of each, for a column that few rows fill."""
    # Held-out rows that an earlier version has stored lack these.
    if name in ("is_good", "images") and name not in table.column_names:
        return
    column = table[name]
    for index in np.flatnonzero(column.is_valid().to_numpy()).tolist():
        yield index, column[index].as_py()


def _examples_by_row(table: pa.Table) -> list[list[Example]]:
    by_row = table["input_ids"].combine_chunks()
    by_example = by_row.flatten()
    by_sequence = by_example.flatten()
    # A copy, since a view would keep the whole block in Ray's object store, and be read-only.
    input_ids = by_sequence.flatten().to_numpy().copy()
    loss_mask = table["loss_mask"].combine_chunks().flatten().flatten().flatten().to_numpy(zero_copy_only=False)
    sequences = [Sequence(input_ids[start:end], loss_mask[start:end]) for start, end in _bounds(by_sequence)]
    if len(sequences) == len(by_example):
        examples = list(map(Example, sequences))  # The usual case, which needs no slices.
    else:
        examples = [Example(*sequences[start:end]) for start, end in _bounds(by_example)]
    return [examples[start:end] for start, end in _bounds(by_row)]


def _offsets(lengths: list[int]) -> np.ndarray:
    return np.cumsum([0, *lengths])


def _bounds(lists: pa.Array) -> Iterator[tuple[int, int]]:
    """Where each list starts and ends in `lists.flatten()`."""
    offsets = lists.offsets.to_numpy()
    return pairwise((offsets - offsets[0]).tolist())


def _to_list(column: pa.Array | pa.ChunkedArray) -> list[Any]:
    """Through numpy, which is many times as fast as `to_pylist`."""
    return column.to_numpy(zero_copy_only=False).tolist()


def _convert_distinct(column: pa.ChunkedArray, convert: Callable[[Any], Any]) -> list[Any]:
    """For a column with few distinct values: each is converted once, and the rows share the result."""
    encoded = column.combine_chunks().dictionary_encode(null_encoding="encode")
    distinct = [None if value is None else convert(value) for value in encoded.dictionary.to_pylist()]
    return [distinct[index] for index in _to_list(encoded.indices)]
