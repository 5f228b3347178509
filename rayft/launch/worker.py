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
from rayft.data.examples import Cursor, Share
from rayft.data.feed import FeedOrder, receive, start_feed
from rayft.data.rejects import Account
from rayft.errors import Fault, InputError, TrainingError, first_line
from rayft.launch.cluster import usable_cores
from rayft.launch.lease import LEASE_FILE
from rayft.launch.line import Line
from rayft.loop.events import Ended, Failure
from rayft.loop.ranks import from_all_ranks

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
        order: FeedOrder
        order, dealer = ray.get(assignment.order)
        order.credentials.adopt()
        # This node may have joined since the others were checked.
        if assignment.writes and not storage.exists(storage.join(folder := order.config.output_dir, LEASE_FILE)):
            raise InputError(
                f"Worker {rank} on {socket.gethostname()} cannot see {folder}. Use storage that all nodes share."
            )

        def open_feed(cursor: Cursor, account: Account, can_share: bool) -> Iterator[Share]:
            two_lanes = dealer.two_lanes and threads_divide_evenly()
            checked = replace(dealer, share_prefixes=dealer.share_prefixes and can_share, two_lanes=two_lanes)
            feed = start_feed(order, checked, cursor, account) if rank == 0 else None
            # Ray Train's own broadcast goes through an actor that may still be starting.
            return receive(from_all_ranks(feed)[0], rank)

        device = ray.train.torch.get_device()
        if device.type == "cpu" or order.config.offload:
            _use_all_cores(context.get_local_world_size())
        if device.type != "cpu":
            torch.get_device_module(device).set_device(device)

        from rayft.engine.lanes import threads_divide_evenly
        from rayft.loop.worker import work

        finished = work(ray.get(assignment.job), open_feed, device, line.emit, line.order)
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
