"""Writes one turn: the prompt that the model gets at inference, and then all that it must generate."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from rayft.data.chat import probes
from rayft.data.chat.checks import USE_OTHER_TEMPLATE, dropped_part
from rayft.data.chat.dialect import CLOSE_THINK, OPEN_THINK, REASONING, with_reasoning
from rayft.data.chat.endings import Endings, shared_start
from rayft.data.chat.renderer import Renderer
from rayft.data.chat.thinking import Thinking
from rayft.data.messages import Message
from rayft.data.rows import BadRow

THINKING_IS_OFF = "reasoning while thinking is off"
_END_OF_CONTEXT = "RayftEndOfContext"
# A tag, a word or a sign. Texts are compared in these, so that <think> and </think> have nothing in common.
_PIECE = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]|\w+|\S")
_EMPTY_THINK_BLOCK = re.compile(rf"\A\s*({OPEN_THINK})?\s*{CLOSE_THINK}\n*")


class WeightedRange(NamedTuple):
    start: int
    end: int
    weight: float
    # As opposed to a whole turn.
    is_part: bool = False


class Marked(NamedTuple):
    """A text, and the (start, end) ranges of its characters that are trained on."""

    text: str
    spans: list[tuple[int, int]]
    # What no range covers has the weight 1.
    weights: tuple[WeightedRange, ...] = ()

    def cut(self, start: int, end: int) -> Marked:
        spans = [(first - start, last - start) for first, last in self.spans]
        weights = tuple(part._replace(start=part.start - start, end=part.end - start) for part in self.weights)
        return Marked(self.text[start:end], spans, weights)


class _Alignment(NamedTuple):
    """What is left of the prompt and of the answered chat, after the last point where they agree."""

    prompt_rest: str
    answer_rest: str


@dataclass(frozen=True, kw_only=True)
class TurnWriter:
    renderer: Renderer
    endings: Endings
    thinking: Thinking
    # The name of the role, which a template without a generation prompt writes before an answer. It is not a label.
    answer_header: str

    def write(self, context: list[Message], answer: Message, prompt: str | None = None) -> Marked:
        """A caller that has rendered the context's `prompt` already can pass it."""
        prompt = prompt or self.prompt(context)
        if REASONING in answer:
            completion = self._with_reasoning(context, prompt, answer)
        else:
            completion = self._without_reasoning(context, prompt, answer)
        completion, end = self._end(completion, answer)
        start = len(self.answer_header) if completion.startswith(self.answer_header) else 0
        dropped = dropped_part(answer, completion[start:end])
        if dropped and not dropped_part(answer, completion[start:]):
            detail = f"inference would stop before its {dropped}; use another --chat_template"
            raise BadRow("template ends the turn early", detail)
        if dropped:
            raise BadRow(f"template drops {dropped}", USE_OTHER_TEMPLATE)
        return Marked(text=prompt + completion, spans=[(len(prompt) + start, len(prompt) + end)])

    def prompt(self, context: list[Message]) -> str:
        if context:
            return self.renderer.render(context, prompt=True)
        # Templates cannot render an empty chat, so this is what comes before an answer that opens the chat.
        return self.renderer.render([probes.ANSWER]).partition(probes.ANSWER_TEXT)[0]

    def _without_reasoning(self, context: list[Message], prompt: str, answer: Message) -> str:
        prompt_rest, completion = self._align(context, prompt, answer)
        is_left_open = _ends_with(prompt, OPEN_THINK) and CLOSE_THINK not in completion
        if not prompt_rest and not is_left_open:
            return completion
        # If the prompt opens a think block, the model has to close it. That is a turn whose reasoning is empty.
        with suppress(BadRow):
            reasoned = self._with_reasoning(context, prompt, with_reasoning(answer, probes.REASONING_TEXT))
            before, _, after = reasoned.partition(probes.REASONING_TEXT)
            if not before.strip():
                return after
        if is_left_open:
            return CLOSE_THINK + completion
        # The prompt has a whole think block, of which the answered chat has nothing, or only the end.
        first = _first_piece(completion)
        if first.startswith("<") and _ends_with(prompt_rest, first):
            return completion.partition(first)[2].lstrip("\n")
        return completion

    def _with_reasoning(self, context: list[Message], prompt: str, answer: Message) -> str:
        if _ends_with(prompt, CLOSE_THINK):
            raise self._no_room_for_reasoning()
        prompt_rest, completion = self._align(context, prompt, answer)
        if dropped_part(answer, completion) == "reasoning" or _is_misplaced(answer, completion):
            return self._with_hidden_reasoning(context, prompt, answer)
        if prompt_rest.strip() and not _leads_into_reasoning(prompt_rest, completion, answer[REASONING].strip()):
            raise self._no_room_for_reasoning()
        if _ends_with(prompt, OPEN_THINK) and completion.lstrip().startswith(OPEN_THINK):
            return completion.lstrip().removeprefix(OPEN_THINK).lstrip("\n")
        return completion

    def _with_hidden_reasoning(self, context: list[Message], prompt: str, answer: Message) -> str:
        """A template made only for inference hides all reasoning, since it sees only turns that are over."""
        if not self.thinking.is_on(self.renderer.variables):
            raise self._no_room_for_reasoning()
        if not self.thinking.markers:
            raise BadRow("template drops reasoning", USE_OTHER_TEMPLATE)
        opening, closing = self.thinking.markers
        prompt_rest, completion = self._align(context, prompt, with_reasoning(answer, ""))
        if prompt.endswith(opening.strip()):
            # A model that has no line break after the opening has none around the closing.
            closing = closing.strip()
        if _ends_with(prompt, opening.strip()):
            opening = ""
        elif prompt_rest.strip():
            raise self._no_room_for_reasoning()
        return opening + answer[REASONING].strip("\n") + closing + _EMPTY_THINK_BLOCK.sub("", completion)

    def _no_room_for_reasoning(self) -> BadRow:
        if self.thinking.is_on(self.renderer.variables):
            detail = "its prompt leaves no room for it; turn thinking on with chat_template_kwargs, or remove it"
            return BadRow("template drops reasoning", detail)
        return BadRow(THINKING_IS_OFF, "set enable_thinking to true, or remove the reasoning")

    def _align(self, context: list[Message], prompt: str, answer: Message) -> _Alignment:
        answered = self.renderer.render([*context, answer])
        if answered.startswith(prompt):
            return _Alignment(prompt_rest="", answer_rest=answered[len(prompt) :])
        if not context:
            return _skip_shared_pieces(prompt, answered, answer)
        # The context itself may be written differently once there is an answer, so only what follows it is compared.
        last = with_reasoning(context[-1], "") | {"content": context[-1]["content"] + _END_OF_CONTEXT}
        marked = [*context[:-1], last]
        _, in_prompt, prompt_end = self.prompt(marked).rpartition(_END_OF_CONTEXT)
        _, in_answered, answered_end = self.renderer.render([*marked, answer]).rpartition(_END_OF_CONTEXT)
        if not in_prompt or not in_answered:
            raise BadRow(f"template drops a {last['role']} message", USE_OTHER_TEMPLATE)
        return _skip_shared_pieces(prompt_end, answered_end, answer)

    def _end(self, completion: str, answer: Message) -> tuple[str, int]:
        """The completion with its stop token, and where that ends. What the template writes after it stays."""
        ending = self.endings.call if "tool_calls" in answer else self.endings.answer
        if ending.stop is None:
            return completion, len(completion.rstrip())
        if ending.added and not _ends_with(completion, ending.stop):
            completion = completion.removesuffix(ending.replaced) + ending.added
        ends = [found.end() for found in self.endings.any_stop.finditer(completion)]
        if not ends:
            raise BadRow("template does not end the turn", f"it lacks {ending.stop}; use another --chat_template")
        if len(ends) == 1:
            return completion, ends[0]
        # Stop tokens that the data itself holds get a warning, and are learned.
        in_data = len(self.endings.any_stop.findall(json.dumps(answer, ensure_ascii=False, default=str)))
        return completion, ends[min(in_data, len(ends) - 1)]


