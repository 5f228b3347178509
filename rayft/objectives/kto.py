"""Kahneman-Tversky optimization (arXiv 2402.01306): it learns from single answers that are good or bad."""

from __future__ import annotations

import torch

from rayft.config import ResolvedConfig
from rayft.data.steps import MicroBatch
from rayft.model.kernels import to_device
from rayft.model.outputs import Outputs
from rayft.objectives.base import NO_CONTEXT, Context, LossAndMetrics, Objective


class Kto(Objective):
    normalize_by = "examples"

    def __init__(self, config: ResolvedConfig) -> None:
        self.config = config

    def loss(self, outputs: Outputs, batch: MicroBatch, context: Context = NO_CONTEXT) -> LossAndMetrics:
        """With r an answer's log-ratio of policy to reference, and z the step's reference point:

        good: desirable_weight x (1 - sigmoid(beta (r - z)))
        bad:  undesirable_weight x (1 - sigmoid(beta (z - r)))
        """
        assert context.ref_logprobs is not None
        assert context.reference_point is not None
        config = self.config
        logprobs = outputs.sequence_logprobs()
        good = to_device(torch.tensor(batch.is_good, dtype=torch.float32), logprobs.device)
        bad = 1 - good
        rewards = config.beta * (logprobs - context.ref_logprobs)
        gains = (good - bad) * (rewards - config.beta * context.reference_point)
        weights = config.desirable_weight * good + config.undesirable_weight * bad
        nll = -(good * logprobs).sum()
        loss = (weights * torch.sigmoid(-gains)).sum() + config.sft_weight * context.examples_per_chosen_token * nll
        return loss, {
            "rewards/chosen": (good * rewards).sum(),
            "rewards/rejected": (bad * rewards).sum(),
            "logps/chosen": -nll,
            "logps/rejected": (bad * logprobs).sum(),
            "kl": context.reference_point * len(logprobs),
            "chosen": good.sum(),
            "rejected": bad.sum(),
            "chosen_tokens": (good * outputs.sequence_labels()).sum(),
        }

    def summarize(self, means: dict[str, float]) -> dict[str, float]:
        """A side's metrics are means over its own answers. A step may have none of a side."""
        reported = {"loss": means["loss"], "kl": means["kl"]}
        for side in ("chosen", "rejected"):
            if means[side]:
                reported[f"rewards/{side}"] = means[f"rewards/{side}"] / means[side]
                reported[f"logps/{side}"] = means[f"logps/{side}"] / means[side]
        if means["chosen"]:
            reported["nll_loss"] = -means["logps/chosen"] / means["chosen_tokens"]
        if means["chosen"] and means["rejected"]:
            reported["rewards/margins"] = reported["rewards/chosen"] - reported["rewards/rejected"]
        return reported
