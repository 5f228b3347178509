"""Gemini's contents. Its keys may be in camel case or in snake case."""

from __future__ import annotations

from typing import Any

from rayft.data.columns import Columns
from rayft.data.formats import anthropic
from rayft.data.formats.base import Fields, Format
from rayft.data.formats.chat import CHAT_PURPOSES
from rayft.data.marks import compact_name
from rayft.data.messages import Conversation, as_objects
from rayft.data.parsing import as_list, parse_if_text
from rayft.data.rows import BadRow, RowKind


def _matches(columns: Columns) -> bool:
    return columns.has("contents") and not columns.has_any("messages", "prompt", "text")


def _read(fields: Fields) -> Conversation:
    turns = []
    for turn in map(_compact_keys, as_objects(fields.values["contents"], fields.columns["contents"])):
        parts = _typed_parts(turn.pop("parts", None))
        # The API takes a turn without a role as the user's.
        turns.append({"role": "user"} | turn | {"content": parts})
    system = fields.values.get("system")
    if isinstance(system, str) and system.startswith('{"'):
        system = parse_if_text(system, "systemInstruction")
    if isinstance(system, dict):
        fields.values["system"] = _typed_parts(_compact_keys(system).get("parts"))
    fields.values["tools"] = _declarations(fields.values.get("tools"))
    return anthropic.read_turns(fields, turns)


def _compact_keys(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise BadRow("malformed messages", "a part, a call or a response is not an object")
    return {compact_name(str(key)): item for key, item in value.items() if item is not None}


def _declarations(tools: Any) -> list[Any]:
    schemas = []
    for tool in as_objects(tools, "tools"):
        schemas += as_list(_compact_keys(tool).get("functiondeclarations", [tool]), "tools")
    return schemas


def _typed_parts(parts: Any) -> list[Any]:
    if parts is None:
        raise BadRow("malformed messages", "a turn of contents has no parts")
    parts = parts if isinstance(parts, list) else [parts]
    return [part if isinstance(part, str) else _typed(_compact_keys(part)) for part in parts]


def _typed(part: dict[str, Any]) -> dict[str, Any]:
    """The part as Anthropic has it. Its other keys stay, since they may be marks."""
    if "functioncall" in part:
        return part | _compact_keys(part["functioncall"]) | {"type": "tool_use"}
    if "functionresponse" in part:
        result = _compact_keys(part["functionresponse"])
        content = result.get("response", "")
        return {"type": "tool_result", "tool_use_id": result.get("id"), "name": result.get("name"), "content": content}
    media = part.get("filedata") or part.get("inlinedata")
    if media:
        media = _compact_keys(media)
        return {"type": media.get("mimetype", "file"), "data": media.get("data"), "uri": media.get("fileuri")}
    return part | {"type": "thinking"} if part.get("thought") else part


FORMAT = Format(
    name="Gemini contents", kind=RowKind.CHAT, purposes=("contents", *CHAT_PURPOSES), matches=_matches, read=_read
)
