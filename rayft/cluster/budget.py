"""Shares the cluster's CPUs between workers and tokenizers, so that neither waits for ever for the other's."""

from __future__ import annotations

from dataclasses import replace

from rayft.cluster.connection import PROCESSES_PER_CORE, Cluster
from rayft.cluster.hardware import LABEL
from rayft.data.placement import PoolSize
from rayft.errors import InputError
from rayft.plan.accelerators import Hardware


def check_devices(cluster: Cluster, workers: int, hardware: Hardware) -> None:
    """Refuses more workers than there can ever be devices."""
    card, autoscaler = hardware.accelerator, cluster.autoscaler
    coming = autoscaler.most(card.resource, hardware.label and LABEL + hardware.label)
    if (
        card.is_cpu
        or autoscaler.opaque
        or workers <= (count := max(hardware.count or 0, hardware.on_the_head + coming))
    ):
        return
    sums = " ".join([*hardware.warnings, f"{workers} workers need {workers} x {card.name}, and "])
    if not autoscaler.grows:
        raise InputError(f"{sums}there are {count}. {'Lower --num_workers' if count else 'Leave --accelerator out'}.")
    if count:
        raise InputError(f"{sums}the autoscaler stops at {count}. Lower --num_workers, or raise its max_workers.")
    types = sorted({name.removeprefix(LABEL) for node in autoscaler.nodes for name in node if name.startswith(LABEL)})
    raise InputError(
        f"{sums}none of the autoscaler's node types has the resource {LABEL}{hardware.label}. "
        f"Add one, or choose --accelerator from: {', '.join([*types, 'cpu'])}."
    )


def size_pool(
    cluster: Cluster, workers: int, on_gpus: bool, asked: int | None, reserved: int = 0
) -> tuple[PoolSize, list[str]]:
    """The tokenizer pool that fits beside the workers, and a warning if it is smaller than was asked.

    `reserved` CPUs are left for the tasks of a caller's Dataset.
    """
    if cluster.cores and not on_gpus and workers > (most := PROCESSES_PER_CORE * cluster.cores):
        raise InputError(
            f"{workers} workers are too many for this machine: {cluster.cores} cores x {PROCESSES_PER_CORE} "
            f"processes each is {most}. Lower --num_workers."
        )
    if cluster.autoscaler.opaque and not on_gpus:
        cluster = replace(cluster, cpus=max(cluster.cpus, workers + reserved + (asked or 1)))
    if workers + reserved > cluster.cpus and not on_gpus:
        has = "grows to" if cluster.autoscaler.grows else "has"
        also = f" and {reserved} for the Dataset" if reserved else ""
        raise InputError(
            f"{workers} workers x 1 CPU{also} need {workers + reserved} CPUs, and the cluster {has} {cluster.cpus}. "
            "Lower --num_workers, or add nodes."
        )
    spare = min(max(2, cluster.cores or cluster.cpus), max(0, cluster.cpus - workers - reserved))
    warnings = []
    if asked and asked > max(1, spare):
        room = f"{cluster.cores} cores" if cluster.cores else f"{cluster.cpus} CPUs less {workers} for the workers"
        warnings.append(f"dataset_num_proc is {max(1, spare)}, not {asked}: there are {room}.")
    if not spare:
        # The workers hold every CPU, so one tokenizer shares theirs.
        return PoolSize(1, 1, cpus_each=0), warnings
    if asked:
        return PoolSize(min(asked, spare), min(asked, spare)), warnings
    # One tokenizer is hundreds of times as fast as a worker on CPUs, and several times as fast as any device.
    most = spare if not workers else min(spare, max(2, workers)) if on_gpus else 1
    return PoolSize(1, most), warnings
