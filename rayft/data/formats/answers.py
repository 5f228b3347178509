"""The forms that a prompt or an answer has in preference data: text, messages, typed parts or a transcript."""

from __future__ import annotations

import re
from contextlib import suppress
from typing import Any

from rayft.data.columns import Renames, find_purposes, plain_name
from rayft.data.formats.base import Content
from rayft.data.formats.layouts import Reading, interpret
from rayft.data.formats.transcripts import transcript_messages
from rayft.data.messages import Conversation, Message
from rayft.data.parsing import as_text, is_list_of_objects, lower_keys, parse_json
from rayft.data.parts import texts_in
from rayft.data.roles import role_of
from rayft.data.rows import BadRow

_JSON_BEGINNING = re.compile(r"\s*\[?\s*\{")
# As pandas writes a list of messages into a cell.
_PYTHON_MESSAGES = re.compile(r"\s*\[?\{'\w+': .*?'(role|from)': '|\s*\[?\{'(role|from)': '", re.DOTALL)
_MESSAGE_KEYS = {"content", "value", "reasoning_content", "tool_calls"}
# The columns that a whole conversation replaces, and those that an answer does.
_OF_THE_PROMPT = ("messages", "contents", "prompt", "input", "context", "history")
_OF_THE_ANSWER = ("response", "reasoning")
# What an OpenAI request has that the model sees.
_OF_A_REQUEST = ("messages", "tools")


def column_for(purpose: str, row: dict[str, Any], renames: Renames) -> str | None:
    return next(iter(_columns_for((purpose,), row, renames)), None)


def is_plain_text(row: dict[str, Any], renames: Renames, column: str) -> bool:
    """Whether the answer in `column`, and its prompt, are as supervised data has them."""
    has_plain_prompt = _with_prompt_as_messages(row, renames) == row
    return has_plain_prompt and _turns_of(row, renames, column) is None


def read_answer(row: dict[str, Any], renames: Renames, column: str) -> Reading:
    """The row's prompt with the answer in `column`, in place of any other answer."""
    turns = _turns_of(row, renames, column)
    rest = {name: value for name, value in row.items() if name != column}
    if turns and role_of(lower_keys(turns[0])) in ("system", "user"):
        return _read_whole_conversation(rest, renames, turns)
    if not _columns_for(("messages", "contents", "prompt"), rest, renames):
        cure = """name its column with --columns '{"COLUMN": "prompt"}', or move the common beginning into one"""
        raise BadRow("no prompt", f"{column} is only an answer, and the row has no prompt; {cure}")

    is_transcript = transcript_messages(_prompt_of(rest, renames)) is not None
    rest = _with_prompt_as_messages(rest, renames)
    prompt = _prompt_of(rest, renames)
    if is_list_of_objects(prompt) and _is_the_assistants(prompt[-1]):
        raise BadRow("no prompt", "it ends with the assistant's words; move those into the answers")
    reading = interpret(_without(rest, _columns_for(_OF_THE_ANSWER, rest, renames)), renames, needs_answer=False)
    chat = as_chat(reading.content)
    _drop_own_answer(chat, whole_round=len(turns or ()) > 1)
    if turns:
        chat.extend(turns, column)
    else:
        text = as_text(row[column], column)
        # In a transcript, a space follows the header.
        chat.say("assistant", text.strip() if is_transcript else text)
    return reading.with_unused(_columns_for(("reasoning",), rest, renames))


def as_chat(content: Content) -> Conversation:
    if not isinstance(content, Conversation):
        raise BadRow("no prompt", "preferences need a prompt or messages, and not raw text")
    return content


def _drop_own_answer(chat: Conversation, whole_round: bool) -> None:
    """If the messages end with one. An answer of several turns replaces all after the last question."""
    if chat.messages[-1]["role"] != "assistant":
        return
    last = len(chat.messages) - 1
    question = chat.last_question(before=last) if whole_round else None
    chat.keep_first(last if question is None else question + 1)


