"""A prompt and a response, as in Alpaca."""

from __future__ import annotations

from rayft.data.columns import Columns
from rayft.data.formats.base import Fields, Format
from rayft.data.formats.chat import CHAT_PURPOSES, add_response, empty_chat, refuse_beside_messages
from rayft.data.messages import Conversation
from rayft.data.parsing import as_list, as_text, is_list_of_objects
from rayft.data.rows import BadRow, RowKind


def _matches(columns: Columns) -> bool:
    return columns.has("prompt", "response")


def _read(fields: Fields) -> Conversation:
    chat = empty_chat(fields)
    for exchange in as_list(fields.values.get("history"), "history"):
        if not isinstance(exchange, list) or len(exchange) != 2:
            raise BadRow("malformed messages", "an item of history is not a pair of texts")
        chat.say("user", as_text(exchange[0], "history"))
        chat.say("assistant", as_text(exchange[1], "history"))
    _add_prompt(chat, fields)
    add_response(chat, fields)
    return chat


def _add_prompt(chat: Conversation, fields: Fields) -> None:
    if is_list_of_objects(fields.values["prompt"]):
        refuse_beside_messages(fields, "context")
        refuse_beside_messages(fields, "input")
        chat.extend(fields.values["prompt"], fields.columns["prompt"], learn=False)
        return
    parts = [fields.text("context"), fields.text("prompt"), fields.text("input")]
    prompt = "\n".join(part for part in parts if part.strip())
    if not prompt:
        raise BadRow("no prompt", f"{fields.columns['prompt']} is empty")
    chat.say("user", prompt)


FORMAT = Format(
    name="prompt and response",
    kind=RowKind.CHAT,
    purposes=("prompt", "input", "context", "response", "reasoning", "history", *CHAT_PURPOSES),
    matches=_matches,
    read=_read,
)
