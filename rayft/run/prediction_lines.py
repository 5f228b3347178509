"""Keeps the rows of `rayft predict` in their order while their answers come in any, and makes their lines."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rayft.config import Config
from rayft.data.chat.replies import Reply
from rayft.data.examples import image_key
from rayft.data.lines import LineNumbers
from rayft.data.prompts import Prompt, Prompter
from rayft.data.rows import Reject
from rayft.data.windows import Corpus
from rayft.errors import InputError
from rayft.generate.answers import reply_to, request_for
from rayft.generate.requests import Completion, Request
from rayft.generate.scoring import Scorer
from rayft.report.history import Line
from rayft.run.predictions_file import START_AGAIN, PredictionsFile

REJECTED = "rejected"
# Rows wait in memory for an earlier one that is still being answered. No more are read while this many do.
_MOST_WAITING = 8192


@dataclass
class _Entry:
    item: Prompt | Reject
    line: int
    progress: float
    completion: Completion | None = None


class PredictionLines:
    def __init__(
        self, config: Config, corpus: Corpus, prompter: Prompter, scorer: Scorer, file: PredictionsFile
    ) -> None:
        self._config = config
        self._prompter = prompter
        self._scorer = scorer
        self._file = file
        self._line_of = LineNumbers()
        self._items = prompter.read(corpus, self._line_of)
        self._next = self._read()
        self._waiting: deque[_Entry] = deque()
        # Of the lines that are in the file.
        self.written = 0
        self.progress = 0.0
        self.tokens = 0
        self.finish_reasons: Counter[str] = Counter()
        self.rejected: Counter[str] = Counter()
        self.first_reject: str | None = None

    def resume(self) -> None:
        """The lines that are there must be those of the first rows. They are scored again, with today's metrics."""
        self._file.resume(self._renew)

    def needs_answers(self) -> bool:
        """Writes the rejected rows that come next, so that data without a usable row starts no worker."""
        while self._next and isinstance(self._next.item, Reject):
            self._waiting.append(self._take())
            self._write_ready()
        return self._next is not None

    def blocks(self, size: int, context: int | None) -> Iterator[list[Request] | None]:
        """None while too many rows wait."""
        block: list[Request] = []
        while self._next:
            if len(self._waiting) >= _MOST_WAITING:
                yield block or None
                block = []
                continue
            entry = self._take()
            if isinstance(entry.item, Prompt):
                number = self.written + len(self._waiting)
                block.append(request_for(entry.item, number, self._config.max_new_tokens, context))
            self._waiting.append(entry)
            self._write_ready()
            if len(block) == size:
                yield block
                block = []
        if block:
            yield block

    def add(self, completion: Completion) -> None:
        self._waiting[completion.number - self.written].completion = completion
        self._write_ready()

    def _read(self) -> _Entry | None:
        item, progress = next(self._items, (None, 1.0))
        return None if item is None else _Entry(item, self._line_of(item.origin), progress)

    def _take(self) -> _Entry:
        entry = self._next
        assert entry
        self._next = self._read()
        return entry

    def _write_ready(self) -> None:
        while self._waiting and (self._waiting[0].completion or isinstance(self._waiting[0].item, Reject)):
            entry = self._waiting.popleft()
            if isinstance(entry.item, Reject):
                line = self._rejected_line(entry, entry.item)
            else:
                assert entry.completion
                reply = reply_to(entry.item, entry.completion, self._prompter)
                tokens = len(entry.completion.token_ids)
                line = self._answered_line(entry, entry.item, reply, entry.completion.finish_reason, tokens)
            self._file.append(line)

    def _renew(self, stored: Line) -> Line:
        entry = self._take() if self._next else None
        prompt = entry.item if entry and isinstance(entry.item, Prompt) else None
        if prompt and stored.get("turn", prompt.turn) != prompt.turn:
            raise InputError(
                f"Line {self.written + 1:,} of {self._file.location} is for turn {stored['turn']} of its row, and "
                f"--answer_turn {self._prompter.turns} asks for turn {prompt.turn}. {START_AGAIN}"
            )
        has_same_images = stored.get("images_digest", "") == image_key(prompt.images if prompt else None).hex()
        if not entry or stored.get("prompt") != (prompt.text if prompt else None) or not has_same_images:
            raise InputError(
                f"Line {self.written + 1:,} of {self._file.location} is for another prompt, "
                f"so the data or its settings have changed. {START_AGAIN}"
            )
        if isinstance(entry.item, Reject):
            return stored | self._rejected_line(entry, entry.item)
        try:
            parts = {name: stored[name] for name in ("content", "tool_calls")}
            reply = Reply(text=stored["prediction"], reasoning=stored["reasoning"] or "", **parts)
            # Keys that the user has added stay.
            added = {name: value for name, value in stored.items() if name != "scores"}
            return added | self._answered_line(entry, entry.item, reply, stored["finish_reason"], stored["tokens"])
        except KeyError as error:
            raise InputError(
                f"Line {self.written + 1:,} of {self._file.location} lacks {error}. {START_AGAIN}"
            ) from None

    def _answered_line(self, entry: _Entry, prompt: Prompt, reply: Reply, finish_reason: str, tokens: int) -> Line:
        reference = prompt.reference
        line: dict[str, Any] = {
            "source": prompt.origin.source,
            "line": entry.line,
            "turn": prompt.turn,
            "prediction": reply.text,
            "reference": reference and reference.text,
            "finish_reason": finish_reason,
            "tokens": tokens,
            "content": reply.content,
            "reasoning": reply.reasoning or None,
            "tool_calls": reply.tool_calls,
            "reference_tool_calls": reference.tool_calls if reference else None,
        }
        if prompt.images:
            line["images"] = [file.name for file in prompt.images.files]
            line["images_digest"] = prompt.images.key.hex()
        if self._config.metrics:
            line["scores"] = self._scorer.add(prompt, reply, entry.line)
        self.tokens += tokens
        self.finish_reasons[finish_reason] += 1
        self._count(entry)
        return line | {"prompt": prompt.text}

    def _rejected_line(self, entry: _Entry, reject: Reject) -> Line:
        if self._config.strict:
            raise InputError(f"{self._line_of.describe(reject)}\nStopped, as --strict asks.")
        self.rejected[reject.reason] += 1
        self.first_reject = self.first_reject or self._line_of.describe(reject)
        self._count(entry)
        return {
            "source": reject.origin.source,
            "line": entry.line,
            "prediction": None,
            "reference": None,
            "finish_reason": REJECTED,
            "reason": reject.reason,
            "detail": reject.detail,
        }

    def _count(self, entry: _Entry) -> None:
        self.written += 1
        self.progress = entry.progress
