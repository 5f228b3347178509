"""Replicas of a model as Ray Data actors. They get token ids and return token ids, in small blocks.

Each actor works on many blocks at once, so that its batch stays full while a block waits for its longest answer.
"""

from __future__ import annotations

import inspect
import logging
import math
import pickle
import queue
import socket
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass
from typing import Any

import pyarrow as pa
import ray.data
import torch

from rayft.cluster import compat
from rayft.cluster.autoscaler import Resources
from rayft.cluster.budget import check_devices, size_pool
from rayft.cluster.connection import Cluster
from rayft.cluster.cores import use_cores
from rayft.cluster.environment import worker_variables
from rayft.cluster.hardware import worker_bundle
from rayft.cluster.node_access import NodeNeeds
from rayft.cluster.nodes import NodeChecks
from rayft.cluster.reservation import Reservation
from rayft.cluster.room import PACKAGES, reserve_on_good_nodes
from rayft.config import Config
from rayft.credentials import Credentials
from rayft.data.driver_link import DriverLink
from rayft.data.placement import avoiding
from rayft.data.pool import open_queue, queued_dataset, retry_limit
from rayft.errors import InputError, TrainingError, first_line
from rayft.events import Event, Phase
from rayft.generate.replica import Replica, ReplicaSpec
from rayft.generate.requests import Completion, Request
from rayft.plan.accelerators import Hardware
from rayft.trainer.device_checks import check_precision, tune_allocator

logger = logging.getLogger(__name__)

BLOCK_REQUESTS = 4
# An actor holds this many times the requests that it can generate at a time.
_OVERBOOKING = 3
_MOST_BLOCKS = 256
_POLL_SECONDS = 0.2
_LOADING_SECONDS = 24 * 3600
_CLOSE_SECONDS = 20


@dataclass(frozen=True, kw_only=True)
class PoolSpec:
    config: Config
    replica: ReplicaSpec
    hardware: Hardware
    workers: int
    devices_each: int

    @property
    def blocks_each(self) -> int:
        return min(_MOST_BLOCKS, _OVERBOOKING * math.ceil(self.replica.options.max_rows / BLOCK_REQUESTS))


class Generate:
    """An actor. Errors come back as a table, since Ray would start it again and again if it raised them."""

    def __init__(self, spec_ref: ray.ObjectRef, link: ray.ObjectRef, neighbours: int) -> None:
        ray.get(link).adopt()
        spec = ray.get(spec_ref)
        self._error: Exception | None = None
        try:
            devices = _own_devices(spec, neighbours)
            check_precision(devices[0], spec.replica.dtype)
            self._replica = Replica(spec.replica, devices)
        except Exception as error:
            self._error = error

    def __call__(self, table: pa.Table) -> pa.Table:
        try:
            if self._error:
                raise self._error
            completions = self._replica.generate([pickle.loads(cell) for cell in table["request"].to_pylist()])
        except Exception as error:
            logger.exception("Generating failed.")
            return pa.Table.from_pylist([{"error": _explain(error), "is_input": isinstance(error, InputError)}])
        return pa.Table.from_pylist([asdict(completion) for completion in completions])


def _own_devices(spec: PoolSpec, neighbours: int) -> list[torch.device]:
    """Ray shows an actor only the devices that it was given."""
    accelerator = spec.hardware.accelerator
    if accelerator.is_cpu:
        use_cores(neighbours)
        tune_allocator(keep_freed_memory=True)
        return [torch.device("cpu")]
    if accelerator.resource == "NPU":
        import torch_npu  # noqa: F401 (it registers the device)
    kind = "npu" if accelerator.resource == "NPU" else "cuda"
    return [torch.device(kind, index) for index in range(spec.devices_each)]


def _explain(error: Exception) -> str:
    if isinstance(error, InputError | TrainingError):
        return str(error)
    if isinstance(error, torch.OutOfMemoryError):
        return "A worker ran out of memory. Lower --generation_batch_size, or raise --devices_per_worker."
    return f"A worker on {socket.gethostname()} failed with {type(error).__name__}: {first_line(error)}"


