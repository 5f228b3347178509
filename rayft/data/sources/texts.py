"""The three ways to cut a text file into chunks: by byte ranges, after a scan, or while streaming it."""

from __future__ import annotations

import io
import math
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from rayft import storage
from rayft.data.rows import Origin
from rayft.data.sources.base import BLOCK_BYTES, MIB, Chunk, File, InMemoryChunk, Opener, Piece, Record, fills_a_buffer
from rayft.data.sources.changes import check_unchanged, open_unchanged
from rayft.data.sources.splitters import Item, JsonLines, PlainText, Position, Splitter
from rayft.data.sources.streams import Packaging, reading

_SCAN_BUFFER_BYTES = 4 * MIB
_CHUNK_BUFFER_BYTES = 32 << 10
_MIN_BUFFER_BYTES = 4 << 10
# How far the reader of a scanned chunk looks past its end.
_LOOKAHEAD_BYTES = 96 << 10


def _to_records(file: File, items: Iterable[Item]) -> list[Record]:
    name = file.name
    return [Record(origin=Origin(source=name, line=item.number), value=item.value) for item in items]


def _group_items(items: Iterator[Item], chunk_bytes: int) -> Iterator[tuple[list[Item], int]]:
    """Runs of consecutive items of about a chunk's size, each with its size in bytes."""
    group = []
    start = 0
    for item in items:
        group.append(item)
        end = item.next_position.offset
        if end - start >= chunk_bytes:
            yield group, end - start
            group = []
            start = end
    if group:
        yield group, group[-1].next_position.offset - start


@dataclass(frozen=True)
class ByteRangeChunk:
    """The lines that start in a range of bytes."""

    file: File
    splitter: JsonLines | PlainText
    start: int
    size: int

    def read(self, open_file: Opener = open_unchanged) -> list[Record]:
        # The last line runs past the range. With room for it, an object store mostly needs only one request.
        buffer_bytes = 2 * self.size + _MIN_BUFFER_BYTES
        with reading(self.file.name), io.BufferedReader(open_file(self.file), buffer_bytes) as stream:
            if self.start:
                # Skip the rest of the line that started in an earlier range.
                stream.seek(self.start - 1)
                stream.readline(self.size + 1)
            offset = stream.tell()
            items = list(self.splitter.items(stream, Position(offset=offset), stop=self.start + self.size))
            if not items:
                return []
            # Blank lines may follow the last row.
            after_rows = items[-1].next_position
            stop = stream.tell()
            stream.seek(after_rows.offset)
            lines = after_rows.number - 1 + stream.read(stop - after_rows.offset).count(b"\n")
        name = self.file.name
        # By position, which is faster: source, line, offset, entry, chunk_bytes, chunk_lines.
        return [Record(Origin(name, item.number, offset, 0, stop - offset, lines), item.value) for item in items]

    def fetched(self, open_file: Opener) -> Chunk:
        return InMemoryChunk(records=self.read(open_file), size=self.size)

    def __str__(self) -> str:
        return f"{self.file.name}, from byte {self.start}"


@dataclass(frozen=True)
class RangedFile:
    """A file of lines needs no scan: a chunk is a range of bytes."""

    file: File
    splitter: JsonLines | PlainText
    chunk_bytes: int
    # The rows are not counted.
    num_rows = 0
    largest_part = 0

    @property
    def size(self) -> float:
        return self.file.size

    @property
    def num_chunks(self) -> int:
        return (self.file.size + self.chunk_bytes - 1) // self.chunk_bytes

    def stored_offset(self, chunk: int) -> int:
        return min(chunk * self.chunk_bytes, self.file.size)

    def bytes_of(self, chunks: range) -> range | None:
        """What reading these chunks touches, unless their last line is very long."""
        stop = (chunks.stop + 1) * self.chunk_bytes + _MIN_BUFFER_BYTES
        return range(max(0, self.stored_offset(chunks.start) - 1), min(stop, self.file.size))

    def piece(self, index: int, shuffled: bool) -> Piece:
        start = index * self.chunk_bytes
        size = min(self.chunk_bytes, self.file.size - start)
        chunk = ByteRangeChunk(file=self.file, splitter=self.splitter, start=start, size=size)
        return Piece(chunk=chunk, size=size)


@dataclass(frozen=True)
class RowRangeChunk:
    """A number of rows, from a position that a scan found."""

    file: File
    splitter: Splitter
    start: Position
    num_rows: int
    size: int

    def read(self, open_file: Opener = open_unchanged) -> list[Record]:
        with reading(self.file.name), io.BufferedReader(open_file(self.file), _CHUNK_BUFFER_BYTES) as stream:
            stream.seek(self.start.offset)
            items = self.splitter.items(stream, self.start)
            return _to_records(self.file, islice(items, self.num_rows))

    def fetched(self, open_file: Opener) -> Chunk:
        return InMemoryChunk(records=self.read(open_file), size=self.size)

    def __str__(self) -> str:
        return f"{self.file.name}, from row {self.start.number}"


