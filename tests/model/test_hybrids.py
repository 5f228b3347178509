"""Linear attention, Mamba, convolutions, sinks, soft caps and chunked attention, with several examples in a pass."""

from importlib.machinery import ModuleSpec

import numpy as np
import pytest
import torch
from support import tiny
from support.cases import combinations, slow
from transformers import AutoModelForCausalLM

from rayft.data.examples import Example, Sequence
from rayft.data.partition import Partitioner
from rayft.data.steps import MicroBatch
from rayft.model import mixers
from rayft.model.attention import FLAT_ATTENTION
from rayft.model.packed_model import PackedModel, decoder_layers
from rayft.model.probe import probe_capabilities

HYBRIDS = ["qwen3_5_text", "falcon_h1", "lfm2", "gpt_oss", "gemma2", "llama4_text"]
LAYOUTS = {
    "lora-zero3": {"strategy": "zero3"},
    "lora-ddp-recomputed": {"strategy": "ddp", "gradient_checkpointing": True},
    "full-fsdp-recomputed": {"train_type": "full", "strategy": "fsdp", "gradient_checkpointing": True},
    "full-zero3": {"train_type": "full", "strategy": "zero3"},
    "full-zero2": {"train_type": "full", "strategy": "zero2"},
}
QUICK = [("falcon_h1", "lora-zero3"), ("lfm2", "full-fsdp-recomputed"), ("gpt_oss", "full-zero3")]


def example(length, first_id=0):
    return Example(Sequence(np.arange(first_id, first_id + length), np.arange(length) > 0))


@pytest.mark.parametrize("family", HYBRIDS)
def test_a_packed_example_has_the_stock_losses_and_is_blind_to_the_others(family):
    capabilities = probe_capabilities(tiny.config(family), max_length=2048)
    assert capabilities.notes == ()
    torch.manual_seed(0)
    lm = AutoModelForCausalLM.from_config(tiny.config(family), attn_implementation="eager").eval()
    # Longer than a block of queries, a window and a chunk.
    ids = torch.arange(150)[None]
    expected = lm(input_ids=ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]
    lm.set_attn_implementation(FLAT_ATTENTION)
    model = PackedModel(lm, capabilities, torch.device("cpu"))

    def logprobs_among(first_id):
        batch = MicroBatch.pack([example(160, first_id), example(3, first_id), example(150), example(1, first_id)])
        return model.outputs(batch).token_logprobs()[-149:]

    torch.testing.assert_close(logprobs_among(7), expected, rtol=1e-4, atol=1e-4)
    # A product over other rows may round in another way, and a leak would be far larger.
    torch.testing.assert_close(logprobs_among(7), logprobs_among(80), rtol=0, atol=1e-5)


@pytest.mark.parametrize(("family", "layout"), combinations(HYBRIDS, LAYOUTS, quick=QUICK))
def test_hybrids_match_the_plain_loop_on_every_engine(train, model_dir, assert_as_plain_loop, family, layout):
    metrics = train(model=model_dir(family), num_workers=2, **LAYOUTS[layout])
    assert_as_plain_loop(model_dir(family), metrics)


@pytest.mark.parametrize("family", ["gpt_oss", slow("gemma2")])
def test_sinks_and_soft_caps_split_over_workers(train, model_dir, assert_as_plain_loop, family):
    metrics = train(model=model_dir(family), train_type="full", num_workers=2, sequence_parallel_size=2)
    assert_as_plain_loop(model_dir(family), metrics)


@pytest.mark.chaos
@pytest.mark.parametrize("family", ["qwen3_5_text", "gpt_oss"])
def test_compiled_hybrids_match_the_plain_loop(train, model_dir, assert_as_plain_loop, tmp_path, family):
    metrics = train(model=model_dir(family), compile=True, timeout=280)
    assert '"compile": true' in (tmp_path / "plan.json").read_text()
    assert_as_plain_loop(model_dir(family), metrics)


@pytest.mark.parametrize("family", [slow(family) for family in HYBRIDS])
def test_hybrids_train_in_bfloat16(train, model_dir, tmp_path, family):
    half = train(model=model_dir(family), torch_dtype="bfloat16", max_steps=1)
    exact = train(model=model_dir(family), output_dir=tmp_path / "exact", max_steps=1)
    assert half[0]["loss"] == pytest.approx(exact[0]["loss"], rel=0.01)
    assert half[0]["grad_norm"] == pytest.approx(exact[0]["grad_norm"], rel=0.1)


def test_a_mixer_pads_little_and_never_into_another_chunk():
    lengths = np.random.default_rng(0).integers(1, 600, size=200).tolist()
    groups = mixers.group_by_length(lengths, chunk=64)
    assert sorted(index for group in groups for index in group) == list(range(200))
    assert len(groups) < 30
    for group in groups:
        longest = lengths[group[0]]
        assert all(0 <= longest - lengths[index] <= max(16, longest / 8) for index in group)
        assert len({(lengths[index] - 1) // 64 for index in group}) == 1


def test_a_micro_batch_has_room_for_the_padding_to_whole_chunks():
    partitioner = Partitioner(ranks=1, micro_batch_tokens=1024, token_multiple=256)
    [batches] = partitioner.micro_batches([example(10) for _ in range(12)])
    assert [len(batch.lengths) for batch in batches] == [4, 4, 4]


@pytest.mark.parametrize(
    ("family", "missing"),
    [("qwen3_5_text", ["flash-linear-attention"]), ("falcon_h1", ["mamba-ssm"]), ("lfm2", []), ("llama", [])],
)
def test_the_missing_kernels_are_named(monkeypatch, family, missing):
    monkeypatch.setattr(mixers, "find_spec", lambda name: ModuleSpec(name, None) if name == "causal_conv1d" else None)
    lm = AutoModelForCausalLM.from_config(tiny.config(family))
    assert list(mixers.missing_kernels(decoder_layers(lm))) == missing
