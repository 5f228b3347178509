"""Real Ray processes on loopback, and the real command."""

import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from rayft.cluster.private_head import quiet_environment

BIN = Path(sys.executable).parent


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for(condition, seconds=180, pause=0.2):
    deadline = time.monotonic() + seconds
    while True:
        result = condition()
        if result:
            return result
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(pause)


def end(process):
    """Ends a process that a test started, and its descendants."""
    with suppress(psutil.NoSuchProcess):
        for member in [*psutil.Process(process.pid).children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()


@contextmanager
def head(cpus, jobs=False, pools=None, variables=(), bin=BIN):
    """With `jobs` it takes `ray job submit`. With `pools`, Ray's autoscaler starts nodes as local processes."""
    with tempfile.TemporaryDirectory(prefix="rayft-", dir="/tmp", ignore_cleanup_errors=True) as folder:
        port = free_port()
        dashboard_port = free_port()
        environment = os.environ | quiet_environment(Path(folder))
        environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(16)}
        environment |= {"RAY_TMPDIR": folder, "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0"}
        environment |= {"PATH": f"{bin}:{os.environ['PATH']}", **dict(variables)}

        command = [bin / "python", "-um", "ray.scripts.scripts", "start", "--head", "--block", f"--port={port}"]
        command += [f"--num-cpus={cpus}", f"--include-dashboard={jobs}", "--min-worker-port=0", "--max-worker-port=0"]
        command += [f"--dashboard-port={dashboard_port}", f"--dashboard-agent-listen-port={free_port()}"]
        command += [f"--ray-client-server-port={free_port()}"]
        head_environment = environment
        if pools:
            head_environment = environment | _autoscaling(Path(folder, "autoscaler.yaml"), port, pools)
            command.append(f"--autoscaling-config={folder}/autoscaler.yaml")

        log = Path(folder, "head.log")
        with log.open("w") as file:
            process = subprocess.Popen(
                command, env=head_environment, cwd=folder, start_new_session=True, stdout=file, stderr=file
            )
        try:
            wait_for(lambda: "will now block" in log.read_text() or process.poll() is not None)
            assert process.poll() is None, log.read_text()
            yield environment | {
                "RAY_ADDRESS": f"127.0.0.1:{port}",
                "RAY_API_SERVER_ADDRESS": f"http://127.0.0.1:{dashboard_port}",
            }
        finally:
            end(process)


def _autoscaling(path, port, pools):
    """Writes the settings of Ray's fake node provider, and returns the head's variables for it."""
    head_id = "f" * 51 + "0" * 5
    provider = {"type": "external", "head_node_id": head_id, "gcs_address": f"127.0.0.1:{port}"}
    provider["module"] = "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider"
    switches = ["use_node_id_as_ip", "disable_node_updaters", "disable_launch_config_check", "launch_multiple"]
    types = {"ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0}}
    for name, (resources, most) in pools.items():
        resources = resources | {"object_store_memory": 200 << 20}
        types[name] = {"resources": resources, "node_config": {}, "min_workers": 0, "max_workers": most}
    settings = {"cluster_name": "test", "provider": provider | dict.fromkeys(switches, True), "auth": {}, "docker": {}}
    settings |= {"available_node_types": types, "head_node_type": "ray.head.default", "idle_timeout_minutes": 0.5}
    settings |= {"max_workers": sum(most for _, most in pools.values()), "upscaling_speed": 100}
    settings |= {"file_mounts": {}, "cluster_synced_files": []}
    for name in ("initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray"):
        settings[f"{name}_commands"] = []
    path.write_text(json.dumps(settings))
    identity = dict.fromkeys(["RAY_CLOUD_INSTANCE_ID", "RAY_OVERRIDE_NODE_ID_FOR_TESTING"], head_id)
    return identity | {"RAY_FAKE_CLUSTER": "1", "RAY_enable_autoscaler_v2": "1", "AUTOSCALER_UPDATE_INTERVAL_S": "1"}


def ask_dashboard(environment, path):
    request = urllib.request.Request(environment["RAY_API_SERVER_ADDRESS"] + path)
    request.add_header("Authorization", f"Bearer {environment['RAY_AUTH_TOKEN']}")
    with urllib.request.urlopen(request) as answer:
        return json.load(answer)


def live_nodes(environment):
    """The resources of each, other than the head."""
    nodes = ask_dashboard(environment, "/api/v0/nodes")["data"]["result"]["result"]
    return [node["resources_total"] for node in nodes if node["state"] == "ALIVE" and not node["is_head_node"]]


def ray_job(environment, *words, cwd=None):
    done = run([BIN / "ray", "job", *words], environment, cwd=cwd)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def submit(environment, folder, *words, options=("--working-dir", ".")):
    """Submits `rayft` with these words from `folder`. Returns the job's id."""
    name = secrets.token_hex(4)
    ray_job(environment, "submit", "--no-wait", "--submission-id", name, *options, "--", "rayft", *words, cwd=folder)
    return name


def job_ending(environment, name, meanwhile=lambda: None):
    """Waits for a job. Returns its status, its message and its logs."""

    def ended():
        meanwhile()
        job = ask_dashboard(environment, f"/api/jobs/{name}")
        return job["status"] not in ("PENDING", "RUNNING") and job

    job = wait_for(ended, 600, pause=1)
    return job["status"], job["message"], ask_dashboard(environment, f"/api/jobs/{name}/logs")["logs"]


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
own = {"num_cpus": int(sys.argv[1]), "temp_dir": sys.argv[2] or None, "object_store_memory": 200 << 20}
node = Node(RayParams(**own, **place, **ports), head=False)
print("started", flush=True)
signal.pause()
"""


@contextmanager
def node(environment, cpus, cwd=None, temp_dir=""):
    """One more node for the head that `environment` leads to."""
    with running([sys.executable, "-c", _NODE, str(cpus), temp_dir], environment, stderr=None, cwd=cwd) as process:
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
