"""An epoch is a seeded order of small chunks, grouped into windows whose rows are shuffled together.

Nothing here depends on the hardware, so neither does the order of the rows.
"""

from __future__ import annotations

import gc
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from rayft import storage
from rayft.data.mixing import pieces_of_epoch, spread
from rayft.data.shuffle import derive_seed, order
from rayft.data.sources.base import Chunk, ChunkView, InMemoryChunk, Piece, Record, Source, interleave
from rayft.data.sources.remote import RemoteChunk
from rayft.data.split import Split

WINDOW_CHUNKS = 64
WINDOW_BYTES = 16 << 20
# Reads from an object store mostly wait.
_READER_THREADS = 16
# Python's default is 700 new objects between collections.
_GC_THRESHOLD = 30_000
# A small source is cut so that it has about this many parts in each window.
_PARTS_IN_A_WINDOW = 2


class Span(NamedTuple):
    """Where a window is: its epoch, its number in that epoch, and the fractions of the epoch at its start and end."""

    epoch: int
    number: int
    start: float
    end: float

    @property
    def is_last(self) -> bool:
        return self.end >= 1


@dataclass(frozen=True)
class Window:
    """A tokenizer actor's unit of work."""

    span: Span
    chunks: list[Chunk]
    shuffle_seed: int | None
    split: Split | None

    def read(self) -> list[Record]:
        """A split by content is left to the `Encoder`, which parses the rows."""
        if self.remote_chunks:
            return self.fetched().read()
        with ThreadPoolExecutor(_READER_THREADS) as threads:
            records_by_chunk = threads.map(_read_chunk, self.chunks)
            records = list(chain.from_iterable(records_by_chunk))
        if self.split and self.split.by_place:
            records = [record for record in records if self.split.holds_place(record)]
        if self.shuffle_seed is None:
            return records
        return [records[index] for index in order(len(records), self.shuffle_seed)]

    def in_parts(self, parts: int) -> Iterator[Window]:
        """Windows that have the same rows together, in the same order. The first that is used reads for all."""
        if parts == 1:
            yield self
            return
        epoch, number, start, end = self.span
        bounds = [start + (end - start) * part / parts for part in range(parts)] + [end]
        whole = _ReadOnce(self)
        for part in range(parts):
            span = Span(epoch=epoch, number=number * parts + part, start=bounds[part], end=bounds[part + 1])
            yield Window(span=span, chunks=[_Part(whole, part, parts)], shuffle_seed=None, split=self.split)

    @property
    def needs_fetching(self) -> bool:
        """Before it goes to another process."""
        return bool(self.remote_chunks) or any(isinstance(chunk, _Part) for chunk in self.chunks)

    @property
    def remote_chunks(self) -> list[RemoteChunk]:
        """Those that are on an object store."""
        return [chunk for chunk in map(_innermost, self.chunks) if isinstance(chunk, RemoteChunk)]

    def fetched(self) -> Window:
        """The same window, which carries its rows from the stores to any process."""
        if self.needs_fetching and not self.remote_chunks:
            return replace(self, chunks=[InMemoryChunk(chunk.read(), chunk.size) for chunk in self.chunks])
        # Only the waiting is done in threads. Cutting rows out of a block is four times as fast without them.
        remote = self.remote_chunks
        missing = {(chunk.chunk.file, chunk.block or id(chunk)): chunk for chunk in remote if not chunk.is_cached}
        by_file = {chunk.chunk.file: chunk for chunk in remote}
        with ThreadPoolExecutor(_READER_THREADS) as threads:
            list(threads.map(RemoteChunk.fetched, missing.values()))
            chunks = [_change_if_remote(RemoteChunk.fetched, chunk) for chunk in self.chunks]
            list(threads.map(RemoteChunk.check, by_file.values()))
        return replace(self, chunks=chunks)

    def alone(self) -> Window:
        """For a reader that will not want the next windows, and so needs no whole blocks."""
        return replace(self, chunks=[_change_if_remote(RemoteChunk.alone, chunk) for chunk in self.chunks])


class _ReadOnce:
    def __init__(self, window: Window) -> None:
        self.window = window
        self._records: list[Record] | None = None
        self._lock = threading.Lock()

    def records(self) -> list[Record]:
        with self._lock:
            if self._records is None:
                self._records = self.window.read()
            return self._records


