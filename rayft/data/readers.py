"""For each format, the function that turns a row's fields into a conversation, a document or token ids."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rayft.data.examples import BadRow, Sequence
from rayft.data.messages import Conversation, as_list, template_kwargs, tool_schemas
from rayft.data.parsing import as_text, is_missing

# The label of a token that is not learned, as in transformers.
IGNORE_INDEX = -100
_INT32_LIMIT = 2**31


class Document(NamedTuple):
    """Raw text. A large file is a series of parts, of which only the first begins it and only the last ends it."""

    text: str
    begins: bool = True
    ends: bool = True


Content = Conversation | Document | Sequence


@dataclass(slots=True)
class Fields:
    """The columns that a row's format uses. Both dicts have purposes as keys."""

    values: dict[str, Any]
    columns: dict[str, str]
    # The --system setting.
    default_system: str | None

    def text(self, purpose: str) -> str:
        """Empty if the row has no such column."""
        if purpose not in self.values:
            return ""
        return as_text(self.values[purpose], self.columns[purpose])


def is_list_of_objects(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def read_text(fields: Fields) -> Document:
    return Document(fields.text("text"))


def _empty_chat(fields: Fields) -> Conversation:
    return Conversation(
        tools=tool_schemas(fields.values.get("tools")),
        template_kwargs=template_kwargs(fields.values.get("chat_template_kwargs")),
    )


def read_messages(fields: Fields) -> Conversation:
    chat = _empty_chat(fields)
    chat.extend(fields.values["messages"], fields.columns["messages"])
    awaits_answer = chat.messages and chat.messages[-1]["role"] != "assistant"
    if awaits_answer and (is_list_of_objects(fields.values.get("response")) or fields.text("response")):
        _add_response(chat, fields)
    return chat


def read_prompt_and_response(fields: Fields) -> Conversation:
    chat = _empty_chat(fields)
    for exchange in as_list(fields.values.get("history"), "history"):
        if not isinstance(exchange, list) or len(exchange) != 2:
            raise BadRow("malformed messages", "an item of history is not a pair of texts")
        chat.say("user", as_text(exchange[0], "history"))
        chat.say("assistant", as_text(exchange[1], "history"))
    _add_prompt(chat, fields)
    _add_response(chat, fields)
    return chat


def _add_prompt(chat: Conversation, fields: Fields) -> None:
    if is_list_of_objects(fields.values["prompt"]):
        _refuse_beside_messages(fields, "context")
        _refuse_beside_messages(fields, "input")
        chat.extend(fields.values["prompt"], fields.columns["prompt"], learn=False)
        return
    parts = [fields.text("context"), fields.text("prompt"), fields.text("input")]
    prompt = "\n".join(part for part in parts if part.strip())
    if not prompt:
        raise BadRow("no prompt", f"{fields.columns['prompt']} is empty")
    chat.say("user", prompt)


def _add_response(chat: Conversation, fields: Fields) -> None:
    if is_list_of_objects(fields.values["response"]):
        _refuse_beside_messages(fields, "reasoning")
        chat.extend(fields.values["response"], fields.columns["response"])
        return
    chat.say("assistant", fields.text("response"))
    reasoning = fields.text("reasoning")
    if reasoning:
        chat.messages[-1]["reasoning_content"] = reasoning


def _refuse_beside_messages(fields: Fields, purpose: str) -> None:
    if fields.text(purpose).strip():
        column = fields.columns[purpose]
        fix = f"""put it in them, or use --columns '{{"{column}": "ignore"}}'"""
        raise BadRow("ambiguous columns", f"{column} has no place beside a list of messages; {fix}")


def finish_chat(chat: Conversation, fields: Fields) -> None:
    """Checks that there is something to learn, and adds the system prompt if the messages have none."""
    if not chat.learned:
        raise BadRow("no answer", "no assistant message to learn")
    for index in chat.learned:
        message = chat.messages[index]
        if not (message["content"].strip() or "tool_calls" in message or "reasoning_content" in message):
            raise BadRow("no answer", "an answer is empty")
    if chat.messages[0]["role"] == "system":
        return
    system = fields.text("system") or fields.default_system
    if system:
        chat.messages.insert(0, {"role": "system", "content": system})
        chat.learned = [index + 1 for index in chat.learned]


def read_token_ids(fields: Fields) -> Sequence:
    arrays = {}
    for purpose, value in fields.values.items():
        # Missing labels are an error: without them, every token would be learned.
        if purpose == "labels" or not is_missing(value):
            arrays[purpose] = _integers(value, purpose)
    lengths = {len(array) for array in arrays.values()}
    if "input_ids" not in arrays or len(lengths) > 1 or lengths == {0}:
        raise BadRow("malformed token ids", f"{', '.join(fields.values)} must have one length, above 0")
    if "attention_mask" in arrays:
        is_not_padding = arrays["attention_mask"] != 0
        arrays = {purpose: array[is_not_padding] for purpose, array in arrays.items()}

    input_ids = arrays["input_ids"]
    labels = arrays.get("labels", input_ids)
    loss_mask = labels != IGNORE_INDEX
    if (labels != input_ids)[loss_mask].any():
        raise BadRow("malformed token ids", "labels must be unshifted: each is its input id, or -100")
    if "label_mask" in arrays:
        loss_mask &= arrays["label_mask"] != 0
    return Sequence(input_ids=input_ids, loss_mask=loss_mask)


def _integers(value: Any, purpose: str) -> np.ndarray:
    if isinstance(value, list | str):
        items = as_list(value, purpose)
        if all(type(item) in (int, bool) and abs(item) < _INT32_LIMIT for item in items):
            return np.array(items, np.int32)
    raise BadRow("malformed token ids", f"{purpose} is not a list of integers")
