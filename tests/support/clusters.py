"""Real Ray processes on loopback, and the real command."""

import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from rayft.launch.cluster import quiet_environment

BIN = Path(sys.executable).parent


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for(condition, seconds=180, pause=0.2):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(pause)
    return result


def end(process):
    """Ends a process that a test started, and its descendants."""
    with suppress(psutil.NoSuchProcess):
        for member in [*psutil.Process(process.pid).children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()


@contextmanager
def head(cpus):
    with tempfile.TemporaryDirectory(prefix="rayft-", dir="/tmp", ignore_cleanup_errors=True) as folder:
        port = free_port()
        environment = os.environ | quiet_environment(Path(folder)) | {"RAY_AUTH_TOKEN": secrets.token_hex(16)}
        environment |= {"RAY_TMPDIR": folder, "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0"}
        command = [BIN / "ray", "start", "--head", "--block", f"--port={port}", f"--num-cpus={cpus}"]
        command += ["--include-dashboard=false", "--min-worker-port=0", "--max-worker-port=0"]
        with open(f"{folder}/head.log", "w") as log:
            process = subprocess.Popen(command, env=environment, stdout=log, stderr=log, start_new_session=True)
        try:
            wait_for(lambda: Path(folder, "ray/ray_current_cluster").exists() or process.poll() is not None)
            assert process.poll() is None, Path(log.name).read_text()
            yield environment | {"RAY_ADDRESS": f"127.0.0.1:{port}"}
        finally:
            end(process)


def flags(settings):
    words = []
    for name, value in settings.items():
        words += [f"--{name}", *map(str, value if isinstance(value, list) else [value])]
    return words


@contextmanager
def running(words, environment=None, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    # A shell starts its background jobs with Ctrl-C ignored, and children inherit that.
    options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    process = subprocess.Popen(words, env=environment, start_new_session=True, **pipes | options)
    try:
        yield process
    finally:
        end(process)


def run(words, environment=None, **options):
    with running(words, environment, **options) as process:
        stdout, stderr = process.communicate(timeout=280)
    return subprocess.CompletedProcess(words, process.returncode, stdout, stderr)


def rayft(*words, environment=None, **settings):
    return run([BIN / "rayft", *words, *flags(settings)], environment)


# As `ray.cluster_utils` adds a node. `ray start` joins no cluster that keeps to loopback.
_NODE = """
import os, signal, sys
from ray._private.node import Node
from ray._private.parameter import RayParams
ports = {"min_worker_port": 0, "max_worker_port": 0, "dashboard_agent_listen_port": 0, "node_manager_port": 0}
place = {"gcs_address": os.environ["RAY_ADDRESS"], "node_ip_address": "127.0.0.1"}
node = Node(RayParams(num_cpus=int(sys.argv[1]), object_store_memory=200 << 20, **place, **ports), head=False)
print("started", flush=True)
signal.pause()
"""


@contextmanager
def node(environment, cpus):
    """One more node for the head that `environment` leads to."""
    with running([sys.executable, "-c", _NODE, str(cpus)], environment, stderr=None) as process:
        assert "started\n" in process.stdout
        yield process


def actors(environment, name):
    """The live processes of an actor class, in the cluster of this environment alone."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if name in "".join(process.cmdline()[:1]) and _cluster_of(process) == environment["RAY_TMPDIR"]:
                found.append(process)
    return found


def _cluster_of(process):
    # Ray's process titles overwrite the environment, so the raylet's counts.
    return next(parent for parent in process.parents() if parent.name() == "raylet").environ()["RAY_TMPDIR"]
