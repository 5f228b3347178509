"""Opens the data that an entry of `dataset` names.

An entry becomes a `Source`, which yields chunks that any node can read:

    listing.py             finds the files of a path
    hub.py, hub_splits.py  find those of a data set on the hub
    file_kinds.py          recognizes each file, and picks its reader
    streams.py             removes compression, and converts text to UTF-8
    changes.py             notices that a file has changed
    splitters.py           cuts JSON and plain text into rows; delimited.py does the same for CSV and TSV
    csv_dialect.py         finds the delimiter and the header of CSV and TSV
    wrapped_rows.py        finds a list of rows under a key
    texts.py, tables.py    group the rows of text files, and of Parquet and Arrow files, into chunks
    row_groups.py          lists and reads the parts of those tables; cells.py turns them into Python objects
    spreadsheets.py        reads xlsx
    files.py               joins many files into one source
    mixes.py               shuffles the chunks, so that each block of a file is needed for a short time
    remote.py              fetches those blocks from a store
    sampled.py             picks the rows of `NAME#N`
    sliced.py              picks those of `NAME[A:B]`
    caller.py              reads a data set of the calling program in place of files
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable

from rayft import storage
from rayft.data.sources.base import CHUNK_BYTES, DATA_VERSION, Use
from rayft.data.sources.files import FileSource
from rayft.data.sources.hub import Hub, could_be_on_hub
from rayft.data.sources.listing import list_files
from rayft.data.sources.sampled import CountedChunks, SampledSource
from rayft.data.sources.sliced import RANGE_SUFFIX, RowRange, SlicedSource
from rayft.data.sources.streams import reading
from rayft.errors import InputError

_NAME_WITH_COUNT = re.compile(r"(?P<name>.+)#(?P<count>\d+)", re.DOTALL)
_COUNT_DIGITS = 12


def split_count(entry: str) -> tuple[str, int | None]:
    """Splits `NAME#N` into the name and the number of rows, unless a file has that whole name."""
    match = _NAME_WITH_COUNT.fullmatch(entry)
    if not match or os.path.exists(entry):
        return entry, None
    digits = match["count"].lstrip("0") or "0"
    if len(digits) > _COUNT_DIGITS:
        raise InputError(f"The number of rows after {match['name']}# must be from 1 to {10**_COUNT_DIGITS - 1:,}.")
    return match["name"], int(digits)


def split_range(entry: str) -> tuple[str, RowRange | None]:
    """As `split_count`, for `NAME[A:B]`."""
    match = RANGE_SUFFIX.search(entry)
    if not match or os.path.exists(entry):
        return entry, None
    return entry[: match.start()], RowRange(start=match[1] or "", stop=match[2] or "")


def name_of(entry: str) -> str:
    """The entry without its choice of rows."""
    return split_count(split_range(entry)[0])[0]


def anchored(entry: str) -> str:
    """The entry in a form that means the same from any directory."""
    return entry if could_be_on_hub(name_of(entry)) else storage.absolute(entry)


def open_source(
    entry: str,
    seed: int,
    use: Use = Use.TRAINING,
    chunk_bytes: int = CHUNK_BYTES,
    version: int = DATA_VERSION,
    hub: Hub | None = None,
    max_samples: int | None = None,
) -> FileSource | SampledSource | SlicedSource:
    name, row_range = split_range(entry)
    name, num_rows = split_count(name)
    if row_range and num_rows is not None:
        raise InputError(f"{entry} has both #N and a range of rows. Keep one.")
    is_on_hub = could_be_on_hub(name)
    with reading(name):
        if is_on_hub:
            files, notes = (hub or Hub()).list_files(name, use, version)
        else:
            files, notes = list_files(name, use, version)
    if not files:
        is_relative = storage.absolute(name) != name
        where = f" in {os.getcwd()}" if is_relative else ""
        cure = " Check its bucket and its path, and the store's endpoint." if storage.is_on_a_store(name) else ""
        raise InputError(f"There is no file or folder {name}{where}.{cure}")

    def open_files(count_rows: bool) -> FileSource:
        return FileSource(name, files, notes=notes, chunk_bytes=chunk_bytes, count_rows=count_rows, version=version)

    if num_rows is None and (row_range or max_samples):
        return _open_range(entry, open_files, row_range or RowRange(stop=str(max_samples)), max_samples)
    if num_rows is None:
        return open_files(count_rows=False)
    num_rows = min(num_rows, max_samples or num_rows)
    if is_on_hub and version > 1:
        # Counting the lines of a file would mean downloading it.
        source = open_files(count_rows=False)
        counted = source if source.has_counted_rows else CountedChunks(source, num_rows, seed)
        return SampledSource(entry, counted, num_rows=num_rows, seed=seed)
    return SampledSource(entry, open_files(count_rows=True), num_rows=num_rows, seed=seed)


def _open_range(
    entry: str, open_files: Callable[[bool], FileSource], row_range: RowRange, max_samples: int | None
) -> FileSource | SlicedSource:
    """Rows are counted only as far as the range needs."""
    whole = open_files(row_range.needs_total)
    counted = whole if row_range.needs_total else CountedChunks(whole, int(row_range.stop) + 1, seed=None)
    rows = row_range.of(counted.num_rows)[:max_samples]
    return whole if len(rows) == counted.num_rows else SlicedSource(entry, counted, rows)
