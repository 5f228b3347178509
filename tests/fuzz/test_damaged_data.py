"""The smallest input for each kind of damage that a reader must notice."""

import gzip
import io
import struct
import zipfile

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fuzz import runner
from fuzz.table_files import COLUMN_TYPES
from support import files, templates, tiny

from rayft import InputError
from rayft.data.parsing import as_text, parse_json
from rayft.data.rows import BadRow
from rayft.data.sources import open_source, spreadsheets
from rayft.data.sources.base import DATA_VERSION
from rayft.data.sources.hub_splits import paths_by_split

PAIRS = [{"question": f"q{number}", "answer": f"a{number}"} for number in range(3)]


@pytest.fixture
def read(tmp_path):
    return lambda name, content, **options: files.rows(files.write(tmp_path / name, content), **options)


def as_arrow(table, new_writer=pa.ipc.new_file):
    sink = io.BytesIO()
    with new_writer(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


def as_parquet(table):
    sink = io.BytesIO()
    pq.write_table(table, sink)
    return sink.getvalue()


def replaced(content, old, new):
    assert content.count(old) == 1
    return content.replace(old, new)


@pytest.mark.parametrize("new_writer", [pa.ipc.new_file, pa.ipc.new_stream])
@pytest.mark.parametrize("column", [["one", "three"], [[{"text": "one"}], [{"text": "three"}]]])
def test_an_offset_that_points_outside_an_arrow_file_is_never_followed(read, new_writer, column):
    content = as_arrow(pa.table({"cells": column}), new_writer)
    content = replaced(content, struct.pack("<3i", 0, 3, 8), struct.pack("<3i", 0, 2**30, 8))
    with pytest.raises(InputError, match="Cannot read"):
        read("rows.arrow", content)


WHOLE_COLUMNS = [pa.array([value, None], column_type) for column_type, value in COLUMN_TYPES]
WHOLE_COLUMNS.append(pa.ExtensionArray.from_storage(pa.json_(), pa.array(["{}", None])))


@pytest.mark.parametrize("column", WHOLE_COLUMNS, ids=lambda column: str(column.type))
def test_a_whole_arrow_file_passes_that_check_with_any_type(read, column):
    text = pa.array(["x", "y"])
    beside_text = pa.StructArray.from_arrays([column, text, column], names=["before", "text", "after"])
    in_a_list = pa.ListArray.from_arrays([0, 2, 2], beside_text)
    table = pa.table({"text": text, "alone": column, "beside_text": beside_text, "in_a_list": in_a_list})
    assert [row["text"] for row in read("rows.arrow", as_arrow(table))] == ["x", "y"]


def test_text_in_an_arrow_file_that_is_not_utf8_costs_only_its_cell(read):
    content = as_arrow(pa.table({"text": ["one", "two"], "parts": [[{"text": "six"}], [{"text": "ten"}]]}))
    content = replaced(replaced(content, b"two", b"t\xffo"), b"six", b"s\xffx")
    assert read("rows.arrow", content) == [{"text": "one", "parts": b""}, {"text": b"", "parts": [{"text": "ten"}]}]


@pytest.mark.parametrize("write", [as_arrow, as_parquet])
def test_two_columns_of_a_table_with_one_name(read, write):
    with pytest.raises(InputError, match="two columns named 'answer'"):
        read("rows.arrow", write(pa.table([["q"], ["a"], ["b"]], names=["question", "answer", "answer"])))


def test_a_table_without_columns(read):
    with pytest.raises(InputError, match="has no rows"):
        read("rows.arrow", as_arrow(pa.Table.from_pylist(PAIRS).select([])))


@pytest.mark.parametrize(
    "column",
    [
        pa.array([(1, 2)], pa.struct([("a", pa.int8()), ("a", pa.int8())])),
        pa.array([[([1], "x")]], pa.map_(pa.list_(pa.int8()), pa.string())),
        pa.array([1], pa.timestamp("s", "No/Zone")),
    ],
)
def test_a_cell_that_python_cannot_hold_leaves_the_rest_of_its_row(read, column):
    assert read("rows.arrow", as_arrow(pa.table({"text": ["x"], "odd": column}))) == [{"text": "x", "odd": b""}]


def test_the_keys_of_a_map_become_text(read):
    column = pa.array([[(1, "x")]], pa.map_(pa.int8(), pa.string()))
    assert read("rows.arrow", as_arrow(pa.table({"input": column}))) == [{"input": {"1": "x"}}]


@pytest.mark.parametrize("claimed", [36, 38])
def test_a_parquet_footer_that_miscounts_the_rows(read, claimed):
    content = files.parquet([{"text": "x"}] * 37)
    # Thrift's compact form of a 64-bit field. The last one counts the group's rows.
    before, count, after = content.rpartition(bytes([0x16, 2 * 37]))
    assert count
    with pytest.raises(InputError, match="rows that its metadata counts"):
        read("rows.parquet", before + bytes([0x16, 2 * claimed]) + after)


def test_a_parquet_footer_that_counts_more_rows_in_every_place(read):
    content = files.parquet([{"text": "x"}] * 37).replace(bytes([0x16, 2 * 37]), bytes([0x16, 2 * 38]))
    with pytest.raises(InputError, match=r"rows\.parquet"):
        read("rows.parquet", content)


def workbook(old=b"<sheetData>", new=b"<sheetData>"):
    """With a change to the XML of its sheet."""
    book = openpyxl.Workbook()
    for cells in [PAIRS[0].keys(), *(row.values() for row in PAIRS)]:
        book.active.append(list(cells))
    saved = io.BytesIO()
    book.save(saved)
    changed = io.BytesIO()
    with zipfile.ZipFile(saved) as source, zipfile.ZipFile(changed, "w") as target:
        for name in source.namelist():
            xml = source.read(name)
            target.writestr(name, replaced(xml, old, new) if name.endswith("sheet1.xml") else xml)
    return changed.getvalue()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b'<row r="2"', b'<row r="9"', "out of order"),
        (b'<c r="A2"', b'<c r="C2"', "out of order"),
        (b'<row r="4"', b'<row r="99999999999"', "spans more than 1,000 cells"),
        (b'<c r="B4"', b'<c r="ZZ4"', "spans more than 1,000 cells"),
    ],
)
def test_misplaced_cells_of_a_sheet(read, monkeypatch, old, new, message):
    monkeypatch.setattr(spreadsheets, "MAX_CELLS", 1000)
    with pytest.raises(InputError, match=message):
        read("rows.xlsx", workbook(old, new))


