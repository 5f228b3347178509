"""The commands with preference data and with a teacher."""

import json
import math
from collections import Counter

import pyarrow.parquet as pq
import pytest
from support import clusters, objective_runs, plain_objectives, ranks, shapes, tiny
from support.objective_runs import IN_ORDER, PAIRS, RATE, ROWS

from rayft import Config, InputError, make_plan
from rayft.plan.accelerators import GIB
from rayft.report.diagnostics import diagnose
from rayft.report.history import History


@pytest.mark.ray
@pytest.mark.parametrize("objective", list(ROWS))
@pytest.mark.chaos
def test_through_ray(head, model_dir, tmp_path, objective):
    teacher = {"teacher_model": objective_runs.teacher_of(model_dir)} if objective == "distill" else {}
    dataset = tiny.write_jsonl(tmp_path / "rows.jsonl", ROWS[objective])
    settings = {"model": model_dir(), "dataset": dataset, "val_dataset": dataset, "objective": objective, **teacher}
    settings |= {"num_workers": 2, "dataset_num_proc": 1, "report_to": "tensorboard", "max_steps": 3, **IN_ORDER}
    done = clusters.rayft("train", environment=head, output_dir=tmp_path / "out", **settings)
    assert (done.returncode, done.stderr) == (0, "")
    wanted, _ = plain_objectives.train(model_dir(), ROWS[objective], objective, "lora", 5, [RATE] * 3, **teacher)
    objective_runs.assert_same_steps(tiny.read_jsonl(tmp_path / "out/metrics.jsonl"), wanted)
    assert f"- {objective}\n" in (tmp_path / "out/model/README.md").read_text()
    if not teacher:
        assert "rewards/margins" in done.stdout
        assert "rewards/margins" in (tmp_path / "out/report.html").read_text()
        [events] = (tmp_path / "out").rglob("events.out.*")
        assert b"train/rewards/chosen" in events.read_bytes()
        assert b"eval/rewards/margins" in events.read_bytes()


def test_inspect_counts_pairs_and_shows_both_sides(command, model_dir, tmp_path):
    rows = [*PAIRS, {"prompt": "q", "chosen": "same", "rejected": "same"}]
    settings = {"model": model_dir(), "dataset": tiny.write_jsonl(tmp_path / "rows.jsonl", rows), "objective": "dpo"}
    report = json.loads(command("inspect", "--json", **settings, dump=tmp_path / "dump.jsonl"))
    assert (report["kept"], report["examples"], report["rejected"]) == (7, 7, {"identical answers": 1})
    assert [line["side"] for line in tiny.read_jsonl(tmp_path / "dump.jsonl")] == ["chosen", "rejected"] * 7
    shown = command("inspect", **settings)
    for side in ("chosen", "rejected"):
        assert f"[[{PAIRS[0][side]}<|im_end|>]]" in shown.partition(f"\n{side}:\n")[2]


@pytest.mark.parametrize("objective", ["dpo", "kto"])
def test_prepared_data_trains_as_the_raw_data_and_holds_out_the_same_rows(command, model_dir, tmp_path, objective):
    raw = tiny.write_jsonl(tmp_path / "rows.jsonl", ROWS[objective])
    common = {"model": model_dir(), "objective": objective}
    command("prepare", **common, dataset=raw, output_dir=tmp_path / "prepared")
    metadata = pq.read_schema(tmp_path / "prepared/train/000000.parquet").metadata
    assert json.loads(metadata[b"rayft"])["format_version"] == 3

    def figures(dataset, name):
        settings = {"dataset": dataset, "output_dir": tmp_path / name, "split_dataset_ratio": 0.3, "max_steps": 2}
        metrics = ranks.train(**common, **IN_ORDER, **settings)
        return [line.get("loss", line.get("eval_loss")) for line in metrics]

    assert figures(tmp_path / "prepared", "from_prepared") == figures(raw, "from_raw")
    if objective == "dpo":
        with pytest.raises(InputError, match="--objective dpo"):
            ranks.train(model=model_dir(), dataset=tmp_path / "prepared", output_dir=tmp_path / "sft")


