"""What the coordinator hands to the workers: micro-batches, the totals of a step, and the run's cursor."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import accumulate, islice, pairwise
from typing import NamedTuple

import numpy as np

from rayft.data.examples import Example, Images, Sequence
from rayft.data.rows import RowOutcomes

_FILLER = Sequence(input_ids=np.zeros(2, np.int32), loss_mask=np.zeros(2, bool))


@dataclass(eq=False)
class MicroBatch:
    """The sequences of some examples, packed end to end with no padding."""

    input_ids: np.ndarray
    loss_mask: np.ndarray
    # For each sequence: its length, and how many of its first tokens it shares with the sequence before it.
    lengths: list[int]
    shared: list[int]
    # For each example: how many sequences it has, and its `is_good`.
    example_sizes: list[int]
    is_good: list[bool]
    # For each sequence.
    images: list[Images | None]

    @classmethod
    def pack(cls, examples: list[Example], shared: list[int] | None = None, fillers: int = 1) -> MicroBatch:
        """With no examples it has `fillers` sequences without labels, which keep its rank in step with the others."""
        sequences = [sequence for example in examples for sequence in example.sequences] or [_FILLER] * fillers
        return cls(
            input_ids=np.concatenate([sequence.input_ids for sequence in sequences]),
            loss_mask=np.concatenate([sequence.loss_mask for sequence in sequences]),
            lengths=[len(sequence.input_ids) for sequence in sequences],
            shared=shared or [0] * len(sequences),
            example_sizes=[len(example.sequences) for example in examples],
            is_good=[example.is_good for example in examples],
            images=[sequence.images for sequence in sequences],
        )

    @property
    def label_weights(self) -> np.ndarray | None:
        """For each label. None if all are 1."""
        return None if self.loss_mask.dtype == bool else self.loss_mask[self.loss_mask != 0]

    def sequences(self) -> list[Sequence]:
        bounds = pairwise(accumulate(self.lengths, initial=0))
        return [
            Sequence(self.input_ids[start:end], self.loss_mask[start:end], images)
            for (start, end), images in zip(bounds, self.images, strict=True)
        ]

    def unpack(self) -> list[Example]:
        sequences = iter(self.sequences())
        examples = zip(self.example_sizes, self.is_good, strict=True)
        return [Example(*islice(sequences, size), is_good=is_good) for size, is_good in examples]


class ComputedWork(NamedTuple):
    """What the model computes, with each shared prefix counted once."""

    tokens: int
    # Pairs of a query and a key that it attends to.
    attention_pairs: int

    @classmethod
    def of(cls, micro_batches: Iterable[MicroBatch]) -> ComputedWork:
        tokens = 0
        squares = 0
        for batch in micro_batches:
            for length, shared in zip(batch.lengths, batch.shared, strict=True):
                tokens += length - shared
                squares += length**2 - shared**2
        return cls(tokens=tokens, attention_pairs=squares // 2)


@dataclass(frozen=True)
class Cursor:
    """How far a run has come. The names of its fields are keys in checkpoint.json."""

    step: int = 0
    # The epochs done, and the fraction of the run that they are.
    epoch: float = 0.0
    progress: float = 0.0
    # The next example: its epoch, its window in that epoch, its row in that window, and its number in that row.
    place: tuple[int, int, int, int] = (0, 0, 0, 0)
    ends_epoch: bool = False
    # Whether the model has been evaluated after this step, and after any.
    evaluated: bool = False
    ever_evaluated: bool = False


@dataclass
class SourceCounts:
    """What one source adds to a step. The names of its fields are keys in metrics.jsonl."""

    rows: int = 0
    examples: int = 0
    tokens: int = 0
    label_tokens: int = 0


@dataclass(frozen=True)
class StepInfo:
    """A step's totals over all ranks, or those of a part of a validation pass. `after` is where it leaves the run."""

    after: Cursor
    examples: int
    tokens: int
    label_tokens: int
    validation: bool
    # How many examples are up to each power of two long.
    lengths: dict[int, int] = field(default_factory=dict)
    # By name, if there are several. A part of a validation pass then has only one.
    sources: dict[str, SourceCounts] = field(default_factory=dict)
    # Under an objective of preferences, the labels of the chosen or good answers.
    chosen_tokens: int = 0


class Step(NamedTuple):
    """A global batch, before it is split over the ranks. `outcomes` has the rows that are read for the first time."""

    info: StepInfo
    examples: list[Example]
    outcomes: RowOutcomes
    # Under KTO, each prompt with another row's answer.
    mismatches: tuple[Example, ...] = ()


@dataclass
class RankBatch:
    """One rank's part of a step. Only rank 0 gets the step's `outcomes`."""

    info: StepInfo
    micro_batches: list[MicroBatch]
    outcomes: RowOutcomes
    # By all ranks together.
    computed: ComputedWork
    mismatches: list[MicroBatch] = field(default_factory=list)