class ScannedFile:
    """In CSV and JSON arrays, only a scan from the beginning shows where rows start. It also counts them."""

    largest_part = 0

    def __init__(self, file: File, splitter: Splitter, chunk_bytes: int) -> None:
        self.file = file
        self.splitter = splitter
        # One entry for the start of each chunk, and one for the end of the last. Arrays keep this index small.
        self._offsets = array("q", [0])
        self._numbers = array("q", [1])
        self._rows_before = array("q", [0])
        with io.BufferedReader(open_unchanged(file), _SCAN_BUFFER_BYTES) as stream:
            for items, _ in _group_items(splitter.items(stream, Position()), chunk_bytes):
                end = items[-1].next_position
                self._offsets.append(end.offset)
                self._numbers.append(end.number)
                self._rows_before.append(self._rows_before[-1] + len(items))
        self.size = float(self._offsets[-1])
        self.num_chunks = len(self._offsets) - 1
        self.num_rows = self._rows_before[-1]

    def stored_offset(self, chunk: int) -> int:
        return self._offsets[chunk]

    def bytes_of(self, chunks: range) -> range | None:
        return range(self._offsets[chunks.start], min(self._offsets[chunks.stop] + _LOOKAHEAD_BYTES, self.file.size))

    def piece(self, index: int, shuffled: bool) -> Piece:
        rows = range(self._rows_before[index], self._rows_before[index + 1])
        size = self._offsets[index + 1] - self._offsets[index]
        start = Position(offset=self._offsets[index], number=self._numbers[index])
        chunk = RowRangeChunk(file=self.file, splitter=self.splitter, start=start, num_rows=len(rows), size=size)
        return Piece(chunk=chunk, size=size, rows=rows)


class _StreamedChunk(NamedTuple):
    chunk: InMemoryChunk
    rows: range
    # How much of the stored file had been read when this chunk was complete.
    stored_bytes_read: int


class StreamedFile:
    """A file that is decompressed or converted to UTF-8, and so can only be read from its beginning."""

    def __init__(
        self, file: File, splitter: Splitter, packaging: Packaging, chunk_bytes: int, count_rows: bool, version: int
    ) -> None:
        self.file = file
        self.splitter = splitter
        self.packaging = packaging
        self.chunk_bytes = chunk_bytes
        self.version = version
        self.size = float(file.size)
        # A guess: text is compressed to about a quarter.
        self.num_chunks = math.ceil(file.size * (4 if packaging.compression else 1) / chunk_bytes)
        self.num_rows = sum(len(streamed.rows) for streamed in self._chunks()) if count_rows else 0

    def pieces(self) -> Iterator[Piece]:
        """Only the stored size is known in advance, so the pieces' sizes are in stored bytes.

        The file is read in blocks. Chunks wait until their block is used up, and then divide its size between them.
        """
        waiting: list[_StreamedChunk] = []
        waiting_size = 0
        assigned_bytes = 0.0
        for streamed in self._chunks():
            if waiting:
                block_end = waiting[-1].stored_bytes_read
                block_is_used_up = streamed.stored_bytes_read != block_end
                if block_is_used_up or fills_a_buffer(len(waiting), waiting_size, self.version):
                    # If too many wait, they take half of what is left of the block, so that memory stays bounded.
                    end = block_end if block_is_used_up else (assigned_bytes + block_end) / 2
                    yield from _divide_size(waiting, end - assigned_bytes)
                    assigned_bytes = end
                    waiting = []
                    waiting_size = 0
            waiting.append(streamed)
            waiting_size += streamed.chunk.size
        yield from _divide_size(waiting, self.size - assigned_bytes)

    def _chunks(self) -> Iterator[_StreamedChunk]:
        first_row = 0
        with reading(self.file.name), open_unchanged(self.file, read_ahead=BLOCK_BYTES) as raw:
            stream = self.packaging.unwrap(raw)
            for items, size in _group_items(self.splitter.items(stream, Position()), self.chunk_bytes):
                chunk = InMemoryChunk(records=_to_records(self.file, items), size=size)
                if not storage.is_uri(self.file.location):
                    check_unchanged(self.file)
                rows = range(first_row, first_row + len(items))
                yield _StreamedChunk(chunk=chunk, rows=rows, stored_bytes_read=raw.tell())
                first_row = rows.stop


def _divide_size(chunks: list[_StreamedChunk], stored_bytes: float) -> Iterator[Piece]:
    """piece size = stored bytes x the chunk's text bytes / the text bytes of all these chunks."""
    text_bytes = sum(streamed.chunk.size for streamed in chunks)
    for streamed in chunks:
        yield Piece(chunk=streamed.chunk, size=stored_bytes * streamed.chunk.size / text_bytes, rows=streamed.rows)
