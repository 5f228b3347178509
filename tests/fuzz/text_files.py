"""Cases for JSON, CSV, TSV and plain text, as they are, compressed, or in another encoding."""

import bz2
import codecs
import csv
import gzip
import io
import json
import zlib
from collections import Counter
from pathlib import Path

import pyarrow as pa
from fuzz.mutations import mutate_bytes, mutate_value
from fuzz.runner import ACCEPTED, COMPARED, never_refused
from support import files

from rayft.data.formats import Document
from rayft.data.sources import open_source

_TOKENS = [b"\n", b"\n", b"\r\n", b"\r", b" ", b"\t", b'"', b'"', b",", b"\0", b"\xff", b"\xc3", codecs.BOM_UTF8]
_JSON_TOKENS = [
    *_TOKENS,
    b"[",
    b"]",
    b"{",
    b"}",
    b"\\",
    b":",
    b"[]",
    b"{}",
    b"1",
    b"null",
    b'{"a":',
    b"],[",
    b"\\ud800",
]
_CSV_TOKENS = [*_TOKENS, b'""', b";", b"|", b", ", b"sep=;\n", b'sep="\n', b"sep= \n", b"title\n", b"question,answer\n"]
_KEYS = ["data", "train", "test", "messages", "question", "answer", "text", "system", "role"]
_ENDINGS = ["", "", "é東😀", '"q"', "a, b", "two\nlines", "\\", '"]},{["', "\t", " "]
# So many are read only once, which keeps the case far below its limit of time.
_MANY_ROWS = 1000
_HEADER = ["question", "answer"]
_COMPRESSORS = [gzip.compress, bz2.compress, lambda data: pa.compress(data, "zstd", asbytes=True)]


def some_rows(rng):
    count = rng.choice([1, 2, 5, 20])
    return [{name: f"{name[0]}{number}{rng.choice(_ENDINGS)}" for name in _HEADER} for number in range(count)]


def read_in_every_way(rng, name):
    """Each row's line and value. They must not depend on the size of a chunk, on shuffling or on counting."""
    found = files.read(name)
    if len(found) <= _MANY_ROWS:
        with never_refused("a file that was read once"):
            _read_in_other_ways(rng, name, found)
    return found


