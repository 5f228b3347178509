"""DeepSpeed ZeRO: stage 1 shards the optimizer state, stage 2 also the gradients, stage 3 also the weights."""

from __future__ import annotations

import math
import os
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from rayft.data.steps import MicroBatch
from rayft.engine.base import MOMENTS, Engine, EngineOptions, Sums, as_sums
from rayft.engine.optimizer import allocate_state, build_adamw, parameters_of, set_learning_rate
from rayft.engine.zero_images import gathering_towers_once
from rayft.engine.zero_leaves import gather_as_wholes
from rayft.model.groups import COLLECTIVE_TIMEOUT
from rayft.model.materialize import materialize
from rayft.model.packed_model import PackedModel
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
        cpu.is_fp16_supported = lambda: True
        cpu.is_bf16_supported = lambda: True
    return deepspeed


class ZeroEngine(Engine):
    def __init__(self, model: PackedModel, options: EngineOptions, stage: int) -> None:
        super().__init__(model, options)
        self.stage = stage
        self.deepspeed = import_deepspeed(model.device)
        self.deepspeed.init_distributed(dist.get_backend())
        # DeepSpeed's own mixed precision would cast adapters too, so those compute under autocast.
        model.autocast = None if options.full_finetuning else options.half_dtype
        trainable_dtype = options.dtype if options.full_finetuning else torch.float32
        # DeepSpeed makes its masters from the 16-bit copy, which has lost the last bits of an fp32 file.
        precise_weights = {
            parameter: parameter.data
            for parameter in model.parameters()
            if parameter.requires_grad and parameter.dtype.itemsize > trainable_dtype.itemsize
        }

        ds_config = _deepspeed_config(stage, options, model)
        if stage == 3:
            gather_as_wholes(model, self.deepspeed)
        for module in materialize(model, options.dtype, trainable_dtype, options.quant_bits, copy=stage == 3):
            if stage == 3:
                self.deepspeed.zero.Init(module=module, config_dict_or_path=ds_config)
        self.optimizer = build_adamw(model, options)
        # DeepSpeed makes and uses a group with the backend's short timeout, so the slowest loader is waited for here.
        dist.barrier()
        with gathering_towers_once(model, self.deepspeed) if stage == 3 else nullcontext():
            self.ds_engine = self.deepspeed.initialize(model=model, optimizer=self.optimizer, config=ds_config)[0]
        self.ds_engine.data_parallel_group.set_timeout(COLLECTIVE_TIMEOUT)
        self.module = self.ds_engine

        # Adam works on DeepSpeed's flat partitions. Stages 1 and 2 map each parameter to its place in their state.
        if stage == 3:
            allocate_state(self.optimizer, self.ds_engine.optimizer.fp32_partitioned_groups_flat)
        else:
            allocate_state(self.optimizer, parameters_of(self.optimizer))
            self.ds_engine.optimizer._relink_hp_params_optimizer_state()
        for parameter, weight in precise_weights.items():
            self._set_weight(parameter, weight.to(model.device))

    def forward_backward(self, batch: MicroBatch, scale: float, is_last: bool) -> Sums:
        if self.options.dtype == torch.float16:
            self.ds_engine.optimizer.override_loss_scale(self.loss_scale)
        loss, metrics = self.ds_engine(batch, self.options.loss_function)
        self.ds_engine.backward(loss * scale, scale_wrt_gas=False)
        return as_sums(loss, metrics)

    def optimizer_step(self, learning_rate: float) -> float:
        set_learning_rate(self.optimizer, learning_rate)
        self.ds_engine.step()
        norm = self.ds_engine.get_global_grad_norm()
        # DeepSpeed skips a step whose gradients are not finite, and reports -1 or the step before's norm.
        return float(norm) if self.ds_engine.was_step_applied() and norm >= 0 else math.nan

    def local_weights(self) -> list[Tensor]:
        trained: list[Any] = [parameter for parameter in self.module.parameters() if parameter.requires_grad]
        if self.stage < 3:
            return [parameter.detach() for parameter in trained]
        # Weights that were gathered ahead would keep their values.
        self.ds_engine.empty_partition_cache()
        return [parameter.ds_tensor.detach() for parameter in trained]

    def gather(self, parameter: Tensor) -> Tensor:
        if parameter.requires_grad:
            return self.deepspeed.utils.safe_get_full_fp32_param(parameter)
        with self.deepspeed.zero.GatheredParameters([parameter]):
            return parameter.clone()

    def get_state(self, parameter: Tensor) -> dict[str, Tensor]:
        moments = {name: self.deepspeed.utils.safe_get_full_optimizer_state(parameter, name) for name in MOMENTS}
        # All partitions are at the same step.
        step = next(iter(self.optimizer.state.values()))["step"]
        return {"weight": self.gather(parameter), "step": step, **moments}

    def set_state(self, parameter: Any, state: dict[str, Tensor]) -> None:
        step = state["step"].item()
        for adam_state in self.optimizer.state.values():
            adam_state["step"].fill_(step)
        self._set_weight(parameter, state["weight"])
        for name in MOMENTS:
            if self.stage == 3:
                partition = _own_partition(state[name], parameter)
                self.deepspeed.utils.safe_set_local_optimizer_state(parameter, partition, name)
            else:
                self.deepspeed.utils.safe_set_full_optimizer_state(parameter, state[name], name)

    def _set_weight(self, parameter: Any, whole: Tensor) -> None:
        """Also the copy that computes, which would otherwise follow its master only after the next step."""
        if self.stage == 3:
            partition = _own_partition(whole, parameter)
            self.deepspeed.utils.safe_set_local_fp32_param(parameter, partition)
            parameter.ds_tensor.data.copy_(partition)
        else:
            self.deepspeed.utils.safe_set_full_fp32_param(parameter, whole)
            parameter.data.copy_(whole)


