"""Reads tool calls from generated text. The syntax comes from how the chat template writes a probe's call."""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from rayft.data.messages import Message

PROBE_NAME = "rayft_tool"
PROBE_NUMBER = 7531
_PROBE_TEXT = "RayftValue"
PROBE_ARGUMENTS = {"rayft_a": _PROBE_TEXT, "rayft_b": PROBE_NUMBER}

NAME = r"[\w.\-]+"
TAG = re.compile(r"<[^<>]+>|\[[^\[\]\s]+\]")
_BARE_KEY = re.compile(r'(?<=[{,])\s*([^\s{}\[\],:"][^{}\[\],:"]*):')
# Models put a little more between a name and its arguments than their templates do.
_BEFORE_ARGUMENTS = re.compile(r"[^{]{0,80}(?=\{)")
_JSON_CONSTANTS = {"true": True, "false": False, "null": None}
# What parsing a model's text may raise.
MALFORMED = (ValueError, TypeError, KeyError, SyntaxError, RecursionError, MemoryError)


class Found(NamedTuple):
    """A call, and the characters that it takes."""

    name: str
    arguments: dict[str, Any]
    start: int
    end: int


class CallSyntax(Protocol):
    def find(self, text: str, tools: list[Message]) -> Iterator[Found]:
        """Raises one of `MALFORMED` at a call that cannot be read."""


def _refuse_constant(name: str) -> None:
    raise ValueError(f"JSON has no {name}")


STRICT_JSON = json.JSONDecoder(parse_constant=_refuse_constant)


@dataclass(frozen=True)
class JsonObjects:
    """As in <tool_call>{"name": "add", "arguments": {"a": 1}}. Without a `marker`, the call is the whole text."""

    marker: str
    name_key: str
    arguments_key: str

    def find(self, text: str, tools: list[Message]) -> Iterator[Found]:
        opening = re.compile(rf"{re.escape(self.marker)}\s*" if self.marker else r"\A\s*(<\|\w+\|>)?\s*(?=\{)")
        found = opening.search(text)
        while found:
            value, end = STRICT_JSON.raw_decode(text, found.end())
            for call in value if isinstance(value, list) else [value]:
                arguments = call[self.arguments_key]
                if isinstance(arguments, str):
                    arguments = STRICT_JSON.decode(arguments)
                yield Found(call[self.name_key], arguments, found.start(), end)
            found = opening.search(text, end)


HERMES = JsonObjects("<tool_call>", "name", "arguments")


@dataclass(frozen=True)
class NameAndJson:
    """As in [TOOL_CALLS]add[ARGS]{"a": 1}. With a `quote` of its own, the keys have no quotes."""

    head: str
    quote: str

    def find(self, text: str, tools: list[Message]) -> Iterator[Found]:
        for name, start, body_start, body in _sections(text, self.head):
            gap = _BEFORE_ARGUMENTS.match(body)
            if not gap:
                raise ValueError("no arguments")
            arguments, _ = STRICT_JSON.raw_decode(self._as_json(body[gap.end() :]))
            yield Found(name, arguments, start, body_start + len(body))

    def _as_json(self, body: str) -> str:
        if self.quote == '"':
            return body
        # Every second part is inside quotes.
        parts = body.split(self.quote)
        return "".join(
            json.dumps(part) if index % 2 else _BARE_KEY.sub(r'"\1":', part) for index, part in enumerate(parts)
        )


@dataclass(frozen=True)
class PythonCalls:
    """As in <calls>[add(a=1)]</calls>."""

    opening: str
    closing: str

    def find(self, text: str, tools: list[Message]) -> Iterator[Found]:
        block = rf"{re.escape(self.opening)}(.*?){re.escape(self.closing)}" if self.opening else r"\A(.*)"
        for found in re.finditer(block, text, re.DOTALL):
            for statement in ast.parse(found[1].strip()).body:
                value = getattr(statement, "value", None)
                for call in getattr(value, "elts", [value]):
                    if not isinstance(call, ast.Call) or call.args:
                        raise ValueError("no call with keywords")
                    arguments = {str(keyword.arg): _literal(keyword.value) for keyword in call.keywords}
                    yield Found(ast.unparse(call.func).replace(" - ", "-"), arguments, *found.span())


