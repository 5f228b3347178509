"""Prefixes that are computed once, against the plain loop."""

import random
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import kernels, plain, ranks, tiny
from support.cases import combinations, slow
from transformers import AutoModelForCausalLM, AutoTokenizer

from rayft.data.batching import Step
from rayft.data.examples import Example, Sequence
from rayft.data.partition import Partitioner
from rayft.data.prefixes import SHARED_MEMORY, sort_by_prefix
from rayft.data.rows import RowOutcomes
from rayft.data.steps import Cursor, StepInfo
from rayft.model import attention
from rayft.model.capabilities import ModelCapabilities
from rayft.model.packed_model import PackedModel
from rayft.model.probe import _can_branch
from rayft.plan.accelerators import CPU

TASKS = ["a" * 90, "a" * 40 + "b" * 70]
ROWS = [row | {"question": TASKS[n % 2] + row["question"]} for n, row in enumerate(tiny.pairs([(3, 9), (8, 2)] * 5))]
ROWS += ROWS[-2:]


@pytest.fixture
def run(train, tmp_path):
    def run(model, **changes):
        dataset = tiny.write_jsonl(tmp_path / "rows.jsonl", ROWS)
        return train(model=model, dataset=dataset, global_batch_size=6, **changes)

    return run


@cache
def plain_run(model, train_type):
    return plain.train(model, ROWS, train_type, batch=6, rates=[1e-3] * 2)


def computed_fractions(metrics):
    return [line["computed_tokens"] / line["tokens"] for line in metrics if "loss" in line]


@pytest.mark.parametrize(
    ("strategy", "train_type", "sharing"),
    [
        *combinations(
            ["ddp", "zero1", "zero2", "zero3", "fsdp"],
            ["lora", "full"],
            [True],
            quick=[("zero1", "lora", True), ("zero3", "full", True), ("fsdp", "full", True)],
        ),
        ("ddp", "lora", False),
        slow("fsdp", "lora", False),
    ],
)
def test_every_engine_matches_the_plain_loop(run, model_dir, tmp_path, strategy, train_type, sharing):
    metrics = run(
        model_dir(),
        strategy=strategy,
        train_type=train_type,
        share_prefixes=sharing,
        num_workers=2,
        gradient_checkpointing=train_type == "full",
        val_dataset=tmp_path / "rows.jsonl",
    )
    steps, trained = plain_run(model_dir(), train_type)
    plain.assert_same_steps(metrics, steps)
    eval_loss = sum(plain.losses(trained, AutoTokenizer.from_pretrained(model_dir()), ROWS)).item()
    assert metrics[-1]["eval_loss"] == pytest.approx(eval_loss, rel=1e-4)
    if sharing:
        assert max(computed_fractions(metrics)) < 0.7
    else:
        assert computed_fractions(metrics) == [1, 1]


@pytest.mark.parametrize(
    ("family", "model_changes", "changes"),
    [
        ("llama", {}, {"lora_dropout": 0.1}),
        ("llama", {"attention_dropout": 0.1}, {}),
        ("stablelm", {}, {}),
        ("gpt2", {"resid_pdrop": 0.1}, {}),
    ],
)
def test_nothing_is_shared_with_dropout_or_off_the_fast_path(settings, model_dir, family, model_changes, changes):
    settings["model"] = model_dir(family, **model_changes)
    assert not ranks.planned_job(**settings, **changes).plan.share_prefixes


@pytest.mark.parametrize("aligned_at_the_end", [True, False])
def test_a_kernel_shares_only_if_it_passes_the_check(run, model_dir, monkeypatch, aligned_at_the_end):
    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", kernels.flash(0, aligned_at_the_end))
    with_kernel = {"accelerator": replace(CPU, attention="flash")}
    notices = []
    metrics = run(model_dir(), torch_dtype="bf16", job_changes=with_kernel, notices=notices)
    assert (max(computed_fractions(metrics)) < 1) == aligned_at_the_end
    assert any("not shared" in notice for notice in notices) != aligned_at_the_end
    steps, _ = plain_run(model_dir(), "lora")
    assert metrics[0]["grad_norm"] == pytest.approx(steps[0]["grad_norm"], rel=2e-2)


def test_a_model_that_mixes_neighbours_outside_attention_cannot_branch():
    lm = AutoModelForCausalLM.from_config(tiny.config("llama"), attn_implementation=ModelCapabilities().attention)
    sequence = Sequence(np.arange(5, 25), np.arange(20) > 0)
    assert _can_branch(lm, sequence)
    lm.get_input_embeddings().register_forward_hook(lambda module, inputs, output: output + output.roll(1, 1))
    assert not _can_branch(lm, sequence)


