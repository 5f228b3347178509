"""Checks that the workers can fit the cluster, and divides its CPUs between workers and tokenizers.

Without this, each of the two could wait for ever for CPUs that the other holds.
"""

from __future__ import annotations

from rayft.cluster.connection import Cluster
from rayft.cluster.hardware import LABEL_PREFIX, accelerator_label
from rayft.cluster.private_head import PROCESSES_PER_CORE
from rayft.data.placement import ONE_SHARING_A_CPU, PoolSize
from rayft.errors import InputError
from rayft.plan.accelerators import Hardware

_MOST_IMAGE_ACTORS = 16


def check_devices(cluster: Cluster, workers: int, hardware: Hardware) -> None:
    """Refuses more workers than there can ever be devices."""
    accelerator = hardware.accelerator
    autoscaler = cluster.autoscaler
    if accelerator.is_cpu or autoscaler.opaque:
        return
    label_resource = LABEL_PREFIX + hardware.label if hardware.label else None
    after_scaling = hardware.on_the_head + autoscaler.capacity(accelerator.resource, having=label_resource)
    devices = max(hardware.count or 0, after_scaling)
    if workers <= devices:
        return

    need = " ".join([*hardware.warnings, f"{workers} workers need {workers} x {accelerator.name}"])
    if not autoscaler.grows:
        fix = "Lower --num_workers" if devices else "Leave --accelerator out"
        raise InputError(f"{need}, and there are {devices}. {fix}.")
    if devices:
        raise InputError(
            f"{need}, and the autoscaler stops at {devices}. Lower --num_workers, or raise its max_workers."
        )
    labels = sorted(filter(None, {accelerator_label(node) for node in autoscaler.nodes}))
    raise InputError(
        f"{need}, and none of the autoscaler's node types has the resource {label_resource}. "
        f"Add one, or choose --accelerator from: {', '.join([*labels, 'cpu'])}."
    )


def size_pool(
    cluster: Cluster, workers: int, on_gpus: bool, asked: int | None, reserved: int = 0
) -> tuple[PoolSize, list[str]]:
    """The tokenizer pool that fits beside the workers, and a warning if it is smaller than was asked.

    `reserved` CPUs are left for the tasks of a caller's Dataset.
    """
    cpus = cluster.cpus
    if not on_gpus:
        if cluster.autoscaler.opaque:
            # Its limit is unknown, so it is trusted to bring what is needed.
            cpus = max(cpus, workers + reserved + (asked or 1))
        _check_cpu_workers(cluster, cpus, workers, reserved)

    unused = max(0, cpus - workers - reserved)
    spare = min(unused, max(2, cluster.cores or cpus))
    allowed = max(1, spare)
    warnings = []
    if asked and asked > allowed:
        room = f"{cluster.cores} cores" if cluster.cores else f"{cpus} CPUs less {workers} for the workers"
        warnings.append(f"dataset_num_proc is {allowed}, not {asked}: there are {room}.")

    if not spare:
        # The workers hold every CPU, so one tokenizer shares theirs.
        return ONE_SHARING_A_CPU, warnings
    if asked:
        size = min(asked, spare)
        return PoolSize(size, size), warnings
    return PoolSize(1, _useful_tokenizers(workers, on_gpus, spare)), warnings


def size_image_pools(cluster: Cluster, workers: int, on_gpus: bool, tokenizers: PoolSize, reserved: int) -> PoolSize:
    """Each worker's, from the CPUs that the tokenizers leave. A worker on CPUs is far slower than its one actor."""
    spare_each = (cluster.cpus - workers - reserved - tokenizers.most) // workers
    if spare_each < 1:
        return ONE_SHARING_A_CPU
    return PoolSize(1, min(spare_each, _MOST_IMAGE_ACTORS) if on_gpus else 1)


def _check_cpu_workers(cluster: Cluster, cpus: int, workers: int, reserved: int) -> None:
    if cluster.cores and workers > PROCESSES_PER_CORE * cluster.cores:
        raise InputError(
            f"{workers} workers are too many for this machine: {cluster.cores} cores x {PROCESSES_PER_CORE} "
            f"processes each is {PROCESSES_PER_CORE * cluster.cores}. Lower --num_workers."
        )
    if workers + reserved > cpus:
        has = "grows to" if cluster.autoscaler.grows else "has"
        also = f" and {reserved} for the Dataset" if reserved else ""
        raise InputError(
            f"{workers} workers x 1 CPU{also} need {workers + reserved} CPUs, and the cluster {has} {cpus}. "
            "Lower --num_workers, or add nodes."
        )


def _useful_tokenizers(workers: int, on_gpus: bool, spare_cpus: int) -> int:
    """One tokenizer is hundreds of times as fast as a worker on CPUs, and several times as fast as any device."""
    if not workers:
        return spare_cpus
    if on_gpus:
        return min(spare_cpus, max(2, workers))
    return 1
