"""The three ways of cutting a text file into chunks: by arithmetic, after a scan, or while streaming it."""

from __future__ import annotations

import io
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from rayft import storage
from rayft.data.examples import Origin
from rayft.data.sources.base import STREAM_CHUNKS, File, Piece, ReadChunk, Record
from rayft.data.sources.splitters import Item, JsonLines, Place, PlainText, Splitter
from rayft.data.sources.streams import Packaging, reading


@dataclass(frozen=True)
class LineRange:
    """The lines that start in a range of bytes."""

    file: File
    splitter: JsonLines | PlainText
    start: int
    size: int

    def read(self) -> list[Record]:
        name = self.file.name
        with reading(name), io.BufferedReader(_open_unchanged(self.file), 2 * self.size + 4096) as stream:
            if self.start:
                stream.seek(self.start - 1)
                stream.readline(self.size + 1)
            offset = stream.tell()
            items = self.splitter.items(stream, Place(offset), stop=self.start + self.size)
            return [Record(Origin(name, item.number, offset), item.value) for item in items]

    def __str__(self) -> str:
        return f"{self.file.name}, from byte {self.start}"


def _open_unchanged(file: File) -> io.RawIOBase:
    raw = storage.open_file(file.location)
    if raw.size() != file.size:
        raise OSError("its size has changed since the run began")
    return raw


@dataclass(frozen=True)
class RangedFile:
    """A file of lines needs no scan: a chunk is a range of bytes."""

    file: File
    splitter: JsonLines | PlainText
    chunk_bytes: int
    rows = 0

    @property
    def size(self) -> float:
        return self.file.size

    @property
    def count(self) -> int:
        return -(-self.file.size // self.chunk_bytes)

    def piece(self, number: int, scattered: bool) -> Piece:
        start = number * self.chunk_bytes
        size = min(self.chunk_bytes, self.file.size - start)
        return Piece(LineRange(self.file, self.splitter, start, size), size)


def _groups(items: Iterator[Item], chunk_bytes: int) -> Iterator[tuple[list[Item], int]]:
    """Runs of items of about a chunk's size, each with its bytes."""
    group, start = [], 0
    for item in items:
        group.append(item)
        if item.following.offset - start >= chunk_bytes:
            yield group, item.following.offset - start
            group, start = [], item.following.offset
    if group:
        yield group, group[-1].following.offset - start


@dataclass(frozen=True)
class ItemRun:
    file: File
    splitter: Splitter
    start: Place
    rows: int
    size: int

    def read(self) -> list[Record]:
        with reading(self.file.name), io.BufferedReader(_open_unchanged(self.file), 1 << 15) as stream:
            stream.seek(self.start.offset)
            items = islice(self.splitter.items(stream, self.start), self.rows)
            return [Record(Origin(self.file.name, item.number), item.value) for item in items]

    def __str__(self) -> str:
        return f"{self.file.name}, from row {self.start.number}"


class ScannedFile:
    """In CSV and JSON arrays, only a scan from the beginning shows where rows start. It also counts them."""

    def __init__(self, file: File, splitter: Splitter, chunk_bytes: int) -> None:
        self.file, self.splitter = file, splitter
        self._offsets, self._numbers, self._rows = array("q", [0]), array("q", [1]), array("q", [0])
        with io.BufferedReader(storage.open_file(file.location), 1 << 22) as stream:
            for group, _ in _groups(splitter.items(stream, Place()), chunk_bytes):
                self._offsets.append(group[-1].following.offset)
                self._numbers.append(group[-1].following.number)
                self._rows.append(self._rows[-1] + len(group))
        self.size, self.count, self.rows = float(self._offsets[-1]), len(self._rows) - 1, self._rows[-1]

    def piece(self, number: int, scattered: bool) -> Piece:
        rows, size = range(*self._rows[number : number + 2]), self._offsets[number + 1] - self._offsets[number]
        start = Place(self._offsets[number], self._numbers[number])
        return Piece(ItemRun(self.file, self.splitter, start, len(rows), size), size, rows)


class StreamedFile:
    """A compressed or recoded file, which can only be read from its beginning."""

    def __init__(self, file: File, splitter: Splitter, packaging: Packaging, chunk_bytes: int, counted: bool) -> None:
        self.file, self.splitter, self.packaging, self.chunk_bytes = file, splitter, packaging, chunk_bytes
        self.size = float(file.size)
        self.rows = sum(len(piece.chunk.read()) for piece in self.pieces()) if counted else 0

    def pieces(self) -> Iterator[Piece]:
        """Only the packed size is known ahead, so the chunks that came out of a stretch of it share that stretch."""
        waiting: list[tuple[ReadChunk, range]] = []
        shared, consumed, row = 0.0, 0, 0

        def release(until: float) -> Iterator[Piece]:
            nonlocal shared
            text_bytes = sum(chunk.size for chunk, _ in waiting)
            yield from (Piece(chunk, (until - shared) * chunk.size / text_bytes, rows) for chunk, rows in waiting)
            shared = until
            waiting.clear()

        with reading(self.file.name), storage.open_file(self.file.location) as raw:
            stream = self.packaging.unwrap(raw)
            for group, size in _groups(self.splitter.items(stream, Place()), self.chunk_bytes):
                if waiting and raw.tell() != consumed:
                    yield from release(consumed)
                elif len(waiting) == STREAM_CHUNKS:
                    yield from release((shared + consumed) / 2)
                consumed = raw.tell()
                records = [Record(Origin(self.file.name, item.number), item.value) for item in group]
                waiting.append((ReadChunk(records, size), range(row, row := row + len(group))))
            yield from release(self.size)
