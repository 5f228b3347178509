"""The forms of the data between the tokenizer and the model."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import accumulate, islice, pairwise
from typing import NamedTuple

import numpy as np

# The reason for rejecting a row that does not fit max_length. Like every reason, it is a key in stored files.
TOO_LONG = "too long"
# Rows that the data itself asks to leave out. They are listed with the rejects, and never stop a run.
MARKED_BAD = "marked as bad"
MARKED_NO_LOSS = "marked not to learn"
LEFT_OUT = (MARKED_BAD, MARKED_NO_LOSS)
IDENTICAL_ANSWERS = "identical answers"
# The label of a token that is not learned, as in transformers.
IGNORE_INDEX = -100
_LONGEST_DETAIL = 300


class Origin(NamedTuple):
    """Where a row is. `line` counts from the byte at `offset`, as a byte range does not know the lines before it."""

    source: str
    line: int
    offset: int = 0
    # Which entry of `dataset`, or of `val_dataset`, the row came from.
    entry: int = 0
    # Of the range of lines that begins at `offset`, if the row was read as a part of one.
    chunk_bytes: int = 0
    chunk_lines: int = 0


class LineSpan(NamedTuple):
    """How many lines a file has between two bytes."""

    source: str
    start: int
    stop: int
    lines: int
    # If so, the number of lines before `start` will be asked for.
    has_rejects: bool


class BadRow(Exception):
    """Why a row cannot be used. Rejects are counted by `reason`; `detail` is about this row alone."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(reason, detail)
        self.reason = reason
        self.detail = detail[:_LONGEST_DETAIL]


def flag_to_ignore(column: str) -> str:
    """The cure for a column that is taken for something else."""
    return f"""--columns '{{"{column}": "ignore"}}'"""


class Reject(NamedTuple):
    origin: Origin
    reason: str
    detail: str


class ImageFile(NamedTuple):
    """An image that was found to be whole."""

    # For display.
    name: str
    # Where it is, or its content if the row has brought that.
    source: str | bytes
    digest: bytes
    # Width and height, when it is upright.
    size: tuple[int, int]


class Images(NamedTuple):
    """Those of one sequence, and the positions of each one's tokens."""

    files: tuple[ImageFile, ...]
    spans: tuple[range, ...]

    @property
    def key(self) -> bytes:
        """Equal for the same images in the same order, wherever they stand."""
        return b"".join(file.digest for file in self.files)

    @property
    def carried_bytes(self) -> int:
        return sum(len(file.source) for file in self.files if isinstance(file.source, bytes))


def image_key(images: Images | None) -> bytes:
    return images.key if images else b""


def same_images_until(one: Images | None, other: Images | None, length: int) -> int:
    """How many of `length` equal tokens are also equal inputs. Different images have the same token ids."""
    if image_key(one) == image_key(other):
        return length
    return min([length, *(images.spans[0].start for images in (one, other) if images)])


class Sequence(NamedTuple):
    """Token ids, and for each whether it is a label. The first never is, since nothing predicts it.

    If some label has another weight than 1, `loss_mask` is float32 and holds the weights. Otherwise it is bool.
    """

    input_ids: np.ndarray
    loss_mask: np.ndarray
    images: Images | None = None


class Example:
    """Sequences that always stay in one micro-batch, in order. A chat is one sequence, and a preference pair two."""

    __slots__ = ("is_good", "sequences", "tokens")

    def __init__(self, *sequences: Sequence, is_good: bool = True) -> None:
        self.sequences = sequences
        # False for an answer that the model should learn to avoid. A pair has the chosen answer first.
        self.is_good = is_good
        # A plain loop, since the coordinator runs it for every example of the data and `sum` is slower.
        self.tokens = 0
        for sequence in sequences:
            self.tokens += len(sequence.input_ids)

    @property
    def longest_sequence(self) -> int:
        """The length that max_length limits."""
        return max([len(sequence.input_ids) for sequence in self.sequences])


def count_labels(examples: list[Example]) -> int:
    masks = [sequence.loss_mask for example in examples for sequence in example.sequences]
    return int(np.count_nonzero(np.concatenate(masks))) if masks else 0


def image_spans(examples: list[Example]) -> list[range]:
    sequences = [sequence for example in examples for sequence in example.sequences]
    return [span for sequence in sequences if sequence.images for span in sequence.images.spans]


def count_image_bytes(examples: list[Example]) -> int:
    """Of the images that travel with their rows."""
    return sum(
        sequence.images.carried_bytes for example in examples for sequence in example.sequences if sequence.images
    )


def count_chosen_labels(examples: list[Example]) -> int:
    """Without those of rejected and bad answers."""
    return sum(int(np.count_nonzero(example.sequences[0].loss_mask)) for example in examples if example.is_good)


def next_power_of_two(length: int) -> int:
    """The smallest power of two that is at least `length`."""
    return 1 << (length - 1).bit_length()


class RowKind(StrEnum):
    """What a row holds, whatever its format."""

    CHAT = "chat"
    DOCUMENT = "document"
    TOKEN_IDS = "token_ids"


@dataclass(slots=True)
class Row:
    """One row of the data: its examples, or why it has none."""

    origin: Origin
    examples: list[Example] = field(default_factory=list)
    reject: Reject | None = None
    # None if the row could not be read in any format.
    kind: RowKind | None = None
    # The format and its columns, for display only.
    format: str = ""
    truncated: bool = False
    # Equal for rows that say the same. It is 0 if the row could not be read.
    content_hash: int = 0


@dataclass
class RowOutcomes:
    """What became of some rows."""

    kept: int = 0
    truncated: int = 0
    rejects: list[Reject] = field(default_factory=list)
    validation: bool = False
    # Of the chunks that were read with them. A resumed run tells those of its first window again.
    line_spans: list[LineSpan] = field(default_factory=list, compare=False)

    @classmethod
    def of(cls, rows: Iterable[Row]) -> RowOutcomes:
        outcomes = cls()
        for row in rows:
            outcomes.add(row)
        return outcomes

    def add(self, row: Row) -> None:
        if row.reject:
            self.rejects.append(row.reject)
        else:
            self.kept += 1
            self.truncated += row.truncated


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
