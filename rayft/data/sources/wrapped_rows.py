"""Finds the rows in a JSON file like {"version": 1, "data": [ROW, ROW, ...]}."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

from rayft.data.columns import purpose_of
from rayft.data.formats import looks_like_a_row

# Under these keys, the rows may have any columns.
_USUAL_KEYS = {"data", "rows", "records", "instances", "examples", "items", "samples", "dataset", "train"}
_KEY = re.compile(r'\s*[{,]\s*("(?:[^"\\]|\\.)*")\s*:\s*')
_FIRST_ITEM = re.compile(r"\[\s*(?=\{)")
_DECODER = json.JSONDecoder()


def find_wrapped_rows(head: bytes) -> int | None:
    """The byte after the list's opening bracket. None if the first object is a row, or others follow it."""
    # One character for each byte, so that positions are those of the file.
    text = head.decode("latin-1")
    start = text.find("{")
    try:
        first, end = _DECODER.raw_decode(text, start)
        if looks_like_a_row(first) or text[end:].strip():
            return None
    except (ValueError, RecursionError):
        pass  # It is longer than the head, or broken.
    for key, position in _keys(text, start):
        if purpose_of(key) in ("prompt", "response", "contents"):
            return None
        item = _FIRST_ITEM.match(text, position)
        if not item or purpose_of(key):
            continue
        if key.lower() in _USUAL_KEYS or looks_like_a_row(_value(text, item.end())):
            return position + 1
    return None


def _keys(text: str, position: int) -> Iterator[tuple[str, int]]:
    """The keys of the object at `position`, each with the place of its value, as far as the text goes."""
    while True:
        key = _KEY.match(text, position)
        if not key:
            return
        yield key[1].strip('"'), key.end()
        try:
            _, position = _DECODER.raw_decode(text, key.end())
        except (ValueError, RecursionError):
            return


def _value(text: str, position: int) -> Any:
    try:
        return _DECODER.raw_decode(text, position)[0]
    except (ValueError, RecursionError):
        return None
