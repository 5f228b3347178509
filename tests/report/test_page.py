"""report.html and its diagnostics."""

import base64
import json
import time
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
    assert diagnose(healthy) == []
    assert [flag in text for text in diagnose(change(healthy))] == [True]
