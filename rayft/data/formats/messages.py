"""A list of messages, as OpenAI and ShareGPT have it."""

from __future__ import annotations

from typing import Any

from rayft.data.columns import Columns
from rayft.data.formats.base import Fields, Format
from rayft.data.formats.chat import CHAT_PURPOSES, add_response, empty_chat
from rayft.data.messages import Conversation
from rayft.data.parsing import is_list_of_objects
from rayft.data.rows import RowKind


def _matches(columns: Columns) -> bool:
    if "messages" in columns.chosen:
        return True
    user_chose_the_pair = columns.has("prompt", "response") and bool(columns.chosen & {"prompt", "response"})
    return columns.has("messages") and not user_chose_the_pair


def _read(fields: Fields) -> Conversation:
    return read_turns(fields, fields.values["messages"])


def read_turns(fields: Fields, turns: Any) -> Conversation:
    """Other formats come here with their messages converted."""
    chat = empty_chat(fields)
    chat.extend(turns, next(iter(fields.columns.values())))
    if "response" not in fields.values:
        return chat
    awaits_answer = chat.messages and chat.messages[-1]["role"] != "assistant"
    if awaits_answer and (is_list_of_objects(fields.values["response"]) or fields.text("response")):
        add_response(chat, fields)
    else:
        chat.unused[fields.columns["response"]] = fields.values["response"]
    return chat


FORMAT = Format(
    name="messages",
    kind=RowKind.CHAT,
    purposes=("messages", "response", *CHAT_PURPOSES),
    matches=_matches,
    read=_read,
    may_repeat=("response",),
)
