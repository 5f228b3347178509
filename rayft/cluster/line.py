"""A worker's end of the mailbox."""

from __future__ import annotations

import pickle
import threading
import time
from typing import Any

import ray

from rayft.checkpoint.events import Saved
from rayft.events import Command, Event

_POLL_SECONDS = 0.5


class Line:
    """A thread fetches the orders, so that no step waits for the mailbox."""

    def __init__(self, mailbox: Any, rank: int) -> None:
        self._mailbox, self._rank = mailbox, rank
        self._orders: list[Command] = []
        threading.Thread(target=self._check_in, daemon=True).start()

    def _check_in(self) -> None:
        node = ray.get_runtime_context().get_node_id()
        while True:
            if order := ray.get(self._mailbox.check_in.remote(self._rank, node)):
                self._orders.append(Command(order))
            time.sleep(_POLL_SECONDS)

    def order(self) -> Command:
        return self._orders.pop(0) if self._orders else Command.CONTINUE

    def emit(self, event: Event) -> None:
        if isinstance(event, Saved):
            self.deliver(event)
        elif self._rank == 0:
            self._post(event)

    def deliver(self, event: Event) -> None:
        """Calls to an actor keep their order, so once this returns, no event of this rank is on its way."""
        ray.get(self._post(event))

    def _post(self, event: Event) -> Any:
        return self._mailbox.post.remote(pickle.dumps(event))
