"""A result has its base's weights and files, changed only where training changed something."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import clusters, plain, ranks, releases, servers, tiny
from support.cases import slow
from support.results import QWEN3_5, change_json, export, logits, read_json, save_adapter, stored_tensors
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from rayft.checkpoint.locate import find_trained

OWN_TEMPLATE = tiny.CHATML.replace("\n{{ m.content }}", "\n\n{{ m.content }}").replace("assistant\n", "assistant\n\n")
NEEDED = ["tokenizer.model", "preprocessor_config.json", "video_preprocessor_config.json", "special_tokens_map.json"]
UNRELATED = ["README.md", "LICENSE", "train.py", "model.gguf", "consolidated.safetensors", "onnx/config.json"]


def add_files(folder):
    for name in NEEDED + UNRELATED:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("{ }")


def add_tensors(folder, tensors):
    path = folder / "model.safetensors"
    stored = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(stored | tensors, path, metadata={"format": "pt"})


def small_files(folder):
    paths = [path for path in folder.rglob("*") if path.is_file() and not path.match("*model*.safetensors*")]
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def kept_files(base):
    return {name: content for name, content in small_files(base).items() if name not in UNRELATED}


def merged(base, tmp_path, *flags, loader=AutoModelForCausalLM):
    save_adapter(loader.from_pretrained(base), tmp_path / "adapter")
    return export(tmp_path / "adapter", tmp_path / "merged", "--merge", *flags)


def train(base, tmp_path, **settings):
    dataset = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.pairs([(3, 4), (5, 2)]))
    ranks.train(model=base, dataset=dataset, output_dir=tmp_path / "run", max_steps=2, learning_rate=0.01, **settings)
    return tmp_path / "run/model"


@pytest.fixture
def base(model_dir, tmp_path):
    """A Llama with the files of transformers 4, which stops at the end of a turn."""
    folder = shutil.copytree(model_dir(), tmp_path / "base")
    change_json(folder / "config.json", without=["rope_parameters", "dtype"], rope_theta=5e5, torch_dtype="float32")
    change_json(folder / "generation_config.json", eos_token_id=[256, 258])
    change_json(folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast", chat_template=tiny.CHATML)
    (folder / "chat_template.jinja").unlink()
    add_files(folder)
    return folder


@pytest.mark.parametrize("how", ["merge", "ddp", slow("fsdp"), slow("zero3")])
def test_a_multimodal_model_keeps_its_class_and_its_untrained_weights(tmp_path, how):
    base = shutil.copytree(QWEN3_5, tmp_path / "base")
    add_files(base)
    add_tensors(base, {"mtp.layers.0.mlp.up_proj.weight": torch.randn(4, 8), "mtp.fc.weight": torch.randn(8, 8)})
    if how == "merge":
        result = merged(base, tmp_path, loader=AutoModelForImageTextToText)
    else:
        result = train(base, tmp_path, train_type="full", strategy=how, num_workers=1 if how == "ddp" else 2)
        loader = re.search(r"loads with `transformers\.(\w+)`", (result / "README.md").read_text())[1]
        assert type(getattr(transformers, loader).from_pretrained(result)).__name__ == "Qwen3_5ForConditionalGeneration"

    before = stored_tensors(base, "model*")
    after = stored_tensors(result)
    assert after.keys() == before.keys() == read_json(result / "model.safetensors.index.json")["weight_map"].keys()
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed
    assert all(name.startswith(("model.language_model.", "lm_head.")) for name in changed)
    for name in ["config.json", "tokenizer.json", "tokenizer_config.json", *NEEDED]:
        assert (result / name).read_bytes() == (base / name).read_bytes(), name


def test_a_merged_model_has_the_files_of_its_base_and_no_others(base, tmp_path):
    assert small_files(merged(base, tmp_path)) == kept_files(base)


def test_an_adapter_has_the_tokenizer_and_the_processor_of_its_base(base, tmp_path):
    save_adapter(plain.load(base), tmp_path / "adapter")
    files = small_files(export(tmp_path / "adapter", tmp_path / "exported"))
    del files["README.md"], files["adapter_config.json"]
    assert files == {name: content for name, content in kept_files(base).items() if name != "config.json"}


def test_an_adapter_names_the_tokenizer_class_that_its_base_took_from_the_config(model_dir, tmp_path):
    base = shutil.copytree(model_dir("gpt2"), tmp_path / "base")
    (base / "tokenizer_config.json").write_text("{}")
    save_adapter(plain.load(base), tmp_path / "adapter", target_modules=["c_attn"], fan_in_fan_out=True)
    tokenizer = AutoTokenizer.from_pretrained(export(tmp_path / "adapter", tmp_path / "exported"))
    assert tokenizer.eos_token == AutoTokenizer.from_pretrained(base).eos_token == "<|endoftext|>"


def test_another_dtype_changes_only_that_key(base, tmp_path):
    add_tensors(base, {"model.layers.2.eh_proj.weight": torch.randn(4, 4)})
    result = merged(base, tmp_path, "--torch_dtype", "bf16")
    assert read_json(result / "config.json") == read_json(base / "config.json") | {"torch_dtype": "bfloat16"}
    assert {tensor.dtype for tensor in stored_tensors(result).values()} == {torch.bfloat16}


def test_the_fp32_weights_of_a_16_bit_model_keep_their_digits(base, tmp_path):
    precise = {"model.norm.weight": torch.rand(32)}
    add_tensors(base, {name: weight.bfloat16() for name, weight in stored_tensors(base, "model*").items()} | precise)
    change_json(base / "config.json", torch_dtype="bfloat16")
    tensors = stored_tensors(merged(base, tmp_path))
    assert torch.equal(tensors.pop("model.norm.weight"), precise["model.norm.weight"])
    assert {tensor.dtype for tensor in tensors.values()} == {torch.bfloat16}


@pytest.mark.parametrize("family", ["mixtral", "gpt2"])
def test_a_weight_that_loads_under_another_name_is_not_copied_as_an_ignored_one(model_dir, tmp_path, family):
    """Mixtral's experts are fused as they load. GPT-2 is published without its prefix, and once was as a pickle."""
    base = shutil.copytree(model_dir(family), tmp_path / "base")
    tensors = {name.removeprefix("transformer."): weight.clone() for name, weight in stored_tensors(base).items()}
    (base / "model.safetensors").unlink()
    torch.save(tensors | {"extra_head.weight": torch.ones(3)}, base / "pytorch_model.bin")
    wanted = save_adapter(plain.load(base), tmp_path / "adapter", target_modules="all-linear")
    result = export(tmp_path / "adapter", tmp_path / "merged", "--merge")
    assert stored_tensors(result).keys() == {*stored_tensors(Path(model_dir(family))), "extra_head.weight"}
    torch.testing.assert_close(logits(plain.load(result)), wanted, atol=1e-4, rtol=0)


