"""Joins a Ray cluster, or starts a private one that stays on this machine."""

from __future__ import annotations

import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from unittest import mock

import ray
from ray._private import ray_constants
from ray._private.services import RAYLET_EXECUTABLE, ConsolePopen
from ray._private.utils import get_num_cpus, read_ray_address
from ray._raylet import AuthenticationTokenLoader

from rayft.cluster import setup_worker
from rayft.cluster.autoscaler import HEAD, Autoscaler, Resources, find_autoscaler
from rayft.errors import InputError, first_line

# Processes may share the cores of a private cluster, or two workers and a tokenizer could never run on two of them.
PROCESSES_PER_CORE = 4


@dataclass(frozen=True)
class Cluster:
    name: str
    cpus: int
    # Of a private cluster: its folder, and the real cores behind its CPUs.
    folder: Path | None = None
    cores: int | None = None
    autoscaler: Autoscaler = field(default_factory=Autoscaler)

    def counted(self) -> Cluster:
        """With the CPUs that it has now, or that its autoscaler can bring if those are more."""
        nodes = cluster_nodes()
        # CPUs that are no part of the pools that `most` counts.
        others = sum(node.get("CPU", 0) for node in nodes if {HEAD, "GPU", "NPU"} & node.keys())
        cpus = max(sum(node.get("CPU", 0) for node in nodes), others + self.autoscaler.most("CPU"))
        return replace(self, cpus=int(cpus))


# The private cluster, while this process has one.
_PRIVATE: list[Cluster] = []


def cluster_nodes() -> list[Resources]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def find_head(address: str | None) -> str | None:
    """The address to join, `local` for a private Ray, or None for the Ray that this process has already."""
    if ray.is_initialized():
        return None
    address = address or os.environ.get("RAY_ADDRESS")
    if address and address != "auto":
        return address
    # A head that was killed leaves its address behind.
    if (head := read_ray_address()) and _answers(head):
        return head
    if address:
        raise InputError("No Ray head runs on this machine. Start one, or leave --address out for a private Ray.")
    return "local"


@contextmanager
def connect(address: str | None) -> Iterator[Cluster]:
    if (head := find_head(address)) is None:
        yield _PRIVATE[0] if _PRIVATE else _describe("the Ray of this process")
        return
    with _private() if head == "local" else _joined(head) as cluster:
        yield cluster


def _describe(name: str, folder: Path | None = None, cores: int | None = None) -> Cluster:
    return Cluster(name, 0, folder, cores, Autoscaler() if folder else find_autoscaler()).counted()


def _answers(address: str) -> bool:
    host, _, port = address.rpartition(":")
    with suppress(OSError, ValueError, OverflowError), socket.create_connection((host.strip("[]"), int(port)), 5):
        return True
    return False


@contextmanager
def _joined(address: str) -> Iterator[Cluster]:
    if "://" in address:
        raise InputError(
            "The address must be the head's HOST:PORT (usually port 6379), seen from a node of the cluster. "
            "From elsewhere, use `ray job submit -- rayft train ...`."
        )
    # Ray itself would go on trying for many minutes.
    if not _answers(address):
        raise InputError(f"No Ray head answers at {address}. Check --address and RAY_ADDRESS, or use --address local.")
    try:
        try:
            ray.init(address, runtime_env=_hub_environment())
        except (ConnectionError, ray.exceptions.AuthenticationError) as error:
            raise InputError(f"Cannot join the Ray cluster at {address}: {first_line(error)}") from error
        yield _describe(f"Ray at {address}")
    finally:
        ray.shutdown()


def _hub_environment() -> dict[str, dict[str, str]]:
    """The driver's token must go to the driver's hub. The hub's client reads these once, as it is imported."""
    job = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")).get("runtime_env", {}).get("env_vars", {})
    names = [name for name in ("HF_ENDPOINT", "HF_HUB_OFFLINE") if name in os.environ and name not in job]
    return {"env_vars": {name: os.environ[name] for name in names}} if names else {}


