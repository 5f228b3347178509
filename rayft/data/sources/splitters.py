"""Cuts a stream of bytes into rows: lines of JSON, items of a JSON array, or passages of text."""

from __future__ import annotations

import codecs
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any, NamedTuple, Protocol

from rayft.data.examples import BadRow
from rayft.data.formats import Document
from rayft.data.parsing import Structure
from rayft.errors import InputError

MAX_ROW_BYTES = 64 << 20
PASSAGE_BYTES = 64 << 10
_BLOCK = 1 << 16


class Place(NamedTuple):
    """Where a row begins: its byte, and its line or item number."""

    offset: int = 0
    number: int = 1


class Item(NamedTuple):
    number: int
    value: Any
    following: Place


class Splitter(Protocol):
    def items(self, stream: IO[bytes], start: Place) -> Iterator[Item]:
        """`stream` stands at `start`, which is the file's beginning or some item's `following`."""


def too_large() -> BadRow:
    return BadRow("too large", f"more than {MAX_ROW_BYTES >> 20} MiB")


def read_line(stream: IO[bytes]) -> tuple[bytes | None, int]:
    """The next line and its length. One above the limit is passed over in bounded memory, and comes as None."""
    line = stream.readline(MAX_ROW_BYTES + 1)
    if (length := len(line)) <= MAX_ROW_BYTES:
        return line, length
    while not line.endswith(b"\n") and (line := stream.readline(_BLOCK)):
        length += len(line)
    return None, length


@dataclass(frozen=True)
class JsonLines:
    def items(self, stream: IO[bytes], start: Place, stop: float = math.inf) -> Iterator[Item]:
        offset, number = start
        while offset < stop:
            line, length = read_line(stream)
            if not length:
                return
            offset, number = offset + length, number + 1
            # Files that were joined may have a byte order mark on any line.
            value = too_large() if line is None else line.removeprefix(codecs.BOM_UTF8).strip()
            if value:
                yield Item(number - 1, value, Place(offset, number))


@dataclass(frozen=True)
class PlainText:
    """A file is one document. Its rows are passages: the lines that start within the same 64 KiB."""

    def items(self, stream: Any, start: Place, stop: float = math.inf) -> Iterator[Item]:
        offset, number = start
        while offset < stop and stream.peek(1):
            first, lines = Place(offset, number), []
            while offset // PASSAGE_BYTES == first.offset // PASSAGE_BYTES and stream.peek(1):
                line, length = read_line(stream)
                lines.append(line)
                offset, number = offset + length, number + 1
            value: Any = too_large()
            if None not in lines:
                text = b"".join(filter(None, lines)).decode("utf-8-sig", "surrogateescape").replace("\r\n", "\n")
                value = Document(text, begins=first.offset == 0, ends=not stream.peek(1))
            yield Item(first.number, value, Place(offset, number))


@dataclass(frozen=True)
class JsonItems:
    """The items of an array (`depth` 1), or objects that follow each other over many lines (`depth` 0)."""

    name: str
    depth: int

    def items(self, stream: IO[bytes], start: Place) -> Iterator[Item]:
        structure, (offset, number) = Structure(depth=self.depth if start.offset else 0), start
        pending: bytearray | None = bytearray()
        while block := stream.read(_BLOCK):
            positions, marks, depths = structure.scan(block)
            closes = (marks == ord("]")) | (marks == ord("}"))
            cuts = depths <= self.depth
            done = 0
            for position, closed, depth in zip(*(x[cuts].tolist() for x in (positions, closes, depths)), strict=True):
                if depth < 0 or position > structure.broken_string:
                    raise self._lost(number)
                # An item's own closing bracket belongs to it. Commas and the array's brackets belong to none.
                rest = block[done : position + (closed and depth == self.depth)]
                too_long = pending is None or len(pending) + len(rest) > MAX_ROW_BYTES
                value = (
                    too_large() if too_long else bytes((pending or b"") + rest).removeprefix(codecs.BOM_UTF8).strip()
                )
                pending, done = bytearray(), position + 1
                if value:
                    number += 1
                    # Reading can only go on from inside the array, so the place is before its closing bracket.
                    yield Item(number - 1, value, Place(offset + done - (depth < self.depth), number))
            if structure.broken_string < len(block):
                raise self._lost(number)
            if pending is not None:
                pending += block[done:]
                pending = pending if len(pending) <= MAX_ROW_BYTES else None
            offset += len(block)
        if structure.depth or pending is None or pending.strip():
            raise self._lost(number)

    def _lost(self, number: int) -> InputError:
        """Skipping is no option: without the brackets there is no telling how many rows would go with this one."""
        return InputError(
            f"{self.name} is broken JSON from item {number} on: a quote or bracket does not match, or the file is cut "
            "short. Mend it there. In JSONL, a broken row is skipped instead."
        )
