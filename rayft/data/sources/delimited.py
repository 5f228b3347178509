"""Cuts CSV and TSV into rows. Every cell is text."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import IO

from rayft.data.rows import BadRow
from rayft.data.sources.splitters import MAX_ROW_BYTES, Item, Position, decode_text, read_line, too_large
from rayft.errors import InputError


class _Lines:
    """Gives `csv.reader` its lines, and tracks the byte offset, which that reader does not."""

    def __init__(self, stream: IO[bytes], offset: int) -> None:
        self._stream = stream
        self.offset = offset
        self.saw_oversized_line = False

    def __iter__(self) -> Iterator[str]:
        while True:
            line, length = read_line(self._stream)
            if not length:
                return
            self.offset += length
            if line is None:
                self.saw_oversized_line = True
                yield "\n"
            else:
                yield decode_text(line)


@dataclass(frozen=True)
class Delimited:
    file_name: str
    delimiter: str
    quoted: bool = True
    header: tuple[str, ...] = ()
    # How many rows above the header are not blank.
    num_title_rows: int = 0

    def items(self, stream: IO[bytes], start: Position) -> Iterator[Item]:
        rows = self.raw_rows(stream, start.offset)
        if start.offset == 0:
            rows = islice(rows, self.num_title_rows + 1, None)
        number = start.number
        try:
            for cells, end_offset in rows:
                value = cells if isinstance(cells, BadRow) else self._fields(cells)
                yield Item(number=number, value=value, next_position=Position(offset=end_offset, number=number + 1))
                number += 1
        except csv.Error as error:
            # The row cannot be skipped: the open quote may have swallowed any number of rows.
            raise InputError(
                f"{self.file_name}: a quote in row {number} is not closed properly ({error}). Fix it there: inside "
                "quotes, a quote is written twice."
            ) from None

    def raw_rows(self, stream: IO[bytes], offset: int) -> Iterator[tuple[list[str] | BadRow, int]]:
        """The cells of each row that is not blank, with the offset after it. Titles and the header are rows too."""
        csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
        lines = _Lines(stream, offset)
        reader = csv.reader(
            lines,
            delimiter=self.delimiter,
            quoting=csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE,
            skipinitialspace=self._has_space_after_delimiter(),
            strict=True,
        )
        while True:
            lines_before = reader.line_num
            lines.saw_oversized_line = False
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                spans_several_lines = reader.line_num - lines_before > 1
                if spans_several_lines:
                    raise
                yield BadRow("broken CSV", str(error)), lines.offset
                continue
            if lines.saw_oversized_line:
                yield too_large(), lines.offset
            elif any(cell.strip() for cell in cells):
                yield cells, lines.offset

    def _has_space_after_delimiter(self) -> bool:
        """Some files put a space after each comma, in the header too. In other files such a space is text."""
        return len(self.header) > 1 and all(name.startswith(" ") for name in self.header[1:])

    def _fields(self, cells: list[str]) -> dict[str, str] | BadRow:
        # Spreadsheets add columns without a name at the right, which a row need not fill.
        num_columns = max(index for index, name in enumerate(self.header) if name.strip()) + 1
        extra_cells = cells[len(self.header) :]
        if len(cells) < num_columns or any(cell.strip() for cell in extra_cells):
            detail = f"{len(cells)} cells under {num_columns} columns; quote text that holds a separator"
            return BadRow("broken CSV", detail)
        if num_columns > 1 and self._encloses_rows(cells):
            detail = (
                "a quote seems to enclose further rows; if it is stray, double it and quote the cell, or else use JSONL"
            )
            return BadRow("broken CSV", detail)
        if self._repeats_header(cells):
            return BadRow("repeated header")
        return {column_name(name): cell for name, cell in zip(self.header, cells, strict=False) if name.strip()}

    def _encloses_rows(self, cells: list[str]) -> bool:
        """Two stray quotes make one cell of the rows between them."""
        if self.delimiter == "\t":
            return any(_looks_like_tsv_rows(cell) for cell in cells)
        text = self.delimiter.join(cells)
        if "\n" not in text.strip():
            return False
        # In prose, a space follows the sign.
        separator = re.compile(re.escape(self.delimiter) + ("" if self._has_space_after_delimiter() else "(?! )"))
        lines = [line for line in text.split("\n") if line.strip()]
        # Two lines are too often like that by chance.
        return len(lines) > 2 and all(len(separator.findall(line)) == len(cells) - 1 for line in lines)

    def _repeats_header(self, cells: list[str]) -> bool:
        # The first cell settles it for almost every row, which is faster.
        if cells[0].strip() != self.header[0].strip():
            return False
        return [cell.strip() for cell in cells] == [name.strip() for name in self.header]


def column_name(header_cell: str) -> str:
    return header_cell.strip().strip('"')


def _looks_like_tsv_rows(cell: str) -> bool:
    if "\n" not in cell:
        return False
    later_lines = cell.split("\n")[1:]
    return all("\t" in line.lstrip() for line in later_lines)
