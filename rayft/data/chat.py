"""Renders a conversation with a stock chat template, and finds the assistant's words in the result.

A turn starts where the prompt that the model would get at inference stops, and ends with its end-of-turn token.
So templates need no generation marks, and rayft needs no table of models.
"""

from __future__ import annotations

import os
import re
from collections.abc import Collection
from datetime import datetime
from itertools import islice
from typing import NamedTuple

from transformers.utils.chat_template_utils import render_jinja_template

from rayft.data.examples import BadRow
from rayft.data.messages import Conversation, Message
from rayft.errors import first_line

_QUESTION, _ANSWER = "RayftQuestion", "RayftAnswer"
_OTHER_TEMPLATE = "use --chat_template with one that keeps it"


class Marked(NamedTuple):
    """A text, and the ranges of its characters that are learned."""

    text: str
    spans: list[tuple[int, int]]


def pin_date(template: str, date: datetime) -> str:
    """Some templates insert today's date, which must not change in the middle of a run.

    transformers passes no functions into a template, so a macro takes the place of its `strftime_now`.
    """
    if "strftime_now" not in template:
        return template
    codes = [*"aAbBcdDeFGhHIjmMpRSTuUVwWxXyYzZ", "-d", "-m", "-H", "-I"]
    filters = "".join(f" | replace('%{code}', {date.strftime('%' + code)!r})" for code in codes)
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n" + template


class ChatTemplate:
    def __init__(
        self, templates: dict[str, str], variables: dict[str, str], date: datetime, added_tokens: Collection[str]
    ) -> None:
        self._templates = {name: pin_date(template, date) for name, template in templates.items()}
        self._variables = variables

        question = [{"role": "user", "content": _QUESTION}]
        prompt = self.render(question, None, prompt=True)
        answered = self.render([*question, {"role": "assistant", "content": _ANSWER}], None)
        if _QUESTION not in prompt or _ANSWER not in answered:
            raise BadRow("template error", "it does not show the content of messages")
        opening, _, closing = answered.rpartition(_ANSWER)
        self._after_question = len(prompt.rpartition(_QUESTION)[2])
        # A template that ignores add_generation_prompt may still write a header, which is no label.
        header = opening.removeprefix(prompt) if prompt == self.render(question, None) else ""
        self._header = header.rstrip(" ")

        tokens = [token for token in added_tokens if token.strip() and token in closing]
        self.end_of_turn = min(tokens, key=lambda token: (closing.index(token), -len(token)), default=None)
        # What follows the end-of-turn token: a newline, or the end of the whole text.
        self._trailer = closing.partition(self.end_of_turn)[2] if self.end_of_turn else ""

    def mark(self, chat: Conversation) -> list[Marked]:
        """One text, or one per learned turn if the template writes a turn differently once it is not the last."""
        messages = [self._without_end_token(message) for message in chat.messages]
        turns = [self._last_turn(messages[: index + 1], chat.tools) for index in chat.learned]
        ends_learned = chat.learned[-1] == len(messages) - 1
        whole = turns[-1].text if ends_learned else self.render(messages, chat.tools)
        _check_context(messages[: chat.learned[-1]], turns[-1].text)
        if all(whole.startswith(turn.text[: turn.spans[0][1]]) for turn in turns):
            return [Marked(whole, [turn.spans[0] for turn in turns])]
        return turns

    def _without_end_token(self, message: Message) -> Message:
        """Some data ends each answer with the token that the template is about to add."""
        content = message["content"].rstrip()
        if message["role"] == "assistant" and self.end_of_turn and content.endswith(self.end_of_turn):
            return message | {"content": content.removesuffix(self.end_of_turn)}
        return message

    def _last_turn(self, messages: list[Message], tools: list[Message] | None) -> Marked:
        text = self.render(messages, tools)
        if len(messages) > 1:
            prompt = self.render(messages[:-1], tools, prompt=True)
        else:
            prompt = self.render([{"role": "assistant", "content": _ANSWER}], tools).partition(_ANSWER)[0]
        start = len(prompt)
        if not text.startswith(prompt):
            # The generation prompt may open a think block that this answer lacks. Any earlier difference is a loss.
            start = len(os.path.commonprefix([prompt, text]))  # noqa: RUF071 (texts, not paths)
            if len(prompt) - start > self._after_question:
                lost = f"{prompt[start : start + 40]!r} is gone once there is an answer; {_OTHER_TEMPLATE}"
                raise BadRow("template drops part of the prompt", lost)
        if text.startswith(self._header, start):
            start += len(self._header)
        end = len(text) - len(self._trailer) if self._trailer and text.endswith(self._trailer) else len(text.rstrip())
        _check_kept(messages[-1], text[start:end])
        return Marked(text, [(start, end)])

    def render(self, messages: list[Message], tools: list[Message] | None, prompt: bool = False) -> str:
        template = self._templates.get("tool_use" if tools else "default", self._templates["default"])
        try:
            texts, _ = render_jinja_template(
                [messages], tools, chat_template=template, add_generation_prompt=prompt, **self._variables
            )
        except Exception as error:  # A template is a program, and may raise anything on a row that it dislikes.
            raise BadRow("template error", first_line(error)) from None
        return texts[0]


def _check_kept(message: Message, rendered: str) -> None:
    """Templates delete reasoning, tool calls and the text beside a call without a word."""
    if len(message) == 2 and message["content"].strip() in rendered:
        return
    rest = "".join(rendered.split())
    *thoughts, answer = re.split("</think>", message["content"].replace("<think>", "", 1), maxsplit=1)
    parts = [("reasoning", text) for text in (message.get("reasoning_content", ""), *thoughts)]
    parts.append(("answer text", answer))
    parts += [("tool calls", call["function"]["name"]) for call in message.get("tool_calls", ())]
    for kind, text in parts:
        # Templates may change the white space around each part.
        before, found, after = rest.partition(squeezed) if (squeezed := "".join(text.split())) else (rest, "-", "")
        if not found:
            raise BadRow(f"template drops {kind}", _OTHER_TEMPLATE)
        rest = before + after


def _check_context(messages: list[Message], rendered: str) -> None:
    """An answer that rests on a result or a rule which the template left out would teach the model to invent it."""
    for message in messages:
        content = message["content"].strip()
        if message["role"] in ("tool", "system") and content not in rendered:
            # Some templates escape the text, which leaves its plain words as they are.
            words = islice(re.finditer(r"[A-Za-z0-9]+", content), 20)
            if not all(word[0] in rendered for word in words):
                raise BadRow(f"template drops a {message['role']} message", _OTHER_TEMPLATE)
