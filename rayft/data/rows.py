"""A row of the data: where it is, and its examples or why it has none."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from rayft.data.examples import Example

# The reason for rejecting a row that does not fit max_length. Like every reason, it is a key in stored files.
TOO_LONG = "too long"
# Rows that the data itself asks to leave out. They are listed with the rejects, and never stop a run.
MARKED_BAD = "marked as bad"
MARKED_NO_LOSS = "marked not to learn"
LEFT_OUT = (MARKED_BAD, MARKED_NO_LOSS)
IDENTICAL_ANSWERS = "identical answers"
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
