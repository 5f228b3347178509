"""The kinds of LoRA, an adapter that is continued, and changes to the model: each against plain PEFT."""

import json
import shutil

import pytest
import torch
from peft import AutoPeftModelForCausalLM, IA3Config, LoraConfig, PeftModel, get_peft_model, load_peft_weights
from support import files, plain, ranks, tiny
from support.cases import STRATEGIES, TRAIN_TYPES, every
from support.resuming import IN_ORDER, next_of, train_in_two_parts
from support.rounding import save_rounded
from transformers import AutoConfig, AutoTokenizer

import rayft
from rayft import InputError

RATES = [1e-3] * 4
KINDS = {
    "rslora": {"use_rslora": True},
    "dora": {"use_dora": True},
    "saved": {"modules_to_save": ["embed_tokens", "lm_head", "down_proj"]},
}


@pytest.fixture
def settings(model_dir, tmp_path):
    dataset = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.UNEQUAL)
    return IN_ORDER | {"model": model_dir(), "dataset": dataset, "output_dir": tmp_path / "run", "max_steps": 4}


def plain_steps(model, tokenizer, rows=tiny.UNEQUAL):
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], weight_decay=0)
    return plain.loop(model, tokenizer, rows, 5, RATES, [optimizer])


def peft_adapter(base, folder, model=None, **options):
    """One that has been trained, so that it changes the loss."""
    torch.manual_seed(1)
    options = {
        "r": 3,
        "lora_alpha": 5,
        "target_modules": ["q_proj", "down_proj"],
        "rank_pattern": {"q_proj": 2},
    } | options
    model = get_peft_model(model or plain.load(base), LoraConfig(task_type="CAUSAL_LM", **options))
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data = weight.data + 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return folder


@every(strategy=STRATEGIES, kind=list(KINDS), tied=[False, True], quick=["ddp", "fsdp", "zero3"])
def test_a_kind_of_lora(settings, model_dir, strategy, kind, tied):
    settings["model"] = model_dir(tie_word_embeddings=tied)
    metrics = train_in_two_parts(strategy, next_of(strategy, STRATEGIES), **settings, **KINDS[kind])
    lora = LoraConfig(r=8, lora_alpha=32, target_modules="all-linear", **KINDS[kind])
    wanted, trained = plain.train(settings["model"], tiny.UNEQUAL, "lora", 5, RATES, targets=lora)
    plain.assert_same_steps(metrics, wanted)
    plain.assert_same_model(settings["model"], settings["output_dir"] / "model", trained)


@every(
    strategy=STRATEGIES,
    options=[{}, KINDS["dora"], {"modules_to_save": ["lm_head"], "bias": "all"}],
    quick=["zero2", "ddp", "fsdp"],
)
def test_an_adapter_of_plain_peft_is_continued(settings, model_dir, tmp_path, strategy, options):
    base = model_dir("qwen2")
    adapter = peft_adapter(base, tmp_path / "adapter", **options)
    del settings["model"]
    metrics = train_in_two_parts(strategy, next_of(strategy, STRATEGIES), **settings, adapter=adapter, lora_rank=64)
    model = PeftModel.from_pretrained(plain.load(base), adapter, is_trainable=True)
    wanted, trained = plain_steps(model, AutoTokenizer.from_pretrained(base))
    plain.assert_same_steps(metrics, wanted)
    plain.assert_same_model(base, tmp_path / "run/model", trained)
    stored = json.loads((tmp_path / "run/model/adapter_config.json").read_text())
    assert (stored["r"], stored["lora_alpha"], stored["base_model_name_or_path"]) == (3, 5, base)
    exported = rayft.export(tmp_path / "run/checkpoints/step-000002", tmp_path / "exported")
    assert (exported.kind, exported.step) == ("adapter", 2)


def test_a_run_on_a_store_is_continued_with_its_template(settings, tmp_path, s3):
    template = tmp_path / "own.jinja"
    template.write_text(tiny.CHATML.replace("<|im_start|>", "<|im_start|>>"))
    first = "s3://bucket/continued"
    ranks.drive(**settings | {"output_dir": first}, chat_template=template)
    scores = ranks.evaluate(model=first, dataset=settings["dataset"])
    metrics = ranks.train(**settings | {"global_batch_size": 100, "max_steps": 1}, adapter=first)
    assert metrics[0]["loss"] == pytest.approx(scores["loss"], rel=1e-5)
    assert "model/adapter_model.safetensors" in files.contents(first)


