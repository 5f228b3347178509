"""Fits a planned job to the cluster: the sums, the room, the nodes, and then each attempt."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import cached_property

from rayft.credentials import Credentials
from rayft.data.feed import FeedOrder
from rayft.data.pipeline import start_bookkeepers
from rayft.data.placement import PoolSize
from rayft.data.startup import Data
from rayft.launch.autoscaler import Resources
from rayft.launch.budget import check_devices, size_pool
from rayft.launch.builds import check_torch_build
from rayft.launch.cluster import Cluster
from rayft.launch.hardware import worker_bundle
from rayft.launch.nodes import Needs, NodeChecks, spread
from rayft.launch.places import Places
from rayft.launch.trainer import Attempt
from rayft.loop.events import Event, Phase
from rayft.loop.worker import Job
from rayft.plan.accelerators import Hardware
from rayft.plan.choice import Plan, dealer_for

# Those whose objects travel between the nodes, or that decide the numbers.
_PACKAGES = ("torch", "transformers", "peft", "tokenizers", "pyarrow", "pydantic")


@dataclass(frozen=True)
class Launcher:
    job: Job
    data: Data
    plan: Plan
    hardware: Hardware
    cluster: Cluster
    # For the tasks of a caller's Dataset.
    reserved_cpus: int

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
        places = held.enter_context(closing(Places([worker_bundle(self.hardware)] * fewest + tokenizers)))
        what = f"{fewest} x {card.name}" + " and a tokenizer" * len(tokenizers)
        yield from places.wait(what, self.cluster, config.wait_minutes)
        yield Phase("checking the nodes")
        yield from self._checks.run(places.group, places.nodes()[:fewest], config.wait_minutes)

    @cached_property
    def _checks(self) -> NodeChecks:
        config, evaluated = self.job.config, self.job.evaluated
        files = [spread({file.location: file.size for file in sample.source.files}) for sample in self.data.samples]
        needs = Needs(
            *(Credentials.here(), _PACKAGES + ("bitsandbytes",) * bool(config.quant_bits)),
            data={location: size for source in files for location, size in source.items()},
            model=config.model,
            revision=config.model_revision,
            output_dir=None if evaluated else config.output_dir,
            start=evaluated.location if evaluated and evaluated.kind != "model" else self.job.checkpoint,
        )
        return NodeChecks(needs, worker_bundle(self.hardware))

    def attempt(self, workers: int) -> Attempt:
        config, data = self.job.config, self.data
        # Tokenizers leave room for the workers that an elastic run may still get.
        pool = self._pool(config.worker_range()[1])
        order = FeedOrder(config, data.train, data.validation, data.vocabulary, data.rules, pool)
        dealer = dealer_for(self.plan, self.job.route.flat, workers)
        return Attempt(self.job, order, dealer, self.hardware, self.cluster)
