"""What the formats of chats have in common."""

from __future__ import annotations

import re
from typing import Any

from rayft.config.template_kwargs import parse_template_kwargs
from rayft.data.formats.base import Fields
from rayft.data.messages import Conversation, Message
from rayft.data.parsing import as_text, is_list_of_objects, is_missing, lower_keys, parse_if_text
from rayft.data.parts import only_text
from rayft.data.rows import MARKED_NO_LOSS, BadRow, flag_to_ignore
from rayft.data.tools import are_described_in, tool_schemas

CHAT_PURPOSES = ("system", "tools", "documents", "chat_template_kwargs")
# A document's id or file name, in place of its text.
_NAME = re.compile(r"[!-~]+")
_DOCUMENT_TEXT_KEYS = ("text", "content", "page_content", "snippet", "body")


def empty_chat(fields: Fields) -> Conversation:
    chat = Conversation()
    if "tools" in fields.values:
        chat.tools = tool_schemas(fields.values["tools"])
    if "documents" in fields.values:
        column = fields.columns["documents"]
        chat.documents = _documents(fields.values["documents"], column)
        if chat.documents and all(_NAME.fullmatch(document["text"]) for document in chat.documents):
            chat.unused[column] = fields.values["documents"]
            chat.documents = []
    if "chat_template_kwargs" in fields.values:
        chat.template_kwargs = _template_kwargs(fields.values["chat_template_kwargs"])
    return chat


def _template_kwargs(value: Any) -> dict[str, Any]:
    if is_missing(value) or value == "":
        return {}
    try:
        return parse_template_kwargs(value)
    except ValueError as error:
        raise BadRow("malformed chat_template_kwargs", str(error)) from None


def _documents(value: Any, column: str) -> list[dict[str, Any]]:
    if isinstance(value, str) and value.lstrip().startswith(('[{"', '["', "[]")):
        value = parse_if_text(value, column)
    documents = [_document(item, column) for item in (value if isinstance(value, list) else [value])]
    return [document for document in documents if document["text"].strip()]


def _document(item: Any, column: str) -> dict[str, Any]:
    if not isinstance(item, dict):
        return {"text": as_text(item, column)}
    item = lower_keys(item)
    key = next((key for key in _DOCUMENT_TEXT_KEYS if key in item), None)
    if key is None:
        cure = f"give it one, or use {flag_to_ignore(column)}"
        raise BadRow("malformed documents", f"an item of {column} has no text; {cure}")
    return {name: value for name, value in item.items() if name != key} | {"text": as_text(item[key], column)}


def add_response(chat: Conversation, fields: Fields) -> None:
    if is_list_of_objects(fields.values["response"]):
        refuse_beside_messages(fields, "reasoning")
        chat.extend(fields.values["response"], fields.columns["response"])
        return
    chat.say("assistant", fields.text("response"))
    reasoning = fields.text("reasoning")
    if reasoning.strip():
        chat.messages[-1]["reasoning_content"] = reasoning


def refuse_beside_messages(fields: Fields, purpose: str) -> None:
    if fields.text(purpose).strip():
        column = fields.columns[purpose]
        fix = f"put it in them, or use {flag_to_ignore(column)}"
        raise BadRow("ambiguous columns", f"{column} has no place beside a list of messages; {fix}")


def finish_chat(chat: Conversation, fields: Fields, needs_answer: bool) -> None:
    """Checks that there is something to learn or to answer, and adds the row's system prompt if it has none."""
    if not needs_answer and chat.learned[-1:] == [len(chat.messages) - 1] and _is_empty(chat.messages[-1]):
        chat.messages.pop()
        chat.learned.pop()
    awaits_answer = not needs_answer and chat.messages and chat.messages[-1]["role"] in ("user", "tool")
    if chat.learned or not awaits_answer:
        check_answers(chat)
    if "system" in fields.values:
        system = only_text(fields.values["system"])
        if chat.messages[0]["role"] == "system":
            chat.unused[fields.columns["system"]] = system
        add_system_prompt(chat, system)
    # Some data has the schemas in a column, and in its system prompt too.
    if (
        chat.tools
        and chat.messages[0]["role"] == "system"
        and are_described_in(chat.messages[0]["content"], chat.tools)
    ):
        chat.tools = None


def check_answers(chat: Conversation) -> None:
    if not chat.learned and chat.has_masked_answer:
        raise BadRow(MARKED_NO_LOSS, "every answer has a weight of 0")
    if not chat.learned:
        raise BadRow("no answer", "no assistant message to learn")
    if any(_is_empty(chat.messages[index]) for index in chat.learned):
        raise BadRow("no answer", "an answer is empty")


def _is_empty(answer: Message) -> bool:
    return not (answer["content"].strip() or "tool_calls" in answer or "reasoning_content" in answer)


def add_system_prompt(chat: Conversation, system: str | None) -> None:
    """Unless the chat has one."""
    if system and chat.messages[0]["role"] != "system":
        chat.messages.insert(0, {"role": "system", "content": system})
        chat.learned = [index + 1 for index in chat.learned]
