"""Measures what each decoder layer saves for the backward pass, by running the model's own code on the meta device.

So no formula needs to know about experts, adapters on them, or the Python loop of a linear-attention layer.
"""

from __future__ import annotations

from collections import defaultdict
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from peft.tuners.lora import ParamWrapper
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import AttentionInterface

from rayft.model.architecture import text_decoder
from rayft.model.attention import pad_values
from rayft.model.packed_model import decoder_layers
from rayft.plan.candidate import FP32, HALF
from rayft.plan.shape import ActivationSize, Footprint

_MEASURING_ATTENTION = "rayft_measuring"
# Multiples of the chunks in which linear attention and Mamba work.
_LENGTHS = (256, 512, 768)


@dataclass
class _Saved:
    """What one layer saved at one length."""

    storages: dict[int, tuple[torch.UntypedStorage, torch.dtype]] = field(default_factory=dict)
    head_sizes: set[int] = field(default_factory=set)

    def sizes(self, itemsize: int) -> list[int]:
        """The bytes of each storage, in a run whose dtype has `itemsize`. The measurement is in bf16."""
        sizes = []
        for storage, dtype in self.storages.values():
            factor = itemsize // HALF if dtype == torch.bfloat16 else 1
            sizes.append(storage.nbytes() * factor)
        return sizes


class _FusedAttention(torch.autograd.Function):
    """Saves what a fused attention kernel saves."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        _, heads, tokens, _ = q.shape
        output = q.new_empty(1, tokens, heads, v.shape[-1])
        logsumexp = q.new_empty(heads, tokens, dtype=torch.float32)
        ctx.save_for_backward(q, k, v, output, logsumexp)
        return output


class _Autocast(TorchFunctionMode):
    """The meta device has no autocast. What matters of it is that a product saves 16-bit copies of fp32 inputs."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", "") in ("matmul", "__matmul__", "bmm", "einsum"):
            args = [x.bfloat16() if isinstance(x, Tensor) else x for x in args]
        return function(*args, **(kwargs or {}))


class _Recorder:
    """Replaces the layers' `forward` and their attention, and records what they save."""

    def __init__(self, lm: Any) -> None:
        # For each kind of layer, one entry for each length.
        self.runs: dict[object, list[_Saved]] = defaultdict(list)
        self._current = _Saved()
        self._outputs: dict[object, Any] = {}
        # The storages are held, so that their ids stay theirs.
        storages = [parameter.untyped_storage() for parameter in lm.parameters()]
        self._weights = {id(storage): storage for storage in storages}
        # Adapters are trained under autocast.
        self._autocast = _Autocast if hasattr(lm, "peft_config") else nullcontext

    def run_layer(self, kind: object, forward: Any, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        self._current = _Saved()
        self.runs[kind].append(self._current)
        with torch.autograd.graph.saved_tensors_hooks(self._record, lambda tensor: tensor), self._autocast():
            self._outputs[kind] = forward(hidden.detach().requires_grad_(), *args, **kwargs)
        return self._outputs[kind]

    def repeat_output(self, kind: object, *_: Any, **__: Any) -> Any:
        return self._outputs[kind]

    def attend(self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, *_: Any, **__: Any) -> Any:
        self._current.head_sizes.add(k.shape[-1])
        output = _FusedAttention.apply(q, k, pad_values(v, k))
        return output[..., : v.shape[-1]].contiguous(), None

    def _record(self, tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        if id(storage) not in self._weights:
            self._current.storages[id(storage)] = (storage, tensor.dtype)
        return tensor


def measure_footprints(lm: Any, eager: bool) -> tuple[Footprint, ...]:
    """One for each layer, or none if the model's code needs real values. `lm` has no weights, and is changed."""
    try:
        return _measure(lm, eager)
    except Exception:  # Any model code may fail on the meta device.
        return ()


def _measure(lm: Any, eager: bool) -> tuple[Footprint, ...]:
    layers = decoder_layers(lm.to(torch.bfloat16).train())
    kinds = [_kind(layer) for layer in layers]
    recorder = _Recorder(lm)
    merged_params: dict[object, list[int]] = {}
    # Only the first layer of each kind runs. The others repeat its output.
    for layer, kind in zip(layers, kinds, strict=True):
        if kind in merged_params:
            layer.forward = partial(recorder.repeat_output, kind)
        else:
            merged_params[kind] = _bypass_merged_adapters(layer)
            layer.forward = partial(recorder.run_layer, kind, layer.forward)
    AttentionInterface.register(_MEASURING_ATTENTION, recorder.attend)
    lm.set_attn_implementation("eager" if eager else _MEASURING_ATTENTION)

    # Only eager attention saves anything for each pair of tokens. A quadratic takes three points, and a line two.
    lengths = _LENGTHS if eager else _LENGTHS[:2]
    for length in lengths:
        ids = torch.zeros(1, length, dtype=torch.long, device="meta")
        mask = torch.zeros(1, 1, length, length, dtype=torch.bfloat16, device="meta") if eager else None
        text_decoder(lm)(input_ids=ids, position_ids=ids, attention_mask=mask, use_cache=False)
    footprints = {kind: _fit(lengths, recorder.runs[kind], merged) for kind, merged in merged_params.items()}
    return tuple(footprints[kind] for kind in kinds)


def _kind(layer: nn.Module) -> object:
    """Equal for layers that save the same tensors."""
    parameters = tuple((name, parameter.shape, parameter.requires_grad) for name, parameter in layer.named_parameters())
    return type(layer), parameters


def _bypass_merged_adapters(layer: nn.Module) -> list[int]:
    """PEFT adapts a bare weight, as experts have, by adding the adapter to a copy. Returns the copies' sizes.

    That step does not run on the meta device, so the weight itself stands in for its copy.
    """
    wrappers = [module for module in layer.modules() if isinstance(module, ParamWrapper)]
    for wrapper in wrappers:
        wrapper.forward = wrapper.base_layer.__call__
    return [wrapper.get_param().requires_grad_().numel() for wrapper in wrappers]


def _fit(lengths: tuple[int, ...], runs: list[_Saved], merged_params: list[int]) -> Footprint:
    """Fits a polynomial in the length to the bytes that were saved."""

    def activation_size(itemsize: int) -> ActivationSize:
        totals = [sum(run.sizes(itemsize)) + sum(merged_params) * itemsize for run in runs]
        fitted = np.polynomial.polynomial.polyfit(lengths, totals, deg=len(lengths) - 1)
        # The fit leaves rounding noise where a term is zero.
        coefficients = [max(0.0, round(float(coefficient), 3)) for coefficient in fitted]
        return ActivationSize(*coefficients)

    return Footprint(
        in_16_bits=activation_size(HALF),
        in_fp32=activation_size(FP32),
        widest_bytes_per_token=max(runs[0].sizes(HALF)) / lengths[0],
        largest_merged_bytes=HALF * max(merged_params, default=0),
        head_sizes=tuple(sorted(runs[0].head_sizes)),
    )
