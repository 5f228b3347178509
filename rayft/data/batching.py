"""Cuts the ordered stream of rows into steps and validation passes. No choice here depends on the workers."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import count, dropwhile, groupby, takewhile

import numpy as np

from rayft.config import ResolvedConfig
from rayft.data.examples import Cursor, Example, RowOutcomes, Sequence, Step, StepInfo
from rayft.data.rejects import RowStats
from rayft.data.tokenization import EncodedWindow
from rayft.data.windows import Corpus, Window
from rayft.errors import InputError

Encode = Callable[[Iterable[Window]], Iterator[EncodedWindow]]

# Positions are sums of floats, so half an epoch may come out a hair below 0.5.
_ROUNDING = 1e-9
# Validation data up to this many tokens is tokenized once, not for every evaluation.
_CACHED_TOKENS = 8_000_000


@dataclass
class _Cut:
    """The examples of one batch, the share of the epoch that is done after them, and the next one's place in it."""

    examples: list[Sequence] = field(default_factory=list)
    outcomes: RowOutcomes = field(default_factory=RowOutcomes)
    position: float = 0.0
    following: tuple[int, int, int] | None = None

    def as_step(self, after: Cursor, validation: bool, new: bool) -> Step:
        tokens = sum(len(example.input_ids) for example in self.examples)
        labels = sum(int(np.count_nonzero(example.loss_mask)) for example in self.examples)
        outcomes = replace(self.outcomes, validation=validation) if new else RowOutcomes()
        lengths = Counter(1 << (len(example.input_ids) - 1).bit_length() for example in self.examples)
        batch = StepInfo(after, len(self.examples), tokens, labels, validation, dict(sorted(lengths.items())))
        return Step(batch, [Example(sequence) for sequence in self.examples], outcomes)


def _cut_pass(
    windows: Iterable[EncodedWindow], config: ResolvedConfig, limit: float = 1.0, start: tuple[int, ...] = ()
) -> Iterator[_Cut]:
    """A cut is made only once the next example is known, so the last one knows that it is the last."""
    capacity = config.global_batch_size * (config.max_length if config.packing else 1)
    cut, filled = _Cut(), 0
    for span, rows in windows:
        share = (span.end - span.start) / max(1, len(rows))
        for row_number, row in enumerate(rows):
            position = span.start + row_number * share
            if limit < 1 and position > 0 and position >= limit - _ROUNDING:
                break
            if row.reject and (span.number, row_number, 0) >= start:
                cut.outcomes.add(row)
            for number, example in enumerate(row.examples):
                if (place := (span.number, row_number, number)) < start:
                    continue
                size = len(example.input_ids) if config.packing else 1
                if filled + size > capacity:
                    cut.position = min(limit - _ROUNDING, position + share * number / len(row.examples))
                    cut.following = place
                    yield cut
                    cut, filled = _Cut(), 0
                if number == 0:
                    cut.outcomes.add(row)
                cut.examples.append(example)
                filled += size
    cut.position = limit
    yield cut


@dataclass
class StepBatcher:
    """Everything that the workers do from `cursor` on, in order. `account` has the rows that were read before it."""

    config: ResolvedConfig
    # None for a job that only evaluates.
    train: Corpus | None
    validation: Corpus | None
    encode: Encode
    cursor: Cursor = field(default_factory=Cursor)
    row_stats: RowStats = field(default_factory=RowStats)
    _cached: list[_Cut] | None = None

    def __iter__(self) -> Iterator[Step]:
        yield from self._validate_if(self._is_due())
        for step in self._steps():
            yield step
            yield from self._validate_if(self._is_due())
        yield from self._validate_if(True)

    def _is_due(self) -> bool:
        step, every = self.cursor.step, self.config.eval_steps
        return self.config.eval_on_start if step == 0 else step % every == 0 if every else self.cursor.ends_epoch

    def _windows(self, train: Corpus, epochs: float) -> Iterator[Window]:
        for epoch in takewhile(lambda epoch: epoch < epochs, count(self.cursor.place[0])):
            for window in train.windows(epoch):
                if epoch + 1 > epochs and epoch + window.span.start >= epochs:
                    return
                yield window

    def _steps(self) -> Iterator[Step]:
        config, start = self.config, self.cursor.place
        if self.train is None or 0 < config.max_steps == self.cursor.step:
            return
        epochs = math.inf if config.max_steps else config.num_train_epochs
        # What was consumed is passed over without being tokenized.
        windows = dropwhile(lambda window: window.span[:2] < start[:2], self._windows(self.train, epochs))
        for epoch, encoded in groupby(self.encode(windows), key=lambda window: window.span.epoch):
            for cut in _cut_pass(encoded, config, min(1.0, epochs - epoch), start[1:] if epoch == start[0] else ()):
                if epoch == 0:
                    self._judge(self.row_stats, cut, "dataset")
                if not cut.examples:
                    continue
                step, done = self.cursor.step + 1, epoch + cut.position
                self.cursor = Cursor(
                    step,
                    done,
                    progress=step / config.max_steps if config.max_steps else done / epochs,
                    place=(epoch, *cut.following) if cut.following else (epoch + 1, 0, 0, 0),
                    ends_epoch=cut.following is None,
                    ever_evaluated=self.cursor.ever_evaluated,
                )
                yield cut.as_step(self.cursor, validation=False, new=epoch == 0)
                if step == config.max_steps:
                    return

    def _validate_if(self, due: bool) -> Iterator[Step]:
        if not due or self.validation is None or self.cursor.evaluated:
            return
        first, row_stats, kept, tokens = not self.cursor.ever_evaluated, RowStats(), [], 0
        for cut in self._cached or _cut_pass(self.encode(self.validation.windows(0)), self.config):
            if first:
                self._judge(row_stats, cut, "the validation data")
            if cut.following is None:
                self.cursor = replace(self.cursor, evaluated=True, ever_evaluated=True)
            part = cut.as_step(self.cursor, validation=True, new=first)
            if (tokens := tokens + part.info.tokens) <= _CACHED_TOKENS:
                kept.append(cut)
            yield part
        self._cached = kept if tokens <= _CACHED_TOKENS else None

    def _judge(self, row_stats: RowStats, cut: _Cut, what: str) -> None:
        row_stats.add(cut.outcomes)
        row_stats.judge(what, self.config.max_rejected_ratio, self.config.strict)
        if cut.following is None and not row_stats.kept:
            row_stats.check(what, 0, strict=False)
            raise InputError(f"No row is left in {what}. Give more data, or change --split_dataset_ratio.")
