"""What every kind of data has in common: it comes in chunks, which any node can read."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from itertools import count
from operator import itemgetter
from typing import Any, NamedTuple, Protocol

import pyarrow as pa

from rayft.data.prepared import Stamp
from rayft.data.rows import Origin
from rayft.data.shuffle import derive_seed, order

MIB = 1 << 20
CHUNK_BYTES = 16 << 10
# About what is fetched from a store in one request. The order of the rows depends on it.
BLOCK_BYTES = 2 * MIB
# The default of the setting data_version.
DATA_VERSION = 3
# Data without random access is shuffled in a buffer of this many chunks, and from version 2 on of at most these bytes.
_SHUFFLE_BUFFER_CHUNKS = 1024
_SHUFFLE_BUFFER_BYTES = _SHUFFLE_BUFFER_CHUNKS * CHUNK_BYTES


class Use(Enum):
    """What data is opened for. It chooses the split, where a source has several."""

    TRAINING = auto()
    VALIDATION = auto()
    # `rayft eval --dataset`, which takes the training split if there is one.
    EVALUATION = auto()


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
    # Below 1 for a part of a chunk.
    chunks: float = 1


class Source(Protocol):
    """One entry of `dataset`."""

    @property
    def name(self) -> str: ...

    @property
    def size(self) -> float:
        """The sum of its pieces' sizes. Each source picks its own unit: bytes or rows."""

    @property
    def num_chunks(self) -> float:
        """About how many pieces it has."""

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
    # What changes when the file is written, and who saw that.
    revision: str = ""
    viewer: str = ""


Opener = Callable[[File], pa.NativeFile]


class FileChunk(Protocol):
    """A chunk of a file with random access. It may be given another way to open that file."""

    @property
    def file(self) -> File: ...

    @property
    def size(self) -> int: ...

    def read(self, open_file: Opener = ...) -> list[Record]: ...

    def fetched(self, open_file: Opener) -> Chunk:
        """The same rows, in a chunk that no longer needs the file."""


@dataclass(frozen=True)
class ChunkView:
    """The base of the chunks that pick or change the rows of another."""

    chunk: Chunk

    def __str__(self) -> str:
        return str(self.chunk)


@dataclass(frozen=True)
class InMemoryChunk:
    """Rows that travel inside the chunk: those of a stream, to which no other reader can seek, or of a store."""

    records: list[Record]
    size: int

    def read(self) -> list[Record]:
        return self.records

    def __str__(self) -> str:
        if not self.records:
            return "no rows"
        origin = self.records[0].origin
        return f"{origin.source}, from row {origin.line}"


def group_records(records: Iterable[Record], chunk_bytes: int) -> Iterator[InMemoryChunk]:
    """For rows that are Python objects. Their size is that of their text."""
    group = []
    size = 0
    for record in records:
        group.append(record)
        size += len(str(record.value))
        if size >= chunk_bytes:
            yield InMemoryChunk(records=group, size=size)
            group = []
            size = 0
    if group:
        yield InMemoryChunk(records=group, size=size)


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


def fills_a_buffer(chunks: int, size: int, version: int) -> bool:
    return chunks == _SHUFFLE_BUFFER_CHUNKS or (version > 1 and size >= _SHUFFLE_BUFFER_BYTES)


def shuffle_stream(pieces: Iterator[Piece], seed: int, version: int) -> Iterator[Piece]:
    """Fills the shuffle buffer, yields it in a seeded order, and repeats."""
    for buffer_index in count():
        buffer = []
        size = 0
        for piece in pieces:
            buffer.append(piece)
            size += piece.chunk.size
            if fills_a_buffer(len(buffer), size, version):
                break
        if not buffer:
            return
        for index in order(len(buffer), derive_seed(seed, buffer_index)):
            yield buffer[index]


def stream_note(name: str) -> str:
    buffer_mib = _SHUFFLE_BUFFER_BYTES // MIB
    return f"{name} is read in order: rows are shuffled within {buffer_mib} MiB, and a resumed run skips to its place."
