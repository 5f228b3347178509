"""Recognizes a file by its content and its suffix, and opens it with the reader for its kind."""

from __future__ import annotations

import codecs
import json
import re
import sys

from rayft import storage
from rayft.data.sources.base import File
from rayft.data.sources.changes import with_revision
from rayft.data.sources.csv_dialect import count_known_columns, detect_dialect
from rayft.data.sources.listing import MARKDOWN, SUFFIXES, data_suffix
from rayft.data.sources.splitters import PASSAGE_BYTES, JsonItems, JsonLines, PlainText, Splitter
from rayft.data.sources.spreadsheets import SpreadsheetFile, is_spreadsheet
from rayft.data.sources.streams import TABLE_MAGIC, detect_packaging, match_magic, reading
from rayft.data.sources.tables import TableFile
from rayft.data.sources.texts import RangedFile, ScannedFile, StreamedFile
from rayft.data.sources.wrapped_rows import find_wrapped_rows
from rayft.errors import InputError

FileReader = RangedFile | ScannedFile | TableFile | SpreadsheetFile | StreamedFile

_ZIP_MAGIC = b"PK\x03\x04"
_UNSUPPORTED_MAGIC = {
    _ZIP_MAGIC: "is a zip archive, or a spreadsheet that is not a whole .xlsx. Unpack it, or save it as CSV.",
    b"\xd0\xcf\x11\xe0": "is an old or an encrypted spreadsheet. Save it as .xlsx without a password, or as CSV.",
    b"\xfd7zXZ": "is compressed with xz. Unpack it, or use gzip or zstd.",
    b"version https://git-lfs": "is only a Git LFS pointer. Fetch the file with `git lfs pull`.",
}
_SUPPORTED = f"rayft reads {SUFFIXES} files"
_TABLE_SUFFIXES = ("parquet", "arrow", "feather", "xlsx")
# A file is binary if it has more zero bytes than this among its first bytes.
_MAX_ZERO_BYTES = 16
_BINARY_CHECK_BYTES = 1024

# `{"` or `[{"`.
_STARTS_LIKE_JSON = re.compile(rb'\[?\s*\{\s*"')
# A whole object on the first line, and then another object or nothing.
_STARTS_LIKE_JSONL = re.compile(rb'\{\s*".*\}\s*(\n\{|$)')
# JSONL whose first line starts with `[`, as an array does.
_JSONL_STARTING_WITH_BRACKET = re.compile(
    rb"""
    \[.*
    (
        \] [^\S\n]*\n\s* [\[{]                             # The array closes on the first line, and more rows follow.
      | [^\s,\[{] \s*\n [\[{].*[}\]] \s* (\n[\[{]|$)       # The line is broken, and no comma leads to the next rows.
    )
    """,
    re.VERBOSE,
)
_MULTILINE_OBJECT = re.compile(
    rb"""
      \{ (.*[,\[{])? [ \t\r]*\n [ \t]+ ["{]    # The object continues on an indented line.
    | \{ [ \t\r]*\n "                          # The brace stands alone, and a key follows without indentation.
    """,
    re.VERBOSE,
)


def open_reader(file: File, chunk_bytes: int, count_rows: bool, version: int) -> FileReader:
    with reading(file.name):
        file = with_revision(file)
        packaging, head = detect_packaging(file)
        table_kind = match_magic(head, TABLE_MAGIC)
        if table_kind:
            if packaging.compression:
                raise InputError(f"{file.name} is a table inside a compressed file. Unpack it.")
            # Each chunk of a row group fetches all of it, so on the hub a group is cut only if it must be.
            is_fetched = file.location.startswith(storage.HUB_PREFIX) and version > 1
            return TableFile(file, kind=table_kind, chunk_bytes=sys.maxsize if is_fetched else chunk_bytes)

        if head.startswith(_ZIP_MAGIC) and is_spreadsheet(file):
            return SpreadsheetFile(file, chunk_bytes)

        splitter = _choose_splitter(file, head)
        if not packaging.is_seekable:
            return StreamedFile(
                file, splitter, packaging, chunk_bytes=chunk_bytes, count_rows=count_rows, version=version
            )
        if isinstance(splitter, JsonLines) and not count_rows:
            return RangedFile(file=file, splitter=splitter, chunk_bytes=chunk_bytes)
        if isinstance(splitter, PlainText) and not count_rows:
            return RangedFile(file=file, splitter=splitter, chunk_bytes=PASSAGE_BYTES)
        return ScannedFile(file, splitter, chunk_bytes=chunk_bytes)


def _choose_splitter(file: File, head: bytes) -> Splitter:
    """JSON is recognized under any suffix. CSV, TSV and plain text need theirs."""
    problem = match_magic(head, _UNSUPPORTED_MAGIC)
    if problem:
        raise InputError(f"{file.name} {problem}")
    suffix = data_suffix(file.location)
    is_binary = head[:_BINARY_CHECK_BYTES].count(b"\0") > _MAX_ZERO_BYTES
    if suffix in _TABLE_SUFFIXES or is_binary:
        raise InputError(f"{file.name} is damaged, or of another kind: {_SUPPORTED}.")

    text = head.removeprefix(codecs.BOM_UTF8).lstrip()
    if suffix in ("csv", "tsv") and not _STARTS_LIKE_JSON.match(text):
        return detect_dialect(file.name, head, prefer_tabs=suffix == "tsv")
    if suffix in MARKDOWN or (suffix == "txt" and not _STARTS_LIKE_JSONL.match(text)):
        first_line = text.partition(b"\n")[0].decode(errors="replace")
        return PlainText(starts_like_a_table=count_known_columns(first_line.strip().split("\t")) > 1)
    list_start = find_wrapped_rows(head) if text.startswith(b"{") else None
    if list_start:
        return JsonItems(file_name=file.name, depth=1, list_start=list_start)
    if text.startswith(b"[") and not _JSONL_STARTING_WITH_BRACKET.match(text):
        return JsonItems(file_name=file.name, depth=1)
    if _MULTILINE_OBJECT.match(text) or _is_one_object_on_several_lines(text):
        return JsonItems(file_name=file.name, depth=0)
    if suffix is None and not text.startswith((b"{", b"[")):
        raise InputError(f"Cannot tell what {file.name} holds: {_SUPPORTED}. Give it the ending that fits.")
    return JsonLines()


def _is_one_object_on_several_lines(text: bytes) -> bool:
    try:
        return b"\n" in text.rstrip() and isinstance(json.loads(text), dict)
    except (ValueError, RecursionError):
        return False
