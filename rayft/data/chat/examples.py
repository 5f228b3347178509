"""Turns a chat into the texts of its examples, in a time that is proportional to the tokens kept.

The prompt of a turn is all that comes before it, so rendering every prompt of a long chat would take quadratic time.
A long chat is therefore cut where max_length cuts it, and its turns are rendered with only the messages near them.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise

from rayft.data.chat.checks import check_context_is_kept
from rayft.data.chat.dialect import with_reasoning
from rayft.data.chat.endings import shared_start
from rayft.data.chat.turns import Marked, TurnWriter
from rayft.data.messages import Message
from rayft.data.rows import TOO_LONG, BadRow

# Up to this many answers, every turn is rendered with its whole context.
_FEW_ANSWERS = 16
# The tokens next to a cut may differ from those of the whole text.
_MARGIN_TOKENS = 16


@dataclass(frozen=True, kw_only=True)
class LengthLimit:
    max_length: int
    truncation: str
    # Whether a text has more than this many tokens.
    is_longer: Callable[[str, int], bool]

    def is_exceeded_by(self, text: str) -> bool:
        return self.is_longer(text, self.max_length + _MARGIN_TOKENS)


class ChatMarker:
    def __init__(self, writer: TurnWriter, messages: list[Message], learned: list[int], limit: LengthLimit) -> None:
        self._writer = writer
        self._messages = messages
        self._learned = learned
        self._limit = limit
        self._answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        # The system prompt and the first question, which a shortened chat keeps.
        self._opening = messages[: self._answers[0]]
        self._whole_turns: dict[int, Marked] = {}

    def mark(self) -> list[Marked]:
        """One text, or one per learned turn if the template writes a turn differently once it is not the last."""
        if self._is_long and self._limit.truncation != "left":
            self._cut_at_max_length()
        last = self._learned[-1]
        last_text = self._whole_turn(last).text
        check_context_is_kept(self._messages[:last], self._whole_turn(self._learned[0]).text, last_text)

        ends_with_learned_turn = last == len(self._messages) - 1
        full_text = last_text if ends_with_learned_turn else self._writer.renderer.render(self._messages)
        spans = self._spans_in(full_text)
        if spans:
            return [Marked(text=full_text, spans=spans)]
        if self._is_long and self._limit.truncation == "left":
            return self._turns_cut_on_the_left()
        return [self._whole_turn(index) for index in self._learned]

    @property
    def _is_long(self) -> bool:
        return len(self._learned) > _FEW_ANSWERS

    def _whole_turn(self, index: int) -> Marked:
        if index not in self._whole_turns:
            self._whole_turns[index] = self._writer.write(self._messages[:index], self._messages[index])
        return self._whole_turns[index]

    def _cut_at_max_length(self) -> None:
        """Tries ever longer beginnings. Once a prompt is too long, no later turn can keep a label."""
        last = len(self._learned) - 1
        turn = _FEW_ANSWERS
        while not self._prompt_is_too_long(self._learned[turn]):
            if turn == last:
                return
            turn = min(2 * turn, last)
        index = self._learned[turn]
        if self._limit.truncation == "delete":
            raise BadRow(TOO_LONG, f"its first {index:,} messages are beyond max_length, {self._limit.max_length}")
        self._messages = self._messages[: index + 1]
        self._learned = self._learned[: turn + 1]

    def _prompt_is_too_long(self, index: int) -> bool:
        # Later prompts may lack this reasoning, and so be shorter than this one.
        context = [with_reasoning(message, "") for message in self._messages[:index]]
        return self._limit.is_exceeded_by(self._writer.prompt(context))

    def _spans_in(self, full_text: str) -> list[tuple[int, int]] | None:
        """None if some learned turn, with its prompt, is not how the text begins."""
        nearby = self._spans_from_neighbours(full_text) if self._is_long else {}
        spans = []
        for index in self._learned:
            span = nearby.get(index)
            if span is None:
                turn = self._whole_turn(index)
                span = turn.spans[0]
                if not full_text.startswith(turn.text[: span[1]]):
                    return None
            spans.append(span)
        return spans

    def _spans_from_neighbours(self, full_text: str) -> dict[int, tuple[int, int]]:
        """Renders each turn after only the opening and the answer before it, and follows the pieces through the text.

        The result is empty unless every piece fits, and they lead to the very place where the last turn starts.
        """
        learned = set(self._learned)
        answers = [index for index in self._answers if index <= self._learned[-1]]
        spans = {}
        with suppress(BadRow):
            first_prompt = self._writer.prompt(self._opening)
            position = len(first_prompt)
            for previous, index in pairwise(answers):
                context = self._opening + self._messages[previous:index]
                prompt = self._writer.prompt(context)
                piece = prompt[len(first_prompt) :]
                if not prompt.startswith(first_prompt) or not full_text.startswith(piece, position):
                    return {}
                position += len(piece)
                if index in learned:
                    turn = self._writer.write(context, self._messages[index], prompt)
                    start, end = turn.spans[0]
                    if not full_text.startswith(turn.text[len(prompt) : end], position):
                        return {}
                    shift = position - len(prompt)
                    spans[index] = (start + shift, end + shift)
            if spans.pop(answers[-1]) == self._whole_turn(answers[-1]).spans[0]:
                return spans
        return {}

    def _turns_cut_on_the_left(self) -> list[Marked]:
        """Each turn with enough of its context to fill max_length, if for the last turn that gives the same text."""
        with suppress(BadRow):
            last = self._learned[-1]
            shortened, reach = self._shortened_turn(last, reach=1)
            if self._whole_turn(last).text.endswith(shortened.text):
                turns = []
                for index in self._learned:
                    turn, reach = self._shortened_turn(index, reach)
                    turns.append(turn)
                return turns
        return [self._whole_turn(index) for index in self._learned]

    def _shortened_turn(self, index: int, reach: int) -> tuple[Marked, int]:
        """The end of the turn's text, and how many earlier answers it took. `reach` is the first guess at that."""
        earlier_answers = bisect_left(self._answers, index)
        while reach < earlier_answers:
            context = self._opening + self._messages[self._answers[earlier_answers - reach] : index]
            turn = self._writer.write(context, self._messages[index])
            opening_length = len(shared_start(turn.text, self._writer.prompt(self._opening)))
            text = turn.text[opening_length:]
            if self._limit.is_exceeded_by(text):
                start, end = turn.spans[0]
                return Marked(text=text, spans=[(start - opening_length, end - opening_length)]), reach
            reach += reach // 4 + 1
        return self._whole_turn(index), reach
