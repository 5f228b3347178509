"""What the objectives over pairs have in common. Tensors of P2 have a row for each pair, with the chosen side first."""

from __future__ import annotations

from abc import abstractmethod
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from rayft.config import ResolvedConfig
from rayft.data.steps import MicroBatch
from rayft.model.outputs import Outputs
from rayft.objectives.base import NO_CONTEXT, Context, LossAndMetrics, Objective


class Ranked(NamedTuple):
    losses_P: Tensor
    # These two are only reported.
    rewards_P2: Tensor
    logps_P2: Tensor


class PairObjective(Objective):
    normalize_by = "examples"

    def __init__(self, config: ResolvedConfig) -> None:
        self.config = config

    @abstractmethod
    def rank(self, logprobs_P2: Tensor, lengths_P2: Tensor, context: Context) -> Ranked:
        """From each answer's summed log-probability, and its number of tokens."""

    def loss(self, outputs: Outputs, batch: MicroBatch, context: Context = NO_CONTEXT) -> LossAndMetrics:
        logprobs_P2 = outputs.sequence_logprobs().view(-1, 2)
        lengths_P2 = outputs.sequence_labels().view(-1, 2)
        ranked = self.rank(logprobs_P2, lengths_P2, context)
        nll = -logprobs_P2[:, 0].sum()
        loss = ranked.losses_P.sum() + self.config.sft_weight * context.examples_per_chosen_token * nll
        chosen_rewards, rejected_rewards = ranked.rewards_P2.unbind(1)
        return loss, {
            "rewards/chosen": chosen_rewards.sum(),
            "rewards/rejected": rejected_rewards.sum(),
            "rewards/margins": margin(ranked.rewards_P2).sum(),
            # A tie counts as wrong.
            "rewards/accuracies": (chosen_rewards > rejected_rewards).float().sum(),
            "logps/chosen": ranked.logps_P2[:, 0].sum(),
            "logps/rejected": ranked.logps_P2[:, 1].sum(),
            "nll_loss": nll,
            "chosen_tokens": lengths_P2[:, 0].sum(),
        }

    def summarize(self, means: dict[str, float]) -> dict[str, float]:
        means = dict(means)
        means["nll_loss"] /= means.pop("chosen_tokens")
        return means


def margin(values_P2: Tensor) -> Tensor:
    return values_P2[:, 0] - values_P2[:, 1]


def sigmoid_loss(margins_P: Tensor, label_smoothing: float = 0.0) -> Tensor:
    """-(1 - smoothing) log sigmoid(margin) - smoothing x log sigmoid(-margin)."""
    return -(1 - label_smoothing) * F.logsigmoid(margins_P) - label_smoothing * F.logsigmoid(-margins_P)
