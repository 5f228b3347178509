"""Prefixes that are computed once, against the plain loop."""

import random
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import kernels, plain, ranks, tiny
from transformers import AutoModelForCausalLM, AutoTokenizer

from rayft.data.batching import Step
from rayft.data.examples import Cursor, MicroBatch, RowOutcomes, Sequence, StepInfo
from rayft.data.partition import Partitioner
from rayft.data.prefixes import SHARED_MEMORY, line_up
from rayft.model import attention
from rayft.model.capabilities import ModelCapabilities
from rayft.model.packed_model import PackedModel
from rayft.model.probe import _can_branch
from rayft.plan.accelerators import CPU

IN_ORDER = {"shuffle": False, "lr_scheduler_type": "constant", "learning_rate": 1e-3, "global_batch_size": 6}
TASKS = ["a" * 90, "a" * 40 + "b" * 70]
ROWS = [row | {"question": TASKS[n % 2] + row["question"]} for n, row in enumerate(tiny.pairs([(3, 9), (8, 2)] * 5))]
ROWS += ROWS[-2:]


@pytest.fixture
def run(tmp_path):
    def run(model, **settings):
        dataset = tiny.write_jsonl(tmp_path / "rows.jsonl", ROWS)
        return ranks.train(model=model, dataset=dataset, output_dir=tmp_path, **IN_ORDER | settings)

    return run


@cache
def reference(model, train_type):
    return plain.train(model, ROWS, train_type, batch=6, rates=[1e-3] * 2)


def shares(metrics):
    return [line["computed_tokens"] / line["tokens"] for line in metrics if "loss" in line]


@pytest.mark.parametrize("strategy", ["ddp", "zero1", "zero2", "zero3", "fsdp"])
@pytest.mark.parametrize(("train_type", "sharing"), [("lora", True), ("full", True), ("lora", False)])
def test_every_engine_matches_the_plain_loop(run, model_dir, tmp_path, strategy, train_type, sharing):
    settings = {"strategy": strategy, "train_type": train_type, "share_prefixes": sharing, "num_workers": 2}
    settings |= {"gradient_checkpointing": train_type == "full", "val_dataset": tmp_path / "rows.jsonl"}
    metrics, (wanted, trained) = run(model_dir(), **settings), reference(model_dir(), train_type)
    plain.assert_same_steps(metrics, wanted)
    eval_loss = sum(plain.losses(trained, AutoTokenizer.from_pretrained(model_dir()), ROWS)).item()
    assert metrics[-1]["eval_loss"] == pytest.approx(eval_loss, rel=1e-4)
    assert [share < 0.7 if sharing else share == 1 for share in shares(metrics)] == [True, True]


@pytest.mark.parametrize(
    ("family", "changes", "settings"),
    [
        ("llama", {}, {"lora_dropout": 0.1}),
        ("llama", {"attention_dropout": 0.1}, {}),
        ("gemma2", {}, {}),
        ("gpt2", {"resid_pdrop": 0.1}, {}),
    ],
)
def test_nothing_is_shared_with_dropout_or_off_the_fast_path(run, model_dir, family, changes, settings):
    assert shares(run(model_dir(family, **changes), **settings)) == [1, 1]


@pytest.mark.parametrize("aligned_at_the_end", [True, False])
def test_a_kernel_shares_only_if_it_passes_the_check(run, model_dir, monkeypatch, aligned_at_the_end):
    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", kernels.flash(0, aligned_at_the_end))
    device, notices = {"accelerator": replace(CPU, attention="flash")}, []
    metrics = run(model_dir(), torch_dtype="bf16", job_changes=device, notices=notices)
    assert (max(shares(metrics)) < 1) == aligned_at_the_end
    assert any("not shared" in notice for notice in notices) != aligned_at_the_end
    assert metrics[0]["grad_norm"] == pytest.approx(reference(model_dir(), "lora")[0][0]["grad_norm"], rel=2e-2)


def test_a_model_that_mixes_neighbours_outside_attention_cannot_branch():
    lm = AutoModelForCausalLM.from_config(tiny.config("llama"), attn_implementation=ModelCapabilities().attention)
    example = Sequence(np.arange(5, 25), np.arange(20) > 0)
    assert _can_branch(lm, example)
    lm.get_input_embeddings().register_forward_hook(lambda module, inputs, output: output + output.roll(1, 1))
    assert not _can_branch(lm, example)


