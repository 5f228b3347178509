"""Cuts the ordered stream of rows into steps and validation passes. No choice here depends on the workers."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count, groupby, takewhile
from typing import NamedTuple

from rayft.config import Config
from rayft.data.encoder import EncodedWindow
from rayft.data.examples import Batch, Example, Tally
from rayft.data.rejects import Account
from rayft.data.windows import Corpus, Window
from rayft.errors import InputError

Encode = Callable[[Iterable[Window]], Iterator[EncodedWindow]]

# Positions are sums of floats, so half an epoch may come out a hair below 0.5.
_ROUNDING = 1e-9
# Validation data up to this many tokens is tokenized once, not for every evaluation.
_CACHED_TOKENS = 8_000_000
# A share of fewer rows than this says little. Smaller data is judged whole, at start-up.
_ROWS_TO_JUDGE = 1000


class Step(NamedTuple):
    batch: Batch
    examples: list[Example]
    tally: Tally


@dataclass
class _Cut:
    """The examples of one batch, and the share of the epoch that is done after them."""

    examples: list[Example] = field(default_factory=list)
    tally: Tally = field(default_factory=Tally)
    position: float = 0.0
    ends_pass: bool = False

    def as_step(self, step: int, epoch: float, progress: tuple[float, float], validation: bool, new: bool) -> Step:
        tokens = sum(len(example.ids) for example in self.examples)
        labels = sum(int(example.learned.sum()) for example in self.examples)
        batch = Batch(step, epoch, progress, len(self.examples), tokens, labels, self.ends_pass, validation)
        self.tally.validation = validation
        return Step(batch, self.examples, self.tally if new else Tally())


def _cut_pass(windows: Iterable[EncodedWindow], config: Config, limit: float = 1.0) -> Iterator[_Cut]:
    """A cut is made only once the next example is known, so the last one knows that it is the last."""
    assert config.global_batch_size and config.max_length
    capacity = config.global_batch_size * (config.max_length if config.packing else 1)
    cut, filled = _Cut(), 0
    for span, rows in windows:
        share = (span.end - span.start) / max(1, len(rows))
        for row_number, row in enumerate(rows):
            position = span.start + row_number * share
            if position >= limit - _ROUNDING and position > 0 and limit < 1:
                break
            for number, example in enumerate(row.examples):
                size = len(example.ids) if config.packing else 1
                if filled + size > capacity:
                    cut.position = min(limit - _ROUNDING, position + share * number / len(row.examples))
                    yield cut
                    cut, filled = _Cut(), 0
                if number == 0:
                    cut.tally.add(row)
                cut.examples.append(example)
                filled += size
            if row.reject:
                cut.tally.add(row)
    cut.position, cut.ends_pass = limit, True
    yield cut


class Course:
    """Everything that the workers do in a run, in order."""

    def __init__(self, config: Config, train: Corpus, validation: Corpus | None, encode: Encode) -> None:
        self.config, self.train, self.validation, self.encode = config, train, validation, encode
        self.epochs = math.inf if config.max_steps else config.num_train_epochs
        self._cached: list[_Cut] | None = None
        self._validated = False

    def __iter__(self) -> Iterator[Step]:
        config = self.config
        if config.eval_on_start:
            yield from self._validate(0, 0.0, 0.0)
        due = None
        for step in self._steps():
            yield step
            batch = step.batch
            due = (batch.step, batch.epoch, batch.progress[1])
            if batch.step % config.eval_steps == 0 if config.eval_steps else batch.ends_pass:
                yield from self._validate(*due)
                due = None
        if due:
            yield from self._validate(*due)

    def _steps(self) -> Iterator[Step]:
        config, account = self.config, Account()
        windows = (window for epoch in count() for window in self.train.windows(epoch))
        wanted = takewhile(lambda window: window.span.epoch + window.span.start < self.epochs, windows)
        step, before = 0, 0.0
        for epoch, encoded in groupby(self.encode(wanted), key=lambda window: window.span.epoch):
            for cut in _cut_pass(encoded, config, limit=min(1.0, self.epochs - epoch)):
                if epoch == 0:
                    self._judge(account, cut, "dataset")
                if not cut.examples:
                    continue
                step += 1
                after = step / config.max_steps if config.max_steps else (epoch + cut.position) / self.epochs
                yield cut.as_step(step, epoch + cut.position, (before, after), validation=False, new=epoch == 0)
                if step == config.max_steps:
                    return
                before = after

    def _validate(self, step: int, epoch: float, progress: float) -> Iterator[Step]:
        if self.validation is None:
            return
        first, self._validated = not self._validated, True
        account, kept, tokens = Account(), [], 0
        for cut in self._cached or _cut_pass(self.encode(self.validation.windows(0)), self.config):
            if first:
                self._judge(account, cut, "the validation data")
            part = cut.as_step(step, epoch, (progress, progress), validation=True, new=first)
            if (tokens := tokens + part.batch.tokens) <= _CACHED_TOKENS:
                kept.append(cut)
            yield part
        self._cached = kept if tokens <= _CACHED_TOKENS else None

    def _judge(self, account: Account, cut: _Cut, what: str) -> None:
        account.add(cut.tally)
        unusable = cut.ends_pass and not account.kept
        if account.rows >= _ROWS_TO_JUDGE or unusable or self.config.strict:
            account.check(what, self.config.max_rejected_ratio, self.config.strict)
        if unusable:
            raise InputError(f"No row is left in {what}. Give more data, or change --split_dataset_ratio.")
