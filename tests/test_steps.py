"""Which examples a step holds, and its learning rate."""

import random
from collections import Counter
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch
from support import ranks, tiny
from transformers import get_scheduler

from rayft.data.examples import Example, Tally
from rayft.data.rejects import Account
from rayft.data.shares import Dealer
from rayft.data.shuffle import lazy_order, order
from rayft.data.sources import open_source
from rayft.data.steps import Step
from rayft.errors import InputError
from rayft.loop.schedule import Schedule

TOKENIZER = tiny.tokenizer()


def numbers(step):
    return [int(TOKENIZER.decode(example.ids).split()[2]) for example in step.examples]


@pytest.fixture
def course(model_dir, tmp_path):
    """The steps over numbered rows, in chunks so small that an epoch has many windows."""

    def course(count, start=(), **settings):
        dataset = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.numbered(count))
        config, data = ranks.prepare(model=model_dir(), dataset=dataset, **settings)
        small = {"sources": [open_source(dataset, 0, chunk_bytes=200)], "window_chunks": 4}
        validation = data.validation and replace(data.validation, **small)
        return list(
            ranks.course(config, replace(data, train=replace(data.train, **small), validation=validation), *start)
        )

    return course


def test_each_epoch_holds_every_row_once_in_an_order_of_its_own(course):
    steps = course(100, global_batch_size=8, num_train_epochs=2)
    assert [step.batch.examples for step in steps] == ([8] * 12 + [4]) * 2
    first, second = ([n for step in half for n in numbers(step)] for half in (steps[:13], steps[13:]))
    assert sorted(first) == sorted(second) == list(range(100))
    assert first != second != sorted(first)
    assert [step.batch.after.epoch for step in steps if step.batch.after.ends_epoch] == [1, 2]
    assert sum(step.tally.kept for step in steps) == 100


def test_the_seed_fixes_the_order(course):
    one, again, other = ([numbers(step) for step in course(50, seed=seed)] for seed in (1, 1, 2))
    assert one == again != other
    assert [n for step in course(50, shuffle=False) for n in numbers(step)] == list(range(50))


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
    assert sum(step.batch.examples for step in steps) == examples
    assert (steps[-1].batch.after.epoch, steps[-1].batch.after.progress) == pytest.approx((epochs, 1))


def test_progress_follows_the_rows_without_counting_them(course):
    steps = course(400, global_batch_size=10, num_train_epochs=1.5)
    assert sum(step.batch.examples for step in steps) == pytest.approx(600, abs=10)
    assert all(a.batch.after.progress < b.batch.after.progress for a, b in pairwise(steps))
    assert [step.batch.after.progress for step in steps[:60]] == pytest.approx([n / 60 for n in range(1, 61)], abs=0.02)


def test_max_steps_runs_through_as_many_epochs_as_it_takes(course):
    assert [step.batch.examples for step in course(5, global_batch_size=3, max_steps=5)] == [3, 2, 3, 2, 3]


def test_packing_fills_a_step_by_tokens(course):
    steps = course(100, packing=True, global_batch_size=3, max_length=100)
    assert sorted(n for step in steps for n in numbers(step)) == list(range(100))
    for step, following in pairwise(steps):
        assert step.batch.tokens <= 300 < step.batch.tokens + len(following.examples[0].ids)


def test_the_split_holds_out_the_same_rows_in_every_epoch(course):
    steps = course(200, split_dataset_ratio=0.2, num_train_epochs=2, eval_on_start=True)
    trained, held = (Counter(n for s in steps if s.batch.validation == side for n in numbers(s)) for side in (0, 1))
    assert sorted(trained | held) == list(range(200))
    assert (set(trained.values()), set(held.values()), trained & held) == ({2}, {3}, Counter())
    assert len(held) == pytest.approx(40, abs=8)
    assert sum(step.tally.kept for step in steps) == 200


def test_evaluation_follows_every_nth_step_and_the_last(course):
    steps = course(60, split_dataset_ratio=0.1, global_batch_size=8, max_steps=7, eval_steps=3)
    assert [step.batch.after.step for step in steps if step.batch.after.evaluated] == [3, 6, 7]


@pytest.mark.parametrize("settings", [{"num_train_epochs": 2.4, "packing": True}, {"max_steps": 13, "eval_steps": 4}])
def test_every_cursor_leads_to_exactly_the_remaining_steps(course, settings):
    settings = settings | {"split_dataset_ratio": 0.1, "global_batch_size": 8, "max_length": 50, "eval_on_start": True}

    def summary(steps):
        return [(step.batch, numbers(step), step.tally) for step in steps]

    steps = course(50, **settings)
    for done, step in enumerate(steps, 1):
        if step.batch.after.evaluated or not step.batch.validation:
            assert summary(course(50, start=(step.batch.after, Account(kept=1)), **settings)) == summary(steps[done:])


def test_a_split_that_leaves_no_validation_rows_is_refused_at_once(model_dir, tmp_path):
    dataset = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.numbered(5))
    config, data = ranks.prepare(model=model_dir(), dataset=dataset, split_dataset_ratio=0.0001)
    with pytest.raises(InputError, match="split_dataset_ratio"):
        data.check(config)


@pytest.mark.parametrize("seed", range(40))
def test_dealing_keeps_the_step_and_the_ranks_in_lockstep(seed):
    rng = random.Random(seed)
    lengths = [rng.choice([2, 5, 30, 100, 400]) + rng.randrange(9) for _ in range(rng.randint(1, 40))]
    examples = [Example(np.full(n, i + 1), np.arange(n) > 0) for i, n in enumerate(lengths)]
    dealer = Dealer(ranks=rng.randint(1, 6), micro_batch_tokens=rng.choice([1, 64, 256, 10_000]))
    shares = dealer.deal(Step(None, examples, Tally()))
    assert len(shares) == dealer.ranks
    assert len({len(share.micro_batches) for share in shares}) == 1
    real = [batch for share in shares for batch in share.micro_batches if batch.learned.any()]
    assert Counter(np.concatenate([batch.ids for batch in real]).tolist()) == dict(enumerate(lengths, 1))
    assert all(len(batch.ids) <= dealer.micro_batch_tokens or len(batch.lengths) == 1 for batch in real)
    loads = [sum(len(batch.ids) for batch in share.micro_batches if batch.learned.any()) for share in shares]
    assert max(loads) - min(loads) <= 1.1 * max(lengths)


def rates(schedule, steps):
    return [schedule.learning_rate(step + 1, step / steps, (step + 1) / steps) for step in range(steps)]


@pytest.mark.parametrize("shape", ["cosine", "linear", "constant", "constant_with_warmup"])
@pytest.mark.parametrize(("ratio", "warmup_steps"), [(0.1, 0), (0.5, 5)])
def test_the_schedule_is_that_of_transformers_but_never_zero(shape, ratio, warmup_steps):
    stock = get_scheduler(shape, torch.optim.SGD([torch.zeros(1)], lr=1), 5, 50).lr_lambdas[0]
    wanted = [stock(step + 1 if step < 5 else step) for step in range(50)]
    assert rates(Schedule(1.0, shape, ratio, warmup_steps), 50) == pytest.approx(wanted)


@pytest.mark.parametrize("steps", [1, 2, 3, 1000])
@pytest.mark.parametrize(("ratio", "warmup_steps"), [(0, 0), (0.03, 0), (0.99, 0), (0, 2), (0, 5000)])
def test_no_step_has_a_rate_of_zero(steps, ratio, warmup_steps):
    assert all(0 < rate <= 1 for rate in rates(Schedule(1.0, "cosine", ratio, warmup_steps), steps))
