"""Finds what each column of a row is for, from its name and from --columns."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import Any, NamedTuple

from rayft.data.marks import Mark, column_mark, mark_named
from rayft.data.parsing import is_missing
from rayft.errors import InputError

# Pairs of a column and the purpose that the user gave it.
Renames = tuple[tuple[str, str], ...]

# Each purpose, and the column names that mean it. What `input` and `text` mean depends on the other columns.
COLUMN_NAMES = {
    "messages": ("messages", "conversations", "conversation"),
    "contents": ("contents",),
    "prompt": ("prompt", "instruction", "question", "query", "problem", "user", "human", "inputs"),
    "response": ("response", "output", "completion", "answer", "solution", "target", "assistant", "targets"),
    "context": ("context", "passage"),
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "tools": ("tools", "functions"),
    "tool_config": ("toolconfig",),
    "documents": ("documents",),
    "chat_template_kwargs": ("chat_template_kwargs",),
    "reasoning": ("reasoning", "reasoning_content", "thinking"),
    "input": ("input",),
    "text": ("text",),
    "input_ids": ("input_ids",),
    "labels": ("labels",),
    "attention_mask": ("attention_mask",),
    "label_mask": ("label_mask", "completion_mask", "assistant_masks", "loss_mask"),
    "token_weights": ("token_weights",),
    "images": ("images",),
    # These need no <image> in the text.
    "image": ("image", "image_url", "image_path"),
    "media": ("audio", "audios", "video", "videos", "rejected_images"),
}
# These serve only if the row has no column with one of the names above.
_SECOND_CHOICES = {
    "system": ("system_message", "system_instruction", "systeminstruction"),
    "documents": ("document",),
}
# The two answers of a preference pair. Supervised training has no use for these columns.
SIDES = {
    "chosen": ("chosen", "chosen_response", "chosen_messages", "chosen_answer", "response_chosen", "preferred_output"),
    "rejected": (
        *("rejected", "rejected_response", "rejected_messages", "rejected_answer", "response_rejected"),
        "non_preferred_output",
    ),
}
# In --columns, this purpose leaves a column out.
IGNORE = "ignore"
# The name of the response of a row that has only a prompt.
NO_COLUMN = "(none)"

_SECOND_PURPOSES = {name: purpose for purpose, names in _SECOND_CHOICES.items() for name in names}
_PURPOSES = {name: purpose for purpose, names in COLUMN_NAMES.items() for name in names} | _SECOND_PURPOSES
_PURPOSES[NO_COLUMN] = "response"
_MEANINGFUL = re.compile(
    r"choices|options|summary|title|label|chosen|rejected|(^|_)cot($|_)|rationale|explanation|thinking"
    r"|^(imgs?|photos?|pictures?|image_(urls|paths|files?))$"
)


class Columns(NamedTuple):
    # For each purpose that the row has, the columns that could serve it.
    found: dict[str, list[str]]
    # The purposes that the user gave to columns of this row.
    chosen: set[str]

    def has(self, *purposes: str) -> bool:
        return all(purpose in self.found for purpose in purposes)

    def has_any(self, *purposes: str) -> bool:
        return any(purpose in self.found for purpose in purposes)


def plain_name(column: str) -> str:
    return column.strip().lower().replace(" ", "_")


def is_filled(cell: Any) -> bool:
    return not is_missing(cell) and cell not in ("", [])


def purpose_of(name: str) -> str | None:
    return _PURPOSES.get(plain_name(name))


def seems_to_matter(column: str) -> bool:
    """Whether a column of this name probably holds something that the user wants the model to learn."""
    name = plain_name(column)
    return bool(purpose_of(name) or _MEANINGFUL.search(name) or column_mark(name) == Mark.UNCLEAR)


def find_marks(names: list[str], renames: Renames, has_answer: bool) -> dict[str, Mark]:
    """The columns that say how much of the row is learned. Beside raw text, `label` is a class."""
    renamed = {plain_name(column): purpose for column, purpose in renames}
    marks = {}
    for name in names:
        purpose = renamed.get(plain_name(name))
        if purpose is None:
            marks[name] = column_mark(name)
        elif purpose != IGNORE:
            marks[name] = mark_named(purpose)
    return {name: mark for name, mark in marks.items() if mark and (has_answer or mark != Mark.LABEL)}


@lru_cache(maxsize=1024)
def find_purposes(names: tuple[str, ...], renames: Renames) -> Columns:
    """Each row of preference data asks many times, so callers share the result and must not change it."""
    renamed = {plain_name(column): purpose_of(purpose) for column, purpose in renames}
    given = [renamed.get(plain_name(name)) for name in names]
    chosen = {purpose for purpose in given if purpose is not None}
    found: dict[str, list[str]] = {}
    for name in names:
        if plain_name(name) in renamed:
            purpose = renamed[plain_name(name)]
        elif purpose_of(name) in chosen:
            continue  # The user chose another column for this purpose.
        else:
            purpose = purpose_of(name)
        if purpose:
            found.setdefault(purpose, []).append(name)
    for purpose in _SECOND_CHOICES.keys() & found.keys():
        first_choices = [name for name in found[purpose] if plain_name(name) not in _SECOND_PURPOSES]
        found[purpose] = first_choices or found[purpose]
    if "prompt" not in found and "input" in found:
        found["prompt"] = found.pop("input")
    return Columns(found=found, chosen=chosen)


@lru_cache(maxsize=1024)
def find_sides(names: tuple[str, ...], renames: Renames) -> dict[str, str]:
    """The column of each side that the row has. One that the user has named comes first. The result is shared."""
    renamed = {plain_name(column): plain_name(purpose) for column, purpose in renames}
    found = {}
    for side, usual_names in SIDES.items():
        named = [name for name in names if renamed.get(plain_name(name)) in usual_names]
        usual = [name for name in names if plain_name(name) in usual_names and plain_name(name) not in renamed]
        if named or usual:
            found[side] = (named or usual)[0]
    return found


def check_renames(renames: Renames) -> None:
    for column, purpose in renames:
        if purpose_of(purpose) is None and mark_named(purpose) is None and purpose not in (IGNORE, *SIDES):
            known = ", ".join(name for name in COLUMN_NAMES if name != "media")
            others = f"chosen, rejected, weight, train, kto_tag, {IGNORE}"
            raise InputError(f"columns: {column!r} cannot become {purpose!r}. Choose from: {known}, {others}.")
