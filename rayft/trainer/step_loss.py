"""Gives an objective what it needs beside the policy's outputs: the reference, the teacher, and facts of the step."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from rayft.config.objectives import Feedback
from rayft.data.steps import MicroBatch, RankBatch
from rayft.model.outputs import Outputs
from rayft.objectives.base import Context, LossAndMetrics, Teach
from rayft.trainer.job import Job

# A model's log-probability of each sequence in each micro-batch, without gradients.
Score = Callable[[list[MicroBatch]], list[Tensor]]


class StepLoss:
    """The `LossFunction` of an engine. The models are set once they exist."""

    def __init__(self, job: Job, device: torch.device) -> None:
        self._job = job
        self._device = device
        self._contexts: dict[MicroBatch, Context] = {}
        self.policy: Score | None = None
        self.reference: Score | None = None
        self.teach: Teach | None = None

    def __call__(self, outputs: Outputs, batch: MicroBatch) -> LossAndMetrics:
        return self._job.objective.loss(outputs, batch, self._contexts[batch])

    def prepare(self, step: RankBatch, batches: list[MicroBatch]) -> None:
        """Every rank calls this before a step. `batches` are its micro-batches as the engine will run them."""
        # In one call, since the reference's weights may have to be swapped in for it.
        ref_logprobs = self.reference(batches + step.mismatches) if self.reference else []
        reference_point = None
        if self._job.config.traits.feedback == Feedback.LABELS:
            reference_point = self._reference_point(step, ref_logprobs[len(batches) :])
        chosen_tokens = step.info.chosen_tokens
        self._contexts = {
            batch: Context(
                ref_logprobs=ref_logprobs[index] if ref_logprobs else None,
                teach=self.teach,
                reference_point=reference_point,
                examples_per_chosen_token=step.info.examples / chosen_tokens if chosen_tokens else 0.0,
            )
            for index, batch in enumerate(batches)
        }

    def _reference_point(self, step: RankBatch, ref_logprobs: list[Tensor]) -> Tensor:
        """max(0, the mean log-ratio of the mismatched answers on all ranks). A step of one example has none."""
        total = torch.zeros((), device=self._device)
        if not step.mismatches:
            return total
        assert self.policy
        total += (torch.cat(self.policy(step.mismatches)) - torch.cat(ref_logprobs)).sum()
        dist.all_reduce(total)
        # Each rank of a sequence-parallel group holds the sums of the whole group.
        return (total / (step.info.examples * self._job.config.sequence_parallel_size)).clamp(min=0)
