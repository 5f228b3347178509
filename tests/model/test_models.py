"""Model families against the plain loop, on the fast path or off it."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import kernels, plain, tiny
from support.cases import combinations, slow
from transformers import AutoModelForCausalLM

from rayft.data.examples import Example, Sequence
from rayft.data.steps import MicroBatch
from rayft.errors import InputError
from rayft.model import attention
from rayft.model.capabilities import ModelCapabilities
from rayft.model.experts import has_separate_experts
from rayft.model.packed_model import PackedModel
from rayft.model.probe import probe_capabilities

CPU = torch.device("cpu")
LATE_LINEAR_ATTENTION = {"num_hidden_layers": 4, "layer_types": ["full_attention"] * 3 + ["linear_attention"]}
# Whether a family runs padding-free, and whether its loss is chunked.
CAPABILITIES = {
    "llama": (True, True),
    "qwen2": (True, True),
    "qwen3": (True, True),
    "mistral": (True, True),
    "gemma2": (True, True),
    "gemma3_text": (True, True),
    "gemma3": (True, True),
    "gpt2": (True, True),
    "mixtral": (True, True),
    "qwen3_5_text": (True, True),
    "granite": (True, True),
    "bloom": (False, True),
    "phi": (True, True),
}
# Each family trains in `make test`.
QUICK_LAYOUTS = [
    ("qwen2", "lora-ddp"),
    ("qwen3", "full-fsdp"),
    ("mistral", "lora-ddp"),
    ("gemma2", "full-zero3"),
    ("gemma3_text", "full-zero3"),
    ("gemma3", "lora-ddp"),
    ("gemma3", "full-fsdp"),
    ("gpt2", "lora-ddp"),
    ("mixtral", "lora-ddp"),
    ("qwen3_5_text", "lora-ddp"),
    ("granite", "full-fsdp"),
    ("phi", "full-zero3"),
    ("bloom", "full-fsdp"),
]


@pytest.mark.parametrize("family", CAPABILITIES)
def test_the_probe_finds_the_capabilities_and_announces_a_fallback(family):
    capabilities = probe_capabilities(tiny.config(family), max_length=2048)
    assert (capabilities.padding_free, capabilities.chunked_loss) == CAPABILITIES[family], capabilities.notes
    assert len(capabilities.notes) == CAPABILITIES[family].count(False)


@pytest.mark.parametrize(
    ("family", "layout"),
    combinations(
        [family for family in CAPABILITIES if family != "llama"],
        ["lora-ddp", "full-zero3", "full-fsdp"],
        quick=QUICK_LAYOUTS,
    ),
)
def test_families_match_the_plain_loop(train, reference, assert_as_plain_loop, model_dir, tmp_path, family, layout):
    train_type, strategy = layout.split("-")
    model = model_dir(family)
    metrics = train(model=model, train_type=train_type, strategy=strategy, num_workers=2)
    if family == "mixtral":
        # PEFT's own all-linear would adapt the router too.
        assert_as_plain_loop(model, metrics)
        return
    targets = r".*language_model.*_proj" if family == "gemma3" else "all-linear"
    steps, trained = reference(model, train_type, targets)
    plain.assert_same_steps(metrics, steps)
    plain.assert_same_model(model, tmp_path / "model", trained)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"hidden_size": 8192, "num_attention_heads": 64, "head_dim": 128, "num_hidden_layers": 80}),
        ("qwen3", {"sliding_window": 4096, "vocab_size": 151936}),
        ("mistral", {"sliding_window": 4096, "intermediate_size": 14336}),
    ],
)
def test_real_sizes_take_the_fast_path(family, changes):
    assert probe_capabilities(tiny.config(family, **changes), max_length=2048) == ModelCapabilities(separable=True)


@pytest.mark.parametrize(
    ("family", "changes", "mixer"),
    [
        ("qwen3_5_text", LATE_LINEAR_ATTENTION, "Qwen3_5GatedDeltaNet"),
        # Its queries are scaled by their place in the row, from this many tokens on.
        ("llama4_text", {"attention_chunk_size": 8192, "floor_scale": 8192}, "Llama4TextAttention"),
    ],
)
def test_the_probe_sees_what_short_rows_and_early_layers_would_hide(family, changes, mixer):
    assert probe_capabilities(tiny.config(family, **changes), max_length=2048).mixers == (mixer,)


def test_rotary_embeddings_that_depend_on_the_longest_example_run_alone():
    config = tiny.config("llama", rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4})
    assert probe_capabilities(config, max_length=4096).padding_free
    assert not probe_capabilities(config, max_length=4097).padding_free


@pytest.mark.parametrize(("family", "isolated"), [("qwen2", True), ("mistral", True), ("qwen3_5_text", False)])
def test_an_example_is_blind_to_the_one_before_it(family, isolated):
    lm = AutoModelForCausalLM.from_config(tiny.config(family), attn_implementation=attention.FLAT_ATTENTION)
    model = PackedModel(lm, ModelCapabilities(), CPU)
    second = Example(Sequence(np.arange(40), np.arange(40) > 0))

    def loss_after(token):
        first = Example(Sequence(np.full(30, token), np.zeros(30, bool)))
        return model.outputs(MicroBatch.pack([first, second])).nll_sum()

    assert (loss_after(7) == loss_after(8)) == isolated


def test_a_window_holds_across_blocks_of_queries():
    q, k, v = torch.randn(3, 1, 2, 2500, 4, generator=torch.Generator().manual_seed(0))
    varlen = attention.VarlenMetadata([2500], CPU)
    got, _ = attention.flat_attention(None, q, k, v, None, varlen=varlen, sliding_window=300)
    visible = torch.ones(2500, 2500, dtype=torch.bool).tril().triu(-299)
    torch.testing.assert_close(got.transpose(1, 2), F.scaled_dot_product_attention(q, k, v, visible))


@pytest.mark.parametrize(("window_error", "problem"), [(0, None), (1, "it differs from SDPA")])
def test_the_kernel_check_accepts_only_a_right_kernel(monkeypatch, window_error, problem):
    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", kernels.flash(window_error))
    assert attention.varlen_mismatch("flash", CPU, torch.bfloat16, 64) == problem


def test_the_kernel_check_survives_a_device_without_the_kernel():
    assert "does not run here" in attention.varlen_mismatch("flash", CPU, torch.bfloat16, 64)


@pytest.mark.parametrize("strategy", [slow("ddp"), slow("zero2"), "zero3", slow("fsdp")])
def test_ranks_that_use_different_experts_do_not_stall(train, model_dir, tmp_path, strategy):
    rows = [{"question": letter, "answer": letter} for letter in "abcd"]
    settings = {
        "model": model_dir("mixtral", template="{% for m in messages %}{{ m.content }}{% endfor %}"),
        "dataset": tiny.write_jsonl(tmp_path / "letters.jsonl", rows),
        "train_type": "full",
        "global_batch_size": 2,
    }
    on_two_ranks = train(output_dir=tmp_path / "two", strategy=strategy, num_workers=2, **settings)
    on_one_rank = train(output_dir=tmp_path / "one", **settings)
    plain.assert_same_steps(on_two_ranks, on_one_rank)


def test_experts_that_are_separate_modules_are_recognized():
    block = torch.nn.Module()
    block.experts = torch.nn.ModuleList([torch.nn.Linear(1, 1)])
    assert has_separate_experts(torch.nn.Sequential(block))
    assert not has_separate_experts(AutoModelForCausalLM.from_config(tiny.config("mixtral")))


def test_missing_weights_are_not_made_up(train, tmp_path):
    model = tiny.save_model(tmp_path / "base", "llama")
    tiny.config("llama", num_hidden_layers=3).save_pretrained(model)
    with pytest.raises(InputError, match="lacks 9 weights"):
        train(model=model)
