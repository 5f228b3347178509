"""What the workers tell the driver about checkpoints."""

from __future__ import annotations

from dataclasses import dataclass

from rayft.checkpoint.format import Shard, TrainerState
from rayft.events import Event


@dataclass
class Started(Event):
    """The workers start, or restart: from the checkpoint in this folder, or from the base model."""

    checkpoint: str | None


@dataclass
class Saving(Event):
    """A checkpoint is taken at this point among the events. It is complete once every rank has sent `Saved`."""

    state: TrainerState
    ranks: int


@dataclass
class Saved(Event):
    """The one event that every rank sends: its files of this step's checkpoint are in place."""

    step: int
    shards: list[Shard]


@dataclass
class BestStepChosen(Event):
    """The saved model has the weights of this step, and not of the last."""

    step: int
