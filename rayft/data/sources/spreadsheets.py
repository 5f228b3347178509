"""Excel's xlsx files. One is read whole at start-up, since its cells can only be reached in order."""

from __future__ import annotations

import datetime
import io
import re
import warnings
import zipfile
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate
from typing import Any, NamedTuple

from rayft import storage
from rayft.data.rows import BadRow, Origin
from rayft.data.sources.base import BLOCK_BYTES, MIB, File, InMemoryChunk, Piece, Record, group_records
from rayft.data.sources.changes import open_unchanged
from rayft.data.sources.csv_dialect import check_header, count_known_columns, find_header
from rayft.errors import InputError, first_line

MAX_UNPACKED_BYTES = 128 * MIB
# Of a sheet, with the empty ones between its cells. A few bytes can place a cell at any distance.
MAX_CELLS = 32_000_000
_HEADER_SAMPLE_ROWS = 100
_WORKBOOK = "xl/workbook.xml"
_CELL = re.compile(rb"<(?:\w+:)?c[\s/>]")
# openpyxl tells neither of these when it streams a sheet. The second has no result, not even an empty text.
_MERGED = re.compile(rb'<(?:\w+:)?mergeCell ref="([A-Z]+)(\d+):[A-Z]+(\d+)"')
_BARE_FORMULA = re.compile(rb'<c r="([A-Z]+)(\d+)"(?![^>]*t="str")[^>]*><f[^>]*>[^<]*(?:</f>)?(?:<v ?/>|<v></v>)?</c>')
# Excel keeps this many digits of a number.
_DIGITS = 15


class _Sheet(NamedTuple):
    title: str
    header: list[str]
    has_title_rows: bool
    is_hidden: bool
    # Those below the header that are not blank, each with its number.
    rows: list[tuple[int, list[str | BadRow]]]

    @property
    def columns(self) -> set[str]:
        return {name.strip().lower() for name in self.header if name.strip()}


def is_spreadsheet(file: File) -> bool:
    try:
        with open_unchanged(file, read_ahead=BLOCK_BYTES) as raw, zipfile.ZipFile(raw) as archive:
            return _WORKBOOK in archive.namelist()
    except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError):
        return False


class SpreadsheetFile:
    """The visible sheet with the most known columns, and all others that have the same columns."""

    largest_part = 0

    def __init__(self, file: File, chunk_bytes: int) -> None:
        self.file = file
        sheets = _read_sheets(file)
        visible = [sheet for sheet in sheets if not sheet.is_hidden]
        main = max(visible, key=lambda sheet: (count_known_columns(sheet.header), len(sheet.rows)), default=None)
        used = [sheet for sheet in visible if main and sheet.columns == main.columns]
        self.notes = _notes(file, used, others=[sheet for sheet in sheets if sheet not in used])
        records: list[Record] = []
        for sheet in used:
            check_header(file.name, sheet.header)
            records += _records(sheet, file.name if len(used) == 1 else f"{file.name}, sheet {sheet.title}")
        self._chunks: list[InMemoryChunk] = list(group_records(records, chunk_bytes))
        self._rows_before = list(accumulate((len(chunk.records) for chunk in self._chunks), initial=0))
        self._bytes_before = list(accumulate((chunk.size for chunk in self._chunks), initial=0))
        self.size = float(self._bytes_before[-1])
        self.num_chunks = len(self._chunks)
        self.num_rows = len(records)

    def stored_offset(self, chunk: int) -> int:
        return self._bytes_before[chunk]

    def piece(self, index: int, shuffled: bool) -> Piece:
        rows = range(self._rows_before[index], self._rows_before[index + 1])
        return Piece(chunk=self._chunks[index], size=self._chunks[index].size, rows=rows)


def _notes(file: File, used: list[_Sheet], others: list[_Sheet]) -> list[str]:
    notes = []
    if others:
        titles = ", ".join(sheet.title for sheet in others)
        notes.append(f"{file.name}: sheets that are hidden or have other columns are left out: {titles}.")
    if len(used) > 1:
        notes.append(f"{file.name}: all of these sheets are read: {', '.join(sheet.title for sheet in used)}.")
    if any(sheet.has_title_rows for sheet in used):
        notes.append(f"{file.name}: the rows above the header ({', '.join(used[0].header)[:80]}) are skipped.")
    return notes


def _records(sheet: _Sheet, source: str) -> Iterator[Record]:
    for number, cells in sheet.rows:
        named = {}
        for index, (name, cell) in enumerate(zip(sheet.header, cells, strict=True), start=1):
            if name.strip() or cell:
                named[name.strip() or f"number {index}, which has no name"] = cell
        problem = next((cell for cell in named.values() if isinstance(cell, BadRow)), None)
        if cells == sheet.header:
            problem = BadRow("repeated header")
        yield Record(origin=Origin(source=source, line=number), value=problem or named)


