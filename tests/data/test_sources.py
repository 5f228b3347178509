"""Every row of every kind of file is read once, as it was written."""

import codecs
import gzip
import json
import os
import random
import subprocess
import sys
import tracemalloc
from collections import Counter
from itertools import pairwise

import pytest
from support import files, servers

from rayft import storage
from rayft.data.sources import open_source, splitters
from rayft.data.windows import Corpus
from rayft.errors import InputError

AWKWARD = ["None", "null", "007", "2024-01-02", 'say "hi"', "a,b;c\td", "two\n\nlines", "\\", '\\"', "]}{[", "é夏😀"]
AWKWARD += ["\u2028", "\x85", " padded ", "NaN", "x" * 300]


def made_up(count, seed=0):
    rng = random.Random(seed)
    return [{"question": str(n), "answer": "".join(rng.choices(AWKWARD, k=rng.randint(1, 3)))} for n in range(count)]


def numbers(rows):
    return [int(row["question"]) for row in rows]


@pytest.mark.parametrize("name", files.WRITERS)
@pytest.mark.parametrize("seed", range(6))
def test_any_chunk_size_yields_every_row_once(tmp_path, monkeypatch, name, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(splitters, "_BLOCK", rng.choice([1, 2, 7]) if seed == 0 else rng.choice([64, 1 << 16]))
    rows = made_up(rng.randint(6, 12 if seed == 0 else 60), seed)
    path, wanted = files.write(tmp_path / name, files.WRITERS[name](rows)), list(enumerate(rows, 1))
    sizes = {"chunk_bytes": [1, 13, 50, 333, 4000, 10**6][seed], "window_chunks": rng.choice([9, 64])}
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
    assert [(p.begins, p.ends) for _, p in passages] == [(n == 0, n == len(whole) - 1) for n in range(len(whole))]
    assert all(b[0] - a[0] == a[1].text.count("\n") for a, b in pairwise(passages))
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
    rows = made_up(30)
    assert files.rows(files.write(tmp_path / name, RESAVED[change](files.WRITERS[name](rows))), chunk_bytes=200) == rows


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
        ("a.jsonl.gz", gzip.compress(files.jsonl(made_up(50)))[:-30], "Check that it is whole"),
        ("a.parquet", files.parquet(made_up(9))[:-30], "Check that it is whole"),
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
    rows = made_up(8)
    path = files.write(
        tmp_path / name, files.WRITERS[name]([*rows, {"question": "x" * 40_000_000, "answer": ""}, *rows])
    )
    tracemalloc.start()
    assert files.rows(path, chunk_bytes=1 << 16) == [*rows, "too large", *rows]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 12 << 20


def test_a_file_of_many_gigabytes_starts_at_once(tmp_path):
    """The file is sparse. Its last rows lie beyond 32-bit offsets, and one of them has 5 MB."""
    path, rows = tmp_path / "huge.jsonl", [*made_up(3), {"question": "3", "answer": "x" * 5_000_000}, *made_up(2)]
    with path.open("wb") as file:
        file.write(files.jsonl(made_up(100)))
        file.seek(50 << 30)
        file.write(b"\n" + files.jsonl(rows))
    source = open_source(str(path), 0)
    assert len(next(Corpus([source], 0, shuffle=True).windows(0)).chunks) == 64
    part = source.parts[0]
    tail = (part.piece(number, False).chunk.read() for number in range(part.count - 400, part.count))
    assert [json.loads(record.value) for records in tail for record in records] == rows


def test_a_file_that_changes_during_the_run_is_noticed(tmp_path):
    source = open_source(files.write(tmp_path / "rows.jsonl", files.jsonl(made_up(9))), 0)
    files.write(tmp_path / "rows.jsonl", files.jsonl(made_up(8)))
    with pytest.raises(InputError, match="size has changed"):
        next(source.pieces(None)).chunk.read()


def test_folders_and_patterns(tmp_path):
    rows = made_up(40)
    for index, name in enumerate(["a/rows.jsonl", "a/b/rows.csv", "c/rows.parquet", "d [1]/rows.jsonl.gz"]):
        files.write(tmp_path / name, files.WRITERS[name.rpartition("/")[2]](rows[index * 10 :][:10]))
    for name in ("README.txt", "dataset_info.json", ".cache/x.jsonl", "notes.md"):
        files.write(tmp_path / name, b"no data")
    assert sorted(numbers(files.rows(tmp_path, shuffle=True))) == list(range(40))
    assert "notes.md" in open_source(str(tmp_path), 0).notes[0]
    assert numbers(files.rows(tmp_path / "*/rows.[jp]*[lt]")) == [*range(10), *range(20, 30)]
    assert numbers(files.rows(tmp_path / "**/*.csv")) == list(range(10, 20))
    assert numbers(files.rows(tmp_path / "d [1]")) == list(range(30, 40))
    with pytest.raises(InputError, match="No file matches"):
        files.rows(tmp_path / "*.tsv")


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.csv", "rows.parquet", "rows.jsonl.gz"])
@pytest.mark.parametrize("count", [1, 37, 100, 250])
def test_a_count_samples_or_repeats_the_same_rows_in_every_epoch(tmp_path, name, count):
    entry = files.write(tmp_path / name, files.WRITERS[name](made_up(100))) + f"#{count}"
    chosen = Counter(numbers(files.rows(entry, chunk_bytes=300)))
    assert chosen.total() == count
    assert set(chosen.values()) <= {count // 100, count // 100 + 1}
    assert chosen == Counter(numbers(files.rows(entry, shuffle=True, epoch=1, chunk_bytes=700)))
    assert (chosen == Counter(numbers(files.rows(entry, seed=1)))) == (count == 100)


@pytest.mark.parametrize("name", ["rows.jsonl", "compact.json", "rows.csv", "rows.parquet", "one-group.parquet"])
def test_a_sorted_file_is_mixed_from_the_first_steps(tmp_path, name):
    rows = [{"question": str(n * 4 // 30_000), "answer": f"{n:0200}"} for n in range(30_000)]
    write = (lambda rows: files.parquet(rows, row_group_size=1000)) if name == "rows.parquet" else files.WRITERS[name]
    source = open_source(files.write(tmp_path / name, write(rows)), 0)
    first = next(Corpus([source], 42, shuffle=True).windows(0)).read()[:320]
    classes = [
        (origin.line - 1) * 4 // 30_000 if isinstance(v, dict) else json.loads(v)["question"] for origin, v in first
    ]
    assert len(Counter(classes)) == 4
    assert max(Counter(classes).values()) < 0.4 * 320
    assert all(len(set(classes[start : start + 32])) >= 3 for start in range(0, 320, 32))


def test_data_sets_mix_through_the_whole_epoch(tmp_path):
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


def test_s3(s3):
    rows = made_up(30)
    for name in ("rows.jsonl", "rows.csv.gz", "rows.parquet", "stream.arrow"):
        storage.write(f"s3://bucket/sources/{name}", files.WRITERS[name](rows))
        assert files.read(f"s3://bucket/sources/{name}", chunk_bytes=1000) == list(enumerate(rows, 1))
    assert files.rows("s3://bucket/sources") == rows * 4
    assert files.rows("s3://bucket/sources/*.parquet#30") == rows
    with pytest.raises(InputError, match="no file or folder s3://bucket/absent"):
        files.rows("s3://bucket/absent")


def test_gcs():
    rows = made_up(30)
    with servers.gcs({f"data/{name}": files.WRITERS[name](rows) for name in ("rows.jsonl", "rows.parquet")}) as host:
        options = f"?endpoint_override={host}&scheme=http&retry_limit_seconds=2"
        assert files.rows(f"gs://anonymous@bucket/data/rows.*{options}", chunk_bytes=1000) == rows * 2


def test_the_hub(tmp_path):
    """The hub's client reads its endpoint as it is imported, so this runs in a process of its own."""
    a, b, c = (files.jsonl([{"text": letter}]) for letter in "abc")
    main = [{"split": "train", "path": "main/train-*"}, {"split": "test", "path": "main/test-*"}]
    card = {"configs": [{"config_name": "main", "data_files": main}, {"config_name": "more", "data_files": "x.jsonl"}]}
    carded = {"main/train-0.parquet": files.parquet([{"text": "a"}]), "main/test-0.jsonl": b, "x.jsonl": c}
    repos = {
        "org/carded": (card, carded),
        "org/named": (None, {"data/train.jsonl": a, "data/dev.jsonl": b, "data/test.jsonl": c, "README.md": b"#"}),
        "org/bare": (None, {"one.jsonl": a, "two.jsonl": b}),
        "org/scripted": (None, {"scripted.py": b"raise SystemExit"}),
    }
    cases = [
        ("org/carded:main", False, "= a"),
        ("org/carded:main", True, "= b"),
        ("org/carded:more#2", False, "= c c"),
        ("org/carded", False, "from: main, more"),
        ("org/named", False, "= a"),
        ("org/named", True, "= b"),
        ("hf://datasets/org/named@test", False, "= c"),
        ("org/bare", False, "= a b"),
        ("org/bare", True, "no split validation"),
        ("org/scripted", False, "runs no loading scripts"),
        ("org/absent#10", False, "modelscope download --dataset org/absent"),
    ]
    code = f"""if True:
        from support import files
        for name, validation, _ in {cases}:
            try:
                print("=", *(row["text"] for row in files.rows(name, validation=validation)))
            except ValueError as error:
                print(error)
    """
    with servers.hub(repos) as host:
        environment = {"HF_ENDPOINT": f"http://{host}", "HF_HOME": str(tmp_path), "HF_TOKEN": "dummy"}
        environment["PYTHONPATH"] = os.path.dirname(__file__)
        lines = subprocess.check_output([sys.executable, "-c", code], env=os.environ | environment, text=True)
    for (name, _, wanted), line in zip(cases, lines.splitlines(), strict=True):
        assert line == wanted if wanted[0] == "=" else wanted in line, name
