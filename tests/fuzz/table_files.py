"""Cases for Parquet, Arrow and xlsx."""

import io
import re
import warnings
import zipfile
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
from fuzz.mutations import mutate_bytes
from fuzz.runner import ACCEPTED, COMPARED
from fuzz.text_files import read_in_every_way, some_rows

_MESSAGE = pa.struct({"role": pa.string(), "content": pa.large_string()})
# Each with a value that it can hold.
COLUMN_TYPES = [
    (pa.string(), "x"),
    (pa.string_view(), "longer than twelve bytes"),
    (pa.binary(), b"\xff"),
    (pa.null(), None),
    (pa.float32(), 0.1),
    (pa.uint64(), 2**64 - 1),
    (pa.decimal128(10, 2), 1),
    (pa.date32(), 2**31 - 1),
    (pa.time64("ns"), 1),
    (pa.duration("s"), 2**62),
    (pa.timestamp("ns", "UTC"), 1),
    (pa.timestamp("s", "No/Zone"), 1),
    (pa.dictionary(pa.int32(), pa.string()), "x"),
    (pa.list_(pa.int32()), [1, None]),
    (pa.list_(pa.int32(), 2), [1, 2]),
    (pa.large_list(_MESSAGE), [{"role": "user", "content": "x"}, None]),
    (pa.map_(pa.string(), pa.string()), [("a", "x"), ("b", None)]),
    (pa.map_(pa.list_(pa.int8()), pa.string()), [([1], "x")]),
    (pa.struct([("a", pa.int8()), ("a", pa.int8())]), (1, 2)),
]
_XML_TOKENS = [b"<", b">", b'"', b"&", b"<c/>", b"<row/>", b"</row>", b"<f>A1</f>", b"<v/>", b"&#0;", b"\xff"]
_XML_NUMBERS = [b"0", b"1", b"2", b"3", b"-1", b"40", b"1.5", b"1e999", b"99999999999", b"9" * 5000, b""]
_XML_COLUMNS = [b"A", b"B", b"C", b"XFD", b"ZZZZ", b""]


def _some_table(rng):
    table = pa.Table.from_pylist(some_rows(rng))
    for name in rng.sample(["one", "two", "", "answer"], rng.choice([0, 1, 1, 2])):
        column_type, value = rng.choice(COLUMN_TYPES)
        table = table.append_column(name, pa.array([value] * len(table), column_type))
    return table.select([]) if rng.random() < 0.02 else table


def _write_parquet(rng, table, sink):
    compression = rng.choice(["none", "snappy"])
    pq.write_table(table, sink, row_group_size=7, compression=compression, store_schema=rng.random() < 0.3)


def _write_arrow(rng, table, sink):
    new_writer = rng.choice([pa.ipc.new_file, pa.ipc.new_stream])
    options = pa.ipc.IpcWriteOptions(compression=rng.choice([None, None, None, "lz4"]))
    with new_writer(sink, table.schema, options=options) as writer:
        writer.write_table(table, max_chunksize=7)


def _read_with_arrow(content):
    """The names and the values of the columns of text. None if Arrow refuses the file."""
    try:
        if content.startswith(b"PAR1"):
            table = pq.ParquetFile(pa.BufferReader(content)).read(use_threads=False)
        else:
            table = (pa.ipc.open_file if content.startswith(b"ARROW1") else pa.ipc.open_stream)(content).read_all()
        table.validate(full=True)
        columns = zip(table.column_names, table.columns, strict=True)
        return [(name, column.to_pylist()) for name, column in columns if column.type == pa.string()]
    except (pa.ArrowException, OSError, ValueError):
        return None


def check_table(rng):
    sink = io.BytesIO()
    rng.choice([_write_parquet, _write_arrow])(rng, _some_table(rng), sink)
    content = sink.getvalue()
    if rng.random() < 0.85:
        content = mutate_bytes(rng, content, keep_length=rng.random() < 0.9)
    Path("rows.arrow").write_bytes(content)
    rows = [value for _, value in read_in_every_way(rng, "rows.arrow")]
    columns = _read_with_arrow(content)
    if not columns:
        return ACCEPTED
    for name, values in columns:
        assert [row[name] for row in rows] == values, f"the column {name!r} differs"
    return COMPARED


def _workbook_parts(rng):
    book = openpyxl.Workbook()
    book.active.append(["question", "answer"])
    for number in range(rng.choice([2, 6])):
        book.active.append([f"q{number}", rng.choice(["a", 1.5, True, "=A1", "#N/A", None])])
    book.active["B3"].number_format = rng.choice(["0%", "000", "yyyy-mm-dd"])
    if rng.random() < 0.3:
        book.active.merge_cells("B2:B3")
    sink = io.BytesIO()
    book.save(sink)
    with zipfile.ZipFile(sink) as archive:
        # The properties hold the time of day.
        return {name: archive.read(name) for name in archive.namelist() if name != "docProps/core.xml"}


def _mutate_xml(rng, xml):
    """Mostly a number or a column's letters, which leaves the XML well formed."""
    pattern, values = rng.choice([(rb'\d+(?=[":<])', _XML_NUMBERS), (rb'(?<=[":])[A-Z]+(?=\d)', _XML_COLUMNS)])
    places = list(re.finditer(pattern, xml))
    if not places or rng.random() < 0.2:
        return mutate_bytes(rng, xml, _XML_TOKENS)
    place = rng.choice(places)
    return xml[: place.start()] + rng.choice(values) + xml[place.end() :]


def check_spreadsheet(rng):
    parts = _workbook_parts(rng)
    name = rng.choice(list(parts)) if rng.random() < 0.25 else "xl/worksheets/sheet1.xml"
    parts[name] = _mutate_xml(rng, parts[name])
    sink = io.BytesIO()
    with zipfile.ZipFile(sink, "w") as archive:
        for name, xml in parts.items():
            archive.writestr(zipfile.ZipInfo(name), xml, zipfile.ZIP_DEFLATED)
    content = sink.getvalue()
    if rng.random() < 0.2:
        content = mutate_bytes(rng, content, keep_length=True)
    Path("rows.xlsx").write_bytes(content)
    found = read_in_every_way(rng, "rows.xlsx")
    questions = _questions_in(content, parts["xl/worksheets/sheet1.xml"])
    if not questions:
        return ACCEPTED
    rejected = sum(isinstance(value, str) for _, value in found)
    read = {cell for _, value in found if isinstance(value, dict) for cell in value.values()}
    assert len(questions - read) <= rejected, f"{questions - read} are lost"
    return COMPARED


def _questions_in(content, sheet_xml):
    """By openpyxl's other reader, which loads the whole sheet. Empty if it refuses, or the header has changed."""
    # That reader makes every cell of a merged range, and of the area that it is asked for.
    if re.search(rb'"[A-Z]*\d{4}|:[A-Z]*\d{4}"|[":][A-Z]{3,}\d', sheet_xml):
        return set()
    try:
        with warnings.catch_warnings(action="ignore"):
            rows = list(openpyxl.load_workbook(io.BytesIO(content), data_only=True).active.values)
    except Exception:
        return set()
    if not rows or rows[0][:2] != ("question", "answer"):
        return set()
    return {cell for cells in rows[1:] for cell in cells if re.fullmatch(r"q\d", str(cell))}
