"""An epoch is a seeded order of small chunks, grouped into windows whose rows are shuffled together.

Nothing here depends on the hardware, so neither does the order of the rows.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from posixpath import basename
from typing import NamedTuple

from rayft import storage
from rayft.data.examples import Origin
from rayft.data.shuffle import derive_seed, order
from rayft.data.sources.base import Chunk, Piece, Record, Source, interleave

WINDOW_CHUNKS = 64
WINDOW_BYTES = 16 << 20
# Reads from an object store mostly wait.
_READER_THREADS = 16
# 2^64 / the golden ratio.
_GOLDEN_STEP = 0x9E3779B97F4A7C15


class Span(NamedTuple):
    """Where a window is: its epoch, its number in that epoch, and the fractions of the epoch at its start and end."""

    epoch: int
    number: int
    start: float
    end: float


@dataclass(frozen=True)
class Split:
    """The training side or the held-out side of `split_dataset_ratio`.

    A row's side follows from its origin alone, so copies of a row are on the same side.
    """

    ratio: float
    seed: int
    held_out: bool

    def holds(self, record: Record) -> bool:
        """A row is held out if (chunk's phase + line / golden ratio) mod 1 < ratio.

        Steps of the golden ratio spread evenly, so even a small file's split is close to exact.
        """
        origin = _raw_origin(record)
        phase = _chunk_phase(self.seed, origin.source, origin.offset)
        point = (phase + origin.line * _GOLDEN_STEP) % 2**64
        is_held_out = point < self.ratio * 2**64
        return is_held_out == self.held_out


def _raw_origin(record: Record) -> Origin:
    """A prepared example names the row that it was made from, so the examples of one conversation stay together."""
    value = record.value
    if isinstance(value, dict) and "input_ids" in value and type(value.get("line")) is int:
        return Origin(source=str(value.get("source")), line=value["line"])
    return record.origin


@lru_cache(maxsize=256)
def _chunk_phase(seed: int, source: str, offset: int) -> int:
    """Only the file's base name counts, so the split stays the same if the data moves."""
    path, _ = storage.split_query(source)
    return derive_seed(seed, "split", basename(path), offset)


@dataclass(frozen=True)
class Window:
    """A tokenizer actor's unit of work."""

    span: Span
    chunks: list[Chunk]
    shuffle_seed: int | None
    split: Split | None

    def read(self) -> list[Record]:
        with ThreadPoolExecutor(_READER_THREADS) as threads:
            records_by_chunk = threads.map(lambda chunk: chunk.read(), self.chunks)
            records = list(chain.from_iterable(records_by_chunk))
        if self.split:
            records = [record for record in records if self.split.holds(record)]
        if self.shuffle_seed is None:
            return records
        return [records[index] for index in order(len(records), self.shuffle_seed)]


@dataclass(frozen=True)
class Corpus:
    """The training data or the validation data."""

    sources: Sequence[Source]
    seed: int
    shuffle: bool
    split: Split | None = None
    window_chunks: int = WINDOW_CHUNKS

    def windows(self, epoch: int) -> Iterator[Window]:
        total_size = sum(source.size for source in self.sources)
        size_so_far = 0.0
        number = 0
        start = 0.0
        chunks: list[Chunk] = []
        window_bytes = 0
        for piece in self._pieces(epoch):
            # A full window waits for the next piece, because the last window must end at exactly 1.
            if len(chunks) == self.window_chunks or window_bytes >= WINDOW_BYTES:
                end = min(1.0, size_so_far / total_size)
                yield self._window(Span(epoch=epoch, number=number, start=start, end=end), chunks)
                number += 1
                start = end
                chunks = []
                window_bytes = 0
            chunks.append(piece.chunk)
            window_bytes += piece.chunk.size
            size_so_far += piece.size
        yield self._window(Span(epoch=epoch, number=number, start=start, end=1.0), chunks)

    def _window(self, span: Span, chunks: list[Chunk]) -> Window:
        shuffle_seed = derive_seed(self.seed, "rows", span.epoch, span.number) if self.shuffle else None
        return Window(span=span, chunks=chunks, shuffle_seed=shuffle_seed, split=self.split)

    def _pieces(self, epoch: int) -> Iterator[Piece]:
        if not self.shuffle:
            return chain.from_iterable(source.pieces(None) for source in self.sources)
        streams = []
        for index, source in enumerate(self.sources):
            seed = derive_seed(self.seed, "chunks", epoch, index)
            streams.append((source.pieces(seed), source.size))
        return interleave(streams)
