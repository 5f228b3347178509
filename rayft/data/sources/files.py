"""Recognizes each file by its content, and makes one source of many."""

from __future__ import annotations

import codecs
import re
from bisect import bisect_right
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate

from rayft.data.shuffle import derive_seed, lazy_order, order
from rayft.data.sources.base import File, Piece, interleave, shuffle_stream, stream_note
from rayft.data.sources.delimited import Delimited, sniff_delimited
from rayft.data.sources.listing import data_suffix
from rayft.data.sources.splitters import PASSAGE_BYTES, JsonItems, JsonLines, PlainText, Splitter
from rayft.data.sources.streams import TABLE_MAGIC, by_magic, reading, sniff_packaging
from rayft.data.sources.tables import LARGE_GROUP, TableFile
from rayft.data.sources.texts import RangedFile, ScannedFile, StreamedFile
from rayft.errors import InputError

Part = RangedFile | ScannedFile | TableFile | StreamedFile

_OPEN_STREAMS = 8
_FOREIGN = {
    b"PK\x03\x04": "is a zip archive or a spreadsheet. Unpack it, or save it as CSV.",
    b"\xd0\xcf\x11\xe0": "is a spreadsheet. Save it as CSV.",
    b"\xfd7zXZ": "is compressed with xz. Unpack it, or use gzip or zstd.",
    b"version https://git-lfs": "is only a Git LFS pointer. Fetch the file with `git lfs pull`.",
}
_FORMATS = "rayft reads .jsonl, .json, .csv, .tsv, .txt, .parquet and .arrow files"


def _open_part(file: File, chunk_bytes: int, counted: bool) -> Part:
    with reading(file.name):
        packaging, head = sniff_packaging(file)
        if kind := by_magic(head, TABLE_MAGIC):
            if packaging.compression:
                raise InputError(f"{file.name} is a table inside a compressed file. Unpack it.")
            return TableFile(file, kind, chunk_bytes)
        splitter = _splitter(file, head)
        if not packaging.plain:
            return StreamedFile(file, splitter, packaging, chunk_bytes, counted)
        if isinstance(splitter, JsonLines | PlainText) and not counted:
            return RangedFile(file, splitter, chunk_bytes if isinstance(splitter, JsonLines) else PASSAGE_BYTES)
        return ScannedFile(file, splitter, chunk_bytes)


def _splitter(file: File, head: bytes) -> Splitter:
    suffix, text = data_suffix(file.location), head.removeprefix(codecs.BOM_UTF8).lstrip()
    if problem := by_magic(head, _FOREIGN):
        raise InputError(f"{file.name} {problem}")
    if suffix in ("parquet", "arrow", "feather") or head[:1024].count(b"\0") > 16:
        raise InputError(f"{file.name} is damaged, or of another kind: {_FORMATS}.")
    if suffix in ("csv", "tsv") and not re.match(rb'\[?\s*\{\s*"', text):
        return sniff_delimited(file.name, head, tabs=suffix == "tsv")
    if suffix == "txt" and not re.match(rb'\{\s*".*\}\s*(\n\{|$)', text):
        return PlainText()
    # An array that closes on the first line, with more lines after it, is a row of JSONL.
    # So is a broken line, if no comma leads on to the rows after it.
    if text.startswith(b"[") and not re.match(rb"\[.*(\]\s*\n\s*[\[{]|[^\s,\[{]\s*\n[\[{].*[}\]]\s*(\n[\[{]|$))", text):
        return JsonItems(file.name, depth=1)
    # An object that goes on over indented lines.
    if re.match(rb'\{(.*[,\[{])?[ \t\r]*\n[ \t]+["{]|\{[ \t\r]*\n"', text):
        return JsonItems(file.name, depth=0)
    if suffix is None and not text.startswith((b"{", b"[")):
        raise InputError(f"Cannot tell what {file.name} holds: {_FORMATS}. Give it the ending that fits.")
    return JsonLines()


class Files:
    """With `counted`, every piece knows its rows, at the price of a scan."""

    def __init__(self, name: str, files: list[File], notes: list[str], chunk_bytes: int, counted: bool) -> None:
        with ThreadPoolExecutor(16) as openers:
            parts = openers.map(lambda file: _open_part(file, chunk_bytes, counted), [f for f in files if f.size])
            self.parts = [part for part in parts if part.size]
        if not self.parts:
            raise InputError(f"{name} has no rows.")
        self.name, self.size = name, sum(part.size for part in self.parts)
        self._rows_before = list(accumulate((part.rows for part in self.parts), initial=0))
        self.rows = self._rows_before[-1]
        self.files = [part.file for part in self.parts]
        self.stamps = {part.stamp for part in self.parts if isinstance(part, TableFile) and part.stamp}
        self.notes = notes + list({kind: note for kind, note in map(_note, reversed(self.parts)) if note}.values())

    def pieces(self, seed: int | None) -> Iterator[Piece]:
        if seed is None:
            return (piece for index in range(len(self.parts)) for piece in self._in_order(index))
        streamed = [index for index, part in enumerate(self.parts) if isinstance(part, StreamedFile)]
        streamed_size = sum(self.parts[index].size for index in streamed)
        streams = shuffle_stream(self._few_at_a_time(streamed, seed), derive_seed(seed, "stream"))
        return interleave([(self._at_random(seed), self.size - streamed_size), (streams, streamed_size)])

    def _in_order(self, index: int) -> Iterator[Piece]:
        part = self.parts[index]
        pieces = part.pieces() if isinstance(part, StreamedFile) else (part.piece(n, False) for n in range(part.count))
        return (self._numbered(index, piece) for piece in pieces)

    def _at_random(self, seed: int) -> Iterator[Piece]:
        before = list(accumulate((0 if isinstance(p, StreamedFile) else p.count for p in self.parts), initial=0))
        for number in lazy_order(before[-1], seed):
            part = self.parts[index := bisect_right(before, number) - 1]
            assert not isinstance(part, StreamedFile)
            yield self._numbered(index, part.piece(number - before[index], True))

    def _few_at_a_time(self, indexes: list[int], seed: int) -> Iterator[Piece]:
        shuffled = [indexes[position] for position in order(len(indexes), seed)]
        for start in range(0, len(shuffled), _OPEN_STREAMS):
            yield from interleave((self._in_order(i), self.parts[i].size) for i in shuffled[start:][:_OPEN_STREAMS])

    def _numbered(self, index: int, piece: Piece) -> Piece:
        rows, before = piece.rows, self._rows_before[index]
        return piece if rows is None else piece._replace(rows=range(rows.start + before, rows.stop + before, rows.step))


def _note(part: Part) -> tuple[str, str]:
    """A kind of remark, and the remark."""
    name, splitter = part.file.name, getattr(part, "splitter", None)
    if isinstance(part, StreamedFile):
        return "stream", stream_note(f"{name} ({part.packaging.compression or part.packaging.encoding})")
    if isinstance(splitter, Delimited) and splitter.titles:
        return "titles", f"{name}: what stands above the header ({', '.join(splitter.header)[:80]}) is passed over."
    if isinstance(part, TableFile) and (largest := max(group.size for group in part.groups)) > LARGE_GROUP:
        cure = "Write it with groups of about 1,000 rows."
        return (
            "groups",
            f"{name} has row groups of {largest >> 20} MiB, which are slow to read and mix less well. {cure}",
        )
    return "", ""
