"""Measures what each decoder layer keeps for the backward pass, by running the model's own code on the meta device.

So no formula needs to know about experts, adapters on them, or the Python loop of a linear-attention layer.
"""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from peft.tuners.lora import ParamWrapper
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import AttentionInterface

from rayft.model.attention import pad_values
from rayft.model.packed_model import decoder_layers
from rayft.plan.shape import Footprint, Growth

_MEASURING_ATTENTION = "rayft_measuring"
# Multiples of the chunks in which linear attention and Mamba work.
_LENGTHS = (256, 512, 768)


@dataclass
class _Saved:
    """What one layer saved at one length."""

    storages: dict[int, tuple[torch.UntypedStorage, torch.dtype]] = field(default_factory=dict)
    head_sizes: set[int] = field(default_factory=set)

    def sizes(self, half: bool) -> list[int]:
        """In fp32, what was in 16 bits takes twice the room."""
        factors = {torch.bfloat16: 1 if half else 2}
        return [storage.nbytes() * factors.get(dtype, 1) for storage, dtype in self.storages.values()]


class _Kernel(torch.autograd.Function):
    """Keeps what a fused attention kernel keeps."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        _, heads, tokens, _ = q.shape
        output = q.new_empty(1, tokens, heads, v.shape[-1])
        ctx.save_for_backward(q, k, v, output, q.new_empty(heads, tokens, dtype=torch.float32))
        return output


class _Autocast(TorchFunctionMode):
    """The meta device has no autocast. What matters of it is that a product saves 16-bit copies of fp32 inputs."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", "") in ("matmul", "__matmul__", "bmm", "einsum"):
            args = [x.bfloat16() if isinstance(x, Tensor) else x for x in args]
        return function(*args, **kwargs or {})


def _attend(saved: list[_Saved], module: nn.Module, q: Tensor, k: Tensor, v: Tensor, *_: Any, **__: Any) -> Any:
    saved[-1].head_sizes.add(k.shape[-1])
    return _Kernel.apply(q, k, pad_values(v, k))[..., : v.shape[-1]].contiguous(), None


def measure_footprints(lm: Any, eager: bool) -> tuple[Footprint, ...]:
    """One for each layer, or none if the model's code needs real values. `lm` has no weights, and is used up."""
    try:
        return _measure(lm, eager)
    except Exception:  # Any model code may fail on the meta device.
        return ()


def _measure(lm: Any, eager: bool) -> tuple[Footprint, ...]:
    layers = decoder_layers(lm.to(torch.bfloat16).train())
    weights = {id(storage): storage for storage in (p.untyped_storage() for p in lm.parameters())}
    kinds = [_kind(layer) for layer in layers]
    merged = {kind: _count_merged_weights(layers[kinds.index(kind)]) for kind in set(kinds)}
    runs: dict[object, list[_Saved]] = {kind: [] for kind in kinds}
    history: list[_Saved] = []
    outputs: dict[object, Any] = {}
    # Adapters are trained under autocast.
    autocast = _Autocast if hasattr(lm, "peft_config") else nullcontext

    def note(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        if id(storage) not in weights:
            history[-1].storages[id(storage)] = (storage, tensor.dtype)
        return tensor

    def measured(kind: object, forward: Any, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        history.append(_Saved())
        runs[kind].append(history[-1])
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor), autocast():
            output = forward(hidden.detach().requires_grad_(), *args, **kwargs)
        outputs[kind] = output
        return output

    def repeated(kind: object, *_: Any, **__: Any) -> Any:
        return outputs[kind]

    # Only the first layer of each kind runs. The others repeat its output.
    for index, (layer, kind) in enumerate(zip(layers, kinds, strict=True)):
        is_first = kinds.index(kind) == index
        layer.forward = partial(measured, kind, layer.forward) if is_first else partial(repeated, kind)
    AttentionInterface.register(_MEASURING_ATTENTION, partial(_attend, history))
    lm.set_attn_implementation("eager" if eager else _MEASURING_ATTENTION)
    # Only eager attention keeps anything for each pair of tokens.
    lengths = _LENGTHS if eager else _LENGTHS[:2]
    for length in lengths:
        ids = torch.zeros(1, length, dtype=torch.long, device="meta")
        mask = F.pad(ids.bfloat16(), (0, 0, 0, length - 1))[None, None] if eager else None
        lm.get_decoder()(input_ids=ids, position_ids=ids, attention_mask=mask, use_cache=False)
    footprints = {kind: _fit(lengths, saved, merged[kind]) for kind, saved in runs.items()}
    return tuple(footprints[kind] for kind in kinds)


def _kind(layer: nn.Module) -> object:
    return type(layer), tuple((name, p.shape, p.requires_grad) for name, p in layer.named_parameters())


def _count_merged_weights(layer: nn.Module) -> list[int]:
    """PEFT adapts a bare weight, as experts have, by adding the adapter to a copy. Returns the copies' values.

    That step does not run on the meta device, so the weight itself stands in for its copy.
    """
    wrappers = [module for module in layer.modules() if isinstance(module, ParamWrapper)]
    for wrapper in wrappers:
        wrapper.forward = wrapper.base_layer.__call__
    return [wrapper.get_param().requires_grad_().numel() for wrapper in wrappers]


def _fit(lengths: tuple[int, ...], runs: list[_Saved], merged: list[int]) -> Footprint:
    def growth(half: bool) -> Growth:
        sizes = [sum(run.sizes(half)) + sum(merged) * (2 if half else 4) for run in runs]
        coefficients = np.polynomial.polynomial.polyfit(lengths, sizes, len(lengths) - 1)
        return Growth(*(max(0.0, round(float(value), 3)) for value in coefficients))

    return Footprint(
        half=growth(half=True),
        fp32=growth(half=False),
        widest=max(runs[0].sizes(half=True)) / lengths[0],
        largest_merged=2 * max(merged, default=0),
        head_sizes=tuple(sorted(runs[0].head_sizes)),
    )