def test_a_workbook_in_an_unknown_version_of_zip(read):
    content = bytearray(workbook())
    content[content.index(b"PK\x01\x02") + 6] = 255
    with pytest.raises(InputError, match=r"not a whole \.xlsx"):
        read("rows.xlsx", content)


@pytest.mark.parametrize("rest", [b' 5, [{"text": "b"}, {"text": "c"}]', b' {"text": "b", "id": 2}'])
def test_a_value_outside_a_json_array(read, rest):
    with pytest.raises(InputError, match="broken JSON from item 2"):
        read("rows.json", b'[{"text": "a"}]' + rest, chunk_bytes=1)


@pytest.mark.parametrize("content", [b'{\n\n  "text": "a"\n}', b'{"text"\n: "a"}\n'])
def test_one_object_with_line_breaks_in_odd_places(read, content):
    assert read("rows.json", content) == [{"text": "a"}]


def test_a_late_row_that_looks_like_a_header_does_not_choose_the_delimiter(read):
    content = files.delimited(PAIRS, "\t") + b"question,answer\n"
    assert read("rows.tsv", content) == [*PAIRS, "broken CSV"]


def test_many_blank_lines_after_a_json_array(tmp_path):
    def check(_rng):
        path = files.write(tmp_path / "rows.json", b'[{"text": "a"}]' + b"\n" * 260_000)
        assert files.rows(path) == [{"text": "a"}]
        return runner.COMPARED

    assert not runner.run_cases(check, ["blank"], tmp_path).failures


