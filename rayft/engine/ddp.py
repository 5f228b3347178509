"""Every rank holds the whole model."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from rayft.data.examples import MicroBatch
from rayft.engine.base import Engine, EngineOptions, adamw, clip_and_update
from rayft.model.loading import has_separate_experts
from rayft.model.loss import LossModel


class DdpEngine(Engine):
    def __init__(self, model: LossModel, options: EngineOptions) -> None:
        self.model, self.options = model, options
        self.module = model.to(model.device)
        if dist.get_world_size() > 1:
            # Every rank loaded the same weights, so there is nothing to broadcast.
            self.module = DistributedDataParallel(
                model,
                init_sync=False,
                broadcast_buffers=False,
                gradient_as_bucket_view=True,
                find_unused_parameters=has_separate_experts(model),
            )
        self.optimizer = adamw(model, options)

    def _precision(self) -> AbstractContextManager[object]:
        dtype = self.options.compute_dtype
        return torch.autocast(self.model.device.type, dtype) if dtype else nullcontext()

    def backward(self, batch: MicroBatch, scale: float, last: bool) -> Tensor:
        ddp = self.module
        with ddp.no_sync() if isinstance(ddp, DistributedDataParallel) and not last else nullcontext():
            with self._precision():
                loss = ddp(batch)
            (loss * scale).backward()
        return loss.detach()

    def step(self, learning_rate: float) -> float:
        return clip_and_update(self.optimizer, learning_rate, self.options.max_grad_norm).item()

    def gather(self, parameter: Tensor) -> Tensor:
        return parameter

    def evaluate(self, batch: MicroBatch) -> Tensor:
        with self._precision():
            return super().evaluate(batch)