def random_tree(rng, count):
    """Each example grows from a part of an earlier one. Some are a whole earlier one, or add nothing."""
    rows = [[rng.randrange(200) for _ in range(rng.randint(2, 60))]]
    while len(rows) < count:
        parent = rng.choice(rows)
        start = parent[: rng.choice([len(parent), rng.randint(0, len(parent))])]
        ids = start + [rng.randrange(200) for _ in range(rng.choice([0, 1, rng.randint(0, 40)]))]
        rows += [ids] * (len(ids) > 1)
    return [
        Sequence(np.array(ids, np.int32), np.array([0, *rng.choices([0, 1], k=len(ids) - 2), 1], bool)) for ids in rows
    ]


@pytest.mark.parametrize("seed", range(24))
def test_random_trees_give_each_example_s_own_loss_and_gradients(model_dir, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(attention, "_BLOCK", rng.choice([7, 1024]))
    folder, examples = model_dir(rng.choice(["llama", "qwen3", "gpt2"])), random_tree(rng, rng.randint(2, 12))
    stock, wanted = plain.load(folder), 0.0
    for ids, learned in examples:
        ids = torch.from_numpy(ids).long()
        wanted += F.cross_entropy(stock(ids[None]).logits[0, :-1], ids[1:], reduction="none")[learned[1:]].sum()
    lm = AutoModelForCausalLM.from_pretrained(folder, attn_implementation=ModelCapabilities().attention)
    got = PackedModel(lm, ModelCapabilities(), torch.device("cpu"))(MicroBatch.join(*line_up(examples)))
    (got + wanted).backward()
    assert got.item() == pytest.approx(wanted.item(), rel=1e-5)
    ours, theirs = (torch.cat([p.grad.flatten() for p in model.parameters()]) for model in (lm, stock))
    assert (ours - theirs).norm() <= 1e-4 * theirs.norm()


def split(partitioner, examples):
    tokens = sum(len(example.input_ids) for example in examples)
    return partitioner.split(Step(StepInfo(Cursor(), len(examples), tokens, 1, False), examples, RowOutcomes()))


@pytest.mark.parametrize("seed", range(60))
def test_dealing_loses_nothing_shares_only_what_is_equal_and_keeps_the_limit(seed):
    rng = random.Random(seed)
    examples, limit = random_tree(rng, rng.randint(1, 40)), rng.choice([1, 100, 300, 10_000])
    dealt, seen, computed = (
        split(Partitioner(rng.randint(1, 6), limit, 1, True, rng.choice([None, 64])), examples),
        [],
        0,
    )
    assert len({len(share.micro_batches) for share in dealt}) == 1
    for batch in (batch for share in dealt for batch in share.micro_batches if batch.loss_mask.any()):
        ids, learned = (np.split(x, np.cumsum(batch.lengths)[:-1]) for x in (batch.input_ids, batch.loss_mask))
        seen += [(a.tolist(), b.tolist()) for a, b in zip(ids, learned, strict=True)]
        shared = batch.shared or [0] * len(ids)
        assert (
            all(ids[n][:size].tolist() == ids[n - 1][:size].tolist() for n, size in enumerate(shared)) and not shared[0]
        )
        computed += (own := len(batch.input_ids) - sum(shared))
        assert len(ids) == 1 or own + SHARED_MEMORY * len(batch.input_ids) * any(shared) <= limit
    assert sorted(seen) == sorted((e.input_ids.tolist(), e.loss_mask.tolist()) for e in examples)
    assert dealt[0].computed_tokens == computed


def test_examples_with_one_prefix_meet_on_one_rank_and_unrelated_ones_take_the_ordinary_path():
    def examples(prefix):
        rows = [np.array([n % 4] * prefix + [10 + n] * 50, np.int32) for n in range(16)]
        return [Sequence(ids, np.arange(len(ids)) > prefix) for ids in rows]

    partitioner = Partitioner(4, 4096, share_prefixes=True, preferred_tokens=768)
    assert split(partitioner, examples(1000))[0].computed_tokens == 4 * 1000 + 16 * 50
    assert all(batch.shared is None for share in split(partitioner, examples(2)) for batch in share.micro_batches)
