"""The learning rate, from the fraction of the run that is done. It needs no step count."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

from rayft.config import ResolvedConfig
from rayft.data.steps import Cursor

# From the fraction of the decay that remains, to the fraction of the peak.
_DECAYS: dict[str, Callable[[float], float]] = {
    "cosine": lambda remaining: math.sin(remaining * math.pi / 2) ** 2,
    "linear": lambda remaining: remaining,
    "1-sqrt": lambda remaining: 1 - math.sqrt(1 - remaining),
    "constant_with_warmup": lambda _: 1.0,
}


@dataclass(kw_only=True)
class Schedule:
    peak: float
    shape: str
    warmup_ratio: float
    warmup_steps: int
    min_ratio: float = 0.0
    # For warmup_stable_decay.
    decay_ratio: float = 0.1
    decay_shape: str = "cosine"
    # With `warmup_steps`, the progress at which warm-up ended is only known once it has.
    warmed_at: float = 0.0

    def learning_rate(self, step: int, before: float, after: float) -> float:
        """The rate of the step that takes the run from progress `before` to `after`.

        Warm-up is read at the step's end and decay at its start, so that no step has a rate of zero.
        """
        if self.shape == "constant":
            return self.peak
        if self.warmup_steps:
            if step <= self.warmup_steps:
                self.warmed_at = after
                return self.peak * step / self.warmup_steps
        elif after < self.warmup_ratio:
            return self.peak * after / self.warmup_ratio
        else:
            self.warmed_at = self.warmup_ratio
        shape = self.shape
        decay_start = self.warmed_at
        if shape == "warmup_stable_decay":
            shape = self.decay_shape
            decay_start = max(decay_start, 1 - self.decay_ratio)
        remaining = min(1.0, (1 - before) / (1 - decay_start))
        return self.peak * (self.min_ratio + (1 - self.min_ratio) * _DECAYS[shape](remaining))


def part_of_run(config: ResolvedConfig, before: Cursor, after: Cursor) -> tuple[float, float]:
    """A step's progress before and after, within the part between two lr_restarts that it belongs to."""
    if not config.lr_restarts:
        return before.progress, after.progress
    step_start = before.step if config.max_steps else before.epoch
    step_end = after.step if config.max_steps else after.epoch
    borders = [0, *config.lr_restarts, config.max_steps or config.num_train_epochs]
    start, end = next(part for part in pairwise(borders) if step_start < part[1])
    return (step_start - start) / (end - start), (step_end - start) / (end - start)
