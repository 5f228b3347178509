"""Supervised fine-tuning."""

from __future__ import annotations

import torch

from rayft.data.steps import MicroBatch
from rayft.model.outputs import Outputs
from rayft.objectives.base import NO_CONTEXT, Context, LossAndMetrics, Objective


class Supervised(Objective):
    normalize_by = "tokens"

    def __init__(self, router_aux_loss_coef: float = 0.0) -> None:
        self.router_aux_loss_coef = router_aux_loss_coef

    def loss(self, outputs: Outputs, batch: MicroBatch, context: Context = NO_CONTEXT) -> LossAndMetrics:
        """-sum of weight x log p(token | the tokens before it), over the tokens in `loss_mask`."""
        nll = outputs.nll_sum()
        if not torch.is_grad_enabled():
            # Accuracy takes one more pass over the logits, which training does not spend.
            return nll, {"token_accuracy": outputs.correct_tokens()}
        if not self.router_aux_loss_coef:
            return nll, {}
        aux_loss = outputs.router_aux_sum()
        return nll + self.router_aux_loss_coef * aux_loss, {"router_aux_loss": aux_loss}
