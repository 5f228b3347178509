"""The summed loss of one flat micro-batch, with logits only at labels and a chunk at a time.

Tensor names end in their shape: T tokens, L labels, C labels in a chunk, E hidden size, V vocabulary.
"""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rayft.data.examples import MicroBatch
from rayft.model.attention import FLAT_ATTENTION
from rayft.model.exchange import Exchange
from rayft.model.kernels import Boundaries
from rayft.model.layout import Layout
from rayft.plan.memory import LOSS_CHUNK


@dataclass(frozen=True)
class Route:
    """Which parts of the fast path a model takes. `notes` says why it leaves the others."""

    attention: str = FLAT_ATTENTION
    chunked_loss: bool = True
    notes: tuple[str, ...] = ()
    # Whether tokens meet only in attention, so that a row can be split or branched, and whether training is random.
    separable: bool = False
    has_dropout: bool = False

    @property
    def flat(self) -> bool:
        return self.attention == FLAT_ATTENTION

    def given(self, lm: Any) -> Route:
        """The chunked loss reads the output layer's weight, and so would miss an adapter on that layer."""
        if not self.chunked_loss or type(lm.get_output_embeddings()) is nn.Linear:
            return self
        return replace(
            self, chunked_loss=False, notes=(*self.notes, "whole logits from the output layer: it has an adapter")
        )


class _ChunkedCrossEntropy(torch.autograd.Function):
    """Takes each chunk's gradients while its logits exist, so they are neither kept nor computed twice."""

    @staticmethod
    def forward(
        ctx: Any, hidden_LE: Tensor, weight_VE: Tensor, bias_V: Tensor | None, targets_L: Tensor, options: Any
    ) -> Tensor:
        softcap, dtype, training, scoring = options
        inputs = (hidden_LE, weight_VE, bias_V)
        ctx.dtypes = [x.dtype if x is not None else None for x in inputs]
        ctx.gradients = hidden_grad, weight_grad, bias_grad = [
            torch.zeros_like(x, dtype=torch.float32) if training and needed and x is not None else None
            for x, needed in zip(inputs, ctx.needs_input_grad, strict=False)
        ]
        hidden_LE, weight_VE = hidden_LE.to(dtype), weight_VE.to(dtype)
        bias_V = bias_V.to(dtype) if bias_V is not None else None
        loss, correct = (hidden_LE.new_zeros((), dtype=torch.float32) for _ in range(2))

        def add_chunk(chunk: slice) -> None:
            """A function, so that one chunk's logits are freed before the next one's are made."""
            hidden_CE, targets_C1 = hidden_LE[chunk], targets_L[chunk, None]
            logits_CV = F.linear(hidden_CE, weight_VE, bias_V).float()
            if softcap:
                tanh_CV = logits_CV.div_(softcap).tanh_()
                logits_CV = tanh_CV * softcap
            log_probs_CV = torch.log_softmax(logits_CV, dim=1, out=logits_CV)
            loss.sub_(log_probs_CV.gather(1, targets_C1).sum())
            if scoring:
                correct.add_((log_probs_CV.argmax(1) == targets_C1[:, 0]).sum())
            if not training:
                return
            grad_CV = log_probs_CV.exp_().scatter_add_(1, targets_C1, log_probs_CV.new_full(targets_C1.shape, -1))
            if softcap:
                grad_CV *= tanh_CV.square_().neg_().add_(1)
            if bias_grad is not None:
                bias_grad.add_(grad_CV.sum(0))
            grad_CV = grad_CV.to(dtype)
            if hidden_grad is not None:
                hidden_grad[chunk] = grad_CV @ weight_VE
            if weight_grad is not None and dtype == torch.float32:
                weight_grad.addmm_(grad_CV.T, hidden_CE)
            elif weight_grad is not None:
                weight_grad.add_(grad_CV.T @ hidden_CE)

        for start in range(0, len(targets_L), LOSS_CHUNK):
            add_chunk(slice(start, start + LOSS_CHUNK))
        return torch.stack([loss, correct]) if scoring else loss

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        scaled = [g if g is None else g.mul_(scale).to(dtype) for g, dtype in zip(gradients, ctx.dtypes, strict=True)]
        return *scaled, None, None


class LossHead(nn.Module):
    """Shares the output layer's parameters. As a module of its own, it has ZeRO-3 gather them once for all chunks."""

    def __init__(self, output_layer: nn.Linear, softcap: float | None) -> None:
        super().__init__()
        self.weight, self.bias, self.softcap = output_layer.weight, output_layer.bias, softcap

    def forward(self, hidden_LE: Tensor, targets_L: Tensor, scoring: bool = False) -> Tensor:
        device = hidden_LE.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else self.weight.dtype
        options = (self.softcap, dtype, torch.is_grad_enabled(), scoring)
        return _ChunkedCrossEntropy.apply(hidden_LE, self.weight, self.bias, targets_L, options)


class LossModel(nn.Module):
    """The module that engines wrap. Every rank runs the same submodules once per micro-batch, labels or none."""

    def __init__(
        self, lm: Any, route: Route, device: torch.device, kernel: str | None = None, exchange: Exchange | None = None
    ) -> None:
        super().__init__()
        self.lm, self.route, self.device, self.kernel, self.exchange = lm, route, device, kernel, exchange
        # Set by an engine whose trained weights stay in fp32 while the run computes in 16 bits.
        self.autocast: torch.dtype | None = None
        softcap = getattr(lm.config.get_text_config(), "final_logit_softcapping", None)
        self.head = LossHead(lm.get_output_embeddings(), softcap) if route.chunked_loss else None

    def forward(self, batch: MicroBatch, scoring: bool = False) -> Tensor:
        """The loss. With `scoring`, which takes no gradients, also how many labels are the likeliest token."""
        with torch.autocast(self.device.type, self.autocast) if self.autocast else nullcontext():
            return self._loss(batch, scoring)

    def _loss(self, batch: MicroBatch, scoring: bool) -> Tensor:
        row = Layout.of(batch)
        if self.exchange:
            row = row.sliced(self.exchange.index, self.exchange.size)
        inputs: dict[str, Any] = {"input_ids": self._tensor(row.ids)[None], "use_cache": False}
        if self.route.flat:
            keys = None if row.keys is None else self._tensor(row.keys)
            inputs["position_ids"] = self._tensor(row.positions)[None]
            inputs["boundaries"] = Boundaries(
                row.lengths, self.device, self.kernel, row.key_lengths, keys, self.exchange
            )
        else:
            assert len(batch.lengths) == 1, "stock attention would let the examples see each other"
        # Positions come from the host: a boolean mask on the device would wait for it.
        predictors_L, targets_L = self._tensor(row.predictors), self._tensor(row.targets)
        if self.head is None:
            logits_LV = self.lm(**inputs).logits[0, predictors_L]
            loss = F.cross_entropy(logits_LV.float(), targets_L, reduction="sum")
            return torch.stack([loss, (logits_LV.argmax(1) == targets_L).sum()]) if scoring else loss
        hidden_TE = self.lm.get_decoder()(**inputs)[0][0]
        return self.head(hidden_TE[predictors_L], targets_L, scoring)

    def _tensor(self, values: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(values.astype(np.int64))
        return tensor.pin_memory().to(self.device, non_blocking=True) if self.device.type != "cpu" else tensor


def decoder_layers(lm: Any) -> list[nn.Module]:
    """The repeated blocks, which are sharded one by one."""
    names = lm._no_split_modules or ()
    lists = [module for module in lm.get_decoder().modules() if isinstance(module, nn.ModuleList)]
    return [layer for layers in lists for layer in layers if type(layer).__name__ in names]
