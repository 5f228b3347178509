"""Finds out what the workers will run on: from the cluster, from this machine, or from `accelerator`."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

import psutil
import ray
from ray._private.accelerators import get_accelerator_manager_for_resource

from rayft.cluster.autoscaler import HEAD, Resources
from rayft.cluster.builds import check_torch_build
from rayft.cluster.connection import PROCESSES_PER_CORE, Cluster, cluster_nodes, usable_cores
from rayft.errors import InputError, first_line
from rayft.plan.accelerators import CPU, Hardware, by_name, from_probe, is_label, labelled, matching

LABEL = "accelerator_type:"
_PROBE_SECONDS = 120
Probe = Callable[[str, str | None], tuple[str, int, bool]]


def this_machine() -> list[Resources]:
    """What a Ray started here would detect."""
    node: Resources = {"CPU": PROCESSES_PER_CORE * usable_cores(), "memory": psutil.virtual_memory().total}
    for resource in ("GPU", "NPU"):
        manager = get_accelerator_manager_for_resource(resource)
        if manager and (count := manager.get_current_node_num_accelerators()):
            visible = manager.get_current_process_visible_accelerator_ids()
            node[resource] = count if visible is None else min(count, len(visible))
            node |= {LABEL + label: 1} if (label := manager.get_current_node_accelerator_type()) else {}
    return [node]


def describe_device(resource: str, label: str | None = None) -> tuple[str, int, bool]:
    """The name, the memory and the bf16 support of this process's first device."""
    import torch

    if resource == "NPU":
        import torch_npu

        properties = torch_npu.npu.get_device_properties(0)
        return properties.name, properties.total_memory, torch_npu.npu.is_bf16_supported()
    check_torch_build()
    properties = torch.cuda.get_device_properties(0)
    return properties.name, properties.total_memory, torch.cuda.is_bf16_supported(including_emulation=False)


def probe_in_cluster(resource: str, label: str | None) -> tuple[str, int, bool]:
    resources = ({} if resource == "GPU" else {resource: 1}) | ({LABEL + label: 0.001} if label else {})
    # One call per process, so that the device is let go of.
    task = ray.remote(num_cpus=0, num_gpus=int(resource == "GPU"), resources=resources, max_calls=1)(describe_device)
    try:
        return ray.get(answer := task.remote(resource), timeout=_PROBE_SECONDS)
    except ray.exceptions.GetTimeoutError:
        ray.cancel(answer)
        raise RuntimeError(f"none was free for {_PROBE_SECONDS} seconds") from None


def worker_bundle(hardware: Hardware) -> Resources:
    return {"CPU": 1, hardware.accelerator.resource: 1} | ({LABEL + hardware.label: 0.001} if hardware.label else {})


def _by_device(nodes: Sequence[Resources]) -> dict[tuple[str, str | None], list[Resources]]:
    groups = defaultdict(list)
    for node in nodes:
        if resource := next((name for name in ("GPU", "NPU") if node.get(name)), None):
            label = next((name.removeprefix(LABEL) for name in node if name.startswith(LABEL)), None)
            groups[resource, label].append(node)
    return groups


def hardware_of(cluster: Cluster | None, wanted: str | None) -> Hardware:
    """Without a cluster, what a private Ray on this machine would have."""
    if cluster is None:
        return find_hardware(wanted, this_machine(), describe_device)
    if cluster.folder:
        return find_hardware(wanted, this_machine(), probe_in_cluster)
    return find_hardware(wanted, cluster_nodes(), probe_in_cluster, cluster.autoscaler.nodes)


def find_hardware(
    wanted: str | None, nodes: list[Resources], probe: Probe, coming: Sequence[Resources] = ()
) -> Hardware:
    """`coming` are the nodes that an autoscaler can bring."""
    groups, pools = _by_device(nodes), _by_device(coming)
    if (wanted and matching(wanted) == [CPU]) or not (wanted or groups or pools):
        hosts = [node for node in nodes if node.get("CPU")]
        return Hardware(CPU, host_bytes=sum(map(_memory, hosts)) or psutil.virtual_memory().total)

    cards = matching(wanted) if wanted else []

    def fits(label: str | None) -> bool:
        return not wanted or label == wanted or bool({*labelled(label or "")} & {*cards})

    if not (fitting := [key for key in groups if fits(key[1])]):
        if offered := [key for key in pools if key[1] and fits(key[1])]:
            resource, label = offered[0]
            card = (cards or labelled(label or "") or [by_name(wanted or label or "")])[0]
            per_node = int(pools[resource, label][0][resource])
            return Hardware(card, count=per_node, label=label, per_node=per_node)
        if not wanted:
            raise InputError(
                "The autoscaler's devices have no type, so nothing can be planned for them. Add a resource such as "
                f'"{LABEL}A100": 1 to their node type, or use --accelerator cpu.'
            )
        card = by_name(wanted)
        return Hardware(card, label=next((name for name in card.labels if is_label(wanted, name)), card.labels[0]))
    # Ranks wait for each other in every step, so they all get one kind of device: the one that there is most of.
    resource, label = max(fitting, key=lambda key: (sum(node[key[0]] for node in groups[key]), key[1] or ""))
    chosen = groups[resource, label]
    # A name that only repeats the label does not tell which of the label's cards is there.
    if not wanted or is_label(wanted, label or ""):
        cards = list(dict.fromkeys([*cards, *labelled(label or "")]))
    usable = [int(min(node[resource], node.get("CPU", 0))) for node in chosen]
    idle = int(sum(node[resource] for node in chosen)) - sum(usable)
    lack = f"{idle} x {label or resource} cannot be used: each worker also needs a CPU of its node. See --num-cpus."
    host = int(min(_memory(node) // node[resource] for node in chosen))
    on_the_head = sum(count for count, node in zip(usable, chosen, strict=True) if HEAD in node)
    per_node = max(1, math.gcd(*usable))
    hardware = Hardware(CPU, sum(usable), host, label, (lack,) * bool(idle), on_the_head, per_node)
    if len(cards) == 1:
        return replace(hardware, accelerator=cards[0])
    try:
        return replace(hardware, accelerator=from_probe(label, resource, *probe(resource, label)))
    except Exception as error:  # It ran on another node, under a driver that may raise anything.
        problem = first_line(getattr(error, "cause", error))
        if cards:
            guess = (
                f"Probing the {label} failed ({problem}), so the plan is for the {cards[0].name}. See --accelerator."
            )
            return replace(hardware, accelerator=cards[0], warnings=(*hardware.warnings, guess))
        cure = "Name one like it with --accelerator, or use --accelerator cpu."
        raise InputError(
            f"The {label or resource} is not in rayft's table, and probing it failed: {problem}\n{cure}"
        ) from error


def _memory(node: Resources) -> int:
    return int(node.get("memory", 0) + node.get("object_store_memory", 0))
