"""The nodes that a cluster's autoscaler may still bring. Ray has no call for that, so its settings are read."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil
import ray
import yaml

Resources = dict[str, float]
HEAD = "node:__internal_head__"
# KubeRay's default limit is 2**31 - 1.
_MOST_NODES = 4096


@dataclass(frozen=True)
class Autoscaler:
    """`nodes` has an entry for each node that a pool may hold. At most `limit` of them run at once."""

    nodes: list[Resources] = field(default_factory=list)
    limit: int = 0
    # It exists, and its settings cannot be read.
    opaque: bool = False

    @property
    def grows(self) -> bool:
        return self.opaque or bool(self.nodes)

    def most(self, resource: str, having: str | None = None) -> int:
        """How much of a resource it can bring. CPUs count only on nodes without devices, which cost far less."""
        nodes = [node for node in self.nodes if not having or having in node]
        nodes = [node for node in nodes if resource != "CPU" or not (node.get("GPU") or node.get("NPU"))]
        return int(sum(sorted((node.get(resource, 0) for node in nodes), reverse=True)[: self.limit]))

    @classmethod
    def of(cls, settings: dict[str, Any]) -> Autoscaler:
        limit = min(settings.get("max_workers", _MOST_NODES), _MOST_NODES)
        nodes = [
            pool["resources"]
            for name, pool in settings["available_node_types"].items()
            if name != settings["head_node_type"] and pool.get("resources")
            for _ in range(min(pool.get("max_workers", limit), limit))
        ]
        return cls(nodes, limit)


def find_autoscaler() -> Autoscaler:
    context = ray.get_runtime_context()
    head = next(node["NodeID"] for node in ray.nodes() if node["Alive"] and HEAD in node["Resources"])
    try:
        if head == context.get_node_id():
            return _on_the_head()
        return ray.get(ray.remote(num_cpus=0, resources={HEAD: 0.001})(_on_the_head).remote(), timeout=60)
    except Exception as error:  # A file of another user's, Kubernetes' API, or a head without rayft.
        print(f"The autoscaler's settings cannot be read: {error!r}")  # To the log.
        return Autoscaler(opaque=True)


def _on_the_head() -> Autoscaler:
    port = ray.get_runtime_context().gcs_address.rpartition(":")[2]
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            words = process.cmdline()
            flags = dict(word.partition("=")[::2] for word in words)
            if "monitor.py" in map(os.path.basename, words) and flags.get("--gcs-address", "").endswith(f":{port}"):
                if not (path := flags.get("--autoscaling-config")):
                    return Autoscaler()
                return Autoscaler.of(yaml.safe_load(Path(process.cwd(), os.path.expanduser(path)).read_text()))
    # No monitor runs here, so the autoscaler is outside: in KubeRay's own container, or a platform's.
    if "RAY_CLUSTER_NAMESPACE" not in os.environ:
        return Autoscaler(opaque=True)
    from ray.autoscaler._private.kuberay.autoscaling_config import AutoscalingConfigProducer

    return Autoscaler.of(
        AutoscalingConfigProducer(os.environ["RAY_CLUSTER_NAME"], os.environ["RAY_CLUSTER_NAMESPACE"])()
    )
