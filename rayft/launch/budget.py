"""Shares the cluster's CPUs between workers and tokenizers, so that neither waits for ever for the other's."""

from __future__ import annotations

from rayft.data.pipeline import PoolSize
from rayft.errors import InputError
from rayft.launch.cluster import PROCESSES_PER_CORE, Cluster
from rayft.plan.accelerators import Hardware


def check_devices(cluster: Cluster, workers: int, hardware: Hardware, named: bool) -> list[str]:
    """Refuses more workers than there are devices. A cluster may still bring up those that were asked for by name."""
    card, count = hardware.accelerator, hardware.count or 0
    if card.is_cpu or workers <= count:
        return []
    sums = f"{workers} workers need {workers} x {card.name}, and there are {count}."
    if named and not cluster.folder:
        return [f"{sums} The run waits for nodes labelled {hardware.label}, which only an autoscaler will bring."]
    raise InputError(f"{sums} {'Lower --num_workers' if count else 'Leave --accelerator out'}.")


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
    if workers + reserved > cluster.cpus and not on_gpus:
        also = f" and {reserved} for the Dataset" if reserved else ""
        raise InputError(
            f"{workers} workers x 1 CPU{also} need {workers + reserved} CPUs, and the cluster has {cluster.cpus}. "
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
    # One tokenizer is hundreds of times as fast as a worker on CPUs.
    return PoolSize(1, 1 if workers and not on_gpus else spare), warnings
