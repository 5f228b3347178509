"""Cuts the ordered stream of rows into steps and validation passes. No choice here depends on the workers."""

from __future__ import annotations

import math
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby

from rayft.config import ResolvedConfig
from rayft.config.objectives import Feedback
from rayft.data.examples import Example, count_chosen_labels, count_image_bytes, count_labels, next_power_of_two
from rayft.data.held_out import HeldOutRows
from rayft.data.lines import LineNumbers, line_spans
from rayft.data.preferences import mismatched
from rayft.data.rejects import RowStats
from rayft.data.rows import RowOutcomes
from rayft.data.steps import Cursor, SourceCounts, Step, StepInfo
from rayft.data.tokenization import Encode, EncodedWindow
from rayft.data.windows import Corpus, Window
from rayft.errors import InputError

# Positions are sums of floats, so half an epoch may come out just below 0.5.
_ROUNDING = 1e-9
# Validation data up to this many tokens is tokenized once, not for every evaluation.
_CACHED_TOKENS = 8_000_000
# Images that travel with their rows count towards that, so up to 128 MB of them are cached.
_IMAGE_BYTES_PER_CACHED_TOKEN = 16

# An example's place in its epoch: its window, its row in that window, and its number in that row.
_Place = tuple[int, int, int]
_EPOCH_START = (0, 0, 0)


@dataclass
class _Batch:
    """The examples of a step, before it has its number."""

    examples: list[Example] = field(default_factory=list)
    # The content hash of each example's row.
    rows: list[int] = field(default_factory=list)
    outcomes: RowOutcomes = field(default_factory=RowOutcomes)
    # The fraction of the epoch that is done after it.
    position: float = 0.0
    # The next example's place. None if this is the epoch's last batch.
    next_place: _Place | None = None
    # By name, if there are several.
    sources: dict[str, SourceCounts] = field(default_factory=dict)

    def count(self, source: str, example: Example, begins_row: bool) -> None:
        counts = self.sources.setdefault(source, SourceCounts())
        counts.rows += begins_row
        counts.examples += 1
        counts.tokens += example.tokens
        counts.label_tokens += count_labels([example])

    def as_step(self, config: ResolvedConfig, after: Cursor, validation: bool, first_pass: bool) -> Step:
        lengths = [example.tokens for example in self.examples]
        histogram = Counter(map(next_power_of_two, lengths))
        info = StepInfo(
            after=after,
            examples=len(self.examples),
            tokens=sum(lengths),
            label_tokens=count_labels(self.examples),
            validation=validation,
            lengths=dict(sorted(histogram.items())),
            sources=self.sources,
            chosen_tokens=count_chosen_labels(self.examples) if config.traits.is_preference else 0,
        )
        outcomes = replace(self.outcomes, validation=validation) if first_pass else RowOutcomes()
        mismatches: tuple[Example, ...] = ()
        if config.traits.feedback == Feedback.LABELS:
            mismatches = mismatched(self.examples, self.rows, config.max_length)
        return Step(info=info, examples=self.examples, outcomes=outcomes, mismatches=mismatches)


