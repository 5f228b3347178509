"""A `ray.data.Dataset` from the calling program."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator
from typing import Any

from rayft.data.examples import Origin
from rayft.data.prepared import Stamp
from rayft.data.sources.base import CHUNK_BYTES, File, InMemoryChunk, Piece, Record, shuffle_stream, stream_note
from rayft.data.sources.tables import table_rows
from rayft.errors import InputError

_BATCH_ROWS = 512


class CallerDataset:
    """A source whose sizes are numbers of rows."""

    name = "the Dataset"

    def __init__(self, dataset: Any, needs_size: bool) -> None:
        if not (hasattr(dataset, "iter_batches") and hasattr(dataset, "context")):
            raise InputError(
                f"dataset must be a ray.data.Dataset, not a {type(dataset).__name__}. "
                "Put paths in Config.dataset, or convert it, as with ray.data.from_items."
            )
        # A shallow copy would share the caller's context. A deep one copies that and the plan, but no stored blocks.
        self.dataset = copy.deepcopy(dataset)
        self.dataset.context.execution_options.preserve_order = True
        # An unknown size is infinite, so progress through the epoch stays at 0 until the rows end.
        self.size = float(self.dataset.count()) if needs_size else math.inf
        if not self.size:
            raise InputError("The Dataset has no rows.")
        self.notes = [stream_note("A Dataset")]
        self.stamps: set[Stamp] = set()
        self.files: list[File] = []

    def pieces(self, seed: int | None) -> Iterator[Piece]:
        if seed is None:
            return self._pieces_in_order()
        return shuffle_stream(self._pieces_in_order(), seed)

    def _pieces_in_order(self) -> Iterator[Piece]:
        """Chunks are cut by the length of the rows' text, since the Dataset's blocks depend on the cluster."""
        records = []
        text_size = 0
        for number, row in enumerate(self._rows(), start=1):
            records.append(Record(origin=Origin(source="dataset", line=number), value=row))
            text_size += len(str(row))
            if text_size >= CHUNK_BYTES:
                yield Piece(chunk=InMemoryChunk(records=records, size=text_size), size=len(records))
                records = []
                text_size = 0
        if records:
            yield Piece(chunk=InMemoryChunk(records=records, size=text_size), size=len(records))

    def _rows(self) -> Iterator[dict[str, Any]]:
        for batch in self.dataset.iter_batches(batch_size=_BATCH_ROWS, batch_format="pyarrow"):
            yield from table_rows(batch)
