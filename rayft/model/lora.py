"""Adds an adapter's output to its layer's in one product. PEFT makes three passes over it, and more on the way back."""

from __future__ import annotations

from typing import Any

from peft.tuners.lora import Linear
from peft.tuners.lora.layer import LoraVariant
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor


class _InPlace(LoraVariant):
    """Only for training: the adapter that is saved is a plain one."""

    @staticmethod
    def forward(module: Any, active_adapter: str, x: Tensor, result: Tensor, **_: Any) -> Tensor:
        low = module.lora_A[active_adapter](module.lora_dropout[active_adapter](x))
        up, scaling = module.lora_B[active_adapter], module.scaling[active_adapter]
        # To change a view in place would cost a copy of its gradient.
        if result.ndim != 3 or len(result) != 1 or result._is_view() or low.dtype != result.dtype:
            return result + up(low * scaling)
        # With this layout, the weight's gradient is a wide product, which is several times as fast as a tall one.
        return result.baddbmm_(low, up.weight.T.to(result.dtype).contiguous()[None], alpha=scaling)


def add_in_place(lm: Any) -> None:
    """Not for ZeRO-3, which gathers a weight only when its module is called, nor for layers in 4 bits."""
    for module in lm.modules():
        if type(module) is Linear:
            module.lora_variant.update(dict.fromkeys(module.lora_A, _InPlace()))


def has_only_linear_adapters(lm: Any) -> bool:
    """PEFT's adapter for a bare weight, as experts have, rebuilds its module during each forward pass."""
    return all(type(module) is Linear for module in lm.modules() if isinstance(module, BaseTunerLayer))
