"""Cuts a stream of bytes into rows: lines of JSON, items of a JSON array, or passages of text."""

from __future__ import annotations

import codecs
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any, NamedTuple, Protocol

from rayft.data.formats import Document
from rayft.data.parsing import JsonScanner
from rayft.data.rows import BadRow
from rayft.data.sources.base import MIB
from rayft.data.sources.wrapped_rows import check_outer_object
from rayft.errors import InputError

MAX_ROW_BYTES = 64 * MIB
PASSAGE_BYTES = 64 << 10
_BLOCK_BYTES = 64 << 10
# Of the JSON after an array of rows.
_LARGEST_REST = MIB


class Position(NamedTuple):
    """Where a row begins: its byte, and its line or item number."""

    offset: int = 0
    number: int = 1


class Item(NamedTuple):
    """A row, with its line or item number."""

    number: int
    value: Any
    next_position: Position


class Splitter(Protocol):
    def items(self, stream: IO[bytes], start: Position) -> Iterator[Item]:
        """`stream` is at `start`, which is the beginning of the file or some item's `next_position`."""


def too_large() -> BadRow:
    return BadRow("too large", f"more than {MAX_ROW_BYTES // MIB} MiB")


def read_line(stream: IO[bytes]) -> tuple[bytes | None, int]:
    """The next line and its length. A line above the limit is skipped in bounded memory, and comes as None."""
    line = stream.readline(MAX_ROW_BYTES + 1)
    length = len(line)
    if length <= MAX_ROW_BYTES:
        return line, length
    while line and not line.endswith(b"\n"):
        line = stream.readline(_BLOCK_BYTES)
        length += len(line)
    return None, length


def decode_text(data: bytes) -> str:
    """Bytes that are not UTF-8 become surrogates. Their row is rejected later, and only if that text is used."""
    return data.removeprefix(codecs.BOM_UTF8).decode(errors="surrogateescape").replace("\r\n", "\n")


def _trim_json(data: bytes) -> bytes:
    # Files that were concatenated may have a byte order mark before any row.
    return data.removeprefix(codecs.BOM_UTF8).strip()


@dataclass(frozen=True)
class JsonLines:
    def items(self, stream: IO[bytes], start: Position, stop: float = math.inf) -> Iterator[Item]:
        """The lines that start before the byte `stop`, without the blank ones."""
        offset = start.offset
        number = start.number
        while offset < stop:
            line, length = read_line(stream)
            if not length:
                return
            offset += length
            value = too_large() if line is None else _trim_json(line)
            if value:
                yield Item(number=number, value=value, next_position=Position(offset=offset, number=number + 1))
            number += 1


@dataclass(frozen=True)
class PlainText:
    """A file is one document. Its rows are passages: the lines that start within the same 64 KiB."""

    # Excel gives its tab-separated files the ending .txt.
    starts_like_a_table: bool = False

    def items(self, stream: Any, start: Position, stop: float = math.inf) -> Iterator[Item]:
        """The passages that start before the byte `stop`. The stream must have `peek`."""
        position = start
        while position.offset < stop and stream.peek(1):
            item = self._read_passage(stream, position)
            yield item
            position = item.next_position

    def _read_passage(self, stream: Any, start: Position) -> Item:
        boundary = (start.offset // PASSAGE_BYTES + 1) * PASSAGE_BYTES
        offset = start.offset
        lines = []
        has_oversized_line = False
        while offset < boundary and stream.peek(1):
            line, length = read_line(stream)
            has_oversized_line |= line is None
            lines.append(line or b"")
            offset += length

        value: Document | BadRow
        if has_oversized_line:
            value = too_large()
        else:
            value = Document(text=decode_text(b"".join(lines)), begins=start.offset == 0, ends=not stream.peek(1))
        next_position = Position(offset=offset, number=start.number + len(lines))
        return Item(number=start.number, value=value, next_position=next_position)


class _ItemBuffer:
    """Collects a JSON item that spans several blocks. It drops an item above the limit, so memory stays bounded."""

    def __init__(self) -> None:
        self._data = bytearray()
        self._is_too_large = False

    def add(self, data: bytes) -> None:
        if self._is_too_large or len(self._data) + len(data) > MAX_ROW_BYTES:
            self._is_too_large = True
            self._data.clear()
        else:
            self._data += data

    def take(self) -> bytes | BadRow:
        value = too_large() if self._is_too_large else _trim_json(bytes(self._data))
        self._data.clear()
        self._is_too_large = False
        return value

    def is_blank(self) -> bool:
        return not self._is_too_large and not self._data.strip()


@dataclass(frozen=True)
class JsonItems:
    """The items of an array (`depth` 1), or objects of many lines that follow each other (`depth` 0)."""

    file_name: str
    depth: int
    # If the array is inside an object: the byte after its opening bracket.
    list_start: int = 0

    def items(self, stream: IO[bytes], start: Position) -> Iterator[Item]:
        if self.list_start and not start.offset:
            check_outer_object(self.file_name, stream.read(self.list_start - 1) + b"null}")
            stream.read(1)
            start = Position(offset=self.list_start)
        scanner = JsonScanner(depth=self.depth if start.offset else 0)
        buffer = _ItemBuffer()
        block_offset = start.offset
        number = start.number
        for block in iter(lambda: stream.read(_BLOCK_BYTES), b""):
            consumed = 0
            for index, is_closing, depth in self._separators(scanner, block):
                # A brace opens at this depth only if an object follows the array.
                if depth < 0 or index > scanner.newline_in_string or block[index] == ord("{"):
                    raise self._broken_from(number)
                # An item's own closing bracket belongs to it. Commas and the array's brackets belong to no item.
                closes_item = is_closing and depth == self.depth
                item_end = index + 1 if closes_item else index
                buffer.add(block[consumed:item_end])
                consumed = index + 1
                value = buffer.take()
                is_outside_array = depth < self.depth
                if value and is_outside_array and not is_closing:
                    raise self._broken_from(number)
                if value:
                    # Reading can only resume inside the array, so the position stays before its closing bracket.
                    next_offset = block_offset + (index if is_outside_array else consumed)
                    next_position = Position(offset=next_offset, number=number + 1)
                    yield Item(number=number, value=value, next_position=next_position)
                    number += 1
                if self.list_start and is_outside_array:
                    check_outer_object(self.file_name, b'{"": null' + block[consumed:] + stream.read(_LARGEST_REST))
                    return
            if scanner.newline_in_string < len(block):
                raise self._broken_from(number)
            buffer.add(block[consumed:])
            block_offset += len(block)
        if scanner.depth or not buffer.is_blank():
            raise self._broken_from(number)

    def _separators(self, scanner: JsonScanner, block: bytes) -> Iterator[tuple[int, bool, int]]:
        """For each bracket or comma that can end an item: its index, whether it closes, and the depth after it."""
        found = scanner.scan(block)
        is_closing = (found.characters == ord("]")) | (found.characters == ord("}"))
        outer = found.depths <= self.depth
        return zip(found.indices[outer].tolist(), is_closing[outer].tolist(), found.depths[outer].tolist(), strict=True)

    def _broken_from(self, number: int) -> InputError:
        """The item cannot be skipped: without its brackets, nobody knows how many rows would be lost with it."""
        return InputError(
            f"{self.file_name} is broken JSON from item {number} on: a quote or bracket does not match, or the file "
            "is cut short. Fix it there. In JSONL, a broken row is skipped instead."
        )
