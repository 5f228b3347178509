"""Brings OpenAI and ShareGPT messages into the one shape that chat templates expect."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from rayft.data.examples import BadRow
from rayft.data.parsing import as_text, is_missing, parse_json

Message = dict[str, Any]

_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human", "prompter"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bot", "model", "ai", "bing", "bard"], "assistant"),
    **dict.fromkeys(["function_call", "tool_call"], "call"),
    **dict.fromkeys(["tool", "observation", "function", "function_response", "tool_response", "ipython"], "tool"),
}
_TEXT_PARTS = ("text", "input_text", "output_text")


@dataclass
class Conversation:
    messages: list[Message] = field(default_factory=list)
    # The positions of the assistant's messages that are learned.
    learned: list[int] = field(default_factory=list)
    tools: list[dict[str, Any]] | None = None

    def say(self, role: str, content: str, learn: bool = True, **extras: Any) -> None:
        if role == "assistant" and learn:
            self.learned.append(len(self.messages))
        self.messages.append({"role": role, "content": content, **extras})

    def extend(self, turns: Any, column: str, learn: bool = True) -> None:
        for turn in as_list(turns, column):
            if isinstance(turn, str) and turn.startswith("{"):
                turn = _decoded(turn, column)
            if not isinstance(turn, dict):
                raise BadRow("malformed messages", f"an item of {column} is not an object")
            self._add({str(key).strip().lower(): value for key, value in turn.items() if value is not None}, learn)

    def _add(self, turn: dict[str, Any], learn: bool) -> None:
        speaker = turn.get("role", turn.get("from"))
        if speaker is None:
            raise BadRow("malformed messages", f"a message has no role or from, only: {', '.join(turn)}")
        role = _ROLES.get(str(speaker).strip().lower())
        if role is None:
            raise BadRow("unknown role", f"{speaker!r}; use system, user, assistant or tool")
        if media := next(
            (kind for kind in ("image", "audio", "video") if turn.get(kind) or turn.get(f"{kind}s")), None
        ):
            raise BadRow(f"has {media}", "in a message")
        value = turn.get("content", turn.get("value", turn.get("text")))
        learn = learn and _has_weight(turn)
        if role == "call":
            self._add_calls(value, learn)
        elif role == "assistant":
            extras: Message = {}
            if reasoning := turn.get("reasoning_content") or turn.get("reasoning") or turn.get("thinking"):
                extras["reasoning_content"] = as_text(reasoning, "reasoning")
            if calls := turn.get("tool_calls") or turn.get("function_call"):
                extras["tool_calls"] = _tool_calls(calls)
            self.say(role, _content(value), learn, **extras)
        elif value is None and role != "system":
            raise BadRow("malformed messages", f"a {role} message has no content")
        else:
            self.say(role, _content(value), **{key: turn[key] for key in ("name", "tool_call_id") if key in turn})

    def _add_calls(self, calls: Any, learn: bool) -> None:
        """ShareGPT gives calls turns of their own. To a template they belong to the assistant's turn before them."""
        if not self.messages or self.messages[-1]["role"] != "assistant":
            self.say("assistant", "", learn)
        elif learn != (self.learned[-1:] == [len(self.messages) - 1]):
            raise BadRow("unsupported weight", "a call and the text before it are one turn, and need one weight")
        self.messages[-1].setdefault("tool_calls", []).extend(_tool_calls(calls))


def _decoded(value: Any, column: str) -> Any:
    """Tables, and many JSON files, keep nested values as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        return parse_json(value) if value.strip() else None
    except BadRow as error:
        raise BadRow(error.reason, f"in {column}: {error.detail}") from None


def as_list(value: Any, column: str) -> list[Any]:
    value = _decoded(value, column)
    if is_missing(value):
        return []
    if not isinstance(value, list):
        raise BadRow("malformed messages", f"{column} is not a list")
    return value


def _has_weight(turn: dict[str, Any]) -> bool:
    weight = turn.get("weight", turn.get("loss", turn.get("train", 1)))
    if weight not in (0, 1):
        raise BadRow("unsupported weight", f"{weight!r}; a message's weight is 0 or 1")
    return bool(weight)


def _content(value: Any) -> str:
    if not isinstance(value, list):
        return as_text(value, "content")
    texts = []
    for part in value:
        if isinstance(part, dict):
            kind = str(part.get("type", "text" if "text" in part else next(iter(part), "")))
            if kind not in _TEXT_PARTS:
                media = next((word for word in ("image", "audio", "video") if word in kind), None)
                raise BadRow(f"has {media}" if media else "not text", f"a content part of type {kind}")
            part = part.get("text")
        texts.append(as_text(part, "content"))
    return "".join(texts)


def _tool_calls(calls: Any) -> list[dict[str, Any]]:
    calls = _decoded(calls, "tool_calls")
    return [_tool_call(call) for call in (calls if isinstance(calls, list) else [calls])]


def _tool_call(call: Any) -> dict[str, Any]:
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow("malformed tool call", "it has no name")
    # Given text, many templates would encode the arguments a second time.
    arguments = _decoded(function.get("arguments", function.get("parameters")), "arguments")
    if not isinstance(arguments, dict | None):
        raise BadRow("malformed tool call", f"the arguments of {function['name']} are not an object")
    identity = {"id": call["id"]} if call.get("id") else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments or {}}}


def tool_schemas(tools: Any) -> list[dict[str, Any]] | None:
    schemas = [_decoded(tool, "tools") for tool in as_list(tools, "tools")]
    if not all(isinstance(schema, dict) for schema in schemas):
        raise BadRow("malformed tools", "an item of tools is not an object")
    return [{"type": "function", "function": schema} if "name" in schema else schema for schema in schemas] or None
