"""Every rank holds the whole model."""

from __future__ import annotations

from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from rayft.data.examples import MicroBatch
from rayft.engine.base import Engine, EngineOptions, adamw, clip_and_update, parameters_of, start_adam
from rayft.engine.lanes import Lanes
from rayft.model.loading import has_separate_experts
from rayft.model.loss import LossModel
from rayft.model.placing import placed_pieces


class DdpEngine(Engine):
    def __init__(self, model: LossModel, options: EngineOptions) -> None:
        self.options, model.autocast = options, options.half
        *_, self.module = placed_pieces(model, options.dtype, torch.float32, options.quantized)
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
        start_adam(self.optimizer, parameters_of(self.optimizer))
        self._lanes = Lanes(model)

    def accumulate(self, batches: list[MicroBatch], scale: float) -> Tensor:
        if not any(batch.lane for batch in batches):
            return super().accumulate(batches, scale)
        assert dist.get_world_size() == 1, "lanes leave out DDP's reduction"
        return self._lanes.accumulate(batches, scale * self.loss_scale)

    def backward(self, batch: MicroBatch, scale: float, last: bool) -> Tensor:
        ddp = self.module
        with ddp.no_sync() if isinstance(ddp, DistributedDataParallel) and not last else nullcontext():
            loss = ddp(batch)
            (loss * (scale * self.loss_scale)).backward()
        return loss.detach()

    def step(self, learning_rate: float) -> float:
        gradients = [p.grad for p in parameters_of(self.optimizer) if p.grad is not None]
        norm = torch.nn.utils.get_total_norm(gradients).item()
        return clip_and_update(self, gradients, norm, learning_rate, self.options.max_grad_norm)

    def gather(self, parameter: Tensor) -> Tensor:
        return parameter
