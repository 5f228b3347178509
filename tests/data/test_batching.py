"""Which examples a step holds."""

from collections import Counter
from dataclasses import replace
from functools import cache
from itertools import pairwise

import pytest
from support import ranks, tiny
from support.work import step_batcher

from rayft.data.rejects import RowStats
from rayft.data.shuffle import lazy_order, order
from rayft.data.sources import open_source
from rayft.errors import InputError

TOKENIZER = tiny.tokenizer()


def numbers(step):
    return [int(TOKENIZER.decode(example.sequences[0].input_ids).split()[2]) for example in step.examples]


@pytest.fixture(scope="module")
def steps_over(model_dir, tmp_path_factory):
    """The steps over numbered rows, in chunks so small that an epoch has many windows."""

    @cache
    def opened(count, **settings):
        dataset = tiny.write_jsonl(tmp_path_factory.mktemp("rows") / "rows.jsonl", tiny.numbered(count))
        config, data = ranks.prepare(model=model_dir(), dataset=dataset, **settings)
        small = {"sources": [open_source(dataset, 0, chunk_bytes=200)], "window_chunks": 4}
        validation = data.validation and replace(data.validation, **small)
        return config, replace(data, train=replace(data.train, **small), validation=validation)

    def steps_over(count, start=(), **settings):
        config, data = opened(count, **settings)
        return list(step_batcher(config, data, *start))

    return steps_over


def test_each_epoch_holds_every_row_once_in_an_order_of_its_own(steps_over):
    steps = steps_over(100, global_batch_size=8, num_train_epochs=2)
    assert [step.info.examples for step in steps] == ([8] * 12 + [4]) * 2
    first, second = ([n for step in half for n in numbers(step)] for half in (steps[:13], steps[13:]))
    assert sorted(first) == sorted(second) == list(range(100))
    assert first != second != sorted(first)
    assert [step.info.after.epoch for step in steps if step.info.after.ends_epoch] == [1, 2]
    assert sum(step.outcomes.kept for step in steps) == 100


def test_the_seed_fixes_the_order(steps_over):
    one, again, other = ([numbers(step) for step in steps_over(50, seed=seed)] for seed in (1, 1, 2))
    assert one == again != other
    assert [n for step in steps_over(50, shuffle=False) for n in numbers(step)] == list(range(50))


def test_seeded_orders_never_change():
    assert order(8, 1) == [6, 2, 0, 4, 3, 5, 7, 1]
    assert list(lazy_order(8, 1)) == [2, 4, 1, 5, 0, 3, 6, 7]


@pytest.mark.parametrize("count", [0, 1, 2, 3, 16, 17, 1000, 5000])
def test_the_lazy_order_is_a_permutation(count):
    assert sorted(lazy_order(count, seed=count)) == list(range(count))


@pytest.mark.parametrize(("epochs", "examples"), [(0.5, 50), (0.25, 25), (1.3, 130), (0.001, 1), (2.0, 200)])
def test_fractional_epochs_are_exact_on_a_small_file(model_dir, tmp_path, epochs, examples):
    dataset = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.numbered(100))
    steps = ranks.steps(model=model_dir(), dataset=dataset, num_train_epochs=epochs, global_batch_size=8)
    assert sum(step.info.examples for step in steps) == examples
    assert (steps[-1].info.after.epoch, steps[-1].info.after.progress) == pytest.approx((epochs, 1))


def test_progress_follows_the_rows_without_counting_them(steps_over):
    steps = steps_over(400, global_batch_size=10, num_train_epochs=1.5)
    assert sum(step.info.examples for step in steps) == pytest.approx(600, abs=10)
    assert all(a.info.after.progress < b.info.after.progress for a, b in pairwise(steps))
    assert [step.info.after.progress for step in steps[:60]] == pytest.approx([n / 60 for n in range(1, 61)], abs=0.02)


def test_max_steps_runs_through_as_many_epochs_as_it_takes(steps_over):
    assert [step.info.examples for step in steps_over(5, global_batch_size=3, max_steps=5)] == [3, 2, 3, 2, 3]


def test_packing_fills_a_step_by_tokens(steps_over):
    steps = steps_over(100, packing=True, global_batch_size=3, max_length=100)
    assert sorted(n for step in steps for n in numbers(step)) == list(range(100))
    for step, following in pairwise(steps):
        assert step.info.tokens <= 300 < step.info.tokens + following.examples[0].tokens


def test_the_split_holds_out_the_same_rows_in_every_epoch(steps_over):
    steps = steps_over(200, split_dataset_ratio=0.2, num_train_epochs=2, eval_on_start=True)
    trained, held = (Counter(n for s in steps if s.info.validation == side for n in numbers(s)) for side in (0, 1))
    assert sorted(trained | held) == list(range(200))
    assert (set(trained.values()), set(held.values()), trained & held) == ({2}, {3}, Counter())
    assert len(held) == pytest.approx(40, abs=8)
    assert sum(step.outcomes.kept for step in steps) == 200


def test_evaluation_follows_every_nth_step_and_the_last(steps_over):
    steps = steps_over(60, split_dataset_ratio=0.1, global_batch_size=8, max_steps=7, eval_steps=3)
    assert [step.info.after.step for step in steps if step.info.after.evaluated] == [3, 6, 7]


@pytest.mark.parametrize("settings", [{"num_train_epochs": 2.4, "packing": True}, {"max_steps": 13, "eval_steps": 4}])
def test_every_cursor_leads_to_exactly_the_remaining_steps(steps_over, settings):
    settings = settings | {"split_dataset_ratio": 0.1, "global_batch_size": 8, "max_length": 50, "eval_on_start": True}

    def summary(steps):
        return [(step.info, numbers(step), step.outcomes) for step in steps]

    steps = steps_over(50, **settings)
    for done, step in enumerate(steps, 1):
        if step.info.after.evaluated or not step.info.validation:
            assert summary(steps_over(50, start=(step.info.after, RowStats(kept=1)), **settings)) == summary(
                steps[done:]
            )


def test_a_split_that_leaves_no_validation_rows_is_refused_at_once(model_dir, tmp_path):
    dataset = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.numbered(1) * 5)
    config, data = ranks.prepare(model=model_dir(), dataset=dataset, split_dataset_ratio=0.0001)
    with pytest.raises(InputError, match="split_dataset_ratio"):
        data.check(config)
