"""What DDP and FSDP have in common: rayft clips and updates, where ZeRO leaves that to DeepSpeed."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from rayft.engine.base import MOMENTS, Engine
from rayft.engine.optimizer import allocate_state, build_adamw, set_learning_rate, trained_parameters
from rayft.engine.whole_optimizer import WholeOptimizer


class TorchEngine(Engine):
    trained: list[Tensor]
    optimizer: torch.optim.AdamW | WholeOptimizer

    def build_optimizer(self) -> None:
        self.trained = list(trained_parameters(self.model).values())
        if self.options.optimizer.name == "adamw":
            self.optimizer = build_adamw(self.model, self.options)
            allocate_state(self.optimizer, self.trained)
        else:
            self.optimizer = WholeOptimizer(self.model, self.options, self.gather, self.scatter)

    def clip_and_update(self, gradients: list[Tensor], scaled_norm: float, learning_rate: float) -> float:
        """Multiplies the gradients by min(1, max_grad_norm / norm) / loss_scale, and updates. Returns the norm."""
        norm = scaled_norm / self.loss_scale
        if math.isfinite(norm):
            max_norm = self.options.max_grad_norm
            clipping = min(1.0, max_norm / (norm + 1e-6)) if max_norm else 1.0
            factor = clipping / self.loss_scale
            if factor != 1:
                for gradient in gradients:
                    gradient.mul_(factor)
            self._update(learning_rate)
        for parameter in self.trained:
            parameter.grad = None
        return norm

    def _update(self, learning_rate: float) -> None:
        if isinstance(self.optimizer, WholeOptimizer):
            self.optimizer.step(learning_rate)
        else:
            set_learning_rate(self.optimizer, learning_rate)
            self.optimizer.step()

    def scatter(self, target: Tensor, whole: Tensor) -> None:
        """The inverse of `gather`."""
        target.copy_(whole)

    def get_state(self, parameter: Tensor) -> dict[str, Tensor]:
        if isinstance(self.optimizer, WholeOptimizer):
            return {"weight": self.gather(parameter), **self.optimizer.get_state(parameter)}
        adam_state = self.optimizer.state[parameter]
        moments = {name: self.gather(adam_state[name]) for name in MOMENTS}
        return {"weight": self.gather(parameter), "step": adam_state["step"], **moments}

    @torch.no_grad()
    def set_state(self, parameter: Tensor, state: dict[str, Tensor]) -> None:
        self.scatter(parameter, state["weight"])
        if isinstance(self.optimizer, WholeOptimizer):
            self.optimizer.set_state(parameter, {name: state[name] for name in state if name != "weight"})
            return
        adam_state = self.optimizer.state[parameter]
        adam_state["step"].fill_(state["step"].item())
        for name in MOMENTS:
            self.scatter(adam_state[name], state[name])
