"""The actor between the driver and one attempt's workers: events go up, and orders come down.

It holds events as bytes and orders as numbers, so that its process need not import what they are.
"""

from __future__ import annotations

import pickle
import time
from dataclasses import dataclass, field, replace
from typing import Any

import ray

from rayft.data.placement import beside_this_process


@dataclass
class Mail:
    events: list[Any] = field(default_factory=list)
    # For each rank that has started: its node, and the seconds since it last gave a sign of life.
    ranks: dict[int, tuple[str, float]] = field(default_factory=dict)
    controller: Any = None

    def opened(self) -> Mail:
        return replace(self, events=list(map(pickle.loads, self.events)))


class Mailbox:
    def __init__(self) -> None:
        self._events: list[bytes] = []
        self._seen: dict[int, tuple[str, float]] = {}
        self._order, self._controller = 0, None

    def post(self, event: bytes) -> None:
        self._events.append(event)

    def introduce(self, controller: Any) -> None:
        self._controller = controller

    def check_in(self, rank: int, node: str) -> int:
        """Rank 0 gets each order, once."""
        self._seen[rank] = (node, time.monotonic())
        if rank:
            return 0
        order, self._order = self._order, 0
        return order

    def exchange(self, order: int) -> Mail:
        self._order, events, self._events = max(self._order, order), self._events, []
        ranks = {rank: (node, time.monotonic() - seen) for rank, (node, seen) in self._seen.items()}
        return Mail(events, ranks, self._controller)


def open_mailbox() -> Any:
    """On the driver's node, so that it outlives any other."""
    return ray.remote(Mailbox).options(**beside_this_process()).remote()
