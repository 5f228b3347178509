"""What the trainer needs from an objective."""

from __future__ import annotations

from typing import Literal, Protocol

from torch import Tensor

from rayft.data.examples import MicroBatch, StepInfo
from rayft.model.outputs import Outputs


class Objective(Protocol):
    # What the trainer divides the sums by: the step's label tokens or its examples, over all ranks.
    normalize_by: Literal["tokens", "examples"]

    def loss(self, outputs: Outputs, batch: MicroBatch) -> tuple[Tensor, dict[str, Tensor]]:
        """The loss of a micro-batch, and metrics by their names in metrics.jsonl.

        All are sums, never means, so that the result does not depend on how a step is split.
        """


def normalizer(objective: Objective, info: StepInfo) -> int:
    return info.label_tokens if objective.normalize_by == "tokens" else info.examples
