"""Keeps a run going: it starts the workers again after a fault, and when their number can change."""

from __future__ import annotations

import time
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass

import ray

from rayft.config import Config
from rayft.errors import Fault, TrainingError
from rayft.launch.hardware import LABEL, cluster_nodes
from rayft.launch.mailbox import Mail
from rayft.launch.signals import Interruption, interruptible
from rayft.launch.trainer import Attempt
from rayft.loop.events import REHEARSING, TRAINING, Ended, Event, Failure, Metrics, Notice, Order, Phase
from rayft.plan.accelerators import Hardware

_POLL_SECONDS = 0.2
# How long a change in the cluster must last before it counts.
_SETTLE_SECONDS = 5
_SCHEDULING_SECONDS = 120


@dataclass
class _Progress:
    """What is known of the running attempt."""

    heard_at: float
    # Since when a further worker would have had room, and when the cluster was last looked at.
    room_since: float | None = None
    looked_at: float = 0.0
    training: bool = False
    stepped: bool = False
    preempted: bool = False
    stopping: bool = False


class Supervisor:
    def __init__(self, config: Config, hardware: Hardware, start: Callable[[int], Attempt]) -> None:
        self._config, self._hardware, self._start = config, hardware, start
        self._fewest, self._most = config.worker_range()

    def events(self) -> Generator[Event | None]:
        """The workers' events until the run is done, and None several times a second."""
        failures = 0
        with interruptible() as interruption:
            while True:
                workers = self._choose_workers()
                if self._fewest < self._most:
                    yield Notice(f"Training on {workers} of at most {self._most} workers.", warning=False)
                attempt, progress, patience = self._start(workers), _Progress(time.monotonic()), 5
                try:
                    if (yield from self._follow(attempt, progress, interruption)):
                        return
                    patience = 90
                except Fault as fault:
                    failures += not progress.preempted
                    if failures > self._config.max_failures:
                        limit = f"That was failure {failures}, and max_failures is {self._config.max_failures}."
                        raise TrainingError(f"{fault}\n{limit}") from None
                    patience = 90
                    yield Notice(f"{fault} Starting again from the last checkpoint.")
                finally:
                    interruption.has_work = False
                    attempt.close(5 if interruption.asked else patience)
                if interruption.asked:
                    raise KeyboardInterrupt
                yield Phase("waiting for Ray to start the workers again")

    def _follow(
        self, attempt: Attempt, progress: _Progress, interruption: Interruption
    ) -> Generator[Event | None, None, bool]:
        """Returns whether the run is finished, as opposed to stopped."""
        order, finished = Order.GO_ON, False
        while True:
            ended, mail = attempt.outcome.done(), attempt.exchange(order)
            for event in mail.events:
                progress.heard_at = time.monotonic()
                if isinstance(event, Failure):
                    raise event.kind(event.text)
                if isinstance(event, Ended):
                    finished = event.finished
                elif isinstance(event, Phase):
                    progress.training = event.text in (TRAINING, REHEARSING)
                elif isinstance(event, Metrics):
                    progress.stepped = interruption.has_work = True
                yield event
            if ended and (error := attempt.outcome.exception()) and not finished:
                print(error)  # To the log.
                raise Fault("A worker died, perhaps with its node or for lack of host memory (see run.log).")
            if ended:
                return finished
            self._check_for_stall(mail, progress)
            if not mail.ranks and self._cannot_be_scheduled(attempt, progress):
                return False
            order = Order.GO_ON
            for order, text in self._orders(attempt, mail, progress, interruption):
                progress.stopping |= order == Order.STOP
                yield Notice(text, warning=False)
            yield None
            time.sleep(_POLL_SECONDS)

    def _orders(
        self, attempt: Attempt, mail: Mail, progress: _Progress, interruption: Interruption
    ) -> Iterator[tuple[Order, str]]:
        """The strongest comes last."""
        now = time.monotonic()
        if progress.stopping:
            return
        if interruption.asked:
            yield Order.STOP, "Saving after this step, and then stopping. Interrupt again to stop at once."
            return
        if now - progress.looked_at < 1:
            return
        progress.looked_at = now
        if not progress.preempted and _draining_nodes() & {node for node, _ in mail.ranks.values()}:
            progress.preempted = True
            yield Order.SAVE, "A worker's node is about to be taken away, so the next step is saved."
        if attempt.workers < self._most and progress.stepped:
            progress.room_since = (progress.room_since or now) if self._free_places() else None
            if progress.room_since and now - progress.room_since > _SETTLE_SECONDS:
                yield Order.STOP, "There is room for more workers. Saving after this step, to go on with them."

    def _check_for_stall(self, mail: Mail, progress: _Progress) -> None:
        minutes = self._config.stall_minutes
        silent = [str(rank) for rank, (_, seconds) in sorted(mail.ranks.items()) if seconds > 30 * minutes]
        # Loading and saving take as long as they take, provided that every worker is alive.
        if (progress.training or silent) and time.monotonic() - progress.heard_at > 60 * minutes:
            who = f"Worker {', '.join(silent)} does not answer." if silent else "If steps are that slow, raise it."
            raise Fault(f"The run has stalled: no step ended within stall_minutes, {minutes:g}. {who}")

    def _cannot_be_scheduled(self, attempt: Attempt, progress: _Progress) -> bool:
        """The cluster may have shrunk since the number of workers was chosen."""
        waited = time.monotonic() - progress.heard_at
        shrunk = attempt.workers > self._fewest and self._places(cluster_nodes()) < attempt.workers
        return shrunk or (attempt.workers > self._fewest and waited > _SCHEDULING_SECONDS)

    def _choose_workers(self) -> int:
        # The workers of the attempt before take a moment to give their places back.
        deadline = time.monotonic() + 2 * _SETTLE_SECONDS
        while self._fewest < self._most and time.monotonic() < deadline:
            if self._free_places() >= min(self._most, self._places(cluster_nodes())):
                break
            time.sleep(_POLL_SECONDS)
        return max(self._fewest, min(self._most, self._free_places()))

    def _free_places(self) -> int:
        free, draining = ray._private.state.available_resources_per_node(), _draining_nodes()
        return self._places([resources for node, resources in free.items() if node not in draining])

    def _places(self, nodes: list[dict[str, float]]) -> int:
        label, resource = self._hardware.label, self._hardware.accelerator.resource
        fitting = (node for node in nodes if not label or LABEL + label in node)
        return sum(int(min(node.get("CPU", 0), node.get(resource, 0))) for node in fitting)


def _draining_nodes() -> set[str]:
    """Ray Train's `get_preemption_info` tells the same, but is a barrier through an actor in every step."""
    return set(ray._private.state.state.get_draining_nodes())
