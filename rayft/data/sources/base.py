"""What every kind of data has in common: it comes in chunks, which any node can read."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import count, islice
from typing import Any, NamedTuple, Protocol

from rayft.data.examples import Origin
from rayft.data.prepared import Stamp
from rayft.data.shuffle import derive_seed, order

CHUNK_BYTES = 16 << 10
# Data that cannot be read at random is shuffled in stretches of this many chunks.
STREAM_CHUNKS = 1024


class Record(NamedTuple):
    """A row as it was read: JSON text as bytes, fields as a dict, a `Document`, or a `BadRow`."""

    origin: Origin
    value: Any


class Chunk(Protocol):
    @property
    def size(self) -> int:
        """About how many bytes of text it holds."""

    def read(self) -> list[Record]: ...


class Piece(NamedTuple):
    """A chunk, how much of its source it is, and which of the source's rows it holds, if they were counted."""

    chunk: Chunk
    size: float
    rows: range | None = None


class Source(Protocol):
    """One entry of `dataset`."""

    @property
    def name(self) -> str: ...

    @property
    def size(self) -> float:
        """The sum of its pieces' sizes."""

    @property
    def notes(self) -> list[str]:
        """What the user should know about how it is read."""

    @property
    def stamps(self) -> set[Stamp]:
        """What its prepared files were made for."""

    @property
    def files(self) -> list[File]: ...

    def pieces(self, seed: int | None) -> Iterator[Piece]:
        """Every row once: in a seeded order, or in the order of the files."""


@dataclass(frozen=True)
class File:
    """`name` is how the user would know it; `location` is how any node finds it."""

    name: str
    location: str
    size: int


@dataclass(frozen=True)
class ReadChunk:
    """Rows of a stream, which travel with their chunk because nobody else can seek to them."""

    records: list[Record]
    size: int

    def read(self) -> list[Record]:
        return self.records

    def __str__(self) -> str:
        return f"{self.records[0].origin.source}, from row {self.records[0].origin.line}"


def interleave(streams: Iterable[tuple[Iterator[Piece], float]]) -> Iterator[Piece]:
    """Merges streams of the given sizes so that they advance together, and end together."""

    def timed(pieces: Iterator[Piece], total: float) -> Iterator[tuple[float, Piece]]:
        done = 0.0
        for piece in pieces:
            yield (done + piece.size / 2) / total, piece
            done += piece.size

    merged = heapq.merge(*(timed(pieces, total) for pieces, total in streams), key=lambda item: item[0])
    return (piece for _, piece in merged)


def shuffle_stream(pieces: Iterator[Piece], seed: int) -> Iterator[Piece]:
    for number in count():
        if not (stretch := list(islice(pieces, STREAM_CHUNKS))):
            return
        yield from (stretch[index] for index in order(len(stretch), derive_seed(seed, number)))


def stream_note(what: str) -> str:
    megabytes = STREAM_CHUNKS * CHUNK_BYTES >> 20
    return f"{what} is read in order: rows are shuffled within {megabytes} MiB, and a resumed run skips to its place."
