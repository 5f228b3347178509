"""Micro-batches that are split over workers, against the plain loop."""

import numpy as np
import pytest
import torch
from support import plain, ranks, tiny
from support.cases import combinations, slow
from support.processes import on_ranks
from transformers import AutoModelForCausalLM, AutoTokenizer

from rayft import InputError
from rayft.data.examples import Example, Sequence
from rayft.data.steps import MicroBatch
from rayft.events import Command
from rayft.model.capabilities import ModelCapabilities
from rayft.model.packed_inputs import PackedInputs
from rayft.model.packed_model import PackedModel
from rayft.model.sequence_parallel import SequenceParallelGroup

STRATEGIES = ["ddp", "zero1", "zero2", "zero3", "fsdp"]
# As SmolLM2 and Qwen2.5-0.5B have them.
NINE_HEADS = {"num_attention_heads": 9, "num_key_value_heads": 3, "hidden_size": 36}
FOURTEEN_HEADS = {"num_attention_heads": 14, "num_key_value_heads": 2, "hidden_size": 28}


@pytest.mark.parametrize(
    ("strategy", "workers", "sp_size", "train_type"),
    [
        *combinations(STRATEGIES, [2], [2], ["full"], quick=[("zero2", 2, 2, "full"), ("fsdp", 2, 2, "full")]),
        *combinations(STRATEGIES, [3], [3], ["lora"], quick=[("ddp", 3, 3, "lora"), ("zero3", 3, 3, "lora")]),
        *combinations(STRATEGIES, [4], [2], ["lora"], quick=[("zero1", 4, 2, "lora")]),
    ],
)
def test_steps_and_validation_match_the_plain_loop(
    train, reference, model_dir, tmp_path, strategy, workers, sp_size, train_type
):
    model = model_dir(**NINE_HEADS)
    held_out = tiny.pairs([(5, 50), (30, 2), (1, 1)], seed=1)
    metrics = train(
        model=model,
        val_dataset=tiny.write_jsonl(tmp_path / "validation.jsonl", held_out),
        strategy=strategy,
        train_type=train_type,
        num_workers=workers,
        sequence_parallel_size=sp_size,
        gradient_checkpointing=sp_size == 3,
        micro_batch_tokens=200,
    )
    steps, trained = reference(model, train_type)
    plain.assert_same_steps(metrics, steps)
    eval_loss = sum(plain.losses(trained, AutoTokenizer.from_pretrained(model), held_out)).item()
    assert metrics[-1]["eval_loss"] == pytest.approx(eval_loss, rel=1e-4)
    assert metrics[0]["computed_tokens"] == metrics[0]["tokens"]


@pytest.mark.parametrize("strategy", [slow("ddp"), slow("zero1"), slow("zero2"), "zero3", "fsdp"])
def test_a_rank_whose_slice_has_no_labels(train, model_dir, tmp_path, strategy):
    rows = tiny.pairs([(200, 3), (150, 1)])
    metrics = train(
        dataset=tiny.write_jsonl(tmp_path / "long_prompts.jsonl", rows),
        strategy=strategy,
        train_type="full",
        global_batch_size=1,
        num_workers=2,
        sequence_parallel_size=2,
    )
    steps, _ = plain.train(model_dir(), rows, "full", batch=1, rates=[1e-3] * 2)
    plain.assert_same_steps(metrics, steps)


@pytest.mark.parametrize(
    ("family", "heads", "sp_size"),
    [
        ("qwen2", FOURTEEN_HEADS, 3),
        slow("qwen2", FOURTEEN_HEADS, 4),
        ("gemma3_text", {}, 3),
        slow("mistral", {}, 2),
        slow("gpt2", {}, 2),
        ("granite", {}, 2),
        slow("mixtral", {}, 2),
    ],
)
def test_windows_uneven_heads_and_other_families(train, reference, model_dir, family, heads, sp_size):
    model = model_dir(family, **heads)
    metrics = train(model=model, train_type="full", num_workers=sp_size, sequence_parallel_size=sp_size)
    steps, _ = reference(model, "full")
    plain.assert_same_steps(metrics, steps)


def test_a_run_resumes_at_another_size(train, reference, model_dir):
    for size in (2, 3):
        train(strategy="zero2", num_workers=size, sequence_parallel_size=size, commands=lambda: Command.STOP)
    metrics = train(strategy="fsdp", num_workers=2, sequence_parallel_size=1)
    steps, _ = reference(model_dir())
    plain.assert_same_steps(metrics, steps)


def test_a_size_per_device_counts_data_parallel_workers(settings):
    del settings["global_batch_size"]
    job = ranks.planned_job(**settings, num_workers=4, sequence_parallel_size=2, per_device_train_batch_size=3)
    assert job.config.global_batch_size == 6


@pytest.mark.parametrize("family", ["stablelm", "qwen3_5_text"])
def test_a_model_that_cannot_be_split_is_refused_by_name(train, model_dir, family):
    with pytest.raises(InputError, match=f"{model_dir(family)} cannot use sequence parallelism"):
        train(model=model_dir(family), num_workers=2, sequence_parallel_size=2)


def one_sequence(length):
    return MicroBatch.pack([Example(Sequence(np.arange(length) % 200, np.arange(length) > 0))])


@pytest.mark.parametrize("sp_size", [2, 3, 8])
def test_padding_is_under_one_token_for_each_worker(sp_size):
    for length in range(2, 20):
        whole = PackedInputs.of(one_sequence(length))
        slices = [whole.sliced(sp_rank, sp_size) for sp_rank in range(sp_size)]
        assert length <= sum(len(part.input_ids) for part in slices) < length + sp_size
        assert np.concatenate([part.targets for part in slices]).tolist() == list(range(1, length))


def saved_bytes(length, sp_size):
    """The most that any rank saves for the backward pass."""

    def measure(rank):
        config = tiny.config("llama", **NINE_HEADS | {"hidden_size": 72, "intermediate_size": 192})
        lm = AutoModelForCausalLM.from_config(config, attn_implementation=ModelCapabilities().attention)
        sp_group = SequenceParallelGroup(sp_size) if sp_size > 1 else None
        model = PackedModel(lm, ModelCapabilities(), torch.device("cpu"), sp_group=sp_group)
        weights = {parameter.data_ptr() for parameter in lm.parameters()}
        saved = {}

        def record(tensor):
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
            model.outputs(one_sequence(length)).nll_sum()
        return sum(size for address, size in saved.items() if address not in weights)

    return max(on_ranks(sp_size, measure))


def test_activations_shrink_with_sp_size_and_grow_in_proportion_to_the_length():
    on_two_ranks = saved_bytes(1000, sp_size=2)
    assert on_two_ranks <= 0.6 * saved_bytes(1000, sp_size=1)
    assert 1.9 < saved_bytes(2000, sp_size=2) / on_two_ranks < 2.1
