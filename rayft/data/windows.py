"""An epoch is a seeded order of small chunks, grouped in windows whose rows are shuffled together.

Nothing here depends on the hardware, so neither does the order of the rows.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

from rayft.data.shuffle import derive_seed, fraction, order
from rayft.data.sources.base import Chunk, Piece, Record, Source

WINDOW_CHUNKS = 64
WINDOW_BYTES = 4 << 20
# Reads from an object store mostly wait.
_READERS = 16


class Span(NamedTuple):
    """A window's place: its number in its epoch, and the part of the epoch that it covers."""

    epoch: int
    number: int
    start: float
    end: float


@dataclass(frozen=True)
class Window:
    """A tokenizer's unit of work. Each chunk comes with the seed that splits its rows."""

    span: Span
    chunks: list[tuple[Chunk, int]]
    shuffle_seed: int | None
    split_ratio: float
    held_out: bool

    def read(self) -> list[Record]:
        with ThreadPoolExecutor(_READERS) as readers:
            chunks = readers.map(lambda item: self._own_side(item[0].read(), item[1]), self.chunks)
            records = [record for chunk in chunks for record in chunk]
        return records if self.shuffle_seed is None else [records[i] for i in order(len(records), self.shuffle_seed)]

    def _own_side(self, records: list[Record], seed: int) -> list[Record]:
        if not self.split_ratio:
            return records
        # Each chunk gives its share, rounded up or down at random, so that a small file's split is close to exact.
        count = math.floor(len(records) * self.split_ratio + fraction(seed))
        held = set(order(len(records), seed)[:count])
        return [record for index, record in enumerate(records) if (index in held) == self.held_out]


@dataclass(frozen=True)
class Corpus:
    """The training data or the validation data."""

    sources: Sequence[Source]
    seed: int
    shuffle: bool
    split_ratio: float = 0.0
    held_out: bool = False
    window_chunks: int = WINDOW_CHUNKS

    def windows(self, epoch: int) -> Iterator[Window]:
        total = sum(source.size for source in self.sources)
        chunks: list[tuple[Chunk, int]] = []
        number, size, start, done = 0, 0, 0.0, 0.0

        def window(end: float) -> Window:
            seed = derive_seed(self.seed, "rows", epoch, number) if self.shuffle else None
            return Window(Span(epoch, number, start, end), chunks, seed, self.split_ratio, self.held_out)

        for _, piece in self._pieces(epoch):
            if len(chunks) == self.window_chunks or size >= WINDOW_BYTES:
                yield window(end := done / total)
                chunks, number, size, start = [], number + 1, 0, end
            # The split ignores the source's position, so a file that is listed twice holds out the same rows twice.
            chunks.append((piece.chunk, derive_seed(self.seed, "split", piece.number) if self.split_ratio else 0))
            size += piece.chunk.size
            done += piece.size
        yield window(1.0)

    def _pieces(self, epoch: int) -> Iterator[tuple[float, Piece]]:
        """Shuffled sources advance together, so that they mix through the whole epoch."""
        if not self.shuffle:
            return (item for source in self.sources for item in _timed(source, None))
        streams = [_timed(source, derive_seed(self.seed, "chunks", epoch, i)) for i, source in enumerate(self.sources)]
        return heapq.merge(*streams, key=lambda item: item[0])


def _timed(source: Source, seed: int | None) -> Iterator[tuple[float, Piece]]:
    """Each piece with the share of its source that lies before its middle."""
    done, total = 0.0, source.size
    for piece in source.pieces(seed):
        yield (done + piece.size / 2) / total, piece
        done += piece.size
