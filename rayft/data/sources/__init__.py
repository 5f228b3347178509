"""Opens the data that an entry of `dataset` names.

An entry becomes a `Source`, which yields chunks that any node can read:

    listing.py, hub.py     find the files
    file_kinds.py          recognizes each file, and picks its reader
    streams.py             removes compression, and converts text to UTF-8
    splitters.py           cuts JSON and plain text into rows; delimited.py does the same for CSV and TSV
    csv_dialect.py         finds the delimiter and the header of CSV and TSV
    texts.py, tables.py    group the rows of text files, and of Parquet and Arrow files, into chunks
    files.py               joins many files into one source
    sampled.py             picks the rows of `NAME#N`
    caller.py              reads a `ray.data.Dataset` in place of files
"""

from __future__ import annotations

import os
import re

from rayft import storage
from rayft.data.sources.base import CHUNK_BYTES
from rayft.data.sources.files import FileSource
from rayft.data.sources.hub import could_be_on_hub, list_hub_files
from rayft.data.sources.listing import list_files
from rayft.data.sources.sampled import SampledSource
from rayft.data.sources.streams import reading
from rayft.errors import InputError

_NAME_WITH_COUNT = re.compile(r"(?P<name>.+)#(?P<count>\d+)", re.DOTALL)


def split_count(entry: str) -> tuple[str, int | None]:
    """Splits `NAME#N` into the name and the number of rows, unless a file has that whole name."""
    match = _NAME_WITH_COUNT.fullmatch(entry)
    if not match or os.path.exists(entry):
        return entry, None
    return match["name"], int(match["count"])


def anchored(entry: str) -> str:
    """The entry in a form that means the same from any directory."""
    name, _ = split_count(entry)
    return entry if could_be_on_hub(name) else storage.absolute(entry)


def open_source(
    entry: str, seed: int, validation: bool = False, chunk_bytes: int = CHUNK_BYTES
) -> FileSource | SampledSource:
    name, num_rows = split_count(entry)
    name = name.removeprefix("hf://datasets/")
    with reading(name):
        if could_be_on_hub(name):
            files = list_hub_files(name, validation)
            notes: list[str] = []
        else:
            files, notes = list_files(name, validation)
    if not files:
        is_relative = storage.absolute(name) != name
        where = f" in {os.getcwd()}" if is_relative else ""
        raise InputError(f"There is no file or folder {name}{where}.")

    source = FileSource(name, files, notes=notes, chunk_bytes=chunk_bytes, count_rows=num_rows is not None)
    if num_rows is None:
        return source
    return SampledSource(entry, source, num_rows=num_rows, seed=seed)
