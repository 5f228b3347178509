"""A chat template, and all that its probes have shown."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import replace
from datetime import datetime
from typing import Any

from rayft.config.template_kwargs import ENABLE_THINKING
from rayft.data.chat import probes
from rayft.data.chat.checks import check_context_is_kept
from rayft.data.chat.context import TOOL_RESPONSE_TAG, unwrap_results, with_documents
from rayft.data.chat.dialect import CLOSE_THINK, INLINE, REASONING, split_inline_reasoning
from rayft.data.chat.endings import find_endings
from rayft.data.chat.examples import ChatMarker, LengthLimit
from rayft.data.chat.renderer import Renderer, pin_date
from rayft.data.chat.thinking import find_thinking
from rayft.data.chat.turns import THINKING_IS_OFF, Marked, TurnWriter
from rayft.data.chat.weights import with_weights
from rayft.data.messages import Conversation, Message
from rayft.data.rows import BadRow


class ChatTemplate:
    """Raises `BadRow` for a template that fails on a simple chat."""

    def __init__(
        self,
        templates: dict[str, str],
        *,
        special_tokens: dict[str, str],
        kwargs: dict[str, Any],
        date: datetime,
        added_tokens: Collection[str],
        declared_stops: Collection[str],
        image_text: str | None = None,
    ) -> None:
        self._kwargs = kwargs
        pinned = {name: pin_date(template, date) for name, template in templates.items()}
        # The probes turn thinking on and off themselves.
        other_kwargs = {name: value for name, value in kwargs.items() if name not in probes.THINKING_SWITCHES}
        renderer = probes.find_dialect(Renderer(templates=pinned, variables=special_tokens | other_kwargs))
        self.renderer = renderer.with_dialect(image_text=image_text)
        self.endings = find_endings(self.renderer, added_tokens, declared_stops)
        self._writer = TurnWriter(
            renderer=self.renderer,
            endings=self.endings,
            thinking=find_thinking(self.renderer),
            answer_header=_answer_header(self.renderer),
        )
        self._knows_think_tags = CLOSE_THINK in self.renderer.source
        self._wraps_results = any(TOOL_RESPONSE_TAG in source for source in pinned.values())
        self._shows_documents = probes.shows_documents(self.renderer)
        self._reasoning_needs_switch = self._refuses_reasoning_by_default()

    @property
    def end_of_turn(self) -> str | None:
        return self.endings.answer.stop

    @property
    def shows_tools(self) -> bool:
        return probes.shows_tools(self.renderer)

    @property
    def answer_header(self) -> str:
        """What the model must write before its answer, if the template has no generation prompt."""
        return self._writer.answer_header

    @property
    def lacks_generation_prompt(self) -> bool:
        return bool(self._writer.answer_header)

    def reads(self, name: str) -> bool:
        """Whether one of chat_template_kwargs can have an effect."""
        if name == ENABLE_THINKING and self._writer.thinking.switch:
            return True
        return any(re.search(rf"\b{re.escape(name)}\b", source) for source in self.renderer.templates.values())

    def mark(self, chat: Conversation, limit: LengthLimit) -> list[Marked]:
        """The texts of the chat's examples."""
        chat = self._with_context(chat)
        messages = self._normalized(chat.messages)
        writer = self._writer_for(chat, messages)
        texts = ChatMarker(writer, messages, chat.learned, limit).mark()
        return with_weights(texts, chat.weights) if chat.weights else texts

    def prompt(self, chat: Conversation, index: int) -> str:
        """What the model gets at inference to write the message at `index`, which may be one after the last."""
        writer, context, _ = self._at_turn(chat, index)
        prompt = writer.prompt(context)
        first_answer = next((place for place, message in enumerate(context) if message["role"] == "assistant"), None)
        check_context_is_kept(context, writer.prompt(context[:first_answer]) if first_answer else prompt, prompt)
        return prompt

    def written_turn(self, chat: Conversation, index: int) -> tuple[str, str]:
        """The prompt of an answer, and the text that the model should generate after it, without the stop token."""
        writer, context, rest = self._at_turn(chat, index)
        turn = writer.write(context, rest[0])
        start, end = turn.spans[0]
        return turn.text[:start], self.without_stop(turn.text[start:end])

    def without_stop(self, text: str) -> str:
        stops = (*self.endings.stops, *self.endings.declared)
        return text.removesuffix(next((stop for stop in stops if text.endswith(stop)), ""))

    def _at_turn(self, chat: Conversation, index: int) -> tuple[TurnWriter, list[Message], list[Message]]:
        """The messages before `index`, and the others. As in training, the whole chat decides about thinking."""
        start = len(self._with_context(replace(chat, messages=chat.messages[:index], learned=[])).messages)
        chat = self._with_context(chat)
        messages = self._normalized(chat.messages)
        return self._writer_for(chat, messages), messages[:start], messages[start:]

    def kwargs_for(self, chat: Conversation) -> dict[str, Any]:
        """The variables with which the chat is rendered, as `apply_chat_template` takes them."""
        return self._kwargs_for(chat, self._normalized(chat.messages))

    def turns_thinking_on(self, chat: Conversation) -> bool:
        """Whether the chat gets thinking only because it has reasoning."""
        given = self._kwargs | chat.template_kwargs
        try:
            return ENABLE_THINKING not in given and ENABLE_THINKING in self.kwargs_for(chat)
        except BadRow:
            return False

    def reasons_without_effort(self, chat: Conversation) -> bool:
        """Whether the chat has reasoning, under a prompt that asks for none through reasoning_effort."""
        try:
            messages = self._normalized(chat.messages)
        except BadRow:
            return False
        if not any(REASONING in messages[index] for index in chat.learned):
            return False
        renderer = self._writer_for(chat, messages).renderer

        def prompt_with(**variables: str) -> str:
            return renderer.with_variables(variables).probe([probes.QUESTION], prompt=True)

        without_effort = prompt_with(reasoning_effort="none")
        return prompt_with() == without_effort and prompt_with(reasoning_effort="high") != without_effort

    def _with_context(self, chat: Conversation) -> Conversation:
        if chat.documents and not self._shows_documents:
            chat = replace(chat, messages=with_documents(chat.messages, chat.documents), documents=[])
        if not self._wraps_results or all(message["role"] != "tool" for message in chat.messages):
            return chat
        messages: list[Message] = []
        new_indices = []
        for message in chat.messages:
            new_indices.append(len(messages))
            messages += unwrap_results(message) if message["role"] == "tool" else [message]
        return replace(chat, messages=messages, learned=[new_indices[index] for index in chat.learned])

    def _kwargs_for(self, chat: Conversation, messages: list[Message]) -> dict[str, Any]:
        kwargs = self._with_switch(self._kwargs) | self._with_switch(chat.template_kwargs)
        is_undecided = self._reasoning_needs_switch and self._writer.thinking.switch not in kwargs
        if is_undecided and any(REASONING in messages[index] for index in chat.learned):
            return kwargs | self._with_switch({ENABLE_THINKING: True})
        return kwargs

    def _with_switch(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """enable_thinking also reaches a template that has another name for it."""
        switch = self._writer.thinking.switch
        if switch and ENABLE_THINKING in kwargs:
            return {switch: kwargs[ENABLE_THINKING]} | kwargs
        return kwargs

    def _writer_for(self, chat: Conversation, messages: list[Message]) -> TurnWriter:
        kwargs = self._kwargs_for(chat, messages)
        if chat.documents:
            kwargs = kwargs | {"documents": chat.documents}
        if not kwargs and not chat.tools:
            return self._writer
        renderer = replace(self.renderer.with_variables(kwargs), tools=chat.tools)
        return replace(self._writer, renderer=renderer)

    def _normalized(self, messages: list[Message]) -> list[Message]:
        normalized = []
        for message in messages:
            if message["role"] == "assistant":
                message = split_inline_reasoning(
                    self._without_end_of_turn(message),
                    opening_is_optional=self._knows_think_tags,
                    knows_reasoning=self._knows_think_tags or self.renderer.dialect.reasoning_form != INLINE,
                )
            normalized.append(message)
        return self.renderer.dialect.link_results(normalized)

    def _without_end_of_turn(self, answer: Message) -> Message:
        """Some data ends each answer with the token that the template is about to add."""
        content = answer["content"].rstrip()
        if self.end_of_turn and content.endswith(self.end_of_turn):
            return answer | {"content": content.removesuffix(self.end_of_turn)}
        return answer

    def _refuses_reasoning_by_default(self) -> bool:
        with_tool = replace(self._writer, renderer=probes.with_probe_tool(self.renderer))
        for writer, turn in ((self._writer, probes.REASONED_ANSWER), (with_tool, probes.REASONED_CALL)):
            try:
                writer.write([probes.QUESTION], self.renderer.dialect.link_results([turn])[0])
            except BadRow as error:
                if error.reason == THINKING_IS_OFF:
                    return True
        return False


def _answer_header(renderer: Renderer) -> str:
    if "add_generation_prompt" in renderer.source:
        return ""
    before_answer = renderer.render([probes.QUESTION, probes.ANSWER]).rpartition(probes.ANSWER_TEXT)[0]
    header = before_answer.removeprefix(renderer.render([probes.QUESTION])).rstrip(" ")
    return header if "assistant" in header.lower() else ""
