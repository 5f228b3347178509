"""One rank's whole work, from loading to export. It needs a process group, and no Ray."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from rayft.data.examples import Cursor, Share
from rayft.data.rejects import Account
from rayft.engine import wrap
from rayft.engine.base import EngineOptions
from rayft.errors import InputError
from rayft.loop.checkpoint import Checkpointer, fetched_checkpoint
from rayft.loop.checkpoint_format import RunState
from rayft.loop.events import Emit, Notice, Phase
from rayft.loop.steps import Loop
from rayft.model.attention import varlen_mismatch
from rayft.model.export import Exporter
from rayft.model.loading import load_model
from rayft.model.loss import LossModel, Route
from rayft.model.tokens import unknown_stop_warning, untrained_token_warning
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
    # The special tokens in the data, and the checkpoint that the run was told to start from.
    special_ids: list[int]
    checkpoint: str | None = None


def work(job: Job, open_feed: Callable[[Cursor, Account], Iterator[Share]], device: torch.device, emit: Emit) -> None:
    config, rank = job.config, dist.get_rank()
    assert config.torch_dtype
    dtype = getattr(torch, config.torch_dtype)
    if device.type == "cuda" and dtype == torch.bfloat16 and not torch.cuda.is_bf16_supported(False):
        raise InputError(f"The {torch.cuda.get_device_name(device)} has no bfloat16. Use --torch_dtype float32.")

    with fetched_checkpoint(config.output_dir, job.checkpoint, emit) as saved:
        state = saved.index.state if saved else RunState()
        # The tokenizers start while the model loads.
        shares = open_feed(state.cursor, saved.index.training if saved else Account())
        emit(Phase("loading the model"))
        lm = load_model(config, job.route, job.special_ids)
        for check in (unknown_stop_warning, untrained_token_warning) if rank == 0 else ():
            if warning := check(lm, config, job.tokenizer, job.stop_ids):
                emit(Notice(warning))
        exporter = Exporter(lm, dtype, writes=rank == 0)
        varlen = job.route.flat and _agree_on_varlen(lm.config.get_text_config(), device, dtype, emit)
        mixed = config.train_type == "full" and dtype != torch.float32
        options = EngineOptions(dtype if mixed else None, config.weight_decay, config.max_grad_norm)
        engine = wrap(LossModel(lm, job.route, device, varlen), config.strategy, options)
        checkpointer = Checkpointer(engine, lm, exporter.shapes, config.output_dir, device, emit)
        if saved:
            checkpointer.restore(saved)

    emit(Phase("training"))
    Loop(config, engine, checkpointer, state, device, emit).run(shares)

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
