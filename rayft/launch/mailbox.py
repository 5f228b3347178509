"""The line between the driver and one attempt's workers: events go up, and orders come down."""

from __future__ import annotations

import threading
import time
from dataclasses import dataclass, field
from typing import Any

import ray

from rayft.loop.events import Event, Order, Saved

_POLL_SECONDS = 0.5


@dataclass
class Mail:
    events: list[Event] = field(default_factory=list)
    # For each rank that has started: its node, and the seconds since it last gave a sign of life.
    ranks: dict[int, tuple[str, float]] = field(default_factory=dict)
    controller: Any = None


class Mailbox:
    def __init__(self) -> None:
        self._events: list[Event] = []
        self._seen: dict[int, tuple[str, float]] = {}
        self._order, self._controller = Order.GO_ON, None

    def post(self, event: Event) -> None:
        self._events.append(event)

    def introduce(self, controller: Any) -> None:
        self._controller = controller

    def check_in(self, rank: int, node: str) -> Order:
        """Rank 0 gets each order, once."""
        self._seen[rank] = (node, time.monotonic())
        if rank:
            return Order.GO_ON
        order, self._order = self._order, Order.GO_ON
        return order

    def exchange(self, order: Order) -> Mail:
        self._order, events, self._events = max(self._order, order), self._events, []
        ranks = {rank: (node, time.monotonic() - seen) for rank, (node, seen) in self._seen.items()}
        return Mail(events, ranks, self._controller)


def open_mailbox() -> Any:
    """On the driver's node, so that it outlives any other."""
    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    return ray.remote(Mailbox).options(num_cpus=0, label_selector=here).remote()


class Line:
    """A worker's end. A thread fetches the orders, so that no step waits for the mailbox."""

    def __init__(self, mailbox: Any, rank: int) -> None:
        self._mailbox, self._rank = mailbox, rank
        self._orders: list[Order] = []
        threading.Thread(target=self._check_in, daemon=True).start()

    def _check_in(self) -> None:
        node = ray.get_runtime_context().get_node_id()
        while True:
            if order := ray.get(self._mailbox.check_in.remote(self._rank, node)):
                self._orders.append(order)
            time.sleep(_POLL_SECONDS)

    def order(self) -> Order:
        return self._orders.pop(0) if self._orders else Order.GO_ON

    def emit(self, event: Event) -> None:
        if isinstance(event, Saved):
            self.deliver(event)
        elif self._rank == 0:
            self._mailbox.post.remote(event)

    def deliver(self, event: Event) -> None:
        """Calls to an actor keep their order, so once this returns, no event of this rank is on its way."""
        ray.get(self._mailbox.post.remote(event))
