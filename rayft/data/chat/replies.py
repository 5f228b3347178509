"""Divides a generated turn into reasoning, content and tool calls. It is the inverse of the chat template."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from rayft.config.template_kwargs import ENABLE_THINKING
from rayft.data.chat import calls, probes
from rayft.data.chat.dialect import CLOSE_THINK, OPEN_THINK, REASONING
from rayft.data.chat.template import ChatTemplate
from rayft.data.chat.thinking import ThinkMarkers
from rayft.data.messages import Conversation, Message
from rayft.data.rows import BadRow

_LAST_TAG = re.compile(rf"({calls.TAG.pattern})[^<\[]*\Z")
_PROBE_CALL = {"type": "function", "function": {"name": calls.PROBE_NAME, "arguments": calls.PROBE_ARGUMENTS}}


@dataclass(frozen=True, kw_only=True)
class Reply:
    # The turn as it is written, without its stop token.
    text: str
    content: str
    reasoning: str = ""
    # Each has a name and arguments.
    tool_calls: list[dict[str, Any]] = field(default_factory=list)


class ReplyParser:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._think_markers = [ThinkMarkers(OPEN_THINK, CLOSE_THINK)]
        # What the template writes before and after the content.
        self._openings: list[str] = [template.answer_header.strip()]
        self._closings: list[str] = []
        # Many data sets have calls in the form of Hermes as plain text, whatever the template.
        self._syntaxes: list[calls.CallSyntax] = [calls.HERMES]
        self._before_calls = re.compile(r"\Z")
        self._tags_after_calls: list[str] = []
        for learn in (self._learn_reasoning, self._learn_content, self._learn_calls, self._learn_text_beside_calls):
            with suppress(BadRow):  # The template has no place for it.
                learn()

    def parse(self, text: str, prompt: str = "", tools: list[Message] | None = None) -> Reply:
        """A turn with a call that cannot be read has no calls, and keeps that text as its content."""
        reasoning, rest = self._split_reasoning(text, prompt)
        rest = self._without_frame(rest)
        found = self._find_calls(rest, tools or [])
        if found:
            lead = self._before_calls.search(rest)
            before = rest[: min(found[0].start, lead.start() if lead else len(rest))]
            rest = f"{self._without_frame(before)}\n{self._after_calls(rest)}".strip()
        tool_calls = [{"name": call.name, "arguments": call.arguments} for call in found]
        return Reply(text=text, content=rest, reasoning=reasoning, tool_calls=tool_calls)

    def reference(self, chat: Conversation, index: int) -> Reply:
        """An answer of the data, in the same form."""
        message = chat.messages[index]
        plain = self.parse(message["content"], tools=chat.tools)
        reasoning = message.get(REASONING, "").strip() or plain.reasoning
        functions = [call["function"] for call in message.get("tool_calls", ())]
        # Through JSON, so that a table's dates and decimals are what the model would write.
        tool_calls = json.loads(json.dumps(functions, default=str))
        lines = [json.dumps(call, ensure_ascii=False) for call in tool_calls]
        text = "\n".join([message["content"], *lines]).strip() if lines else message["content"]
        if lines:
            with suppress(BadRow):
                text = self._template.written_turn(chat, index)[1]
        return Reply(text=text, content=plain.content, reasoning=reasoning, tool_calls=tool_calls or plain.tool_calls)

    def _split_reasoning(self, text: str, prompt: str) -> tuple[str, str]:
        for opening, closing in self._think_markers:
            if prompt.rstrip().endswith(opening) or text.lstrip().startswith(opening):
                reasoning, _, rest = text.lstrip().removeprefix(opening).partition(closing)
                return reasoning.strip(), rest
        return "", text

    def _without_frame(self, text: str) -> str:
        for opening in self._openings:
            text = text.strip().removeprefix(opening)
        for closing in self._closings:
            text = text.strip().removesuffix(closing)
        return text.strip()

    def _after_calls(self, text: str) -> str:
        """Some templates put the content there, before or after the tags that end the turn."""
        for tag in reversed(self._tags_after_calls):
            before, found, after = text.rpartition(tag)
            if found and after.strip():
                return after.strip()
            text = before if found else text
        return ""

    def _find_calls(self, text: str, tools: list[Message]) -> list[calls.Found]:
        for syntax in self._syntaxes:
            with suppress(*calls.MALFORMED):
                found = list(syntax.find(text, tools))
                if found and all(isinstance(call.name, str) and isinstance(call.arguments, dict) for call in found):
                    return found
        return []

    def _probe(self, answer: Message, **chat_fields: Any) -> tuple[str, str]:
        return self._template.written_turn(Conversation([probes.QUESTION, answer], learned=[1], **chat_fields), 1)

    def _learn_reasoning(self) -> None:
        prompt, written = self._probe(probes.REASONED_ANSWER, template_kwargs={ENABLE_THINKING: True})
        before, _, after = written.partition(probes.REASONING_TEXT)
        between = after.partition(probes.ANSWER_TEXT)[0]
        in_prompt = _LAST_TAG.search(prompt)
        opening = before.strip() or (in_prompt[0].strip() if in_prompt else "")
        closing = calls.TAG.search(between)
        if opening and closing:
            self._think_markers.insert(0, ThinkMarkers(opening, closing[0]))
            self._openings.append(between[closing.end() :].strip())

    def _learn_content(self) -> None:
        prompt, written = self._probe(probes.ANSWER)
        before, _, after = self._split_reasoning(written, prompt)[1].partition(probes.ANSWER_TEXT)
        self._openings.append(before.strip())
        self._closings.append(after.strip())

    def _learn_calls(self) -> None:
        tools = probes.with_probe_tool(self._template.renderer).tools
        prompt, written = self._probe(probes.CALL | {"tool_calls": [_PROBE_CALL]}, tools=tools)
        written = self._without_frame(self._split_reasoning(written, prompt)[1])
        syntax = calls.find_syntax(written)
        first_call = None
        if syntax:
            with suppress(*calls.MALFORMED):
                first_call = next(syntax.find(written, []), None)
        if not syntax or not first_call:
            return  # The template's form is none that rayft can read, so its calls stay text.
        self._syntaxes.insert(0, syntax)
        lead = written[: first_call.start].strip()
        pattern = calls.flexible(lead).replace(calls.PROBE_NAME, calls.NAME)
        self._before_calls = re.compile(pattern or r"\Z")
        _, _, after = written.rpartition(str(calls.PROBE_NUMBER))
        # A tag that is there twice ends each argument.
        self._tags_after_calls = [tag for tag in calls.TAG.findall(after) if written.count(tag) == 1]

    def _learn_text_beside_calls(self) -> None:
        """Some templates write reasoning, content and calls as messages of their own, each with a header."""
        tools = probes.with_probe_tool(self._template.renderer).tools
        for part in ({"content": probes.ANSWER_TEXT}, {REASONING: probes.REASONING_TEXT}):
            with suppress(BadRow):
                answer = probes.CALL | {"tool_calls": [_PROBE_CALL]} | part
                prompt, written = self._probe(answer, tools=tools, template_kwargs={ENABLE_THINKING: True})
                before, _, after = self.parse(written, prompt).content.partition(probes.ANSWER_TEXT)
                self._openings.append(before.strip())
                self._closings.append(after.strip())
