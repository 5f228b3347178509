"""What every kind of data has in common: it comes in chunks, which any node can read."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import count, islice
from operator import itemgetter
from typing import Any, NamedTuple, Protocol

from rayft.data.examples import Origin
from rayft.data.prepared import Stamp
from rayft.data.shuffle import derive_seed, order

MIB = 1 << 20
CHUNK_BYTES = 16 << 10
# Data without random access is shuffled in a buffer of this many chunks.
SHUFFLE_BUFFER_CHUNKS = 1024


class Record(NamedTuple):
    """A row as it was read. The value is JSON text as bytes, fields as a dict, a `Document`, or a `BadRow`."""

    origin: Origin
    value: Any


class Chunk(Protocol):
    """Some rows of a source. It is pickled and sent to the node that reads it."""

    @property
    def size(self) -> int:
        """About how many bytes of text it holds."""

    def read(self) -> list[Record]: ...


class Piece(NamedTuple):
    """A chunk, and how it relates to its source."""

    chunk: Chunk
    # The part of `Source.size` that this chunk stands for. It measures progress through an epoch.
    size: float
    # The indices of the chunk's rows, if the rows were counted.
    rows: range | None = None


class Source(Protocol):
    """One entry of `dataset`."""

    @property
    def name(self) -> str: ...

    @property
    def size(self) -> float:
        """The sum of its pieces' sizes. Each source picks its own unit: bytes or rows."""

    @property
    def notes(self) -> list[str]:
        """What the user should know about how it is read."""

    @property
    def stamps(self) -> set[Stamp]:
        """The tokenizers and chat templates that its prepared files were made for."""

    @property
    def files(self) -> list[File]: ...

    def pieces(self, seed: int | None) -> Iterator[Piece]:
        """Every row once: shuffled by `seed`, or in the order of the files if that is None."""


@dataclass(frozen=True)
class File:
    # As the user would know it.
    name: str
    # An absolute path or a URI, by which any node finds it.
    location: str
    size: int


@dataclass(frozen=True)
class InMemoryChunk:
    """Rows of a stream. They travel inside the chunk, because no other reader can seek to them."""

    records: list[Record]
    size: int

    def read(self) -> list[Record]:
        return self.records

    def __str__(self) -> str:
        origin = self.records[0].origin
        return f"{origin.source}, from row {origin.line}"


def interleave(streams: Iterable[tuple[Iterator[Piece], float]]) -> Iterator[Piece]:
    """Merges streams, each given with its total size, so that they advance together and end together."""
    by_progress = [_with_progress(pieces, total_size) for pieces, total_size in streams]
    return (piece for _, piece in heapq.merge(*by_progress, key=itemgetter(0)))


def _with_progress(pieces: Iterator[Piece], total_size: float) -> Iterator[tuple[float, Piece]]:
    """progress = (size of the earlier pieces + half of this piece's size) / total size."""
    size_before = 0.0
    for piece in pieces:
        yield (size_before + piece.size / 2) / total_size, piece
        size_before += piece.size


def shuffle_stream(pieces: Iterator[Piece], seed: int) -> Iterator[Piece]:
    """Fills the shuffle buffer, yields it in a seeded order, and repeats."""
    for buffer_index in count():
        buffer = list(islice(pieces, SHUFFLE_BUFFER_CHUNKS))
        if not buffer:
            return
        for index in order(len(buffer), derive_seed(seed, buffer_index)):
            yield buffer[index]


def stream_note(name: str) -> str:
    buffer_mib = SHUFFLE_BUFFER_CHUNKS * CHUNK_BYTES // MIB
    return f"{name} is read in order: rows are shuffled within {buffer_mib} MiB, and a resumed run skips to its place."
