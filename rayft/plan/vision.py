"""The memory and the arithmetic of a vision tower. For memory, every token of a micro-batch may be an image's."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rayft.plan.candidate import Candidate

# The images of several sequences pass through the tower together, up to this many tokens of the language model.
TOKENS_IN_A_CALL = 4096
# As multiples of a layer's input: what it saves for the backward pass, and its peak if it saves nothing.
_SAVED_BY_A_LAYER = 18
_PEAK_OF_A_LAYER = 12
_SAVED_BY_A_PROJECTOR = 3
# A layer has about this many weights for each square of its width.
_WEIGHTS_PER_SQUARE = 12
# For a tower that could not be measured: those of a usual one.
_USUAL_PATCHES_PER_TOKEN = 16
_USUAL_WIDTH = 1152
_USUAL_LAYERS = 27
_USUAL_BYTES_PER_PATCH = 4 * 3 * 14 * 14


@dataclass(frozen=True, kw_only=True)
class VisionShape:
    # For each token that an image has in the language model: the numbers in all layers' inputs, and in the largest.
    layer_inputs: float
    widest_input: float
    pixel_bytes: float
    width: int = _USUAL_WIDTH
    trains_tower: bool = False
    trains_projector: bool = False
    # Under full fine-tuning, the weights that are not trained.
    frozen_params: int = 0

    @classmethod
    def guessed(cls, model_config: Any) -> VisionShape:
        vision_config = getattr(model_config, "vision_config", None)
        layers = getattr(vision_config, "num_hidden_layers", None) or getattr(vision_config, "depth", _USUAL_LAYERS)
        widest = _USUAL_PATCHES_PER_TOKEN * tower_width(model_config)
        pixel_bytes = _USUAL_PATCHES_PER_TOKEN * _USUAL_BYTES_PER_PATCH
        return cls(layer_inputs=layers * widest, widest_input=widest, pixel_bytes=pixel_bytes)

    def activations(self, candidate: Candidate) -> float:
        """What lasts until the backward pass. A frozen tower keeps nothing."""
        if not self.trains_tower:
            values = _SAVED_BY_A_PROJECTOR * self.widest_input if self.trains_projector else 0
            return candidate.tokens * values * candidate.itemsize
        saved = 1 if candidate.recomputed_layers else _SAVED_BY_A_LAYER
        values = saved * self.layer_inputs + _SAVED_BY_A_PROJECTOR * self.widest_input
        return candidate.tokens * (values * candidate.itemsize + self.pixel_bytes)

    def peak(self, candidate: Candidate) -> float:
        """Of one call. The language model has no activations at that time, forward or backward."""
        tokens = min(candidate.tokens, max(TOKENS_IN_A_CALL, candidate.max_length))
        layer = _PEAK_OF_A_LAYER + (_SAVED_BY_A_LAYER if self.trains_tower else 0)
        return tokens * (layer * self.widest_input * candidate.itemsize + 2 * self.pixel_bytes)

    def flops_per_token(self, candidate: Candidate) -> float:
        """2 for each weight and patch forward, and as in the language model for the other passes."""
        passes = 1
        if self.trains_tower:
            passes += (2 if candidate.full_finetuning else 1) + bool(candidate.recomputed_layers)
        return passes * 2 * _WEIGHTS_PER_SQUARE * self.width * self.layer_inputs


def tower_width(model_config: Any) -> int:
    vision_config = getattr(model_config, "vision_config", None)
    widths = (getattr(vision_config, name, None) for name in ("embed_dim", "hidden_size"))
    return next((width for width in widths if isinstance(width, int)), _USUAL_WIDTH)
