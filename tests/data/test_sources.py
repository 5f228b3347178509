"""Every row of every kind of file is read once, as it was written."""

import codecs
import gzip
import json
import random
import tracemalloc
from collections import Counter
from itertools import pairwise

import pytest
from support import files

from rayft.data.sources import open_source, splitters
from rayft.data.windows import Corpus
from rayft.errors import InputError

AWKWARD = ["None", "null", "007", "2024-01-02", 'say "hi"', "a,b;c\td", "two\n\nlines", "\\", '\\"', "]}{[", "é夏😀"]
AWKWARD += ["\u2028", "\x85", " padded ", "NaN", "x" * 300]


def random_rows(count, seed=0):
    rng = random.Random(seed)
    return [{"question": str(n), "answer": "".join(rng.choices(AWKWARD, k=rng.randint(1, 3)))} for n in range(count)]


def numbers(rows):
    return [int(row["question"]) for row in rows]


@pytest.mark.parametrize("name", files.WRITERS)
@pytest.mark.parametrize(
    ("chunk_bytes", "block_bytes", "num_rows"),
    [(1, 2, 7), (13, 7, 12), (50, 1 << 16, 20), (333, 64, 60), (4000, 1 << 16, 60), (10**6, 1, 10)],
)
def test_any_chunk_size_yields_every_row_once(tmp_path, monkeypatch, name, chunk_bytes, block_bytes, num_rows):
    monkeypatch.setattr(splitters, "_BLOCK_BYTES", block_bytes)
    rows = random_rows(num_rows, seed=chunk_bytes)
    path = files.write(tmp_path / name, files.WRITERS[name](rows))
    wanted = list(enumerate(rows, 1))
    sizes = {"chunk_bytes": chunk_bytes, "window_chunks": 64 if chunk_bytes < 50 else 9}
    assert files.read(path, **sizes) == wanted
    assert sorted(files.read(path, shuffle=True, **sizes), key=lambda row: row[0]) == wanted


@pytest.mark.parametrize("name", ["long.txt", "long.txt.gz", "long.txt#5"])
def test_a_text_file_is_one_document_in_passages(tmp_path, name):
    rng = random.Random(0)
    text = "".join("wörd " * rng.choice([0, 5, 50, 3000]) + "\n" for _ in range(60)) + "x" * 70_000 + " end"
    files.write(tmp_path / "long.txt", text.encode())
    files.write(tmp_path / "long.txt.gz", gzip.compress(text.encode()))
    whole = files.read(tmp_path / "long.txt")
    passages = files.read(tmp_path / name.replace("5", str(len(whole))))
    assert passages == whole
    assert "".join(passage.text for _, passage in passages) == text
    for index, (_, passage) in enumerate(passages):
        assert passage.begins == (index == 0)
        assert passage.ends == (index == len(passages) - 1)
    for (line, passage), (next_line, _) in pairwise(passages):
        assert next_line - line == passage.text.count("\n")
    assert len(whole) > 2


RESAVED = {
    "bom": lambda data: codecs.BOM_UTF8 + data,
    "crlf": lambda data: data.replace(b"\n", b"\r\n"),
    "cr": lambda data: data.replace(b"\n", b"\r"),
    "blank lines": lambda data: b"\n \n" + data + b"\n\n",
    "utf-16": lambda data: data.decode().encode("utf-16"),
    "utf-16 without a mark": lambda data: data.decode().encode("utf-16-le"),
    "utf-32": lambda data: data.decode().encode("utf-32"),
    "gzip under the plain name": gzip.compress,
}


@pytest.mark.parametrize("change", RESAVED)
@pytest.mark.parametrize("name", ["rows.jsonl", "indented.json", "rows.csv", "rows.tsv"])
def test_a_file_saved_another_way_gives_the_same_rows(tmp_path, name, change):
    rows = random_rows(30)
    content = RESAVED[change](files.WRITERS[name](rows))
    assert files.rows(files.write(tmp_path / name, content), chunk_bytes=200) == rows