def test_an_adapter_with_a_larger_vocabulary_keeps_it(settings, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(settings["model"])
    tokenizer.add_tokens([f"<{number}>" for number in range(100)])
    model = plain.load(settings["model"])
    model.resize_token_embeddings(len(tokenizer))
    adapter = peft_adapter(settings["model"], tmp_path / "adapter", model)
    tokenizer.save_pretrained(adapter)
    rows = [row | {"answer": row["answer"] + "<99>"} for row in tiny.UNEQUAL]
    metrics = ranks.train(**settings | {"dataset": tiny.write_jsonl(tmp_path / "new.jsonl", rows)}, adapter=adapter)
    wanted, trained = plain_steps(AutoPeftModelForCausalLM.from_pretrained(adapter, is_trainable=True), tokenizer, rows)
    plain.assert_same_steps(metrics, wanted)
    result = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "run/model")
    torch.testing.assert_close(plain.logits(result), plain.logits(trained), atol=1e-4, rtol=0)


def test_what_cannot_be_continued_is_refused_before_anything_is_written(settings, model_dir, tmp_path):
    adapter = peft_adapter(settings["model"], tmp_path / "adapter")
    ia3 = IA3Config(target_modules=["k_proj"], feedforward_modules=[])
    get_peft_model(plain.load(settings["model"]), ia3).save_pretrained(tmp_path / "ia3")
    cases = {
        "rayft trains LoRA": {"adapter": tmp_path / "ia3"},
        "holds no adapter": {"adapter": settings["model"]},
        "There is no folder": {"adapter": tmp_path / "absent"},
        "does not load on": {"adapter": adapter, "model": model_dir(hidden_size=64, intermediate_size=128)},
        "goes with train_type lora": {"adapter": adapter, "train_type": "full"},
        "keeps its vocabulary": {"adapter": adapter, "new_tokens": ["<x>"]},
        "no module named 'head2'": {"modules_to_save": ["head2"]},
        "DoRA reads the frozen weights": {"use_dora": True, "quant_bits": 8},
        "both an adapter and trained tokens": {"new_tokens": ["<x>"], "target_modules": ["lm_head"]},
        "lacks the eos_token": {"adapter": adapter, "eos_token": "<x>"},
        "cannot be exact": {"rope_scaling": "dynamic"},
    }
    for message, changes in cases.items():
        with pytest.raises(InputError, match=message):
            ranks.drive(**settings | changes)
    assert not settings["output_dir"].exists()


def test_a_changed_adapter_is_no_resume(settings, tmp_path):
    ranks.drive(**settings, adapter=peft_adapter(settings["model"], tmp_path / "adapter"))
    with pytest.raises(InputError, match="adapter was"):
        ranks.drive(**settings, adapter=peft_adapter(settings["model"], tmp_path / "other", init_lora_weights=False))


@every(strategy=STRATEGIES, quick=["fsdp"])
def test_an_8_bit_base_matches_a_plain_loop_on_the_rounded_weights(settings, tmp_path, strategy):
    folder = save_rounded(settings["model"], tmp_path / "rounded", bits=8)
    metrics = ranks.train(**settings, strategy=strategy, num_workers=2, quant_bits=8)
    plain.assert_same_steps(metrics, plain.train(folder, tiny.UNEQUAL, "lora", 5, RATES)[0])


