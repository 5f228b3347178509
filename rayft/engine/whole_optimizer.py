"""The optimizers that must see a parameter whole: 8-bit AdamW for its blocks, Adafactor and Muon for its rows.

Each parameter has one rank as its owner, which keeps its state and computes its update. So the state is sharded, and
the update does not depend on how the weights are.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import Adafactor

from rayft.engine.base import EngineOptions
from rayft.engine.collectives import broadcast_tensors
from rayft.engine.muon import Float32Muon
from rayft.engine.optimizer import parameter_groups, set_learning_rate, trained_parameters
from rayft.model.architecture import output_layer_of
from rayft.model.packed_model import PackedModel


@dataclass(frozen=True, kw_only=True)
class _Owned:
    # It holds the whole weight and gradient during an update, and nothing in between.
    stand_in: nn.Parameter
    optimizer: torch.optim.Optimizer


class WholeOptimizer:
    def __init__(
        self,
        model: PackedModel,
        options: EngineOptions,
        gather: Callable[[Tensor], Tensor],
        scatter: Callable[[Tensor, Tensor], None],
    ) -> None:
        self._gather = gather
        self._scatter = scatter
        self._device = model.device
        named = trained_parameters(model)
        # By size, so that the ranks get equal work in each round.
        by_size = sorted(named.values(), key=Tensor.numel, reverse=True)
        world_size = dist.get_world_size()
        self._rounds = [by_size[start : start + world_size] for start in range(0, len(by_size), world_size)]
        self._owners = {parameter: index % world_size for index, parameter in enumerate(by_size)}

        under_adamw = _left_to_adamw(model, options.optimizer.name)
        self._owned: dict[Tensor, _Owned] = {}
        for group in parameter_groups(named, options):
            for parameter in group["params"]:
                if self._owners[parameter] == dist.get_rank():
                    name = "adamw" if parameter in under_adamw else options.optimizer.name
                    # Muon checks the number of dimensions as it is made.
                    stand_in = nn.Parameter(torch.empty([0] * parameter.ndim, device=model.device))
                    optimizer = _make_optimizer(name, group | {"params": [stand_in]}, options)
                    self._owned[parameter] = _Owned(stand_in=stand_in, optimizer=optimizer)

    @torch.no_grad()
    def step(self, learning_rate: float) -> None:
        for parameters in self._rounds:
            self._update([parameter for parameter in parameters if parameter.grad is not None], learning_rate)

    def _update(self, parameters: list[Tensor], learning_rate: float) -> None:
        """Each has another owner. All are gathered first, so that the owners compute at the same time."""
        weights = [self._gather(parameter).detach().contiguous() for parameter in parameters]
        own = None
        for parameter, weight in zip(parameters, weights, strict=True):
            assert parameter.grad is not None
            gradient = self._gather(parameter.grad)
            if parameter in self._owned:
                own = self._owned[parameter]
                own.stand_in.data = weight
                own.stand_in.grad = gradient.contiguous()
        if own:
            set_learning_rate(own.optimizer, learning_rate)
            own.optimizer.step()
            own.stand_in.grad = None
            own.stand_in.data = own.stand_in.new_empty(0)
        for parameter, weight in zip(parameters, weights, strict=True):
            dist.broadcast(weight, self._owners[parameter])
            self._scatter(parameter, weight)

    def get_state(self, parameter: Tensor) -> dict[str, Tensor]:
        """On every rank. It is empty until the parameter's first update."""
        own = self._owned.get(parameter)
        state = own.optimizer.state[own.stand_in] if own else {}
        tensors = {name: torch.as_tensor(value) for name, value in state.items()}
        return broadcast_tensors(tensors, self._owners[parameter], self._device)

    def set_state(self, parameter: Tensor, state: dict[str, Tensor]) -> None:
        own = self._owned.get(parameter)
        if own:
            own.optimizer.state[own.stand_in] = {name: _in_its_own_type(name, value) for name, value in state.items()}


def _in_its_own_type(name: str, value: Tensor) -> Any:
    """torch counts steps in a float on the host, and the other libraries in an int."""
    if name != "step":
        return value
    return value.cpu() if value.is_floating_point() else int(value)


def _left_to_adamw(model: PackedModel, name: str) -> set[Tensor]:
    """transformers keeps the embeddings' state in 32 bits. Muon is only for the matrices inside the layers."""
    if name == "adafactor":
        return set()
    embeddings = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    under_adamw: set[Tensor] = {parameter for module in embeddings for parameter in module.parameters()}
    if name == "muon":
        under_adamw.update(model.lm.get_input_embeddings().parameters(), output_layer_of(model.lm).parameters())
        under_adamw.update(parameter for parameter in model.parameters() if parameter.ndim != 2)
    return under_adamw


def _make_optimizer(name: str, group: dict[str, Any], options: EngineOptions) -> torch.optim.Optimizer:
    if name == "adafactor":
        # As transformers' Trainer sets it up: with the run's learning rate.
        return Adafactor([group], lr=0.0, scale_parameter=False, relative_step=False)
    if name == "muon" and options.dtype == torch.float32:
        return Float32Muon([group])
    if name == "muon":
        # With this scale, Muon takes the same learning rate as AdamW.
        return torch.optim.Muon([group], adjust_lr_fn="match_rms_adamw")
    adamw: Any = torch.optim.AdamW
    if name == "adamw_8bit":
        from bitsandbytes.optim import AdamW8bit

        adamw = AdamW8bit
    return adamw([group], betas=options.optimizer.betas, eps=options.optimizer.epsilon)
