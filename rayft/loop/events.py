"""What rank 0 tells the driver."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rayft.data.examples import Tally


@dataclass
class Metrics:
    """One line of metrics.jsonl, and the share of the run that is done."""

    values: dict[str, Any]
    progress: float


@dataclass
class Notice:
    text: str


@dataclass
class Phase:
    """What the run is busy with, for when it takes long."""

    text: str


@dataclass
class Failure:
    text: str
    in_input: bool


Event = Metrics | Tally | Notice | Phase | Failure
Emit = Callable[[Event], None]
