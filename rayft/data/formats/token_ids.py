"""Rows that are tokenized already, by rayft or by another tool."""

from __future__ import annotations

from typing import Any

import numpy as np

from rayft.data.columns import Columns
from rayft.data.examples import IGNORE_INDEX, Sequence
from rayft.data.formats.base import Fields, Format
from rayft.data.marks import UNKNOWN_MARK
from rayft.data.parsing import as_list, is_missing
from rayft.data.rows import BadRow, RowKind

_PURPOSES = ("input_ids", "labels", "attention_mask", "label_mask", "token_weights")
_INT32_LIMIT = 2**31


def _matches(columns: Columns) -> bool:
    return columns.has("input_ids") and columns.chosen.issubset(_PURPOSES)


def _read(fields: Fields) -> Sequence:
    arrays = {}
    for purpose, value in fields.values.items():
        # Missing labels are an error: without them, every token would be learned.
        if purpose == "labels" or not is_missing(value):
            arrays[purpose] = _weights(value) if purpose == "token_weights" else _integers(value, purpose)
    lengths = {len(array) for array in arrays.values()}
    if "input_ids" not in arrays or len(lengths) > 1 or lengths == {0}:
        raise BadRow("malformed token ids", f"{', '.join(fields.values)} must have one length, above 0")
    if "attention_mask" in arrays:
        is_not_padding = arrays["attention_mask"] != 0
        arrays = {purpose: array[is_not_padding] for purpose, array in arrays.items()}

    input_ids = arrays["input_ids"]
    labels = arrays.get("labels", input_ids)
    loss_mask = labels != IGNORE_INDEX
    if (labels != input_ids)[loss_mask].any():
        raise BadRow("malformed token ids", "labels must be unshifted: each is its input id, or -100")
    if "label_mask" in arrays:
        loss_mask &= arrays["label_mask"] != 0
    if "token_weights" in arrays:
        loss_mask = loss_mask * arrays["token_weights"]
    return Sequence(input_ids=input_ids, loss_mask=loss_mask)


def _integers(value: Any, purpose: str) -> np.ndarray:
    if isinstance(value, list | str):
        items = as_list(value, purpose)
        if all(type(item) in (int, bool) and abs(item) < _INT32_LIMIT for item in items):
            return np.array(items, np.int32)
    raise BadRow("malformed token ids", f"{purpose} is not a list of integers")


def _weights(value: Any) -> np.ndarray:
    items = as_list(value, "token_weights")
    if not all(isinstance(item, int | float) and 0 <= item < _INT32_LIMIT for item in items):
        raise BadRow(UNKNOWN_MARK, "token_weights is not a list of numbers from 0 up")
    return np.array(items, np.float32)


FORMAT = Format(name="token ids", kind=RowKind.TOKEN_IDS, purposes=_PURPOSES, matches=_matches, read=_read)
