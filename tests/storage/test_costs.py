"""What reading costs on a store, counted by the server."""

import gzip
import json
import pickle
import random
from collections import Counter
from functools import cache
from itertools import islice

import pytest
from support import files, ranks, stores, tiny, work

from rayft import storage
from rayft.checkpoint.format import CheckpointIndex
from rayft.cli import main
from rayft.data import held_out
from rayft.data.fetching import fetched
from rayft.data.lines import LineNumbers, line_spans
from rayft.data.rejects import RowStats
from rayft.data.rows import Row
from rayft.data.sources import mixes, open_source
from rayft.data.steps import Cursor
from rayft.data.windows import Corpus
from rayft.errors import InputError

MIB = 1 << 20
COUNT = 3000


@cache
def rows():
    """About 24 MB that do not compress, nearly all in a column that is not tokenized."""
    rng = random.Random(0)
    return [row | {"unused": rng.randbytes(rng.randrange(8000)).hex()} for row in tiny.numbered(COUNT)]


WRITERS = {
    "rows.jsonl": files.jsonl,
    "small-groups.parquet": lambda rows: files.parquet(rows, row_group_size=10),
    "large-groups.parquet": lambda rows: files.parquet(rows, row_group_size=700),
    "rows.csv": files.delimited,
    "rows.jsonl.gz": lambda rows: gzip.compress(files.jsonl(rows), 1),
}


@pytest.fixture
def small_mixes(monkeypatch):
    """So that the data needs several, and the cache cannot hold it."""
    monkeypatch.setattr(mixes, "_BLOCKS_IN_A_MIX", 4)
    monkeypatch.setattr(mixes, "_FEWEST_BLOCKS", 2)
    monkeypatch.setattr("rayft.data.fetching._BYTES_AHEAD", 2 * MIB)


def epoch(location, shuffle=True, **options):
    """As the pool reads it: fetched by one process, and read by others."""
    windows = Corpus([open_source(location, 0, **options)], 0, shuffle).windows(0)
    return (record for window in fetched(windows) for record in pickle.loads(pickle.dumps(window)).read())


@pytest.mark.parametrize("name", WRITERS)
def test_an_epoch_fetches_each_byte_once_in_few_requests(name, tmp_path, small_mixes):
    content = WRITERS[name](rows())
    local = files.write(tmp_path / name, content)
    with stores.in_memory({name: content}) as gate:
        for shuffle, locate in ((True, stores.s3_location), (False, stores.gcs_location)):
            wanted = [record.value for record in epoch(local, shuffle)]
            records = epoch(locate(gate, name), shuffle)
            gate.reset()
            assert [record.value for record in records] == wanted
            assert len(wanted) == COUNT
            assert gate.bytes_read < 1.3 * len(content)
            assert gate.requests < 2000 * len(content) / 1e9


