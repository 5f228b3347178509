"""report.html and the trackers, each with its real client."""

import base64
import json
import os
import re
import subprocess
import sys
import time
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import pytest
import torch
from support import clusters, plain, ranks, tiny
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.flop_counter import FlopCounterMode

from rayft import Config, storage
from rayft.cli import main
from rayft.model.outline import check_model
from rayft.plan.flops import Flops
from rayft.report.findings import findings
from rayft.report.history import History
from rayft.report.trackers import Trackers

HOSTILE = "<script>$x^{$ & \x1b"


@pytest.fixture(scope="module")
def run(model_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    dataset = tiny.write_jsonl(folder / f"{HOSTILE}.jsonl", [*tiny.numbered(60), "{broken"])
    settings = {"system": HOSTILE, "split_dataset_ratio": 0.1, "global_batch_size": 8, "save_steps": 2}
    ranks.train(model=model_dir(), dataset=dataset, output_dir=folder / HOSTILE, **settings)
    return folder / HOSTILE


def parse(path):
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = (
        lambda tag, attributes: tags.append((tag, dict(attributes))),
        texts.append,
    )
    parser.feed(path.read_text())
    return tags, "".join(texts)


def test_the_page_stands_alone_and_users_text_stays_text(run):
    assert main(["report", str(run)]) == 0
    tags, text = parse(run / "report.html")
    images = [attributes["src"].partition("data:image/svg+xml;base64,") for tag, attributes in tags if tag == "img"]
    assert [(before, b"<svg" in base64.b64decode(svg)) for before, _, svg in images] == [("", True)] * 8
    assert b"broken JSON" in base64.b64decode(images[-1][2])
    assert not {"script", "link", "a"} & {tag for tag, _ in tags}
    assert text.count("<script>$x^{$ & \\x1b") > 4 and "finished" in text
    history = History.read(str(run))
    assert sum(sum(line["lengths"].values()) for line in history.steps) == history.total("new_rows") > 50
    assert history.seconds()["checkpoints"] > 0 < history.seconds()["validation"]


def test_live_failed_and_older_runs_are_laid_over_each_other(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, state, kept in (("live", {}, 500), ("failed", {"failure": "the real cause"}, 0)):
        Path(name).mkdir()
        for file in ("config.yaml", "plan.json"):
            Path(name, file).write_bytes((run / file).read_bytes())
        Path(name, "run.json").write_text(json.dumps(state))
        Path(name, "metrics.jsonl").write_text((run / "metrics.jsonl").read_text()[:kept])
    Path("live/lease.json").write_text(json.dumps({"renewed": time.time()}))
    assert main(["report", str(run), "live", "failed"]) == 0
    text = parse(tmp_path / "comparison.html")[1]
    assert all(words in text for words in ("liverunning", "failedfailed", "failed: the real cause", "No step has"))


def changed(history, **values):
    return replace(history, steps=[line | values for line in history.steps])


SHARDED = {"strategy": "zero3", "backend": "nccl", "num_workers": 4, "device_memory_bytes": 80 << 30}


@pytest.mark.parametrize(
    ("change", "flag"),
    [
        (lambda run: changed(run, step_seconds=2, data_wait_seconds=1), "--dataset_num_proc 2"),
        (lambda run: changed(run, truncated_rows=1), "--max_length 4096"),
        (lambda run: replace(run, rejected=run.rejected + type(run.rejected)({"too long": 5})), "--max_length 4096"),
        (lambda run: changed(run, save_seconds=60), "--save_steps"),
        (lambda run: changed(run, grad_norm=None), "--learning_rate"),
        (lambda run: replace(run, plan=run.plan | SHARDED), "--strategy zero2"),
        (lambda run: replace(run, plan=run.plan | {"warnings": ["--strategy zero1 is faster."]}), "--strategy zero1"),
        (lambda run: replace(run, evaluations=[{"step": n, "eval_loss": n} for n in (1, 2)]), "--load_best_model"),
    ],
)
def test_each_finding_names_its_flag(run, change, flag):
    healthy = changed(History.read(str(run)), step_seconds=1, data_wait_seconds=0)
    assert findings(healthy) == []
    assert [flag in text for text in findings(change(healthy))] == [True]


def test_flops_are_those_that_torch_counts(model_dir):
    lm, ids = plain.load(model_dir()), torch.zeros(1, 50, dtype=torch.long)
    shape = check_model(Config(model=model_dir(), train_type="full"), lm.config, 50, []).shape
    with FlopCounterMode(display=False) as counter:
        lm(ids).logits.sum().backward()
    # The stock attention also computes the pairs that it masks.
    used = Flops.of(shape, full=True, peak=989e12).utilization(50, 50, 50 * 50, device_seconds=2)
    assert used == pytest.approx(counter.get_total_flops() / 2 / 989e12, rel=1e-3)


# In a process of its own, since the clients start threads, and the other tests fork.
TRACK = """
import sys
from rayft import Config
from rayft.loop.events import Metrics
from rayft.report.trackers import Trackers

config = Config(model="m", output_dir=sys.argv[1], report_to=sys.argv[2:])
for launch, steps in enumerate([(1, 2, 3), (3, 4)]):
    trackers = Trackers(config, bool(launch), print)
    for step in steps:
        line = {"step": step, "epoch": 0.1, "loss": step + launch / 2, "grad_norm": None, "lengths": {8: 1}}
        trackers.add(Metrics(line | {"tokens": 8, "step_seconds": 2, "time": 1.7e9 + step + launch}, 0))
    trackers.add(Metrics({"step": step, "eval_loss": 7.0, "time": 1.7e9 + 9}, 0))
    trackers.finished = bool(launch)
    trackers.close()
"""
READ = """
import json, sys
from mlflow import MlflowClient
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

client = MlflowClient(f"sqlite:///{sys.argv[1]}/mlflow.db")
[run] = client.search_runs([client.get_experiment_by_name("rayft").experiment_id])
history = sorted((m.step, m.value) for m in client.get_metric_history(run.info.run_id, "train/loss"))
board = EventAccumulator(f"{sys.argv[1]}/tensorboard").Reload()
scalars = [(event.step, event.value) for event in board.Scalars("train/loss")]
print(json.dumps([run.info.status, run.data.metrics["eval/loss"], run.data.params["lora_rank"], history, scalars]))
"""


def python(code, *words, **variables):
    done = clusters.run([sys.executable, "-c", code, *map(str, words)], os.environ | variables)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_resumed_run_goes_on_in_each_tracker(tmp_path):
    assert "failed" not in python(TRACK, tmp_path, "tensorboard", "wandb", "mlflow")
    status, eval_loss, rank, history, scalars = json.loads(python(READ, tmp_path).splitlines()[-1])
    assert (status, eval_loss, rank) == ("FINISHED", 7, "8")
    assert history == [[1, 1], [2, 2], [3, 3], [3, 3.5], [4, 4.5]]
    assert scalars == [[1, 1], [2, 2], [3, 3.5], [4, 4.5]]
    logs = list(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert {log.name for log in logs} == {
        f"run-{json.loads((tmp_path / 'trackers/wandb.json').read_text())['id']}.wandb"
    }
    assert re.search(rb"train/loss.{1,4}4\.5", b"".join(log.read_bytes() for log in logs), re.S)


def test_a_resume_that_begins_with_an_evaluation_replaces_the_later_steps(tmp_path):
    code = TRACK.replace(
        "    for step in steps:",
        """    if launch:
        trackers.add(Metrics({"step": 2, "eval_loss": 7.0, "time": 1.7e9}, 0))
    for step in steps:""",
    )
    python(code, tmp_path, "tensorboard")
    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [(event.step, event.value) for event in board.Scalars("train/loss")] == [(1, 1), (2, 2), (3, 3.5), (4, 4.5)]


def test_a_new_run_removes_only_its_own_trackers_files(tmp_path):
    own = [tmp_path / "trackers/tensorboard.json", tmp_path / "tensorboard/events.out.tfevents.1"]
    others = [tmp_path / "trackers/notes.txt", tmp_path / "tensorboard/notes.txt"]
    for path in own + others:
        path.parent.mkdir(exist_ok=True)
        path.write_text("{}")
    Trackers(Config(model="m", output_dir=tmp_path), False, print)
    assert [path.exists() for path in own + others] == [False, False, True, True]
    own[1].write_text("of another tool")
    Trackers(Config(model="m", output_dir=tmp_path), False, print)
    assert own[1].exists()


def test_a_tracker_that_fails_is_dropped_and_the_others_go_on(s3, tmp_path):
    told = python(
        TRACK, "s3://bucket/tracked", "mlflow", "tensorboard", MLFLOW_TRACKING_URI="none://", HOME=str(tmp_path)
    )
    assert told.count("mlflow failed") == 2
    assert len(storage.children("s3://bucket/tracked/tensorboard")) == 2


def test_a_missing_tracker_is_told_before_anything_else(monkeypatch, capfd):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert main(["train", "--model", "./absent", "--report_to", "wandb"]) == 2
    assert "pip install '.[wandb]'" in capfd.readouterr().err
    assert Config(model="m", report_to="none").report_to == []


def test_the_settings_page_is_current():
    docs = Path(__file__).parent.parent / "docs"
    made = subprocess.run([sys.executable, docs / "make_settings.py"], capture_output=True, text=True, check=True)
    assert (docs / "settings.md").read_text() == made.stdout, "run: make docs"
