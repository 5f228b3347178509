"""Reads a row for an objective, and says which objective would suit a row that does not fit."""

from __future__ import annotations

from typing import Any

from rayft.config.objectives import Feedback
from rayft.data.columns import NO_COLUMN, Renames, find_marks, find_sides
from rayft.data.examples import Sequence
from rayft.data.formats.answers import as_chat, column_for, is_plain_text, read_answer
from rayft.data.formats.chat import check_answers
from rayft.data.formats.layouts import Reading, interpret
from rayft.data.formats.preferences import is_pair, read_pair
from rayft.data.formats.transcripts import transcript_messages
from rayft.data.marks import UNKNOWN_MARK, Mark, as_number
from rayft.data.messages import Conversation
from rayft.data.parsing import is_list_of_objects, is_missing
from rayft.data.rows import BadRow

_TO_SUPERVISED = "for answers that are all to be learned, use --objective sft"


def read_row(row: Any, renames: Renames, feedback: Feedback) -> Reading:
    if feedback == Feedback.NONE:
        return _read_supervised(row, renames)
    if is_pair(row, renames):
        return read_pair(row, renames)
    labels = _label_columns(row, renames)
    if feedback == Feedback.LABELS and labels:
        return _read_labelled(row, renames, labels)
    raise _unsuited(row, renames, feedback, has_label=bool(labels))


def _read_supervised(row: Any, renames: Renames) -> Reading:
    try:
        return interpret(row, renames)
    except BadRow as error:
        if error.reason not in ("unknown columns", "no answer") or not is_pair(row, renames):
            raise
        raise BadRow(error.reason, f"it is a preference pair; use --objective dpo{_how_to_learn_chosen(row)}") from None


def _how_to_learn_chosen(row: dict[str, Any]) -> str:
    column = find_sides(tuple(row), ()).get("chosen")
    if (
        column is None
        or isinstance(row.get("input"), dict)
        or isinstance(row[column], dict)
        or transcript_messages(row[column])
    ):
        return ""
    is_whole = is_list_of_objects(row[column]) and len(row[column]) > 1
    purpose = "messages" if is_whole else "response"
    return f""", or learn the better answers with --columns '{{"{column}": "{purpose}"}}'"""


def _label_columns(row: Any, renames: Renames) -> list[str]:
    if not isinstance(row, dict):
        return []
    marks = find_marks(list(row), renames, has_answer=True)
    columns = [column for column, mark in marks.items() if mark in (Mark.GOOD, Mark.LABEL)]
    filled = [column for column in columns if not is_missing(row[column]) and row[column] != ""]
    # Beside a kto_tag, a label is something else.
    return [column for column in filled if marks[column] == Mark.GOOD] or filled


def _read_labelled(row: dict[str, Any], renames: Renames, labels: list[str]) -> Reading:
    verdicts = {as_number(row[column]) for column in labels}
    if verdicts not in ({0}, {1}):
        given = " and ".join(f"{column} is {row[column]!r:.50}" for column in labels)
        raise BadRow(UNKNOWN_MARK, f"{given}; give true or false")
    # Read as a good answer, since a bad one would be left out.
    others = [column for column, mark in find_marks(list(row), renames, has_answer=True).items() if mark == Mark.LABEL]
    row = row | dict.fromkeys([*others, *labels], True)
    column = column_for("response", row, renames)
    if column and not is_plain_text(row, renames, column):
        reading = read_answer(row, renames, column).without_column(NO_COLUMN)
        check_answers(as_chat(reading.content))
    else:
        reading = interpret(row, renames)
    if not isinstance(reading.content, Sequence):
        _learn_only_the_last_round(as_chat(reading.content))
    return reading._replace(is_good=verdicts == {1})


def _learn_only_the_last_round(chat: Conversation) -> None:
    """The label is about the answer to the last question, with its calls of tools."""
    chat.learn_from(chat.last_question(before=chat.learned[-1]) or 0)


def _unsuited(row: Any, renames: Renames, feedback: Feedback, has_label: bool) -> BadRow:
    if isinstance(row, dict):
        column = find_sides(tuple(row), renames).get("rejected")
        if column and not has_label:
            return BadRow("no answer", f"{column} holds no answer")
    if feedback == Feedback.LABELS:
        cure = """name its column with --columns '{"COLUMN": "kto_tag"}'"""
        return BadRow("no label", f"kto needs true or false under label or kto_tag; {cure}; {_TO_SUPERVISED}")
    if has_label:
        return BadRow("not a pair", "it has one answer and a label; use --objective kto")
    cure = """name them with --columns '{"COLUMN": "chosen", "COLUMN": "rejected"}'"""
    return BadRow("not a pair", f"it lacks a chosen and a rejected answer; {cure}; {_TO_SUPERVISED}")