@every(strategy=STRATEGIES, train_type=TRAIN_TYPES, tied=[True, False], quick=["zero3", "fsdp"])
def test_new_tokens(settings, model_dir, tmp_path, strategy, train_type, tied):
    base = model_dir(tie_word_embeddings=tied, vocab_size=259)
    rows = [row | {"answer": f"<tool>{row['answer']}newword"} for row in tiny.UNEQUAL]
    settings |= {"model": base, "dataset": tiny.write_jsonl(tmp_path / "new.jsonl", rows), "train_type": train_type}
    more = {"new_special_tokens": ["<tool>", "<|im_end|>"], "new_tokens": ["newword"], "eos_token": "<|im_end|>"}
    metrics = train_in_two_parts(strategy, next_of(strategy, STRATEGIES), **settings, **more)

    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "run/model")
    assert tokenizer("<tool>newword").input_ids == [260, 259]
    assert (tokenizer.eos_token, tokenizer.decode([260, 259], skip_special_tokens=True)) == ("<|im_end|>", "newword")
    model = plain.load(base)
    model.resize_token_embeddings(261)
    for layer in (model.model.embed_tokens, model.lm_head):
        layer.weight.data[259:] = layer.weight.data[:259].mean(dim=0)
    if train_type == "lora":
        layers = ["embed_tokens"] if tied else ["embed_tokens", "lm_head"]
        torch.manual_seed(42)
        indices = {name: [259, 260] for name in layers}
        model = get_peft_model(
            model, LoraConfig(r=8, lora_alpha=32, target_modules="all-linear", trainable_token_indices=indices)
        )
    wanted, trained = plain_steps(model, tokenizer, rows)
    plain.assert_same_steps(metrics, wanted)

    load = AutoPeftModelForCausalLM.from_pretrained if train_type == "lora" else plain.load
    torch.testing.assert_close(plain.logits(load(tmp_path / "run/model")), plain.logits(trained), atol=1e-4, rtol=0)
    rayft.export(tmp_path / "run", tmp_path / "merged", merge=True)
    torch.testing.assert_close(plain.logits(plain.load(tmp_path / "merged")), plain.logits(trained), atol=1e-4, rtol=0)
    loss = sum(plain.losses(trained, tokenizer, rows)).item()
    assert ranks.evaluate(model=tmp_path / "run", dataset=settings["dataset"])["loss"] == pytest.approx(loss, rel=1e-4)


@every(kind=["yarn", "linear", "llama3"], train_type=TRAIN_TYPES, strategy=["zero3", "fsdp", "ddp"])
def test_rope_scaling(settings, model_dir, tmp_path, kind, train_type, strategy):
    settings |= {"model": model_dir(max_position_embeddings=128, initializer_range=0.2), "train_type": train_type}
    metrics = train_in_two_parts(strategy, "zero2", **settings, rope_scaling=kind, max_length=500)
    scaled = shutil.copytree(settings["model"], tmp_path / "scaled")
    config = AutoConfig.from_pretrained(scaled)
    config.max_position_embeddings = 512
    config.rope_parameters |= {"rope_type": kind, "factor": 4.0}
    if kind != "linear":
        config.rope_parameters["original_max_position_embeddings"] = 128
    if kind == "llama3":
        config.rope_parameters |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    config.save_pretrained(scaled)
    wanted, trained = plain.train(scaled, tiny.UNEQUAL, train_type, 5, RATES)
    plain.assert_same_steps(metrics, wanted)
    rayft.export(tmp_path / "run", tmp_path / "merged", merge=True)
    plain.assert_same_model(scaled, tmp_path / "merged", trained)
    loss = sum(plain.losses(trained, AutoTokenizer.from_pretrained(scaled), tiny.UNEQUAL)).item()
    assert ranks.evaluate(model=tmp_path / "run", dataset=settings["dataset"])["loss"] == pytest.approx(loss, rel=1e-4)


def test_targets_as_a_regular_expression_and_as_peft_chooses_them(settings):
    def trainable(targets):
        return ranks.planned_job(**settings, target_modules=targets).outline.trainable_params

    for ours, theirs in ((r"model\.layers\.0\..*(q|up)_proj",) * 2, ("peft-default", None)):
        model = get_peft_model(plain.load(settings["model"]), LoraConfig(r=8, target_modules=theirs))
        assert trainable(ours) == model.get_nb_trainable_parameters()[0]


def test_an_adapter_that_ties_its_copies_loads_again(settings, model_dir, tmp_path):
    base = model_dir(tie_word_embeddings=True)
    adapter = peft_adapter(base, tmp_path / "adapter", modules_to_save=["embed_tokens"], ensure_weight_tying=True)
    ranks.drive(**settings | {"model": base}, adapter=adapter)
    result = tmp_path / "run/model"
    assert load_peft_weights(result).keys() == load_peft_weights(adapter).keys()
    loss = sum(plain.losses(plain.load_result(base, result), AutoTokenizer.from_pretrained(base), tiny.UNEQUAL)).item()
    assert ranks.evaluate(model=result, dataset=settings["dataset"])["loss"] == pytest.approx(loss, rel=1e-4)
