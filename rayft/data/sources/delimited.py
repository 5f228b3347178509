"""CSV and TSV. Every cell is text."""

from __future__ import annotations

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import IO, Any

from rayft.data.examples import BadRow
from rayft.data.formats import plain_name, purpose_of
from rayft.data.sources.splitters import MAX_ROW_BYTES, Item, Place, read_line, too_large
from rayft.errors import InputError

_SAMPLE_ROWS = 100
_MOST_TITLE_ROWS = 20


@dataclass(frozen=True)
class Delimited:
    name: str
    delimiter: str
    quoted: bool = True
    header: tuple[str, ...] = ()
    # The rows above the header that are not blank.
    titles: int = 0

    def items(self, stream: IO[bytes], start: Place) -> Iterator[Item]:
        rows, number = self._rows(stream, start.offset), start.number
        try:
            for cells, end in rows if start.offset else islice(rows, self.titles + 1, None):
                yield Item(number, self._fields(cells), Place(end, number + 1))
                number += 1
        except csv.Error as error:
            # Skipping is no option: the open quote may have swallowed any number of rows.
            raise InputError(
                f"{self.name}: a quote in row {number} is not closed properly ({error}). Mend it there: inside "
                "quotes, a quote is written twice."
            ) from None

    def _rows(self, stream: IO[bytes], offset: int) -> Iterator[tuple[list[str] | BadRow, int]]:
        """The rows that are not blank, each with the offset after it."""
        oversized = False

        def lines() -> Iterator[str]:
            nonlocal offset, oversized
            while (found := read_line(stream))[1]:
                line, offset = found[0], offset + found[1]
                oversized |= line is None
                yield (line or b"\n").decode("utf-8-sig", "surrogateescape").replace("\r\n", "\n")

        csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
        options: dict[str, Any] = {"delimiter": self.delimiter, "strict": True}
        # Some files put a space after each comma, the header's too. Only there is it no part of the text.
        options["skipinitialspace"] = len(self.header) > 1 and all(name[:1] == " " for name in self.header[1:])
        reader = csv.reader(lines(), **options, quoting=csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE)
        while True:
            first_line, oversized = reader.line_num, False
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                if reader.line_num - first_line > 1:
                    raise
                yield BadRow("broken CSV", str(error)), offset
                continue
            if oversized:
                yield too_large(), offset
            elif any(cell.strip() for cell in cells):
                yield cells, offset

    def _fields(self, cells: list[str] | BadRow) -> dict[str, str] | BadRow:
        if isinstance(cells, BadRow):
            return cells
        named = max(index for index, name in enumerate(self.header) if name.strip()) + 1
        if len(cells) < named or any(cell.strip() for cell in cells[len(self.header) :]):
            return BadRow("broken CSV", f"{len(cells)} cells under {named} columns; quote text that holds a separator")
        if self.delimiter == "\t" and named > 1 and any(_holds_rows(cell) for cell in cells):
            return BadRow(
                "broken CSV", "a quote seems to enclose further rows; if it is text, double it and quote the cell"
            )
        if cells[0].strip() == self.header[0].strip() and tuple(map(str.strip, cells)) == tuple(
            map(str.strip, self.header)
        ):
            return BadRow("repeated header")
        return {name.strip().strip('"'): cell for name, cell in zip(self.header, cells, strict=False) if name.strip()}


def _holds_rows(cell: str) -> bool:
    return "\n" in cell and all("\t" in line.lstrip() for line in cell.split("\n")[1:])


def sniff_delimited(name: str, head: bytes, tabs: bool) -> Delimited:
    """The separator, quoting and header that fit the beginning of the file best."""
    delimiters = "\t,;|" if tabs else ",;\t|"
    if declared := re.match(rb"(?:\xef\xbb\xbf)?sep=([ -~\t])\r?\n", head):
        delimiters = declared[1].decode()
    # Many TSV files have no quoting at all, and quotes in their text.
    guesses = [Delimited(name, d, quoted) for d in delimiters for quoted in (True, False) if quoted or d == "\t"]
    _, best = max((_fit(guess, head) for guess in guesses), key=lambda scored: scored[0])
    if not best.header:
        raise InputError(f"{name} has no header. Its first row must name the columns.")
    names = Counter(plain_name(column) for column in best.header if column.strip())
    if twice := [column for column, count in names.items() if count > 1]:
        raise InputError(f"{name} has two columns named {twice[0][:50]!r}. Its first row must give each its own name.")
    return best


def _fit(guess: Delimited, head: bytes) -> tuple[tuple[int, float], Delimited]:
    rows: list[list[str]] = []
    with suppress(csv.Error):
        for cells, _ in islice(guess._rows(io.BytesIO(head), 0), _SAMPLE_ROWS):
            rows.append(cells if isinstance(cells, list) else [])
    width = Counter(len(row) for row in rows).most_common(1)[0][0] if rows else 0
    used = len({index for row in rows if len(row) == width for index, cell in enumerate(row) if cell.strip()})

    def known(row: list[str]) -> int:
        return sum(purpose_of(cell.strip().strip('"')) is not None for cell in row)

    def is_header(row: list[str]) -> bool:
        """A title fills few of the table's columns."""
        filled = sum(bool(cell.strip()) for cell in row)
        return filled > 0 and (known(row) == filled or (len(row) >= width and 2 * filled > used))

    top = rows[:_MOST_TITLE_ROWS]
    # pandas leaves the name of its index empty.
    index = next((i for i, row in enumerate(top) if is_header(row) or (len(row) == width > 1 and all(row[1:]))), 0)
    named = max(range(len(top)), key=lambda i: known(top[i]), default=0)
    if top and known(top[named]) > max(1, known(top[index])):
        index = named
    if not rows or not (header := rows[index]):
        return (-1, 0), guess
    regular = sum(len(row) == len(header) for row in rows[index:]) / (len(rows) - index)
    return (known(header), regular * (len(header) > 1)), replace(guess, header=tuple(header), titles=index)
