"""Amazon Bedrock's Converse format. A part has no type, and is known by its key."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from rayft.data.columns import Columns
from rayft.data.formats import anthropic, messages
from rayft.data.formats.base import Fields
from rayft.data.messages import Conversation, as_objects
from rayft.data.parsing import is_missing, lower_keys, parse_if_text
from rayft.data.rows import BadRow

_OWN_KEYS = {"toolUse", "toolResult", "reasoningContent"}


def _matches(columns: Columns) -> bool:
    return messages.FORMAT.matches(columns) and columns.has("tool_config")


def _recognizes(turns: list[Any]) -> bool:
    parts = anthropic.parts_of(turns)
    return any("type" not in part and ("text" in part or not _OWN_KEYS.isdisjoint(part)) for part in parts)


def _read(fields: Fields) -> Conversation:
    turns = [lower_keys(turn) for turn in as_objects(fields.values["messages"], fields.columns["messages"])]
    for turn in turns:
        if isinstance(turn.get("content"), list):
            turn["content"] = [_typed(part) for part in turn["content"]]
    tool_config = parse_if_text(fields.values.get("tool_config"), "toolConfig")
    if not is_missing(tool_config):
        specs = [
            _object(lower_keys(tool), "toolspec") for tool in as_objects(_inner(tool_config, "tools"), "toolConfig")
        ]
        fields.values["tools"] = [_schema(spec) for spec in specs]
    return anthropic.read_turns(fields, turns)


def _inner(value: Any, key: str) -> Any:
    if not isinstance(value, dict) or key not in lower_keys(value):
        raise BadRow("malformed messages", f"there is no {key} where Bedrock has one")
    return lower_keys(value)[key]


def _object(value: Any, key: str) -> dict[str, Any]:
    inner = _inner(value, key)
    if not isinstance(inner, dict):
        raise BadRow("malformed messages", f"{key} is not an object")
    return lower_keys(inner)


def _schema(spec: dict[str, Any]) -> dict[str, Any]:
    schema = {key: spec[key] for key in ("name", "description") if key in spec}
    return schema | {"parameters": parse_if_text(_inner(_inner(spec, "inputschema"), "json"), "inputSchema")}


def _typed(part: Any) -> Any:
    """The part as Anthropic has it. Its other keys stay, since they may be marks."""
    if not isinstance(part, dict):
        return part
    part = lower_keys(part)
    if "tooluse" in part:
        call = _object(part, "tooluse")
        return part | call | {"type": "tool_use", "id": call.get("tooluseid")}
    if "toolresult" in part:
        result = _object(part, "toolresult")
        content = [_typed(item) for item in as_objects(result.get("content"), "toolResult")]
        return {"type": "tool_result", "tool_use_id": result.get("tooluseid"), "content": content}
    if "reasoningcontent" in part:
        return part | {"type": "thinking", "text": _inner(_inner(part["reasoningcontent"], "reasoningtext"), "text")}
    if "json" in part:
        return {"text": anthropic.as_json(part["json"])}
    return part


FORMAT = replace(
    messages.FORMAT,
    name="Bedrock messages",
    purposes=(*messages.FORMAT.purposes, "tool_config"),
    matches=_matches,
    read=_read,
    recognizes=_recognizes,
)