@pytest.mark.parametrize(
    "content",
    [
        'question;answer\n1;"a, b"\n2;c\n',
        "sep=|\nquestion|answer\n1|a, b\n2|c\n",
        'My data\nExported today\n\nquestion,answer\n1,"a, b"\n,\n2,c\n',
        'My data,,,\n,,,\nquestion,answer,,\n1,"a, b",,\n2,c,,\n',
        ',question,answer\n0,1,"a, b"\n1,2,c\n',
        'question, answer\n1, "a, b"\n2, c\n',
    ],
)
def test_tables_as_spreadsheets_save_them(tmp_path, content):
    wanted = [(1, {"question": "1", "answer": "a, b"}), (2, {"question": "2", "answer": "c"})]
    assert files.read(files.write(tmp_path / "rows.csv", content.encode())) == wanted


def test_tsv_without_quoting_keeps_its_quotes(tmp_path):
    path = files.write(tmp_path / "rows.tsv", b'question\tanswer\n"Why" is it?\t"So\nb\tc\n')
    assert files.rows(path) == [{"question": '"Why" is it?', "answer": '"So'}, {"question": "b", "answer": "c"}]


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("a.jsonl", b'{"a":"1"}\n{"a": \n{"a":"3"}\n', "broken JSON"),
        ("a.jsonl", b'{"a":"1"}\n{"a":"\xe9"}\n{"a":"3"}\n', "not UTF-8"),
        ("a.jsonl", b'{"a":"1"}\n' + b"[" * 10**6 + b'\n{"a":"3"}\n', "nested too deeply"),
        ("a.json", b'[{"a":"1"}, {"a": "say "hi""} {"a":"3"},]', "broken JSON"),
        ("a.csv", b"a,\n1,\nx,y,z\n3,\n", "broken CSV"),
        ("a.csv", b'a,\n1,\n"x"y,\n3,\n', "broken CSV"),
        ("a.csv", b"a,\n1,\na,\n3,\n", "repeated header"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_row_takes_no_other_with_it(tmp_path, name, content, reason):
    assert files.read(files.write(tmp_path / name, content)) == [(1, {"a": "1"}), (2, reason), (3, {"a": "3"})]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", b'[{"a":"1"},\n{"a":"2},\n{"a":"3},\n{"a":"4"}]', "broken JSON from item 2"),
        ("a.json", b'[{"a":"1"},\n{"a":"2"}', "cut short"),
        ("a.csv", b'question,answer\n1,2\n3,"4\n5,6\n', "quote in row 2"),
        ("a.csv", b"question,answer,Answer\n1,2,3\n", "two columns named 'answer'"),
        ("a.csv", b"question,answer\n", "no rows"),
        ("a.jsonl", b"", "no rows"),
        ("a.jsonl.gz", gzip.compress(files.jsonl(random_rows(50)))[:-30], "Check that it is whole"),
        ("a.parquet", files.parquet(random_rows(9))[:-30], "Check that it is whole"),
        ("a.parquet", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.xlsx", b"PK\x03\x04", "save it as CSV"),
        ("a.dat", b"hello", "Give it the ending"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_would_lose_rows_is_refused_with_the_cause(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        files.read(files.write(tmp_path / name, content))


@pytest.mark.parametrize("name", ["rows.jsonl", "compact.json", "rows.csv", "rows.jsonl.gz"])
def test_an_oversized_row_is_refused_in_bounded_memory(tmp_path, monkeypatch, name):
    monkeypatch.setattr(splitters, "MAX_ROW_BYTES", 1 << 20)
    rows = random_rows(8)
    oversized = {"question": "x" * 20_000_000, "answer": ""}
    path = files.write(tmp_path / name, files.WRITERS[name]([*rows, oversized, *rows]))
    tracemalloc.start()
    assert files.rows(path, chunk_bytes=1 << 16) == [*rows, "too large", *rows]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 12 << 20


def test_a_file_of_many_gigabytes_starts_at_once(tmp_path):
    """The file is sparse. Its last rows lie beyond 32-bit offsets, and one of them has 5 MB."""
    path = tmp_path / "huge.jsonl"
    rows = [*random_rows(3), {"question": "3", "answer": "x" * 5_000_000}, *random_rows(2)]
    with path.open("wb") as file:
        file.write(files.jsonl(random_rows(100)))
        file.seek(50 << 30)
        file.write(b"\n" + files.jsonl(rows))
    source = open_source(str(path), 0)
    assert len(next(Corpus([source], 0, shuffle=True).windows(0)).chunks) == 64
    reader = source.readers[0]
    last_chunks = range(reader.num_chunks - 400, reader.num_chunks)
    tail = (reader.piece(index, shuffled=False).chunk.read() for index in last_chunks)
    assert [json.loads(record.value) for records in tail for record in records] == rows


def test_folders_and_patterns(tmp_path):
    rows = random_rows(40)
    for index, name in enumerate(["a/rows.jsonl", "a/b/rows.csv", "c/rows.parquet", "d [1]/rows.jsonl.gz"]):
        files.write(tmp_path / name, files.WRITERS[name.rpartition("/")[2]](rows[index * 10 :][:10]))
    for name in ("README.txt", "dataset_info.json", ".cache/x.jsonl", "notes.md"):
        files.write(tmp_path / name, b"no data")
    assert sorted(numbers(files.rows(tmp_path, shuffle=True))) == list(range(40))
    assert "notes.md" in " ".join(open_source(str(tmp_path), 0).notes)
    assert numbers(files.rows(tmp_path / "*/rows.[jp]*[lt]")) == [*range(10), *range(20, 30)]
    assert numbers(files.rows(tmp_path / "**/*.csv")) == list(range(10, 20))
    assert numbers(files.rows(tmp_path / "d [1]")) == list(range(30, 40))
    with pytest.raises(InputError, match="No file matches"):
        files.rows(tmp_path / "*.tsv")


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.csv", "rows.parquet", "rows.jsonl.gz"])
@pytest.mark.parametrize("count", [1, 37, 100, 250])
def test_a_count_samples_or_repeats_the_same_rows_in_every_epoch(tmp_path, name, count):
    entry = files.write(tmp_path / name, files.WRITERS[name](random_rows(100))) + f"#{count}"
    chosen = Counter(numbers(files.rows(entry, chunk_bytes=300)))
    assert chosen.total() == count
    assert set(chosen.values()) <= {count // 100, count // 100 + 1}
    assert chosen == Counter(numbers(files.rows(entry, shuffle=True, epoch=1, chunk_bytes=700)))
    assert (chosen == Counter(numbers(files.rows(entry, seed=1)))) == (count == 100)


@pytest.mark.parametrize("name", ["rows.jsonl", "compact.json", "rows.csv", "rows.parquet", "one-group.parquet"])
def test_a_sorted_file_is_mixed_from_the_first_steps(tmp_path, name):
    rows = [{"question": str(n * 4 // 30_000), "answer": f"{n:0200}"} for n in range(30_000)]
    content = files.parquet(rows, row_group_size=1000) if name == "rows.parquet" else files.WRITERS[name](rows)
    source = open_source(files.write(tmp_path / name, content), 0)
    first = next(Corpus([source], 42, shuffle=True).windows(0)).read()[:320]
    classes = numbers(value if isinstance(value, dict) else json.loads(value) for _, value in first)
    assert len(Counter(classes)) == 4
    assert max(Counter(classes).values()) < 0.4 * 320
    assert all(len(set(classes[start : start + 32])) >= 3 for start in range(0, 320, 32))


def test_datasets_mix_through_the_whole_epoch(tmp_path):
    large = files.write(tmp_path / "large.jsonl", files.jsonl([{"question": "0"}] * 3000))
    small = files.write(tmp_path / "small.csv.gz", gzip.compress(files.delimited([{"question": "1"}] * 1000)))
    mixed = numbers(files.rows(large, small, shuffle=True, chunk_bytes=50))
    assert [sum(mixed[start : start + 1000]) for start in range(0, 4000, 1000)] == pytest.approx([250] * 4, abs=50)


def test_progress_through_a_compressed_file_is_even_and_ends_with_it(tmp_path):
    rng = random.Random(0)
    rows = [{"text": rng.randbytes(200).hex()} for _ in range(20_000)]
    source = open_source(files.write(tmp_path / "a.jsonl.gz", gzip.compress(files.jsonl(rows), 1)), 0)
    windows = list(Corpus([source], 0, shuffle=False).windows(0))
    for window in windows:
        assert window.span.start < window.span.end
        assert window.span.end == pytest.approx(window.read()[-1].origin.line / 20_000, abs=0.05)
    assert "read in order" in source.notes[0]


def test_arrow_does_not_add_keys_to_nested_objects(tmp_path):
    rows = [{"tools": [{"name": "a", "parameters": {"x": 1}}]}, {"tools": [{"name": "b", "parameters": {"y": "2"}}]}]
    assert files.rows(files.write(tmp_path / "rows.parquet", files.parquet(rows))) == rows
