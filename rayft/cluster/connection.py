"""Connects the driver to Ray: to a cluster that exists, or to a private one on this machine."""

from __future__ import annotations

import json
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import ray

from rayft.cluster import compat
from rayft.cluster.autoscaler import Autoscaler, Resources, find_autoscaler, has_devices
from rayft.cluster.environment import restored_sigterm_handler, temporary_environment
from rayft.cluster.private_head import ADDRESS_FILE, PrivateHead, loopback_address
from rayft.errors import InputError, first_line

_ANSWER_TIMEOUT_SECONDS = 5


@dataclass(frozen=True)
class Cluster:
    name: str
    cpus: int
    # Only a private cluster has these: its folder, and the real cores behind its CPUs.
    folder: Path | None = None
    cores: int | None = None
    autoscaler: Autoscaler = field(default_factory=Autoscaler)

    @property
    def private(self) -> bool:
        return self.folder is not None

    def with_current_cpus(self) -> Cluster:
        """With the CPUs that it has now, or that its autoscaler can bring if those are more."""
        nodes = cluster_nodes()
        current = sum(node.get("CPU", 0) for node in nodes)
        # `capacity` counts neither the head nor the nodes with devices.
        outside_cpu_pools = sum(node.get("CPU", 0) for node in nodes if compat.HEAD in node or has_devices(node))
        possible = outside_cpu_pools + self.autoscaler.capacity("CPU")
        return replace(self, cpus=int(max(current, possible)))


@dataclass(frozen=True)
class SharedCluster:
    """What another driver on this node needs to use the cluster as this one does. It also needs this environment."""

    cluster: Cluster
    address: str

    @classmethod
    def of(cls, cluster: Cluster) -> SharedCluster:
        address = ray.get_runtime_context().gcs_address
        return cls(cluster, loopback_address(address.rpartition(":")[2]) if cluster.private else address)

    @contextmanager
    def joined(self) -> Iterator[None]:
        """Meanwhile, `connect` gives this cluster."""
        with _join_own_head(self.address, self.cluster) if self.cluster.private else _join(self.address):
            yield


@dataclass
class _PrivateRay:
    """What this process has of a private Ray at the moment."""

    head: PrivateHead | None = None
    # Set while the driver is connected.
    cluster: Cluster | None = None


_current = _PrivateRay()


def cluster_nodes() -> list[Resources]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def find_head(address: str | None) -> str | None:
    """The address to join, `local` for a private Ray, or None for the Ray that this process is connected to."""
    if ray.is_initialized():
        return None
    address = address or os.environ.get("RAY_ADDRESS")
    if address and address != "auto":
        return address
    # A head that was killed leaves its address behind.
    last_address = _last_started_head()
    if last_address and _answers(last_address):
        return last_address
    if address:
        raise InputError("No Ray head runs on this machine. Start one, or leave --address out for a private Ray.")
    return "local"


@contextmanager
def connect(address: str | None) -> Iterator[Cluster]:
    head = find_head(address)
    if head is None:
        yield _current.cluster or _describe("the Ray of this process")
    elif head == "local":
        with restored_sigterm_handler(), running_head() as started, _connect_to_own_head(started) as cluster:
            yield cluster
    else:
        with restored_sigterm_handler(), _join(head) as cluster:
            yield cluster


@contextmanager
def running_head() -> Iterator[PrivateHead]:
    """Starts a private head, unless this process has one already. It does not wait for the head to be ready."""
    if _current.head:
        yield _current.head
        return
    with closing(PrivateHead()) as head:
        _current.head = head
        try:
            yield head
        finally:
            _current.head = None


@contextmanager
def _connect_to_own_head(head: PrivateHead) -> Iterator[Cluster]:
    address = head.wait_for_address()
    with ExitStack() as stack:
        # The program may use another cluster, with another token, before this one and after it.
        stack.callback(compat.reload_auth_mode)
        stack.enter_context(temporary_environment(head.driver_variables()))
        compat.reload_auth_mode()
        compat.forget_auth_token()
        # While the token is still set: a last thread of Ray's that finds no token would abort the process.
        stack.callback(compat.forget_auth_token)

        cluster = Cluster(name="a private Ray", cpus=0, folder=head.folder, cores=head.cores)
        yield stack.enter_context(_join_own_head(address, cluster))


@contextmanager
def _join_own_head(address: str, cluster: Cluster) -> Iterator[Cluster]:
    variables = {
        # The head has a HOME of its own, but the workers need the user's caches.
        "HOME": str(Path.home()),
        # Ray Train asks for the cluster's state, and would otherwise ask any head that it finds on this machine.
        "RAY_ADDRESS": address,
    }
    try:
        ray.init(address, runtime_env={"env_vars": variables})
        _current.cluster = cluster.with_current_cpus()
        yield _current.cluster
    finally:
        _current.cluster = None
        ray.shutdown()


@contextmanager
def _join(address: str) -> Iterator[Cluster]:
    if "://" in address:
        raise InputError(
            "The address must be the head's HOST:PORT (usually port 6379), seen from a node of the cluster. "
            "From elsewhere, use `ray job submit -- rayft train ...`."
        )
    # Ray itself would keep trying for many minutes.
    if not _answers(address):
        raise InputError(f"No Ray head answers at {address}. Check --address and RAY_ADDRESS, or use --address local.")
    try:
        try:
            ray.init(address, runtime_env=_hub_environment())
        except (ConnectionError, ray.exceptions.AuthenticationError) as error:
            cure = "Run this on a node of the cluster. If that needs a token, set RAY_AUTH_MODE and RAY_AUTH_TOKEN."
            raise InputError(f"Cannot join the Ray cluster at {address}: {first_line(error)}\n{cure}") from error
        yield _describe(f"Ray at {address}")
    finally:
        ray.shutdown()


def _describe(name: str) -> Cluster:
    return Cluster(name=name, cpus=0, autoscaler=find_autoscaler()).with_current_cpus()


def _last_started_head() -> str | None:
    """The address that the last `ray start` on this machine has left in Ray's default folder."""
    system_folder = os.environ.get("TMPDIR", "/tmp") if sys.platform == "linux" else "/tmp"
    path = Path(os.environ.get("RAY_TMPDIR", system_folder), "ray", ADDRESS_FILE)
    try:
        return path.read_text().strip()
    except OSError:
        return None


def _answers(address: str) -> bool:
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _ANSWER_TIMEOUT_SECONDS).close()
    except (OSError, ValueError, OverflowError):
        return False
    return True


def _hub_environment() -> dict[str, dict[str, str]]:
    """The driver's token must go to the driver's hub. The hub's client reads these once, as it is imported."""
    job_config = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}"))
    # Ray refuses a variable that both the job and `ray.init` set.
    set_by_job = job_config.get("runtime_env", {}).get("env_vars", {})
    variables = {}
    for name in ("HF_ENDPOINT", "HF_HUB_OFFLINE"):
        if name in os.environ and name not in set_by_job:
            variables[name] = os.environ[name]
    return {"env_vars": variables} if variables else {}
