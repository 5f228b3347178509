"""An adapter works on the class that config.json names, whichever class it was made on, or it is refused."""

import re
import shutil

import peft
import pytest
import torch
from peft import AutoPeftModelForCausalLM, PeftModel
from safetensors.torch import load_file, save_file
from support import plain, ranks, tiny
from support.cases import slow
from support.results import QWEN3_5, change_json, export, logits, read_json, save_adapter
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from rayft.cli import main
from rayft.errors import InputError

TextOnly = AutoModelForCausalLM
Whole = AutoModelForImageTextToText
ROWS = tiny.pairs([(3, 4), (5, 2), (1, 6), (4, 4)])


def assert_close(found, wanted):
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)


def plain_loss(model):
    with torch.no_grad():
        return sum(plain.losses(model, AutoTokenizer.from_pretrained(QWEN3_5), ROWS)).item()


@pytest.fixture
def rows(tmp_path):
    return tiny.write_jsonl(tmp_path / "rows.jsonl", ROWS)


def test_a_new_adapter_works_on_the_named_class_and_with_the_loader_of_its_card(rows, tmp_path):
    settings = {"dataset": rows, "val_dataset": rows, "global_batch_size": 2, "learning_rate": 0.05}
    metrics = ranks.train(model=QWEN3_5, output_dir=tmp_path / "run", **settings)
    adapter = tmp_path / "run/model"
    loader = re.search(r"loads with `peft\.(\w+)`", (adapter / "README.md").read_text())[1]
    assert plain_loss(Whole.from_pretrained(QWEN3_5)) > metrics[-1]["eval_loss"] + 0.01
    for model in (
        PeftModel.from_pretrained(Whole.from_pretrained(QWEN3_5), adapter, strict_adapter_check="error"),
        getattr(peft, loader).from_pretrained(adapter),
    ):
        assert plain_loss(model) == pytest.approx(metrics[-1]["eval_loss"], rel=1e-5)


PATTERNS = {
    "target_modules": r"model\.layers\.[13]\..*_proj",
    "rank_pattern": {r"^model\.layers\.1\.mlp\.up_proj": 3},
    "alpha_pattern": {r"^model\.layers\.3\.mlp\.up_proj": 100, "down_proj": 1},
}


@pytest.mark.parametrize(
    ("made_on", "settings"),
    [
        (Whole, {}),
        (TextOnly, {}),
        (TextOnly, PATTERNS),
        (TextOnly, {"modules_to_save": ["model.norm", "lm_head"], "layers_to_transform": [0, 3], "use_dora": True}),
    ],
)
def test_a_foreign_adapter_is_merged_and_rewritten(tmp_path, made_on, settings):
    wanted = save_adapter(made_on.from_pretrained(QWEN3_5), tmp_path / "adapter", **settings)
    assert_close(logits(Whole.from_pretrained(export(tmp_path / "adapter", tmp_path / "merged", "--merge"))), wanted)
    rewritten = export(tmp_path / "adapter", tmp_path / "rewritten")
    model = PeftModel.from_pretrained(Whole.from_pretrained(QWEN3_5), rewritten, strict_adapter_check="error")
    assert_close(logits(model), wanted)


@pytest.mark.parametrize("made_on", [slow(Whole), TextOnly])
def test_a_foreign_adapter_is_evaluated(rows, tmp_path, made_on):
    save_adapter(made_on.from_pretrained(QWEN3_5), tmp_path / "adapter")
    wanted = plain_loss(PeftModel.from_pretrained(made_on.from_pretrained(QWEN3_5), tmp_path / "adapter"))
    assert ranks.evaluate(model=tmp_path / "adapter", dataset=rows)["loss"] == pytest.approx(wanted, rel=1e-5)


def test_an_adapter_of_the_whole_class_fits_a_text_only_copy_of_the_model(tmp_path):
    wanted = save_adapter(Whole.from_pretrained(QWEN3_5), tmp_path / "adapter")
    TextOnly.from_pretrained(QWEN3_5).save_pretrained(tmp_path / "text", save_original_format=False)
    tiny.tokenizer().save_pretrained(tmp_path / "text")
    merged = export(tmp_path / "adapter", tmp_path / "merged", "--merge", "--base_model", tmp_path / "text")
    assert_close(logits(TextOnly.from_pretrained(merged)), wanted)


