"""Each command on an MXFP4 or FP8 release, beside the model that transformers dequantizes from it."""

import json

import pytest
import torch
from peft import PeftModel
from support import plain, ranks, releases, small_run, tiny
from support.cases import STRATEGIES, TRAIN_TYPES, combinations, slow

from rayft.cli import main

TARGETS = ["q_proj", "v_proj"]


@pytest.fixture(autouse=True)
def copies(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_ASSETS_CACHE", str(tmp_path / "assets"))


def save_release(layout, tmp_path):
    """In fp32, so that the comparisons can be tight."""
    make_config, quantize, settings = releases.LAYOUTS[layout]
    return releases.save(tmp_path / "release", make_config(), quantize, settings, torch.float32)


def train(release, run, **changes):
    run.mkdir()
    return ranks.train(**small_run.settings(release, run) | changes)


@pytest.mark.parametrize(
    ("layout", "strategy", "train_type"),
    combinations(["gpt_oss", "qwen3_moe"], STRATEGIES, TRAIN_TYPES, quick=[("gpt_oss", "fsdp", "lora")]),
)
def test_training_matches_the_plain_loop(layout, strategy, train_type, tmp_path):
    release = save_release(layout, tmp_path)
    base = releases.save_dequantized(release, tmp_path / "base")
    steps, trained = plain.train(base, tiny.UNEQUAL, train_type, batch=5, rates=[1e-3] * 3, targets=TARGETS)
    adapters = {"target_modules": TARGETS} if train_type == "lora" else {}
    metrics = train(release, tmp_path / "run", strategy=strategy, train_type=train_type, **adapters)
    plain.assert_same_steps(metrics, steps)
    result = tmp_path / "run" / "model"
    plain.assert_same_model(base, result, trained)
    if train_type == "lora":
        assert json.loads((result / "adapter_config.json").read_text())["base_model_name_or_path"] == str(release)


@pytest.mark.parametrize("layout", [slow("gpt_oss"), "qwen3_moe", slow("deepseek_v3"), slow("ministral3")])
def test_a_merged_model_is_not_quantized_and_equals_the_adapter_on_the_release(layout, tmp_path):
    release = save_release(layout, tmp_path)
    train(release, tmp_path / "run", num_workers=1)
    merged = tmp_path / "merged"
    assert main(["export", str(tmp_path / "run"), "--merge", "--output_dir", str(merged)]) == 0
    assert "quantization_config" not in (merged / "config.json").read_text()
    weights = {name.removesuffix("_blocks") for name in releases.read_tensors(release) if "scale" not in name}
    assert set(releases.read_tensors(merged)) == weights

    ids = torch.arange(60, 100)[None]
    base = releases.dequantized_by_transformers(release)
    start = base(input_ids=ids).logits
    trained = PeftModel.from_pretrained(base, tmp_path / "run" / "model")(input_ids=ids).logits
    got = releases.loader(base.config).from_pretrained(merged, use_kernels=False)(input_ids=ids).logits
    assert (got - trained).norm() < 1e-2 * (trained - start).norm()


@pytest.mark.chaos
@pytest.mark.parametrize("layout", ["gpt_oss", "qwen3_moe"])
def test_eval_and_chat_answer_as_the_dequantized_model_does(layout, tmp_path, capfd):
    release = save_release(layout, tmp_path)
    base = releases.save_dequantized(release, tmp_path / "base")
    dataset = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.UNEQUAL)
    wanted = sum(loss.item() for loss in plain.losses(plain.load(base), tiny.tokenizer(), tiny.UNEQUAL))
    assert ranks.evaluate(model=release, dataset=dataset)["loss"] == pytest.approx(wanted, rel=1e-4)

    answers = []
    for model in (release, base):
        capfd.readouterr()
        assert main(["chat", str(model), "--prompt", "one", "--max_new_tokens", "12"]) == 0
        answers.append(capfd.readouterr().out)
    assert answers[0].strip()
    assert answers[0] == answers[1]


def test_a_plan_needs_no_weights_and_counts_them_dequantized(tmp_path, capfd):
    plans = []
    for settings in ({"quantization_config": {"quant_method": "mxfp4"}}, {}):
        releases.gpt_oss(**settings).save_pretrained(tmp_path / "release")
        flags = ["--json", "--address", "local", "--max_length", "512", "--num_workers", "1"]
        assert main(["plan", "--model", str(tmp_path / "release"), *flags]) == 0
        plans.append(json.loads(capfd.readouterr().out))
    assert plans[0]["memory_bytes"] == plans[1]["memory_bytes"]
    assert not (tmp_path / "assets").exists()


@pytest.mark.chaos
@pytest.mark.parametrize("train_type", TRAIN_TYPES)
def test_a_result_has_the_tensors_that_transformers_skips_dequantized(train_type, tmp_path):
    release = save_release("qwen3_moe", tmp_path)
    skipped = releases.fp8("mtp.fc.weight", torch.full((4, 4), 7.0))
    releases.write_shards(release, releases.read_tensors(release) | skipped)
    train(release, tmp_path / "run", num_workers=1, train_type=train_type)
    result = tmp_path / "run" / "model"
    if train_type == "lora":
        result = tmp_path / "merged"
        assert main(["export", str(tmp_path / "run"), "--merge", "--output_dir", str(result)]) == 0
    torch.testing.assert_close(releases.read_tensors(result)["mtp.fc.weight"], torch.full((4, 4), 7.0))