def test_a_new_template_and_stop_id_are_the_only_changes(base, tmp_path):
    (base / "chat_template.json").write_text(json.dumps({"chat_template": tiny.CHATML}))
    change_json(base / "generation_config.json", eos_token_id=256, without=["_from_model_config"])
    (tmp_path / "own.jinja").write_text(OWN_TEMPLATE)
    result = train(base, tmp_path, train_type="full", chat_template=tmp_path / "own.jinja")
    changes = {
        "tokenizer_config.json": {"chat_template": OWN_TEMPLATE},
        "chat_template.json": {"chat_template": OWN_TEMPLATE},
        "generation_config.json": {"eos_token_id": [258, 256], "_from_model_config": False},
    }
    assert small_files(result).keys() == {*kept_files(base), "README.md", "training.json"}
    for name, content in kept_files(base).items():
        if name in changes:
            assert read_json(result / name) == read_json(base / name) | changes[name]
        else:
            assert (result / name).read_bytes() == content, name


@pytest.mark.parametrize("template", [OWN_TEMPLATE, {"default": OWN_TEMPLATE, "rag": "R"}], ids=["one", "named"])
def test_the_template_of_an_adapter_replaces_all_of_the_base_s(model_dir, tmp_path, template):
    base = shutil.copytree(model_dir(), tmp_path / "base")
    tiny.tokenizer({"default": tiny.CHATML, "tool_use": "T"}).save_pretrained(base)
    tiny.tokenizer(template).save_pretrained(tmp_path / "adapter")
    assert AutoTokenizer.from_pretrained(merged(base, tmp_path)).chat_template == template


