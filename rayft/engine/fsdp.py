"""FSDP2: weights, gradients and optimizer state are sharded layer by layer, over all ranks or within groups."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from rayft.data.examples import MicroBatch
from rayft.engine.base import Engine, EngineOptions, adamw, clip_and_update, parameters_of, start_adam
from rayft.model.groups import sharding_mesh
from rayft.model.loss import LossModel
from rayft.model.placing import placed_pieces


def _local(tensor: Tensor) -> Tensor:
    assert isinstance(tensor, DTensor)
    return tensor.to_local()


class FsdpEngine(Engine):
    def __init__(self, model: LossModel, options: EngineOptions) -> None:
        self.module, self.options, self.device = model, options, model.device
        model.autocast = None if options.full else options.half
        mesh = sharding_mesh(model.device, options.shard_size)
        self.shard_group = mesh.get_group(mesh.ndim - 1)
        computing = options.half if options.full else None
        policy = MixedPrecisionPolicy(computing, reduce_dtype=torch.float32, cast_forward_inputs=False)
        offload = CPUOffloadPolicy(pin_memory=model.device.type != "cpu") if options.offload else OffloadPolicy()
        # The embeddings and the loss head may share a weight, so they stay together in the root, which comes last.
        for piece in placed_pieces(model, options.dtype, torch.float32, options.quantized):
            self.root = fully_shard(piece, mesh=mesh, mp_policy=policy, offload_policy=offload)
        self.optimizer = adamw(model, options)
        start_adam(self.optimizer, parameters_of(self.optimizer))

    def backward(self, batch: MicroBatch, scale: float, last: bool) -> Tensor:
        # Copies of the model meet once in a step. Their sums wait on the device, which offload cannot afford.
        self.root.set_requires_all_reduce(last or self.options.offload)
        loss = self.module(batch)
        (loss * (scale * self.loss_scale)).backward()
        return loss.detach()

    def step(self, learning_rate: float) -> float:
        # Offloaded shards are on the host, where the devices' backend cannot reach them.
        gradients = [_local(p.grad) for p in parameters_of(self.optimizer) if p.grad is not None]
        squares = torch.nn.utils.get_total_norm(gradients).square().to(self.device)
        dist.all_reduce(squares, group=self.shard_group)
        return clip_and_update(self, gradients, squares.sqrt().item(), learning_rate, self.options.max_grad_norm)

    def gather(self, parameter: Tensor) -> Tensor:
        assert isinstance(parameter, DTensor)
        layout: dict[str, Any] = {"shape": parameter.shape, "stride": parameter.stride()}
        shard = _local(parameter.detach()).to(self.device)
        return DTensor.from_local(shard, parameter.device_mesh, parameter.placements, **layout).full_tensor()

    def fill(self, target: Tensor, whole: Tensor) -> None:
        assert isinstance(target, DTensor)
        spread = distribute_tensor(whole, target.device_mesh, target.placements, src_data_rank=None)
        _local(target).copy_(spread.to_local())

    def evaluate(self, batch: MicroBatch) -> Tensor:
        loss = super().evaluate(batch)
        # The root stays gathered until a backward pass, and none follows.
        self.root.reshard()
        return loss
