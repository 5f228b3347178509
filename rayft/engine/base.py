"""What the loop needs from an engine."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from rayft.data.examples import MicroBatch

MOMENTS = ("exp_avg", "exp_avg_sq")
STATE = ("weight", "step", *MOMENTS)


@dataclass(frozen=True)
class EngineOptions:
    # The precision in which trained weights compute. None leaves each as loaded: fp32 adapters on a base of any dtype.
    compute_dtype: torch.dtype | None
    weight_decay: float
    max_grad_norm: float


class Engine(ABC):
    """Wraps a `LossModel`. Gradients are averaged over ranks, in fp32. Every rank makes the same calls."""

    module: nn.Module
    optimizer: torch.optim.Optimizer

    @abstractmethod
    def backward(self, batch: MicroBatch, scale: float, last: bool) -> Tensor:
        """Adds the gradient of `scale` x the batch's loss, and returns the loss unscaled."""

    @abstractmethod
    def step(self, learning_rate: float) -> float:
        """Clips, updates and clears the gradients. Returns their norm before clipping."""

    @abstractmethod
    def gather(self, parameter: Tensor) -> Tensor:
        """The whole master copy of a parameter."""

    def state(self, parameter: Tensor) -> dict[str, Tensor]:
        """A trained parameter's whole `STATE`."""
        moments = self.optimizer.state.get(parameter) or adam_state(parameter, 0.0)
        whole = {name: self.gather(moments[name]) for name in MOMENTS}
        return {"weight": self.gather(parameter), "step": moments["step"], **whole}

    def restore(self, parameter: Tensor, state: dict[str, Tensor]) -> None:
        moments = self.optimizer.state[parameter] = adam_state(parameter, state["step"].item())
        with torch.no_grad():
            for name, target in [("weight", parameter), *((name, moments[name]) for name in MOMENTS)]:
                target.copy_(self.scatter(state[name], target))

    def scatter(self, whole: Tensor, like: Tensor) -> Tensor:
        """The inverse of `gather`."""
        return whole

    def evaluate(self, batch: MicroBatch) -> Tensor:
        with torch.no_grad():
            return self.module(batch)


def adamw(model: nn.Module, options: EngineOptions) -> torch.optim.AdamW:
    """As in transformers, biases and norms do not decay."""
    trained = [p for p in model.parameters() if p.requires_grad]
    groups = [
        {"params": [p for p in trained if p.ndim > 1], "weight_decay": options.weight_decay},
        {"params": [p for p in trained if p.ndim <= 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW([group for group in groups if group["params"]], fused=True)


def adam_state(parameter: Tensor, step: float) -> dict[str, Tensor]:
    """What AdamW would make at its first step."""
    moments = {name: torch.zeros_like(parameter) for name in MOMENTS}
    return {"step": torch.tensor(step, device=parameter.device), **moments}


def set_learning_rate(optimizer: torch.optim.Optimizer, learning_rate: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = learning_rate


def clip_and_update(optimizer: torch.optim.Optimizer, learning_rate: float, max_grad_norm: float) -> Tensor:
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    norm = torch.nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None])
    if max_grad_norm:
        torch.nn.utils.clip_grads_with_norm_(parameters, max_grad_norm, norm)
    set_learning_rate(optimizer, learning_rate)
    optimizer.step()
    optimizer.zero_grad()
    return norm
