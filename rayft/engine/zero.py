"""DeepSpeed ZeRO: stage 1 shards the optimizer state, stage 2 also the gradients, stage 3 also the weights."""

from __future__ import annotations

import math
import os
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rayft.data.examples import MicroBatch
from rayft.engine.base import Engine, EngineOptions, adamw, set_learning_rate
from rayft.model.loss import LossModel

# Values per reduction. DeepSpeed's default allocates 2 GB, whatever is trained.
_MAX_BUCKET = 50_000_000


class ZeroEngine(Engine):
    def __init__(self, model: LossModel, options: EngineOptions, stage: int) -> None:
        # DeepSpeed picks its device from these, the first of them as it is imported.
        os.environ["DS_ACCELERATOR"] = model.device.type
        os.environ["LOCAL_RANK"] = str(model.device.index or 0)
        import deepspeed

        # It would compile this op on CPUs. Together with torch's own AdamW, that leaves nothing to build.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        deepspeed.init_distributed(dist.get_backend())
        self.optimizer = adamw(model, options)
        settings = _settings(stage, options, sum(p.numel() for p in model.parameters() if p.requires_grad))
        self.engine = deepspeed.initialize(model=model, optimizer=self.optimizer, config=settings)[0]
        self.module = self.engine

    def backward(self, batch: MicroBatch, scale: float, last: bool) -> Tensor:
        loss = self.engine(batch)
        self.engine.backward(loss * scale, scale_wrt_gas=False)
        return loss.detach()

    def step(self, learning_rate: float) -> float:
        set_learning_rate(self.optimizer, learning_rate)
        self.engine.step()
        norm = self.engine.get_global_grad_norm()
        # DeepSpeed skips a step whose gradients are not finite, and reports -1 or the step before's norm.
        return float(norm) if self.engine.was_step_applied() and norm >= 0 else math.nan

    def gather(self, parameter: Tensor) -> Tensor:
        import deepspeed

        if parameter.requires_grad:
            return deepspeed.utils.safe_get_full_fp32_param(parameter)
        with deepspeed.zero.GatheredParameters([parameter]):
            return parameter.clone()


def _settings(stage: int, options: EngineOptions, trained_values: int) -> dict[str, Any]:
    return {
        # The loop decides when a step ends, and how large it is.
        "train_micro_batch_size_per_gpu": 1,
        "managed_gradient_accumulation": False,
        "gradient_clipping": options.max_grad_norm,
        "bf16": {"enabled": options.compute_dtype == torch.bfloat16},
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": "fp32",
        # Its throughput timer would wait for the device in every micro-batch.
        "timers": {"throughput": {"enabled": False}},
        "zero_optimization": {
            "stage": stage,
            "overlap_comm": False,
            "reduce_bucket_size": min(trained_values, _MAX_BUCKET),
            "stage3_param_persistence_threshold": 0,
        },
    }
