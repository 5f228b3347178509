"""The Ray that rayft starts for itself: where it listens, what it is told, and what it leaves behind."""

import json
import os
import signal
import sys
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from ray._common.network_utils import is_localhost, parse_address
from support import clusters, tiny

from rayft import TrainingError
from rayft.cluster.private_head import PrivateHead, loopback_address

QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled://none",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


@pytest.fixture
def settings(model_dir, tmp_path):
    dataset = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.UNEQUAL)
    return {"model": str(model_dir()), "dataset": str(dataset), "global_batch_size": 5}


@contextmanager
def endless_run(settings, folder, workers):
    """The real command on a private Ray, after its first step."""
    home = folder / "home"
    home.mkdir()
    # The address of a head that was killed.
    (folder / "ray").mkdir()
    (folder / "ray/ray_current_cluster").write_text(f"127.0.0.1:{clusters.free_port()}")
    metrics = folder / "out/metrics.jsonl"
    flags = clusters.flags(settings | {"output_dir": folder / "out", "num_workers": workers, "max_steps": 10**6})
    environment = os.environ | {"HOME": str(home), "RAY_TMPDIR": str(folder)}

    with clusters.running([clusters.BIN / "rayft", "train", *flags], environment) as driver:
        clusters.wait_for(lambda: driver.poll() is not None or (metrics.exists() and metrics.stat().st_size), 280)
        assert driver.poll() is None, driver.communicate()
        family = psutil.Process(driver.pid).children(recursive=True)
        raylet = next(member for member in family if member.name() == "raylet")
        yield SimpleNamespace(driver=driver, family=family, head_environment=raylet.environ(), metrics=metrics)
    assert not list(home.glob("*ray*"))


def assert_nothing_is_left(family, folder):
    def is_alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        return False

    clusters.wait_for(lambda: not any(is_alive(member) for member in family), seconds=20)
    assert not Path(folder).exists()


def addresses_of(pids):
    addresses = set()
    for connection in psutil.net_connections():
        if connection.pid in pids:
            addresses |= {end.ip.removeprefix("::ffff:") for end in (connection.laddr, connection.raddr) if end}
    return addresses


@pytest.mark.ray
@pytest.mark.parametrize("number", [signal.SIGTERM, pytest.param(signal.SIGINT, marks=pytest.mark.chaos)])
def test_it_stays_on_loopback_and_a_signal_to_the_process_group_saves_the_run(settings, tmp_path, number):
    with endless_run(settings, tmp_path, workers=2) as run:
        assert addresses_of({run.driver.pid, *(member.pid for member in run.family)}) == {"127.0.0.1"}
        assert run.head_environment.items() >= QUIET.items()
        folder = Path(run.head_environment["HOME"])
        assert (folder / "ray_bootstrap_config.yaml").exists(), "it would ask the cloud metadata addresses"

        os.killpg(run.driver.pid, number)
        _, stderr = run.driver.communicate(timeout=60)
        assert_nothing_is_left(run.family, folder)
    assert run.driver.returncode == 1
    assert stderr.startswith("Interrupted")
    assert "State API" not in run.metrics.with_name("run.log").read_text()
    steps = len(tiny.read_jsonl(run.metrics))
    assert f"The work up to step {steps} is saved. Run the same command to resume." in stderr


@pytest.mark.ray
@pytest.mark.chaos
def test_a_killed_run_leaves_nothing(settings, tmp_path):
    with endless_run(settings, tmp_path, workers=1) as run:
        os.killpg(run.driver.pid, signal.SIGKILL)
        assert_nothing_is_left(run.family, run.head_environment["HOME"])


TRAIN_TWICE = """
import json, os, signal, sys
import psutil, ray
from rayft import Config, train

environment = dict(os.environ)
for name in ("first", "second"):
    result = train(Config(**json.loads(sys.argv[1]), output_dir=name, address="local", max_steps=2))
    assert result.steps == 2
    assert dict(os.environ) == environment, set(os.environ.items()) ^ set(environment.items())
    assert not ray.is_initialized()
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    assert not psutil.Process().children()
"""


@pytest.mark.ray
@pytest.mark.chaos
def test_a_program_that_imported_ray_trains_twice_and_keeps_its_environment(settings, tmp_path):
    done = clusters.run([sys.executable, "-c", TRAIN_TWICE, json.dumps(settings)], os.environ, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("on a private Ray") == 2


# In place of Ray: a head with a worker in another process group. It prints its environment.
STAND_IN = """
import json, os, signal, subprocess
subprocess.Popen(["sleep", "300"], process_group=0)
with open(os.environ["STAND_IN_REPORT"], "w") as report:
    print(json.dumps(dict(os.environ)), file=report)
signal.pause()
"""
DRIVER = """
import signal, sys
from rayft.cluster.private_head import PrivateHead

PrivateHead._command = lambda self: [sys.executable, "-c", sys.argv[1]]
head = PrivateHead()
signal.pause()
"""


def test_the_head_is_told_to_be_quiet_and_does_not_outlive_a_killed_driver(tmp_path):
    """No Ray starts here, so the driver's environment can safely ask for the opposite."""
    report = tmp_path / "environment.json"
    noisy = dict.fromkeys(QUIET, "1") | {"RAY_ADDRESS": "127.0.0.1:9"}
    noisy |= {"RAY_AUTH_MODE": "disabled", "RAY_AUTH_TOKEN": "the user's"}
    environment = os.environ | noisy | {"HOME": str(tmp_path), "STAND_IN_REPORT": str(report)}
    with clusters.running([sys.executable, "-c", DRIVER, STAND_IN], environment) as driver:
        clusters.wait_for(lambda: report.exists() and report.read_text().endswith("\n"), seconds=60)
        told = json.loads(report.read_text())
        assert told.items() >= QUIET.items()
        assert "RAY_ADDRESS" not in told
        assert told["RAY_AUTH_MODE"] == "token"
        assert len(told["RAY_AUTH_TOKEN"]) == 64
        assert Path(told["HOME"], "ray_bootstrap_config.yaml").exists()

        family = psutil.Process(driver.pid).children(recursive=True)
        assert len(family) == 3
        os.killpg(driver.pid, signal.SIGKILL)
        assert_nothing_is_left(family, told["HOME"])


STRAY_CALL = """
from unittest import mock
import pytest, ray
with mock.patch.object(ray, "init", side_effect=SystemExit("a stock Ray would start")):
    with pytest.raises(ray.exceptions.RaySystemError, match="not been started"):
        ray.put(1)
"""


@pytest.mark.parametrize("process", ["of the command", "of the tests"])
def test_a_call_without_a_connection_starts_no_ray(process):
    code, environment = STRAY_CALL, os.environ
    if process == "of the command":
        code = "from rayft.cli import main; main()" + STRAY_CALL
        environment = os.environ | {"RAY_ENABLE_AUTO_CONNECT": "1"}
    done = clusters.run([sys.executable, "-c", code, "--version"], environment)
    assert done.returncode == 0, done.stderr


def test_a_head_that_fails_to_start_is_quoted(monkeypatch):
    monkeypatch.setattr(PrivateHead, "_command", lambda self: [sys.executable, "-c", "exit('no shared memory')"])
    head = PrivateHead()
    with pytest.raises(TrainingError, match=r"did not start.*\nno shared memory"):
        head.wait_for_address()
    head.close()
    assert not head.folder.exists()


def test_ray_does_not_replace_the_head_s_address_by_the_network_s():
    host, _ = parse_address(loopback_address("6379"))
    assert not is_localhost(host)
