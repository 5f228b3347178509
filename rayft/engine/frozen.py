"""A model that is only evaluated. It has no optimizer, so sharding means its weights, which FSDP does."""

from __future__ import annotations

import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

from rayft.engine.base import EngineOptions
from rayft.model.loss import LossModel
from rayft.model.placing import placed_pieces


def place_frozen(model: LossModel, options: EngineOptions, sharded: bool) -> None:
    model.autocast = options.half
    model.requires_grad_(False).eval()
    offload = CPUOffloadPolicy(pin_memory=model.device.type != "cpu") if options.offload else OffloadPolicy()
    mesh = init_device_mesh(model.device.type, (dist.get_world_size(),)) if sharded else None
    for piece in placed_pieces(model, options.dtype, options.dtype, options.quantized):
        if sharded:
            fully_shard(piece, mesh=mesh, offload_policy=offload)
