"""Model families against the plain loop, on the fast path or off it."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import kernels, plain, ranks, tiny
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from rayft.data.examples import MicroBatch, Sequence
from rayft.errors import InputError, TrainingError
from rayft.model import attention
from rayft.model.capabilities import ModelCapabilities
from rayft.model.export import verify_weights
from rayft.model.loading import has_separate_experts
from rayft.model.packed_model import PackedModel
from rayft.model.probe import probe_capabilities

CPU = torch.device("cpu")
IN_ORDER = {"shuffle": False, "lr_scheduler_type": "constant", "learning_rate": 1e-3, "global_batch_size": 5}
# Whether a family runs flat, and whether its loss is chunked.
ROUTES = {
    "llama": (True, True),
    "qwen2": (True, True),
    "qwen3": (True, True),
    "mistral": (True, True),
    "gemma2": (False, True),
    "gemma3_text": (True, True),
    "gemma3": (True, True),
    "gpt2": (True, True),
    "mixtral": (True, True),
    "qwen3_5_text": (False, True),
    "granite": (True, False),
    "phi": (True, True),
}


@pytest.fixture
def settings(tmp_path):
    return IN_ORDER | {"dataset": tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.UNEQUAL), "output_dir": tmp_path}


@pytest.mark.parametrize("family", ROUTES)
def test_the_probe_picks_the_route_and_announces_a_fallback(family):
    capabilities = probe_capabilities(tiny.config(family), max_length=2048)
    assert (capabilities.padding_free, capabilities.chunked_loss) == ROUTES[family], capabilities.notes
    assert len(capabilities.notes) == ROUTES[family].count(False)


@pytest.mark.parametrize(("train_type", "strategy"), [("lora", "ddp"), ("full", "zero3"), ("full", "fsdp")])
@pytest.mark.parametrize("family", [family for family in ROUTES if family != "llama"])
def test_families_match_the_plain_loop(model_dir, settings, tmp_path, family, train_type, strategy):
    model = model_dir(family)
    metrics = ranks.train(model=model, train_type=train_type, strategy=strategy, num_workers=2, **settings)
    targets = r".*language_model.*_proj" if family == "gemma3" else "all-linear"
    wanted, trained = plain.train(model, tiny.UNEQUAL, train_type, 5, [1e-3] * 3, targets=targets)
    plain.assert_same_steps(metrics, wanted)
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
    ("family", "changes"),
    [
        ("qwen3_5_text", {"num_hidden_layers": 4, "layer_types": ["full_attention"] * 3 + ["linear_attention"]}),
        ("gemma2", {"attn_logit_softcapping": 50.0}),
        ("llama4_text", {"attention_chunk_size": 8192, "num_local_experts": 2}),
        ("bloom", {}),
    ],
)
def test_the_probe_sees_what_short_rows_and_early_layers_would_hide(family, changes):
    assert not probe_capabilities(tiny.config(family, **changes), max_length=2048).flat


def test_rotary_embeddings_that_depend_on_the_longest_example_run_alone():
    config = tiny.config("llama", rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4})
    assert probe_capabilities(config, max_length=4096).flat
    assert not probe_capabilities(config, max_length=4097).flat


@pytest.mark.parametrize(("family", "isolated"), [("qwen2", True), ("mistral", True), ("qwen3_5_text", False)])
def test_an_example_is_blind_to_the_one_before_it(family, isolated):
    lm = AutoModelForCausalLM.from_config(tiny.config(family), attn_implementation=attention.FLAT_ATTENTION)
    model, second = PackedModel(lm, ModelCapabilities(), CPU), Sequence(np.arange(40), np.arange(40) > 0)
    first, other = (Sequence(np.full(30, token), np.zeros(30, bool)) for token in (7, 8))
    assert (model(MicroBatch.join([first, second])) == model(MicroBatch.join([other, second]))) == isolated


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


@pytest.mark.parametrize("strategy", ["ddp", "zero2", "zero3", "fsdp"])
def test_ranks_that_use_different_experts_do_not_stall(model_dir, tmp_path, strategy):
    model = model_dir("mixtral", template="{% for m in messages %}{{ m.content }}{% endfor %}")
    rows = [{"question": letter, "answer": letter} for letter in "abcd"]
    settings = {"dataset": tiny.write_jsonl(tmp_path / "rows.jsonl", rows), "train_type": "full", "model": model}
    settings |= IN_ORDER | {"global_batch_size": 2, "output_dir": tmp_path}
    plain.assert_same_steps(ranks.train(strategy=strategy, num_workers=2, **settings), ranks.train(**settings))


def test_experts_that_are_separate_modules_are_recognized():
    block = torch.nn.Module()
    block.experts = torch.nn.ModuleList([torch.nn.Linear(1, 1)])
    assert has_separate_experts(torch.nn.Sequential(block))
    assert not has_separate_experts(AutoModelForCausalLM.from_config(tiny.config("mixtral")))


@pytest.mark.parametrize("strategy", ["ddp", "zero3", "fsdp"])
def test_an_adapter_on_the_output_layer_is_trained(model_dir, settings, tmp_path, strategy):
    targets = ["q_proj", "embed_tokens", "lm_head"]
    metrics = ranks.train(model=model_dir(), target_modules=targets, strategy=strategy, num_workers=3, **settings)
    wanted, trained = plain.train(model_dir(), tiny.UNEQUAL, "lora", 5, [1e-3] * 3, targets=targets)
    plain.assert_same_steps(metrics, wanted)
    plain.assert_same_model(model_dir(), tmp_path / "model", trained)


def test_a_mistyped_target_is_refused_although_another_matches(model_dir, settings):
    with pytest.raises(InputError, match=r"no layer named 'v_prj'.*v_proj"):
        ranks.planned(model=model_dir(), target_modules=["q_proj", "v_prj"], **settings)


def test_missing_weights_are_not_made_up(tmp_path, settings):
    model = tiny.save_model(tmp_path / "base", "llama")
    tiny.config("llama", num_hidden_layers=3).save_pretrained(model)
    with pytest.raises(InputError, match="lacks 9 weights"):
        ranks.train(model=model, **settings)


def test_the_result_stops_at_the_end_of_its_turn(model_dir, tmp_path):
    """The base model stops at another token than the one that ends a turn."""
    dataset = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"question": "ping", "answer": "pong"}])
    ranks.train(
        model=model_dir(), dataset=dataset, output_dir=tmp_path, train_type="full", max_steps=40, learning_rate=1e-2
    )
    tokenizer, model = AutoTokenizer.from_pretrained(tmp_path / "model"), plain.load(tmp_path / "model")
    chat = [{"role": "user", "content": "ping"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    answer = model.generate(**prompt, max_new_tokens=20)[0, prompt.input_ids.shape[1] :]
    assert tokenizer.decode(answer) == "pong<|im_end|>"


@pytest.mark.parametrize("train_type", ["lora", "full"])
def test_generation_settings_that_transformers_would_not_save_are_kept(tmp_path, settings, train_type):
    model = tiny.save_model(tmp_path / "base", "llama")
    (tmp_path / "base/generation_config.json").write_text(json.dumps({"temperature": 0.6, "eos_token_id": 256}))
    ranks.train(model=model, train_type=train_type, **settings)
    generation = GenerationConfig.from_pretrained(tmp_path / "model")
    assert (generation.temperature, generation.eos_token_id) == (0.6, [258, 256])


def test_a_model_that_did_not_change_is_not_a_result(model_dir, settings, tmp_path):
    with pytest.raises(TrainingError, match="changed no weight"):
        ranks.train(model=model_dir(), train_type="full", **settings | {"learning_rate": 1e-30})
    assert not list(tmp_path.glob("model*"))


@pytest.mark.parametrize(("values", "problem"), [([1.0], "1 of its 2 values"), ([1.0, float("nan")], "not finite")])
def test_saved_files_are_checked(tmp_path, values, problem):
    from safetensors.torch import save_file

    save_file({"weight": torch.tensor(values)}, tmp_path / "model.safetensors")
    with pytest.raises(TrainingError, match=problem):
        verify_weights(tmp_path, expected=2)
