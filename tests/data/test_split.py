"""A row's side follows from its content and the seed. Each row is trained on, held out or listed, once."""

import gzip
import json
import random
from collections import Counter
from itertools import pairwise
from pathlib import Path

import datasets
import pytest
from support import clusters, files, ranks, tiny
from support.work import step_batcher

from rayft import Config
from rayft.cli import main
from rayft.data.rejects import RowStats
from rayft.data.startup import open_data

TOKENIZER = tiny.tokenizer()


def key_of(example):
    [(ids, loss_mask, _)] = example.sequences
    return TOKENIZER.decode(ids[loss_mask != 0], skip_special_tokens=True)


def sides(steps):
    """How often each answer is trained on and held out, and how many rows are listed."""
    trained = Counter(key_of(example) for step in steps if not step.info.validation for example in step.examples)
    held_out = Counter(key_of(example) for step in steps if step.info.validation for example in step.examples)
    return trained, held_out, sum(len(step.outcomes.rejects) for step in steps)


def random_rows(rng):
    """With copies under other ids, and rows that are rejected before and after they are read."""
    rows = [
        {"question": "q" * rng.randrange(1, 60), "answer": f"a{number}"} for number in range(rng.randrange(60, 200))
    ]
    rows += rng.choices(rows, k=40) + [{"question": "q", "answer": ""}] * 3 + [{"question": "q" * 999, "answer": "x"}]
    return [row | {"id": str(number)} for number, row in enumerate(rows)]


def write_anyhow(folder, rows, rng):
    """In another order, in files of any name and kind."""
    rows = rng.sample(rows, len(rows))
    cuts = [0, *sorted(rng.sample(range(1, len(rows)), rng.randrange(4))), len(rows)]
    for start, stop in pairwise(cuts):
        name = rng.choice(["rows.jsonl", "rows.csv", "rows.parquet", "indented.json", "rows.jsonl.gz"])
        files.write(folder / f"{rng.random()}" / name, files.WRITERS[name](rows[start:stop]))
    return folder


@pytest.mark.parametrize("seed", range(6))
def test_renaming_reordering_splitting_and_resuming_keep_each_row_on_its_side(model_dir, tmp_path, seed):
    rng = random.Random(seed)
    rows = random_rows(rng)
    usable = Counter(row["answer"] for row in rows if row["answer"].startswith("a"))
    settings = {"model": model_dir(), "split_dataset_ratio": 0.2, "seed": seed, "max_length": 128}
    results = []
    for copy in ("first", "second"):
        config, data = ranks.prepare(dataset=write_anyhow(tmp_path / copy, rows, rng), **settings)
        steps = list(step_batcher(config, data))
        results.append(sides(steps))
    trained, held_out, listed = results[0]
    assert results[1] == results[0]
    assert held_out
    assert not trained.keys() & held_out.keys()
    assert (trained + held_out, listed) == (usable, 4)

    # Resumed after a step, from a folder of another name.
    done = rng.randrange(1, 3)
    config, data = ranks.prepare(dataset=(tmp_path / "second").rename(tmp_path / "moved"), **settings)
    rest = list(step_batcher(config, data, steps[done - 1].info.after, RowStats(kept=1)))
    assert sides(steps[:done] + rest) == results[0]


def test_many_small_files_of_one_name_are_split_near_the_ratio(model_dir, tmp_path):
    for folder in range(200):
        rows = [{"question": "q", "answer": f"{folder}.{line}"} for line in range(5)]
        files.write(tmp_path / str(folder) / "data.jsonl", files.jsonl(rows))
    _, held_out, _ = sides(ranks.steps(model=model_dir(), dataset=tmp_path, split_dataset_ratio=0.1))
    # Three standard deviations.
    assert held_out.total() == pytest.approx(100, abs=29)


