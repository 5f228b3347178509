"""Supervised fine-tuning."""

from __future__ import annotations

from typing import Literal

import torch
from torch import Tensor

from rayft.data.examples import MicroBatch
from rayft.model.outputs import Outputs


class Supervised:
    normalize_by: Literal["tokens", "examples"] = "tokens"

    def __init__(self, router_aux_loss_coef: float = 0.0) -> None:
        self.router_aux_loss_coef = router_aux_loss_coef

    def loss(self, outputs: Outputs, batch: MicroBatch) -> tuple[Tensor, dict[str, Tensor]]:
        """-sum of weight x log p(token | the tokens before it), over the tokens in `loss_mask`."""
        nll = outputs.nll_sum()
        if not torch.is_grad_enabled():
            # Accuracy takes one more pass over the logits, which training does not spend.
            return nll, {"token_accuracy": outputs.correct_tokens()}
        if not self.router_aux_loss_coef:
            return nll, {}
        aux_loss = outputs.router_aux_sum()
        return nll + self.router_aux_loss_coef * aux_loss, {"router_aux_loss": aux_loss}
