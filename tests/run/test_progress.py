"""Long work shows how far it is, and a command's output arrives or the command says why not."""

import io
import json
import os
import sys
from contextlib import closing, nullcontext

import pytest
from support import tiny

from rayft.cli import main
from rayft.data.rejects import RowStats
from rayft.data.tokenization import Encoder
from rayft.report.console import Console
from rayft.storage.retries import announce

needs_a_full_disk = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")


@pytest.fixture
def settings(model_dir, tmp_path):
    return {"model": model_dir(), "dataset": tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.numbered(5))}


def test_prepare_shows_how_much_is_done(command, settings, tmp_path, monkeypatch):
    monkeypatch.setattr("rayft.report.console._SECONDS_BETWEEN_LINES", 0)
    assert "100%  5 rows tokenized" in command("prepare", **settings, output_dir=tmp_path / "prepared")


def test_a_wait_after_the_result_is_still_shown():
    stream = io.StringIO()
    with closing(Console(stream)) as console:
        console.show_result(RowStats(), RowStats(), 1, None, "loss", "run/model", None)
        announce("Waiting for the hub")
    assert stream.getvalue().endswith("Waiting for the hub\n")


def test_a_bad_row_closes_the_tokenizer_pool(command, settings, tmp_path, monkeypatch):
    closed = []

    class Pool:
        def __init__(self, spec, rules, size):
            self.map = Encoder(spec, rules).map

        def close(self):
            closed.append(self)

    monkeypatch.setattr("rayft.cluster.connection.connect", nullcontext)
    monkeypatch.setattr("rayft.cluster.budget.size_pool", lambda *_, **__: (None, []))
    monkeypatch.setattr("rayft.data.pool.TokenizerPool", Pool)
    settings["dataset"] = tiny.write_jsonl(tmp_path / "bad.jsonl", [*tiny.numbered(5), "{broken"])
    assert "broken JSON" in command("inspect", "--strict", **settings, dataset_num_proc=2, status=2)
    assert len(closed) == 1


def test_a_dump_goes_to_the_standard_output(command, settings):
    lines = command("inspect", **settings, dump="/dev/stdout").splitlines()
    assert [json.loads(line)["line"] for line in lines if line.startswith("{")] == [1, 2, 3, 4, 5]


def test_a_dump_on_a_store_is_refused(command, settings):
    assert "takes a local file" in command("inspect", **settings, dump="s3://bucket/dump.jsonl", status=2)


@needs_a_full_disk
def test_a_dump_on_a_full_disk_is_told(command, settings):
    assert "Cannot write /dev/full: No space" in command("inspect", **settings, dump="/dev/full", status=2)


@needs_a_full_disk
def test_a_recipe_that_is_lost_is_no_success(capfd, monkeypatch):
    with open("/dev/full", "wb", buffering=0) as disk, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", io.TextIOWrapper(disk))
        assert main(["convert", "--model", "m"]) == 1
    assert "Make room" in capfd.readouterr().err
