"""Adds up one pass over validation data."""

from __future__ import annotations

import math
import time
from collections.abc import Callable

import torch
from torch import Tensor

from rayft.data.examples import MicroBatch, Share, Tally
from rayft.errors import TrainingError
from rayft.loop.events import EVALUATING, Emit, Metrics, Phase
from rayft.loop.ranks import from_all_ranks


class Scores:
    def __init__(self, score: Callable[[MicroBatch], Tensor], emit: Emit) -> None:
        self._score, self._emit, self._started = score, emit, time.perf_counter()
        self._loss = self._correct = 0.0
        self._examples = self._labels = 0
        self._tallies: list[Tally] = []

    def add(self, share: Share) -> None:
        self._emit(Phase(EVALUATING))  # For each share, since a long pass is no stall.
        # The host waits for the device only once.
        for loss, correct in torch.stack([self._score(batch) for batch in share.micro_batches]).tolist():
            self._loss += loss
            self._correct += correct
        self._examples, self._labels = self._examples + share.batch.examples, self._labels + share.batch.label_tokens
        self._tallies.append(share.tally)

    def finish(self, step: int, progress: float) -> float:
        """Every rank calls this, and gets the loss."""
        loss, correct = (sum(parts) for parts in zip(*from_all_ranks((self._loss, self._correct)), strict=True))
        if not math.isfinite(loss):
            cure = "Lower --learning_rate." if step else "Use --torch_dtype float32."
            raise TrainingError(f"The validation loss after step {step} is {loss}. {cure}")
        # Only now, since a pass that is broken off is taken again from its beginning.
        for tally in self._tallies:
            self._emit(tally)
        values = {
            "step": step,
            "eval_loss": loss / self._labels,
            "eval_token_accuracy": correct / self._labels,
            "eval_examples": self._examples,
            "eval_label_tokens": self._labels,
            "eval_seconds": time.perf_counter() - self._started,
            "time": time.time(),
        }
        self._emit(Metrics(values, progress))
        return loss / self._labels
