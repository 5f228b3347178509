"""The function that Ray Train runs on each worker: it connects the loop to the feed and to the driver."""

from __future__ import annotations

import re
import socket
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import ray
import ray.train
import ray.train.torch
import torch
import torch.distributed as dist

from rayft import storage
from rayft.checkpoint.lease import LEASE_FILE
from rayft.cluster.connection import usable_cores
from rayft.cluster.line import Line
from rayft.data.examples import Cursor, RankBatch
from rayft.data.loader import LoaderSpec, receive, start_coordinator
from rayft.data.rejects import RowStats
from rayft.engine.collectives import from_all_ranks
from rayft.errors import Fault, InputError, TrainingError, first_line
from rayft.events import Ended, Failure

# The cause of these lies with another rank, which either tells it or has died.
_PEER_LOST = re.compile("Connection (closed|reset) by peer|Broken pipe|remote process exited")


@dataclass(frozen=True)
class Assignment:
    """`job` and `order` are large, and all workers fetch the same copy."""

    job: ray.ObjectRef
    order: ray.ObjectRef
    mailbox: Any
    # Whether the job writes to output_dir, as an evaluation does not.
    writes: bool


def train_worker(assignment: Assignment) -> None:
    context = ray.train.get_context()
    rank = context.get_world_rank()
    line = Line(assignment.mailbox, rank)
    try:
        order: LoaderSpec
        order, partitioner = ray.get(assignment.order)
        order.credentials.adopt()
        # This node may have joined since the others were checked.
        if assignment.writes and not storage.exists(storage.join(folder := order.config.output_dir, LEASE_FILE)):
            raise InputError(
                f"Worker {rank} on {socket.gethostname()} cannot see {folder}. Use storage that all nodes share."
            )

        def open_feed(cursor: Cursor, row_stats: RowStats, can_share: bool) -> Iterator[RankBatch]:
            checked = replace(partitioner, share_prefixes=partitioner.share_prefixes and can_share)
            feed = start_coordinator(order, checked, cursor, row_stats) if rank == 0 else None
            # Ray Train's own broadcast goes through an actor that may still be starting.
            return receive(from_all_ranks(feed)[0], rank)

        device = ray.train.torch.get_device()
        if device.type == "cpu" or order.config.offload:
            _use_all_cores(context.get_local_world_size())
        if device.type != "cpu":
            torch.get_device_module(device).set_device(device)

        from rayft.trainer.job import WorkerContext
        from rayft.trainer.worker import run_job

        finished = run_job(
            ray.get(assignment.job),
            WorkerContext(device=device, open_loader=open_feed, emit=line.emit, next_command=line.order),
        )
        if rank == 0:
            line.deliver(Ended(finished))
    except Exception as error:
        # Told at once, because the other ranks are about to fail too, with errors that hide this one.
        if not _PEER_LOST.search(str(error)) or isinstance(error, InputError | TrainingError):
            line.deliver(_failure(error, rank))
        raise


def _failure(error: Exception, rank: int) -> Failure:
    if isinstance(error, InputError | TrainingError):
        return Failure(str(error), type(error))
    if isinstance(error, ray.exceptions.RayActorError | ray.exceptions.ObjectLostError):
        return Failure("The feed died, perhaps with its node.", Fault)
    if isinstance(error, dist.DistError | torch.AcceleratorError):
        return Failure(f"The device or the network of worker {rank} failed: {first_line(error)}", Fault)
    return Failure(f"Worker {rank} failed:\n{traceback.format_exc().rstrip()}", TrainingError)


def _use_all_cores(workers_on_node: int) -> None:
    """Ray gives a worker one thread."""
    node = ray.get_runtime_context().get_node_id()
    cpus = next(int(entry["Resources"]["CPU"]) for entry in ray.nodes() if entry["NodeID"] == node)
    torch.set_num_threads(max(1, min(cpus, usable_cores()) // workers_on_node))
