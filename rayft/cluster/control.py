"""The channel between the driver and one attempt's workers: events go up, and commands come down.

Between them is an actor, the mailbox. It holds events as bytes and commands as numbers, so that its process need not
import their classes. For the same reason this file imports very little.
"""

from __future__ import annotations

import pickle
import threading
import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import ray

from rayft.data.placement import beside_this_process

# The value of `Command.CONTINUE`.
_NO_COMMAND = 0
_HEARTBEAT_SECONDS = 0.5
ANSWER_POLL_SECONDS = 0.01


@dataclass(frozen=True)
class Heartbeat:
    node_id: str
    seconds_ago: float


@dataclass(frozen=True)
class Mail:
    """What the driver gets from the mailbox."""

    pickled_events: list[bytes] = field(default_factory=list)
    # By rank, for the workers that have started.
    heartbeats: dict[int, Heartbeat] = field(default_factory=dict)
    # A reference to the handle of Ray Train's controller, once that has started.
    controller: ray.ObjectRef | None = None
    # That of the workers, once their processes have started.
    placement_group: Any = None

    def events(self) -> list[Any]:
        return [pickle.loads(event) for event in self.pickled_events]


class Mailbox:
    def __init__(self) -> None:
        self._events: list[bytes] = []
        self._command = _NO_COMMAND
        self._answer: Any = None
        self._node_ids: dict[int, str] = {}
        self._last_seen: dict[int, float] = {}
        self._controller: ray.ObjectRef | None = None
        self._placement_group: Any = None

    def post(self, event: bytes) -> None:
        self._events.append(event)

    def register_controller(self, wrapped: list[ray.ObjectRef]) -> None:
        """Ray would fetch a reference that is not in a list, and this process would import Ray Train to hold it."""
        self._controller = wrapped[0]

    def register_placement_group(self, group: Any) -> None:
        self._placement_group = group

    def heartbeat(self, rank: int, node_id: str) -> int:
        """Rank 0 gets each command, once."""
        self._node_ids[rank] = node_id
        self._last_seen[rank] = time.monotonic()
        if rank != 0:
            return _NO_COMMAND
        command = self._command
        self._command = _NO_COMMAND
        return command

    def answer(self, value: Any) -> None:
        self._answer = value

    def take_answer(self) -> Any:
        answer = self._answer
        self._answer = None
        return answer

    def exchange(self, command: int) -> Mail:
        # A higher command includes the lower ones.
        self._command = max(self._command, command)
        events = self._events
        self._events = []
        now = time.monotonic()
        heartbeats = {
            rank: Heartbeat(node_id=node_id, seconds_ago=now - self._last_seen[rank])
            for rank, node_id in self._node_ids.items()
        }
        return Mail(
            pickled_events=events,
            heartbeats=heartbeats,
            controller=self._controller,
            placement_group=self._placement_group,
        )


def open_mailbox() -> Any:
    """On the driver's node, so that it outlives any other node."""
    # Ray's head would keep a record of each of its many calls.
    return ray.remote(Mailbox).options(enable_task_events=False, **beside_this_process()).remote()


def report_waiting(mailbox: Any, text: str) -> None:
    """For any process of an attempt."""
    from rayft.events import Waiting

    mailbox.post.remote(pickle.dumps(Waiting(text)))


class WorkerChannel:
    """A worker's end. A thread sends the heartbeats and fetches the commands, so that no step waits for the mailbox."""

    def __init__(self, mailbox: Any, rank: int) -> None:
        self._mailbox = mailbox
        self._rank = rank
        self._commands: deque[int] = deque()
        self._node_id = ray.get_runtime_context().get_node_id()
        # Without a mailbox, the driver has given up on this attempt, and may not be able to end it.
        self._mailbox_error: Exception | None = None
        self._send_heartbeat()
        threading.Thread(target=self._keep_sending_heartbeats, daemon=True).start()

    def _send_heartbeat(self) -> None:
        command = ray.get(self._mailbox.heartbeat.remote(self._rank, self._node_id))
        if command != _NO_COMMAND:
            self._commands.append(command)

    def _keep_sending_heartbeats(self) -> None:
        try:
            while True:
                time.sleep(_HEARTBEAT_SECONDS)
                self._send_heartbeat()
        except ray.exceptions.RayError as error:
            self._mailbox_error = error

    def next_command(self) -> int:
        if self._mailbox_error:
            raise self._mailbox_error
        return self._commands.popleft() if self._commands else _NO_COMMAND

    def send(self, event: object) -> None:
        self._mailbox.post.remote(pickle.dumps(event))

    def send_and_wait(self, event: object) -> None:
        """Calls to an actor keep their order, so when this returns, all earlier events of this rank have arrived."""
        ray.get(self._mailbox.post.remote(pickle.dumps(event)))

    def ask(self, event: object) -> Any:
        self.send(event)
        while True:
            answer = ray.get(self._mailbox.take_answer.remote())
            if answer is not None:
                return answer
            time.sleep(ANSWER_POLL_SECONDS)
