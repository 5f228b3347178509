"""Runs `TorchTrainer`, and passes on what the workers report."""

from __future__ import annotations

import os
import tempfile
import threading
import uuid
from collections.abc import Generator, Iterator
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import ray
import ray.train
from ray.train.torch import TorchConfig, TorchTrainer
from ray.train.torch import config as torch_backend
from ray.train.v2._internal.callbacks.datasets import DatasetsCallback
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
from ray.util.queue import Empty, Queue

from rayft.data.feed import FeedOrder
from rayft.data.shares import Dealer
from rayft.errors import InputError, TrainingError
from rayft.launch.cluster import Cluster
from rayft.launch.worker import Assignment, train_worker
from rayft.loop.events import Event, Failure
from rayft.plan.choice import Plan


@dataclass
class _FileRendezvous(TorchConfig):
    """For a private cluster. Torch's usual TCP store would listen on every interface."""

    folder: str = ""

    @property
    def backend_cls(self) -> type:
        return _FileBackend


class _FileBackend(torch_backend._TorchBackend):
    def on_start(self, worker_group: Any, config: _FileRendezvous) -> None:
        worker_group.execute(torch_backend._set_torch_distributed_env_vars)
        url, ranks = f"file://{config.folder}/{uuid.uuid4().hex}", len(worker_group)
        join = torch_backend._setup_torch_process_group
        calls = [
            worker_group.execute_single_async(rank, join, config.backend, rank, ranks, url, config.timeout_s)
            for rank in range(ranks)
        ]
        ray.get(calls)


class _Trainer(TorchTrainer):
    def _create_default_callbacks(self) -> list[Any]:
        """Each of these starts a process. A private cluster needs no cleaning, and the feed serves the data."""
        private = isinstance(self.backend_config, _FileRendezvous)
        unused = (DatasetsCallback, PlacementGroupCleanerCallback) if private else DatasetsCallback
        return [callback for callback in super()._create_default_callbacks() if not isinstance(callback, unused)]


def run_workers(job: object, order: FeedOrder, dealer: Dealer, plan: Plan, cluster: Cluster) -> Generator[Event | None]:
    """Yields the workers' events until they are done, and None for each second without one."""
    events = Queue(actor_options={"num_cpus": 0})
    assignment = Assignment(ray.put(job), ray.put((order, dealer)), events)
    torch_config = TorchConfig(plan.backend)
    if cluster.folder:
        torch_config = _FileRendezvous(plan.backend, folder=str(cluster.folder))
    with tempfile.TemporaryDirectory(prefix="rayft-", ignore_cleanup_errors=True) as scratch:
        trainer = _Trainer(
            lambda: train_worker(assignment),
            torch_config=torch_config,
            scaling_config=ray.train.ScalingConfig(
                num_workers=plan.num_workers,
                use_gpu=plan.backend == "nccl",
                resources_per_worker={"CPU": 1} | ({"GPU": 1} if plan.backend == "nccl" else {}),
            ),
            run_config=ray.train.RunConfig(name=os.path.basename(scratch), storage_path=scratch),
        )
        outcome = _fit_in_background(trainer)
        try:
            yield from _follow(events, outcome)
        finally:
            events.shutdown(force=True)


def _fit_in_background(trainer: TorchTrainer) -> Future[object]:
    """On the main thread, Ray Train would take over Ctrl-C and exit with status 0."""
    outcome: Future[object] = Future()

    def fit() -> None:
        try:
            outcome.set_result(trainer.fit())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=fit, daemon=True).start()
    return outcome


def _follow(events: Queue, outcome: Future[object]) -> Iterator[Event | None]:
    while True:
        ended, event = outcome.done(), None
        with suppress(Empty):
            event = events.get(block=not ended, timeout=0.5)
        if isinstance(event, Failure):
            raise (InputError if event.in_input else TrainingError)(event.text)
        if ended and event is None:
            break
        yield event
    if error := outcome.exception():
        raise TrainingError(f"A worker died. If it ran out of memory, lower --micro_batch_tokens.\n{error}")
