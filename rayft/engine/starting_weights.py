"""The model as training found it, from a copy of only the weights that are trained."""

from __future__ import annotations

import torch
from torch import Tensor

from rayft.data.steps import MicroBatch
from rayft.engine.base import Engine

# Small weights are swapped together, up to this many values. One by one, LoRA's would take thousands of kernels.
_BUCKET_VALUES = 2**22


class StartingWeights:
    """Made before a checkpoint is restored. Each rank copies its own parts, so they are sharded like the policy."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        # For each bucket: the starting values, or during `score` the trained ones.
        self._other_values = [_read(bucket) for bucket in _in_buckets(engine.local_weights())]

    def score(self, batches: list[MicroBatch]) -> list[Tensor]:
        """As `Engine.score`."""
        self._swap()
        logprobs = self._engine.score(batches)
        self._swap()
        return logprobs

    def _swap(self) -> None:
        """In place, since engines and optimizers hold views of the weights."""
        for index, bucket in enumerate(_in_buckets(self._engine.local_weights())):
            current = _read(bucket)
            _write(bucket, self._other_values[index])
            self._other_values[index] = current


def _in_buckets(weights: list[Tensor]) -> list[list[Tensor]]:
    """Weights share a bucket only if they are contiguous and have one dtype. A rank's empty parts are left out."""
    buckets: list[list[Tensor]] = []
    room = 0
    for weight in weights:
        if not weight.numel():
            continue
        if not weight.is_contiguous():
            buckets.append([weight])
            room = 0
        elif weight.numel() <= room and weight.dtype == buckets[-1][0].dtype:
            buckets[-1].append(weight)
            room -= weight.numel()
        else:
            buckets.append([weight])
            room = _BUCKET_VALUES - weight.numel()
    return buckets


def _read(bucket: list[Tensor]) -> Tensor:
    return torch.cat([weight.flatten() for weight in bucket])


def _write(bucket: list[Tensor], values: Tensor) -> None:
    if len(bucket) == 1:
        bucket[0].copy_(values.view_as(bucket[0]))
        return
    sizes = [weight.numel() for weight in bucket]
    # One kernel on a GPU. FSDP unpacks the weights that it has gathered in the same way.
    torch.split_with_sizes_copy(values, sizes, out=[weight.view(-1) for weight in bucket])
