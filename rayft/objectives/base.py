"""What the trainer needs from an objective, and what it gives to one."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from rayft.data.steps import MicroBatch, StepInfo
from rayft.model.outputs import Outputs

# A micro-batch's loss, and metrics by their names in metrics.jsonl.
LossAndMetrics = tuple[Tensor, dict[str, Tensor]]
# Runs the teacher on a micro-batch, and returns what the function makes of its outputs.
Teach = Callable[[MicroBatch, Callable[[Outputs], Tensor]], Tensor]


@dataclass(frozen=True, kw_only=True)
class Context:
    """What a micro-batch's loss needs from other models, and from the rest of its step."""

    # For each sequence.
    ref_logprobs: Tensor | None = None
    teach: Teach | None = None
    # KTO's z.
    reference_point: Tensor | None = None
    # A sum over chosen tokens, times this and divided by the step's examples, is their mean.
    examples_per_chosen_token: float = 0.0


NO_CONTEXT = Context()


class Objective(ABC):
    # What the trainer divides the sums by: the step's label tokens or its examples, over all ranks.
    normalize_by: Literal["tokens", "examples"]

    @abstractmethod
    def loss(self, outputs: Outputs, batch: MicroBatch, context: Context = NO_CONTEXT) -> LossAndMetrics:
        """All are sums, never means, so that the result does not depend on how a step is split."""

    def summarize(self, means: dict[str, float]) -> dict[str, float]:
        """What is reported, from the sums of a step or an evaluation after they were divided."""
        return means

    def count(self, info: StepInfo) -> int:
        return info.label_tokens if self.normalize_by == "tokens" else info.examples