def _is_misplaced(answer: Message, completion: str) -> bool:
    """A template that does not know a think block may put it after the calls, or beside an empty block of its own."""
    reasoning = answer[REASONING].strip()
    if completion.count(CLOSE_THINK) > 1 + (reasoning + answer["content"]).count(CLOSE_THINK):
        return True
    after_reasoning = completion.partition(reasoning)[2]
    names = [call["function"]["name"] for call in answer.get("tool_calls", ())]
    return bool(after_reasoning) and any(name not in after_reasoning for name in names)


def _leads_into_reasoning(prompt_rest: str, completion: str, reasoning: str) -> bool:
    """Whether the rest of the prompt introduces the reasoning, and is not what the template closes it with."""
    if not completion.lstrip().startswith(reasoning):
        return False
    closing = completion.partition(reasoning)[2]
    return _first_piece(prompt_rest) != _first_piece(closing)


def _first_piece(text: str) -> str:
    found = _PIECE.search(text)
    return found[0] if found else ""


def _ends_with(text: str, tag: str) -> bool:
    return text.rstrip().endswith(tag)


def _skip_shared_pieces(prompt: str, answered: str, answer: Message) -> _Alignment:
    """White space may differ. The answer's own text is never skipped, even if it starts as the prompt ends."""
    content_start = answered.rfind(answer["content"].strip())
    header = answered[:content_start] if content_start >= 0 else answered
    prompt_position = 0
    answered_position = 0
    for in_prompt, in_header in zip(_PIECE.finditer(prompt), _PIECE.finditer(header), strict=False):
        if in_prompt[0] != in_header[0]:
            break
        prompt_position = in_prompt.end()
        answered_position = in_header.end()
    prompt_rest = prompt[prompt_position:]
    answer_rest = answered[answered_position:]
    leading_space = prompt_rest.removesuffix(prompt_rest.lstrip())
    space = len(shared_start(leading_space, answer_rest))
    return _Alignment(prompt_rest=prompt_rest[space:], answer_rest=answer_rest[space:])
