"""Warns about what the sampled rows have and the model would not see, and about marks that may not be meant as such."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from rayft.config.objectives import Feedback
from rayft.data.columns import IGNORE, find_sides, is_filled, plain_name, seems_to_matter
from rayft.data.examples import Sequence
from rayft.data.formats import Content, Reading
from rayft.data.messages import Conversation
from rayft.data.parts import texts_in
from rayft.data.row_rules import RowRules
from rayft.data.rows import LEFT_OUT, MARKED_BAD, flag_to_ignore
from rayft.data.sample import Sample
from rayft.data.tokenization import parse_record

# A text with this many characters is unlikely to be a name or a tag. In some scripts, a word is one or two.
_LONG_TEXT = 80
_LONG_TEXT_WITHOUT_SPACES = 40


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
        column = layout.weight_column
        yield f"The column {column} scales the loss of its row. If it should not, use {flag_to_ignore(column)}."
    for column in layout.unused:
        if _is_lost(row[column], content, any_length=seems_to_matter(column)):
            is_side = find_sides((column,), ())
            yield unused_column(column) + (" To learn from the preferences, use --objective dpo." if is_side else "")
    if not isinstance(content, Conversation):
        return
    for name, value in content.unused.items():
        is_column = name in layout.columns.values()
        if is_column and _is_lost(value, content, any_length=True):
            yield f"The column {name} is not used in some rows: it holds only a name, or the messages have their own."
        elif _is_lost(value, content, any_length=False):
            yield f"Some messages have text under {name}, which is not used. Put it in their content."


def _is_lost(value: Any, content: Content, any_length: bool) -> bool:
    """A text that the row also has where it is used, such as a copy of the first question, is not lost."""
    if not is_filled(value):
        return False
    if not any_length and not any(map(_is_long, texts_in(value))):
        return False
    if any_length and not isinstance(value, str):
        return True
    if isinstance(content, Sequence):
        # Its texts were tokenized before.
        return any_length
    seen = [content.messages, content.documents] if isinstance(content, Conversation) else content.text
    shown = list(texts_in(seen))
    for text in texts_in(value):
        if _is_long(text) and not any(text in other for other in shown):
            return True
        if any_length and not _is_long(text) and text not in shown:
            return True
    return False


def _is_long(text: str) -> bool:
    if text.isascii():
        return len(text) >= _LONG_TEXT and " " in text
    return len(text) >= (_LONG_TEXT if " " in text else _LONG_TEXT_WITHOUT_SPACES)
