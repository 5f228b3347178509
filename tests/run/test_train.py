"""The real command, through real Ray."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from support import clusters, plain, ranks, tiny
from transformers import AutoTokenizer

pytestmark = pytest.mark.ray
IN_ORDER = {"shuffle": False, "lr_scheduler_type": "constant", "learning_rate": 1e-3, "global_batch_size": 5}
STEP_KEYS = {"step", "epoch", "loss", "grad_norm", "learning_rate", "examples", "tokens", "label_tokens"}
STEP_KEYS |= {"step_seconds", "data_wait_seconds", "peak_memory_bytes", "time"}


@pytest.fixture
def job(model_dir, tmp_path):
    dataset = tiny.write_jsonl(tmp_path / "rows.jsonl", [*tiny.UNEQUAL[:7], "{broken", *tiny.UNEQUAL[7:]])
    return {"model": model_dir(), "dataset": dataset, "output_dir": tmp_path / "out", **IN_ORDER}


@pytest.mark.parametrize(
    ("strategy", "train_type"),
    [
        pytest.param("zero1", "full", marks=pytest.mark.chaos),
        ("zero3", "lora"),
        pytest.param("fsdp", "full", marks=pytest.mark.chaos),
    ],
)
def test_engines_through_the_command(head, job, tmp_path, strategy, train_type):
    # With no programs on the path, nothing can be compiled.
    environment = head | {"PATH": "", "CXX": "absent"}
    settings = {"strategy": strategy, "train_type": train_type, "num_workers": 2, "val_dataset": job["dataset"]}
    done = clusters.rayft("train", environment=environment, **job, **settings)
    assert (done.returncode, done.stderr) == (0, "")
    assert len([line for line in done.stdout.splitlines() if not line.startswith("Still ")]) < 17, done.stdout
    assert done.stdout.count("is faster") <= 1
    assert "12 used, 1 rejected (1 broken JSON)" in done.stdout

    output = job["output_dir"]
    metrics = tiny.read_jsonl(output / "metrics.jsonl")
    wanted, trained = plain.train(job["model"], tiny.UNEQUAL, train_type, 5, [1e-3] * 3)
    plain.assert_same_steps(metrics, wanted)
    plain.assert_same_model(job["model"], output / "model", trained)
    eval_loss = sum(plain.losses(trained, AutoTokenizer.from_pretrained(job["model"]), tiny.UNEQUAL)).item()
    assert metrics[-1]["eval_loss"] == pytest.approx(eval_loss, rel=1e-4)
    assert metrics[0].keys() >= STEP_KEYS
    assert {(row["line"], row["reason"]) for row in tiny.read_jsonl(output / "rejected.jsonl")} == {(8, "broken JSON")}
    assert json.loads((output / "plan.json").read_text())["strategy"] == strategy
    log = (output / "run.log").read_text()
    assert "worker group" in log
    # This head has no dashboard, of which Ray Train would complain every second.
    assert log.count("PlacementGroupCleaner") < 3


@pytest.mark.chaos
def test_steps_are_the_same_for_any_workers_and_tokenizers(head, model_dir, tmp_path):
    """Most of a row's bytes are no text to learn, so that few tokens fill several windows."""
    rows = [row | {"unused": "x" * 9000} for row in tiny.numbered(500)]
    settings = {"model": model_dir(), "dataset": tiny.write_jsonl(tmp_path / "rows.jsonl", rows)}
    settings |= {"global_batch_size": 64, "num_train_epochs": 1.5, "learning_rate": 1e-2}
    wanted = ranks.train(**settings, output_dir=tmp_path / "one")
    more = {"num_workers": 2, "dataset_num_proc": 2, "strategy": "zero2", "output_dir": tmp_path / "two"}
    done = clusters.rayft("train", environment=head, **settings, **more)
    assert done.returncode == 0, done.stderr
    metrics = tiny.read_jsonl(tmp_path / "two/metrics.jsonl")
    plain.assert_same_steps(metrics, wanted)
    for name in ("examples", "tokens", "epoch", "learning_rate"):
        assert [line[name] for line in metrics] == [line[name] for line in wanted]


@pytest.mark.chaos
def test_python_finds_a_local_head_whose_cpus_the_workers_fill(job, tmp_path):
    settings = job | {"output_dir": "out", "dataset": "rows.jsonl", "num_workers": 2, "dataset_num_proc": 2}
    code = f"import rayft; print(rayft.train(rayft.Config(**{settings})).loss)"
    with clusters.head(cpus=2) as environment:
        address = environment.pop("RAY_ADDRESS")
        refused = clusters.rayft("train", environment=environment, **job, num_workers=64, address=address)
        done = clusters.run([sys.executable, "-c", code], environment, cwd=tmp_path)
    assert refused.returncode == 2
    assert "need 64 CPUs, and the cluster has 2" in refused.stderr
    assert done.returncode == 0, done.stderr
    assert f"2 x CPU on Ray at {address}, ddp" in done.stdout
    assert "dataset_num_proc is 1, not 2" in done.stdout
    wanted, _ = plain.train(job["model"], tiny.UNEQUAL, "lora", 5, [1e-3] * 3)
    plain.assert_same_steps(tiny.read_jsonl(tmp_path / "out/metrics.jsonl"), wanted)
    assert float(done.stdout.splitlines()[-1]) == pytest.approx(wanted[-1]["loss"], rel=1e-4)


@pytest.mark.chaos
def test_the_first_real_error_ends_the_run(head, job, tmp_path):
    model = Path(shutil.copytree(job["model"], tmp_path / "failing"))
    tiny.add_remote_code(model, 'if os.environ.get("RANK") == "1": raise RuntimeError("the real cause")')
    job |= {"model": model, "num_workers": 2}
    with pytest.raises(ValueError, match="add --trust_remote_code"):
        ranks.prepare(**job)

    done = clusters.rayft("train", "--trust_remote_code", environment=head, **job)
    assert done.returncode == 1
    assert "Worker 1 failed" in done.stderr
    assert done.stderr.rstrip().endswith("RuntimeError: the real cause")
    assert not (job["output_dir"] / "model").exists()


def test_an_address_that_does_not_answer_is_refused(job, capfd):
    from rayft.cli import main

    assert main(["train", *clusters.flags(job), "--address", f"127.0.0.1:{clusters.free_port()}"]) == 2
    assert "No Ray head answers" in capfd.readouterr().err
