"""Reads a message's content, which is text or a list of typed parts."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from rayft.data.images.references import MARK, MISPLACED, Reference, reference_in
from rayft.data.marks import UNKNOWN_MARK, Piece, column_mark, weight_of
from rayft.data.parsing import as_text, lower_keys
from rayft.data.rows import BadRow

REFUSED_MEDIA = ("audio", "video")
_TEXT_TYPES = ("text", "input_text", "output_text")
_REASONING_TYPES = ("reasoning", "thinking", "reasoning_text", "think")
_CALL_TYPES = ("tool_use", "tool_call", "function_call")
_TEXT_KEYS = ("text", "value", "content")


@dataclass
class Parts:
    text: list[Piece] = field(default_factory=list)
    reasoning: list[Piece] = field(default_factory=list)
    calls: list[Any] = field(default_factory=list)
    # By the index of its piece of text. None for a part that leaves the image to the row's column.
    images: dict[int, Reference | None] = field(default_factory=dict)


def joined(pieces: list[Piece]) -> str:
    return "".join(piece.text for piece in pieces)


def texts_in(value: Any) -> Iterator[str]:
    """All texts at any depth, stripped, without the names of roles and types."""
    if isinstance(value, str):
        yield value.strip()
    elif isinstance(value, dict):
        yield from texts_in([item for key, item in lower_keys(value).items() if key not in ("role", "from", "type")])
    elif isinstance(value, list):
        for item in value:
            yield from texts_in(item)


def read_parts(content: Any) -> Parts:
    parts = Parts()
    if isinstance(content, list):
        for part in content:
            _add_part(parts, part)
    else:
        parts.text.append(Piece(as_text(content, "content"), 1.0))
    return parts


def only_text(content: Any) -> str:
    text, images = text_and_images(content)
    if images:
        raise BadRow(MISPLACED, "only a message can have an image")
    return text


def text_and_images(content: Any) -> tuple[str, list[Reference | None]]:
    """The content of a message that is not the assistant's. With an image part, each `<image>` in it has an item."""
    if isinstance(content, str):
        return content, []
    if isinstance(content, list):
        content = [_without_marks(part) for part in content]
    parts = read_parts(content)
    if parts.reasoning or parts.calls:
        raise BadRow("malformed messages", "only an assistant's message can have reasoning or calls")
    images = []
    if parts.images:
        for index, piece in enumerate(parts.text):
            images += [parts.images.get(index)] * piece.text.count(MARK)
    return joined(parts.text), images


def _without_marks(part: Any) -> Any:
    if not isinstance(part, dict):
        return part
    return {key: value for key, value in part.items() if not column_mark(str(key))}


def part_type(part: dict[str, Any]) -> str:
    """A part without a type is known by its key, as in {"text": ...} or {"image": ...}."""
    implied_type = "text" if "text" in part else next(iter(part), "")
    return str(part.get("type", implied_type)).lower()


def _add_part(parts: Parts, part: Any) -> None:
    if not isinstance(part, dict):
        parts.text.append(Piece(as_text(part, "content"), 1.0))
        return
    part = lower_keys(part)
    kind = part_type(part)
    if kind in _TEXT_TYPES:
        parts.text.append(Piece(_text_of(part, kind, _TEXT_KEYS), weight_of(part)))
    elif kind in _REASONING_TYPES:
        parts.reasoning.append(Piece(_text_of(part, kind, (kind, *_TEXT_KEYS)), weight_of(part)))
    elif kind in _CALL_TYPES:
        if weight_of(part) != 1:
            raise BadRow(UNKNOWN_MARK, "a call has the weight of its message; move the mark there")
        parts.calls.append(part.get("value", part))
    elif "image" in kind:
        parts.images[len(parts.text)] = reference_in(part)
        parts.text.append(Piece(MARK, 1.0))
    else:
        medium = next((medium for medium in REFUSED_MEDIA if medium in kind), None)
        raise BadRow(f"has {medium}" if medium else "not text", f"a content part of type {kind}")


def _text_of(part: dict[str, Any], kind: str, keys: tuple[str, ...]) -> str:
    # A table may fill the keys that only other parts have with empty texts.
    values = [part[key] for key in keys if key in part]
    if not values and part.keys() != {"type"}:
        raise BadRow("not text", f"a part of type {kind} has no text, only: {', '.join(part)}")
    filled = [value for value in values if value != ""]
    if len(filled) > 1 and filled[0] != filled[1]:
        raise BadRow("not text", f"a part of type {kind} has two texts; keep one")
    value = filled[0] if filled else ""
    return only_text(value) if isinstance(value, list) else as_text(value, "content")
