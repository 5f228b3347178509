"""Data that could be taken for something else. It is read rightly, or the user is told."""

import bz2

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import files, ranks, templates, tiny

from rayft import InputError
from rayft.data.sources import open_source

ENCODER = templates.encoder_for(tiny.tokenizer())
ASK, SAY = ({"role": role, "content": "x"} for role in ("user", "assistant"))
CALL = {"from": "function_call", "value": '{"name": "f"}'}
PAIRS = [{"question": f"q{n}", "answer": f"a{n}"} for n in range(3)]


@pytest.mark.parametrize(
    ("row", "column"),
    [
        ({"text": "article", "summary": "short"}, "summary"),
        ({"instruction": "Translate", "text": "bonjour", "output": "hello"}, "text"),
        ({"question": "q", "choices": ["a", "b"], "answer": 1}, "choices"),
        ({"prompt": "q", "completion": "a", "notice": "High water is at six. " * 5}, "notice"),
        ({"messages": [ASK, SAY], "context": "c"}, "context"),
    ],
)
def test_an_unused_column_that_seems_to_matter_gets_a_warning(model_dir, tmp_path, row, column):
    settings = {"model": model_dir(), "dataset": tiny.write_jsonl(tmp_path / "rows.jsonl", [row | {"id": 1}])}
    data = ranks.prepare(**settings)[1]
    assert [warning.partition(" is not used")[0] for warning in data.warnings] == [f"The column {column}"]
    assert data.formats()[0].endswith(f"; not {column}, id)")
    assert not ranks.prepare(**settings, columns={column: "ignore"})[1].warnings


def test_a_name_in_columns_that_no_row_has_gets_a_warning(model_dir, tmp_path):
    dataset = tiny.write_jsonl(tmp_path / "rows.jsonl", PAIRS)
    _, data = ranks.prepare(model=model_dir(), dataset=dataset, columns={"Question": "prompt", "ans": "response"})
    assert data.warnings == ["columns: no sampled row uses a column named 'ans'."]


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"prompt": [ASK], "context": "c", "completion": "a"}, "ambiguous columns"),
        ({"prompt": "q", "completion": [SAY], "reasoning": "r"}, "ambiguous columns"),
        ({"prompt": "q", "response": "a", "image_url": "a.png"}, "has image"),
        ({"messages": [ASK | {"images": ["a.png"]}, SAY]}, "has image"),
        ({"messages": [ASK, SAY | {"train": False}]}, "marked not to learn"),
        ({"messages": [ASK, SAY, CALL | {"weight": 0}]}, "unsupported weight"),
        *(({"input_ids": [1, 2], "labels": labels}, "malformed token ids") for labels in ([], None, 1)),
    ],
)
def test_rejected(row, reason):
    assert templates.encode(ENCODER, row).reject.reason == reason


def test_a_mask_of_labels_is_obeyed():
    row = templates.encode(ENCODER, {"input_ids": [1, 2, 3, 4], "completion_mask": [0, 0, 1, 1]})
    assert templates.sequences(row)[0].loss_mask.tolist() == [False, False, True, True]


def values(path):
    return [record.value for piece in open_source(str(path), 0).pieces(None) for record in piece.chunk.read()]


@pytest.mark.parametrize(
    ("text", "first"),
    [
        (",dialogue\n0,hello\n1,second\n2,third\n", {"dialogue": "hello"}),
        ("id,question,answer\n1,q,a,\n2,q,a,\n", {"id": "1", "question": "q", "answer": "a"}),
        ('question,answer\r"two\nlines",a\rq,a\r', {"question": "two\nlines", "answer": "a"}),
        ("My data,2024\nquestion,answer\nq,a\n", {"question": "q", "answer": "a"}),
        ("Context\nquestion,answer\nq,a\n", {"question": "q", "answer": "a"}),
    ],
)
def test_the_header_is_found(tmp_path, text, first):
    assert values(files.write(tmp_path / "rows.csv", text.encode()))[0] == first


def test_a_stray_quote_in_a_tsv_swallows_no_rows_in_silence(tmp_path):
    text = "question\tanswer\n" + "q\ta\n" * 150 + 'inch\t"open\nq2\ta2\nq3\tsize 5"\nq4\ta4\n'
    assert "enclose further rows" in values(files.write(tmp_path / "rows.tsv", text.encode()))[150].detail


@pytest.mark.parametrize("first", [b"[INFO] export started", b'[{"role": "user", "content": "cut o'])
def test_a_bad_first_line_costs_jsonl_one_row(tmp_path, first):
    assert len(values(files.write(tmp_path / "rows.jsonl", first + b"\n" + files.jsonl(PAIRS)))) == 4


def test_bzip2_of_any_level(tmp_path):
    assert files.rows(files.write(tmp_path / "rows.jsonl.bz2", bz2.compress(files.jsonl(PAIRS), 5))) == PAIRS


def test_odd_cells_of_a_table(tmp_path):
    columns = {
        "question": ["q"],
        "answer": pa.array([0.1], pa.float32()),
        "made": pa.array([17 * 10**11], "timestamp[s]"),
    }
    pq.write_table(pa.table(columns), tmp_path / "rows.parquet")
    assert values(tmp_path / "rows.parquet") == [{"question": "q", "answer": "0.1", "made": b""}]


def test_a_folder_says_which_data_it_leaves_out(tmp_path):
    for name in ("a.jsonl", "notice.jsonl", "_part.jsonl"):
        tiny.write_jsonl(tmp_path / name, PAIRS)
    assert len(values(tmp_path)) == 6
    assert "_part.jsonl" in open_source(str(tmp_path), 0).notes[0]


def test_the_split_does_not_leak(model_dir, tmp_path):
    turns = [{"input_ids": [9, line, turn], "source": "raw", "line": line} for line in range(50) for turn in range(3)]
    settings = {"model": model_dir(), "split_dataset_ratio": 0.2}
    path = files.write(tmp_path / "rows.parquet", files.parquet(turns))
    steps = ranks.steps(**settings, dataset=path)
    trained = set()
    held = set()
    for step in steps:
        side = held if step.info.validation else trained
        side.update(example.sequences[0].input_ids[1] for example in step.examples)
    assert (len(trained & held), len(trained | held)) == (0, 50)
    with pytest.raises(InputError, match="given twice"):
        ranks.prepare(**settings, dataset=[path, f"{path}#20"], data_version=1)