def _batches_of_epoch(
    windows: Iterable[EncodedWindow],
    config: ResolvedConfig,
    names: list[str],
    start: _Place = _EPOCH_START,
    end: float = 1.0,
    mixes_sources: bool = True,
    cuts: Iterable[float] = (),
) -> Iterator[_Batch]:
    """The batches from the example at `start` up to the fraction `end` of the epoch. One ends at each of `cuts`.

    A batch is yielded only once the next example is known, so the last one knows that it is the last.
    """
    packing = config.packing
    # In tokens with packing, and otherwise in examples.
    capacity = config.global_batch_size * config.max_length if packing else config.global_batch_size
    has_several_sources = len(names) > 1
    batch = _Batch()
    filled = 0
    coming_cuts = deque(cuts)
    for span, rows in windows:
        if span.epoch == 0:
            batch.outcomes.line_spans += line_spans(rows)
        row_fraction = (span.end - span.start) / max(1, len(rows))
        for row_number, row in enumerate(rows):
            position = span.start + row_number * row_fraction
            if end < 1 and position > 0 and position >= end - _ROUNDING:
                break
            if row.reject and (span.number, row_number, 0) >= start:
                batch.outcomes.add(row)
            for number, example in enumerate(row.examples):
                place = (span.number, row_number, number)
                if place < start:
                    continue
                size = example.tokens if packing else 1
                is_other_source = (
                    has_several_sources and not mixes_sources and names[row.origin.entry] not in batch.sources
                )
                cut = None
                while coming_cuts and position > 0 and position >= coming_cuts[0] - _ROUNDING:
                    cut = coming_cuts.popleft()
                if batch.examples and (filled + size > capacity or is_other_source or cut):
                    batch.position = cut or min(end - _ROUNDING, position + row_fraction * number / len(row.examples))
                    batch.next_place = place
                    yield batch
                    batch = _Batch()
                    filled = 0
                if number == 0:
                    batch.outcomes.add(row)
                if has_several_sources:
                    batch.count(names[row.origin.entry], example, begins_row=number == 0)
                batch.examples.append(example)
                batch.rows.append(row.content_hash)
                filled += size
    batch.position = end
    yield batch


def in_longer_run(cursor: Cursor, config: ResolvedConfig) -> Cursor:
    """A checkpoint's cursor, for a run that may have been made longer since."""
    if config.max_steps:
        return replace(cursor, progress=cursor.step / config.max_steps)
    cursor = replace(cursor, progress=cursor.epoch / config.num_train_epochs)
    if cursor.ends_epoch and cursor.epoch % 1:
        # The run had ended within an epoch, and kept no place in it. So the epoch is read again up to there.
        return replace(cursor, place=(int(cursor.epoch), *_EPOCH_START), ends_epoch=False)
    return cursor


