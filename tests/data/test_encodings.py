"""Text is read the same in every Unicode encoding, and bytes that are not UTF-8 cost only their row."""

import codecs
import gzip
import json

import pytest
from support import files

from rayft.data.sources import open_source

TEXTS = ["a", "Grüße, été", "Привет, мир", "夏天很热", "こんにちは", "안녕하세요", "مرحبا", "नमस्ते", "😀"]

# Each is a byte order mark and a codec.
ENCODINGS = {
    "utf-8": (b"", "utf-8"),
    "utf-8 with a mark": (codecs.BOM_UTF8, "utf-8"),
    "utf-16-le with a mark": (codecs.BOM_UTF16_LE, "utf-16-le"),
    "utf-16-be with a mark": (codecs.BOM_UTF16_BE, "utf-16-be"),
    "utf-32-le with a mark": (codecs.BOM_UTF32_LE, "utf-32-le"),
    "utf-32-be with a mark": (codecs.BOM_UTF32_BE, "utf-32-be"),
    "utf-16-le": (b"", "utf-16-le"),
    "utf-16-be": (b"", "utf-16-be"),
}


def encode(text, encoding):
    mark, codec = ENCODINGS[encoding]
    return mark + text.encode(codec)


def records(path):
    return [record for piece in open_source(path, 0).pieces(None) for record in piece.chunk.read()]


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("name", ["rows.jsonl", "indented.json", "rows.csv"])
def test_rows_in_any_language_are_the_same_in_every_encoding(tmp_path, name, encoding):
    for text in TEXTS:
        for num_rows in (1, 50):
            rows = [{"question": text, "answer": text}] * num_rows
            content = encode(files.WRITERS[name](rows).decode(), encoding)
            assert files.rows(files.write(tmp_path / name, content)) == rows


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_very_short_text_file(tmp_path, encoding):
    # Without a mark, UTF-16 is recognized only if it starts with Latin characters.
    prefix = "Hi" if encoding in ("utf-16-le", "utf-16-be") else ""
    for text in TEXTS:
        path = files.write(tmp_path / "short.txt", encode(prefix + text, encoding))
        assert [passage.text for passage in files.rows(path)] == [prefix + text]


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_the_encoding_is_found_inside_a_compressed_file(tmp_path, encoding):
    rows = [{"text": text} for text in TEXTS]
    content = gzip.compress(encode(files.jsonl(rows).decode(), encoding))
    assert files.rows(files.write(tmp_path / "rows.jsonl.gz", content)) == rows


@pytest.mark.parametrize("line_end", [b"\n", b"\r"])
@pytest.mark.parametrize(
    ("text", "codec"), [("Grüße", "cp1252"), ("Привет", "cp1251"), ("夏天很热", "gbk"), ("こんにちは", "shift_jis")]
)
def test_a_row_in_a_legacy_encoding_is_rejected_and_changes_no_other(tmp_path, text, codec, line_end):
    row = {"text": text}
    line = json.dumps(row, ensure_ascii=False)
    content = line_end.join([line.encode(), line.encode(codec), line.encode()])
    assert files.rows(files.write(tmp_path / "rows.jsonl", content)) == [row, "not UTF-8", row]


@pytest.mark.parametrize("num_zeros", [1, 2, 4, 8])
def test_zero_bytes_before_utf8_cost_one_row(tmp_path, num_zeros):
    content = bytes(num_zeros) + files.jsonl([{"text": "a"}, {"text": "b"}])
    assert files.rows(files.write(tmp_path / "rows.jsonl", content)) == ["broken JSON", {"text": "b"}]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8 with a mark"])
def test_a_large_utf8_file_keeps_its_byte_ranges(tmp_path, encoding):
    """Origins go into a stored run's digest. With one of these paddings, the inspected head ends inside a character."""
    for padding in ("", "x", "xx"):
        text = files.jsonl([{"text": padding + "夏" * 100_000}, {"text": "end"}]).decode()
        content = encode(text, encoding)
        found = records(files.write(tmp_path / "rows.jsonl", content))
        assert [record.origin.offset for record in found] == [0, content.index(b"\n") + 1]
