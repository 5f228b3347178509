"""The summed loss of one flat micro-batch, with logits only at labels and a chunk at a time.

Tensor names end in their shape: T tokens, L labels, E hidden size, V vocabulary.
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
from rayft.model.cpu_products import use_onednn_if_faster
from rayft.model.cross_entropy import LossHead
from rayft.model.exchange import Exchange
from rayft.model.gather import gather_rows
from rayft.model.kernels import Boundaries, to_device
from rayft.model.layout import Layout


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


class LossModel(nn.Module):
    """The module that engines wrap. Every rank runs the same submodules once per micro-batch, labels or none."""

    def __init__(
        self, lm: Any, route: Route, device: torch.device, kernel: str | None = None, exchange: Exchange | None = None
    ) -> None:
        super().__init__()
        self.lm, self.route, self.device, self.kernel, self.exchange = lm, route, device, kernel, exchange
        # Set by an engine whose trained weights stay in fp32 while the run computes in 16 bits.
        self.autocast: torch.dtype | None = None
        self.onednn = False
        softcap = getattr(lm.config.get_text_config(), "final_logit_softcapping", None)
        self.head = LossHead(lm.get_output_embeddings(), softcap) if route.chunked_loss else None

    def choose_cpu_products(self) -> None:
        self.onednn = use_onednn_if_faster(self.lm)
        if self.head:
            self.head.onednn = self.onednn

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
        return self.head(gather_rows(hidden_TE, predictors_L), targets_L, scoring)

    def _tensor(self, values: np.ndarray) -> Tensor:
        return to_device(torch.from_numpy(values.astype(np.int64)), self.device)


def decoder_layers(lm: Any) -> list[Any]:
    """The repeated blocks, which are sharded one by one."""
    names = set(lm._no_split_modules or ())
    lists = [module for module in lm.get_decoder().modules() if isinstance(module, nn.ModuleList)]
    # FSDP gives a layer a subclass of its own.
    return [layer for layers in lists for layer in layers if names & {kind.__name__ for kind in type(layer).__mro__}]