def random_tree(rng, count):
    """Each sequence grows from a part of an earlier one. Some are a whole earlier one, or add nothing."""
    rows = [[rng.randrange(200) for _ in range(rng.randint(2, 60))]]
    while len(rows) < count:
        parent = rng.choice(rows)
        prefix = parent[: rng.choice([len(parent), rng.randint(0, len(parent))])]
        ids = prefix + [rng.randrange(200) for _ in range(rng.choice([0, 1, rng.randint(0, 40)]))]
        if len(ids) > 1:
            rows.append(ids)
    sequences = []
    for ids in rows:
        loss_mask = [0, *rng.choices([0, 1], k=len(ids) - 2), 1]
        sequences.append(Sequence(np.array(ids, np.int32), np.array(loss_mask, bool)))
    return sequences


def flat_gradient(model):
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


@pytest.mark.parametrize("seed", range(24))
def test_random_trees_give_each_sequence_s_own_loss_and_gradients(model_dir, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(attention, "_QUERY_BLOCK", rng.choice([7, 1024]))
    folder = model_dir(rng.choice(["llama", "qwen3", "gpt2"]))
    sequences = random_tree(rng, rng.randint(2, 12))
    stock = plain.load(folder)
    expected = 0.0
    for input_ids, loss_mask, _ in sequences:
        ids = torch.from_numpy(input_ids).long()
        losses = F.cross_entropy(stock(ids[None]).logits[0, :-1], ids[1:], reduction="none")
        expected += losses[loss_mask[1:]].sum()

    lm = AutoModelForCausalLM.from_pretrained(folder, attn_implementation=attention.FLAT_ATTENTION)
    batch = sort_by_prefix(Example(sequence) for sequence in sequences).pack()
    loss = PackedModel(lm, ModelCapabilities(), torch.device("cpu")).outputs(batch).nll_sum()
    (loss + expected).backward()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    assert (flat_gradient(lm) - flat_gradient(stock)).norm() <= 1e-4 * flat_gradient(stock).norm()


def partition(partitioner, sequences):
    examples = [Example(sequence) for sequence in sequences]
    tokens = sum(example.tokens for example in examples)
    info = StepInfo(after=Cursor(), examples=len(examples), tokens=tokens, label_tokens=1, validation=False)
    return partitioner.split(Step(info=info, examples=examples, outcomes=RowOutcomes()))


def as_lists(sequences):
    return sorted((sequence.input_ids.tolist(), sequence.loss_mask.tolist()) for sequence in sequences)


@pytest.mark.parametrize("seed", range(60))
def test_partitioning_loses_nothing_shares_only_what_is_equal_and_keeps_the_limit(seed):
    rng = random.Random(seed)
    sequences = random_tree(rng, rng.randint(1, 40))
    limit = rng.choice([1, 100, 300, 10_000])
    partitioner = Partitioner(
        ranks=rng.randint(1, 6), micro_batch_tokens=limit, share_prefixes=True, preferred_tokens=rng.choice([None, 64])
    )
    rank_batches = partition(partitioner, sequences)
    assert len({len(batch.micro_batches) for batch in rank_batches}) == 1

    seen = []
    total_computed = 0
    micro_batches = [micro for batch in rank_batches for micro in batch.micro_batches if micro.loss_mask.any()]
    for batch in micro_batches:
        packed = [example.sequences[0] for example in batch.unpack()]
        seen += packed
        assert batch.shared[0] == 0
        for index, size in enumerate(batch.shared):
            assert packed[index].input_ids[:size].tolist() == packed[index - 1].input_ids[:size].tolist()
        computed = len(batch.input_ids) - sum(batch.shared)
        total_computed += computed
        gathered = SHARED_MEMORY * len(batch.input_ids) if any(batch.shared) else 0
        assert len(packed) == 1 or computed + gathered <= limit
    assert as_lists(seen) == as_lists(sequences)
    assert rank_batches[0].computed.tokens == total_computed


def test_examples_with_one_prefix_meet_on_one_rank_and_unrelated_ones_take_the_ordinary_path():
    def partition_with_prefixes_of(length):
        rows = [np.array([n % 4] * length + [10 + n] * 50, np.int32) for n in range(16)]
        partitioner = Partitioner(ranks=4, micro_batch_tokens=4096, share_prefixes=True, preferred_tokens=768)
        return partition(partitioner, [Sequence(ids, np.arange(len(ids)) > length) for ids in rows])

    assert partition_with_prefixes_of(1000)[0].computed.tokens == 4 * 1000 + 16 * 50
    assert not any(any(micro.shared) for batch in partition_with_prefixes_of(2) for micro in batch.micro_batches)
