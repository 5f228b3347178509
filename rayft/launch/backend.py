"""How the workers' process group is set up, where Ray Train's own way will not do."""

from __future__ import annotations

import os
import uuid
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import ray
from ray.train.torch import TorchConfig
from ray.train.torch import config as torch_backend


@dataclass
class Rendezvous(TorchConfig):
    # Of a private cluster. Its workers meet in a file there, since torch's TCP store would listen on every interface.
    folder: str | None = None

    @property
    def backend_cls(self) -> type:
        return _Backend


class _Backend(torch_backend._TorchBackend):
    def on_start(self, worker_group: Any, config: Rendezvous) -> None:
        if config.backend == "hccl":
            for rank, devices in enumerate(shared_npus(worker_group.execute(_own_npus))):
                worker_group.execute_single(rank, _show_npus, devices)
        if not config.folder:
            super().on_start(worker_group, config)
            return
        worker_group.execute(torch_backend._set_torch_distributed_env_vars)
        url, ranks = f"file://{config.folder}/{uuid.uuid4().hex}", len(worker_group)
        join = torch_backend._setup_torch_process_group
        calls = [
            worker_group.execute_single_async(rank, join, config.backend, rank, ranks, url, config.timeout_s)
            for rank in range(ranks)
        ]
        ray.get(calls)


def _own_npus() -> tuple[str, list[str]]:
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_accelerator_ids()["NPU"]


def shared_npus(owned: list[tuple[str, list[str]]]) -> list[str]:
    """For each worker, the NPUs of all workers on its node, in rising order. Ray Train does this for GPUs only."""
    by_node: dict[str, list[str]] = defaultdict(list)
    for node, devices in owned:
        by_node[node] += devices
    return [",".join(sorted(by_node[node], key=int)) for node, _ in owned]


def _show_npus(devices: str) -> None:
    os.environ["ASCEND_RT_VISIBLE_DEVICES"] = devices
