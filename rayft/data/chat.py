"""Renders a conversation with an unchanged chat template, and finds the assistant's text in the result.

A turn starts where the prompt that the model would get at inference stops, and ends with its end-of-turn token.
So templates need no `{% generation %}` marks, and rayft needs no table of models.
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

# The contents of a probe chat, whose rendering shows what the template puts around a message.
_PROBE_QUESTION = "RayftQuestion"
_PROBE_ANSWER = "RayftAnswer"
_STRFTIME_CODES = [*"aAbBcdDeFGhHIjmMpRSTuUVwWxXyYzZ", "-d", "-m", "-H", "-I"]
# How many words of a system or tool message are looked for in the rendered text.
_WORDS_TO_CHECK = 20
_USE_OTHER_TEMPLATE = "use --chat_template with one that keeps it"


class Marked(NamedTuple):
    """A text, and the (start, end) ranges of its characters that are trained on."""

    text: str
    spans: list[tuple[int, int]]


def pin_date(template: str, date: datetime) -> str:
    """Some templates insert today's date, which must not change in the middle of a run.

    transformers passes no functions into a template, so a macro takes the place of its `strftime_now`.
    """
    if "strftime_now" not in template:
        return template
    filters = ""
    for code in _STRFTIME_CODES:
        directive = f"%{code}"
        filters += f" | replace('{directive}', {date.strftime(directive)!r})"
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n" + template


class ChatTemplate:
    def __init__(
        self, templates: dict[str, str], variables: dict[str, str], date: datetime, added_tokens: Collection[str]
    ) -> None:
        self._templates = {name: pin_date(template, date) for name, template in templates.items()}
        self._variables = variables

        question = {"role": "user", "content": _PROBE_QUESTION}
        answer = {"role": "assistant", "content": _PROBE_ANSWER}
        prompt = self.render([question], tools=None, prompt=True)
        answered = self.render([question, answer], tools=None)
        if _PROBE_QUESTION not in prompt or _PROBE_ANSWER not in answered:
            raise BadRow("template error", "it does not show the content of messages")
        before_answer, _, after_answer = answered.rpartition(_PROBE_ANSWER)

        # How many characters a prompt has after the content of its last message.
        self._prompt_suffix_length = len(prompt.rpartition(_PROBE_QUESTION)[2])
        # A template that ignores add_generation_prompt may still write a header before an answer. It is not a label.
        self._answer_header = ""
        if prompt == self.render([question], tools=None):
            self._answer_header = before_answer.removeprefix(prompt).rstrip(" ")

        self.end_of_turn = _first_added_token(after_answer, added_tokens)
        # What follows the end-of-turn token: a newline, or the token that ends the whole text.
        self._after_end_of_turn = after_answer.partition(self.end_of_turn)[2] if self.end_of_turn else ""

    def mark(self, chat: Conversation) -> list[Marked]:
        """One text, or one per learned turn if the template writes a turn differently once it is not the last."""
        messages = [self._without_end_of_turn(message) for message in chat.messages]
        turns = [self._mark_last_turn(messages[: index + 1], chat.tools) for index in chat.learned]
        last_learned = chat.learned[-1]
        ends_with_learned_turn = last_learned == len(messages) - 1
        full_text = turns[-1].text if ends_with_learned_turn else self.render(messages, chat.tools)
        _check_context_is_kept(messages[:last_learned], turns[-1].text)

        spans = [turn.spans[0] for turn in turns]
        for turn, (_, end) in zip(turns, spans, strict=True):
            if not full_text.startswith(turn.text[:end]):
                return turns
        return [Marked(text=full_text, spans=spans)]

    def render(self, messages: list[Message], tools: list[Message] | None, prompt: bool = False) -> str:
        """With `prompt`, the text ends with the generation prompt."""
        name = "tool_use" if tools and "tool_use" in self._templates else "default"
        template = self._templates[name]
        try:
            texts, _ = render_jinja_template(
                [messages], tools, chat_template=template, add_generation_prompt=prompt, **self._variables
            )
        except Exception as error:  # A template is a program, and may raise anything on a row that it does not accept.
            raise BadRow("template error", first_line(error)) from None
        return texts[0]

    def _without_end_of_turn(self, message: Message) -> Message:
        """Some data ends each answer with the token that the template is about to add."""
        content = message["content"].rstrip()
        if message["role"] == "assistant" and self.end_of_turn and content.endswith(self.end_of_turn):
            return message | {"content": content.removesuffix(self.end_of_turn)}
        return message

    def _mark_last_turn(self, messages: list[Message], tools: list[Message] | None) -> Marked:
        text = self.render(messages, tools)
        prompt = self._inference_prompt(messages[:-1], tools)
        start = self._answer_start(text, prompt)
        end = self._answer_end(text)
        _check_answer_is_kept(messages[-1], text[start:end])
        return Marked(text=text, spans=[(start, end)])

    def _inference_prompt(self, context: list[Message], tools: list[Message] | None) -> str:
        if context:
            return self.render(context, tools, prompt=True)
        # Templates cannot render an empty chat, so this is what comes before an answer that opens the chat.
        opening_answer = self.render([{"role": "assistant", "content": _PROBE_ANSWER}], tools)
        return opening_answer.partition(_PROBE_ANSWER)[0]

    def _answer_start(self, text: str, prompt: str) -> int:
        start = len(prompt)
        if not text.startswith(prompt):
            # The generation prompt may open a think block that this answer lacks. Any earlier difference loses text.
            start = len(os.path.commonprefix([prompt, text]))  # noqa: RUF071 (texts, not paths)
            if len(prompt) - start > self._prompt_suffix_length:
                lost = prompt[start : start + 40]
                detail = f"{lost!r} is gone once there is an answer; {_USE_OTHER_TEMPLATE}"
                raise BadRow("template drops part of the prompt", detail)
        if text.startswith(self._answer_header, start):
            start += len(self._answer_header)
        return start

    def _answer_end(self, text: str) -> int:
        if self._after_end_of_turn and text.endswith(self._after_end_of_turn):
            return len(text) - len(self._after_end_of_turn)
        return len(text.rstrip())


def _first_added_token(text: str, added_tokens: Collection[str]) -> str | None:
    """Of tokens that start at the same character, the longest."""
    present = [token for token in added_tokens if token.strip() and token in text]
    return min(present, key=lambda token: (text.index(token), -len(token)), default=None)


def _check_answer_is_kept(message: Message, rendered: str) -> None:
    """Some templates silently drop reasoning, tool calls, or the text beside a call."""
    has_only_role_and_content = len(message) == 2
    if has_only_role_and_content and message["content"].strip() in rendered:
        return
    # Templates may change the white space around each part.
    unmatched = _without_whitespace(rendered)
    for kind, text in _answer_parts(message):
        part = _without_whitespace(text)
        if part not in unmatched:
            raise BadRow(f"template drops {kind}", _USE_OTHER_TEMPLATE)
        unmatched = unmatched.replace(part, "", 1)


def _answer_parts(message: Message) -> list[tuple[str, str]]:
    """The kind and the text of each part of an assistant's message."""
    parts = [("reasoning", message.get("reasoning_content", ""))]
    answer = message["content"].replace("<think>", "", 1)
    if "</think>" in answer:
        inline_reasoning, _, answer = answer.partition("</think>")
        parts.append(("reasoning", inline_reasoning))
    parts.append(("answer text", answer))
    for call in message.get("tool_calls", ()):
        parts.append(("tool calls", call["function"]["name"]))
    return parts


def _without_whitespace(text: str) -> str:
    return "".join(text.split())


def _check_context_is_kept(messages: list[Message], rendered: str) -> None:
    """If the template drops a tool result or a system prompt, the answer would teach the model to invent it."""
    for message in messages:
        content = message["content"].strip()
        if message["role"] not in ("tool", "system") or content in rendered:
            continue
        # Some templates escape the text, which leaves its plain words as they are.
        words = islice(re.finditer(r"[A-Za-z0-9]+", content), _WORDS_TO_CHECK)
        if not all(word[0] in rendered for word in words):
            raise BadRow(f"template drops a {message['role']} message", _USE_OTHER_TEMPLATE)
