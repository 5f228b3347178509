"""Warns about what the sampled rows have and the model would not see, and about marks that may not be meant as such."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from rayft.config.objectives import Feedback
from rayft.data.columns import IGNORE, Renames, find_sides, plain_name, seems_to_matter
from rayft.data.examples import LEFT_OUT, MARKED_BAD, RowKind, Sequence, flag_to_ignore
from rayft.data.formats import Content, Reading
from rayft.data.marks import Mark, as_number, mark_named, says_bad
from rayft.data.messages import Conversation
from rayft.data.parsing import is_missing
from rayft.data.row_rules import RowRules
from rayft.data.sample import Sample
from rayft.data.tokenization import parse_record
from rayft.errors import InputError

# A text with this many characters is unlikely to be a name or a tag. In some scripts, a word is one or two.
_LONG_TEXT = 80
_LONG_TEXT_WITHOUT_SPACES = 40


def meanings_of_labels(samples: list[Sample], renames: Renames) -> dict[str, str]:
    """The purpose of each column named `label`, which says whether an answer is good, or else names a class."""
    renamed = {plain_name(column) for column, _ in renames}
    meanings: dict[str, str] = {}
    for sample in samples:
        values = defaultdict(list)
        for row in sample.objects():
            for column, value in row.items():
                if mark_named(column) == Mark.LABEL and _is_filled(value) and plain_name(column) not in renamed:
                    values[plain_name(column)].append(value)
        is_chats = any(
            row.kind == RowKind.CHAT or (row.reject and row.reject.reason == MARKED_BAD) for row in sample.rows
        )
        for column, labels in values.items() if is_chats else ():
            meaning = _meaning(labels)
            if meaning and meanings.setdefault(column, meaning) != meaning:
                raise InputError(
                    f"The column {column} marks bad answers in one source, and holds classes in another. "
                    "Rename it to kto_tag in the first."
                )
    return meanings


def _meaning(labels: list[Any]) -> str | None:
    """None if all say that the answer is good."""
    numbers = {as_number(label) for label in labels}
    if any(map(says_bad, labels)) and numbers <= {0, 1, None}:
        return "kto_tag"
    return None if numbers == {1} else IGNORE


def unused_column(column: str) -> str:
    fix = f"""Give it a purpose with --columns, or '{{"{column}": "ignore"}}' if that is meant."""
    return f"The column {column} is not used. {fix}"


def column_warnings(rules: RowRules, samples: list[Sample]) -> Iterator[str]:
    used: set[str] = set()
    warnings: dict[str, None] = {}
    for sample in samples:
        for record, row in zip(sample.records, sample.rows, strict=True):
            if row.reject and row.reject.reason in LEFT_OUT:
                used.add(row.reject.detail.partition(" is ")[0])
                warnings.setdefault(_left_out(row.reject.reason, row.reject.detail, rules.feedback))
            if row.examples:
                value = parse_record(record)
                reading = rules.read(value)
                used.update(reading.layout.columns.values(), reading.layout.marks)
                warnings.update(dict.fromkeys(_row_warnings(value, reading)))
    yield from warnings
    used_names = {plain_name(column) for column in used}
    for column, purpose in rules.renames:
        # A column under its own name only says which format is meant, where a row has several.
        if used and purpose not in (IGNORE, column) and plain_name(column) not in used_names:
            yield f"columns: no sampled row uses a column named {column!r}."


def _left_out(reason: str, detail: str, feedback: Feedback) -> str:
    text = f"Rows that are {reason} are left out ({detail})."
    if reason != MARKED_BAD:
        return text
    column = detail.partition(" is ")[0]
    text += f" If that column means something else, use {flag_to_ignore(column)}."
    return f"{text} To learn from them too, use --objective kto." if feedback == Feedback.NONE else text


def _row_warnings(row: Any, reading: Reading) -> Iterator[str]:
    layout = reading.layout
    content = reading.content
    if reading.weight != 1:
        column = next(column for column, mark in layout.marks.items() if mark == Mark.WEIGHT)
        yield f"The column {column} scales the loss of its row. If it should not, use {flag_to_ignore(column)}."
    for column in layout.unused:
        if _is_lost(row[column], content, any_length=seems_to_matter(column)):
            is_side = find_sides((column,), ())
            yield unused_column(column) + (" To learn from the preferences, use --objective dpo." if is_side else "")
    for name, value in content.unused.items() if isinstance(content, Conversation) else ():
        is_column = name in layout.columns.values()
        if is_column and _is_lost(value, content, any_length=True):
            yield f"The column {name} is not used in some rows: it holds only a name, or the messages have their own."
        elif _is_lost(value, content, any_length=False):
            yield f"Some messages have text under {name}, which is not used. Put it in their content."


def _is_filled(value: Any) -> bool:
    return not is_missing(value) and value not in ("", [])


def _is_lost(value: Any, content: Content, any_length: bool) -> bool:
    """A text that the row also has where it is used, such as a copy of the first question, is not lost."""
    if not _is_filled(value) or not (any_length or any(map(_is_long, _texts_in(value)))):
        return False
    if any_length and not isinstance(value, str):
        return True
    if isinstance(content, Sequence):
        # Its texts were tokenized before.
        return any_length
    shown = list(
        _texts_in([content.messages, content.documents] if isinstance(content, Conversation) else content.text)
    )
    for text in map(str.strip, _texts_in(value)):
        if _is_long(text) and not any(text in other for other in shown):
            return True
        if any_length and not _is_long(text) and not any(text == other.strip() for other in shown):
            return True
    return False


def _is_long(text: str) -> bool:
    if text.isascii():
        return len(text) >= _LONG_TEXT and " " in text
    return len(text) >= (_LONG_TEXT if " " in text else _LONG_TEXT_WITHOUT_SPACES)


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(item)
