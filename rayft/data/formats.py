"""Recognizes a row's format by its columns.

To add a format:
1. Give each new purpose its column names in `columns.COLUMN_NAMES`.
2. Write its reader in readers.py. It returns a `Conversation`, a `Document` or a `Sequence`, or raises `BadRow`.
3. Add a `Format` to `FORMATS`. The first one that matches a row is used.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from rayft.data import readers
from rayft.data.columns import Columns, Renames, find_purposes, plain_name, purpose_of, seems_to_matter
from rayft.data.examples import BadRow, RowKind
from rayft.data.messages import Conversation
from rayft.data.parsing import is_missing
from rayft.data.readers import Content, Document, Fields, is_list_of_objects

__all__ = ["FORMATS", "Document", "Format", "Layout", "interpret", "plain_name", "purpose_of"]

# Lists of column names are cut to these many characters in messages.
_SHOWN_UNUSED = 80
_SHOWN_UNKNOWN = 180


@dataclass(frozen=True)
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


def _is_token_ids(columns: Columns) -> bool:
    return columns.has("input_ids") and columns.chosen.issubset(TOKEN_IDS.purposes)


def _is_text(columns: Columns) -> bool:
    if "text" in columns.chosen:
        return True
    return columns.has("text") and not columns.has_any("messages", "prompt", "response")


def _is_messages(columns: Columns) -> bool:
    if "messages" in columns.chosen:
        return True
    user_chose_the_pair = _is_prompt_and_response(columns) and bool(columns.chosen & {"prompt", "response"})
    return columns.has("messages") and not user_chose_the_pair


def _is_prompt_and_response(columns: Columns) -> bool:
    return columns.has("prompt", "response")


TOKEN_IDS = Format(
    name="token ids",
    kind=RowKind.TOKEN_IDS,
    purposes=("input_ids", "labels", "attention_mask", "label_mask"),
    matches=_is_token_ids,
    read=readers.read_token_ids,
)
TEXT = Format(name="text", kind=RowKind.DOCUMENT, purposes=("text",), matches=_is_text, read=readers.read_text)
MESSAGES = Format(
    name="messages",
    kind=RowKind.CHAT,
    purposes=("messages", "response", "system", "tools", "chat_template_kwargs"),
    matches=_is_messages,
    read=readers.read_messages,
    may_repeat=("response",),
)
PROMPT_AND_RESPONSE = Format(
    name="prompt and response",
    kind=RowKind.CHAT,
    purposes=(
        "prompt",
        "input",
        "context",
        "response",
        "reasoning",
        "system",
        "history",
        "tools",
        "chat_template_kwargs",
    ),
    matches=_is_prompt_and_response,
    read=readers.read_prompt_and_response,
)
FORMATS = [TOKEN_IDS, TEXT, MESSAGES, PROMPT_AND_RESPONSE]


@dataclass(frozen=True)
class Layout:
    """A format, and which columns of a row it reads."""

    format: Format
    # The column for each purpose.
    columns: dict[str, str]
    media: tuple[str, ...] = ()
    unused: tuple[str, ...] = ()

    @cached_property
    def description(self) -> str:
        columns = ", ".join(self.columns.values())
        if self.unused:
            columns += "; not " + ", ".join(self.unused)[:_SHOWN_UNUSED]
        return valid_unicode(f"{self.format.name} ({columns})")

    def overlooked(self, row: dict[str, Any]) -> list[str]:
        """The unused columns that are filled, and whose names suggest that they matter."""
        named = [column for column in self.unused if seems_to_matter(column)]
        return [column for column in named if not is_missing(row[column]) and row[column] not in ("", [])]


_PLAIN_FILE = Layout(format=TEXT, columns={"text": "plain file"})


def valid_unicode(text: str) -> str:
    """JSON can hold lone surrogates, which UTF-8 and so Arrow cannot. They are written as escapes."""
    return text.encode(errors="backslashreplace").decode()


def interpret(row: Any, renames: Renames, system: str | None) -> tuple[Layout, Content]:
    """A parsed row's layout and content. Raises `BadRow` if it has none."""
    if isinstance(row, Document):
        return _PLAIN_FILE, row
    if is_list_of_objects(row):
        row = {"messages": row}
    if not isinstance(row, dict):
        raise BadRow("not an object", "each row must be a JSON object")
    layout = _layout_of(row, renames)
    for column in layout.media:
        if row[column] and not is_missing(row[column]):
            # Every name of a media column starts with image, audio or video.
            medium = plain_name(column)[: len("image")]
            raise BadRow(f"has {medium}", f"in the column {column}")
    values = {purpose: row[column] for purpose, column in layout.columns.items()}
    fields = Fields(values=values, columns=layout.columns, default_system=system)
    content = layout.format.read(fields)
    if isinstance(content, Conversation):
        readers.finish_chat(content, fields)
    return layout, content


def _layout_of(row: dict[str, Any], renames: Renames) -> Layout:
    """A table that joins several formats has all their columns, and nulls in those that a row does not use."""
    try:
        layout = _detect(tuple(row), renames)
    except BadRow:
        without_nulls = _detect_without_nulls(row, renames)
        if without_nulls is None:
            _refuse_wrapped_rows(row)
            raise
        return without_nulls
    main_column = next(iter(layout.columns.values()))
    if is_missing(row[main_column]):
        return _detect_without_nulls(row, renames) or layout
    return layout


def _detect_without_nulls(row: dict[str, Any], renames: Renames) -> Layout | None:
    filled = tuple(column for column, value in row.items() if not is_missing(value))
    try:
        return _detect(filled, renames)
    except BadRow:
        return None


def _refuse_wrapped_rows(row: dict[str, Any]) -> None:
    """Names the mistake in a file like {"data": [ROW, ROW, ...]}."""
    for key, value in row.items():
        if not is_list_of_objects(value):
            continue
        is_message = "role" in value[0] or "from" in value[0]
        if not is_message and _detect_without_nulls(value[0], renames=()):
            raise BadRow("rows inside an object", f"save the list under {key!r} as a JSON array or JSONL of its own")


@lru_cache(maxsize=1024)
def _detect(names: tuple[str, ...], renames: Renames) -> Layout:
    columns = find_purposes(names, renames)
    matching = next((candidate for candidate in FORMATS if candidate.matches(columns)), None)
    if matching is None:
        raise _no_format(names, columns)
    used = {}
    for purpose in matching.purposes:
        candidates = columns.found.get(purpose, [])
        if len(candidates) > 1 and purpose not in matching.may_repeat:
            fix = f"""--columns '{{"{candidates[0]}": "{purpose}"}}'"""
            raise BadRow("ambiguous columns", f"{' or '.join(candidates)} could be the {purpose}; choose with {fix}")
        if candidates:
            used[purpose] = candidates[0]
    renamed = {plain_name(column) for column, _ in renames}
    unused = [name for name in names if name not in used.values() and plain_name(name) not in renamed]
    return Layout(format=matching, columns=used, media=tuple(columns.found.get("media", ())), unused=tuple(unused))


def _no_format(names: tuple[str, ...], columns: Columns) -> BadRow:
    listed = ", ".join(names)
    recognized = sum(len(candidates) for candidates in columns.found.values())
    if columns.has("prompt") and not columns.has("text") and recognized == len(names):
        return BadRow("no answer", f"the row has only: {listed}")
    fix = """--columns '{"COLUMN": "prompt", "COLUMN": "response"}'"""
    return BadRow("unknown columns", f"{listed[:_SHOWN_UNKNOWN] or 'none'}; name them with {fix}")
