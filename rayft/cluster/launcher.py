"""Fits a planned job to the cluster: the sums, the room, the nodes, and then each attempt."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import cached_property

from rayft.cluster.attempt import Attempt
from rayft.cluster.autoscaler import Resources
from rayft.cluster.budget import check_devices, size_pool
from rayft.cluster.builds import check_torch_build
from rayft.cluster.connection import Cluster
from rayft.cluster.hardware import worker_bundle
from rayft.cluster.nodes import Needs, NodeChecks, spread
from rayft.cluster.reservation import Reservation
from rayft.credentials import Credentials
from rayft.data.loader import LoaderSpec
from rayft.data.placement import PoolSize
from rayft.data.pool import start_bookkeepers
from rayft.data.startup import Data
from rayft.events import Event, Phase
from rayft.plan.accelerators import Hardware
from rayft.plan.choice import partitioner_for
from rayft.trainer.job import EvaluationJob, Job, TrainingJob

# Those whose objects travel between the nodes, or that decide the numbers.
_PACKAGES = ("torch", "transformers", "peft", "tokenizers", "pyarrow", "pydantic")


@dataclass(frozen=True, kw_only=True)
class LaunchSpec:
    job: Job
    data: Data
    hardware: Hardware
    # For the tasks of a caller's Dataset.
    reserved_cpus: int = 0


class Launcher:
    def __init__(self, spec: LaunchSpec, cluster: Cluster) -> None:
        self.job = spec.job
        self.data = spec.data
        self.plan = spec.job.plan
        self.hardware = spec.hardware
        self.reserved_cpus = spec.reserved_cpus
        self.cluster = cluster

    def _size_pool(self, workers: int, cluster: Cluster) -> tuple[PoolSize, list[str]]:
        on_devices = not self.hardware.accelerator.is_cpu
        return size_pool(cluster, workers, on_devices, self.job.config.dataset_num_proc, self.reserved_cpus)

    def _pool(self, workers: int) -> PoolSize:
        cluster = self.cluster.counted()
        # A cluster that has lost a node is expected to get it back.
        return self._size_pool(workers, replace(cluster, cpus=max(cluster.cpus, workers + self.reserved_cpus)))[0]

    def check(self) -> list[str]:
        """Refuses what the cluster can never give. Returns warnings."""
        fewest, most = self.job.config.worker_range()
        check_devices(self.cluster, fewest, self.hardware)
        # The nodes of any other cluster get this check with their others.
        if self.cluster.folder and self.hardware.accelerator.resource == "GPU":
            check_torch_build()
        # A private cluster never grows, so it must have room for the most.
        warnings = self._size_pool(most if self.cluster.folder else fewest, self.cluster)[1]
        if self.cluster.autoscaler.opaque and self.hardware.accelerator.is_cpu and not self.job.config.accelerator:
            warnings.append("The cluster has no device now. If its autoscaler has some, name one with --accelerator.")
        return warnings

    def make_room(self, held: ExitStack) -> Iterator[Event | None]:
        """Waits until the fewest workers and a tokenizer have room on nodes that pass their checks."""
        if self.cluster.folder:
            return
        if self.cluster.autoscaler.grows:
            start_bookkeepers()
        config, card = self.job.config, self.hardware.accelerator
        fewest, most = config.worker_range()
        tokenizers: list[Resources] = [{"CPU": 1}] * self._pool(most).cpus_each
        places = held.enter_context(closing(Reservation([worker_bundle(self.hardware)] * fewest + tokenizers)))
        what = f"{fewest} x {card.name}" + " and a tokenizer" * len(tokenizers)
        yield from places.wait(what, self.cluster, config.wait_minutes)
        yield Phase("checking the nodes")
        yield from self._checks.run(places.group, places.nodes()[:fewest], config.wait_minutes)

    @cached_property
    def _checks(self) -> NodeChecks:
        config, evaluated = self.job.config, self.job.model if isinstance(self.job, EvaluationJob) else None
        files = [spread({file.location: file.size for file in sample.source.files}) for sample in self.data.samples]
        needs = Needs(
            *(Credentials.here(), _PACKAGES + ("bitsandbytes",) * bool(config.quant_bits)),
            data={location: size for source in files for location, size in source.items()},
            model=config.model,
            revision=config.model_revision or None,
            output_dir=None if evaluated else config.output_dir,
            start=evaluated.location if evaluated and evaluated.kind != "model" else config.resume_from_checkpoint,
        )
        return NodeChecks(needs, worker_bundle(self.hardware))

    def attempt(self, workers: int) -> Attempt:
        config, data = self.job.config, self.data
        # Tokenizers leave room for the workers that an elastic run may still get.
        pool = self._pool(config.worker_range()[1])
        order = LoaderSpec(
            config,
            data.train if isinstance(self.job, TrainingJob) else None,
            data.validation,
            data.tokenizer_spec,
            data.rules,
            pool,
        )
        partitioner = partitioner_for(self.plan, self.job.outline.capabilities.padding_free, workers)
        return Attempt(self.job, order, partitioner, self.hardware, self.cluster)
