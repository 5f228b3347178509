"""Gives a template the documents and the tool results of a chat, each exactly once."""

from __future__ import annotations

import re
from typing import Any

from rayft.data.messages import Message
from rayft.data.rows import BadRow

TOOL_RESPONSE_TAG = "<tool_response>"
_TOOL_RESPONSE = re.compile(r"<tool_response>\n?(.*?)\n?</tool_response>", re.DOTALL)


def with_documents(messages: list[Message], documents: list[dict[str, Any]]) -> list[Message]:
    """For a template that has no place for documents: they go before the first question."""
    index = next((index for index, message in enumerate(messages) if message["role"] == "user"), None)
    if index is None:
        raise BadRow("malformed documents", "there is no question to put them before")
    question = messages[index]["content"]
    missing = [document for document in documents if document["text"].strip() not in question]
    texts = [_with_title(document) for document in missing]
    return [*messages[:index], messages[index] | {"content": "\n\n".join([*texts, question])}, *messages[index + 1 :]]


def _with_title(document: dict[str, Any]) -> str:
    return f"{document['title']}\n{document['text']}" if document.get("title") else document["text"]


def unwrap_results(message: Message) -> list[Message]:
    """For a template that writes <tool_response> itself: a message for each result, without those tags."""
    results = _TOOL_RESPONSE.findall(message["content"])
    if not results or _TOOL_RESPONSE.sub("", message["content"]).strip():
        return [message]
    return [message | {"content": result} for result in results]