def _read_in_other_ways(rng, name, found):
    chunk_bytes = max(rng.choice([1, 7, 50, 300]), Path(name).stat().st_size // 20)
    assert repr(files.read(name, chunk_bytes=chunk_bytes)) == repr(found), f"chunks of {chunk_bytes}"
    shuffled = files.read(name, chunk_bytes=2 * chunk_bytes, shuffle=True, window_chunks=3)
    assert Counter(map(repr, shuffled)) == Counter(map(repr, found)), f"shuffled chunks of {2 * chunk_bytes}"
    if len(found) > 1:
        assert repr(files.read(f"{name}[1:]", chunk_bytes=chunk_bytes)) == repr(found[1:]), "counted rows"


def _write(rng, name, content):
    """Sometimes compressed, or as UTF-16. Neither changes what the file says."""
    if rng.random() < 0.1 and _as_text(content) and not content.startswith(codecs.BOM_UTF8):
        content = content.decode().encode("utf-16")
    if rng.random() < 0.2:
        content = rng.choice(_COMPRESSORS)(content)
    Path(name).write_bytes(content)


def _as_text(content):
    """None for bytes that readers take in different ways: another encoding, a lone CR, or a mark in the middle."""
    try:
        text = content.decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError:
        return None
    return None if "\r" in text or "\ufeff" in text or "\0" in text[:4] else text


def _parsed(text):
    """None if json refuses it."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _same_json(found, expected):
    is_deep = found == "nested too deeply" and sum(map(json.dumps(expected).count, "[{")) > 100
    return is_deep or json.dumps(found) == json.dumps(expected)


def _assert_same_json(found, expected):
    assert len(found) == len(expected), f"{len(found)} rows, and not {len(expected)}"
    for (_, value), wanted in zip(found, expected, strict=True):
        assert _same_json(value, wanted), f"{value!r:.200} is not {wanted!r:.200}"


def _mutated_rows(rng):
    return [mutate_value(rng, row, _KEYS) if rng.random() < 0.1 else row for row in some_rows(rng)]


def check_jsonl(rng):
    content = "".join(json.dumps(row) + "\n" for row in _mutated_rows(rng)).encode()
    content = mutate_bytes(rng, content, _JSON_TOKENS)
    _write(rng, "rows.jsonl", content)
    found = read_in_every_way(rng, "rows.jsonl")
    text = _as_text(content)
    if text is None or _parsed(text) is not None:
        return ACCEPTED
    lines = {number: line for number, line in enumerate(text.split("\n"), 1) if line.encode().strip()}
    objects = {number: _parsed(line) for number, line in lines.items() if isinstance(_parsed(line), dict)}
    if min(lines, default=0) in objects:
        assert [number for number, _ in found] == list(lines)
        _assert_same_json([(number, value) for number, value in found if number in objects], objects.values())
        return COMPARED
    # After a broken first line it may be read as other JSON, whose items have other numbers.
    for wanted in objects.values():
        assert any(_same_json(value, wanted) for _, value in found), f"{wanted!r:.200} is lost"
    return COMPARED


def check_json(rng):
    rows = _mutated_rows(rng)
    indent = rng.choice([None, 0, 2])
    document = rng.choice([rows, rows, {"data": rows}, {"name": "é[{", "data": rows, "after": {"ids": [1]}}])
    if rng.random() < 0.3:
        content = json.dumps(mutate_value(rng, document, _KEYS), indent=indent).encode()
    elif rng.random() < 0.2:
        content = mutate_bytes(rng, "\n".join(json.dumps(row, indent=2) for row in rows).encode(), _JSON_TOKENS)
    else:
        content = mutate_bytes(rng, json.dumps(document, indent=indent).encode(), _JSON_TOKENS)
    _write(rng, "rows.json", content)
    found = read_in_every_way(rng, "rows.json")
    expected = _parsed(_as_text(content) or "")
    if isinstance(expected, dict):
        # It is one row, or it has the rows under a key.
        choices = [[expected], *(value for value in expected.values() if isinstance(value, list))]
        matching = (rows for rows in choices if len(rows) == len(found) > 0 and _same_json(found[0][1], rows[0]))
        expected = next(matching, [expected])
    if not isinstance(expected, list):
        return ACCEPTED
    _assert_same_json(found, expected)
    return COMPARED


def check_csv(rng):
    name, delimiter = rng.choice([("rows.csv", ","), ("rows.csv", ";"), ("rows.tsv", "\t")])
    content = mutate_bytes(rng, files.delimited(some_rows(rng), delimiter), _CSV_TOKENS)
    _write(rng, name, content)
    found = [value for _, value in read_in_every_way(rng, name)]
    text = _as_text(content)
    header = delimiter.join(_HEADER) + "\n"
    if text is None or header not in text:
        return ACCEPTED
    if text.startswith("title\n" + header):
        assert any("above the header" in note for note in open_source(name, 0).notes)
        text = text.removeprefix("title\n")
    # A TSV file may also have no quoting.
    quotings = [csv.QUOTE_MINIMAL, csv.QUOTE_NONE] if delimiter == "\t" else [csv.QUOTE_MINIMAL]
    tables = [_csv_rows(text, delimiter, quoting) for quoting in quotings]
    if not text.startswith(header) or None in tables:
        return ACCEPTED
    assert any(_matches_table(found, table[1:]) for table in tables), f"{found!r:.500}"
    return COMPARED


def _csv_rows(text, delimiter, quoting):
    try:
        rows = list(csv.reader(io.StringIO(text), delimiter=delimiter, quoting=quoting, strict=True))
    except csv.Error:
        return None
    return [cells for cells in rows if "".join(cells).strip()]


def _matches_table(found, table):
    if len(found) != len(table):
        return False
    for value, cells in zip(found, table, strict=True):
        is_whole = len(cells) >= len(_HEADER) and not "".join(cells[len(_HEADER) :]).strip()
        is_doubtful = "\n" in "".join(cells) or [cell.strip() for cell in cells[:2]] == _HEADER
        if isinstance(value, str):
            if is_whole and not is_doubtful:
                return False
        elif not is_whole or value != dict(zip(_HEADER, cells, strict=False)):
            return False
    return True


def check_text(rng):
    name = rng.choice(["notes.txt", "notes.md"])
    lines = [f"Line {number} {rng.choice(_ENDINGS)}\n" * rng.choice([1, 1, 1, 3000]) for number in range(5)]
    content = mutate_bytes(rng, "".join(lines).encode(), _JSON_TOKENS)
    _write(rng, name, content)
    passages = [value for _, value in read_in_every_way(rng, name)]
    text = _as_text(content)
    if not text or text.lstrip().startswith("{"):
        return ACCEPTED
    assert all(isinstance(passage, Document) for passage in passages)
    assert "".join(passage.text for passage in passages) == text
    others = [False] * (len(passages) - 1)
    assert [passage.begins for passage in passages] == [True, *others]
    assert [passage.ends for passage in passages] == [*others, True]
    return COMPARED


def check_compressed(rng):
    """The compressed bytes are damaged. gzip and bzip2 have checksums, so what they give must be the whole text."""
    rows = some_rows(rng)
    library = rng.choice([gzip, bz2, None])
    compress = library.compress if library else _COMPRESSORS[-1]
    members = [compress(files.jsonl(rows[:1])), compress(files.jsonl(rows[1:]))]
    content = b"".join(members)
    if rng.random() < 0.1:
        Path("rows.jsonl.gz").write_bytes(content)
        with never_refused("an intact file"):
            _assert_same_json(files.read("rows.jsonl.gz"), rows)
        return COMPARED
    content = mutate_bytes(rng, content, [b"\0", b"\n", members[0]], keep_length=rng.random() < 0.5)
    Path("rows.jsonl.gz").write_bytes(content)
    found = files.read("rows.jsonl.gz")
    # With other first bytes, it is a file of text.
    if not library or content[:10] != members[0][:10]:
        return ACCEPTED
    try:
        text = library.decompress(content)
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise AssertionError(f"{len(found)} rows come from a damaged file") from error
    _assert_same_json(found, [json.loads(line) for line in text.splitlines()])
    return COMPARED
