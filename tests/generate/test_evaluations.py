"""Metrics in `train` and `eval`, and the comparison with the base model."""

import html
import json
from pathlib import Path

import pytest
import sacrebleu
from support import pretend, tiny
from support.cases import slow
from support.generating import field, plain_answers, questions
from support.ranks import drive, evaluate, train
from support.work import stop

import rayft
from rayft import InputError
from rayft.plan.accelerators import Hardware, by_name

VALIDATION = questions(5)
FIGURES = ("step", "loss", "grad_norm", "learning_rate")


@pytest.fixture
def settings(model_dir, tmp_path):
    return {
        "model": model_dir(),
        "dataset": tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.UNEQUAL),
        "val_dataset": tiny.write_jsonl(tmp_path / "validation.jsonl", VALIDATION),
        "output_dir": tmp_path / "run",
        "global_batch_size": 4,
        "learning_rate": 0.02,
        "eval_steps": 1,
        "max_new_tokens": 6,
    }


def evaluations(lines):
    return [line for line in lines if "eval_loss" in line]


def by_question(line):
    answers = {sample["question"]: sample["prediction"] for sample in line["eval_samples"]}
    return [answers[question] for question in field(VALIDATION, "question")]


def mean_chrf(answers):
    pairs = zip(answers, field(VALIDATION, "answer"), strict=True)
    return sum(sacrebleu.sentence_chrf(answer.strip(), [reference]).score for answer, reference in pairs) / 500


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"strategy": "ddp", "lora_dropout": 0.2, "neftune_noise_alpha": 5}),
        ("llama", {"strategy": "zero2", "train_type": "full"}),
        ("llama", {"strategy": "zero3"}),
        slow("llama", {"strategy": "zero3", "train_type": "full", "gradient_checkpointing": True}),
        slow("llama", {"strategy": "fsdp", "train_type": "full"}),
        ("llama", {"strategy": "fsdp", "sequence_parallel_size": 2}),
        slow("qwen3_moe", {"strategy": "zero3"}),
        slow("qwen3_5_text", {"strategy": "ddp"}),
        slow("qwen3_5_text", {"strategy": "zero3"}),
        ("qwen3_5_text", {"strategy": "fsdp"}),
    ],
    ids=str,
)
def test_every_engine_gives_plain_answers_and_the_same_steps(settings, model_dir, tmp_path, family, changes):
    # One rank has two batches, and the other one.
    settings |= {"model": model_dir(family), "num_workers": 2, "generation_batch_size": 2, **changes}
    lines = train(metrics=["chrf"], **settings)
    without = train(**settings | {"output_dir": tmp_path / "without"})
    steps, expected_steps = (
        [[line[name] for name in FIGURES] for line in own if "loss" in line] for own in (lines, without)
    )
    assert steps == expected_steps

    first, *_, last = evaluations(lines)
    asked = field(VALIDATION, "question")
    assert by_question(first) == plain_answers(settings["model"], asked, 6)
    result = tmp_path / "run/model"
    is_full = changes.get("train_type") == "full"
    expected = plain_answers(result, asked, 6) if is_full else plain_answers(settings["model"], asked, 6, result)
    assert by_question(last) == expected != by_question(first)
    assert last["eval_chrf"] == pytest.approx(mean_chrf(expected))


@pytest.mark.parametrize("strategy", [slow("ddp"), "fsdp"])
def test_on_a_device_in_16_bits(settings, strategy):
    hardware = Hardware(by_name("A100-80G"), count=2)
    lines = train(
        **settings,
        metrics=["chrf"],
        strategy=strategy,
        hardware=hardware,
        device=pretend.NAME,
        compile=False,
        max_steps=1,
        max_length=256,
        micro_batch_tokens=256,
    )
    # Rounding may change a token of this random model, and with it the rest of the answer.
    pairs = zip(
        by_question(evaluations(lines)[0]),
        plain_answers(settings["model"], field(VALIDATION, "question"), 6),
        strict=True,
    )
    assert sum(answer[:1] == expected[:1] for answer, expected in pairs) >= 4


@pytest.fixture
def scripted(tmp_path, monkeypatch):
    """A metric whose value at evaluation N is the Nth of a list."""
    (tmp_path / f"{tmp_path.name}.py").write_text(
        "values = iter([0.9, 0.2, 0.6, 0.5, 0.1, 0.3, 0.99])\n"
        "def mine(prediction, reference):\n"
        "    return next(values)\n"
    )
    monkeypatch.chdir(tmp_path)
    return {"metrics": [f"{tmp_path.name}:mine"], "metric_rows": 1, "metric_for_best_model": "mine", "max_steps": 6}


@pytest.mark.parametrize(("changes", "best", "last"), [({}, 2, 4), ({"greater_is_better": False}, 1, 3)])
def test_a_metric_picks_the_best_step_and_stops_the_run(settings, scripted, tmp_path, changes, best, last):
    lines = train(**settings, **scripted, **changes, load_best_model_at_end=True, early_stopping_patience=2)
    assert lines[-1]["step"] == last
    assert json.loads((tmp_path / "run/model/training.json").read_text())["result"]["step"] == best
    assert f"Tuned (step {best})" in Path(rayft.write_report(tmp_path / "run").location).read_text()