@dataclass(frozen=True, kw_only=True)
class TaggedArguments:
    """As in <function=add><parameter=a>1</parameter></function>."""

    head: str
    before_key: str
    # They differ if the syntax itself tells text from other values.
    before_text: str
    before_other: str
    after_value: str
    closing: str

    def find(self, text: str, tools: list[Message]) -> Iterator[Found]:
        before_value = f"{flexible(self.before_text)}|{flexible(self.before_other)}"
        argument = f"{flexible(self.before_key)}([^<>]+?)({before_value})(.*?){flexible(self.after_value)}"
        for name, start, body_start, body in _sections(text, self.head):
            if self.closing not in body:
                raise ValueError("cut off")
            arguments = {}
            for key, marker, value in re.findall(argument, body, re.DOTALL):
                is_text = marker == self.before_text
                if self.before_text == self.before_other:
                    is_text = _takes_text(tools, name, key)
                arguments[key] = value if is_text else _typed(value)
            yield Found(name, arguments, start, body_start + len(body))


def find_syntax(written: str) -> CallSyntax | None:
    """`written` is the template's text for a call of PROBE_NAME with PROBE_ARGUMENTS."""
    in_object = _as_json_object(written)
    if in_object:
        return in_object
    first_key, second_key = PROBE_ARGUMENTS
    before, has_name, after = written.rpartition(PROBE_NAME)
    parts = re.fullmatch(f"(.*){first_key}(.*){_PROBE_TEXT}(.*){second_key}(.*){PROBE_NUMBER}(.*)", after, re.DOTALL)
    if not has_name or not parts:
        return None
    before_key, before_text, between, before_other, rest = parts.groups()
    if before_key == "(":
        closing = TAG.search(rest)
        return PythonCalls(before.strip().removesuffix("["), closing[0] if closing else "")
    head = before[max(0, before.rfind("<"), before.rfind("[")) :].strip()
    if "{" in before_key:
        return NameAndJson(head, quote=before_text.partition(":")[2].strip()) if head else None
    after_value = between[: between.find(">") + 1]
    closing = TAG.search(rest.removeprefix(after_value))
    if not (head and after_value and closing):
        return None
    return TaggedArguments(
        head=head,
        before_key=before_key[before_key.rfind("<") :],
        before_text=before_text,
        before_other=before_other,
        after_value=after_value,
        closing=closing[0],
    )


def _as_json_object(written: str) -> JsonObjects | None:
    for brace in re.finditer(r"\{", written):
        with suppress(ValueError, StopIteration):
            call, _ = STRICT_JSON.raw_decode(written, brace.start())
            name_key = next(key for key, value in call.items() if value == PROBE_NAME)
            arguments_key = next(key for key, value in call.items() if _PROBE_TEXT in str(value))
            before = written[: brace.start()].rstrip(" \n[")
            tags = TAG.findall(before)
            marker = tags[-1] if tags else before.strip()
            return JsonObjects(marker, name_key, arguments_key)
    return None


def flexible(marker: str) -> str:
    """A pattern for the marker, with or without its white space."""
    parts = re.split(r"(\s+)", marker)
    return "".join(f"(?:{re.escape(part)})?" if part.isspace() else re.escape(part) for part in parts)


def _sections(text: str, head: str) -> Iterator[tuple[str, int, int, str]]:
    """For each call: its name, where its head and its body start, and the body, which reaches to the next head."""
    heads = list(re.finditer(rf"{flexible(head)}\s*({NAME})", text))
    for index, found in enumerate(heads):
        end = heads[index + 1].start() if index + 1 < len(heads) else len(text)
        yield found[1], found.start(), found.end(), text[found.end() : end]


def _takes_text(tools: list[Message], name: str, key: str) -> bool:
    for tool in tools:
        with suppress(KeyError, TypeError):
            if tool["function"]["name"] == name:
                kind = tool["function"]["parameters"]["properties"][key]["type"]
                return kind == "string" or (isinstance(kind, list) and "string" in kind)
    return False


def _typed(text: str) -> Any:
    """Templates write values as JSON or as Python does. What is neither is text."""
    with suppress(*MALFORMED):
        return STRICT_JSON.decode(text)
    with suppress(*MALFORMED):
        return _literal(ast.parse(text.strip(), mode="eval").body)
    return text


class _JsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.Constant:
        return ast.Constant(_JSON_CONSTANTS[node.id])


def _literal(node: ast.expr) -> Any:
    """Nothing is run, and the result is a value that JSON has."""
    return STRICT_JSON.decode(json.dumps(ast.literal_eval(_JsonConstants().visit(node))))
