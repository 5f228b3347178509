"""`NAME#N`: exactly N rows, the same in every epoch. If the data has fewer, its rows repeat as evenly as possible."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from rayft.data.shuffle import derive_seed, lazy_order
from rayft.data.sources.base import Chunk, Piece, Record
from rayft.data.sources.files import FileSource
from rayft.errors import InputError


@dataclass(frozen=True)
class ChunkSubset:
    """The rows of a chunk at the given positions."""

    chunk: Chunk
    positions: list[int]

    @property
    def size(self) -> int:
        """The whole chunk is read."""
        return self.chunk.size

    def read(self) -> list[Record]:
        records = self.chunk.read()
        return [records[position] for position in self.positions]

    def __str__(self) -> str:
        return str(self.chunk)


class SampledSource:
    """A source whose sizes are numbers of rows: N = full passes x rows of the files + sampled rows."""

    def __init__(self, name: str, source: FileSource, num_rows: int, seed: int) -> None:
        if not num_rows or not source.num_rows:
            raise InputError(f"{name} has no rows.")
        self.name = name
        self.size = float(num_rows)
        self.notes = source.notes
        self.stamps = source.stamps
        self.files = source.files
        self._source = source
        self._full_passes, num_sampled = divmod(num_rows, source.num_rows)
        permutation = lazy_order(source.num_rows, derive_seed(seed, "sample"))
        self._sampled_rows = np.sort(np.fromiter(islice(permutation, num_sampled), np.int64))

    def pieces(self, seed: int | None) -> Iterator[Piece]:
        for pass_index in range(self._full_passes):
            for chunk, rows in self._one_pass(seed, pass_index):
                yield Piece(chunk=chunk, size=len(rows))
        if len(self._sampled_rows) == 0:
            return
        for chunk, rows in self._one_pass(seed, self._full_passes):
            positions = self._sampled_positions(rows)
            if positions:
                yield Piece(chunk=ChunkSubset(chunk=chunk, positions=positions), size=len(positions))

    def _one_pass(self, seed: int | None, pass_index: int) -> Iterator[tuple[Chunk, range]]:
        pass_seed = None if seed is None else derive_seed(seed, pass_index)
        for piece in self._source.pieces(pass_seed):
            assert piece.rows is not None
            yield piece.chunk, piece.rows

    def _sampled_positions(self, rows: range) -> list[int]:
        """Where the sampled rows are within `rows`, which may have a stride."""
        first, last = np.searchsorted(self._sampled_rows, (rows.start, rows.stop))
        distances = self._sampled_rows[first:last] - rows.start
        on_stride = distances[distances % rows.step == 0]
        return (on_stride // rows.step).tolist()