class ReplicaPool:
    def __init__(self, spec: PoolSpec, cluster: Cluster) -> None:
        self._spec = spec
        self._cluster = cluster
        self._bundle: Resources = worker_bundle(spec.hardware)
        if not spec.hardware.accelerator.is_cpu:
            self._bundle[spec.hardware.accelerator.resource] = spec.devices_each
        check_devices(cluster, spec.workers * spec.devices_each, spec.hardware)
        size_pool(cluster, spec.workers, on_gpus=not spec.hardware.accelerator.is_cpu, asked=None)
        self._avoided: frozenset[str] = frozenset()
        # Tables of results, and None or an error after the last.
        self._results: queue.SimpleQueue[pa.Table | Exception | None] = queue.SimpleQueue()

    def generate(self, blocks: Iterator[list[Request] | None]) -> Generator[Event | Completion | None]:
        """Completions in any order, and None several times a second. `blocks` gives None when it wants to wait."""
        if not self._cluster.private:
            yield from self._find_room()
        yield Phase("waiting for the model's first answer")
        inbox = open_queue()
        collector = threading.Thread(target=self._collect, args=(self._dataset(inbox),), daemon=True)
        collector.start()
        try:
            yield from self._exchange(blocks, inbox)
            inbox.put(None)
            collector.join(_CLOSE_SECONDS)
        finally:
            # Without its queue, the Dataset ends. A thread that is inside Ray as it shuts down ends the process.
            inbox.shutdown(force=True)
            collector.join(_CLOSE_SECONDS)

    def _exchange(self, blocks: Iterator[list[Request] | None], inbox: Any) -> Iterator[Event | Completion | None]:
        unanswered = 0
        answered_at: float | None = None
        has_more = True
        while has_more or unanswered:
            while has_more and unanswered < self._spec.workers * self._spec.blocks_each * BLOCK_REQUESTS:
                block = next(blocks, [])
                has_more = block != []
                if not block:
                    break
                inbox.put(block)
                unanswered += len(block)
            try:
                completions = self._as_completions(self._results.get(timeout=_POLL_SECONDS))
            except queue.Empty:
                self._check_for_stall(answered_at)
                yield None
                continue
            answered_at = time.monotonic()
            unanswered -= len(completions)
            yield from completions

    def _check_for_stall(self, answered_at: float | None) -> None:
        """Loading takes as long as it takes."""
        minutes = self._spec.config.stall_minutes
        if answered_at and time.monotonic() - answered_at > 60 * minutes:
            raise TrainingError(f"No answer ended within stall_minutes, {minutes:g}. If they are that slow, raise it.")

    def _as_completions(self, result: pa.Table | Exception | None) -> list[Completion]:
        if isinstance(result, ray.exceptions.RayActorError):
            raise TrainingError(
                "A worker died again and again, perhaps with its node or for lack of host memory. "
                "Lower --num_workers or --generation_batch_size."
            )
        if not isinstance(result, pa.Table):
            reason = first_line(getattr(result, "cause", result)) if result else "its read task died"
            raise TrainingError(f"Ray Data failed: {reason}")
        rows = result.to_pylist()
        if rows and "error" in rows[0]:
            kind = InputError if rows[0]["is_input"] else TrainingError
            raise kind(rows[0]["error"])
        return [Completion(**values) for values in rows]

    def _collect(self, dataset: ray.data.Dataset) -> None:
        try:
            for table in dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
                self._results.put(table)
            self._results.put(None)
        except Exception as error:
            self._results.put(error)

    def _dataset(self, inbox: Any) -> ray.data.Dataset:
        spec = self._spec
        requests = queued_dataset(inbox, _as_table)
        # Each block goes on at once, and is not joined with the next.
        requests.context.target_max_block_size = 1
        # Otherwise the first actor to load its model would take all the work.
        requests.context.wait_for_min_actors_s = _LOADING_SECONDS
        nodes = sum(bool(node["Alive"] and node["Resources"].get("CPU")) for node in ray.nodes())
        neighbours = math.ceil(spec.workers / max(1, nodes))
        resources = {name: amount for name, amount in self._bundle.items() if name not in ("CPU", "GPU")}
        return requests.map_batches(
            Generate,
            fn_constructor_args=(ray.put(spec), ray.put(DriverLink()), neighbours),
            batch_size=None,
            batch_format="pyarrow",
            num_cpus=1,
            num_gpus=self._bundle.get("GPU", 0),
            resources=resources,
            label_selector=avoiding(self._avoided) or None,
            runtime_env={"env_vars": worker_variables(spec.hardware.accelerator.is_cpu)},
            **_concurrency(spec.workers, spec.blocks_each),
            **retry_limit(),
        )

    def _find_room(self) -> Iterator[Event | None]:
        """The room is released before Ray Data asks for it, or an autoscaler would bring it twice."""
        spec = self._spec
        model = spec.replica.model
        if self._cluster.autoscaler.grows:
            compat.start_bookkeepers()
        needs = NodeNeeds(
            credentials=Credentials.here(),
            data_files={},
            model=model.config.model,
            revision=model.config.model_revision,
            weights=None if model.kind == "model" else model.location,
        )
        checks = NodeChecks(needs, PACKAGES, self._bundle)
        with ExitStack() as stack:

            def reserve() -> Generator[Event | None, None, Reservation]:
                reservation = stack.enter_context(closing(Reservation([self._bundle] * spec.workers, checks.problems)))
                what = f"{spec.workers * spec.devices_each} x {spec.hardware.accelerator.name}"
                yield from reservation.wait(what, self._cluster, spec.config.wait_minutes)
                return reservation

            yield from reserve_on_good_nodes(
                reserve,
                cluster=self._cluster,
                checks=checks,
                bundle=self._bundle,
                workers=spec.workers,
                avoided=lambda: frozenset(checks.problems),
                minutes=spec.config.wait_minutes,
            )
        self._avoided = frozenset(checks.problems)


def _as_table(requests: list[Request]) -> pa.Table:
    # Pickled, since Arrow has no type for a request's images.
    return pa.table({"request": [pickle.dumps(request) for request in requests]})


def _concurrency(actors: int, calls: int) -> dict[str, Any]:
    """Ray has moved the number of an actor's threads from the arguments of `map_batches` to those of the pool."""
    pool = {"size": actors, "max_tasks_in_flight_per_actor": calls, "enable_true_multi_threading": True}
    if "max_concurrent_calls_per_actor" in inspect.signature(ray.data.ActorPoolStrategy).parameters:
        return {"compute": ray.data.ActorPoolStrategy(**pool, max_concurrent_calls_per_actor=calls)}
    return {"compute": ray.data.ActorPoolStrategy(**pool), "max_concurrency": calls}