def test_remote_code_is_copied_with_what_it_imports(base, tmp_path):
    save_adapter(plain.load(base), tmp_path / "adapter")
    tiny.add_remote_code(base, "pass")
    (base / "code.py").write_text("from .helper import SIZE\n" + (base / "code.py").read_text())
    (base / "helper.py").write_text("SIZE = 1\n")
    result = export(tmp_path / "adapter", tmp_path / "merged", "--merge", "--trust_remote_code")
    assert small_files(result) == kept_files(base)


def test_a_quantized_base_gives_a_plain_result_with_its_ignored_tensors(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_ASSETS_CACHE", str(tmp_path / "assets"))
    base = releases.save(
        tmp_path / "base", tiny.config("llama", intermediate_size=48), releases.blockwise, releases.BLOCKWISE
    )
    ignored = releases.fp8("model.layers.2.eh_proj.weight", torch.full((4, 4), 7.0))
    releases.write_shards(base, releases.read_tensors(base) | ignored)
    result = train(base, tmp_path, train_type="full", torch_dtype="bfloat16")
    tensors = stored_tensors(result)
    assert tensors.keys() == {name for name in releases.read_tensors(base) if "scale" not in name}
    assert torch.equal(tensors["model.layers.2.eh_proj.weight"], torch.full((4, 4), 7.0, dtype=torch.bfloat16))
    unquantized = read_json(base / "config.json")
    del unquantized["quantization_config"]
    assert read_json(result / "config.json") == unquantized


ON_THE_HUB = """
import sys
from support import ranks
from support.results import export

folder = sys.argv[1]
ranks.train(model="org/tiny", dataset=f"{folder}/rows.jsonl", output_dir=f"{folder}/run", max_steps=2)
export(f"{folder}/run", f"{folder}/exported")
export(f"{folder}/run", f"{folder}/merged", "--merge")
"""


@pytest.mark.chaos
def test_a_hub_model_gives_its_commit_and_the_files_that_loading_does_not_fetch(base, tmp_path):
    """The hub's client reads its endpoint as it is imported, so this runs in a process of its own."""
    shutil.rmtree(base / "onnx")
    tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.pairs([(3, 4), (5, 2)]))
    with servers.model_hub("org/tiny", base, tmp_path / "log") as host:
        environment = os.environ | {"HF_ENDPOINT": f"http://{host}", "HF_HOME": str(tmp_path / "hub"), "HF_TOKEN": ""}
        done = clusters.run(
            [sys.executable, "-c", ON_THE_HUB, str(tmp_path)], environment, cwd=Path(__file__).parents[1]
        )
    assert done.returncode == 0, done.stderr
    for adapter in ("run/model", "exported"):
        assert read_json(tmp_path / adapter / "adapter_config.json")["revision"] == servers.COMMIT
        assert small_files(tmp_path / adapter).keys() > set(NEEDED)
    assert small_files(tmp_path / "merged").items() > kept_files(base).items()
    assert not any(path.is_symlink() for path in (tmp_path / "merged").iterdir())
    assert "gguf" not in (tmp_path / "log").read_text()


def test_a_foreign_adapter_is_loaded_on_the_revision_that_it_names(model_dir, tmp_path):
    save_adapter(plain.load(model_dir()), tmp_path)
    change_json(tmp_path / "adapter_config.json", base_model_name_or_path="org/tiny", revision="v2")
    assert find_trained(str(tmp_path), None, False).config.model_revision == "v2"


def test_special_tokens_come_with_the_advice_to_merge(base, tmp_path, capfd):
    adapter = train(base, tmp_path, train_special_tokens=True)
    advice = "vLLM does not load an adapter that trains special tokens"
    assert advice in (tmp_path / "run/plan.json").read_text()
    assert advice in (adapter / "README.md").read_text()
    for name, flags in (("exported", []), ("merged", ["--merge"])):
        export(adapter, tmp_path / name, *flags)
        assert (advice in "".join(capfd.readouterr())) == (name == "exported")
    assert advice not in (tmp_path / "merged/README.md").read_text()
