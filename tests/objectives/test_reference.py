"""Which model the policy is compared with."""

import json
import math

import pytest
from support import objective_runs, plain, ranks, resuming, tiny
from support.cases import STRATEGIES, every, slow

from rayft.errors import InputError


@every(
    strategy=STRATEGIES,
    options=[{}, {"use_dora": True}, {"modules_to_save": ["lm_head"]}],
    quick=["zero3", "fsdp", "zero2"],
)
def test_the_reference_includes_the_adapter_also_after_a_resume(settings_for, plain_run, tmp_path, strategy, options):
    settings = settings_for("dpo", max_steps=4)
    settings["adapter"] = objective_runs.save_adapter(settings["model"], tmp_path / "sft", lora_dropout=0.1, **options)
    metrics = resuming.train_in_two_parts(strategy, resuming.next_of(strategy, STRATEGIES), **settings)
    assert metrics[0]["loss"] == pytest.approx(math.log(2), rel=1e-6)
    assert metrics[0]["rewards/accuracies"] == 0, "a tie counts as wrong"
    objective_runs.assert_same_steps(metrics, plain_run(settings)[0])


@every(strategy=["ddp", "zero2", "fsdp"], train_type=["full", "lora"])
def test_in_16_bits_the_first_loss_is_ln_2_too(settings_for, strategy, train_type):
    settings = settings_for("dpo", strategy=strategy, train_type=train_type, torch_dtype="bf16", num_workers=2)
    first, _, again = ranks.train(**settings)
    assert first["loss"] == pytest.approx(math.log(2), rel=1e-6)
    assert again["rewards/margins"] > 0.05


def test_a_models_own_dropout_is_off_and_stays_in_its_config(compare, model_dir, tmp_path):
    model = model_dir("gpt2", resid_pdrop=0.3, embd_pdrop=0.3, attn_pdrop=0.3)
    metrics = compare("dpo", model=model, train_type="full")
    assert metrics[0]["computed_tokens"] < metrics[0]["tokens"]
    assert json.loads((tmp_path / "out/model/config.json").read_text())["attn_pdrop"] == 0.3


def test_a_routers_jitter_is_off_also_after_an_evaluation(compare, model_dir, tmp_path):
    model = model_dir("mixtral", router_jitter_noise=0.1, num_experts_per_tok=2)
    compare("dpo", model=model, train_type="full", val_dataset=tmp_path / "rows.jsonl", eval_steps=1)


def test_each_prompt_is_computed_once_however_short(settings_for):
    rows = [{"prompt": "q", "chosen": "a" * 400, "rejected": "b" * 400}]
    [step] = ranks.train(**settings_for("dpo", rows, max_steps=1))
    prompt = tiny.tokenizer().apply_chat_template([{"role": "user", "content": "q"}], add_generation_prompt=True)
    assert step["examples"] == 1
    assert step["tokens"] - step["computed_tokens"] == len(prompt["input_ids"])


@pytest.mark.parametrize("strategy", ["zero3", *map(slow, ["ddp", "zero1", "zero2", "fsdp"])])
@pytest.mark.parametrize("objective", ["dpo", slow("kto")])
def test_a_separate_reference(compare, model_dir, objective, strategy):
    metrics = compare(objective, ref_model=objective_runs.teacher_of(model_dir), strategy=strategy, num_workers=2)
    assert abs(metrics[0]["rewards/chosen"]) > 0.01


def test_an_adapter_as_the_reference(settings_for, plain_run, tmp_path):
    settings = settings_for("dpo")
    adapter = objective_runs.save_adapter(settings["model"], tmp_path / "sft")
    plain.load_result(settings["model"], tmp_path / "sft").merge_and_unload().save_pretrained(tmp_path / "merged")
    metrics = ranks.train(**settings, ref_model=adapter)
    objective_runs.assert_same_steps(metrics, plain_run(settings, ref_model=tmp_path / "merged")[0])


@pytest.mark.parametrize(("objective", "setting"), [("distill", "teacher_model"), ("dpo", "ref_model")])
def test_another_tokenizer_is_refused_before_anything_is_written(settings_for, tmp_path, objective, setting):
    other = tiny.save_model(tmp_path / "other", "llama")
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["answer"])
    tokenizer.save_pretrained(other)
    with pytest.raises(InputError, match="another tokenizer"):
        ranks.train(**settings_for(objective, **{setting: other}))
    assert not (tmp_path / "out").exists()


def test_a_resume_needs_the_same_teacher(settings_for, model_dir):
    settings = settings_for("distill")
    ranks.train(**settings, commands=resuming.stop_after(1))
    with pytest.raises(InputError, match="teacher_model was"):
        ranks.train(**settings | {"teacher_model": model_dir("granite")})


@pytest.mark.parametrize(
    ("objective", "start"),
    [("dpo", "adapter"), ("kto", "full"), ("distill", "lora"), slow("dpo", "lora"), slow("dpo", "ref_model")],
)
def test_eval_repeats_the_runs_last_evaluation(settings_for, model_dir, tmp_path, objective, start):
    settings = settings_for(objective, train_type="full" if start == "full" else "lora", beta=0.4)
    if start == "adapter":
        settings["adapter"] = objective_runs.save_adapter(settings["model"], tmp_path / "sft")
    if start == "ref_model":
        settings["ref_model"] = objective_runs.teacher_of(model_dir)
    last = ranks.train(**settings, val_dataset=settings["dataset"])[-1]
    scores = ranks.evaluate(model=tmp_path / "out", num_workers=2, strategy="fsdp")
    assert scores["objective"] == objective
    assert scores["perplexity"] == pytest.approx(math.exp(last["eval_nll_loss"]), rel=1e-4)
    objective_runs.assert_same_figures(last, {"loss": scores["loss"], **scores.get("preferences", {})}, "eval_")
    if start != "lora":
        with pytest.raises(InputError, match="--ref_model"):
            ranks.evaluate(model=tmp_path / "out/model", dataset=settings["dataset"])
        reference = settings.get("adapter") or settings.get("ref_model") or settings["model"]
        alone = ranks.evaluate(model=tmp_path / "out/model", dataset=settings["dataset"], ref_model=reference)
        assert alone["loss"] == pytest.approx(scores["loss"], rel=1e-4)


@pytest.mark.parametrize("setting", ["adapter", "ref_model"])
def test_eval_refuses_a_reference_that_has_changed(settings_for, tmp_path, setting):
    settings = settings_for("dpo", max_steps=1)
    ranks.train(**settings, **{setting: objective_runs.save_adapter(settings["model"], tmp_path / "sft")})
    objective_runs.save_adapter(settings["model"], tmp_path / "sft", use_dora=True)
    with pytest.raises(InputError, match="has changed"):
        ranks.evaluate(model=tmp_path / "out", dataset=settings["dataset"])


@pytest.mark.parametrize("start", ["full", slow("ref_model")])
def test_the_reference_has_the_policys_context_and_tokens(settings_for, tmp_path, start):
    settings = settings_for(
        "dpo", rope_scaling={"rope_type": "linear", "factor": 4}, new_special_tokens=["<a>", "<b>", "<c>"]
    )
    settings |= {"train_type": "full"} if start == "full" else {"ref_model": settings["model"]}
    first, *_, last = ranks.train(**settings, val_dataset=settings["dataset"])
    assert first["loss"] == pytest.approx(math.log(2), rel=1e-5)
    assert ranks.evaluate(model=tmp_path / "out")["loss"] == pytest.approx(last["eval_loss"], rel=1e-4)
