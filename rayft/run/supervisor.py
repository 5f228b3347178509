"""Keeps a run going: it starts the workers again after a fault, and when their number can change."""

from __future__ import annotations

import time
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field

import ray

from rayft.cluster.attempt import Attempt
from rayft.cluster.autoscaler import Resources
from rayft.cluster.connection import cluster_nodes
from rayft.cluster.control import Mail
from rayft.cluster.hardware import worker_bundle
from rayft.cluster.launcher import Launcher
from rayft.cluster.reservation import Reservation
from rayft.errors import Fault, TrainingError
from rayft.events import Command, Ended, Event, Failure, Metrics, Notice, Phase
from rayft.run.signals import Interruption, interruptible

_POLL_SECONDS = 0.2
# How long a change in the cluster must last before it counts.
_SETTLE_SECONDS = 5
_SCHEDULING_SECONDS = 120


@dataclass
class _Progress:
    """What is known of the running attempt."""

    heard_at: float
    # The room that is asked for, for each further worker that is wanted.
    held: ExitStack
    wanted: list[Reservation] = field(default_factory=list)
    # Since when a further worker has had room, and when the cluster was last looked at.
    room_since: float | None = None
    looked_at: float = 0.0
    training: bool = False
    stepped: bool = False
    preempted: bool = False
    stopping: bool = False


class Supervisor:
    def __init__(self, launcher: Launcher) -> None:
        self._launcher, self._config, self._worker = launcher, launcher.job.config, worker_bundle(launcher.hardware)
        self._fewest, self._most = self._config.worker_range()
        # Workers come and go in the groups that split a sequence.
        self._group = launcher.plan.sequence_parallel_size

    def events(self) -> Generator[Event | None]:
        """The workers' events until the run is done, and None several times a second."""
        failures = 0
        with interruptible() as interruption, ExitStack() as held:
            while True:
                yield from self._launcher.make_room(held)
                workers = self._choose_workers()
                # Well before the trainer asks for the same room, or an autoscaler would bring it twice.
                held.close()
                if self._fewest < self._most:
                    yield Notice(f"Training on {workers} of at most {self._most} workers.", warning=False)
                yield Phase("waiting for Ray to start the workers")
                attempt, progress, patience = self._launcher.attempt(workers), _Progress(time.monotonic(), held), 5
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
                    held.close()
                    attempt.close(5 if interruption.asked else patience)
                if interruption.asked:
                    raise KeyboardInterrupt

    def _follow(
        self, attempt: Attempt, progress: _Progress, interruption: Interruption
    ) -> Generator[Event | None, None, bool]:
        """Returns whether the run is finished, as opposed to stopped."""
        order, finished = Command.CONTINUE, False
        while True:
            ended, mail = attempt.outcome.done(), attempt.exchange(order)
            for event in mail.events:
                progress.heard_at = time.monotonic()
                if isinstance(event, Failure):
                    raise event.kind(event.text)
                if isinstance(event, Ended):
                    finished = event.finished
                elif isinstance(event, Phase):
                    progress.training = event.can_stall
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
            orders = list(self._orders(attempt, mail, progress, interruption))
            order = max((order for order, _ in orders), default=Command.CONTINUE)
            progress.stopping |= order == Command.STOP
            yield from (Notice(text, warning=False) for _, text in orders)
            yield None
            time.sleep(_POLL_SECONDS)

    def _orders(
        self, attempt: Attempt, mail: Mail, progress: _Progress, interruption: Interruption
    ) -> Iterator[tuple[Command, str]]:
        now = time.monotonic()
        if progress.stopping:
            return
        if interruption.asked:
            yield Command.STOP, "Saving after this step, and then stopping. Interrupt again to stop at once."
            return
        if now - progress.looked_at < 1:
            return
        progress.looked_at = now
        if not progress.preempted and _draining_nodes() & {node for node, _ in mail.ranks.values()}:
            progress.preempted = True
            yield Command.SAVE, "A worker's node is about to be taken away, so the next step is saved."
        if attempt.workers < self._most and progress.stepped:
            progress.wanted = progress.wanted or [
                progress.held.enter_context(closing(Reservation([self._worker])))
                for _ in range(attempt.workers, self._most)
            ]
            has_room = sum(place.ready for place in progress.wanted) >= self._group
            progress.room_since = (progress.room_since or now) if has_room else None
            if progress.room_since and now - progress.room_since > _SETTLE_SECONDS:
                yield Command.STOP, "There is room for more workers. Saving after this step, to go on with them."

    def _check_for_stall(self, mail: Mail, progress: _Progress) -> None:
        minutes = self._config.stall_minutes
        silent = [str(rank) for rank, (_, seconds) in sorted(mail.ranks.items()) if seconds > 30 * minutes]
        # Loading and saving take as long as they take, provided that every worker is alive.
        if (progress.training or silent) and time.monotonic() - progress.heard_at > 60 * minutes:
            who = f"Worker {', '.join(silent)} does not answer." if silent else "If steps are that slow, raise it."
            raise Fault(f"The run has stalled: no step ended within stall_minutes, {minutes:g}. {who}")

    def _cannot_be_scheduled(self, attempt: Attempt, progress: _Progress) -> bool:
        """Since room was made, the cluster may have shrunk, or another job may have taken it."""
        waited = time.monotonic() - progress.heard_at
        if waited > max(_SCHEDULING_SECONDS, 60 * self._config.wait_minutes):
            raise TrainingError("Ray did not start the workers within wait_minutes. See run.log and `ray status`.")
        shrunk = self._places(cluster_nodes()) < attempt.workers
        return shrunk or (attempt.workers > self._fewest and waited > _SCHEDULING_SECONDS)

    def _choose_workers(self) -> int:
        """The places that are held, and the free ones."""
        held = 0 if self._launcher.cluster.folder else self._fewest
        # The workers of the attempt before take a moment to give their places back.
        deadline = time.monotonic() + 2 * _SETTLE_SECONDS
        while self._fewest < self._most and time.monotonic() < deadline:
            time.sleep(5 * _POLL_SECONDS)  # Nodes report what is free only now and then.
            if held + self._free_places() >= min(self._most, self._places(cluster_nodes())):
                break
        return max(self._fewest, min(self._most, (held + self._free_places()) // self._group * self._group))

    def _free_places(self) -> int:
        free, draining = ray._private.state.available_resources_per_node(), _draining_nodes()
        return self._places([resources for node, resources in free.items() if node not in draining])

    def _places(self, nodes: list[Resources]) -> int:
        return sum(int(min(node.get(name, 0) / size for name, size in self._worker.items())) for node in nodes)


def _draining_nodes() -> set[str]:
    """Ray Train's `get_preemption_info` tells the same, but is a barrier through an actor in every step."""
    return set(ray._private.state.state.get_draining_nodes())