@dataclass(frozen=True)
class _Part:
    """A chunk that has one of `parts` equal runs of a window's rows."""

    whole: _ReadOnce
    part: int
    parts: int

    @property
    def size(self) -> int:
        return sum(chunk.size for chunk in self.whole.window.chunks) // self.parts

    def read(self) -> list[Record]:
        records = self.whole.records()
        return records[self.part * len(records) // self.parts : (self.part + 1) * len(records) // self.parts]


def collect_garbage_rarely() -> None:
    """For a process that handles windows. Each is some ten thousand small objects with no cycles.

    Looking for cycles would take a fifth or more of the coordinator's time, and a twentieth of a tokenizer's.
    """
    gc.set_threshold(_GC_THRESHOLD)


def _read_chunk(chunk: Chunk) -> list[Record]:
    """A network file system may fail for a moment, as a store does."""
    return storage.retrying(chunk.read, str(chunk))


def _innermost(chunk: Chunk) -> Chunk:
    return _innermost(chunk.chunk) if isinstance(chunk, ChunkView) else chunk


def _change_if_remote(change: Callable[[RemoteChunk], Chunk], chunk: Any) -> Any:
    if isinstance(chunk, ChunkView):
        return replace(chunk, chunk=_change_if_remote(change, chunk.chunk))
    return change(chunk) if isinstance(chunk, RemoteChunk) else chunk


@dataclass(frozen=True)
class _ChunkOfEntry(ChunkView):
    """A chunk of any source but the first."""

    entry: int

    @property
    def size(self) -> int:
        return self.chunk.size

    def read(self) -> list[Record]:
        return [Record(origin._replace(entry=self.entry), value) for origin, value in self.chunk.read()]


@dataclass(frozen=True)
class Corpus:
    """The training data or the validation data."""

    sources: Sequence[Source]
    seed: int
    shuffle: bool
    split: Split | None = None
    window_chunks: int = WINDOW_CHUNKS
    # How often an epoch goes through each source. None is once.
    passes: Sequence[float] | None = None
    # False in data_version 1.
    spreads: bool = True
    # Each window is cut into this many, since reading images takes far longer than tokenizing text.
    window_parts: int = 1

    @property
    def names(self) -> list[str]:
        """Of the sources. One that is given twice gets a number."""
        names = [source.name for source in self.sources]
        return [f"{name} ({index + 1})" if names.count(name) > 1 else name for index, name in enumerate(names)]

    def passes_over(self, entry: int) -> float:
        return self.passes[entry] if self.passes else 1

    def windows(self, epoch: int) -> Iterator[Window]:
        for window in self._whole_windows(epoch):
            yield from window.in_parts(self.window_parts)

    def _whole_windows(self, epoch: int) -> Iterator[Window]:
        total_size = sum(self._size(entry) for entry in range(len(self.sources)))
        size_so_far = 0.0
        number = 0
        start = 0.0
        chunks: list[Chunk] = []
        whole_chunks = 0.0
        window_bytes = 0
        for piece in self._pieces(epoch):
            # A full window waits for the next piece, because the last window must end at exactly 1.
            if whole_chunks >= self.window_chunks or window_bytes >= WINDOW_BYTES:
                end = min(math.nextafter(1, 0), size_so_far / total_size)
                yield self._window(Span(epoch=epoch, number=number, start=start, end=end), chunks)
                number += 1
                start = end
                chunks = []
                whole_chunks = 0.0
                window_bytes = 0
            chunks.append(piece.chunk)
            whole_chunks += piece.chunks
            window_bytes += piece.chunk.size
            size_so_far += piece.size
        yield self._window(Span(epoch=epoch, number=number, start=start, end=1.0), chunks)

    def _size(self, entry: int) -> float:
        return self.sources[entry].size * self.passes_over(entry)

    def _window(self, span: Span, chunks: list[Chunk]) -> Window:
        shuffle_seed = derive_seed(self.seed, "rows", span.epoch, span.number) if self.shuffle else None
        return Window(span=span, chunks=chunks, shuffle_seed=shuffle_seed, split=self.split)

    def _pieces(self, epoch: int) -> Iterator[Piece]:
        streams = [(self._pieces_of(entry, epoch), self._size(entry)) for entry in range(len(self.sources))]
        if self.shuffle or self.passes:
            return interleave(streams)
        return chain.from_iterable(pieces for pieces, _ in streams)

    def _pieces_of(self, entry: int, epoch: int) -> Iterator[Piece]:
        pieces = pieces_of_epoch(self.sources[entry], epoch, self.passes_over(entry), partial(self._pass_seed, entry))
        if self.shuffle and self.spreads and len(self.sources) > 1:
            pieces = spread(pieces, self._parts_of_a_chunk(entry), derive_seed(self.seed, epoch, entry))
        if not entry:
            return pieces
        return (piece._replace(chunk=_ChunkOfEntry(piece.chunk, entry)) for piece in pieces)

    def _pass_seed(self, entry: int, number: int) -> int | None:
        return derive_seed(self.seed, "chunks", number, entry) if self.shuffle else None

    def _parts_of_a_chunk(self, entry: int) -> int:
        chunks = [source.num_chunks * self.passes_over(index) for index, source in enumerate(self.sources)]
        windows = sum(chunks) / self.window_chunks
        return math.ceil(_PARTS_IN_A_WINDOW * windows / max(1, chunks[entry])) if windows > 1 else 1
