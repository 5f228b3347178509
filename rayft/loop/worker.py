"""One rank's whole work, from loading to export. It needs a process group, and no Ray."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from rayft.data.examples import Share
from rayft.engine import wrap
from rayft.engine.base import EngineOptions
from rayft.errors import InputError
from rayft.loop.events import Emit, Notice, Phase
from rayft.loop.schedule import Schedule
from rayft.loop.steps import run_steps
from rayft.model.attention import varlen_mismatch
from rayft.model.export import Exporter
from rayft.model.loading import load_model
from rayft.model.loss import LossModel, Route
from rayft.storage import join, staged_folder

if TYPE_CHECKING:
    from rayft.config import Config


@dataclass(frozen=True)
class Job:
    """What the driver worked out. `config` has every choice filled in."""

    config: Config
    route: Route
    tokenizer: Any
    stop_ids: list[int]


def work(job: Job, shares: Iterator[Share], device: torch.device, emit: Emit) -> None:
    config, rank = job.config, dist.get_rank()
    assert config.torch_dtype and config.learning_rate
    dtype = getattr(torch, config.torch_dtype)
    if device.type == "cuda" and dtype == torch.bfloat16 and not torch.cuda.is_bf16_supported(False):
        raise InputError(f"The {torch.cuda.get_device_name(device)} has no bfloat16. Use --torch_dtype float32.")

    emit(Phase("loading the model"))
    lm = load_model(config, job.route)
    exporter = Exporter(lm, dtype, writes=rank == 0)
    varlen = job.route.flat and _agree_on_varlen(lm.config.get_text_config(), device, dtype, emit)
    mixed = config.train_type == "full" and dtype != torch.float32
    options = EngineOptions(dtype if mixed else None, config.weight_decay, config.max_grad_norm)
    engine = wrap(LossModel(lm, job.route, device, varlen), config.strategy, options)
    schedule = Schedule(config.learning_rate, config.lr_scheduler_type, config.warmup_ratio, config.warmup_steps)
    torch.manual_seed(config.seed + rank)  # Each rank draws its own dropout.

    emit(Phase("training"))
    run_steps(engine, shares, schedule, device, emit)

    emit(Phase("saving the model"))
    weights = exporter.collect(engine.gather)
    if exporter.writes:
        with staged_folder(join(config.output_dir, "model")) as folder:
            exporter.write(weights, folder, job.tokenizer, job.stop_ids)


def _agree_on_varlen(model_config: Any, device: torch.device, dtype: torch.dtype, emit: Emit) -> bool:
    """Whether the variable-length kernel passes its check on every rank."""
    if device.type != "cuda" or dtype == torch.float32:
        return False
    head_size = getattr(model_config, "head_dim", None) or model_config.hidden_size // model_config.num_attention_heads
    problem = varlen_mismatch(device, dtype, head_size)
    failures = torch.tensor(int(problem is not None), device=device)
    dist.all_reduce(failures)
    if failures:
        emit(
            Notice(f"SDPA runs per example, not the variable-length kernel: {problem or 'it failed on another rank'}.")
        )
    return not failures