def test_a_run_answers_its_chosen_sides_and_new_prompts_and_picks_its_best_step(model_dir, tmp_path):
    dataset = tiny.write_jsonl(tmp_path / "rows.jsonl", PAIRS)
    settings = {"model": model_dir(), "dataset": dataset, "val_dataset": dataset, "objective": "simpo", **IN_ORDER}
    settings |= {"metric_for_best_model": "eval_rewards/margins", "load_best_model_at_end": True, "eval_steps": 1}
    metrics = ranks.train(**settings, output_dir=tmp_path / "out", metrics="exact_match", max_new_tokens=2)
    assert metrics[-1]["eval_answers"] == len(PAIRS)
    _, lines = ranks.predict(tmp_path / "held_out.jsonl", model=tmp_path / "out", max_new_tokens=2)
    assert [line["reference"] for line in lines] == [row["chosen"] for row in PAIRS]
    prompts = tiny.write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": "When?"}])
    _, [line] = ranks.predict(tmp_path / "new.jsonl", model=tmp_path / "out", dataset=prompts, max_new_tokens=2)
    assert "prediction" in line
    supervised = tiny.write_jsonl(tmp_path / "sft.jsonl", tiny.UNEQUAL)
    assert math.isfinite(ranks.evaluate(model=tmp_path / "out", dataset=supervised, objective="sft")["perplexity"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"teacher_model": "t"}, "--objective distill"),
        ({"objective": "orpo", "ref_model": "r"}, "--objective dpo or kto"),
        ({"objective": "dpo", "train_on_prompt": True}, "--objective sft or distill"),
        ({"objective": "dpo", "beta": 0}, "above 0"),
        ({"objective": "distill", "beta": 2}, "from 0"),
        ({"objective": "dpo", "loss_type": "ipo", "label_smoothing": 0.1}, "goes with loss_type sigmoid"),
    ],
)
def test_a_setting_that_the_objective_would_ignore_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        make_plan(Config(model="m", **settings))


def test_the_reference_and_the_teacher_are_in_the_memory_plan(plan, tmp_path_factory):
    teacher = tmp_path_factory.mktemp("teacher")
    shapes.config("7B").save_pretrained(teacher)
    flags = "--accelerator H100 --num_workers 8 --max_length 2048"
    assert plan("3B", f"{flags} --objective dpo").memory_bytes["reference"] < 0.1 * GIB
    assert plan("3B", f"{flags} --objective dpo").micro_batch_tokens >= 2 * 2048
    assert "reference" not in plan("3B", f"{flags} --objective simpo").memory_bytes
    full = plan("3B", f"{flags} --objective kto --train_type full --strategy zero3").memory_bytes
    assert full["reference"] == full["weights"]

    distill = f"{flags} --objective distill --teacher_model {teacher}"
    whole = plan("3B", f"{distill} --strategy zero1").memory_bytes["teacher"]
    assert whole == pytest.approx(2 * 7.6e9, rel=0.02)
    assert plan("3B", f"{distill} --strategy fsdp").memory_bytes["teacher"] < whole / 3
    assert "--teacher_model" in plan("3B", f"{flags} --objective distill", status=2)


@pytest.mark.parametrize(
    ("objective", "chosen", "rejected", "collapses"),
    [("dpo", -200, -400, True), ("dpo", -110, -400, False), ("simpo", -200, -400, True), ("simpo", -90, -400, False)],
)
def test_the_report_warns_when_both_probabilities_collapse(objective, chosen, rejected, collapses):
    def line(chosen, rejected):
        logps = {"logps/chosen": chosen, "logps/rejected": rejected}
        rewards = {"rewards/chosen": 0.1 * (chosen + 100), "rewards/rejected": 0.1 * (rejected + 100)}
        return {"data_wait_seconds": 0, "peak_memory_bytes": 0, "grad_norm": 1, **logps, **rewards}

    run = History(
        location="run",
        settings={"objective": objective, "beta": 0.1},
        plan={"strategy": "ddp", "accelerator": "CPU"},
        status="finished",
        failure=None,
        steps=[line(-100, -100)] * 10 + [line(chosen, rejected)] * 10,
        evaluations=[],
        rejected=Counter(),
        first_rejects=[],
    )
    assert ["--sft_weight" in problem for problem in diagnose(run)] == [True] * collapses
