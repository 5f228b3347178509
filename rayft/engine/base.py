"""What the loop needs from an engine."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from rayft.data.examples import MicroBatch
from rayft.model.loss import LossModel

MOMENTS = ("exp_avg", "exp_avg_sq")
STATE = ("weight", "step", *MOMENTS)


@dataclass(frozen=True)
class EngineOptions:
    dtype: torch.dtype
    # Whether the model's own weights are trained. Adapters stay in fp32 on a base of any dtype.
    full: bool
    quantized: bool
    offload: bool
    weight_decay: float
    max_grad_norm: float
    # Under FSDP, the ranks that share one copy of the model. None is all of them.
    shard_size: int | None = None

    @property
    def half(self) -> torch.dtype | None:
        return None if self.dtype == torch.float32 else self.dtype


class Engine(ABC):
    """Wraps a `LossModel`. Gradients are averaged over ranks, in fp32. Every rank makes the same calls."""

    module: nn.Module
    optimizer: torch.optim.Optimizer
    # Under fp16, gradients are this much larger from `backward` until `step`.
    loss_scale = 1.0

    @abstractmethod
    def backward(self, batch: MicroBatch, scale: float, last: bool) -> Tensor:
        """Adds the gradient of `scale` x the batch's loss, and returns the loss unscaled."""

    def accumulate(self, batches: list[MicroBatch], scale: float) -> Tensor:
        """`backward` for all of this rank's micro-batches in a step. Returns the sum of their losses."""
        return torch.stack([self.backward(batch, scale, last=batch is batches[-1]) for batch in batches]).sum()

    @abstractmethod
    def step(self, learning_rate: float) -> float:
        """Clips, updates and clears the gradients. Returns their norm before clipping.

        If that is not finite, nothing is updated.
        """

    @abstractmethod
    def gather(self, parameter: Tensor) -> Tensor:
        """The whole master copy of a parameter."""

    def state(self, parameter: Tensor) -> dict[str, Tensor]:
        """A trained parameter's whole `STATE`."""
        moments = self.optimizer.state[parameter]
        whole = {name: self.gather(moments[name]) for name in MOMENTS}
        return {"weight": self.gather(parameter), "step": moments["step"], **whole}

    def restore(self, parameter: Tensor, state: dict[str, Tensor]) -> None:
        moments = self.optimizer.state[parameter]
        moments["step"].fill_(state["step"].item())
        with torch.no_grad():
            for name, target in [("weight", parameter), *((name, moments[name]) for name in MOMENTS)]:
                self.fill(target, state[name])

    def fill(self, target: Tensor, whole: Tensor) -> None:
        """The inverse of `gather`."""
        target.copy_(whole)

    def evaluate(self, batch: MicroBatch) -> Tensor:
        """The summed loss, and the number of labels that were predicted."""
        with torch.no_grad():
            return self.module(batch, scoring=True)


def adamw(model: LossModel, options: EngineOptions) -> torch.optim.AdamW:
    """As in transformers, biases and norms do not decay."""
    trained = [p for p in model.parameters() if p.requires_grad]
    # ZeRO-3 has emptied the parameters, and keeps their shapes aside.
    matrices = {p for p in trained if len(getattr(p, "ds_shape", p.shape)) > 1}
    groups = [
        {"params": [p for p in trained if p in matrices], "weight_decay": options.weight_decay},
        {"params": [p for p in trained if p not in matrices], "weight_decay": 0.0},
    ]
    groups = [group for group in groups if group["params"]]
    if model.device.type == "npu" and not options.offload:
        # Ascend has no fused kernel. Without foreach, each parameter would take a dozen calls.
        return torch.optim.AdamW(groups, foreach=True)
    return torch.optim.AdamW(groups, fused=True)


def parameters_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"]]


def start_adam(optimizer: torch.optim.Optimizer, parameters: list[Tensor]) -> None:
    """Makes the state that AdamW would make at its first step, so that it can be restored, and its memory is taken."""
    for p in parameters:
        step = torch.zeros((), device=p.device if optimizer.defaults["fused"] else "cpu")
        optimizer.state[p] = {"step": step, **{name: torch.zeros_like(p) for name in MOMENTS}}


def set_learning_rate(optimizer: torch.optim.Optimizer, learning_rate: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = learning_rate


def clip_and_update(
    engine: Engine, gradients: list[Tensor], scaled_norm: float, learning_rate: float, max_grad_norm: float
) -> float:
    norm = scaled_norm / engine.loss_scale
    if math.isfinite(norm):
        factor = min(1.0, max_grad_norm / (norm + 1e-6) if max_grad_norm else 1.0) / engine.loss_scale
        if factor != 1:
            torch._foreach_mul_(gradients, factor)
        set_learning_rate(engine.optimizer, learning_rate)
        engine.optimizer.step()
    engine.optimizer.zero_grad()
    return norm
