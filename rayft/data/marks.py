"""Reads what a row, a message or a part says about its own loss. A mark that is not understood rejects the row."""

from __future__ import annotations

import math
import re
from contextlib import suppress
from enum import Enum, auto
from functools import lru_cache
from itertools import groupby
from typing import Any, NamedTuple

from rayft.data.parsing import as_list, is_missing
from rayft.data.rows import MARKED_BAD, BadRow, flag_to_ignore

UNKNOWN_MARK = "unknown mark"
UNSUPPORTED_WEIGHT = "unsupported weight"
_TRUE = ("true", "yes", "y", "t", "on", "good", "desirable", "chosen")
_FALSE = ("false", "no", "n", "f", "off", "bad", "undesirable", "rejected")
# More would overflow in 16 bits, and is more likely a column with another meaning.
_LARGEST_WEIGHT = 1000
# A key of a message or a part that probably says something about the loss.
_LOOKS_LIKE_A_MARK = re.compile(r"(?<!g)loss|weight|mask|(?<!s)train|learn")
# In a column named `label`, these are more likely answers or classes.
_NO_VERDICT = ("no", "n", "f", "off")


class Mark(Enum):
    # A factor for the loss. True is 1, and false is 0.
    WEIGHT = auto()
    # True or false. Some data has a measured loss under such a name, which must not become a factor.
    LEARN = auto()
    SKIP = auto()
    GOOD = auto()
    # Also the name of a class, so only false and 0 mean something.
    LABEL = auto()
    # A column whose name is like a mark's. It rejects the rows in which it may ask for no loss.
    UNCLEAR = auto()


