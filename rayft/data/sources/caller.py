"""A `ray.data.Dataset` from the calling program."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from rayft.data.examples import Origin
from rayft.data.prepared import Stamp
from rayft.data.sources.base import CHUNK_BYTES, File, Piece, ReadChunk, Record, shuffle_stream, stream_note
from rayft.data.sources.tables import table_rows
from rayft.errors import InputError

_BATCH_ROWS = 512


class CallerDataset:
    name = "the Dataset"

    def __init__(self, dataset: Any, needs_size: bool) -> None:
        if not (hasattr(dataset, "iter_batches") and hasattr(dataset, "context")):
            cure = "Put paths in Config.dataset, or convert it, as with ray.data.from_items."
            raise InputError(f"dataset must be a ray.data.Dataset, not a {type(dataset).__name__}. {cure}")
        # A copy with a context of its own, so that the caller's is left as it was.
        self.dataset = type(dataset).copy(dataset, _deep_copy=True)
        self.dataset.context.execution_options.preserve_order = True
        # Sizes are in rows, so one that is unknown makes every row a share of nothing.
        self.size = float(self.dataset.count()) if needs_size else math.inf
        if not self.size:
            raise InputError("The Dataset has no rows.")
        self.notes = [stream_note("A Dataset")]
        self.stamps: set[Stamp] = set()
        self.files: list[File] = []

    def pieces(self, seed: int | None) -> Iterator[Piece]:
        return self._in_order() if seed is None else shuffle_stream(self._in_order(), seed)

    def _in_order(self) -> Iterator[Piece]:
        """Chunks are cut by the rows' own text, since the Dataset's blocks depend on the cluster."""
        batches = self.dataset.iter_batches(batch_size=_BATCH_ROWS, batch_format="pyarrow")
        records, size = [], 0
        for number, row in enumerate((row for batch in batches for row in table_rows(batch)), 1):
            records.append(Record(Origin("dataset", number), row))
            if (size := size + len(str(row))) >= CHUNK_BYTES:
                yield Piece(ReadChunk(records, size), len(records))
                records, size = [], 0
        if records:
            yield Piece(ReadChunk(records, size), len(records))
