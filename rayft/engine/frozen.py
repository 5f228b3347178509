"""A model that is only evaluated. It has no optimizer, so sharding means its weights, which FSDP does."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp import fully_shard

from rayft.data.steps import MicroBatch
from rayft.engine.base import EngineOptions, Sums, as_sums, sequence_logprobs
from rayft.engine.fsdp import offload_policy
from rayft.model.groups import sharding_mesh
from rayft.model.materialize import materialize
from rayft.model.outputs import Outputs
from rayft.model.packed_model import PackedModel


class FrozenModel:
    """Its methods are as those of an `Engine`."""

    def __init__(self, model: PackedModel, options: EngineOptions, sharded: bool) -> None:
        self._model = model.requires_grad_(False).eval()
        self._loss_function = options.loss_function
        model.autocast = options.half_dtype
        mesh = sharding_mesh(model.device, options.shard_size) if sharded else None
        for module in materialize(model, options.dtype, options.dtype, options.quant_bits):
            if sharded:
                fully_shard(module, mesh=mesh, offload_policy=offload_policy(options, model.device))

    def evaluate(self, batch: MicroBatch) -> Sums:
        return as_sums(*self._forward_only(batch, self._loss_function))

    def score(self, batches: list[MicroBatch]) -> list[Tensor]:
        return [self._forward_only(batch, sequence_logprobs) for batch in batches]

    def run_inside(self, function: Callable[[], None]) -> None:
        self._forward_only(None, function)

    def teach(self, batch: MicroBatch, learn: Callable[[Outputs], Tensor]) -> Tensor:
        """`learn` gets this model's outputs while its output layer is gathered, in the caller's gradient mode."""
        takes_gradients = torch.is_grad_enabled()
        results = []

        def call(outputs: Outputs, _batch: MicroBatch) -> None:
            # It is not returned, or FSDP would take it for this model's own and expect a backward pass.
            with torch.set_grad_enabled(takes_gradients):
                results.append(learn(outputs))

        self._forward_only(batch, call)
        return results[0]

    def _forward_only(self, batch: MicroBatch | None, function: Callable[..., Any]) -> Any:
        with torch.no_grad():
            return self._model(batch, function)
