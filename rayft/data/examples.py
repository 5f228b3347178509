"""What flows from the tokenizers to the workers."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np


class Origin(NamedTuple):
    """Where a row is. `line` counts from the byte at `offset`, as a byte range does not know the lines before it."""

    source: str
    line: int
    offset: int = 0


class BadRow(Exception):
    """Why a row cannot be used. Rejects are counted by `reason`; `detail` is about this row alone."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(reason, detail)
        self.reason, self.detail = reason, detail[:300]


class Reject(NamedTuple):
    origin: Origin
    reason: str
    detail: str


class Example(NamedTuple):
    """Token ids, and for each whether it is a label. The first never is, since nothing predicts it."""

    ids: np.ndarray
    learned: np.ndarray


@dataclass(slots=True)
class Row:
    """One row of the data: its examples, or why it has none."""

    origin: Origin
    examples: Sequence[Example] = ()
    reject: Reject | None = None
    format: str = ""
    truncated: bool = False
    # Columns that were not used, although their names suggest that they matter.
    overlooked: Sequence[str] = ()


@dataclass
class Tally:
    """The account of some rows."""

    kept: int = 0
    truncated: int = 0
    rejects: list[Reject] = field(default_factory=list)
    validation: bool = False

    @classmethod
    def of(cls, rows: Iterable[Row]) -> Tally:
        tally = cls()
        for row in rows:
            tally.add(row)
        return tally

    def add(self, row: Row) -> None:
        if row.reject:
            self.rejects.append(row.reject)
        else:
            self.kept += 1
            self.truncated += row.truncated


@dataclass(eq=False)
class MicroBatch:
    """Examples laid end to end, with no padding. `shared` has how many first tokens each takes from the one before."""

    ids: np.ndarray
    learned: np.ndarray
    lengths: list[int]
    shared: list[int] | None = None
    # Those of lane 1 may run at the same time as those of lane 0.
    lane: int = 0

    @classmethod
    def join(cls, examples: Sequence[Example], shared: list[int] | None = None, lane: int = 0) -> MicroBatch:
        """With no examples this is a filler: it has no labels, but keeps its rank in step with the others."""
        examples = examples or [Example(np.zeros(2, np.int32), np.zeros(2, bool))]
        ids, learned = zip(*examples, strict=True)
        lengths = [len(x) for x in ids]
        shared = shared if shared and any(shared) else None
        return cls(np.concatenate(ids), np.concatenate(learned), lengths, shared, lane)


@dataclass(frozen=True)
class Cursor:
    """How far a run has come. It is stored in checkpoints."""

    step: int = 0
    # The epochs done, and the share of the run that they are.
    epoch: float = 0.0
    progress: float = 0.0
    # The next example: its epoch, its window in that epoch, its row in that window, and its number in that row.
    place: tuple[int, int, int, int] = (0, 0, 0, 0)
    ends_epoch: bool = False
    # Whether the model has been evaluated after this step, and after any.
    evaluated: bool = False
    ever_evaluated: bool = False


@dataclass(frozen=True)
class Batch:
    """A step's totals over all ranks, or those of a part of a validation pass. `after` is where it leaves the run."""

    after: Cursor
    examples: int
    tokens: int
    label_tokens: int
    validation: bool
    # How many examples are up to each power of two long.
    lengths: dict[int, int] = field(default_factory=dict)


@dataclass
class Share:
    """One rank's part of a batch. Rank 0 also gets the account of the rows that are seen for the first time."""

    batch: Batch
    micro_batches: list[MicroBatch]
    tally: Tally
    # Of the whole batch, with each shared prefix counted once: its tokens, and the pairs of them that attention takes.
    computed_tokens: int
    computed_pairs: int
