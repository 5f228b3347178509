"""Rejects a row if the template silently drops a part of it."""

from __future__ import annotations

import re
from itertools import islice

from rayft.data.chat.dialect import REASONING
from rayft.data.images.references import IMAGES, MARK
from rayft.data.messages import Message
from rayft.data.rows import BadRow

USE_OTHER_TEMPLATE = "use --chat_template with one that keeps it"
# How many words of a system or tool message are looked for in the rendered text.
_WORDS_TO_CHECK = 20
_WORD = re.compile(r"[A-Za-z0-9]+")


def dropped_part(answer: Message, rendered: str) -> str | None:
    """Some templates drop reasoning, tool calls, or the text beside a call."""
    has_only_role_and_content = len(answer) == 2
    if has_only_role_and_content and answer["content"].strip() in rendered:
        return None
    # Templates may change the white space around each part.
    unmatched = _without_whitespace(rendered)
    for kind, text in _answer_parts(answer):
        part = _without_whitespace(text)
        if part not in unmatched:
            return kind
        unmatched = unmatched.replace(part, "", 1)
    return None


def _answer_parts(answer: Message) -> list[tuple[str, str]]:
    """The kind and the text of each part. The longer is first, since it may quote the other."""
    parts = [("answer text", answer["content"]), ("reasoning", answer.get(REASONING, ""))]
    parts.sort(key=lambda part: len(part[1]), reverse=True)
    functions = [call["function"] for call in answer.get("tool_calls", ())]
    names = [function["name"] for function in functions]
    # Values are written in too many ways to look for them, and so are keys that need escapes.
    keys = [key for function in functions for key in function["arguments"] if _WORD.fullmatch(key)]
    return parts + [("tool calls", text) for text in names + keys]


def _without_whitespace(text: str) -> str:
    return "".join(text.split())


def check_context_is_kept(messages: list[Message], first_text: str, last_text: str) -> None:
    """If the template drops a tool result or a system prompt, the answer would teach the model to invent it."""
    position = 0
    for message in messages:
        role = message["role"]
        if role not in ("tool", "system"):
            continue
        content = message["content"].strip()
        if IMAGES in message:
            content = content.replace(MARK, " ")
        # Going on from the last message keeps a long chat from being searched once for each.
        found = last_text.find(content, position)
        position = max(position, found)
        if found >= 0 or _has_words(last_text, content):
            continue
        # Some templates show the system prompt only right after a question.
        if role == "tool" or not _has_words(first_text, content):
            raise BadRow(f"template drops a {role} message", USE_OTHER_TEMPLATE)


def _has_words(rendered: str, content: str) -> bool:
    """Some templates escape the text, which leaves its plain words as they are."""
    return all(word[0] in rendered for word in islice(_WORD.finditer(content), _WORDS_TO_CHECK))
