"""torch's AdamW, which every engine uses."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from rayft.engine.base import MOMENTS, Engine, EngineOptions
from rayft.model.packed_model import PackedModel


def build_adamw(model: PackedModel, options: EngineOptions) -> torch.optim.AdamW:
    """As in transformers, biases and norms do not decay."""
    matrices = []
    vectors = []
    for parameter in model.parameters():
        if not parameter.requires_grad:
            continue
        # ZeRO-3 has emptied the parameters, and keeps their shapes aside.
        shape = getattr(parameter, "ds_shape", parameter.shape)
        if len(shape) > 1:
            matrices.append(parameter)
        else:
            vectors.append(parameter)
    groups = [{"params": matrices, "weight_decay": options.weight_decay}, {"params": vectors, "weight_decay": 0.0}]
    groups = [group for group in groups if group["params"]]
    if model.device.type == "npu" and not options.offload:
        # Ascend has no fused kernel. Without foreach, each parameter would take a dozen calls.
        return torch.optim.AdamW(groups, foreach=True)
    return torch.optim.AdamW(groups, fused=True)


def parameters_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def allocate_state(optimizer: torch.optim.Optimizer, parameters: list[Tensor]) -> None:
    """Makes the state that AdamW would make at its first step, so that it can be restored, and its memory is taken."""
    for parameter in parameters:
        step = torch.zeros((), device=parameter.device if optimizer.defaults["fused"] else "cpu")
        moments = {name: torch.zeros_like(parameter) for name in MOMENTS}
        optimizer.state[parameter] = {"step": step, **moments}


def set_learning_rate(optimizer: torch.optim.Optimizer, learning_rate: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = learning_rate


def clip_and_update(engine: Engine, gradients: list[Tensor], scaled_norm: float, learning_rate: float) -> float:
    """Multiplies the gradients by min(1, max_grad_norm / norm) / loss_scale, and updates. Returns the norm."""
    norm = scaled_norm / engine.loss_scale
    if math.isfinite(norm):
        max_norm = engine.options.max_grad_norm
        clipping = min(1.0, max_norm / (norm + 1e-6)) if max_norm else 1.0
        factor = clipping / engine.loss_scale
        if factor != 1:
            torch._foreach_mul_(gradients, factor)
        set_learning_rate(engine.optimizer, learning_rate)
        engine.optimizer.step()
    engine.optimizer.zero_grad()
    return norm
