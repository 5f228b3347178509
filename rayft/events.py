"""What the workers tell the driver, and what it tells them. Checkpoints' events are in `checkpoint/events.py`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from rayft.data.rows import RowOutcomes


class Command(IntEnum):
    """What all ranks do after a step. Each includes those before it, so stopping includes saving."""

    CONTINUE = 0
    SAVE = 1
    STOP = 2


class Event:
    """The base of all that a worker sends."""


Emit = Callable[[Event], None]


@dataclass
class Metrics(Event):
    """One line of metrics.jsonl, the fraction of the run that is done, and how much of that this step added."""

    values: dict[str, Any]
    progress: float
    gain: float = 0.0


@dataclass
class Asking(Event):
    """The workers wait for the driver, which writes its answer into the event. This asks whether the run ends here."""

    answer: Any = False


@dataclass
class ExampleLosses(Event):
    """For each example of an evaluation: its summed loss, and its number of labels."""

    sums: list[float]
    labels: list[int]


@dataclass
class RowsRead(Event):
    """Rows that the run has read for the first time."""

    outcomes: RowOutcomes


@dataclass
class Notice(Event):
    text: str
    warning: bool = True


@dataclass
class Phase(Event):
    """What the run is busy with, for when it takes long."""

    text: str
    # Whether stall_minutes applies. Loading, compiling and saving take as long as they take.
    can_stall: bool = False


@dataclass
class Waiting(Event):
    """Any process may send this, again and again while it waits. That time is no stall."""

    text: str


@dataclass
class Preempted(Event):
    """The cloud is about to take this node away."""

    node_id: str


@dataclass
class Running(Event):
    """What the workers run, now that they have tried the plan on their devices."""

    strategy: str
    attention: str
    compile: bool
    onednn: bool
    can_share_prefixes: bool
    two_lanes: bool


@dataclass
class Failure(Event):
    text: str
    kind: type[Exception]


@dataclass
class Ended(Event):
    """The workers are done: with the run, or with saving it after a command to stop."""

    finished: bool