def test_a_dataset_that_comes_in_another_order_each_time_keeps_its_split(model_dir, tmp_path):
    def shuffled():
        # The library copies what the function holds, so the state is in a file.
        (tmp_path / f"pass-{len(list(tmp_path.iterdir()))}").touch()
        rng = random.Random(len(list(tmp_path.iterdir())))
        yield from rng.sample([{"question": "q", "answer": str(number)} for number in range(99)], 99)

    settings = {"model": model_dir(), "split_dataset_ratio": 0.2, "num_train_epochs": 3}
    config, _ = ranks.prepare(dataset=tiny.write_jsonl(tmp_path / "any.jsonl", tiny.numbered(5)), **settings)
    data = open_data(Config(**settings), dataset=datasets.IterableDataset.from_generator(shuffled))
    trained, held_out, _ = sides(list(step_batcher(config, data)))
    assert not trained.keys() & held_out.keys()
    assert set((trained + held_out).values()) == {3}


@pytest.mark.parametrize("ratio", [0.0001, 0.9999])
def test_neither_side_of_a_small_data_set_is_left_empty_by_chance(model_dir, tmp_path, ratio):
    dataset = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"question": "q", "answer": answer} for answer in "abcde"])
    trained, held_out, _ = sides(ranks.steps(model=model_dir(), dataset=dataset, split_dataset_ratio=ratio))
    assert sorted([trained.total(), held_out.total()]) == [1, 4]


def test_prepared_data_has_the_split_and_the_weights_of_its_rows(model_dir, tmp_path):
    rows = [{"question": "q", "answer": str(number), "weight": 0.5 + number % 2 / 2} for number in range(50)]
    raw = tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
    assert main(["prepare", *clusters.flags({"model": model_dir(), "dataset": raw, "output_dir": tmp_path / "p"})]) == 0
    results = []
    for dataset in (raw, tmp_path / "p"):
        steps = ranks.steps(model=model_dir(), dataset=dataset, split_dataset_ratio=0.3, shuffle=False)
        masks = [example.sequences[0].loss_mask.tolist() for step in steps for example in step.examples]
        results.append((sides(steps), masks))
    assert results[0] == results[1]


def test_inspect_counts_duplicates_and_shared_rows(model_dir, tmp_path, capfd):
    pairs = [{"question": "q", "answer": answer} for answer in "aabbbc"]
    chats = [[{"role": "user", "content": "q"}, {"role": "assistant", "content": answer}] for answer in "cdd"]
    settings = {
        "model": model_dir(),
        "dataset": tiny.write_jsonl(tmp_path / "rows.jsonl", pairs),
        "val_dataset": tiny.write_jsonl(tmp_path / "other.jsonl", [{"messages": chat} for chat in chats]),
    }
    capfd.readouterr()
    assert main(["inspect", "--json", *clusters.flags(settings)]) == 0
    report = json.loads(capfd.readouterr().out)
    assert report["duplicates"] == 3
    assert (report["val_dataset"]["duplicates"], report["val_dataset"]["shared_with_dataset"]) == (1, 1)


def order_in_version_1(model, folder):
    """Small and large sources, one of them a stream with rows far above a chunk's size."""

    def rows(name, count, padding):
        return files.jsonl({"question": "q", "answer": f"{name}{n}", "pad": "x" * padding} for n in range(count))

    dataset = [
        files.write(folder / "small.jsonl", rows("s", 20, 0)),
        files.write(folder / "large.jsonl", rows("l", 150, 20_000)),
        files.write(folder / "stream.jsonl.gz", gzip.compress(rows("z", 40, 600_000), compresslevel=1)),
    ]
    steps = ranks.steps(model=model, dataset=dataset, split_dataset_ratio=0.1, num_train_epochs=2, data_version=1)
    return [key_of(example) for step in steps for example in step.examples]


def test_data_version_1_has_the_order_and_the_split_of_the_release(model_dir, tmp_path):
    expected = Path(__file__).parents[1] / "fixtures/release-0.1-order.json"
    assert order_in_version_1(model_dir(), tmp_path) == " ".join(json.loads(expected.read_text())).split()
