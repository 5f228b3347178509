"""JSON Lines, in byte ranges. A line belongs to the range in which it starts."""

from __future__ import annotations

import codecs
import io
from collections.abc import Iterator
from dataclasses import dataclass

from rayft import storage
from rayft.data.examples import BadRow, Origin
from rayft.data.shuffle import lazy_order
from rayft.data.sources.base import MAX_ROW_BYTES, File, Piece, Record


@dataclass(frozen=True)
class LineRange:
    file: File
    start: int
    size: int

    def read(self) -> list[Record]:
        with io.BufferedReader(storage.open_file(self.file.location), 2 * self.size + 4096) as stream:
            if self.start:
                stream.seek(self.start - 1)
                stream.readline(self.size + 1)
            offset, records, number = stream.tell(), [], 0
            while stream.tell() < self.start + self.size and (line := stream.readline(MAX_ROW_BYTES + 1)):
                number += 1
                if len(line) > MAX_ROW_BYTES:
                    records.append(Record(Origin(self.file.name, number, offset), BadRow("larger than 64 MiB")))
                elif (line := line.removeprefix(codecs.BOM_UTF8)).strip():
                    records.append(Record(Origin(self.file.name, number, offset), line))
            return records


@dataclass(frozen=True)
class JsonLines:
    name: str
    file: File
    chunk_bytes: int

    @property
    def size(self) -> float:
        return self.file.size

    def pieces(self, seed: int | None) -> Iterator[Piece]:
        count = -(-self.file.size // self.chunk_bytes)
        for number in range(count) if seed is None else lazy_order(count, seed):
            start = number * self.chunk_bytes
            size = min(self.chunk_bytes, self.file.size - start)
            yield Piece(LineRange(self.file, start, size), number, size)
