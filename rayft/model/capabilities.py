"""Which parts of the fast path a model can take."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from rayft.model.architecture import output_layer_of
from rayft.model.attention import FLAT_ATTENTION


@dataclass(frozen=True)
class ModelCapabilities:
    attention: str = FLAT_ATTENTION
    chunked_loss: bool = True
    # The logits are multiplied by this power of the scale that the config names.
    logit_scale_power: int = 1
    # Why the model leaves the fast path, if it does.
    notes: tuple[str, ...] = ()
    # Whether tokens meet only in attention, which prefix sharing and sequence parallelism need.
    separable: bool = False
    has_dropout: bool = False
    # The classes of the modules that mix tokens outside attention, and the chunks to which those pad a sequence.
    mixers: tuple[str, ...] = ()
    mixer_chunk: int = 1
    # Whether text leaves some of the decoder's weights without a gradient.
    has_unused_weights: bool = False
    # Whether the model reports its routers' logits, from which their auxiliary loss is taken.
    has_router_logits: bool = False
    # Whether the images of several sequences can pass through the tower together.
    joins_images: bool = False
    # Whether some of the decoder's modules run only for an example that has an image.
    skips_layers: bool = False

    @property
    def padding_free(self) -> bool:
        """Whether several sequences can be packed into one forward pass."""
        return self.attention == FLAT_ATTENTION

    def with_adapters_of(self, lm: Any) -> ModelCapabilities:
        """The chunked loss reads the output layer's weight, and so would miss an adapter on that layer."""
        if not self.chunked_loss or type(output_layer_of(lm)) is nn.Linear:
            return self
        note = "whole logits from the output layer: it has an adapter"
        return replace(self, chunked_loss=False, notes=(*self.notes, note))
