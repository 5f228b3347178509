"""Decides from the sample what a column named `label` means: that an answer is good or bad, or else a class."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from rayft.data.columns import IGNORE, Renames, is_filled, plain_name
from rayft.data.marks import Mark, as_number, mark_named, says_bad
from rayft.data.rows import MARKED_BAD, RowKind
from rayft.data.sample import Sample
from rayft.errors import InputError


def meanings_of_labels(samples: list[Sample], renames: Renames) -> dict[str, str]:
    """The purpose of each such column, as --columns would give it."""
    meanings: dict[str, str] = {}
    for sample in filter(_has_chats, samples):
        for column, labels in _labels_by_column(sample, renames).items():
            meaning = _meaning(labels)
            if meaning and meanings.setdefault(column, meaning) != meaning:
                raise InputError(
                    f"The column {column} marks bad answers in one source, and holds classes in another. "
                    "Rename it to kto_tag in the first."
                )
    return meanings


def _has_chats(sample: Sample) -> bool:
    return any(row.kind == RowKind.CHAT or (row.reject and row.reject.reason == MARKED_BAD) for row in sample.rows)


def _labels_by_column(sample: Sample, renames: Renames) -> dict[str, list[Any]]:
    renamed = {plain_name(column) for column, _ in renames}
    labels = defaultdict(list)
    for row in sample.objects():
        for column, value in row.items():
            if mark_named(column) == Mark.LABEL and is_filled(value) and plain_name(column) not in renamed:
                labels[plain_name(column)].append(value)
    return labels


def _meaning(labels: list[Any]) -> str | None:
    """None if all say that the answer is good."""
    numbers = {as_number(label) for label in labels}
    if any(map(says_bad, labels)) and numbers <= {0, 1, None}:
        return "kto_tag"
    return None if numbers == {1} else IGNORE
