"""Finds a row's images, and the place of each in its messages.

In a message that has the key `images`, each `<image>` of the content stands for one of those, in order.
"""

from __future__ import annotations

from typing import Any

from rayft.data.parsing import is_missing, lower_keys, parse_if_text
from rayft.data.rows import BadRow

MARK = "<image>"
IMAGES = "images"
HAS_IMAGE = "has image"
WRONG_COUNT = "wrong count of images"
MISPLACED = "misplaced image"
_NO_IMAGE = "not an image"
# A row that is rejected for one of these was meant to have an image.
MISTAKES = (WRONG_COUNT, MISPLACED, _NO_IMAGE)

# A path, an address or a data URL, or the content of a file.
Reference = str | bytes

_ENCODED_KEYS = ("bytes", "base64", "data")
_NESTED_KEYS = ("image", "image_url", "url", "path", "source", "s3location", "uri")
# How PNG, JPEG and WebP begin in base64.
_BASE64_BEGINNINGS = ("iVBORw0KGgo", "/9j/", "UklGR")
_JSON_BEGINNINGS = ('["', "['", "[{", "[]", '{"')


def reference_in(value: Any) -> Reference | None:
    """From a cell or a content part. None if it names no image."""
    if isinstance(value, dict):
        fields = {key: item for key, item in lower_keys(value).items() if item not in ("", b"")}
        for key in _ENCODED_KEYS:
            if isinstance(fields.get(key), str):
                return _as_data_url(fields[key])
        key = next((key for key in (*_ENCODED_KEYS, *_NESTED_KEYS) if key in fields), "")
        return reference_in(fields.get(key))
    if isinstance(value, str):
        text = value.strip()
        is_base64 = text.startswith(_BASE64_BEGINNINGS) and "." not in text
        if is_base64:
            return _as_data_url(text)
        return text or None
    if isinstance(value, bytes):
        return value
    if is_missing(value):
        return None
    raise BadRow(_NO_IMAGE, f"give a path, bytes or a data URL, and not {value!r:.50}")


def _as_data_url(base64: str) -> str:
    return base64 if base64.startswith("data:") else f"data:;base64,{base64}"


def references_in(cell: Any, column: str) -> list[Reference]:
    if isinstance(cell, str) and cell.lstrip().startswith(_JSON_BEGINNINGS):
        cell = parse_if_text(cell, column)
    found = map(reference_in, cell if isinstance(cell, list) else [cell or None])
    return [reference for reference in found if reference is not None]


def images_of(messages: list[dict[str, Any]]) -> list[Reference]:
    return [reference for message in messages for reference in message.get(IMAGES, ())]


def attach_images(messages: list[dict[str, Any]], references: list[Reference], column: str, may_prepend: bool) -> None:
    """Gives the references, in order, to the places that have no image of their own."""
    for message in messages:
        if message["role"] == "assistant":
            if MARK in message["content"]:
                raise BadRow(MISPLACED, f"an answer has {MARK}; a model learns only text")
        elif IMAGES not in message and MARK in message["content"]:
            message[IMAGES] = [None] * message["content"].count(MARK)

    own = images_of(messages)
    open_places = sum(reference is None for reference in own)
    if own == references:
        return  # The column repeats what the parts say.
    if references and own and not open_places:
        raise BadRow(WRONG_COUNT, f"the messages have their own images, and {column} has others; keep one")
    question = next((message for message in messages if message["role"] == "user"), None)
    if references and not open_places and may_prepend and question:
        question["content"] = MARK * len(references) + question["content"]
        question[IMAGES] = references
        return
    if open_places != len(references):
        raise BadRow(WRONG_COUNT, _describe_counts(open_places, len(references), column))
    waiting = iter(references)
    for message in messages:
        if IMAGES in message:
            message[IMAGES] = [next(waiting) if given is None else given for given in message[IMAGES]]


def _describe_counts(places: int, images: int, column: str) -> str:
    counts = f"the messages have {places} x {MARK}, and {column} has {images}"
    if places:
        return counts
    return f"""{counts}; add {MARK}, or put them first with --columns '{{"{column}": "image"}}'"""
