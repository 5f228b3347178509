"""Anthropic's messages. Calls and their results are parts, and the results are in the user's messages."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from rayft.data.formats import messages
from rayft.data.formats.base import Fields
from rayft.data.messages import Conversation, as_objects
from rayft.data.parsing import lower_keys
from rayft.data.parts import part_type


def parts_of(turns: list[Any]) -> Iterator[dict[str, Any]]:
    """All parts that are objects."""
    for turn in turns:
        content = turn.get("content") if type(turn) is dict else None
        if type(content) is list:
            yield from (part for part in content if isinstance(part, dict))


def _recognizes(turns: list[Any]) -> bool:
    return any(part.get("type") in ("tool_use", "tool_result") for part in parts_of(turns))


def _read(fields: Fields) -> Conversation:
    return read_turns(fields, as_objects(fields.values["messages"], fields.columns["messages"]))


def read_turns(fields: Fields, turns: list[dict[str, Any]]) -> Conversation:
    """Bedrock and Gemini come here with their parts converted."""
    return messages.read_turns(fields, [message for turn in turns for message in _split_results(lower_keys(turn))])


def _split_results(turn: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """A message for each result, and one for the rest if there is any."""
    content = turn.get("content")
    parts = content if isinstance(content, list) else []
    results = [part for part in parts if isinstance(part, dict) and part_type(part) == "tool_result"]
    for result in results:
        body = result.get("content", "")
        yield {
            "role": "tool",
            "content": as_json(body) if isinstance(body, dict) else body,
            "tool_call_id": result.get("tool_use_id"),
            "name": result.get("name"),
        }
    if not results:
        yield turn
    elif len(results) < len(parts):
        yield turn | {"content": [part for part in parts if part not in results]}


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


FORMAT = replace(messages.FORMAT, name="Anthropic messages", read=_read, recognizes=_recognizes)