def _columns_for(purposes: tuple[str, ...], row: dict[str, Any], renames: Renames) -> list[str]:
    found = find_purposes(tuple(row), renames).found
    return [column for purpose in purposes for column in found.get(purpose, ())]


def _prompt_of(row: dict[str, Any], renames: Renames) -> Any:
    column = column_for("prompt", row, renames)
    return row[column] if column else None


def _without(row: dict[str, Any], columns: list[str]) -> dict[str, Any]:
    return {name: value for name, value in row.items() if name not in columns}


def _parsed(value: Any, column: str) -> Any:
    """A table's cell may hold messages as JSON. Any other JSON is an answer's text."""
    if not isinstance(value, str) or not _JSON_BEGINNING.match(value):
        return value
    with suppress(BadRow):
        parsed = parse_json(value)
        items = parsed.get("messages", [parsed]) if isinstance(parsed, dict) else parsed
        return parsed if is_list_of_objects(items) and all(map(_is_message, items)) else value
    if _PYTHON_MESSAGES.match(value) and any(f"'{role}'" in value for role in ("assistant", "user", "gpt", "human")):
        raise BadRow("broken JSON", f"{column} has messages as Python writes them; save the file as JSONL")
    return value


def _is_the_assistants(item: Any) -> bool:
    return isinstance(item, dict) and role_of(lower_keys(item)) == "assistant"


def _is_message(item: Any) -> bool:
    if not isinstance(item, dict):
        return False
    turn = lower_keys(item)
    return role_of(turn) is not None and not _MESSAGE_KEYS.isdisjoint(turn)


def _with_prompt_as_messages(row: dict[str, Any], renames: Renames) -> dict[str, Any]:
    """For a prompt that is OpenAI's request, a transcript, or messages as JSON text."""
    column = column_for("prompt", row, renames)
    if column is None:
        return row
    prompt = _parsed(row[column], column)
    if isinstance(prompt, dict) and "messages" in prompt:
        return _without(row, [column]) | {name: prompt[name] for name in _OF_A_REQUEST if name in prompt}
    turns = transcript_messages(prompt)
    if turns and not turns[-1]["content"]:
        turns.pop()
    return row | {column: turns or prompt}


def _turns_of(row: dict[str, Any], renames: Renames, column: str) -> list[Message] | None:
    """None for an answer that is a text."""
    value = _parsed(row[column], column)
    if isinstance(value, str):
        # A prompt may ask for a dialogue. A transcript repeats its prompt, if it has one.
        prompt = _prompt_of(row, renames)
        return None if isinstance(prompt, str) and prompt.strip() not in value else transcript_messages(value)
    items = [value] if isinstance(value, dict) else value
    if not is_list_of_objects(items):
        return None
    keys = lower_keys(items[0]).keys()
    if "role" in keys or "from" in keys:
        return items
    if isinstance(value, dict) and keys <= _MESSAGE_KEYS:
        return [{"role": "assistant", **value}]
    return [{"role": "assistant", "content": items}]


def _read_whole_conversation(rest: dict[str, Any], renames: Renames, turns: list[Message]) -> Reading:
    of_the_prompt = _columns_for(_OF_THE_PROMPT, rest, renames)
    others = _without(rest, of_the_prompt + _columns_for((*_OF_THE_ANSWER, "text"), rest, renames))
    renames = tuple(rename for rename in renames if plain_name(rename[0]) in map(plain_name, others))
    reading = interpret(others | {"messages": turns}, renames).without_column("messages")
    # Those columns usually repeat the conversation. One that says more gets a warning.
    said = "\n".join(texts_in(turns))
    lost = []
    for column in of_the_prompt:
        prompt = transcript_messages(rest[column]) or _parsed(rest[column], column)
        if any(text not in said for text in texts_in(prompt)):
            lost.append(column)
    return reading.with_unused(lost)
