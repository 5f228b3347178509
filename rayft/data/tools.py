"""Converts tool calls and tool schemas to OpenAI's format, which chat templates expect."""

from __future__ import annotations

import json
import re
from typing import Any

from rayft.data.marks import refuse_marks
from rayft.data.parsing import as_list, parse_if_text
from rayft.data.rows import BadRow

_ARGUMENT_KEYS = ("arguments", "parameters", "input", "args")


class WrittenArguments(dict[str, Any]):
    """The arguments of a call that the row has as JSON text. A template that wants text gets that text."""

    def __init__(self, arguments: dict[str, Any], text: str) -> None:
        super().__init__(arguments)
        self.text = text


def tool_calls(calls: Any) -> list[dict[str, Any]]:
    calls = parse_if_text(calls, "tool_calls")
    if not isinstance(calls, list):
        calls = [calls]
    return [_tool_call(parse_if_text(call, "tool_calls")) for call in calls]


def _tool_call(call: Any) -> dict[str, Any]:
    """The call in OpenAI's format, but with its arguments as an object."""
    refuse_marks(call, "a tool call")
    function = None
    if isinstance(call, dict):
        function = call.get("function") or call
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow("malformed tool call", "it has no name")
    # Many templates would encode arguments that are JSON text a second time.
    written = next((function[key] for key in _ARGUMENT_KEYS if key in function), None)
    arguments = parse_if_text(written, "arguments")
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


def tool_schemas(tools: Any) -> list[dict[str, Any]] | None:
    """None if there are none."""
    schemas = [parse_if_text(tool, "tools") for tool in as_list(tools, "tools")]
    converted = []
    for schema in schemas:
        if not isinstance(schema, dict):
            raise BadRow("malformed tools", "an item of tools is not an object")
        if "input_schema" in schema:
            schema = {"parameters" if key == "input_schema" else key: value for key, value in schema.items()}
        is_bare_function = "name" in schema
        converted.append({"type": "function", "function": schema} if is_bare_function else schema)
    return converted or None


def are_described_in(text: str, tools: list[dict[str, Any]]) -> bool:
    """Whether the text holds each tool's schema, as JSON or as Python prints it. An example of a call is not enough."""
    if "parameters" not in text:
        return False
    for tool in tools:
        function = tool.get("function")
        if not isinstance(function, dict):
            return False
        description = str(function.get("description") or "")
        spellings = (description, json.dumps(description)[1:-1], repr(description)[1:-1])
        name = rf"""["']name["']:\s*["']{re.escape(str(function.get("name")))}["']"""
        if not re.search(name, text) or not any(spelling in text for spelling in spellings):
            return False
    return True