def _own_partition(whole: Tensor, parameter: Any) -> Tensor:
    """This rank's part under ZeRO-3, whose setters for whole tensors fail on sizes that the ranks do not divide."""
    size = parameter.ds_tensor.numel()
    start = dist.get_rank() * size
    partition = whole.flatten()[start : start + size]
    return F.pad(partition, (0, size - len(partition)))


def _deepspeed_config(stage: int, options: EngineOptions, model: PackedModel) -> dict[str, Any]:
    num_params = sum(parameter.numel() for parameter in model.parameters())
    trainable_params = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    zero: dict[str, Any] = {
        "stage": stage,
        "overlap_comm": False,
        "reduce_bucket_size": min(trainable_params, MAX_BUCKET),
        "allgather_bucket_size": MAX_BUCKET,
        # By default it gathers up to a billion values ahead, and keeps them.
        "stage3_max_reuse_distance": 0,
        "stage3_max_live_parameters": gathered_ahead(num_params),
        "stage3_prefetch_bucket_size": gathered_ahead(num_params) // 2,
        "stage3_param_persistence_threshold": 0,
    }
    if options.offload:
        host = {"device": "cpu", "pin_memory": model.device.type != "cpu"}
        zero["offload_optimizer"] = host
        if stage == 3:
            zero["offload_param"] = host

    compute_dtype = options.dtype if options.full_finetuning else None
    return {
        # The trainer decides when a step ends, and how large it is.
        "train_micro_batch_size_per_gpu": 1,
        "managed_gradient_accumulation": False,
        "gradient_clipping": options.max_grad_norm,
        "bf16": {"enabled": compute_dtype == torch.bfloat16},
        # The trainer sets the loss scale.
        "fp16": {"enabled": compute_dtype == torch.float16, "loss_scale": 1.0},
        "zero_force_ds_cpu_optimizer": False,
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": "fp32",
        # Its throughput timer would wait for the device in every micro-batch.
        "timers": {"throughput": {"enabled": False}},
        "zero_optimization": zero,
    }
