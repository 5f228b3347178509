"""DeepSpeed ZeRO: stage 1 shards the optimizer state, stage 2 also the gradients, stage 3 also the weights."""

from __future__ import annotations

import math
import os
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rayft.data.examples import MicroBatch
from rayft.engine.base import MOMENTS, Engine, EngineOptions, adamw, parameters_of, set_learning_rate, start_adam
from rayft.model.groups import COLLECTIVE_TIMEOUT
from rayft.model.loss import LossModel
from rayft.model.placing import placed_pieces
from rayft.plan.memory import MAX_BUCKET, gathered_ahead


def import_deepspeed(device: torch.device) -> Any:
    # DeepSpeed picks its device from these, the first of them as it is imported.
    os.environ["DS_ACCELERATOR"] = device.type
    os.environ["LOCAL_RANK"] = str(device.index or 0)
    import deepspeed

    # It would compile this op on CPUs. Together with torch's own AdamW, that leaves nothing to build.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    if device.type == "cpu":
        # It refuses 16 bits on CPUs that have no instructions for them, where torch computes them all the same.
        cpu = deepspeed.get_accelerator()
        cpu.is_fp16_supported = cpu.is_bf16_supported = lambda: True
    return deepspeed


class ZeroEngine(Engine):
    def __init__(self, model: LossModel, options: EngineOptions, stage: int) -> None:
        deepspeed = import_deepspeed(model.device)
        deepspeed.init_distributed(dist.get_backend())
        model.autocast = None if options.full else options.half
        self.fp16 = options.dtype == torch.float16
        settings = _settings(stage, options, model)
        trained_dtype = options.dtype if options.full else torch.float32
        # DeepSpeed makes its masters from the 16-bit copy, which has lost the last bits of an fp32 file.
        precise = {
            p: p.data for p in model.parameters() if p.requires_grad and p.dtype.itemsize > trained_dtype.itemsize
        }
        for piece in placed_pieces(model, options.dtype, trained_dtype, options.quantized, copy=stage == 3):
            if stage == 3:
                deepspeed.zero.Init(module=piece, config_dict_or_path=settings)
        self.optimizer = adamw(model, options)
        # DeepSpeed makes and uses a group with the backend's short timeout, so the slowest loader is waited for here.
        dist.barrier()
        self.engine = deepspeed.initialize(model=model, optimizer=self.optimizer, config=settings)[0]
        self.engine.data_parallel_group.set_timeout(COLLECTIVE_TIMEOUT)
        self.module, self.stage, zero = self.engine, stage, self.engine.optimizer
        # Adam works on DeepSpeed's flat partitions. Stages 1 and 2 map each parameter to its place in their state.
        start_adam(self.optimizer, zero.fp32_partitioned_groups_flat if stage == 3 else parameters_of(self.optimizer))
        if stage < 3:
            zero._relink_hp_params_optimizer_state()
        for parameter, weight in precise.items():
            self._set_weight(parameter, weight.to(model.device))

    def backward(self, batch: MicroBatch, scale: float, last: bool) -> Tensor:
        if self.fp16:
            self.engine.optimizer.override_loss_scale(self.loss_scale)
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

    def state(self, parameter: Tensor) -> dict[str, Tensor]:
        import deepspeed

        whole = {name: deepspeed.utils.safe_get_full_optimizer_state(parameter, name) for name in MOMENTS}
        return {"weight": self.gather(parameter), "step": next(iter(self.optimizer.state.values()))["step"], **whole}

    def restore(self, parameter: Any, state: dict[str, Tensor]) -> None:
        from deepspeed import utils

        step = state["step"].item()
        for moments in self.optimizer.state.values():
            moments["step"].fill_(step)
        self._set_weight(parameter, state["weight"])
        for name in MOMENTS:
            if self.stage == 3:
                utils.safe_set_local_optimizer_state(parameter, _partition(state[name], parameter), name)
            else:
                utils.safe_set_full_optimizer_state(parameter, state[name], name)

    def _set_weight(self, parameter: Any, whole: Tensor) -> None:
        """Also the copy that computes, which would otherwise follow its master only after the next step."""
        from deepspeed import utils

        if self.stage == 3:
            part = _partition(whole, parameter)
            utils.safe_set_local_fp32_param(parameter, part)
            parameter.ds_tensor.data.copy_(part)
        else:
            utils.safe_set_full_fp32_param(parameter, whole)
            parameter.data.copy_(whole)


def _partition(whole: Tensor, parameter: Any) -> Tensor:
    """This rank's part under ZeRO-3, whose setters for whole tensors fail on sizes that the ranks do not divide."""
    size = parameter.ds_tensor.numel()
    part = whole.flatten()[dist.get_rank() * size :][:size]
    return torch.nn.functional.pad(part, (0, size - len(part)))


def _settings(stage: int, options: EngineOptions, model: LossModel) -> dict[str, Any]:
    sizes = [(p.numel(), p.requires_grad) for p in model.parameters()]
    gathered = gathered_ahead(sum(size for size, _ in sizes))
    computing = options.dtype if options.full else None
    host = {"device": "cpu", "pin_memory": model.device.type != "cpu"}
    offloaded = ["offload_optimizer", "offload_param"][: 1 + (stage == 3)] if options.offload else []
    return {
        # The loop decides when a step ends, and how large it is.
        "train_micro_batch_size_per_gpu": 1,
        "managed_gradient_accumulation": False,
        "gradient_clipping": options.max_grad_norm,
        "bf16": {"enabled": computing == torch.bfloat16},
        # The loop sets the loss scale.
        "fp16": {"enabled": computing == torch.float16, "loss_scale": 1.0},
        "zero_force_ds_cpu_optimizer": False,
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": "fp32",
        # Its throughput timer would wait for the device in every micro-batch.
        "timers": {"throughput": {"enabled": False}},
        "zero_optimization": {
            "stage": stage,
            "overlap_comm": False,
            "reduce_bucket_size": min(sum(size for size, trained in sizes if trained), MAX_BUCKET),
            "allgather_bucket_size": MAX_BUCKET,
            # By default it gathers up to a billion values ahead, and keeps them.
            "stage3_max_reuse_distance": 0,
            "stage3_max_live_parameters": gathered,
            "stage3_prefetch_bucket_size": gathered // 2,
            **dict.fromkeys(offloaded, host),
            "stage3_param_persistence_threshold": 0,
        },
    }
