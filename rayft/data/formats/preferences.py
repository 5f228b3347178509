"""A chosen and a rejected answer. What the row has beside them is read as in supervised data."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from rayft.data.columns import NO_COLUMN, SIDES, Renames, find_marks, find_sides, plain_name
from rayft.data.examples import Sequence
from rayft.data.formats.answers import as_chat, read_answer
from rayft.data.formats.base import Content
from rayft.data.formats.chat import check_answers
from rayft.data.formats.layouts import Reading, interpret
from rayft.data.images.references import IMAGES
from rayft.data.messages import Conversation, Message
from rayft.data.parsing import is_missing
from rayft.data.rows import IDENTICAL_ANSWERS, BadRow

_DIFFERENT_PROMPTS = "different prompts"
_TOKEN_COLUMNS = ("input_ids", "labels", "attention_mask")
# In ms-swift's rows, the ordinary answer is the chosen one.
_BESIDE_THE_ANSWER = ("rejected_response", "rejected_messages")


def is_pair(row: Any, renames: Renames) -> bool:
    return isinstance(row, dict) and (_has_token_ids(row) or "rejected" in _filled_sides(row, renames))


def read_pair(row: dict[str, Any], renames: Renames) -> Reading:
    """The chosen side is the content. Each side learns only its answers after their common beginning."""
    if _has_token_ids(row):
        return _read_token_ids(row, renames)

    columns = _filled_sides(row, renames)
    rest = {name: value for name, value in row.items() if not find_sides((name,), renames)}
    readings = {side: read_answer(rest | {column: row[column]}, renames, column) for side, column in columns.items()}
    if "chosen" not in readings:
        empty_column = find_sides(tuple(row), renames).get("chosen")
        if empty_column and plain_name(columns["rejected"]) not in _BESIDE_THE_ANSWER:
            raise BadRow("no answer", f"{empty_column} is empty")
        readings["chosen"] = interpret(rest, renames)
    chosen = readings["chosen"]
    rejected = readings["rejected"]
    _learn_where_they_differ(as_chat(chosen.content), as_chat(rejected.content))
    return _as_pair(chosen.without_column(NO_COLUMN), columns)._replace(rejected=rejected.content)


def _filled_sides(row: dict[str, Any], renames: Renames) -> dict[str, str]:
    """A table that joins several shapes has empty cells. True or false under such a name is a flag, and no answer."""
    filled = [name for name, value in row.items() if not (is_missing(value) or value == "" or isinstance(value, bool))]
    return find_sides(tuple(filled), renames)


def _has_token_ids(row: dict[str, Any]) -> bool:
    return not is_missing(row.get("rejected_input_ids"))


def _read_token_ids(row: dict[str, Any], renames: Renames) -> Reading:
    chosen = _read_side_of_token_ids(row, renames, "chosen")
    rejected = _read_side_of_token_ids(row, renames, "rejected")
    # A prepared pair was checked as text. Its answers may begin with different parts that are not learned.
    if "content_hash" not in row:
        _check_same_prompt(chosen.content, rejected.content)
    columns = {side: f"{side}_input_ids" for side in SIDES}
    return chosen._replace(layout=replace(chosen.layout, columns=columns), rejected=rejected.content)


def _read_side_of_token_ids(row: dict[str, Any], renames: Renames, side: str) -> Reading:
    """With the images and the marks of the whole row."""
    if f"{side}_input_ids" not in row or f"{side}_labels" not in row:
        raise BadRow("malformed token ids", f"a pair needs {side}_input_ids and {side}_labels")
    own = {name: row[f"{side}_{name}"] for name in _TOKEN_COLUMNS if f"{side}_{name}" in row}
    if IMAGES in row:
        own[IMAGES] = row[IMAGES]
    # An attention mask has a name like a mark's, and a side's score is not about the row.
    of_the_row = [name for name in row if not name.endswith("attention_mask") and not name.startswith(tuple(SIDES))]
    marks = {name: row[name] for name in find_marks(of_the_row, renames, has_answer=False)}
    renames = tuple(rename for rename in renames if plain_name(rename[0]) in map(plain_name, marks))
    return interpret(marks | own, renames)


def _check_same_prompt(chosen: Content, rejected: Content) -> None:
    """Up to the first label of either side, since the prompt's last token may have merged with one answer's first."""
    assert isinstance(chosen, Sequence) and isinstance(rejected, Sequence)
    if not (chosen.loss_mask.any() and rejected.loss_mask.any()):
        return  # It is rejected later, for having no answer.
    length = min(np.flatnonzero(side.loss_mask)[0] for side in (chosen, rejected))
    if not np.array_equal(chosen.input_ids[:length], rejected.input_ids[:length]):
        raise BadRow(_DIFFERENT_PROMPTS, "the sides' token ids differ before the first label")


def _learn_where_they_differ(chosen: Conversation, rejected: Conversation) -> None:
    pairs = zip(chosen.messages, rejected.messages, strict=False)
    first = next((index for index, (one, other) in enumerate(pairs) if not _are_same(one, other)), None)
    if first is None and len(chosen.messages) == len(rejected.messages):
        raise BadRow(IDENTICAL_ANSWERS, "chosen and rejected say the same")
    if first is None:
        raise BadRow(_DIFFERENT_PROMPTS, "one side only continues the other")
    for chat in (chosen, rejected):
        role = chat.messages[first]["role"]
        if role != "assistant":
            raise BadRow(_DIFFERENT_PROMPTS, f"the sides differ in a {role} message, before any answer does")
        chat.learn_from(first)
        check_answers(chat)
    if all(message["role"] == "system" for message in chosen.messages[:first]):
        raise BadRow("no prompt", "no question comes before the answers")


def _are_same(one: Message, other: Message) -> bool:
    return one | {"content": one["content"].strip()} == other | {"content": other["content"].strip()}


def _as_pair(reading: Reading, sides: dict[str, str]) -> Reading:
    """For display, and for the warnings."""
    layout = reading.layout
    unused = tuple(column for column in layout.unused if not _is_about_a_side(plain_name(column)))
    named = replace(layout.format, name="preference pair")
    return reading._replace(layout=replace(layout, format=named, columns=layout.columns | sides, unused=unused))


def _is_about_a_side(name: str) -> bool:
    """As its score, or the model that wrote it."""
    return any(side in name for side in SIDES) and not any(word in name for word in ("reason", "think"))
