"""A data set of the calling program: one of Ray Data, or a `Dataset` or `IterableDataset` of Hugging Face."""

from __future__ import annotations

import copy
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from PIL.Image import Image

from rayft.data.images.decoding import as_png
from rayft.data.prepared import Stamp
from rayft.data.rows import Origin
from rayft.data.shuffle import lazy_order
from rayft.data.sources.base import (
    CHUNK_BYTES,
    File,
    InMemoryChunk,
    Piece,
    Record,
    Source,
    group_records,
    shuffle_stream,
    stream_note,
)
from rayft.data.sources.cells import table_rows, without_null_fields
from rayft.errors import InputError

_BATCH_ROWS = 512
_SIZE_SAMPLE_ROWS = 32
# A guess, for a data set whose rows have not been seen yet.
_ROWS_IN_A_CHUNK = 32
_NAME = "the Dataset"


def open_caller_dataset(dataset: Any, needs_size: bool, version: int) -> Source:
    # A caller who has such a data set has imported the library.
    library = sys.modules.get("datasets")
    if library and isinstance(dataset, library.Dataset):
        return _IndexedDataset(dataset)
    if library and isinstance(dataset, library.IterableDataset):
        dataset = dataset.with_format(None)
        size = sum(1 for _ in dataset) if needs_size else math.inf
        return _StreamedDataset(partial(map, without_null_fields, dataset), size, version)
    if library and isinstance(dataset, library.DatasetDict | library.IterableDatasetDict):
        raise InputError(f"dataset has the splits {', '.join(map(str, dataset))}. Give one, as in dataset['train'].")
    if not (hasattr(dataset, "iter_batches") and hasattr(dataset, "context")):
        raise InputError(
            f"dataset must be a ray.data.Dataset, or a Dataset or IterableDataset of Hugging Face, not a "
            f"{type(dataset).__name__}. Put paths in Config.dataset, or convert it, as with ray.data.from_items."
        )
    # A shallow copy would share the caller's context. A deep one copies that and the plan, but no stored blocks.
    dataset = copy.deepcopy(dataset)
    dataset.context.execution_options.preserve_order = True
    return _StreamedDataset(partial(_rows_of_ray, dataset), dataset.count() if needs_size else math.inf, version)


def _rows_of_ray(dataset: Any) -> Iterator[dict[str, Any]]:
    for batch in dataset.iter_batches(batch_size=_BATCH_ROWS, batch_format="pyarrow"):
        yield from table_rows(batch)


def _records(rows: Iterable[Any], first_number: int = 1) -> Iterator[Record]:
    for number, row in enumerate(rows, start=first_number):
        value = {name: _with_image_files(cell) for name, cell in row.items()} if isinstance(row, dict) else row
        yield Record(origin=Origin(source="dataset", line=number), value=value)


def _with_image_files(cell: Any) -> Any:
    """A Dataset may give its images decoded."""
    if isinstance(cell, Image):
        return as_png(cell)
    if isinstance(cell, list) and cell and isinstance(cell[0], Image):
        return [_with_image_files(item) for item in cell]
    return cell


class _StreamedDataset:
    """A source whose sizes are numbers of rows. An unknown size is infinite, so progress stays at 0 until the end."""

    name = _NAME

    def __init__(self, rows: Callable[[], Iterator[Any]], size: float, version: int) -> None:
        if not size:
            raise InputError("The Dataset has no rows.")
        self._rows = rows
        self._version = version
        self.size = float(size)
        self.num_chunks = size / _ROWS_IN_A_CHUNK
        self.notes = [stream_note("A Dataset")]
        self.stamps: set[Stamp] = set()
        self.files: list[File] = []

    def pieces(self, seed: int | None) -> Iterator[Piece]:
        """Chunks are cut by the length of the rows' text, since the Dataset's blocks depend on the cluster."""
        chunks = group_records(_records(self._rows()), CHUNK_BYTES)
        pieces = (Piece(chunk=chunk, size=len(chunk.records)) for chunk in chunks)
        return pieces if seed is None else shuffle_stream(pieces, seed, self._version)


class _IndexedDataset:
    """A source whose sizes are numbers of rows. It has random access, and so is shuffled as a whole."""

    name = _NAME

    def __init__(self, dataset: Any) -> None:
        if not len(dataset):
            raise InputError("The Dataset has no rows.")
        # A transform changes what the rows say. Any other format only changes their types.
        self._has_transform = dataset.format["type"] == "custom"
        self._dataset = dataset if self._has_transform else dataset.with_format("arrow")
        sample = self._rows(0, _SIZE_SAMPLE_ROWS)
        self._chunk_rows = max(1, CHUNK_BYTES * len(sample) // len(str(sample)))
        self.size = float(len(dataset))
        self.num_chunks = math.ceil(len(dataset) / self._chunk_rows)
        self.notes: list[str] = []
        self.stamps: set[Stamp] = set()
        self.files: list[File] = []

    def pieces(self, seed: int | None) -> Iterator[Piece]:
        for index in range(self.num_chunks) if seed is None else lazy_order(self.num_chunks, seed):
            start = index * self._chunk_rows
            rows = self._rows(start, start + self._chunk_rows)
            chunk = InMemoryChunk(records=list(_records(rows, start + 1)), size=len(str(rows)))
            yield Piece(chunk=chunk, size=len(rows))

    def _rows(self, start: int, stop: int) -> list[dict[str, Any]]:
        batch = self._dataset[start:stop]
        if not self._has_transform:
            return table_rows(batch)
        rows = zip(*batch.values(), strict=True)
        return [without_null_fields(dict(zip(batch, cells, strict=True))) for cells in rows]
