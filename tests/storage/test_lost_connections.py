"""A run that loses its lease, its terminal or its log, or whose driver lags behind."""

import json
import signal
import sys

import psutil
import pytest
from support import clusters, files, ranks, tiny
from support.clusters import flags

from rayft import storage
from rayft.checkpoint import lease
from rayft.checkpoint.format import checkpoint_folder
from rayft.checkpoint.reading import verify_checkpoint
from rayft.events import Command
from rayft.run.records import Records


@pytest.fixture
def settings(model_dir, tmp_path):
    dataset = tiny.write_jsonl(tmp_path / "rows.jsonl", [*tiny.UNEQUAL, "{broken"])
    settings = {"model": model_dir(), "dataset": dataset, "output_dir": tmp_path / "out"}
    return settings | {"global_batch_size": 4, "learning_rate": 1e-2, "save_steps": 1}


@pytest.mark.parametrize("command", [Command.SAVE, Command.CONTINUE])
@pytest.mark.parametrize("other_lease", [None, b'{\n  "id": "other", "renewed": 1}'])
def test_a_worker_writes_nothing_once_the_lease_is_lost(settings, monkeypatch, other_lease, command):
    """The driver is kept from noticing, as if it were suspended."""
    monkeypatch.setattr(lease.Lease, "check", lambda _: None)
    monkeypatch.setattr(lease.Lease, "_renew", lambda _: None)
    output = settings["output_dir"]

    def losing_the_lease():
        (output / "lease.json").unlink(missing_ok=True)
        if other_lease:
            (output / "lease.json").write_bytes(other_lease)
        return command

    with pytest.raises(lease.LeaseLost):
        ranks.train(**settings | {"save_steps": None}, commands=losing_the_lease)
    assert not [path for path in files.contents(output) if "/" in path]


@pytest.mark.chaos
@pytest.mark.ray
@pytest.mark.timeout(600)
@pytest.mark.parametrize("suspended", ["all processes", "the driver"])
def test_a_suspended_run_does_not_touch_the_run_that_replaced_it(settings, suspended):
    output = settings["output_dir"]
    words = [clusters.BIN / "rayft", "train", *flags(settings | {"max_steps": 1500, "save_steps": 20})]
    with clusters.running([*words, "--address", "local"]) as first:
        clusters.wait_for(lambda: list(output.glob("checkpoints/*/checkpoint.json")))
        driver = psutil.Process(first.pid)
        workers = [
            child
            for child in driver.children(recursive=True)
            if "RayTrainWorker" in child.name() + str(child.cmdline())
        ]
        stopped = [driver, *workers] if suspended == "all processes" else [driver]
        for process in stopped:
            process.suspend()
        ranks.train(**settings, overwrite_output_dir=True, max_steps=2)
        before = files.contents(output)
        for process in reversed(stopped):
            process.resume()
        stderr = first.communicate(timeout=120)[1]
    assert first.returncode == 2 and "another run has" in stderr.lower(), stderr
    after = files.contents(output)
    assert before.items() <= after.items()
    assert suspended == "the driver" or after == before


@pytest.mark.ray
@pytest.mark.chaos
def test_a_closed_terminal_does_not_end_a_run(settings, head):
    words = [clusters.BIN / "rayft", "train", *flags(settings | {"logging_steps": 1})]
    with clusters.running(words, head) as process:
        process.stdout.readline()
        process.stdout.close()
        process.send_signal(signal.SIGHUP)
        assert (process.stderr.read(), process.wait()) == ("", 0)
    assert json.loads((settings["output_dir"] / "run.json").read_text())["result"]["steps"] == 3


def test_a_reader_that_has_gone_causes_no_traceback():
    with clusters.running([sys.executable, "-m", "rayft", "train", "--help"]) as process:
        process.stdout.close()
        assert process.stderr.read() == ""


def test_a_log_that_cannot_be_written_does_not_end_a_run(settings, s3, monkeypatch):
    def refusing_the_log(operation):
        def refusing(*arguments):
            if any(isinstance(location, str) and location.endswith("run.log") for location in arguments):
                raise PermissionError("denied")
            operation(*arguments)

        return refusing

    for name in ("write", "upload"):
        monkeypatch.setattr(storage.operations, name, refusing_the_log(getattr(storage.operations, name)))
    for output in (settings["output_dir"], "s3://bucket/without-a-log"):
        assert len(ranks.train(**settings | {"output_dir": output})) == 3
        assert "run.log" not in storage.children(str(output))


def test_a_driver_that_lags_behind_its_workers_removes_none_of_their_files(settings, monkeypatch):
    add = Records.add
    last_weights = settings["output_dir"] / "checkpoints/step-000003/weights-00000.safetensors"

    def add_late(records, event):
        clusters.wait_for(last_weights.exists, 60, pause=0.01)
        add(records, event)

    monkeypatch.setattr(Records, "add", add_late)
    ranks.train(**settings)
    for step in (1, 2, 3):
        verify_checkpoint(checkpoint_folder(str(settings["output_dir"]), step))