def _read_sheets(file: File) -> list[_Sheet]:
    # They take a quarter of a second.
    import openpyxl
    from openpyxl.reader.workbook import WorkbookParser

    try:
        with open_unchanged(file, read_ahead=BLOCK_BYTES) as raw, zipfile.ZipFile(raw) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise InputError(f"{file.name} is over {MAX_UNPACKED_BYTES // MIB} MiB unpacked. Save it as CSV.")
        with warnings.catch_warnings(action="ignore"):
            content = storage.read(file.location)
            book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
            archive = zipfile.ZipFile(io.BytesIO(content))
            parser = WorkbookParser(archive, _WORKBOOK)
            parser.parse()
            paths = {sheet.name: relation.target for sheet, relation in parser.find_sheets()}
            sheets = [_read_sheet(file, sheet, archive.read(paths[sheet.title])) for sheet in book.worksheets]
    except InputError:
        raise
    except Exception as error:  # A damaged workbook fails in the zip reader, the XML parser or openpyxl.
        raise _damaged(file, first_line(error)) from error
    return [sheet for sheet in sheets if sheet]


def _read_sheet(file: File, sheet: Any, xml: bytes) -> _Sheet | None:
    cells_by_row = _read_cells(file, sheet, xml)
    for letters, number in _BARE_FORMULA.findall(xml):
        detail = f"the formula in {(letters + number).decode()} has no result; open the file in Excel, and save it"
        _put(cells_by_row[int(number)], _column_index(letters), BadRow("broken cell", detail))
    for texts in cells_by_row.values():
        while texts and isinstance(texts[-1], str) and not texts[-1].strip():
            texts.pop()
    _fill_merged_cells(cells_by_row, xml)
    rows = [(number, texts) for number, texts in cells_by_row.items() if texts]
    if not rows:
        return None
    width = max(len(texts) for _, texts in rows)
    if width * len(rows) > MAX_CELLS:
        raise _too_many_cells(file, sheet)
    for _, texts in rows:
        texts += [""] * (width - len(texts))
    top = [[str(text) for text in texts] for _, texts in rows[:_HEADER_SAMPLE_ROWS]]
    index = find_header(top)
    return _Sheet(
        title=sheet.title,
        header=top[index],
        has_title_rows=index > 0,
        is_hidden=sheet.sheet_state != "visible",
        rows=rows[index + 1 :],
    )


def _read_cells(file: File, sheet: Any, xml: bytes) -> dict[int, list[str | BadRow]]:
    """By the numbers of the rows that have any."""
    from openpyxl.cell.read_only import ReadOnlyCell

    # Some programs store a wrong size for the sheet.
    sheet.reset_dimensions()
    cells_by_row = {}
    area = 0
    num_stored = 0
    for number, cells in enumerate(sheet.iter_rows(), start=1):
        area += len(cells) or 1
        if area > MAX_CELLS:
            raise _too_many_cells(file, sheet)
        if cells:
            cells_by_row[number] = [_text_of(cell) for cell in cells]
            num_stored += sum(isinstance(cell, ReadOnlyCell) for cell in cells)
    # openpyxl drops a row or a cell that is out of order, without an error.
    if num_stored < sum(1 for _ in _CELL.finditer(xml)):
        raise _damaged(file, f"the cells of the sheet {sheet.title} are out of order")
    return cells_by_row


def _damaged(file: File, problem: str) -> InputError:
    return InputError(f"{file.name} is a damaged spreadsheet ({problem}). Save it again.")


def _too_many_cells(file: File, sheet: Any) -> InputError:
    return InputError(
        f"{file.name}: the sheet {sheet.title} spans more than {MAX_CELLS:,} cells. "
        "Delete the rows and columns beyond its table, or save it as CSV."
    )


def _fill_merged_cells(cells_by_row: dict[int, list[str | BadRow]], xml: bytes) -> None:
    """A cell that spans rows is a part of each of them that has anything else."""
    numbers = list(cells_by_row)
    for letters, first, last in _MERGED.findall(xml):
        column = _column_index(letters)
        value = cells_by_row.get(int(first), [])[column : column + 1]
        for number in numbers[bisect_right(numbers, int(first)) : bisect_right(numbers, int(last))]:
            if value and cells_by_row[number]:
                _put(cells_by_row[number], column, value[0])


def _column_index(letters: bytes) -> int:
    from openpyxl.utils import column_index_from_string

    return column_index_from_string(letters.decode()) - 1


def _put(texts: list[str | BadRow], index: int, value: str | BadRow) -> None:
    texts += [""] * (index + 1 - len(texts))
    texts[index] = value


def _text_of(cell: Any) -> str | BadRow:
    value = cell.value
    if value is None:
        return ""
    if cell.data_type == "e":
        return BadRow("broken cell", f"{cell.coordinate} is {value}")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number_text(value, cell.number_format)
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    # So Excel stores a carriage return.
    return str(value).replace("_x000D_", "\r").replace("\r\n", "\n")


def _number_text(value: float, number_format: str) -> str:
    """With all its digits. Of its format, only a percent sign and leading zeros change what it says."""
    if number_format.endswith("%"):
        return f"{100 * value:.{_DIGITS}g}%"
    text = str(value) if isinstance(value, int) else f"{value:.{_DIGITS}g}"
    return text.zfill(len(number_format)) if set(number_format) == {"0"} else text