def test_large_data_is_shuffled_in_mixes_and_earlier_runs_keep_their_order(tmp_path, monkeypatch):
    path = files.write(tmp_path / "rows.jsonl", files.jsonl(rows()))

    def numbers(version):
        return [int(json.loads(record.value)["question"].split()[1]) for record in epoch(path, version=version)]

    before = numbers(2)
    assert numbers(3) == before
    monkeypatch.setattr(mixes, "_BLOCKS_IN_A_MIX", 4)
    assert numbers(2) == before
    mixed = numbers(3)
    assert mixed != before and sorted(mixed) == list(range(COUNT))
    # The first hundred rows come from all four blocks of their mix, and from no other.
    assert 4 <= len({number * 12 // COUNT for number in mixed[:100]}) <= 8


@pytest.mark.parametrize("name", ["rows.jsonl", "large-groups.parquet"])
@pytest.mark.parametrize("command", ["inspect", "prepare"])
def test_one_pass_finds_both_sides_of_the_split_and_the_lines(name, command, model_dir, tmp_path, capfd, small_mixes):
    content = WRITERS[name]([*rows()[:-1], {"question": "and no answer", "answer": "", "unused": ""}])
    with stores.in_memory({name: content}) as gate:
        words = ["--model", model_dir(), "--dataset", stores.s3_location(gate, name), "--split_dataset_ratio", "0.1"]
        words += ["--json"] if command == "inspect" else ["--output_dir", str(tmp_path)]
        assert main([command, *words]) == 0
        # The sample of a Parquet file needs whole row groups.
        assert gate.bytes_read < (1.3 if name == "rows.jsonl" else 2.3) * len(content)
    if command == "inspect":
        assert f"line {COUNT}:" in capfd.readouterr().out
    else:
        assert [line["line"] for line in tiny.read_jsonl(tmp_path / "rejected.jsonl")] == [COUNT]


def validation_passes(steps):
    """The examples of each."""
    passes = {}
    for step in steps:
        if step.info.validation:
            examples = [example.sequences[0].input_ids.tobytes() for example in step.examples]
            passes.setdefault(step.info.after.step, []).extend(examples)
    return list(passes.values())


@pytest.mark.parametrize(("eval_steps", "most_passes"), [(None, 1.3), (5, 2.3)])
def test_validation_rows_are_searched_for_at_most_once(
    model_dir, tmp_path, monkeypatch, small_mixes, eval_steps, most_passes
):
    monkeypatch.setattr(held_out, "_PART_WINDOWS", 2)
    monkeypatch.setattr("rayft.data.batching._CACHED_TOKENS", 0)
    content = files.jsonl(rows())
    with stores.in_memory({"rows.jsonl": content}) as gate:
        settings = {"dataset": stores.s3_location(gate, "rows.jsonl"), "split_dataset_ratio": 0.05}
        config, data = ranks.prepare(model=model_dir(), global_batch_size=128, eval_steps=eval_steps, **settings)
        gate.reset()
        steps = list(work.step_batcher(config, data, output_dir=str(tmp_path)))
        assert gate.bytes_read < most_passes * len(content)
        first, *later = validation_passes(steps)
        assert all(examples == first for examples in later) and bool(later) == bool(eval_steps)

        # A resumed run reads only what is left to train on.
        cursor = [step for step in steps if not step.info.validation][-2].info.after
        config, data = ranks.prepare(model=model_dir(), global_batch_size=128, eval_steps=eval_steps, **settings)
        gate.reset()
        assert validation_passes(work.step_batcher(config, data, cursor, output_dir=str(tmp_path))) == [first]
        assert gate.bytes_read < 0.6 * len(content)

        # Without the files, they are the same rows in the same order. A plain search finds them too.
        again = work.step_batcher(config, data, cursor, output_dir=str(tmp_path / "other"))
        assert validation_passes(again) == [first]
        plainly = list(work.step_batcher(config, data, Cursor(), RowStats()))
    assert Counter(validation_passes(plainly)[0]) == Counter(first) and len(first) > 100
    trained = [[step.info for step in run if not step.info.validation] for run in (steps, plainly)]
    assert trained[0] == trained[1]


def test_rejected_rows_get_their_lines_without_another_pass(model_dir, tmp_path, small_mixes):
    lines = files.jsonl(rows()).splitlines(keepends=True)
    broken = [7, 1500, 2999]
    for number in range(0, COUNT, 11):
        lines[number] = b"\n"
    for number in broken:
        lines[number - 1] = b"{broken\n"
    content = b"".join(lines)
    with stores.in_memory({"rows.jsonl": content}) as gate:
        dataset = stores.s3_location(gate, "rows.jsonl")
        # Forked ranks must not share the driver's connections.
        gate.closes_connections = 1
        ranks.train(model=model_dir(), dataset=dataset, output_dir=tmp_path, global_batch_size=1024)
        assert gate.bytes_read < 1.3 * len(content)
    rejected = tiny.read_jsonl(tmp_path / "rejected.jsonl")
    assert sorted(line["line"] for line in rejected) == broken
    assert not any("from byte" in line["detail"] for line in rejected)


@pytest.mark.parametrize("seed", range(5))
def test_line_numbers_are_right_whichever_chunks_were_read(tmp_path, seed):
    rng = random.Random(seed)
    lines = [rng.choice(["", " ", json.dumps({"n": n, "x": "x" * rng.randrange(300)})]) for n in range(1, 2001)]
    path = files.write(tmp_path / "rows.jsonl", "\n".join(lines).encode())
    chunks = [piece.chunk.read() for piece in open_source(path, 0, chunk_bytes=200).pieces(seed)]
    line_of = LineNumbers()
    for records in [*chunks, *chunks[:50]]:
        if rng.random() < 0.8:
            is_rejected = rng.random() < 0.1
            line_of.learn(line_spans([Row(origin, reject=is_rejected) for origin, _ in records]))
        for origin, value in rng.choice(chunks) if rng.random() < 0.01 else ():
            assert line_of(origin) == json.loads(value)["n"]
    assert all(line_of(origin) == json.loads(value)["n"] for records in chunks for origin, value in records)


def test_a_line_far_into_a_file_that_was_not_read_is_given_by_its_byte(monkeypatch):
    monkeypatch.setattr("rayft.data.lines._REMOTE_BYTES", MIB)
    with stores.in_memory({"rows.jsonl": files.jsonl(rows())}) as gate:
        *_, last = epoch(stores.s3_location(gate, "rows.jsonl"), shuffle=False)
        gate.reset()
        assert LineNumbers()(last.origin) == 0
        assert not gate.requests


def test_rows_before_a_failure_are_still_served(small_mixes):
    with stores.in_memory({"rows.jsonl": files.jsonl(rows())}) as gate:
        records = epoch(stores.s3_location(gate, "rows.jsonl"), shuffle=False)
        next(records)
        gate.fail(403)
        assert len(list(islice(records, 100))) == 100
        with pytest.raises(InputError, match=r"Cannot read s3://bucket/rows\.jsonl.*ACCESS_DENIED"):
            list(records)


def test_a_checkpoint_s_size_and_requests_do_not_grow_with_the_run(gated_s3, model_dir, tmp_path):
    dataset = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.numbered(8))
    settings = {"model": model_dir(), "dataset": dataset, "global_batch_size": 1, "save_steps": 1}
    costs = []
    for steps in (10, 30):
        gated_s3.reset()
        ranks.drive(**settings, max_steps=steps, save_only_model=True, output_dir=f"s3://bucket/costs-{steps}")
        costs.append(gated_s3.requests / steps)
    assert costs[1] < costs[0]
    folders = [f"s3://bucket/costs-30/checkpoints/step-{step:06}" for step in (1, 30)]
    first, last = (sum(storage.file_sizes(folder).values()) for folder in folders)
    assert last - first < 100
    assert CheckpointIndex.read(folders[1]).totals.examples == 30