def test_a_resume_keeps_what_the_best_is_measured_by(settings):
    settings |= {"metrics": ["chrf"], "metric_for_best_model": "chrf", "eval_on_start": False}
    drive(**settings, commands=stop)
    for change in ({"metric_for_best_model": "loss"}, {"max_new_tokens": 7}):
        with pytest.raises(InputError, match="metric_for_best_model was"):
            drive(**settings | change)
    assert field(evaluations(train(**settings)), "step") == [1, 2, 3]


def test_only_held_out_rows_are_answered_and_no_more_than_asked(settings, tmp_path):
    rows = tiny.numbered(200)
    settings |= {"dataset": tiny.write_jsonl(tmp_path / "rows.jsonl", rows), "val_dataset": [], "max_steps": 1}
    line = evaluations(train(**settings, split_dataset_ratio=0.2, metrics=["exact_match"], metric_rows=8))[0]
    rayft.inspect(rayft.Config(**settings, split_dataset_ratio=0.2), dump=tmp_path / "trained.jsonl")
    trained_on = {rows[example["line"] - 1]["question"] for example in tiny.read_jsonl(tmp_path / "trained.jsonl")}
    assert line["eval_answers"] == 8 < line["eval_examples"]
    assert len(set(field(line["eval_samples"], "question")) - trained_on) == 8


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"metrics": ["chrf"], "val_dataset": []}, "nothing to evaluate on for metrics"),
        ({"metrics": ["tool_name"]}, "tool_name applies to none of the rows"),
        ({"metric_for_best_model": "chrf"}, "add it to --metrics"),
    ],
)
def test_mistakes_are_refused_before_any_work(settings, tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        drive(**settings | changes)
    assert not (tmp_path / "run").exists()


def test_the_report_has_the_metric_and_answers_as_text(settings, tmp_path):
    attack = '</td><script>alert(1)</script><img src=x onerror="alert(2)">'
    tiny.write_jsonl(tmp_path / "validation.jsonl", [{"question": attack, "answer": attack}])
    line = evaluations(train(**settings, metrics=["chrf"]))[-1]
    page = Path(rayft.write_report(tmp_path / "run").location).read_text()
    assert "<script" not in page and "<img src=x" not in page
    assert html.unescape(page).count(attack) == 2
    for text in ("Validation chrf", "Base (step 0)", "Tuned (step 3)", f"{line['eval_chrf']:.4f}"):
        assert text in page


@pytest.mark.parametrize(
    ("trained_with", "evaluated_with"),
    [
        ({}, {}),
        ({"train_type": "full"}, {"num_workers": 2, "strategy": "fsdp"}),
        ({}, {"num_workers": 2, "sequence_parallel_size": 2}),
    ],
    ids=str,
)
def test_before_and_after_are_those_of_each_model_alone(settings, tmp_path, trained_with, evaluated_with):
    weighted = [row | {"weight": 1 + number} for number, row in enumerate(VALIDATION)]
    tiny.write_jsonl(tmp_path / "validation.jsonl", weighted)
    first, *_, last = evaluations(train(**settings, **trained_with, metrics=["chrf"]))
    scores = evaluate(model=tmp_path / "run", metrics=["chrf"], max_new_tokens=6, compare_base=True, **evaluated_with)
    assert scores["base"]["model"] == settings["model"]
    for name in ("loss", "chrf"):
        compared = scores["comparison"][name]
        assert [compared["base"], compared["tuned"]] == pytest.approx(
            [first[f"eval_{name}"], last[f"eval_{name}"]], rel=1e-5
        )
        assert compared["low"] <= compared["difference"] <= compared["high"]
        assert (compared["rows"], compared["may_be_chance"]) == (5, True)


def test_a_base_without_the_new_tokens_and_one_that_is_not_known(settings, model_dir, tmp_path):
    tiny.write_jsonl(tmp_path / "validation.jsonl", [{"question": "<a>", "answer": "<d>"}])
    first = evaluations(train(**settings, new_tokens=["<a>", "<b>", "<c>", "<d>"], eval_on_start=True))[0]
    assert evaluate(model=tmp_path / "run", compare_base=True)["base"]["loss"] == pytest.approx(first["eval_loss"])
    with pytest.raises(InputError, match="Give that as --base_model"):
        evaluate(model=model_dir(), dataset=settings["val_dataset"], compare_base=True)


def test_rows_too_long_for_the_metrics_are_counted(model_dir, tmp_path):
    turns = [{"role": "user", "content": "one"}, {"role": "assistant", "content": "yes"}]
    long = [*turns, {"role": "user", "content": "x" * 99}, turns[1]]
    dataset = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"messages": turns}] * 3 + [{"messages": long}] * 2)
    settings = {"max_length": 64, "truncation_strategy": "right", "metrics": ["exact_match"], "max_new_tokens": 2}
    result = evaluate(model=model_dir(), dataset=dataset, **settings)
    assert (result["kept"], result["answers"], result["too_long_to_answer"]) == (5, 3, 2)
