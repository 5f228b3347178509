"""Process groups beside the default one. Left to itself, NCCL would give each of them only ten minutes."""

from __future__ import annotations

from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

# Long, because nodes may be hours apart in downloading a model. The supervisor notices a stall in training sooner.
COLLECTIVE_TIMEOUT = timedelta(hours=4)


def own_group(groups: torch.Tensor) -> dist.ProcessGroup:
    """Makes a group of each row of ranks, and returns this rank's. Every rank calls this."""
    group, _ = dist.new_subgroups_by_enumeration(groups.tolist(), timeout=COLLECTIVE_TIMEOUT)
    return group


def consecutive_ranks(size: int) -> torch.Tensor:
    """All ranks, in rows of `size`. Ray Train numbers the workers of a node consecutively."""
    return torch.arange(dist.get_world_size()).view(-1, size)


def sharding_mesh(device: torch.device, shard_size: int | None = None) -> DeviceMesh:
    """FSDP's mesh. Each `shard_size` ranks hold one copy of the model; by default, all ranks do."""
    if shard_size is None or shard_size == dist.get_world_size():
        return init_device_mesh(device.type, (dist.get_world_size(),))
    ranks = consecutive_ranks(shard_size)
    replicate_group = own_group(ranks.T)
    shard_group = own_group(ranks)
    return DeviceMesh.from_group(
        [replicate_group, shard_group], device.type, ranks, mesh_dim_names=("replicate", "shard")
    )
