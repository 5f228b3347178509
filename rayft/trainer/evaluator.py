"""Adds up the objective over one pass of validation data."""

from __future__ import annotations

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import torch

from rayft.data.rows import RowOutcomes
from rayft.data.steps import MicroBatch, RankBatch
from rayft.engine.base import Sums
from rayft.engine.collectives import from_all_ranks
from rayft.errors import TrainingError
from rayft.events import Emit, Metrics, Phase, RowsRead
from rayft.trainer.answering import MeasureAnswers
from rayft.trainer.job import Job
from rayft.trainer.step_loss import StepLoss


class Evaluator:
    def __init__(self, job: Job, loss: StepLoss, evaluate: Callable[[MicroBatch], Sums], emit: Emit) -> None:
        self._job = job
        self._loss = loss
        self._evaluate = evaluate
        self._emit = emit
        self._started = time.perf_counter()
        # Of this rank.
        self._sums: defaultdict[str, float] = defaultdict(float)
        self._outcomes: list[RowOutcomes] = []
        self._loss_by_source: defaultdict[str, float] = defaultdict(float)
        # Of all ranks.
        self._sources: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._count_by_source: Counter[str] = Counter()
        self._count = 0
        self._examples = 0
        self._label_tokens = 0

    def add(self, batch: RankBatch) -> None:
        # For each batch, since a long pass is no stall.
        self._emit(Phase(f"evaluating ({self._examples:,} examples are done)", can_stall=True))
        self._loss.prepare(batch, batch.micro_batches)
        parts = [self._evaluate(micro_batch) for micro_batch in batch.micro_batches]
        # In one tensor, so that the host waits for the device only once.
        table = torch.stack([torch.stack(list(sums.values())) for sums in parts])
        rows = [dict(zip(parts[0], row, strict=True)) for row in table.tolist()]
        for row in rows:
            for name, value in row.items():
                self._sums[name] += value
        count = self._job.objective.count(batch.info)
        for source, counts in batch.info.sources.items():
            self._loss_by_source[source] += sum(row["loss"] for row in rows)
            self._sources[source].update(asdict(counts))
            self._count_by_source[source] += count
        self._outcomes.append(batch.outcomes)
        self._count += count
        self._examples += batch.info.examples
        self._label_tokens += batch.info.label_tokens

    def finish(self, step: int, progress: float, measure_answers: MeasureAnswers) -> dict[str, Any]:
        """Every rank calls this, and gets the evaluation's line of metrics.jsonl."""
        by_rank = from_all_ranks(dict(self._sums))
        # Each rank of a sequence-parallel group holds the sums of the whole group.
        divisor = self._count * self._job.config.sequence_parallel_size
        means = {name: sum(sums[name] for sums in by_rank) / divisor for name in self._sums}
        means = self._job.objective.summarize(means)
        if not math.isfinite(means["loss"]):
            cure = "Lower --learning_rate." if step else "Use --torch_dtype float32."
            raise TrainingError(f"The validation loss after step {step} is {means['loss']}. {cure}")

        metrics = measure_answers()

        # Only now, since a pass that is interrupted is taken again from its beginning.
        for outcomes in self._outcomes:
            self._emit(RowsRead(outcomes))
        values: dict[str, Any] = {
            "step": step,
            **{f"eval_{name}": mean for name, mean in means.items()},
            **metrics,
            "eval_examples": self._examples,
            "eval_label_tokens": self._label_tokens,
            "eval_seconds": time.perf_counter() - self._started,
            "time": time.time(),
        }
        if self._sources:
            values["eval_sources"] = self._by_source()
        self._emit(Metrics(values, progress))
        return values

    def _by_source(self) -> dict[str, dict[str, float]]:
        by_rank = from_all_ranks(dict(self._loss_by_source))
        results = {}
        for source, counts in self._sources.items():
            divisor = self._count_by_source[source] * self._job.config.sequence_parallel_size
            results[source] = {"loss": sum(losses[source] for losses in by_rank) / divisor, **counts}
        return results
