"""Finds a row's format, and the column for each of its purposes."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from rayft.data.columns import (
    NO_COLUMN,
    Columns,
    Renames,
    find_marks,
    find_purposes,
    find_sides,
    plain_name,
    purpose_of,
)
from rayft.data.examples import Sequence
from rayft.data.formats import anthropic, bedrock, gemini, messages, pairs, text, token_ids, turn_pairs
from rayft.data.formats.base import Content, Document, Fields, Format
from rayft.data.formats.chat import finish_chat
from rayft.data.images.references import HAS_IMAGE, MISPLACED, Reference, attach_images, images_of, references_in
from rayft.data.marks import Mark, row_weight
from rayft.data.messages import Conversation
from rayft.data.parsing import as_list, is_list_of_objects, is_missing, valid_unicode
from rayft.data.parts import REFUSED_MEDIA
from rayft.data.rows import MARKED_NO_LOSS, BadRow, RowKind

# By their columns. A format that has `recognizes` is also tried on the rows of the plain messages.
FORMATS = [
    token_ids.FORMAT,
    text.FORMAT,
    bedrock.FORMAT,
    messages.FORMAT,
    anthropic.FORMAT,
    turn_pairs.FORMAT,
    pairs.FORMAT,
    gemini.FORMAT,
]
# Lists of column names are cut to these many characters in messages.
_SHOWN_UNUSED = 80
_SHOWN_UNKNOWN = 180


@dataclass(frozen=True, eq=False)
class Layout:
    """A format, and which columns of a row it reads."""

    format: Format
    # The column for each purpose.
    columns: dict[str, str]
    marks: dict[str, Mark] = field(default_factory=dict)
    media: tuple[str, ...] = ()
    # The columns that may hold the row's images, each with its purpose.
    images: dict[str, str] = field(default_factory=dict)
    unused: tuple[str, ...] = ()

    @cached_property
    def description(self) -> str:
        marks = [column for column in self.marks if column not in self.unused]
        columns = ", ".join([*self.columns.values(), *self.images, *marks])
        if self.unused:
            columns += "; not " + ", ".join(self.unused)[:_SHOWN_UNUSED]
        return valid_unicode(f"{self.format.name} ({columns})")

    @property
    def weight_column(self) -> str:
        """Of a row whose weight is not 1."""
        return next(column for column, mark in self.marks.items() if mark == Mark.WEIGHT)

    @cached_property
    def relatives(self) -> list[Layout]:
        """The same columns under the formats that only the messages tell apart."""
        return [replace(self, format=other) for other in FORMATS if other.recognizes]


class Reading(NamedTuple):
    layout: Layout
    content: Content
    # The factor for the whole row's loss.
    weight: float = 1.0
    # Of preference data: the worse side of a pair, whose better side is `content`, or whether `content` is good.
    rejected: Content | None = None
    is_good: bool = True
    # Those of a row of token ids. A chat has them in its messages.
    images: tuple[Reference, ...] = ()

    @property
    def may_have_images(self) -> bool:
        """Quick, since every row is asked."""
        sides = (self.content, self.rejected)
        return bool(self.layout.images) or any(getattr(side, "has_image_parts", False) for side in sides)

    @property
    def references(self) -> list[Reference]:
        """Of all its images."""
        sides = [side for side in (self.content, self.rejected) if isinstance(side, Conversation)]
        return [*self.images, *(reference for chat in sides for reference in images_of(chat.messages))]

    def with_unused(self, columns: list[str]) -> Reading:
        return self._replace(layout=replace(self.layout, unused=(*self.layout.unused, *columns)))

    def without_column(self, name: str) -> Reading:
        """For one that the row itself does not have."""
        columns = {purpose: column for purpose, column in self.layout.columns.items() if column != name}
        return self._replace(layout=replace(self.layout, columns=columns))


_PLAIN_FILE = Layout(format=text.FORMAT, columns={"text": "plain file"})


def interpret(row: Any, renames: Renames, needs_answer: bool = True) -> Reading:
    """Reads a parsed row. Raises `BadRow` if it has nothing to learn, or without `needs_answer` nothing to answer."""
    if isinstance(row, Document):
        return Reading(_PLAIN_FILE, row)
    if is_list_of_objects(row):
        row = {"messages": row}
    if not isinstance(row, dict):
        raise BadRow("not an object", "each row must be a JSON object")
    if not needs_answer:
        row = _with_answer_column(row, renames)
    layout = _layout_of(row, renames)
    weight = row_weight(row, layout.marks)
    if not weight:
        raise BadRow(MARKED_NO_LOSS, f"by {', '.join(layout.marks)}")
    for column in layout.media:
        if row[column] and not is_missing(row[column]):
            raise _refused_medium(column)
    values = {purpose: row[column] for purpose, column in layout.columns.items()}
    if layout.format is messages.FORMAT:
        values["messages"] = as_list(values["messages"], layout.columns["messages"])
        layout = _by_messages(layout, values["messages"])
    fields = Fields(values=values, columns=layout.columns)
    content = layout.format.read(fields)
    if isinstance(content, Conversation):
        finish_chat(content, fields, needs_answer)
    reading = Reading(layout, content, weight)
    has_parts = isinstance(content, Conversation) and content.has_image_parts
    return _with_images(reading, row) if layout.images or has_parts else reading


def _refused_medium(column: str) -> BadRow:
    medium = next((medium for medium in REFUSED_MEDIA if medium in plain_name(column)), None)
    if medium:
        return BadRow(f"has {medium}", f"in the column {column}; rayft takes text and images")
    return BadRow(HAS_IMAGE, f"in the column {column}; both sides of a pair need the same images")


def _with_images(reading: Reading, row: dict[str, Any]) -> Reading:
    layout = reading.layout
    by_column = {column: references_in(row[column], column) for column in layout.images}
    filled = [column for column, references in by_column.items() if references]
    if any(by_column[column] != by_column[filled[0]] for column in filled):
        fix = f"""--columns '{{"{filled[0]}": "{layout.images[filled[0]]}", "{filled[-1]}": "ignore"}}'"""
        raise BadRow("ambiguous columns", f"{' or '.join(filled)} could be the images; choose with {fix}")
    column = filled[0] if filled else "the row"
    references = by_column.get(column, [])
    content = reading.content
    if isinstance(content, Sequence):
        return reading._replace(images=tuple(references))
    if isinstance(content, Document) and references:
        raise BadRow(MISPLACED, f"raw text has no place for {column}; give a prompt and a response")
    if isinstance(content, Conversation) and (references or content.has_image_parts):
        attach_images(content.messages, references, column, may_prepend=layout.images.get(column) == "image")
    return reading


def _with_answer_column(row: dict[str, Any], renames: Renames) -> dict[str, Any]:
    """A prompt alone is read as a prompt with an empty response."""
    columns = find_purposes(tuple(row), renames)
    is_prompt_alone = columns.has("prompt") and not any(candidate.matches(columns) for candidate in FORMATS)
    return row | {NO_COLUMN: ""} if is_prompt_alone else row


def _by_messages(layout: Layout, turns: list[Any]) -> Layout:
    if turns:
        for other in layout.relatives:
            if other.format.recognizes and other.format.recognizes(turns):
                return other
    return layout


def looks_like_a_row(value: Any) -> bool:
    """Whether it has the columns of a format, and is no message."""
    if not isinstance(value, dict) or "role" in value or "from" in value:
        return False
    return _detect_without_nulls(value, renames=()) is not None or len(find_sides(tuple(value), ())) == 2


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
    """Names the mistake in a line like {"data": [ROW, ROW, ...]}. A whole file of that form is read."""
    if any(map(purpose_of, row)):
        return  # The list is a part of this row.
    for key, value in row.items():
        if is_list_of_objects(value) and looks_like_a_row(value[0]):
            raise BadRow("rows inside an object", f"save the list under {key!r} as a JSON array or JSONL of its own")


@lru_cache(maxsize=1024)
def _detect(names: tuple[str, ...], renames: Renames) -> Layout:
    columns = find_purposes(names, renames)
    matching = next((candidate for candidate in FORMATS if candidate.matches(columns)), None)
    if matching is None:
        raise _no_format(names, columns, renames)
    used = {}
    for purpose in matching.purposes:
        candidates = columns.found.get(purpose, [])
        if len(candidates) > 1 and purpose not in matching.may_repeat:
            fix = f"""--columns '{{"{candidates[0]}": "{purpose}"}}'"""
            raise BadRow("ambiguous columns", f"{' or '.join(candidates)} could be the {purpose}; choose with {fix}")
        if candidates:
            used[purpose] = candidates[0]
    renamed = {plain_name(column) for column, _ in renames}
    images = {name: purpose for purpose in ("images", "image") for name in columns.found.get(purpose, ())}
    others = [name for name in names if name not in used.values() and name not in images]
    marks = find_marks(others, renames, has_answer=matching.kind == RowKind.CHAT)
    unused = [name for name in others if marks.get(name) in (None, Mark.UNCLEAR) and plain_name(name) not in renamed]
    media = tuple(columns.found.get("media", ()))
    return Layout(format=matching, columns=used, marks=marks, media=media, images=images, unused=tuple(unused))


def _no_format(names: tuple[str, ...], columns: Columns, renames: Renames) -> BadRow:
    listed = ", ".join(names)
    recognized = sum(len(candidates) for candidates in columns.found.values())
    if columns.has("prompt") and not columns.has("text") and recognized == len(names):
        return BadRow("no answer", f"the row has only: {listed}")
    absent = [column for column, _ in renames if plain_name(column) not in map(plain_name, names)]
    if absent:
        problem = f"--columns names {', '.join(absent)}, and the row has only: {listed[:_SHOWN_UNKNOWN]}"
        return BadRow("unknown columns", problem)
    fix = """--columns '{"COLUMN": "prompt", "COLUMN": "response"}'"""
    return BadRow("unknown columns", f"{listed[:_SHOWN_UNKNOWN] or 'none'}; name them with {fix}")
