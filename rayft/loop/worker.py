"""One rank's whole work, from loading to export. It needs a process group, and no Ray."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from rayft.data.examples import Cursor, Share
from rayft.data.rejects import Account
from rayft.engine import wrap
from rayft.engine.base import EngineOptions
from rayft.engine.frozen import place_frozen
from rayft.engine.lanes import threads_divide_evenly
from rayft.loop.checkpoint import Checkpointer, fetched_checkpoint, storing
from rayft.loop.checkpoint_format import INDEX_FILE, Index, RunState, checkpoint_folder, checkpoint_steps
from rayft.loop.device import agree_on_kernel, agree_on_sharing, agree_on_strategy, check_precision, tune_allocator
from rayft.loop.events import COMPILING, REHEARSING, TRAINING, Chosen, Emit, Notice, Order, Phase, Running
from rayft.loop.rehearsal import advising_on_memory, compile_and_check, rehearse
from rayft.loop.scores import Scores
from rayft.loop.steps import Loop
from rayft.loop.trained import Trained, checkpoint_weights
from rayft.model.exchange import Exchange
from rayft.model.export import Exporter
from rayft.model.loading import load_model
from rayft.model.loss import LossModel, Route
from rayft.model.tokens import unknown_stop_warning, untrained_token_warning
from rayft.plan.accelerators import CPU, Accelerator
from rayft.plan.choice import Plan, resolve
from rayft.plan.flops import Flops
from rayft.plan.memory import SHARDS_WEIGHTS
from rayft.plan.shape import Shape
from rayft.storage import exists, join, on_this_node, staged_folder

if TYPE_CHECKING:
    from rayft.config import Config

# How long the driver may take to complete a checkpoint whose files are all in place.
_INDEX_SECONDS = 120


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
    head_sizes: tuple[int, ...] = (64,)
    # With gradient checkpointing, how many layers have it. None is all of them.
    recomputed_layers: int | None = None
    # As in `EngineOptions`.
    shard_size: int | None = None
    flops: Flops | None = None
    # What to evaluate, in a job that trains nothing.
    evaluated: Trained | None = None

    @classmethod
    def of(cls, asked: Config, plan: Plan, route: Route, shape: Shape, card: Accelerator) -> Job:
        """All but what comes from the data."""
        # A device's peak is known only for 16 bits.
        peak = 0 if plan.torch_dtype == "float32" else card.teraflops * 1e12
        return cls(
            config=resolve(asked, plan),
            route=route,
            tokenizer=None,
            stop_ids=[],
            special_ids=[],
            checkpoint=asked.resume_from_checkpoint,
            accelerator=card,
            may_fall_back=asked.strategy == "auto",
            head_sizes=shape.head_sizes,
            recomputed_layers=plan.recomputed_layers if plan.recomputed_layers < shape.layers else None,
            shard_size=plan.fsdp_shard_size if plan.fsdp_shard_size != plan.num_workers else None,
            flops=Flops.of(shape, asked.train_type == "full", peak) if peak else None,
        )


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
    kernel = agree_on_kernel(attention, job.head_sizes, device, dtype, emit)
    can_share = config.share_prefixes and job.route.separable
    can_share = can_share and agree_on_sharing(kernel, job.head_sizes, device, dtype, emit)
    with advising_on_memory(
        config, recomputes_all=bool(config.gradient_checkpointing) and job.recomputed_layers is None
    ):
        if job.evaluated:
            _evaluate(job, job.evaluated, open_feed(Cursor(), Account(), can_share), kernel, device, emit)
            return True
        with fetched_checkpoint(config.output_dir, job.checkpoint and on_this_node(job.checkpoint), emit) as saved:
            state = saved.index.state if saved else RunState()
            # The tokenizers start while the model loads.
            shares = open_feed(state.cursor, saved.index.training if saved else Account(), can_share)
            emit(Phase("loading the model"))
            lm = load_model(config, job.route, job.special_ids, job.recomputed_layers)
            for check in (unknown_stop_warning, untrained_token_warning) if writes else ():
                if warning := check(lm, config, job.tokenizer, job.stop_ids):
                    emit(Notice(warning))
            exporter = Exporter(lm, dtype, writes)
            strategy = agree_on_strategy(config.strategy, job.may_fall_back, device, emit)
            model = _loss_model(job, lm, kernel, device)
            engine = wrap(model, strategy, _options(job))
            checkpointer = Checkpointer(engine, lm, exporter.shapes, config.output_dir, device, emit)
            if saved:
                checkpointer.restore(saved)
        compiled = False
        if config.compile:
            emit(Phase(COMPILING))
            compiled = compile_and_check(engine, model, config, emit)
        attention = kernel or ("sdpa" if job.route.flat else job.route.attention)
        emit(Running(strategy, attention, compiled, model.onednn, can_share, can_use_lanes=threads_divide_evenly()))
        if not job.accelerator.is_cpu:
            emit(Phase(REHEARSING))
            rehearse(engine, model, config)

        emit(Phase(TRAINING))
        has_bf16 = job.accelerator.bf16 or job.accelerator.is_cpu
        loop = Loop(config, engine, checkpointer, state, device, emit, job.flops, has_bf16)
        if not loop.run(shares, orders):
            return False

    emit(Phase("saving the model"))
    location = join(config.output_dir, "model")
    best = _best_weights(config, loop.state, lm, emit) if config.load_best_model_at_end and writes else {}
    with storing(location), staged_folder(location) if writes else nullcontext() as folder:
        # Gathering needs every rank, so rank 0 takes part even where it has a better value.
        exporter.save(lambda p: best.get(p, engine.gather(p)), folder, job.tokenizer, job.stop_ids)
    return True


def _best_weights(config: Config, state: RunState, lm: Any, emit: Emit) -> dict[torch.Tensor, torch.Tensor]:
    if state.best_step in (None, state.cursor.step):
        return {}
    if state.best_step not in checkpoint_steps(config.output_dir, complete=False):
        emit(Notice(f"The best step, {state.best_step}, has no checkpoint here, so the result is the last step's."))
        return {}
    location, deadline = checkpoint_folder(config.output_dir, state.best_step), time.monotonic() + _INDEX_SECONDS
    while not exists(join(location, INDEX_FILE)) and time.monotonic() < deadline:
        time.sleep(0.2)
    with storing(location):
        weights = checkpoint_weights(location, Index.read(location))
    emit(Chosen(state.best_step))
    return {lm.get_parameter(name): weight for name, weight in weights.items()}


def _evaluate(
    job: Job, trained: Trained, shares: Iterator[Share], kernel: str | None, device: torch.device, emit: Emit
) -> None:
    emit(Phase("loading the model"))
    lm = trained.load(job.route.attention)
    model = _loss_model(replace(job, route=job.route.given(lm)), lm, kernel, device)
    place_frozen(model, _options(job), sharded=job.config.strategy in SHARDS_WEIGHTS)
    scores = Scores(partial(model, scoring=True), emit)
    with torch.no_grad():
        for share in shares:
            scores.add(share)
    scores.finish(step=0, progress=1.0)


def _loss_model(job: Job, lm: Any, kernel: str | None, device: torch.device) -> LossModel:
    split = job.config.sequence_parallel_size or 1
    model = LossModel(lm, job.route, device, kernel, Exchange(split) if split > 1 else None)
    if device.type == "cpu" and job.config.torch_dtype == "float32" and not job.config.quant_bits:
        model.choose_cpu_products()
    return model


def _options(job: Job) -> EngineOptions:
    config = job.config
    return EngineOptions(
        dtype=getattr(torch, str(config.torch_dtype)),
        full=config.train_type == "full",
        quantized=bool(config.quant_bits),
        offload=bool(config.offload),
        weight_decay=config.weight_decay,
        max_grad_norm=config.max_grad_norm,
        shard_size=job.shard_size,
    )