def test_skipped_title_rows_of_a_compressed_csv_get_a_note(tmp_path):
    path = files.write(tmp_path / "rows.csv.gz", gzip.compress(b"Tides\n" + files.delimited(PAIRS)))
    assert files.rows(path) == PAIRS
    assert "rows above the header (question, answer) are skipped" in " ".join(open_source(path, 0).notes)


def test_names_of_a_csv_that_differ_only_by_quotes(read):
    with pytest.raises(InputError, match="two columns named 'answer'"):
        read("rows.csv", b'question,answer, "answer"\nq,a,b\n')


@pytest.mark.parametrize("name", ["ro**", "r**s.jsonl", "***", "***/rows.jsonl", "rows.jsonl#ZEROS3"])
def test_odd_names(tmp_path, name):
    files.write(tmp_path / "rows.jsonl", files.jsonl(PAIRS))
    assert files.rows(tmp_path / name.replace("ZEROS", "0" * 5000)) == PAIRS


@pytest.mark.parametrize(
    "configs",
    [7, ["en"], {"config_name": "en"}, [{"data_dir": ["a"]}], [{"data_files": 7}], [{"data_files": [{"path": "*"}]}]],
)
def test_a_dataset_card_with_malformed_configs(configs):
    with pytest.raises(InputError, match="malformed configs"):
        paths_by_split("owner/name", None, configs, ["a.csv"], DATA_VERSION)


@pytest.mark.parametrize("stamp", ["{", "[]", "{}", '{"format_version": 2}'])
def test_a_damaged_stamp_of_prepared_data(read, stamp):
    table = pa.table({"input_ids": [[1, 2]]}, metadata={"rayft": stamp})
    with pytest.raises(InputError, match="metadata is damaged"):
        read("rows.parquet", as_parquet(table))


@pytest.mark.parametrize(
    "row",
    [
        PAIRS[0] | {"reasoning": "\n"},
        {"messages": [{"role": "user", "content": "q0"}, {"role": "assistant", "content": "a0", "reasoning": " "}]},
    ],
)
def test_blank_reasoning_is_no_reasoning(row):
    encoder = templates.encoder_for(tiny.tokenizer(templates.source("qwen3")))
    expected = templates.as_lists(templates.encode(encoder, PAIRS[0]).examples)
    assert expected
    assert templates.as_lists(templates.encode(encoder, row).examples) == expected


def test_a_weight_that_is_zero_in_float32_gives_no_example():
    row = templates.encode(templates.encoder_for(tiny.tokenizer()), PAIRS[0] | {"weight": 1e-320})
    assert row.reject.reason == "no answer"


@pytest.mark.parametrize("title", ["Prices, in January\n", "Prices, in January\nScrews, nuts\n"])
def test_a_title_and_decimal_commas_do_not_choose_the_delimiter(read, title):
    rows = [{"item": f"M{number}", "price": f"{number},50"} for number in range(60)]
    assert read("rows.csv", title.encode() + files.delimited(rows, ";")) == rows


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize(("first_line", "is_noted"), [("Question\tAnswer", True), ("Question\tone", False)])
def test_a_table_with_the_ending_txt_gets_a_note(tmp_path, encoding, first_line, is_noted):
    path = files.write(tmp_path / "rows.txt", f"{first_line}\r\nq\ta\r\n".encode(encoding))
    assert ("give it the ending .tsv" in " ".join(open_source(path, 0).notes)) == is_noted


def test_a_comma_after_a_row_names_its_cure():
    with pytest.raises(BadRow, match="remove the comma"):
        parse_json(b'{"text": "a"},\n')


def test_pandas_default_layout_names_its_cure():
    with pytest.raises(BadRow, match='orient="records"'):
        as_text({"0": "q0", "1": "q1"}, "question")
