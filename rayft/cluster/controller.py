"""What runs inside Ray Train's controller. It imports no torch, which would take that process seconds."""

from __future__ import annotations

import os
import uuid
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import ray
from ray.train._internal.utils import get_address_and_port
from ray.train.backend import Backend, BackendConfig
from ray.train.v2._internal.execution.callback import ControllerCallback
from ray.train.v2._internal.execution.scaling_policy import FixedScalingPolicy

_LEAVING_SECONDS = 30


class Introduce(ControllerCallback):
    """Hands the driver Ray Train's controller, which alone can end a run that has not failed."""

    def __init__(self, mailbox: Any) -> None:
        self.mailbox = mailbox

    def after_controller_start(self, train_run_context: Any) -> None:
        # Wrapped, or the mailbox would import all of Ray Train to hold it.
        self.mailbox.introduce.remote([ray.put(ray.get_runtime_context().current_actor)])


class NoRequests(FixedScalingPolicy):
    """An autoscaler sees the placement group. A request beside it takes an actor, and keeps nodes up after a kill."""

    def after_controller_start(self, train_run_context: Any) -> None:
        pass

    def _maybe_send_resource_request(self) -> None:
        pass


@dataclass
class Rendezvous(BackendConfig):
    """Stands in for `TorchConfig`, and has the workers call the same functions."""

    backend: str
    timeout_s: int
    # Of a private cluster. Its workers meet in a file there, since torch's TCP store would listen on every interface.
    folder: str | None

    @property
    def backend_cls(self) -> type:
        return _Backend


class _Backend(Backend):
    share_cuda_visible_devices = True

    def on_start(self, worker_group: Any, config: Rendezvous) -> None:
        if config.backend == "hccl":
            for rank, devices in enumerate(shared_npus(worker_group.execute(_own_npus))):
                worker_group.execute_single(rank, _set_variables, {"ASCEND_RT_VISIBLE_DEVICES": devices})
        if not config.folder:
            address, port = worker_group.execute_single(0, get_address_and_port)
            worker_group.execute(_set_variables, {"MASTER_ADDR": address, "MASTER_PORT": str(port)})
        worker_group.execute(_join, config, f"file://{config.folder}/{uuid.uuid4().hex}" if config.folder else "env://")

    def on_shutdown(self, worker_group: Any, config: Rendezvous) -> None:
        with suppress(ray.exceptions.GetTimeoutError):
            ray.get(worker_group.execute_async(_leave, len(worker_group)), timeout=_LEAVING_SECONDS)


def _set_variables(variables: dict[str, str]) -> None:
    os.environ.update(variables)


def _join(config: Rendezvous, url: str) -> None:
    from ray.train.torch.config import _set_torch_distributed_env_vars, _setup_torch_process_group

    _set_torch_distributed_env_vars()
    context = ray.train.get_context()
    _setup_torch_process_group(
        config.backend, context.get_world_rank(), context.get_world_size(), url, config.timeout_s
    )


def _leave(workers: int) -> None:
    from ray.train.torch.config import _shutdown_torch

    _shutdown_torch(destroy_process_group=workers > 1)


def _own_npus() -> tuple[str, list[str]]:
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_accelerator_ids()["NPU"]


def shared_npus(owned: list[tuple[str, list[str]]]) -> list[str]:
    """For each worker, the NPUs of all workers on its node, in rising order. Ray Train does this for GPUs only."""
    by_node: dict[str, list[str]] = defaultdict(list)
    for node, devices in owned:
        by_node[node] += devices
    return [",".join(sorted(by_node[node], key=int)) for node, _ in owned]
