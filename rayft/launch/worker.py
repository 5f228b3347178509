"""The function that Ray Train runs on each worker: it connects the loop to the feed and to the driver."""

from __future__ import annotations

import ctypes
import re
import sys
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, replace

import ray
import ray.train
import ray.train.torch
import torch
from ray.train.collective import broadcast_from_rank_zero
from ray.util.queue import Queue

from rayft import storage
from rayft.data.examples import Cursor, Share
from rayft.data.feed import FeedOrder, receive, start_feed
from rayft.data.rejects import Account
from rayft.errors import InputError, TrainingError
from rayft.launch.cluster import usable_cores
from rayft.loop.events import Event, Failure, Saved

_PEER_LOST = re.compile("Connection (closed|reset) by peer|Broken pipe|remote process exited")


@dataclass(frozen=True)
class Assignment:
    """`job` is fetched by the workers alone, which spares Ray Train's controller the import of the model's code."""

    job: ray.ObjectRef
    order: ray.ObjectRef
    events: Queue


def train_worker(assignment: Assignment) -> None:
    context = ray.train.get_context()
    rank = context.get_world_rank()

    def emit(event: Event) -> None:
        if rank == 0 or isinstance(event, Saved):
            assignment.events.actor.put.remote(event)

    try:
        order: FeedOrder
        order, dealer = ray.get(assignment.order)
        if rank == 0 and not storage.exists(storage.join(order.config.output_dir, "config.yaml")):
            raise InputError(f"The workers cannot see {order.config.output_dir}. Use a folder that all nodes share.")

        def open_feed(cursor: Cursor, account: Account) -> Iterator[Share]:
            ranks = context.get_world_size()
            feed = start_feed(order, replace(dealer, ranks=ranks), cursor, account) if rank == 0 else None
            return receive(broadcast_from_rank_zero(feed), rank)

        device = ray.train.torch.get_device()
        if device.type == "cpu":
            _use_all_cores(context.get_local_world_size())

        from rayft.loop.worker import work

        work(ray.get(assignment.job), open_feed, device, emit)
        # Calls to an actor keep their order, so once this returns, no event is on its way.
        assignment.events.qsize()
    except Exception as error:
        if _PEER_LOST.search(str(error)):
            raise  # The cause lies with another rank, which either tells it or has died.
        # Told at once, because the other ranks are about to fail too, with errors that hide this one.
        ours = isinstance(error, InputError | TrainingError)
        text = str(error) if ours else f"Worker {rank} failed:\n{traceback.format_exc().rstrip()}"
        assignment.events.put(Failure(text, in_input=isinstance(error, InputError)))
        raise


def _use_all_cores(workers_on_node: int) -> None:
    """Ray gives a worker one thread."""
    node = ray.get_runtime_context().get_node_id()
    cpus = next(int(entry["Resources"]["CPU"]) for entry in ray.nodes() if entry["NodeID"] == node)
    torch.set_num_threads(max(1, min(cpus, usable_cores()) // workers_on_node))
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        # glibc would return each large tensor to the system, and fault its pages in again for the next.
        trim_threshold, mmap_threshold = -1, -3
        mallopt(trim_threshold, 2**31 - 1)
        mallopt(mmap_threshold, 32 << 20)
