"""A list in which each item has a question and its answer, as XTuner and Capybara have it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from rayft.data.columns import find_purposes
from rayft.data.formats import messages
from rayft.data.formats.base import Fields
from rayft.data.messages import Conversation
from rayft.data.parsing import as_list, as_text, lower_keys
from rayft.data.rows import BadRow

# Names that say too little to be those of a row's columns.
_ANSWER_KEYS = ("gpt", "bot", "ai", "model")


def _recognizes(turns: list[Any]) -> bool:
    first = turns[0]
    if type(first) is not dict:
        return isinstance(first, list)
    if "role" in first or "from" in first:
        return False
    return "prompt" in _keys_by_purpose(lower_keys(first))


def _keys_by_purpose(pair: dict[str, Any]) -> dict[str, str]:
    if "role" in pair or "from" in pair:
        return {}
    answers = tuple((key, "response") for key in _ANSWER_KEYS if key in pair)
    found = find_purposes(tuple(pair), renames=()).found
    if "response" not in found:
        found = find_purposes(tuple(pair), answers).found
    return {purpose: keys[0] for purpose, keys in found.items()}


def _read(fields: Fields) -> Conversation:
    column = fields.columns["messages"]
    pairs = as_list(fields.values["messages"], column)
    return messages.read_turns(fields, [message for pair in pairs for message in _messages_of(pair, column)])


def _messages_of(pair: Any, column: str) -> Iterator[dict[str, Any]]:
    if isinstance(pair, list) and len(pair) == 2:
        pair = {"prompt": pair[0], "response": pair[1]}
    rest = lower_keys(pair) if isinstance(pair, dict) else {}
    keys = _keys_by_purpose(rest)
    if "prompt" not in keys or "response" not in keys:
        raise BadRow("malformed messages", f"an item of {column} is not a question with its answer")
    system = rest.pop(keys.get("system", ""), "")
    if system:
        yield {"role": "system", "content": system}
    parts = [as_text(rest.pop(keys.get(purpose, ""), ""), column) for purpose in ("context", "prompt", "input")]
    yield {"role": "user", "content": "\n".join(part for part in parts if part.strip())}
    answer = rest.pop(keys["response"])
    # Marks and reasoning are about the answer.
    yield rest | {"role": "assistant", "content": answer}


FORMAT = replace(messages.FORMAT, name="pairs of turns", read=_read, recognizes=_recognizes)
