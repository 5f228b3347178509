"""FSDP2: weights, gradients and optimizer state are sharded layer by layer, over all ranks or within groups."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from rayft.data.steps import MicroBatch
from rayft.engine.base import EngineOptions, Sums, as_sums
from rayft.engine.torch_engine import TorchEngine
from rayft.model.groups import sharding_mesh
from rayft.model.materialize import materialize
from rayft.model.packed_model import PackedModel


def offload_policy(options: EngineOptions, device: torch.device) -> OffloadPolicy:
    return CPUOffloadPolicy(pin_memory=device.type != "cpu") if options.offload else OffloadPolicy()


def _local_shard(tensor: Tensor) -> Tensor:
    assert isinstance(tensor, DTensor)
    return tensor.to_local()


class FsdpEngine(TorchEngine):
    def __init__(self, model: PackedModel, options: EngineOptions) -> None:
        super().__init__(model, options)
        self.device = model.device
        # FSDP's own mixed precision would cast adapters too, so those compute under autocast.
        model.autocast = None if options.full_finetuning else options.half_dtype
        precision = MixedPrecisionPolicy(
            param_dtype=options.half_dtype if options.full_finetuning else None,
            reduce_dtype=torch.float32,
            cast_forward_inputs=False,
        )
        offload = offload_policy(options, model.device)
        mesh = sharding_mesh(model.device, options.shard_size)
        self.shard_group = mesh.get_group(mesh.ndim - 1)
        # The embeddings and the loss head may share a weight, so they stay together in the root, which comes last.
        for module in materialize(model, options.dtype, torch.float32, options.quant_bits):
            self.root = fully_shard(module, mesh=mesh, mp_policy=precision, offload_policy=offload)
        self.build_optimizer()

    def forward_backward(self, batch: MicroBatch, scale: float, is_last: bool) -> Sums:
        # Replicas all-reduce once in a step. Until then their sums stay on the device, which offload cannot afford.
        self.root.set_requires_all_reduce(is_last or self.options.offload)
        loss, metrics = self.module(batch, self.options.loss_function)
        (loss * (scale * self.loss_scale)).backward()
        return as_sums(loss, metrics)

    def optimizer_step(self, learning_rate: float) -> float:
        gradients = [_local_shard(parameter.grad) for parameter in self.trained if parameter.grad is not None]
        # Offloaded shards are on the host, where the devices' backend cannot reach them.
        squared_norm = torch.nn.utils.get_total_norm(gradients).square().to(self.device)
        dist.all_reduce(squared_norm, group=self.shard_group)
        return self.clip_and_update(gradients, squared_norm.sqrt().item(), learning_rate)

    def forward_only(self, batch: MicroBatch | None, function: Callable[..., Any]) -> Any:
        result = super().forward_only(batch, function)
        # The root stays gathered until a backward pass, and none follows.
        self.root.reshard()
        return result

    def local_weights(self) -> list[Tensor]:
        return [_local_shard(parameter.detach()) for parameter in self.trained]

    def gather(self, parameter: Tensor) -> Tensor:
        assert isinstance(parameter, DTensor)
        on_device = DTensor.from_local(
            _local_shard(parameter.detach()).to(self.device),
            parameter.device_mesh,
            parameter.placements,
            shape=parameter.shape,
            stride=parameter.stride(),
        )
        return on_device.full_tensor()

    def scatter(self, target: Tensor, whole: Tensor) -> None:
        assert isinstance(target, DTensor)
        sharded = distribute_tensor(whole, target.device_mesh, target.placements, src_data_rank=None)
        _local_shard(target).copy_(sharded.to_local())