@dataclass
class StepBatcher:
    """All training steps and validation passes from `cursor` on, in order. `row_stats` has the rows before it."""

    config: ResolvedConfig
    # None for a job that only evaluates.
    train: Corpus | None
    validation: Corpus | None
    encode: Encode
    cursor: Cursor = field(default_factory=Cursor)
    row_stats: RowStats = field(default_factory=RowStats)
    # Where held-out rows are kept. Without it, each evaluation that needs them searches the data.
    output_dir: str | None = None
    _cached_validation: list[_Batch] | None = None

    def __iter__(self) -> Iterator[Step]:
        if self._validation_is_due():
            yield from self._validation_steps()
        for step in self._training_steps():
            yield step
            if self._validation_is_due():
                yield from self._validation_steps()
        yield from self._validation_steps()

    @property
    def _epochs(self) -> float:
        return math.inf if self.config.max_steps else self.config.num_train_epochs

    def _validation_is_due(self) -> bool:
        if self.cursor.step == 0:
            return self.config.eval_on_start
        done = self.cursor.step if self.config.max_steps else self.cursor.epoch
        if done in self.config.lr_restarts:
            return True
        if self.config.eval_steps:
            return self.cursor.step % self.config.eval_steps == 0
        return self.cursor.ends_epoch

    def _reached_max_steps(self) -> bool:
        return bool(self.config.max_steps) and self.cursor.step == self.config.max_steps

    def _windows(self, train: Corpus, first_epoch: int, first_window: int) -> Iterator[Window]:
        """The windows that remain. Those that were already trained on are skipped without being tokenized."""
        epoch = first_epoch
        while epoch < self._epochs:
            is_partial = epoch + 1 > self._epochs
            for window in train.windows(epoch):
                if is_partial and epoch + window.span.start >= self._epochs:
                    return
                if epoch > first_epoch or window.span.number >= first_window:
                    yield window
            epoch += 1

    @cached_property
    def _held_out(self) -> HeldOutRows | None:
        if not (self.train and self.train.split and self.validation and self.output_dir):
            return None
        return HeldOutRows(self.train, self.validation, self.encode, self.output_dir)

    def _encode_training(self, windows: Iterator[Window]) -> Iterator[EncodedWindow]:
        """The first epoch's windows are encoded whole, and their held-out rows are set aside."""
        held_out = self._held_out
        if not held_out or not held_out.come_with_training:
            yield from self.encode(windows)
            return
        assert self.train and self.train.split
        whole = (replace(window, split=None) if window.span.epoch == 0 else window for window in windows)
        for span, rows in self.encode(whole):
            if span.epoch == 0:
                rows, others = self.train.split.divide(rows)
                held_out.add(EncodedWindow(span=span, rows=others))
            yield EncodedWindow(span=span, rows=rows)

    def _training_steps(self) -> Iterator[Step]:
        if self.train is None or self._reached_max_steps():
            return
        first_epoch, first_window, first_row, first_example = self.cursor.place
        windows = self._encode_training(self._windows(self.train, first_epoch, first_window))
        for epoch, of_epoch in groupby(windows, key=lambda window: window.span.epoch):
            start = (first_window, first_row, first_example) if epoch == first_epoch else _EPOCH_START
            end = min(1.0, self._epochs - epoch)
            restarts = [] if self.config.max_steps else self.config.lr_restarts
            cuts = [restart - epoch for restart in restarts if epoch < restart < epoch + 1]
            for batch in _batches_of_epoch(of_epoch, self.config, self.train.names, start, end, cuts=cuts):
                if cuts and epoch + batch.position <= self.cursor.epoch:
                    continue  # See `in_longer_run`.
                if epoch == 0:
                    self._check_rows(self.row_stats, batch, "dataset")
                if not batch.examples:
                    continue
                self.cursor = self._cursor_after(batch, epoch)
                yield batch.as_step(self.config, self.cursor, validation=False, first_pass=epoch == 0)
                if self._reached_max_steps():
                    return

    def _cursor_after(self, batch: _Batch, epoch: int) -> Cursor:
        step = self.cursor.step + 1
        epochs_done = epoch + batch.position
        max_steps = self.config.max_steps
        return Cursor(
            step=step,
            epoch=epochs_done,
            progress=step / max_steps if max_steps else epochs_done / self._epochs,
            place=(epoch, *batch.next_place) if batch.next_place else (epoch + 1, *_EPOCH_START),
            ends_epoch=batch.next_place is None,
            ever_evaluated=self.cursor.ever_evaluated,
        )

    def _validation_steps(self) -> Iterator[Step]:
        """One pass over the validation data, unless the model has been evaluated after this step."""
        if self.validation is None or self.cursor.evaluated:
            return
        first_pass = not self.cursor.ever_evaluated
        # A batch has one source, so that each source gets its own loss.
        batches = self._cached_validation or _batches_of_epoch(
            self._held_out.windows() if self._held_out else self.encode(self.validation.windows(0)),
            self.config,
            self.validation.names,
            mixes_sources=False,
        )
        row_stats = RowStats()
        to_cache = []
        tokens = 0
        for batch in batches:
            if first_pass:
                self._check_rows(row_stats, batch, "the validation data")
            if batch.next_place is None:
                self.cursor = replace(self.cursor, evaluated=True, ever_evaluated=True)
            step = batch.as_step(self.config, self.cursor, validation=True, first_pass=first_pass)
            tokens += step.info.tokens + count_image_bytes(step.examples) // _IMAGE_BYTES_PER_CACHED_TOKEN
            if tokens <= _CACHED_TOKENS:
                to_cache.append(batch)
            yield step
        self._cached_validation = to_cache if tokens <= _CACHED_TOKENS else None

    @cached_property
    def _line_of(self) -> LineNumbers:
        sources = [source for corpus in (self.train, self.validation) if corpus for source in corpus.sources]
        return LineNumbers({file.name: file.location for source in sources for file in source.files})

    def _check_rows(self, row_stats: RowStats, batch: _Batch, what: str) -> None:
        """Counts the batch's rows, and stops the run if too many so far are bad."""
        row_stats.add(batch.outcomes)
        row_stats.check_so_far(what, self.config.max_rejected_ratio, self.config.strict, self._line_of)
        if batch.next_place is None and not row_stats.kept:
            row_stats.check(what, max_ratio=0, strict=False, line_of=self._line_of)
            raise InputError(f"No row is left in {what}. Give more data, or change --split_dataset_ratio.")
