"""What a format is, and what its reader gets and returns."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from rayft.data.columns import Columns
from rayft.data.examples import Sequence
from rayft.data.messages import Conversation
from rayft.data.parsing import as_text
from rayft.data.rows import RowKind


class Document(NamedTuple):
    """Raw text. A large file is a series of parts, of which only the first begins it and only the last ends it."""

    text: str
    begins: bool = True
    ends: bool = True


Content = Conversation | Document | Sequence


@dataclass(slots=True)
class Fields:
    """The columns that a row's format uses. Both dicts have purposes as keys."""

    values: dict[str, Any]
    columns: dict[str, str]

    def text(self, purpose: str) -> str:
        """Empty if the row has no such column."""
        if purpose not in self.values:
            return ""
        return as_text(self.values[purpose], self.columns[purpose])


@dataclass(frozen=True, eq=False)
class Format:
    # For display.
    name: str
    kind: RowKind
    # The purposes of the columns that it reads. Every row of this format has the first.
    purposes: tuple[str, ...]
    matches: Callable[[Columns], bool]
    read: Callable[[Fields], Content]
    # If several columns could serve one of these purposes, the first is used. For other purposes that is an error.
    may_repeat: tuple[str, ...] = ()
    # For a format that has the columns of the plain messages: whether these messages, which are a list, are of it.
    recognizes: Callable[[list[Any]], bool] | None = None