_NAMES = {
    Mark.WEIGHT: ("weight", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask", "sample_weight"),
    Mark.LEARN: (
        "train",
        "training",
        "trainable",
        "is_trainable",
        "should_train",
        "train_on",
        "learn",
        "loss",
        "compute_loss",
        "calculate_loss",
    ),
    Mark.SKIP: (
        "masked",
        "is_masked",
        "no_loss",
        "ignore_loss",
        "skip_loss",
        "do_not_train",
        "skip",
        "ignore",
        "exclude",
    ),
    Mark.GOOD: ("kto_tag", "desirable"),
    Mark.LABEL: ("label",),
}


class Piece(NamedTuple):
    """A part of an answer, and the factor for its loss."""

    text: str
    weight: float


@lru_cache(maxsize=1024)
def compact_name(key: str) -> str:
    """The same for loss_weight, lossWeight and Loss Weight."""
    return re.sub(r"[\s_-]", "", key).lower()


_MARKS = {compact_name(name): mark for mark, names in _NAMES.items() for name in names}
_RANGE_KEYS = ("traindetail", "traindetails", "trainingdetail", "trainingdetails")


def mark_named(key: str) -> Mark | None:
    return _MARKS.get(compact_name(key))


def column_mark(column: str) -> Mark | None:
    return mark_named(column) or (Mark.UNCLEAR if _LOOKS_LIKE_A_MARK.search(compact_name(column)) else None)


def says_bad(label: Any) -> bool:
    return as_number(label) == 0 and str(label).strip().lower() not in _NO_VERDICT


def refuse_marks(values: Any, place: str) -> None:
    """Where rayft cannot obey one."""
    if isinstance(values, dict) and any(mark_named(str(key)) for key in values):
        marks = {key: value for key, value in values.items() if mark_named(str(key)) not in (None, Mark.LABEL)}
        if weight_of(marks) != 1:
            raise BadRow(UNKNOWN_MARK, f"a mark in {place}; move it to the message")


def is_about_the_loss(key: str) -> bool:
    return bool(mark_named(key)) or compact_name(key) in _RANGE_KEYS


def weight_of(values: dict[str, Any]) -> float:
    """The product of the marks on a message or a part. An answer that is marked as bad weighs 0."""
    weight = 1.0
    for key, value in values.items():
        mark = mark_named(key)
        if mark:
            weight *= _factor(Mark.GOOD if mark == Mark.LABEL else mark, key, value)
        elif key in ("metadata", "meta"):
            refuse_marks(value, key)
        elif _is_unknown_mark(key, value):
            raise BadRow(UNKNOWN_MARK, f"{key} in a message; use weight: 0 for no loss, or remove it")
    return weight


def row_weight(row: dict[str, Any], columns: dict[str, Mark]) -> float:
    """The product of the marks in these columns. Raises `BadRow` if one marks the row as bad."""
    weight = 1.0
    for column, mark in columns.items():
        factor = _factor(mark, column, row[column], cure=f"; or use {flag_to_ignore(column)}")
        if not factor and mark in (Mark.GOOD, Mark.LABEL):
            raise BadRow(MARKED_BAD, f"{column} is {row[column]}")
        weight *= factor
    return weight


def _is_unknown_mark(key: str, value: Any) -> bool:
    if not _LOOKS_LIKE_A_MARK.search(compact_name(key)) or compact_name(key) in _RANGE_KEYS:
        return False
    return not _is_empty(value)


def _is_empty(value: Any) -> bool:
    """As a table has it where only other rows have a mark."""
    return is_missing(value) or (isinstance(value, str) and not value.strip())


def as_number(value: Any) -> float | None:
    """For a number, a boolean, or either as text."""
    if isinstance(value, str):
        word = value.strip().lower()
        if word in _TRUE or word in _FALSE:
            return float(word in _TRUE)
    with suppress(TypeError, ValueError, OverflowError):
        number = float(value)
        return number if math.isfinite(number) else None
    return None


def _factor(mark: Mark, key: str, value: Any, cure: str = "") -> float:
    if _is_empty(value):
        return 1.0
    number = as_number(value)
    if mark == Mark.LABEL:
        return float(not says_bad(value))
    if mark == Mark.UNCLEAR:
        # A mask may say what is hidden, or what is kept.
        if number == 0 or (number == 1 and "mask" in key.lower()):
            raise BadRow(UNKNOWN_MARK, f"{key} is {value!r:.50}; name it weight, train or masked{cure}")
        return 1.0
    if mark == Mark.WEIGHT:
        if number is not None and 0 <= number <= _LARGEST_WEIGHT:
            return number
        raise BadRow(UNKNOWN_MARK, f"{key} is {value!r:.50}; give a number from 0 to {_LARGEST_WEIGHT}{cure}")
    if number not in (0, 1):
        raise BadRow(UNKNOWN_MARK, f"{key} is {value!r:.50}; give true or false{cure}")
    return float(number == 0) if mark == Mark.SKIP else float(number == 1)


def pieces_by_range(turn: dict[str, Any], content: str) -> list[Piece] | None:
    """Axolotl's train_detail: ranges of characters, with both ends included. What no range covers is not learned."""
    key = next((key for key in turn if compact_name(key) in _RANGE_KEYS), None)
    ranges = as_list(turn[key], key) if key else []
    if not ranges:
        return None
    weights: list[float | None] = [None] * len(content)
    for entry in ranges:
        first, last = _bounds(entry, len(content))
        weight = weight_of(entry)
        for index in range(first, min(last + 1, len(content))):
            known = weights[index]
            weights[index] = weight if known is None else min(known, weight)
    runs = groupby(zip(content, weights, strict=True), key=lambda pair: pair[1] or 0.0)
    return [Piece("".join(character for character, _ in run), weight) for weight, run in runs]


def _bounds(entry: Any, length: int) -> tuple[int, int]:
    if isinstance(entry, dict):
        first = as_number(entry.get("begin_offset"))
        last = as_number(entry.get("end_offset"))
        if first is not None and last is not None and 0 <= first <= last and first < length:
            return int(first), int(last)
    raise BadRow(UNKNOWN_MARK, "each range of train_detail needs a begin_offset within the text, and an end_offset")
