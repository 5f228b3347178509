"""Every rank holds the whole model."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from rayft.data.steps import MicroBatch
from rayft.engine.base import EngineOptions, Sums, as_sums
from rayft.engine.torch_engine import TorchEngine
from rayft.model.experts import has_separate_experts
from rayft.model.materialize import materialize
from rayft.model.packed_model import PackedModel


class DdpEngine(TorchEngine):
    def __init__(self, model: PackedModel, options: EngineOptions) -> None:
        super().__init__(model, options)
        model.autocast = options.half_dtype
        for _ in materialize(model, options.dtype, torch.float32, options.quant_bits):
            pass  # There is nothing to shard.
        if dist.get_world_size() > 1:
            # Every rank loaded the same weights, so there is nothing to broadcast.
            self.module = DistributedDataParallel(
                model,
                init_sync=False,
                broadcast_buffers=False,
                gradient_as_bucket_view=True,
                find_unused_parameters=model.capabilities.has_unused_weights or has_separate_experts(model),
            )
        self.build_optimizer()

    def forward_backward(self, batch: MicroBatch, scale: float, is_last: bool) -> Sums:
        with self._reducing_gradients(is_last):
            loss, metrics = self.module(batch, self.options.loss_function)
            (loss * (scale * self.loss_scale)).backward()
        return as_sums(loss, metrics)

    def _reducing_gradients(self, enabled: bool) -> AbstractContextManager[None]:
        if isinstance(self.module, DistributedDataParallel) and not enabled:
            return self.module.no_sync()
        return nullcontext()

    def optimizer_step(self, learning_rate: float) -> float:
        gradients = [parameter.grad for parameter in self.trained if parameter.grad is not None]
        norm = torch.nn.utils.get_total_norm(gradients).item()
        return self.clip_and_update(gradients, norm, learning_rate)

    def local_weights(self) -> list[Tensor]:
        return [parameter.detach() for parameter in self.trained]

    def gather(self, parameter: Tensor) -> Tensor:
        return parameter
