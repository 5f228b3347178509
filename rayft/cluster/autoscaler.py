"""The nodes that a cluster's autoscaler may still bring. Ray has no call for that, so its settings are read."""

from __future__ import annotations

import logging
import os
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil
import ray
import yaml

from rayft.cluster import compat

logger = logging.getLogger(__name__)

Resources = dict[str, float]
DEVICE_RESOURCES = ("GPU", "NPU")
# Asking for this much of a marker resource picks a node, and leaves room for others who do the same.
MARKER_AMOUNT = 0.001

# KubeRay's default limit is 2**31 - 1.
_MAX_NODES = 4096
_READ_TIMEOUT_SECONDS = 60


def device_resource(resources: Resources) -> str | None:
    """`GPU` or `NPU`, if a node or a bundle has one of them."""
    for name in DEVICE_RESOURCES:
        if resources.get(name):
            return name
    return None


def has_devices(resources: Resources) -> bool:
    return device_resource(resources) is not None


@dataclass(frozen=True)
class Autoscaler:
    """`nodes` has an entry for each node that a pool may hold. At most `limit` of them run at once."""

    nodes: list[Resources] = field(default_factory=list)
    limit: int = 0
    # There is an autoscaler, but its settings cannot be read.
    opaque: bool = False

    @property
    def grows(self) -> bool:
        return self.opaque or bool(self.nodes)

    def capacity(self, resource: str, having: str | None = None) -> int:
        """How much of a resource it can bring, on nodes that also have the resource `having`."""
        nodes = self.nodes
        if having:
            nodes = [node for node in nodes if having in node]
        if resource == "CPU":
            # Nodes with devices cost too much to be started for their CPUs.
            nodes = [node for node in nodes if not has_devices(node)]
        largest_first = sorted((node.get(resource, 0) for node in nodes), reverse=True)
        return int(sum(largest_first[: self.limit]))

    @classmethod
    def from_settings(cls, settings: dict[str, Any]) -> Autoscaler:
        limit = min(settings.get("max_workers", _MAX_NODES), _MAX_NODES)
        nodes = []
        for name, pool in settings["available_node_types"].items():
            if name != settings["head_node_type"] and pool.get("resources"):
                pool_size = min(pool.get("max_workers", limit), limit)
                nodes += [pool["resources"]] * pool_size
        return cls(nodes=nodes, limit=limit)


def find_autoscaler() -> Autoscaler:
    heads = [node["NodeID"] for node in ray.nodes() if node["Alive"] and compat.HEAD in node["Resources"]]
    if not heads:
        return Autoscaler(opaque=True)
    try:
        if ray.get_runtime_context().get_node_id() in heads:
            return _read_on_head()
        task = ray.remote(num_cpus=0, resources={compat.HEAD: MARKER_AMOUNT})(_read_on_head)
        return ray.get(task.remote(), timeout=_READ_TIMEOUT_SECONDS)
    except Exception as error:  # A file of another user, Kubernetes' API, or a head without rayft.
        logger.warning("The autoscaler's settings cannot be read: %r", error)
        return Autoscaler(opaque=True)


def _read_on_head() -> Autoscaler:
    """The autoscaler runs in Ray's monitor process, whose command line names the file with its settings."""
    gcs_port = ray.get_runtime_context().gcs_address.rpartition(":")[2]
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            flags = _monitor_flags(process)
            if not flags.get("--gcs-address", "").endswith(f":{gcs_port}"):
                continue
            location = flags.get("--autoscaling-config")
            if not location:
                return Autoscaler()
            path = Path(process.cwd(), os.path.expanduser(location))
            return Autoscaler.from_settings(yaml.safe_load(path.read_text()))

    # No monitor runs here, so the autoscaler is outside: in KubeRay's own container, or a platform's.
    if "RAY_CLUSTER_NAMESPACE" in os.environ:
        settings = compat.kuberay_settings(os.environ["RAY_CLUSTER_NAME"], os.environ["RAY_CLUSTER_NAMESPACE"])
        if settings:
            return Autoscaler.from_settings(settings)
    return Autoscaler(opaque=True)


def _monitor_flags(process: psutil.Process) -> dict[str, str]:
    """Empty for any process that is not a Ray monitor."""
    words = process.cmdline()
    if not any(os.path.basename(word) == "monitor.py" for word in words):
        return {}
    flags = {}
    for word in words:
        name, _, value = word.partition("=")
        flags[name] = value
    return flags
