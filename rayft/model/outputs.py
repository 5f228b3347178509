"""What an objective can ask of one forward pass.

Tensor names end in their shape: L labels on this rank, E hidden size, V vocabulary.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rayft.data.steps import MicroBatch
from rayft.model.cross_entropy import LabelLoss, LossHead
from rayft.model.experts import Routing, load_balancing_loss
from rayft.model.kernels import to_device
from rayft.model.sequence_parallel import SequenceParallelGroup

# From the logits of the student and the teacher at the same labels, the loss at each label.
Divergence = Callable[[Tensor, Tensor], Tensor]


class Outputs(Protocol):
    """Every value is fp32, and is of the whole micro-batch, also where sequence parallelism has split it.

    Sharded engines communicate in these calls, so an objective makes the same calls for every micro-batch.
    """

    def nll_sum(self) -> Tensor:
        """-sum of weight x log p(label) over all labels. It is the fastest: it takes its gradient with the logits."""

    def correct_tokens(self) -> Tensor:
        """How many labels are the likeliest token. Only for evaluation, where gradients are off."""

    def token_logprobs(self) -> Tensor:
        """log p(label) for each label, in the order of `loss_mask`."""

    def sequence_logprobs(self) -> Tensor:
        """`token_logprobs`, summed for each sequence. A filler micro-batch has no sequences."""

    def sequence_labels(self) -> Tensor:
        """The number of labels in each sequence."""

    def divergence_sum(self, teacher: Outputs, divergence: Divergence) -> Tensor:
        """The sum of weight x `divergence` over all labels, taken a chunk at a time."""

    def logits(self, labels: slice) -> Tensor:
        """At some of this rank's labels."""

    def router_aux_sum(self) -> Tensor:
        """Each sequence's load-balancing loss, times its number of labels. Only with router_aux_loss_coef."""


# From outputs to a micro-batch's summed loss, and to further sums that are only reported.
LossFunction = Callable[[Outputs, MicroBatch], tuple[Tensor, dict[str, Tensor]]]


@dataclass
class PackedOutputs:
    batch: MicroBatch
    # With a `head` these are hidden states, L x E. Without one they are the stock model's logits, L x V.
    at_labels: Tensor
    head: LossHead | None
    targets_L: Tensor
    sp_group: SequenceParallelGroup | None
    own_labels: np.ndarray | None
    routing: Routing | None = None

    def nll_sum(self) -> Tensor:
        if torch.is_grad_enabled():
            return self._sum_over_sp_group(self._cross_entropy(count_correct=False))
        return self._nll_and_correct[0]

    def correct_tokens(self) -> Tensor:
        assert not torch.is_grad_enabled()
        return self._nll_and_correct[1]

    def token_logprobs(self) -> Tensor:
        if self.head:
            logprobs_L = self.head(self.at_labels, self.targets_L, per_token=True)
        else:
            logprobs_L = -F.cross_entropy(self.at_labels.float(), self.targets_L, reduction="none")
        if self.own_labels is None:
            return logprobs_L
        logprobs = logprobs_L.new_zeros(int(np.count_nonzero(self.batch.loss_mask)))
        return self._sum_over_sp_group(logprobs.index_copy(0, self._on_device(self.own_labels), logprobs_L))

    def sequence_logprobs(self) -> Tensor:
        logprobs = self.token_logprobs()
        sequence_of_token = np.repeat(np.arange(len(self.batch.lengths)), self.batch.lengths)
        sequence_of_label = self._on_device(sequence_of_token[self.batch.loss_mask != 0])
        return logprobs.new_zeros(sum(self.batch.example_sizes)).index_add(0, sequence_of_label, logprobs)

    def sequence_labels(self) -> Tensor:
        return self._count_labels()[: sum(self.batch.example_sizes)]

    def divergence_sum(self, teacher: Outputs, divergence: Divergence) -> Tensor:
        weights_L = self._own_label_weights()

        def label_loss(logits_CV: Tensor, labels: slice) -> Tensor:
            with torch.no_grad():
                teacher_logits_CV = teacher.logits(labels)
            losses_C = divergence(logits_CV, teacher_logits_CV)
            return losses_C if weights_L is None else losses_C * weights_L[labels]

        return self._sum_over_sp_group(self._sum_of(label_loss))

    def logits(self, labels: slice) -> Tensor:
        return self.head(self.at_labels[labels], None) if self.head else self.at_labels[labels].float()

    def router_aux_sum(self) -> Tensor:
        assert self.routing
        usage = self._sum_over_sp_group(self.routing.usage(len(self.batch.lengths)))
        return (load_balancing_loss(usage) * self._count_labels()).sum()

    def _count_labels(self) -> Tensor:
        """For each sequence, also those of a filler."""
        starts = np.cumsum([0, *self.batch.lengths[:-1]])
        return self._on_device(np.add.reduceat(self.batch.loss_mask != 0, starts, dtype=np.float32))

    def _sum_of(self, label_loss: LabelLoss) -> Tensor:
        if self.head:
            return self.head(self.at_labels, self.targets_L, label_loss=label_loss)
        return label_loss(self.at_labels.float(), slice(None)).sum()

    @cached_property
    def _nll_and_correct(self) -> Tensor:
        return self._sum_over_sp_group(self._cross_entropy(count_correct=True))

    def _cross_entropy(self, count_correct: bool) -> Tensor:
        weights_L = self._own_label_weights()
        if self.head:
            return self.head(self.at_labels, self.targets_L, count_correct=count_correct, label_weights_L=weights_L)
        losses_L = F.cross_entropy(self.at_labels.float(), self.targets_L, reduction="none")
        nll = losses_L.sum() if weights_L is None else (losses_L * weights_L).sum()
        if not count_correct:
            return nll
        return torch.stack([nll, (self.at_labels.argmax(1) == self.targets_L).sum()])

    def _own_label_weights(self) -> Tensor | None:
        weights = self.batch.label_weights
        if weights is None:
            return None
        return self._on_device(weights if self.own_labels is None else weights[self.own_labels])

    def _on_device(self, values: np.ndarray) -> Tensor:
        return to_device(torch.from_numpy(values), self.targets_L.device)

    def _sum_over_sp_group(self, values: Tensor) -> Tensor:
        return self.sp_group.sum(values) if self.sp_group else values