def test_moved_targets_leave_out_the_vision_tower_and_keep_fused_experts(tmp_path):
    """Llama 4 has o_proj in its vision tower too, and its output layer moves as well."""
    text = tiny.config("llama4_text", num_local_experts=2, intermediate_size_mlp=48, pad_token_id=0)
    vision = {"hidden_size": 16, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"image_size": 8, "patch_size": 4, "vision_output_dim": 16}
    vision |= {"projector_input_dim": 16, "projector_output_dim": 16}
    base = tmp_path / "base"
    config = AutoConfig.for_model("llama4", text_config=text.to_dict(), vision_config=vision)
    Whole.from_config(config).save_pretrained(base)
    tiny.tokenizer().save_pretrained(base)
    targets = {
        "target_modules": ["o_proj", "lm_head"],
        "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
    }
    wanted = save_adapter(TextOnly.from_pretrained(base), tmp_path / "adapter", **targets)
    assert_close(logits(Whole.from_pretrained(export(tmp_path / "adapter", tmp_path / "merged", "--merge"))), wanted)
    rewritten = export(tmp_path / "adapter", tmp_path / "rewritten")
    assert_close(logits(AutoPeftModelForCausalLM.from_pretrained(rewritten)), wanted)


def with_another_layer(weights):
    return weights | {name.replace("layers.1.", "layers.7."): weight.clone() for name, weight in weights.items()}


def with_a_vision_tower(weights):
    return weights | {name.replace(".layers.", ".visual.layers."): weight.clone() for name, weight in weights.items()}


def without_a_layer(weights):
    return {name: weight for name, weight in weights.items() if "layers.1." not in name}


def of_another_size(weights):
    return {name: weight[:1].clone() for name, weight in weights.items()}


def damaged_adapter(base, folder, damage):
    save_adapter(plain.load(base), folder)
    save_file(damage(load_file(folder / "adapter_model.safetensors")), folder / "adapter_model.safetensors")
    return str(folder)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (with_another_layer, r"4 of its weights match nothing in the model, such as model\.layers\.7\."),
        (with_a_vision_tower, r"8 of its weights match nothing in the model, such as model\.visual\."),
        (without_a_layer, r"it lacks 4 weights that its targets need, such as model\.layers\.1\."),
        (of_another_size, "size mismatch"),
    ],
)
def test_export_and_chat_refuse_an_adapter_that_does_not_fit(model_dir, tmp_path, capfd, damage, message):
    adapter = damaged_adapter(model_dir(), tmp_path / "adapter", damage)
    output = ["--output_dir", str(tmp_path / "out")]
    for words in (["export", adapter, *output], ["export", adapter, "--merge", *output], ["chat", adapter]):
        assert main(words) == 2
        assert re.search(f"{message}.*\n.*--base_model", capfd.readouterr().err)
    assert not (tmp_path / "out").exists()


def test_eval_refuses_a_key_that_matches_nothing(model_dir, rows, tmp_path):
    adapter = damaged_adapter(model_dir(), tmp_path / "adapter", with_another_layer)
    with pytest.raises(InputError, match="match nothing"):
        ranks.evaluate(model=adapter, dataset=rows)


def test_a_whole_copy_of_a_tied_output_layer_unties_the_merged_model(model_dir, tmp_path):
    base = shutil.copytree(model_dir("gemma3_text"), tmp_path / "base")
    # Gemma is tied by default.
    change_json(base / "config.json", without=["tie_word_embeddings"])
    wanted = save_adapter(plain.load(base), tmp_path / "adapter", modules_to_save=["lm_head"])
    merged = export(tmp_path / "adapter", tmp_path / "merged", "--merge")
    assert read_json(merged / "config.json") == read_json(base / "config.json") | {"tie_word_embeddings": False}
    assert_close(logits(plain.load(merged)), wanted)


@pytest.mark.parametrize("flags", [(), ("--merge",)])
def test_the_tokens_that_another_trainer_added_are_kept(model_dir, tmp_path, flags):
    save_adapter(plain.load(model_dir()), tmp_path / "adapter")
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens({"eos_token": "<new>"})
    tokenizer.save_pretrained(tmp_path / "adapter")
    exported = AutoTokenizer.from_pretrained(export(tmp_path / "adapter", tmp_path / "result", *flags))
    assert exported("<new>").input_ids == [exported.eos_token_id] == [tokenizer.eos_token_id]


def test_a_short_name_in_modules_to_save_does_not_reach_the_vision_tower(tmp_path):
    text_only = AutoModelForCausalLM.from_pretrained(QWEN3_5)
    expected = save_adapter(text_only, tmp_path / "adapter", modules_to_save=["norm"])
    merged = plain.load(export(tmp_path / "adapter", tmp_path / "merged", "--merge"))
    torch.testing.assert_close(logits(merged), expected, atol=1e-4, rtol=1e-4)
