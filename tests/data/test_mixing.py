"""Several sources in one epoch, and sources that change under a run."""

import gzip
import json
import os
import tracemalloc
from collections import Counter
from dataclasses import replace

import pytest
from support import files, ranks, tiny
from support.work import step_batcher

from rayft import InputError, storage
from rayft.checkpoint.format import checkpoint_steps
from rayft.data.sources import open_source
from rayft.data.windows import Corpus


def write_source(folder, name, count):
    return tiny.write_jsonl(folder / f"{name}.jsonl", [{"question": "q", "answer": f"{name}{n}"} for n in range(count)])


def answers(corpus, epoch=0):
    return [json.loads(record.value)["answer"] for window in corpus.windows(epoch) for record in window.read()]


def test_a_small_source_is_spread_over_the_whole_epoch(tmp_path):
    paths = [write_source(tmp_path, "small", 100), write_source(tmp_path, "large", 40_000)]
    order = answers(Corpus([open_source(path, 0) for path in paths], seed=0, shuffle=True, window_chunks=4))
    assert len(set(order)) == len(order) == 40_100
    by_tenth = Counter(10 * index // len(order) for index, answer in enumerate(order) if answer.startswith("small"))
    assert all(5 <= by_tenth[tenth] <= 15 for tenth in range(10))


@pytest.mark.parametrize("shuffle", [True, False])
def test_weights_set_the_proportions_and_no_row_repeats_before_all_have_come(model_dir, tmp_path, shuffle):
    dataset = [write_source(tmp_path, "small", 100), write_source(tmp_path, "large", 900)]
    _, data = ranks.prepare(model=model_dir(), dataset=dataset, dataset_weights=[11, 9], shuffle=shuffle)
    assert data.describe_mix() == [
        f"{dataset[0]}: 100 rows, each seen 5.5 times in an epoch, 55% of the mix.",
        f"{dataset[1]}: 900 rows, each seen 0.5 times in an epoch, 45% of the mix.",
    ]
    first, second = (answers(data.train, epoch) for epoch in (0, 1))
    assert Counter(answer[:5] for answer in first) == pytest.approx({"small": 550, "large": 450}, rel=0.02)
    assert {(answer[:5], count) for answer, count in Counter(first + second).items()} == {("small", 11), ("large", 1)}


def test_the_weights_must_match_the_sources(model_dir, tmp_path):
    with pytest.raises(InputError, match="2 numbers for 1 sources"):
        ranks.prepare(model=model_dir(), dataset=write_source(tmp_path, "one", 3), dataset_weights=[1, 2])


def test_rows_tokens_and_the_validation_loss_are_reported_for_each_source(model_dir, tmp_path):
    dataset = [write_source(tmp_path, "a", 7), write_source(tmp_path, "bbbb", 3)]
    settings = {"model": model_dir(), "dataset": dataset, "global_batch_size": 4, "eval_on_start": True}
    metrics = ranks.train(**settings, val_dataset=dataset, output_dir=tmp_path / "run", num_workers=2)
    steps = [line for line in metrics if "loss" in line]
    assert [sum(line["sources"].get(name, {}).get("rows", 0) for line in steps) for name in dataset] == [7, 3]
    assert all(sum(counts["tokens"] for counts in line["sources"].values()) == line["tokens"] for line in steps)
    for name in dataset:
        alone = ranks.evaluate(model=model_dir(), dataset=name)
        assert metrics[0]["eval_sources"][name]["loss"] == pytest.approx(alone["loss"], rel=1e-5)


ROWS = [{"question": "q", "answer": f"a{number}"} for number in range(9)]


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.csv", "rows.parquet", "file.arrow", "rows.jsonl.gz"])
@pytest.mark.parametrize("new_rows", [ROWS[::-1], ROWS[:2]], ids=["same size", "shorter"])
def test_a_file_that_changes_is_noticed(tmp_path, name, new_rows):
    path = files.write(tmp_path / name, files.WRITERS[name](ROWS))
    os.utime(path, (0, 0))
    source = open_source(path, 0)
    files.write(tmp_path / name, files.WRITERS[name](new_rows))
    with pytest.raises(InputError, match=f"{name} has changed"):
        next(source.pieces(None)).chunk.read()


def test_an_object_that_changes_is_noticed(s3):
    storage.write("s3://bucket/changing.jsonl", files.jsonl(ROWS))
    source = open_source("s3://bucket/changing.jsonl", 0)
    storage.write("s3://bucket/changing.jsonl", files.jsonl(ROWS[::-1]))
    with pytest.raises(InputError, match="has changed"):
        next(source.pieces(None)).chunk.read()


def test_another_nodes_copy_may_have_another_time(tmp_path):
    [piece] = open_source(files.write(tmp_path / "rows.jsonl", files.jsonl(ROWS)), 0).pieces(None)
    chunk = replace(piece.chunk, file=replace(piece.chunk.file, viewer="the head", revision="1"))
    assert len(chunk.read()) == 9
    os.utime(tmp_path / "rows.jsonl", (0, 0))
    with pytest.raises(InputError, match="has changed"):
        chunk.read()


def test_a_change_stops_the_run_with_a_checkpoint_and_the_files_name(model_dir, tmp_path):
    path = files.write(tmp_path / "rows.parquet", files.parquet(ROWS))

    def replacing_the_file(batches):
        yield next(batches)
        files.write(tmp_path / "rows.parquet", files.parquet(ROWS[:2]))
        yield from batches

    settings = {"model": model_dir(), "dataset": path, "output_dir": tmp_path / "run", "num_train_epochs": 4}
    with pytest.raises(InputError, match=r"(?s)rows\.parquet has changed.*is saved"):
        ranks.train(**settings, wrap_batches=replacing_the_file)
    assert checkpoint_steps(str(tmp_path / "run"))
    files.write(tmp_path / "rows.parquet", files.parquet(ROWS))
    assert ranks.train(**settings)[-1]["epoch"] == 4


def test_no_file_of_a_folder_is_skipped_in_silence(tmp_path):
    for name in ("rows.jsonl", "state.json", ".hidden.jsonl"):
        tiny.write_jsonl(tmp_path / name, ROWS)
    (tmp_path / "empty.jsonl").touch()
    assert len(files.rows(tmp_path)) == 18
    notes = " ".join(open_source(str(tmp_path), 0).notes)
    assert ".hidden.jsonl" in notes
    assert "empty.jsonl" in notes
    (tmp_path / "more.jsonl").symlink_to("gone")
    with pytest.raises(InputError, match=r"more\.jsonl is a link to gone"):
        files.rows(tmp_path)


@pytest.mark.parametrize("output", ["run", "."])
def test_a_run_inside_its_data_folder_is_not_data(model_dir, tmp_path, output):
    tiny.write_jsonl(tmp_path / "rows.jsonl", [*ROWS, "{broken"])
    ranks.train(model=model_dir(), dataset=tmp_path, output_dir=tmp_path / output, save_steps=1)
    for entry in (tmp_path, tmp_path / "**/*.json*"):
        assert [file.name for file in open_source(str(entry), 0).files] == [str(tmp_path / "rows.jsonl")]


def test_a_stream_of_large_rows_is_shuffled_in_bounded_memory(tmp_path):
    content = gzip.compress(files.jsonl({"text": f"{n}" + "x" * 2**20} for n in range(120)), compresslevel=1)
    source = open_source(files.write(tmp_path / "rows.jsonl.gz", content), 0)
    tracemalloc.start()
    assert sum(1 for _ in source.pieces(seed=0)) == 120
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 60 * 2**20


def test_a_late_bad_row_is_named_by_a_process_in_another_directory(model_dir, tmp_path, monkeypatch):
    tiny.write_jsonl(tmp_path / "rows.jsonl", [*tiny.numbered(200, padding=100), "{broken"])
    monkeypatch.chdir(tmp_path)
    config, data = ranks.prepare(model=model_dir(), dataset="rows.jsonl", strict=True, shuffle=False)
    monkeypatch.chdir("/")
    with pytest.raises(InputError, match=r"rows\.jsonl, line 201: broken JSON"):
        list(step_batcher(config, data))
