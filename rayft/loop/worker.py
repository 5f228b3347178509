"""One rank's whole work, from loading to export. It needs a process group, and no Ray."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from rayft.data.examples import Cursor, Share
from rayft.data.rejects import Account
from rayft.engine import wrap
from rayft.engine.base import Engine, EngineOptions
from rayft.loop.checkpoint import Checkpointer, fetched_checkpoint, storing
from rayft.loop.checkpoint_format import RunState
from rayft.loop.device import (
    advising_on_memory,
    agree_on_kernel,
    agree_on_sharing,
    agree_on_strategy,
    check_precision,
    rehearse,
    tune_allocator,
)
from rayft.loop.events import REHEARSING, TRAINING, Emit, Notice, Order, Phase
from rayft.loop.steps import Loop
from rayft.model.exchange import Exchange
from rayft.model.export import Exporter
from rayft.model.loading import load_model
from rayft.model.loss import LossModel, Route
from rayft.model.tokens import unknown_stop_warning, untrained_token_warning
from rayft.plan.accelerators import CPU, Accelerator
from rayft.plan.memory import SHARDS_WEIGHTS
from rayft.storage import join, on_this_node, staged_folder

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
    accelerator: Accelerator = CPU
    # Whether the planner chose the strategy.
    may_fall_back: bool = False
    head_size: int = 64


def work(
    job: Job,
    open_feed: Callable[[Cursor, Account, bool], Iterator[Share]],
    device: torch.device,
    emit: Emit,
    orders: Callable[[], Order],
) -> bool:
    """Returns whether the run is finished, as opposed to stopped by an order.

    `open_feed` is also told whether the devices can share prefixes.
    """
    config, writes = job.config, dist.get_rank() == 0
    dtype = getattr(torch, str(config.torch_dtype))
    check_precision(device, dtype)
    tune_allocator(keep=device.type == "cpu" and config.strategy not in SHARDS_WEIGHTS)
    attention = job.accelerator.attention if job.route.flat else "sdpa"
    kernel = agree_on_kernel(attention, job.head_size, device, dtype, emit)
    can_share = config.share_prefixes and job.route.separable
    can_share = can_share and agree_on_sharing(kernel, job.head_size, device, dtype, emit)
    with advising_on_memory(config):
        with fetched_checkpoint(config.output_dir, job.checkpoint and on_this_node(job.checkpoint), emit) as saved:
            state = saved.index.state if saved else RunState()
            # The tokenizers start while the model loads.
            shares = open_feed(state.cursor, saved.index.training if saved else Account(), can_share)
            emit(Phase("loading the model"))
            lm = load_model(config, job.route, job.special_ids)
            for check in (unknown_stop_warning, untrained_token_warning) if writes else ():
                if warning := check(lm, config, job.tokenizer, job.stop_ids):
                    emit(Notice(warning))
            exporter = Exporter(lm, dtype, writes)
            engine = _start_engine(job, lm, kernel, device, dtype, emit)
            checkpointer = Checkpointer(engine, lm, exporter.shapes, config.output_dir, device, emit)
            if saved:
                checkpointer.restore(saved)
        if not job.accelerator.is_cpu:
            emit(Phase(REHEARSING))
            rehearse(engine, config, job.route.flat, lm.config.get_text_config().vocab_size)

        emit(Phase(TRAINING))
        if not Loop(config, engine, checkpointer, state, device, emit).run(shares, orders):
            return False

    emit(Phase("saving the model"))
    location = join(config.output_dir, "model")
    with storing(location), staged_folder(location) if writes else nullcontext() as folder:
        exporter.save(engine.gather, folder, job.tokenizer, job.stop_ids)
    return True


def _start_engine(
    job: Job, lm: Any, kernel: str | None, device: torch.device, dtype: torch.dtype, emit: Emit
) -> Engine:
    config, split = job.config, job.config.sequence_parallel_size or 1
    strategy = agree_on_strategy(config.strategy, job.may_fall_back, device, emit)
    memory = (config.train_type == "full", bool(config.quant_bits), bool(config.offload))
    options = EngineOptions(dtype, *memory, config.weight_decay, config.max_grad_norm)
    return wrap(LossModel(lm, job.route, device, kernel, Exchange(split) if split > 1 else None), strategy, options)
