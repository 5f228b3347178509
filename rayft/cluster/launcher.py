"""Checks resources, reserves a placement group, checks the nodes and starts the workers."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import cached_property, partial

import ray

from rayft.cluster import compat
from rayft.cluster.attempt import Attempt
from rayft.cluster.budget import check_devices, size_image_pools, size_pool
from rayft.cluster.builds import check_torch_build
from rayft.cluster.connection import Cluster
from rayft.cluster.hardware import worker_bundle
from rayft.cluster.node_access import NodeNeeds, sample_files
from rayft.cluster.nodes import NodeChecks
from rayft.cluster.reservation import Reservation, total_slots
from rayft.cluster.room import PACKAGES, reserve_on_good_nodes
from rayft.credentials import Credentials
from rayft.data.loader import LoaderSpec
from rayft.data.placement import PoolSize
from rayft.data.startup import Data
from rayft.events import Event
from rayft.plan.accelerators import Hardware
from rayft.plan.choice import partitioner_for
from rayft.storage.adapters import is_on_the_hub
from rayft.trainer.job import EvaluationJob, Job, TrainingJob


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
        self.cluster = cluster
        self.worker_bundle = worker_bundle(spec.hardware)
        self._config = spec.job.config
        self._data = spec.data
        self._hardware = spec.hardware
        self._reserved_cpus = spec.reserved_cpus
        self.driver_node = ray.get_runtime_context().get_node_id()
        # The ids of the nodes that are about to be taken away.
        self.leaving_nodes: set[str] = set()

    @property
    def avoided_nodes(self) -> frozenset[str]:
        failed = () if self.cluster.private else self._node_checks.problems
        return frozenset(self.leaving_nodes.union(failed))

    def check(self) -> list[str]:
        """Refuses what the cluster can never give. Returns warnings."""
        accelerator = self._hardware.accelerator
        min_workers, max_workers = self._config.worker_range()
        check_devices(self.cluster, min_workers, self._hardware)
        # On any other cluster, this is one of the checks of each node.
        if self.cluster.private and accelerator.resource == "GPU":
            check_torch_build()
        # A private cluster never grows, so it must have room for the most workers.
        _, warnings = self._size_pool(max_workers if self.cluster.private else min_workers, self.cluster)
        if self.cluster.autoscaler.opaque and accelerator.is_cpu and not self._config.accelerator:
            warnings.append("The cluster has no device now. If its autoscaler has some, name one with --accelerator.")
        return warnings

    def reserve(self, reservations: ExitStack) -> Iterator[Event | None]:
        """Waits until the fewest workers and a tokenizer have room on nodes that pass their checks.

        The room is held until `reservations` is closed.
        """
        if self.cluster.private:
            compat.start_resource_coordinator()
            return
        if self.cluster.autoscaler.grows:
            compat.start_bookkeepers()
        min_workers, _ = self._config.worker_range()
        yield from reserve_on_good_nodes(
            partial(self._wait_for_room, min_workers, reservations),
            cluster=self.cluster,
            checks=self._node_checks,
            bundle=self.worker_bundle,
            workers=min_workers,
            avoided=lambda: self.avoided_nodes,
            minutes=self._config.wait_minutes,
        )

    def _wait_for_room(self, workers: int, reservations: ExitStack) -> Generator[Event | None, None, Reservation]:
        bundles = [self.worker_bundle] * workers
        what = f"{workers} x {self._hardware.accelerator.name}"
        if self._pool_sizes()[0].cpus_each:
            bundles.append({"CPU": 1})
            what += " and a tokenizer"
        reservation = reservations.enter_context(closing(Reservation(bundles, self.avoided_nodes)))
        yield from reservation.wait(what, self.cluster, self._config.wait_minutes)
        return reservation

    def start(self, workers: int) -> Attempt:
        pool, image_pool = self._pool_sizes()
        loader_spec = LoaderSpec(
            config=self._config,
            train=self._data.train if isinstance(self.job, TrainingJob) else None,
            validation=self._data.validation,
            tokenizer_spec=self._data.tokenizer_spec,
            rules=self._data.rules,
            pool=pool,
            image_pool=image_pool,
            check_lease=self.job.check_lease if isinstance(self.job, TrainingJob) else None,
        )
        return Attempt(
            job=self.job,
            loader_spec=loader_spec,
            partitioner=partitioner_for(self.job.config, self.job.plan, self.job.outline.shape, workers),
            hardware=self._hardware,
            cluster=self.cluster,
        )

    def _pool_sizes(self) -> tuple[PoolSize, PoolSize]:
        """The tokenizers and each worker's image actors. They leave room for the workers that a run may still get."""
        _, max_workers = self._config.worker_range()
        cluster = self.cluster.with_current_cpus()
        avoided = self.avoided_nodes
        unusable = total_slots({"CPU": 1}, ()) - total_slots({"CPU": 1}, avoided)
        # A cluster that has lost a node is expected to get it back.
        cpus = max(cluster.cpus - unusable, max_workers + self._reserved_cpus)
        cluster = replace(cluster, cpus=cpus)
        size, _ = self._size_pool(max_workers, cluster)
        on_gpus = not self._hardware.accelerator.is_cpu
        for_images = size_image_pools(cluster, max_workers, on_gpus, size, self._reserved_cpus)
        return replace(size, avoided_nodes=avoided), replace(for_images, avoided_nodes=avoided)

    def _size_pool(self, workers: int, cluster: Cluster) -> tuple[PoolSize, list[str]]:
        return size_pool(
            cluster,
            workers,
            on_gpus=not self._hardware.accelerator.is_cpu,
            asked=self._config.dataset_num_proc,
            reserved=self._reserved_cpus,
        )

    @cached_property
    def _node_checks(self) -> NodeChecks:
        config = self._config
        data_files = {}
        for sample in self._data.samples:
            data_files.update(sample_files({file.location: file.size for file in sample.source.files}))

        output_dir: str | None = config.output_dir
        weights = config.resume_from_checkpoint or ("" if is_on_the_hub(config.adapter) else config.adapter)
        if isinstance(self.job, EvaluationJob):
            output_dir = None
            weights = "" if self.job.model.kind == "model" else self.job.model.location

        needs = NodeNeeds(
            credentials=Credentials.here(),
            data_files=data_files,
            model=config.model,
            revision=config.model_revision or None,
            output_dir=output_dir,
            weights=weights,
            other_model=self.job.other.model.config.model if self.job.other else None,
        )
        packages = (*PACKAGES, "bitsandbytes") if config.needs_bitsandbytes else PACKAGES
        return NodeChecks(needs, packages, self.worker_bundle)
