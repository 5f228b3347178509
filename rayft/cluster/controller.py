"""rayft's backend for Ray Train, which sets up torch's process group on the workers.

It takes the place of `TorchConfig`, for three reasons. That one makes Ray Train's controller import torch, which takes
seconds. Its TCP store listens on every network interface. And it does not share a node's NPUs among the workers.
"""

from __future__ import annotations

import os
import uuid
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import ray
import ray.train
from ray.train.backend import Backend, BackendConfig

from rayft.cluster.environment import free_port, interface_with, paused_garbage_collection

_SHUTDOWN_TIMEOUT_SECONDS = 30


class ControllerFinder:
    """Sends the mailbox a handle of Ray Train's controller, so that the driver can end a run that has not failed.

    Ray Train calls a backend only when the workers are up, which may be never. But the controller unpickles its
    configuration as it starts. So this object does its work while it is unpickled, and becomes None.
    """

    def __init__(self, mailbox: Any) -> None:
        self._mailbox = mailbox
        self._driver_id = ray.get_runtime_context().get_worker_id()

    def __reduce__(self) -> tuple[Any, ...]:
        return _register_controller, (self._mailbox, self._driver_id)


def _register_controller(mailbox: Any, driver_id: str) -> None:
    context = ray.get_runtime_context()
    # The driver may be an actor too, and may copy the configuration.
    if context.get_worker_id() != driver_id:
        mailbox.register_controller.remote([ray.put(context.current_actor)])


@dataclass(kw_only=True)
class ProcessGroupConfig(BackendConfig):
    # gloo, nccl or hccl.
    backend: str
    timeout: timedelta
    # The workers of a private cluster meet through a file in this folder. Others meet through a TCP store.
    rendezvous_folder: Path | None
    controller_finder: ControllerFinder | None
    mailbox: Any

    @property
    def backend_cls(self) -> type:
        return ProcessGroupBackend


class ProcessGroupBackend(Backend):
    """Its methods run in the controller. The functions that they pass to `execute` run on the workers."""

    share_cuda_visible_devices = True

    def on_start(self, worker_group: Any, config: ProcessGroupConfig) -> None:
        worker_group.execute_single(0, _register_placement_group, config.mailbox)
        if config.backend == "hccl":
            for rank, devices in enumerate(shared_npus(worker_group.execute(_own_npus))):
                worker_group.execute_single(rank, _set_variables, {"ASCEND_RT_VISIBLE_DEVICES": devices})
        if config.rendezvous_folder:
            init_method = f"file://{config.rendezvous_folder}/{uuid.uuid4().hex}"
        else:
            init_method = "env://"
            worker_group.execute(_set_variables, worker_group.execute_single(0, _master_variables))
        worker_group.execute(_init_process_group, config.backend, init_method, config.timeout)

    def on_shutdown(self, worker_group: Any, config: ProcessGroupConfig) -> None:
        if len(worker_group) > 1:
            with suppress(ray.exceptions.GetTimeoutError):
                ray.get(worker_group.execute_async(_destroy_process_group), timeout=_SHUTDOWN_TIMEOUT_SECONDS)


def _register_placement_group(mailbox: Any) -> None:
    # Not waited for: after an error here, Ray Train would start the workers again and again.
    mailbox.register_placement_group.remote(ray.util.get_current_placement_group())


def _set_variables(variables: dict[str, str]) -> None:
    os.environ.update(variables)


def _master_variables() -> dict[str, str]:
    address = ray.util.get_node_ip_address()
    return {"MASTER_ADDR": address, "MASTER_PORT": str(free_port(address))}


def _init_process_group(backend: str, init_method: str, timeout: timedelta) -> None:
    context = ray.train.get_context()
    # The variables that torchrun sets. DeepSpeed reads them.
    os.environ.update(
        RANK=str(context.get_world_rank()),
        WORLD_SIZE=str(context.get_world_size()),
        LOCAL_RANK=str(context.get_local_rank()),
        LOCAL_WORLD_SIZE=str(context.get_local_world_size()),
        NODE_RANK=str(context.get_node_rank()),
    )
    # gloo would go by the host's name, which often stands for a loopback address.
    interface = interface_with(ray.util.get_node_ip_address())
    if interface:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    if backend == "nccl" and "TORCH_NCCL_BLOCKING_WAIT" not in os.environ:
        # A collective that times out then fails, and does not hang.
        os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")

    with paused_garbage_collection():
        import torch.distributed as dist
        from ray.train.torch import get_device

        if backend == "hccl":
            import torch_npu  # noqa: F401 (it registers the backend)

    os.environ["ACCELERATE_TORCH_DEVICE"] = str(get_device())
    dist.init_process_group(
        backend=backend,
        init_method=init_method,
        rank=context.get_world_rank(),
        world_size=context.get_world_size(),
        timeout=timeout,
    )


def _destroy_process_group() -> None:
    import torch.distributed as dist

    if dist.is_initialized():
        dist.destroy_process_group()


def _own_npus() -> tuple[str, list[str]]:
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_accelerator_ids()["NPU"]


def shared_npus(owned: list[tuple[str, list[str]]]) -> list[str]:
    """For each worker, the NPUs of all workers on its node, in rising order. `owned` has each one's node and NPUs."""
    by_node: dict[str, list[str]] = defaultdict(list)
    for node_id, devices in owned:
        by_node[node_id] += devices
    return [",".join(sorted(by_node[node_id], key=int)) for node_id, _ in owned]
