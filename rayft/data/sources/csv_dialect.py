"""Finds the delimiter, the quoting and the header of a CSV or TSV file from its first rows."""

from __future__ import annotations

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from rayft.data.columns import find_sides, plain_name, purpose_of
from rayft.data.sources.delimited import Delimited, column_name
from rayft.errors import InputError

_SAMPLE_ROWS = 100
_MAX_TITLE_ROWS = 20
# Excel's way to name the delimiter: a first line such as `sep=;`. A byte order mark may come before it.
_DECLARED_DELIMITER = re.compile(rb"(?:\xef\xbb\xbf)?sep=([ !#-~\t])\r?\n")


class _Fit(NamedTuple):
    """How well a dialect fits the sample. Fits compare field by field, and higher is better."""

    known_columns: int
    # The fraction of the table's rows that have as many cells as the header.
    regular_fraction: float


_NO_FIT = _Fit(known_columns=-1, regular_fraction=0)


def detect_dialect(file_name: str, head: bytes, prefer_tabs: bool) -> Delimited:
    """The dialect that fits `head`, the beginning of the file, best. Of equally good ones, the first wins."""
    scored = [_try_dialect(candidate, head) for candidate in _candidates(file_name, head, prefer_tabs)]
    _, best = max(scored, key=lambda pair: pair[0])
    if not best.header:
        raise InputError(f"{file_name} has no header. Its first row must name the columns.")
    check_header(file_name, map(column_name, best.header))
    return best


def check_header(file_name: str, header: Iterable[str]) -> None:
    name_counts = Counter(plain_name(column) for column in header if column.strip())
    for name, count in name_counts.items():
        if count > 1:
            raise InputError(
                f"{file_name} has two columns named {name[:50]!r}. Its first row must give each its own name."
            )


def _candidates(file_name: str, head: bytes, prefer_tabs: bool) -> list[Delimited]:
    delimiters = "\t,;|" if prefer_tabs else ",;\t|"
    declared = _DECLARED_DELIMITER.match(head)
    if declared:
        delimiters = declared[1].decode()
    candidates = []
    for delimiter in delimiters:
        candidates.append(Delimited(file_name=file_name, delimiter=delimiter, quoted=True))
        if delimiter == "\t":
            # Many TSV files have no quoting at all, and quotes in their text.
            candidates.append(Delimited(file_name=file_name, delimiter=delimiter, quoted=False))
    return candidates


def _try_dialect(candidate: Delimited, head: bytes) -> tuple[_Fit, Delimited]:
    """How well the candidate fits, and the candidate with the header that it finds."""
    rows = _sample_rows(candidate, head)
    if not rows:
        return _NO_FIT, candidate
    header_index = find_header(rows)
    header = rows[header_index]
    if not header:
        return _NO_FIT, candidate

    # Any wrong delimiter gives one column in every row, so that counts for nothing.
    regular_fraction = 0.0
    if len(header) > 1:
        table = rows[header_index:]
        # A table is longer than its title. A late row that looks like a header must not fit perfectly.
        regular_fraction = sum(len(row) == len(header) for row in table) / max(len(table), header_index)
    fit = _Fit(known_columns=count_known_columns(header), regular_fraction=regular_fraction)
    return fit, replace(candidate, header=tuple(header), num_title_rows=header_index)


def _sample_rows(candidate: Delimited, head: bytes) -> list[list[str]]:
    """A broken row has no cells."""
    rows = []
    # The head may end inside a quoted cell.
    with suppress(csv.Error):
        for cells, _ in islice(candidate.raw_rows(io.BytesIO(head), offset=0), _SAMPLE_ROWS):
            rows.append(cells if isinstance(cells, list) else [])
    return rows


def find_header(rows: list[list[str]]) -> int:
    """The index of the first row that looks like a header, unless another has clearly more known column names."""
    width = Counter(len(row) for row in rows).most_common(1)[0][0]
    used_columns: set[int] = set()
    for row in rows:
        if len(row) == width:
            used_columns.update(index for index, cell in enumerate(row) if cell.strip())

    top_rows = rows[:_MAX_TITLE_ROWS]
    plausible = (index for index, row in enumerate(top_rows) if _looks_like_header(row, width, len(used_columns)))
    first_plausible = next(plausible, 0)

    known_counts = [count_known_columns(row) for row in top_rows]
    most_known = max(known_counts)
    if most_known > max(1, known_counts[first_plausible]):
        return known_counts.index(most_known)
    return first_plausible


def _looks_like_header(row: list[str], width: int, num_used_columns: int) -> bool:
    # pandas leaves the name of its index, the first column, empty.
    if width > 1 and len(row) == width and all(row[1:]):
        return True
    num_filled = sum(bool(cell.strip()) for cell in row)
    if num_filled == 0:
        return False
    if count_known_columns(row) == num_filled:
        return True
    # A title fills few of the table's columns.
    return len(row) >= width and num_filled > num_used_columns / 2


def count_known_columns(row: list[str]) -> int:
    names = tuple(map(column_name, row))
    return sum(purpose_of(name) is not None for name in names) + len(find_sides(names, ()))
