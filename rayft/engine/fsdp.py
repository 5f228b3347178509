"""FSDP2: weights, gradients and optimizer state are sharded layer by layer."""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from rayft.data.examples import MicroBatch
from rayft.engine.base import Engine, EngineOptions, adamw, clip_and_update
from rayft.model.loss import LossModel


class FsdpEngine(Engine):
    def __init__(self, model: LossModel, options: EngineOptions) -> None:
        self.module, self.options = model, options
        mesh = init_device_mesh(model.device.type, (dist.get_world_size(),))
        policy = MixedPrecisionPolicy(options.compute_dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        for layer in model.layers():
            fully_shard(layer, mesh=mesh, mp_policy=policy)
        # The embeddings and the loss head may share a weight, so they stay together in the root.
        self.root = fully_shard(model, mesh=mesh, mp_policy=policy)
        self.optimizer = adamw(model, options)

    def backward(self, batch: MicroBatch, scale: float, last: bool) -> Tensor:
        loss = self.module(batch)
        (loss * scale).backward()
        return loss.detach()

    def step(self, learning_rate: float) -> float:
        return self.gather(clip_and_update(self.optimizer, learning_rate, self.options.max_grad_norm)).item()

    def gather(self, parameter: Tensor) -> Tensor:
        assert isinstance(parameter, DTensor)
        return parameter.full_tensor()

    def scatter(self, whole: Tensor, like: Tensor) -> Tensor:
        assert isinstance(like, DTensor)
        return distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None)

    def evaluate(self, batch: MicroBatch) -> Tensor:
        loss = super().evaluate(batch)
        # The root stays gathered until a backward pass, and none follows.
        self.root.reshard()
        return loss
