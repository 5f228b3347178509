"""Finds the token at which inference stops, after an answer and after a tool call."""

from __future__ import annotations

import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

from rayft.data.chat import probes
from rayft.data.chat.renderer import Renderer


@dataclass(frozen=True, kw_only=True)
class Ending:
    # None if the template ends a turn with plain text.
    stop: str | None
    # If the template writes no stop token after the last turn: what is put in place of the text's `replaced` end.
    added: str = ""
    replaced: str = ""


@dataclass(frozen=True, kw_only=True)
class Endings:
    answer: Ending
    call: Ending
    # The tokens at which the model's own generation settings stop.
    declared: tuple[str, ...]

    @property
    def stops(self) -> list[str]:
        """The tokens that end the template's turns. That of an answer is first."""
        found = (self.answer.stop, self.call.stop)
        return list(dict.fromkeys(stop for stop in found if stop))

    @cached_property
    def any_stop(self) -> re.Pattern[str]:
        """chat_template_kwargs may make a template choose another of the model's stop tokens than the probes saw."""
        return re.compile("|".join(map(re.escape, [*self.stops, *self.declared])))


def shared_start(first: str, second: str) -> str:
    return os.path.commonprefix([first, second])  # noqa: RUF071 (texts, not paths)


def find_endings(renderer: Renderer, added_tokens: Collection[str], declared: Collection[str]) -> Endings:
    finder = _EndingFinder(renderer, {*added_tokens, *declared}, declared)
    answer = finder.after_answer()
    return Endings(answer=answer, call=finder.after_call(answer), declared=tuple(declared))


class _EndingFinder:
    def __init__(self, renderer: Renderer, tokens: Collection[str], declared: Collection[str]) -> None:
        self._renderer = renderer
        self._tokens = [token for token in tokens if token.strip()]
        self._declared = declared
        self._eos_token: str = renderer.variables.get("eos_token", "")

    def after_answer(self) -> Ending:
        answered = self._renderer.render([probes.QUESTION, probes.ANSWER])
        when_last = answered.rpartition(probes.ANSWER_TEXT)[2]
        continued = self._renderer.probe([probes.QUESTION, probes.ANSWER, probes.FOLLOW_UP], prompt=True)
        when_followed = continued.partition(probes.ANSWER_TEXT)[2].partition(probes.FOLLOW_UP_TEXT)[0]

        # Only the last turn is followed by the end of the whole text, or by a generation prompt that is always there.
        closing = self._tokens_in(shared_start(when_last, when_followed))
        opening = self._tokens_in(answered.removeprefix(self._renderer.variables.get("bos_token", "")))[:1]
        if opening and opening[0] in closing[1:]:
            closing = closing[: closing.index(opening[0], 1)]
        if not closing and not self._is_generation_prompt(when_last):
            closing = self._tokens_in(when_last)
        if not closing:
            return self._without_closing_token(when_last, when_followed)
        declared = [token for token in closing if token in self._declared]
        if declared:
            return Ending(stop=declared[0])
        if self._eos_token and self._also_ends_reasoning(closing[-1]):
            return Ending(stop=self._eos_token, added=self._eos_token)
        return Ending(stop=closing[-1])

    def after_call(self, answer: Ending) -> Ending:
        if not probes.shows_calls(self._renderer):
            return answer
        renderer = probes.with_probe_tool(self._renderer)
        called = renderer.probe([probes.QUESTION, probes.CALL])
        turn = called.rpartition(probes.VALUE_TEXT)[2]
        closing = self._tokens_in(turn)
        if answer.stop in closing:
            return Ending(stop=answer.stop)
        if answer.added and answer.stop != self._eos_token:
            continued = renderer.probe([probes.QUESTION, probes.CALL, probes.RESULT], prompt=True)
            when_followed = continued.rpartition(probes.VALUE_TEXT)[2].partition(probes.RESULT_TEXT)[0]
            marker = self._next_marker(turn, when_followed)
            if marker:
                return marker
        declared = [token for token in closing if token in self._declared]
        if declared:
            return Ending(stop=declared[0])
        ends_with_token = closing and turn.rstrip().endswith(closing[-1])
        return Ending(stop=closing[-1]) if answer.stop and ends_with_token else answer

    def _without_closing_token(self, when_last: str, when_followed: str) -> Ending:
        """Such a model stops at the marker of the next role. If that is no token, it can stop only at its EOS token."""
        prompt = when_last if self._is_generation_prompt(when_last) else ""
        closing_text = when_last.removesuffix(prompt)
        marker = self._next_marker(closing_text, when_followed)
        if marker:
            return Ending(stop=marker.stop, added=marker.added, replaced=prompt)
        if closing_text.strip() or not self._eos_token:
            return Ending(stop=None)
        return Ending(stop=self._eos_token, added=self._eos_token, replaced=when_last)

    def _next_marker(self, when_last: str, when_followed: str) -> Ending | None:
        """The token that follows a turn, with only white space before it, once the chat goes on."""
        if not when_followed.startswith(when_last):
            return None
        following = when_followed.removeprefix(when_last)
        tokens = self._tokens_in(following)
        if not tokens or not following.lstrip().startswith(tokens[0]):
            return None
        space = following.partition(tokens[0])[0]
        return Ending(stop=tokens[0], added=space + tokens[0])

    def _also_ends_reasoning(self, token: str) -> bool:
        """Inference cannot stop at such a token, or it would never reach the answer."""
        reasoned = self._renderer.probe([probes.QUESTION, probes.REASONED_ANSWER])
        return token in reasoned.partition(probes.REASONING_TEXT)[2].partition(probes.ANSWER_TEXT)[0]

    def _is_generation_prompt(self, text: str) -> bool:
        prompt = self._renderer.render([probes.QUESTION], prompt=True)
        answered = self._renderer.render([probes.QUESTION, probes.ANSWER])
        return bool(text.strip()) and prompt.endswith(text) and text + probes.ANSWER_TEXT in answered

    def _tokens_in(self, text: str) -> list[str]:
        """In their order. Of tokens that start at the same character, the longest."""
        present = sorted((token for token in self._tokens if token in text), key=len, reverse=True)
        return re.findall("|".join(map(re.escape, present)), text) if present else []
