"""What rank 0 tells the driver, and what the driver tells it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from rayft.data.examples import Tally
from rayft.loop.checkpoint_format import RunState, Shard

TRAINING = "training"
EVALUATING = "evaluating"
COMPILING = "compiling the model"
REHEARSING = "trying the largest micro-batch"


class Order(IntEnum):
    """What all ranks do after a step. Stopping includes saving."""

    GO_ON = 0
    SAVE = 1
    STOP = 2


@dataclass
class Metrics:
    """One line of metrics.jsonl, the share of the run that is done, and how much of that this step added."""

    values: dict[str, Any]
    progress: float
    gain: float = 0.0


@dataclass
class Notice:
    text: str
    warning: bool = True


@dataclass
class Phase:
    """What the run is busy with, for when it takes long."""

    text: str


@dataclass
class Failure:
    text: str
    kind: type[Exception]


@dataclass
class Ended:
    """The workers are done: with the run, or with saving it after an order to stop."""

    finished: bool


@dataclass
class Began:
    """The workers start, or start again: from the checkpoint in this folder, or from nothing."""

    checkpoint: str | None


@dataclass
class Running:
    """What the workers run, now that they have tried the plan on their devices."""

    strategy: str
    attention: str
    compile: bool
    onednn: bool
    can_share_prefixes: bool
    can_use_lanes: bool


@dataclass
class Saving:
    """A checkpoint is taken at this point among the events. It is whole once every rank has sent `Saved`."""

    state: RunState
    ranks: int


@dataclass
class Saved:
    """The one event that every rank sends: its files of this step's checkpoint are in place."""

    step: int
    shards: list[Shard]


@dataclass
class Chosen:
    """The result has the weights of this step, and not of the last."""

    step: int


Event = Chosen | Began | Running | Saving | Saved | Metrics | Tally | Notice | Phase | Failure | Ended
Emit = Callable[[Event], None]
