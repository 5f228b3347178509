"""Micro-batches that are split over workers, against the plain loop."""

from functools import cache

import numpy as np
import pytest
import torch
from support import plain, ranks, tiny
from transformers import AutoModelForCausalLM, AutoTokenizer

from rayft import InputError
from rayft.data.examples import MicroBatch, Sequence
from rayft.events import Command
from rayft.model.capabilities import ModelCapabilities
from rayft.model.packed_inputs import PackedInputs
from rayft.model.packed_model import PackedModel
from rayft.model.sequence_parallel import SequenceParallelGroup

IN_ORDER = {"shuffle": False, "lr_scheduler_type": "constant", "learning_rate": 1e-3, "global_batch_size": 5}
# As SmolLM2 and Qwen2.5-0.5B have them.
NINE_HEADS = {"num_attention_heads": 9, "num_key_value_heads": 3, "hidden_size": 36}
FOURTEEN_HEADS = {"num_attention_heads": 14, "num_key_value_heads": 2, "hidden_size": 28}


@pytest.fixture
def run(tmp_path):
    def run(model, rows, workers, size, **settings):
        settings |= {"dataset": tiny.write_jsonl(tmp_path / "rows.jsonl", rows), "output_dir": tmp_path}
        return ranks.train(model=model, num_workers=workers, sequence_parallel_size=size, **IN_ORDER | settings)

    return run


@cache
def reference(model, train_type):
    return plain.train(model, tiny.UNEQUAL, train_type, batch=5, rates=[1e-3] * 3)


@pytest.mark.parametrize("strategy", ["ddp", "zero1", "zero2", "zero3", "fsdp"])
@pytest.mark.parametrize(("workers", "size", "train_type"), [(2, 2, "full"), (3, 3, "lora"), (4, 2, "lora")])
def test_steps_and_validation_match_the_plain_loop(run, model_dir, tmp_path, strategy, workers, size, train_type):
    model, held_out = model_dir(**NINE_HEADS), tiny.pairs([(5, 50), (30, 2), (1, 1)], seed=1)
    settings = {"strategy": strategy, "train_type": train_type, "gradient_checkpointing": size == 3}
    settings |= {"val_dataset": tiny.write_jsonl(tmp_path / "validation.jsonl", held_out), "micro_batch_tokens": 200}
    metrics = run(model, tiny.UNEQUAL, workers, size, **settings)
    wanted, trained = reference(model, train_type)
    plain.assert_same_steps(metrics, wanted)
    eval_loss = sum(plain.losses(trained, AutoTokenizer.from_pretrained(model), held_out)).item()
    assert metrics[-1]["eval_loss"] == pytest.approx(eval_loss, rel=1e-4)
    assert metrics[0]["computed_tokens"] == metrics[0]["tokens"]


@pytest.mark.parametrize("strategy", ["ddp", "zero1", "zero2", "zero3", "fsdp"])
def test_a_rank_whose_slice_has_no_labels(run, model_dir, strategy):
    rows = tiny.pairs([(200, 3), (150, 1)])
    metrics = run(model_dir(), rows, 2, 2, strategy=strategy, train_type="full", global_batch_size=1)
    plain.assert_same_steps(metrics, plain.train(model_dir(), rows, "full", 1, [1e-3] * 2)[0])


@pytest.mark.parametrize(
    ("family", "heads", "size"),
    [("qwen2", FOURTEEN_HEADS, 3), ("qwen2", FOURTEEN_HEADS, 4), ("gemma3_text", {}, 3), ("mistral", {}, 2)]
    + [(family, {}, 2) for family in ("gpt2", "granite", "mixtral")],
)
def test_windows_uneven_heads_and_other_families(run, model_dir, family, heads, size):
    model = model_dir(family, **heads)
    plain.assert_same_steps(run(model, tiny.UNEQUAL, size, size, train_type="full"), reference(model, "full")[0])


def test_a_run_goes_on_at_another_size(run, model_dir):
    for workers, size in ((2, 2), (3, 3)):
        run(model_dir(), tiny.UNEQUAL, workers, size, strategy="zero2", commands=lambda: Command.STOP)
    metrics = run(model_dir(), tiny.UNEQUAL, 2, 1, strategy="fsdp")
    plain.assert_same_steps(metrics, reference(model_dir(), "lora")[0])


def test_a_size_per_device_counts_data_parallel_workers(model_dir, tmp_path):
    settings = {"model": model_dir(), "dataset": tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.UNEQUAL)}
    config, *_ = ranks.planned(**settings, num_workers=4, sequence_parallel_size=2, per_device_train_batch_size=3)
    assert config.global_batch_size == 6


@pytest.mark.parametrize("family", ["gemma2", "qwen3_5_text"])
def test_a_model_that_cannot_be_split_is_refused_by_name(run, model_dir, family):
    with pytest.raises(InputError, match=f"{model_dir(family)} cannot use sequence parallelism"):
        run(model_dir(family), tiny.UNEQUAL, 2, 2)


@pytest.mark.parametrize("size", [2, 3, 8])
def test_padding_is_under_one_token_for_each_worker(size):
    for length in range(2, 20):
        whole = PackedInputs.of(MicroBatch.join([Sequence(np.arange(length), np.arange(length) > 0)]))
        slices = [whole.sliced(index, size) for index in range(size)]
        assert length <= sum(len(part.input_ids) for part in slices) < length + size
        assert np.concatenate([part.targets for part in slices]).tolist() == list(range(1, length))


def kept_bytes(length, size):
    """What the fullest rank keeps for the backward pass."""

    def measure(rank):
        config = tiny.config("llama", **NINE_HEADS | {"hidden_size": 72, "intermediate_size": 192})
        lm = AutoModelForCausalLM.from_config(config, attn_implementation=ModelCapabilities().attention)
        model = PackedModel(
            lm, ModelCapabilities(), torch.device("cpu"), sp_group=SequenceParallelGroup(size) if size > 1 else None
        )
        kept, weights = {}, {p.data_ptr() for p in lm.parameters()}

        def note(tensor):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            model(MicroBatch.join([Sequence(np.arange(length) % 200, np.arange(length) > 0)]))
        return sum(size for place, size in kept.items() if place not in weights)

    return max(ranks.on_ranks(size, measure))


def test_activations_shrink_with_the_split_and_grow_in_proportion_to_the_length():
    whole, split, doubled = kept_bytes(1000, 1), kept_bytes(1000, 2), kept_bytes(2000, 2)
    assert split <= 0.6 * whole
    assert 1.9 < doubled / split < 2.1
