"""An epoch is a seeded order of small chunks, grouped in windows whose rows are shuffled together.

Nothing here depends on the hardware, so neither does the order of the rows.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from posixpath import basename
from typing import NamedTuple

from rayft import storage
from rayft.data.examples import Origin
from rayft.data.shuffle import derive_seed, order
from rayft.data.sources.base import Chunk, Piece, Record, Source, interleave

WINDOW_CHUNKS = 64
WINDOW_BYTES = 16 << 20
# Reads from an object store mostly wait.
_READERS = 16
_GOLDEN_RATIO = 0x9E3779B97F4A7C15


class Span(NamedTuple):
    """A window's place: its number in its epoch, and the part of the epoch that it covers."""

    epoch: int
    number: int
    start: float
    end: float


@dataclass(frozen=True)
class Split:
    """One side of `split_dataset_ratio`. A row's side follows from its place alone, so copies of it share it."""

    ratio: float
    seed: int
    held_out: bool

    def holds(self, record: Record) -> bool:
        origin, value = record
        # The prepared examples of one conversation stay together.
        if isinstance(value, dict) and "input_ids" in value and type(value.get("line")) is int:
            origin = Origin(str(value.get("source")), value["line"])
        # Steps of the golden ratio spread evenly, so even a small file's split is close to exact.
        point = (_phase(self.seed, origin.source, origin.offset) + origin.line * _GOLDEN_RATIO) % 2**64
        return (point < self.ratio * 2**64) == self.held_out


@lru_cache(maxsize=256)
def _phase(seed: int, source: str, offset: int) -> int:
    return derive_seed(seed, "split", basename(storage.split_query(source)[0]), offset)


@dataclass(frozen=True)
class Window:
    """A tokenizer's unit of work."""

    span: Span
    chunks: list[Chunk]
    shuffle_seed: int | None
    split: Split | None

    def read(self) -> list[Record]:
        with ThreadPoolExecutor(_READERS) as readers:
            records = [record for chunk in readers.map(lambda chunk: chunk.read(), self.chunks) for record in chunk]
        if self.split:
            records = [record for record in records if self.split.holds(record)]
        return records if self.shuffle_seed is None else [records[i] for i in order(len(records), self.shuffle_seed)]


@dataclass(frozen=True)
class Corpus:
    """The training data or the validation data."""

    sources: Sequence[Source]
    seed: int
    shuffle: bool
    split: Split | None = None
    window_chunks: int = WINDOW_CHUNKS

    def windows(self, epoch: int) -> Iterator[Window]:
        total = sum(source.size for source in self.sources)
        chunks: list[Chunk] = []
        number, size, start, done = 0, 0, 0.0, 0.0

        def window(end: float) -> Window:
            seed = derive_seed(self.seed, "rows", epoch, number) if self.shuffle else None
            return Window(Span(epoch, number, start, end), chunks, seed, self.split)

        for piece in self._pieces(epoch):
            if len(chunks) == self.window_chunks or size >= WINDOW_BYTES:
                yield window(end := min(1.0, done / total))
                chunks, number, size, start = [], number + 1, 0, end
            chunks.append(piece.chunk)
            size += piece.chunk.size
            done += piece.size
        yield window(1.0)

    def _pieces(self, epoch: int) -> Iterator[Piece]:
        if not self.shuffle:
            return (piece for source in self.sources for piece in source.pieces(None))
        seeds = (derive_seed(self.seed, "chunks", epoch, index) for index in range(len(self.sources)))
        return interleave((source.pieces(seed), source.size) for source, seed in zip(self.sources, seeds, strict=True))
