"""What Ray Train runs on each worker: it connects the job to the data and to the driver."""

from __future__ import annotations

import os
import re
import socket
import threading
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import ray
import ray.train
import ray.train.torch
import torch
import torch.distributed as dist

from rayft import storage
from rayft.checkpoint.events import Saved
from rayft.checkpoint.lease import LEASE_FILE
from rayft.cluster import spot
from rayft.cluster.control import WorkerChannel, report_waiting
from rayft.cluster.cores import use_cores
from rayft.data.images.actors import ImageActors
from rayft.data.loader import LoaderSpec, receive
from rayft.data.partition import Partitioner
from rayft.data.rejects import RowStats
from rayft.data.steps import Cursor, RankBatch
from rayft.engine.collectives import from_all_ranks
from rayft.errors import Fault, InputError, TrainingError, first_line
from rayft.events import Command, Ended, Event, Failure, Notice, Preempted
from rayft.paths import writing
from rayft.trainer.job import Job, TrainingJob, WorkerContext
from rayft.trainer.worker import run_job

# The cause of these errors lies with another rank, which either reports it or has died.
_PEER_LOST = re.compile("Connection (closed|reset) by peer|Broken pipe|remote process exited")


def train_worker(job_ref: ray.ObjectRef, loader_ref: ray.ObjectRef, mailbox: Any, coordinator: Any) -> None:
    """Only rank 0 is given the data's coordinator."""
    rank = ray.train.get_context().get_world_rank()
    channel = WorkerChannel(mailbox, rank)
    try:
        loader_spec, partitioner = ray.get(loader_ref)
        link = replace(loader_spec.link, listener=partial(report_waiting, mailbox))
        link.adopt()
        loader_spec = replace(loader_spec, link=link)
        worker = _Worker(
            rank=rank, channel=channel, coordinator=coordinator, loader_spec=loader_spec, partitioner=partitioner
        )
        worker.run(ray.get(job_ref))
    except Exception as error:
        # Reported at once, because the other ranks are about to fail too, with errors that hide this one.
        if isinstance(error, InputError | TrainingError) or not _PEER_LOST.search(str(error)):
            channel.send_and_wait(_describe_failure(error, rank))
        raise


@dataclass(frozen=True, kw_only=True)
class _Worker:
    rank: int
    channel: WorkerChannel
    coordinator: Any
    loader_spec: LoaderSpec
    partitioner: Partitioner

    def run(self, job: Job) -> None:
        if isinstance(job, TrainingJob):
            self._check_output_dir(job.config.output_dir)
        notice_url = job.config.spot_notice_url or os.environ.get(spot.URL_VARIABLE)
        if notice_url and ray.train.get_context().get_local_rank() == 0:
            threading.Thread(target=self._watch_for_preemption, args=(notice_url,), daemon=True).start()
        device = ray.train.torch.get_device()
        if device.type == "cpu" or job.config.offload:
            use_cores(ray.train.get_context().get_local_world_size())
        if device.type != "cpu":
            torch.get_device_module(device).set_device(device)

        context = WorkerContext(
            device=device,
            open_loader=self._open_loader,
            emit=self._emit,
            next_command=self._next_command,
            ask_driver=self.channel.ask,
            open_image_actors=partial(ImageActors, link=self.loader_spec.link, size=self.loader_spec.image_pool),
        )
        finished = run_job(job, context)
        if self.rank == 0:
            self.channel.send_and_wait(Ended(finished))

    def _check_output_dir(self, folder: str) -> None:
        """This node may have joined after the others were checked."""
        with writing(folder, failure=TrainingError):
            has_lease = storage.exists(storage.join(folder, LEASE_FILE))
        if not has_lease:
            raise InputError(
                f"Worker {self.rank} on {socket.gethostname()} cannot see {folder}. Use storage that all nodes share."
            )

    def _watch_for_preemption(self, url: str) -> None:
        spot.wait_for_notice(url, warn=lambda text: self.channel.send(Notice(text)))
        self.channel.send(Preempted(node_id=ray.get_runtime_context().get_node_id()))

    def _open_loader(self, cursor: Cursor, row_stats: RowStats, can_share_prefixes: bool) -> Iterator[RankBatch]:
        if self.rank == 0:
            share_prefixes = self.partitioner.share_prefixes and can_share_prefixes
            partitioner = replace(self.partitioner, share_prefixes=share_prefixes)
            self.coordinator.run.remote(self.loader_spec, partitioner, cursor, row_stats)
        # Ray Train's own broadcast goes through an actor that may still be starting.
        return receive(from_all_ranks(self.coordinator)[0], self.rank)

    def _emit(self, event: Event) -> None:
        """Every rank reports its part of a checkpoint. All other events come from rank 0."""
        if isinstance(event, Saved):
            self.channel.send_and_wait(event)
        elif self.rank == 0:
            self.channel.send(event)

    def _next_command(self) -> Command:
        return Command(self.channel.next_command())


def _describe_failure(error: Exception, rank: int) -> Failure:
    if isinstance(error, InputError | TrainingError):
        return Failure(text=str(error), kind=type(error))
    if isinstance(error, ray.exceptions.RayActorError | ray.exceptions.ObjectLostError):
        # The coordinator belongs to rank 0 and dies with it. The other ranks may notice that first.
        return Failure(text="A worker died, or the data coordinator died, perhaps with its node.", kind=Fault)
    if isinstance(error, dist.DistError | torch.AcceleratorError):
        return Failure(text=f"The device or the network of worker {rank} failed: {first_line(error)}", kind=Fault)
    return Failure(text=f"Worker {rank} failed:\n{traceback.format_exc().rstrip()}", kind=TrainingError)
