"""Finds the rows in a JSON file like {"version": 1, "data": [ROW, ROW, ...]}."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

from rayft.data.columns import purpose_of
from rayft.data.formats import looks_like_a_row
from rayft.data.marks import mark_named
from rayft.data.parsing import is_list_of_objects
from rayft.errors import InputError

# Under these keys, the rows may have any columns.
_USUAL_KEYS = {"data", "rows", "records", "instances", "examples", "items", "samples", "dataset", "train"}
_OTHER_SPLITS = {"test", "validation", "valid", "dev"}
_PART_OF_A_PROMPT = re.compile("prompt|instruction|task_prefix|definition")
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
        has_chats = any(is_list_of_objects(value) and _are_whole_chats(key, value[0]) for key, value in first.items())
        if (looks_like_a_row(first) and not has_chats) or text[end:].strip():
            return None
    except (ValueError, RecursionError):
        pass  # It is longer than the head, or broken.
    for key, position in _keys(text, start):
        if purpose_of(key) in ("prompt", "response", "contents"):
            return None
        item = _FIRST_ITEM.match(text, position)
        if item and _holds_rows(key, _value(text, item.end())):
            return position + 1
    return None


def _holds_rows(key: str, first: Any) -> bool:
    if purpose_of(key):
        return _are_whole_chats(key, first)
    return key.lower() in _USUAL_KEYS or looks_like_a_row(first)


def _are_whole_chats(key: str, first: Any) -> bool:
    """As in {"conversations": [{"messages": [...]}, ...]}."""
    return purpose_of(key) == "messages" and isinstance(first, dict) and "messages" in map(purpose_of, first)


def check_outer_object(file_name: str, text: bytes) -> None:
    """`text` is the JSON before the rows or after them, made whole. Nothing in it may be needed for training."""
    try:
        outer = json.loads(text)
    except (ValueError, RecursionError):
        cure = "Save the rows as a JSON array or as JSONL."
        raise InputError(f"{file_name} has more, or broken, JSON beside its list of rows. {cure}") from None
    for key, value in outer.items():
        if is_list_of_objects(value) and (looks_like_a_row(value[0]) or key.lower() in _OTHER_SPLITS):
            cure = "Save each as a file of its own."
            raise InputError(f'{file_name} has several lists of rows, one of them under "{key}". {cure}')
        is_needed = purpose_of(key) or mark_named(key) or _PART_OF_A_PROMPT.search(key.lower())
        if is_needed and value not in (None, "", []):
            raise InputError(f'{file_name} has "{key}" beside its list of rows. Put it in each row, or remove it.')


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
