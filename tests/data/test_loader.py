"""From windows to the batches that each rank receives."""

import pickle
from dataclasses import replace

import pytest
from support import ranks, tiny

from rayft import InputError
from rayft.data import startup
from rayft.data.batching import StepBatcher
from rayft.data.loader import LoaderSpec, Tokenizers, _parcels
from rayft.data.partition import Partitioner
from rayft.data.placement import PoolSize
from rayft.data.tokenization import Encoder


@pytest.fixture
def opened(tmp_path, monkeypatch):
    monkeypatch.setattr(startup, "_MANY_TOKENS", 0)
    return lambda model, rows: ranks.prepare(model=model, dataset=tiny.write_jsonl(tmp_path / "rows.jsonl", rows))


def content(encode, windows):
    rows = [row for window in encode(windows) for row in window.rows]
    return [(row.reject, [part.tolist() for example in row.examples for part in example]) for row in rows]


@pytest.mark.parametrize(("rows", "pools"), [(3, 0), (300, 1)])
def test_the_pool_takes_over_after_the_first_window_if_there_is_another(opened, model_dir, monkeypatch, rows, pools):
    config, data = opened(model_dir(), [row | {"unused": "x" * 9000} for row in tiny.numbered(rows)])
    encoder, started = Encoder(data.tokenizer_spec, data.rules), []
    monkeypatch.setattr(Tokenizers, "_start_pool", lambda _: started.append(1) or encoder.map)
    tokenizers = Tokenizers(LoaderSpec(config, data.train, None, data.tokenizer_spec, data.rules, PoolSize(1, 1)))
    windows = [window for epoch in (0, 1) for window in data.train.windows(epoch)]
    for _ in range(2):
        assert content(tokenizers.map, windows) == content(encoder.map, windows)
    assert len(started) == pools


@pytest.mark.parametrize(("max_steps", "pools"), [(3, 0), (30, 1)])
def test_a_run_that_ends_within_the_first_window_gets_no_pool(model_dir, tmp_path, monkeypatch, max_steps, pools):
    dataset = tiny.write_jsonl(tmp_path / "rows.jsonl", [row | {"unused": "x" * 9000} for row in tiny.numbered(300)])
    config, data = ranks.prepare(model=model_dir(), dataset=dataset, max_steps=max_steps, global_batch_size=8)
    encoder, started = Encoder(data.tokenizer_spec, data.rules), []
    monkeypatch.setattr(Tokenizers, "_start_pool", lambda _: started.append(1) or encoder.map)
    tokenizers = Tokenizers(LoaderSpec(config, data.train, None, data.tokenizer_spec, data.rules, PoolSize(1, 1)))
    assert len(list(StepBatcher(config, data.train, None, tokenizers.map))) == max_steps
    assert len(started) == pools


def test_steps_travel_together_and_those_before_an_error_arrive(model_dir, tmp_path):
    steps = ranks.steps(
        model=model_dir(), dataset=tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.numbered(40)), global_batch_size=2
    )

    def deals():
        yield from map(Partitioner(2, 100).split, steps)
        raise InputError("late")

    parcels = _parcels(deals())
    got = [[share.info.after.step for share in pickle.loads(next(parcels)[1])] for _ in range(2)]
    assert got == [list(range(1, 17)), list(range(17, 21))]
    with pytest.raises(InputError, match="late"):
        next(parcels)


@pytest.mark.parametrize("rows", [[*tiny.UNEQUAL, "{broken", {"text": "word " * 999}], ["{broken"]])
def test_a_window_comes_through_its_pickle_whole(model_dir, tmp_path, rows):
    _, data = ranks.prepare(model=model_dir(), dataset=tiny.write_jsonl(tmp_path / "rows.jsonl", rows), max_length=64)
    [window] = Encoder(data.tokenizer_spec, data.rules).map(data.train.windows(0))
    back = pickle.loads(pickle.dumps(window))
    assert content(iter, [back]) == content(iter, [window]) and back.span == window.span
    assert [replace(row, examples=()) for row in back.rows] == [replace(row, examples=()) for row in window.rows]
