"""DeepSpeed ZeRO: stage 1 shards the optimizer state, stage 2 also the gradients, stage 3 also the weights."""

from __future__ import annotations

import math
import os
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rayft.data.examples import MicroBatch
from rayft.engine.base import MOMENTS, Engine, EngineOptions, adam_state, adamw, set_learning_rate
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
        self.module, self.stage, self._restoring = self.engine, stage, False

    def backward(self, batch: MicroBatch, scale: float, last: bool) -> Tensor:
        loss = self.engine(batch)
        self.engine.backward(loss * scale, scale_wrt_gas=False)
        return loss.detach()

    def step(self, learning_rate: float) -> float:
        set_learning_rate(self.optimizer, learning_rate)
        self.engine.step()
        if self.engine.global_steps == 1:
            self._link_adam()
        norm = self.engine.get_global_grad_norm()
        # DeepSpeed skips a step whose gradients are not finite, and reports -1 or the step before's norm.
        return float(norm) if self.engine.was_step_applied() and norm >= 0 else math.nan

    def gather(self, parameter: Tensor) -> Tensor:
        import deepspeed

        if parameter.requires_grad:
            return deepspeed.utils.safe_get_full_fp32_param(parameter)
        with deepspeed.zero.GatheredParameters([parameter]):
            return parameter.clone()

    def state(self, parameter: Tensor) -> dict[str, Tensor]:
        import deepspeed

        whole = {name: deepspeed.utils.safe_get_full_optimizer_state(parameter, name) for name in MOMENTS}
        return {"weight": self.gather(parameter), "step": next(iter(self.optimizer.state.values()))["step"], **whole}

    def restore(self, parameter: Any, state: dict[str, Tensor]) -> None:
        from deepspeed import utils

        if not self._restoring:
            self._start_adam(state["step"].item())
        setters = (utils.safe_set_full_fp32_param, utils.safe_set_full_optimizer_state)
        computing = parameter
        if self.stage == 3:
            # The setters for whole tensors fail on sizes that the ranks do not divide.
            setters = (utils.safe_set_local_fp32_param, utils.safe_set_local_optimizer_state)
            computing = parameter.ds_tensor
            state = {name: _partition(state[name], computing.numel()) for name in ("weight", *MOMENTS)}
        setters[0](parameter, state["weight"])
        # The copy that computes would otherwise follow its master only after the next step.
        computing.data.copy_(state["weight"])
        for name in MOMENTS:
            setters[1](parameter, state[name], name)

    def _start_adam(self, step: float) -> None:
        """Adam works on DeepSpeed's flat partitions, and has no state for them before its first step."""
        self._restoring, zero = True, self.engine.optimizer
        flat = [p for group in self.optimizer.param_groups for p in group["params"]]
        for partition in zero.fp32_partitioned_groups_flat if self.stage == 3 else flat:
            self.optimizer.state[partition] = adam_state(partition, step)
        self._link_adam()

    def _link_adam(self) -> None:
        """Stages 1 and 2 map parameters to Adam's state once, when only the first group has any."""
        if self.stage < 3:
            self.engine.optimizer._relink_hp_params_optimizer_state()


def _partition(whole: Tensor, size: int) -> Tensor:
    part = whole.flatten()[dist.get_rank() * size :][:size]
    return torch.nn.functional.pad(part, (0, size - len(part)))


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
