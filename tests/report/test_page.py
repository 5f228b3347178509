"""report.html and its diagnostics."""

import base64
import json
import time
from collections import Counter
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import pytest
from support import ranks, tiny

from rayft.cli import main
from rayft.report.diagnostics import diagnose
from rayft.report.history import History

HOSTILE = "<script>$x^{$ & \x1b"


@pytest.fixture(scope="module")
def run(model_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    dataset = tiny.write_jsonl(folder / f"{HOSTILE}.jsonl", [*tiny.numbered(60), "{broken"])
    settings = {"system": HOSTILE, "split_dataset_ratio": 0.1, "global_batch_size": 8, "save_steps": 2}
    ranks.train(model=model_dir(), dataset=dataset, output_dir=folder / HOSTILE, **settings)
    return folder / HOSTILE


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags = set()
        self.image_sources = []
        self.text = ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "img":
            self.image_sources.append(dict(attributes)["src"])

    def handle_data(self, data):
        self.text += data


def test_the_page_stands_alone_and_users_text_stays_text(run):
    assert main(["report", str(run)]) == 0
    page = Page(run / "report.html")
    prefix = "data:image/svg+xml;base64,"
    assert all(source.startswith(prefix) for source in page.image_sources)
    images = [base64.b64decode(source.removeprefix(prefix)) for source in page.image_sources]
    assert len(images) == 8
    assert all(b"<svg" in image for image in images)
    assert b"broken JSON" in images[-1]
    assert not {"script", "link", "a"} & page.tags
    assert page.text.count("<script>$x^{$ & \\x1b") > 4
    assert "finished" in page.text

    history = History.read(str(run))
    assert sum(sum(line["lengths"].values()) for line in history.steps) == history.total("new_rows") > 50
    assert history.time_breakdown().checkpoints > 0
    assert history.time_breakdown().validation > 0


def copy_unfinished(run, folder, run_json, metrics_length, plan_warnings=()):
    folder.mkdir()
    plan = json.loads((run / "plan.json").read_text())
    (folder / "plan.json").write_text(json.dumps(plan | {"warnings": plan_warnings}))
    (folder / "config.yaml").write_bytes((run / "config.yaml").read_bytes())
    (folder / "run.json").write_text(json.dumps(run_json))
    (folder / "metrics.jsonl").write_text((run / "metrics.jsonl").read_text()[:metrics_length])


def test_live_failed_and_finished_runs_share_a_page_with_their_plans_warnings(run, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    warning = "--strategy zero1 is faster."
    copy_unfinished(run, Path("live"), run_json={}, metrics_length=500, plan_warnings=[warning])
    copy_unfinished(run, Path("failed"), run_json={"failure": "the real cause"}, metrics_length=0)
    Path("live/lease.json").write_text(json.dumps({"renewed": time.time()}))
    assert main(["report", str(run), "live", "failed"]) == 0
    text = Page(tmp_path / "comparison.html").text
    assert all(words in text for words in ("liverunning", "failedfailed", "failed: the real cause", "No step has"))
    assert text.count(warning) == 1
    assert f"live: {warning}\n" in capfd.readouterr().out


def changed(history, **values):
    return replace(history, steps=[line | values for line in history.steps])


@pytest.fixture
def healthy(run):
    return changed(History.read(str(run)), step_seconds=1, data_wait_seconds=0)


SHARDED = {"strategy": "zero3", "backend": "nccl", "num_workers": 4, "device_memory_bytes": 80 << 30}


@pytest.mark.parametrize(
    ("change", "flag"),
    [
        (lambda run: changed(run, step_seconds=2, data_wait_seconds=1), "--dataset_num_proc 2"),
        (lambda run: changed(run, truncated_rows=1), "--max_length 4096"),
        (lambda run: replace(run, rejected=run.rejected + Counter({"too long": 5})), "--max_length 4096"),
        (lambda run: changed(run, save_seconds=60), "--save_steps"),
        (lambda run: changed(run, grad_norm=None), "--learning_rate"),
        (lambda run: replace(run, plan=run.plan | SHARDED), "--strategy zero2"),
        (lambda run: replace(run, evaluations=[{"step": n, "eval_loss": n} for n in (1, 2)]), "--load_best_model"),
    ],
)
def test_each_problem_names_its_flag(healthy, change, flag):
    assert diagnose(healthy) == []
    [problem] = diagnose(change(healthy))
    assert flag in problem


def test_the_plans_warnings_are_not_repeated_as_measurements(healthy):
    warned = replace(healthy, plan=healthy.plan | {"warnings": ["--strategy zero1 is faster."]})
    assert diagnose(warned) == []
