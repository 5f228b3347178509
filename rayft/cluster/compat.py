"""Every private name of Ray that rayft uses.

A new release of Ray may remove any of them. Each function then does something plainer, which its docstring names.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray

logger = logging.getLogger(__name__)

# Only the head has this resource. If no node has it, the autoscaler's settings count as unreadable.
HEAD = "node:__internal_head__"

_reported: set[str] = set()


@contextmanager
def _if_available(feature: str) -> Iterator[None]:
    """Skips the rest of the block if a name is gone, and logs that once."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        if feature not in _reported:
            _reported.add(feature)
            logger.warning("With Ray %s, rayft cannot %s: %s", ray.__version__, feature, error)


def container_cpus() -> int:
    """The CPUs that a container's quota allows. Fallback: all CPUs of the machine."""
    with _if_available("read the container's CPU quota"):
        from ray._private.utils import get_num_cpus

        return int(get_num_cpus())
    return os.cpu_count() or 1


def local_accelerators(resource: str) -> tuple[int, str | None]:
    """How many GPUs or NPUs Ray would find here, and its label for them. Fallback: torch's count, with no label."""
    with _if_available("detect accelerators as Ray does"):
        from ray._private.accelerators import get_accelerator_manager_for_resource

        manager = get_accelerator_manager_for_resource(resource)
        count = manager.get_current_node_num_accelerators() if manager else 0
        if not count:
            return 0, None
        visible = manager.get_current_process_visible_accelerator_ids()
        if visible is not None:
            count = min(count, len(visible))
        return count, manager.get_current_node_accelerator_type()

    import torch

    devices = getattr(torch, "cuda" if resource == "GPU" else "npu", None)
    return (devices.device_count() if devices else 0), None


def reload_auth_mode() -> None:
    """Makes Ray read RAY_AUTH_MODE again. Fallback: the mode from Ray's import, which in 2.61 is `token`."""
    with _if_available("change the auth mode of this process"):
        from ray._raylet import Config

        Config.initialize("")


def forget_auth_token() -> None:
    """Makes Ray read its token from the environment again. Fallback: the process keeps the first token that it read."""
    with _if_available("change the auth token of this process"):
        from ray._raylet import AuthenticationTokenLoader

        AuthenticationTokenLoader.instance().reset_cache()


def free_resources_per_node() -> dict[str, dict[str, float]]:
    """By node id. Fallback: the cluster's sum as if it were one node, which may promise too many workers."""
    with _if_available("see the free resources of each node"):
        from ray._private.state import available_resources_per_node

        return available_resources_per_node()
    return {"cluster": ray.available_resources()}


def draining_nodes() -> set[str]:
    """The ids of the nodes that are about to be preempted. Fallback: none, so a preemption is an ordinary failure.

    Ray Train's public `get_preemption_info` tells the same, but is a barrier through an actor in every step.
    """
    with _if_available("see which nodes are about to be preempted"):
        from ray._private.state import state

        return set(state.get_draining_nodes())
    return set()


def kuberay_settings(cluster_name: str, namespace: str) -> dict[str, Any] | None:
    """The settings of KubeRay's autoscaler. Fallback: None, so a request that is too large waits and is not refused."""
    with _if_available("read the settings of KubeRay's autoscaler"):
        from ray.autoscaler._private.kuberay.autoscaling_config import AutoscalingConfigProducer

        return AutoscalingConfigProducer(cluster_name, namespace)()
    return None


def start_bookkeepers() -> None:
    """Starts Ray Data's permanent actors on this node.

    They live for ever on the node that first asks for them. Fallback: that is the node of the data's coordinator,
    which an autoscaler can then never remove.
    """
    with _if_available("start Ray Data's statistics actor"):
        from ray.data._internal.stats import get_or_create_stats_actor

        get_or_create_stats_actor()
    with _if_available("start Ray Data's location tracker"):
        from ray.data._internal.execution.node_trackers.actor_location import get_or_create_actor_location_tracker

        get_or_create_actor_location_tracker()


def start_resource_coordinator() -> None:
    """Starts the actor that Ray Train asks for resources. Fallback: its controller does, seconds later."""
    with _if_available("start Ray Train's resource coordinator early"):
        from ray.data._internal.cluster_autoscaler.default_autoscaling_coordinator import (
            get_or_create_autoscaling_coordinator,
        )

        get_or_create_autoscaling_coordinator()


def abort_controller(controller: Any) -> None:
    """Asks Ray Train's controller to end its run, and to give back its placement group and its request for nodes.

    Ray Train offers this only as a handler of Ctrl-C. Fallback: the controller is killed. Its workers die with it,
    and the request expires after three minutes.
    """
    with _if_available("abort a run of Ray Train"):
        controller.abort.remote()
        return
    ray.kill(controller)