def quiet_environment(home: Path) -> dict[str, str]:
    """The variables under which a Ray head listens on loopback and calls nothing outside the machine.

    Even with usage statistics off, a head asks the cloud metadata addresses where it runs, unless it finds this file.
    """
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {
        "HOME": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "disabled://none",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "GLOO_SOCKET_IFNAME": socket.if_indextoname(1),
        "NCCL_SOCKET_IFNAME": socket.if_indextoname(1),
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }


@contextmanager
def _private() -> Iterator[Cluster]:
    cores = min(int(get_num_cpus()), usable_cores())
    # The path of a Unix socket has at most 103 bytes, and Ray's own part of it is 70.
    parent = None if len(tempfile.gettempdir()) < 18 else "/tmp"
    with tempfile.TemporaryDirectory(prefix="rayft-", dir=parent, ignore_cleanup_errors=True) as name:
        folder, real_home = Path(name), str(Path.home())
        environment = quiet_environment(folder) | {
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            # Python finds packages installed with `pip --user` through HOME.
            "PYTHONUSERBASE": os.environ.get("PYTHONUSERBASE", os.path.join(real_home, ".local")),
            # Idle workers started ahead would only compete with the real ones.
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
            "RAY_enable_metrics_collection": "0",
            # The stand-in for the dashboard's agent reads this pipe.
            "RAY_enable_pipe_based_agent_to_parent_health_check": "1",
            # The supervisor watches for preemption.
            "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
        }
        # Ray read its loopback variable when it was imported, which may have been long before.
        with mock.patch.dict(os.environ, environment), mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False):
            AuthenticationTokenLoader.instance().reset_cache()
            try:
                with _lean_and_apart():
                    ray.init(
                        "local",
                        num_cpus=(PROCESSES_PER_CORE + 1) * cores,
                        include_dashboard=False,
                        runtime_env={"env_vars": {"HOME": real_home}},
                        _temp_dir=name,
                    )
                os.environ["HOME"] = real_home
                _PRIVATE.append(_describe("a private Ray", folder, cores))
                yield _PRIVATE[0]
            finally:
                _PRIVATE.clear()
                ray.shutdown()
                AuthenticationTokenLoader.instance().reset_cache()


@contextmanager
def _lean_and_apart() -> Iterator[None]:
    started: list[ConsolePopen] = []

    def start(command: list[str], **options: Any) -> ConsolePopen:
        command = command + _without_dashboard_agent() if command[0] == RAYLET_EXECUTABLE else command
        # A signal to the whole process group must not end Ray before the run has saved. Ray still dies with the driver.
        started.append(ConsolePopen(command, **options, start_new_session=sys.platform == "linux"))
        return started[-1]

    with (
        # Told to leave the dashboard out, Ray still starts its process and loads its libraries: seconds of imports.
        mock.patch("ray._private.services.start_api_server", return_value=(None, None)),
        mock.patch("ray._private.utils.get_dashboard_dependency_error", return_value=ImportError()),
        mock.patch("ray._private.node.Node.start_monitor"),
        mock.patch("ray._private.services.ConsolePopen", start),
        mock.patch.object(ray_constants, "SETUP_WORKER_FILENAME", setup_worker.__file__),
    ):
        try:
            yield
        except BaseException:
            # Agents that have not yet reached their raylet would go on trying for a minute.
            for process in started:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
            raise


def _without_dashboard_agent() -> list[str]:
    """Flags for the raylet, which insists on an agent and waits for its ports. This one lives until its input ends."""
    idle = subprocess.list2cmdline([sys.executable, "-S", "-c", "open(0).read()"])
    ports = ("metrics_agent_port", "metrics_export_port", "dashboard_agent_listen_port")
    return [f"--dashboard_agent_command={idle}", *(f"--{port}=-1" for port in ports)]


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
