"""Supervised fine-tuning."""

from __future__ import annotations

from typing import Literal

import torch
from torch import Tensor

from rayft.data.examples import MicroBatch
from rayft.model.outputs import Outputs


class Supervised:
    normalize_by: Literal["tokens", "examples"] = "tokens"

    def loss(self, outputs: Outputs, batch: MicroBatch) -> tuple[Tensor, dict[str, Tensor]]:
        """-sum of log p(token | the tokens before it), over the tokens in `loss_mask`."""
        nll = outputs.nll_sum()
        if torch.is_grad_enabled():
            # Accuracy takes one more pass over the logits, which training does not spend.
            return nll, {}
        return nll, {"token_accuracy": outputs.correct_tokens()}
