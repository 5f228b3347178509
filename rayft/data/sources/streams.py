"""Opens a file as UTF-8 bytes, whatever its compression, encoding and line ends."""

from __future__ import annotations

import codecs
import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import IO, Any

import pyarrow as pa

from rayft import storage
from rayft.data.sources.base import File
from rayft.errors import InputError, first_line

_HEAD_BYTES = 1 << 18
_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"\x50\x2a\x4d\x18": "zstd"}
_COMPRESSIONS |= {b"BZh%d1AY" % level: "bz2" for level in range(1, 10)}
# UTF-32 comes first, since one of its marks starts with one of UTF-16's.
_MARKS = {
    **dict.fromkeys([codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE], "utf-32"),
    **dict.fromkeys([codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE], "utf-16"),
}
TABLE_MAGIC = {b"PAR1": "parquet", b"ARROW1": "arrow file", b"\xff\xff\xff\xff": "arrow stream"}


def by_magic(head: bytes, table: dict[bytes, str]) -> str | None:
    return next((value for magic, value in table.items() if head.startswith(magic)), None)


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Turns the failures of reading a file into errors that name it."""
    try:
        yield
    except (OSError, UnicodeError, pa.ArrowException) as error:
        cure = "Check that it is whole, and that every node can read it."
        raise InputError(f"Cannot read {name}: {first_line(error)}\n{cure}") from error


class _Recoded(io.RawIOBase):
    def __init__(self, stream: IO[bytes], encoding: str) -> None:
        self._text = io.TextIOWrapper(stream, encoding, "surrogateescape" if encoding == "utf-8" else "strict")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._text.read(len(buffer) // 4).encode(errors="surrogateescape")
        buffer[: len(data)] = data
        return len(data)


@dataclass(frozen=True)
class Packaging:
    """What lies between a file and its text."""

    compression: str | None = None
    encoding: str | None = None

    @property
    def plain(self) -> bool:
        return not (self.compression or self.encoding)

    def unwrap(self, raw: pa.NativeFile) -> IO[bytes]:
        stream = io.BufferedReader(
            pa.CompressedInputStream(raw, self.compression) if self.compression else raw, 1 << 16
        )
        return io.BufferedReader(_Recoded(stream, self.encoding), 1 << 16) if self.encoding else stream


def sniff_packaging(file: File) -> tuple[Packaging, bytes]:
    """The packaging, and the beginning of what is inside. Content decides, since names are often wrong."""

    def head_of(packaging: Packaging) -> bytes:
        with packaging.unwrap(storage.open_file(file.location)) as stream:
            return stream.read(_HEAD_BYTES)

    packaging = Packaging()
    head = head_of(packaging)
    if compression := by_magic(head, _COMPRESSIONS):
        head = head_of(packaging := Packaging(compression))
    if not by_magic(head, TABLE_MAGIC) and (encoding := _encoding(head)):
        head = head_of(packaging := replace(packaging, encoding=encoding))
    return packaging, head


def _encoding(head: bytes) -> str | None:
    if marked := by_magic(head, _MARKS):
        return marked
    # Without a mark, UTF-16 shows in the zero bytes of its ASCII characters.
    even, odd = head[0:16:2], head[1:16:2]
    if len(odd) > 1 and (not any(even) and all(odd)) != (not any(odd) and all(even)):
        return "utf-16-le" if any(even) else "utf-16-be"
    # Lines that end in a carriage return alone. Cells may still hold line feeds.
    old_mac = head.count(b"\r") > 1 and b"\r\n" not in head and b"\n" not in head.partition(b"\r")[0]
    return "utf-8" if old_mac and b"\0" not in head else None
