"""The learning rate, from the fraction of the run that is done. It needs no step count."""

from __future__ import annotations

import math
from dataclasses import dataclass


@dataclass(kw_only=True)
class Schedule:
    peak: float
    shape: str
    warmup_ratio: float
    warmup_steps: int
    # With `warmup_steps`, the progress at which warm-up ended is only known once it has.
    warmed_at: float = 0.0

    def learning_rate(self, step: int, before: float, after: float) -> float:
        """The rate of the step that takes the run from progress `before` to `after`.

        Warm-up is read at the step's end and decay at its start, so that no step has a rate of zero.
        With r = (1 - before) / (1 - warmed_at), linear is peak x r, and cosine is peak x sin(r x pi / 2)^2.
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
        remaining = min(1.0, (1 - before) / (1 - self.warmed_at))
        if self.shape == "cosine":
            return self.peak * math.sin(remaining * math.pi / 2) ** 2
        return self.peak * (remaining if self.shape == "linear" else 1.0)
