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

from rayft.data.examples import MicroBatch
from rayft.model.cross_entropy import LossHead
from rayft.model.experts import Routing, load_balancing_loss
from rayft.model.kernels import to_device
from rayft.model.sequence_parallel import SequenceParallelGroup


class Outputs(Protocol):
    """Every value is fp32, and is of the whole micro-batch, also where sequence parallelism has split it.

    Sharded engines communicate in these calls, so an objective makes the same calls for every micro-batch.
    """

    def nll_sum(self) -> Tensor:
        """-sum of weight x log p(label) over all labels. It is the fastest: it takes its gradient with the logits."""

    def correct_tokens(self) -> Tensor:
        """How many labels are the likeliest token. Only for evaluation, where gradients are off."""

    def token_logprobs(self) -> Tensor:
        """log p(label) for each label, in the order of `loss_mask`. The backward pass makes the logits again."""

    def sequence_logprobs(self) -> Tensor:
        """`token_logprobs`, summed for each sequence. A filler micro-batch has no sequences."""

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
    labels_before: int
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
        labels_after = int(np.count_nonzero(self.batch.loss_mask)) - self.labels_before - len(logprobs_L)
        return self._sum_over_sp_group(F.pad(logprobs_L, (self.labels_before, labels_after)))

    def sequence_logprobs(self) -> Tensor:
        logprobs = self.token_logprobs()
        sequence_of_token = np.repeat(np.arange(len(self.batch.lengths)), self.batch.lengths)
        sequence_of_label = to_device(torch.from_numpy(sequence_of_token[self.batch.loss_mask != 0]), logprobs.device)
        return logprobs.new_zeros(sum(self.batch.example_sizes)).index_add(0, sequence_of_label, logprobs)

    def router_aux_sum(self) -> Tensor:
        assert self.routing
        lengths = self.batch.lengths
        usage = self._sum_over_sp_group(self.routing.usage(len(lengths)))
        labels = np.add.reduceat(self.batch.loss_mask != 0, np.cumsum([0, *lengths[:-1]]), dtype=np.float32)
        return (load_balancing_loss(usage) * to_device(torch.from_numpy(labels), usage.device)).sum()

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
        own = weights[self.labels_before : self.labels_before + len(self.targets_L)]
        return to_device(torch.from_numpy(own), self.targets_L.device)

    def _sum_over_sp_group(self, values: Tensor) -> Tensor:
        return self.sp_group.sum(values) if self.sp_group else values
