"""Converts OpenAI and ShareGPT messages to the one format that chat templates expect."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from rayft.config.template_kwargs import parse_template_kwargs
from rayft.data.examples import BadRow
from rayft.data.parsing import as_text, is_missing, parse_json

Message = dict[str, Any]

# "call" is no role of a template. It marks ShareGPT's turns that hold only tool calls.
_ROLE_ALIASES = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "model", "ai", "bing", "bard"),
    "call": ("function_call", "tool_call"),
    "tool": ("tool", "observation", "function", "function_response", "tool_response", "ipython"),
}
_ROLE_OF_ALIAS = {alias: role for role, aliases in _ROLE_ALIASES.items() for alias in aliases}
_TEXT_PART_TYPES = ("text", "input_text", "output_text")
_MEDIA_KINDS = ("image", "audio", "video")


class WrittenArguments(dict[str, Any]):
    """The arguments of a call that the row has as JSON text. A template that wants text gets that text."""

    def __init__(self, arguments: dict[str, Any], text: str) -> None:
        super().__init__(arguments)
        self.text = text


@dataclass
class Conversation:
    messages: list[Message] = field(default_factory=list)
    # The indices of the assistant's messages that are trained on.
    learned: list[int] = field(default_factory=list)
    tools: list[dict[str, Any]] | None = None
    # The row's own chat_template_kwargs.
    template_kwargs: dict[str, Any] = field(default_factory=dict)

    def say(self, role: str, content: str, learn: bool = True, **extras: Any) -> None:
        """Appends one message."""
        if role == "assistant" and learn:
            self.learned.append(len(self.messages))
        self.messages.append({"role": role, "content": content, **extras})

    def extend(self, turns: Any, column: str, learn: bool = True) -> None:
        """Appends the messages that a row has in `column`, in any of the formats."""
        for turn in as_list(turns, column):
            if isinstance(turn, str) and turn.startswith("{"):
                turn = _parse_if_text(turn, column)
            if not isinstance(turn, dict):
                raise BadRow("malformed messages", f"an item of {column} is not an object")
            normalized = {str(key).strip().lower(): value for key, value in turn.items() if value is not None}
            self._add_turn(normalized, learn)

    def _add_turn(self, turn: dict[str, Any], learn: bool) -> None:
        role = _role_of(turn)
        for kind in _MEDIA_KINDS:
            if turn.get(kind) or turn.get(f"{kind}s"):
                raise BadRow(f"has {kind}", "in a message")
        content = turn.get("content", turn.get("value", turn.get("text")))
        learn = learn and _has_weight(turn)
        if role == "call":
            self._add_calls(content, learn)
        elif role == "assistant":
            extras = _assistant_extras(turn)
            self.say(role, _content_text(content), learn, **extras)
        elif content is None and role != "system":
            raise BadRow("malformed messages", f"a {role} message has no content")
        else:
            extras = {key: turn[key] for key in ("name", "tool_call_id") if key in turn}
            self.say(role, _content_text(content), **extras)

    def _add_calls(self, calls: Any, learn: bool) -> None:
        """ShareGPT gives calls turns of their own. To a template they belong to the assistant's turn before them."""
        if self.messages and self.messages[-1]["role"] == "assistant":
            last_is_learned = len(self.messages) - 1 in self.learned
            if learn != last_is_learned:
                raise BadRow("unsupported weight", "a call and the text before it are one turn, and need one weight")
        else:
            self.say("assistant", "", learn)
        self.messages[-1].setdefault("tool_calls", []).extend(_tool_calls(calls))


def _role_of(turn: dict[str, Any]) -> str:
    alias = turn.get("role", turn.get("from"))
    if alias is None:
        raise BadRow("malformed messages", f"a message has no role or from, only: {', '.join(turn)}")
    role = _ROLE_OF_ALIAS.get(str(alias).strip().lower())
    if role is None:
        raise BadRow("unknown role", f"{alias!r}; use system, user, assistant or tool")
    return role


def _assistant_extras(turn: dict[str, Any]) -> Message:
    """The turn's reasoning and tool calls, under the keys that templates read."""
    extras: Message = {}
    reasoning = turn.get("reasoning_content") or turn.get("reasoning") or turn.get("thinking")
    if reasoning:
        extras["reasoning_content"] = as_text(reasoning, "reasoning")
    calls = turn.get("tool_calls") or turn.get("function_call")
    if calls:
        extras["tool_calls"] = _tool_calls(calls)
    return extras


def _parse_if_text(value: Any, column: str) -> Any:
    """Tables, and many JSON files, keep nested values as JSON text."""
    if not isinstance(value, str):
        return value
    if not value.strip():
        return None
    try:
        return parse_json(value)
    except BadRow as error:
        raise BadRow(error.reason, f"in {column}: {error.detail}") from None


def as_list(value: Any, column: str) -> list[Any]:
    value = _parse_if_text(value, column)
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


def _content_text(content: Any) -> str:
    """A message's content is text, or a list of parts."""
    if isinstance(content, list):
        return "".join(_part_text(part) for part in content)
    return as_text(content, "content")


def _part_text(part: Any) -> str:
    if not isinstance(part, dict):
        return as_text(part, "content")
    # A part without a type is known by its key, as in {"text": ...} or {"image": ...}.
    implied_type = "text" if "text" in part else next(iter(part), "")
    part_type = str(part.get("type", implied_type))
    if part_type in _TEXT_PART_TYPES:
        return as_text(part.get("text"), "content")
    detail = f"a content part of type {part_type}"
    for kind in _MEDIA_KINDS:
        if kind in part_type:
            raise BadRow(f"has {kind}", detail)
    raise BadRow("not text", detail)


def _tool_calls(calls: Any) -> list[dict[str, Any]]:
    calls = _parse_if_text(calls, "tool_calls")
    if not isinstance(calls, list):
        calls = [calls]
    return [_tool_call(call) for call in calls]


def _tool_call(call: Any) -> dict[str, Any]:
    """The call in OpenAI's format, but with its arguments as an object."""
    function = None
    if isinstance(call, dict):
        function = call.get("function") or call
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow("malformed tool call", "it has no name")
    # Many templates would encode arguments that are JSON text a second time.
    written = function.get("arguments", function.get("parameters"))
    arguments = _parse_if_text(written, "arguments")
    if not isinstance(arguments, dict | None):
        raise BadRow("malformed tool call", f"the arguments of {function['name']} are not an object")
    if arguments and isinstance(written, str):
        arguments = WrittenArguments(arguments, text=written)

    # Some templates print the whole call, so the order of its keys matters.
    converted = {}
    if call.get("id"):
        converted["id"] = call["id"]
    converted["type"] = "function"
    converted["function"] = {"name": function["name"], "arguments": arguments or {}}
    return converted


def template_kwargs(value: Any) -> dict[str, Any]:
    if is_missing(value) or value == "":
        return {}
    try:
        return parse_template_kwargs(value)
    except ValueError as error:
        raise BadRow("malformed chat_template_kwargs", str(error)) from None


def tool_schemas(tools: Any) -> list[dict[str, Any]] | None:
    """The schemas in OpenAI's format, or None if there are none."""
    schemas = [_parse_if_text(tool, "tools") for tool in as_list(tools, "tools")]
    converted = []
    for schema in schemas:
        if not isinstance(schema, dict):
            raise BadRow("malformed tools", "an item of tools is not an object")
        is_bare_function = "name" in schema
        converted.append({"type": "function", "function": schema} if is_bare_function else schema)
    return converted or None
