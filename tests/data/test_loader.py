"""From windows to the batches that each rank receives."""

import pickle

import pytest
from support import ranks, tiny
from support.templates import contents

from rayft import InputError
from rayft.data.batching import StepBatcher
from rayft.data.loader import LoaderSpec, Tokenizers, _messages
from rayft.data.partition import Partitioner
from rayft.data.placement import PoolSize
from rayft.data.tokenization import Encoder


@pytest.fixture
def started_pools(monkeypatch):
    """Puts an encoder in this process in the pool's place. The list gets an item whenever one is started."""
    started = []

    def start_pool(tokenizers):
        started.append(tokenizers)
        return Encoder(tokenizers._spec.tokenizer_spec, tokenizers._spec.rules).map

    monkeypatch.setattr(Tokenizers, "_start_pool", start_pool)
    return started


@pytest.fixture
def loader_spec(model_dir, tmp_path):
    """For rows so large that about 115 fill a window."""

    def loader_spec(count, **settings):
        rows = [row | {"unused": "x" * 9000} for row in tiny.numbered(count)]
        dataset = tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
        config, data = ranks.prepare(model=model_dir(), dataset=dataset, **settings)
        return LoaderSpec(
            config=config,
            train=data.train,
            validation=None,
            tokenizer_spec=data.tokenizer_spec,
            rules=data.rules,
            pool=PoolSize(least=1, most=1),
        )

    return loader_spec


@pytest.mark.parametrize(("rows", "pools"), [(3, 0), (300, 1)])
def test_the_pool_takes_over_after_the_first_window_if_there_is_another(loader_spec, started_pools, rows, pools):
    spec = loader_spec(rows)
    tokenizers = Tokenizers(spec)
    windows = [window for epoch in (0, 1) for window in spec.train.windows(epoch)]
    wanted = contents(Encoder(spec.tokenizer_spec, spec.rules).map(windows))
    for _ in range(2):
        assert contents(tokenizers.map(windows)) == wanted
    assert len(started_pools) == pools


@pytest.mark.parametrize(("max_steps", "pools"), [(3, 0), (30, 1)])
def test_a_run_that_ends_within_the_first_window_gets_no_pool(loader_spec, started_pools, max_steps, pools):
    spec = loader_spec(300, max_steps=max_steps, global_batch_size=8)
    steps = list(StepBatcher(spec.config, spec.train, None, Tokenizers(spec).map))
    assert len(steps) == max_steps
    assert len(started_pools) == pools


def test_steps_travel_together_and_those_before_an_error_arrive(model_dir, tmp_path):
    dataset = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.numbered(40))
    steps = ranks.steps(model=model_dir(), dataset=dataset, global_batch_size=2)

    def partitioned():
        yield from map(Partitioner(ranks=2, micro_batch_tokens=100).split, steps)
        raise InputError("late")

    messages = _messages(partitioned())
    for wanted in (range(1, 17), range(17, 21)):
        batches = pickle.loads(next(messages)[1])
        assert [batch.info.after.step for batch in batches] == list(wanted)
    with pytest.raises(InputError, match="late"):
        next(messages)
