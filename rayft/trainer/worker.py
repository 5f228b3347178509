"""One rank's whole job, from loading to export. It needs a process group, and no Ray."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from rayft import storage
from rayft.checkpoint.format import TrainerState
from rayft.checkpoint.reading import fetch_newest_checkpoint, trainable_shapes
from rayft.checkpoint.retention import remove_checkpoints_after
from rayft.checkpoint.writing import CheckpointWriter, storing
from rayft.data.batching import in_longer_run
from rayft.data.images.pixels import PixelSupply
from rayft.data.rejects import RowStats
from rayft.data.steps import Cursor, RankBatch
from rayft.engine import build_engine
from rayft.engine.base import EngineOptions, OptimizerOptions
from rayft.engine.frozen import FrozenModel
from rayft.engine.lanes import threads_divide_evenly
from rayft.engine.starting_weights import StartingWeights
from rayft.events import Emit, Notice, Phase, Running
from rayft.model.capabilities import ModelCapabilities
from rayft.model.dropout import noisy_routers
from rayft.model.loading import load_model
from rayft.model.noise import EmbeddingNoise
from rayft.model.packed_model import PackedModel
from rayft.model.sequence_parallel import SequenceParallelGroup
from rayft.model.tokens import make_room_for, unknown_stop_warning, untrained_token_warning
from rayft.plan.choice import partitioner_for
from rayft.plan.memory import SHARDS_WEIGHTS
from rayft.trainer.answering import measure_answers
from rayft.trainer.device_checks import (
    Attention,
    agree_on_attention,
    agree_on_strategy,
    check_precision,
    tune_allocator,
    warn_of_missing_kernels,
)
from rayft.trainer.dry_run import advising_on_memory, compile_and_check, memory_dry_run
from rayft.trainer.evaluator import Evaluator
from rayft.trainer.example_losses import LossRecorder
from rayft.trainer.final_model import make_exporter, save_final_model
from rayft.trainer.job import EvaluationJob, Job, TrainingJob, WorkerContext
from rayft.trainer.step_loss import StepLoss
from rayft.trainer.trainer import Trainer


def run_job(job: Job, context: WorkerContext) -> bool:
    """Returns whether the job is finished, as opposed to stopped by a command."""
    check_precision(context.device, job.dtype)
    tune_allocator(keep_freed_memory=context.device.type == "cpu" and job.config.strategy not in SHARDS_WEIGHTS)
    attention = agree_on_attention(job, context.device, context.emit)
    with advising_on_memory(job):
        if isinstance(job, TrainingJob):
            # For the rest of this process, since an upload may outlive the job.
            storage.add_fence(job.config.output_dir, job.check_lease)
            return _train(job, context, attention)
        assert isinstance(job, EvaluationJob)
        _evaluate(job, context, attention)
        return True


def _train(job: TrainingJob, context: WorkerContext, attention: Attention) -> bool:
    config = job.config
    emit = context.emit
    first_checkpoint = storage.on_this_node(config.resume_from_checkpoint)
    with fetch_newest_checkpoint(config.output_dir, first_checkpoint, emit) as checkpoint:
        state = checkpoint.index.state if checkpoint else TrainerState()
        if config.lr_restarts:
            state = replace(state, cursor=in_longer_run(state.cursor, config))
        rows_read = checkpoint.index.rows.training.as_stats() if checkpoint else RowStats()
        # First, so that the tokenizers start while the model loads.
        batches, pixels = _open_data(job, context, state.cursor, rows_read, attention)

        if dist.get_rank() == 0:
            # Later ones are incomplete or damaged. No rank can save before this one has joined its first step.
            with storing(config.output_dir):
                remove_checkpoints_after(config.output_dir, state.cursor.step)

        emit(Phase("loading the model"))
        lm = _load_trainable_model(job, emit)
        # Both need the parameters as they are before sharding.
        exporter = make_exporter(job, lm, emit)
        shapes = trainable_shapes(lm)

        strategy = agree_on_strategy(config.strategy, job.may_fall_back, context.device, emit)
        model = _packed_model(job, lm, job.outline.capabilities, attention, context.device, pixels)
        if config.neftune_noise_alpha:
            model.noise = EmbeddingNoise(alpha=config.neftune_noise_alpha, seed=config.seed)
        if config.traits.is_preference:
            model.keep_in_eval_mode(noisy_routers(lm))
        warn_of_missing_kernels(model, emit)
        loss = StepLoss(job, context.device)
        options = _engine_options(job, attention, loss)
        engine = build_engine(model, strategy, options)
        loss.policy = engine.score
        if job.other:
            _add_other_model(loss, job, options, strategy in SHARDS_WEIGHTS, attention, context, pixels)
        elif config.traits.needs == "reference":
            loss.reference = StartingWeights(engine).score
        if checkpoint:
            checkpoint.restore(engine, lm, shapes, context.device)

    compiled = config.compile and compile_and_check(engine, model, config, emit)
    emit(
        Running(
            strategy=strategy,
            attention=attention.name,
            compile=compiled,
            onednn=model.onednn,
            can_share_prefixes=attention.can_share_prefixes,
            two_lanes=engine.options.lanes is not None,
        )
    )
    if not job.accelerator.is_cpu:
        memory_dry_run(engine, model, loss, job, emit)

    writer = CheckpointWriter(engine, lm, shapes, config.output_dir, emit)
    measure = partial(measure_answers, job, context, model, engine.run_inside, strategy in SHARDS_WEIGHTS)
    trainer = Trainer(job, context, engine, loss, writer, state, model.noise, measure)
    finished = trainer.train(batches)
    if finished:
        save_final_model(job, engine, exporter, lm, trainer.state, emit)
    return finished


def _evaluate(job: EvaluationJob, context: WorkerContext, attention: Attention) -> None:
    batches, pixels = _open_data(job, context, Cursor(), RowStats(), attention)
    context.emit(Phase("loading the model"))
    lm = job.model.load(job.outline.capabilities.attention)
    if job.vocab_size:
        make_room_for(lm, [job.vocab_size - 1])
    model = _packed_model(job, lm, job.outline.capabilities, attention, context.device, pixels)
    loss = StepLoss(job, context.device)
    options = _engine_options(job, attention, loss)
    recorder = LossRecorder(loss, records=not model.sp_group or model.sp_group.rank == 0)
    if job.keeps_example_losses:
        options = replace(options, loss_function=recorder)
    is_sharded = job.config.strategy in SHARDS_WEIGHTS
    frozen = FrozenModel(model, options, sharded=is_sharded)
    loss.policy = frozen.score
    if job.other:
        _add_other_model(loss, job, options, is_sharded, attention, context, pixels)
    evaluator = Evaluator(job, loss, frozen.evaluate, context.emit)
    for batch in batches:
        evaluator.add(batch)
    if job.keeps_example_losses:
        context.emit(recorder.gather())
    measure = partial(measure_answers, job, context, model, frozen.run_inside, is_sharded)
    evaluator.finish(step=0, progress=1.0, measure_answers=measure)


def _open_data(
    job: Job, context: WorkerContext, cursor: Cursor, rows_read: RowStats, attention: Attention
) -> tuple[Iterator[RankBatch], PixelSupply | None]:
    batches = context.open_loader(cursor, rows_read, attention.can_share_prefixes)
    processor = job.outline.processor
    if not processor:
        return batches, None
    pixels = PixelSupply(processor)
    actors = context.open_image_actors(processor) if context.open_image_actors else None
    return pixels.beside(batches, actors), pixels


def _load_trainable_model(job: TrainingJob, emit: Emit) -> Any:
    lm = load_model(job.config, job.outline.capabilities, job.special_ids, job.plan.recomputed_layers)
    if dist.get_rank() == 0:
        for check in (unknown_stop_warning, untrained_token_warning):
            warning = check(lm, job.config, job.tokenizer, job.stop_ids)
            if warning:
                emit(Notice(warning))
    return lm


def _add_other_model(
    loss: StepLoss,
    job: Job,
    options: EngineOptions,
    sharded: bool,
    attention: Attention,
    context: WorkerContext,
    pixels: PixelSupply | None,
) -> None:
    assert job.other
    role = job.config.traits.needs
    context.emit(Phase(f"loading the {role}"))
    capabilities = job.other.outline.capabilities
    lm = job.other.model.load(capabilities.attention)
    make_room_for(lm, job.other.new_token_ids)
    model = _packed_model(job, lm, capabilities, attention, context.device, pixels)
    if role == "teacher":
        loss.teach = FrozenModel(model, replace(options, quant_bits=0), sharded).teach
    else:
        loss.reference = FrozenModel(model, options, sharded).score


def _packed_model(
    job: Job,
    lm: Any,
    capabilities: ModelCapabilities,
    attention: Attention,
    device: torch.device,
    pixels: PixelSupply | None,
) -> PackedModel:
    sp_size = job.config.sequence_parallel_size
    model = PackedModel(
        lm,
        capabilities=capabilities.with_adapters_of(lm),
        device=device,
        kernel=attention.kernel,
        sp_group=SequenceParallelGroup(sp_size) if sp_size > 1 else None,
        reports_routing=isinstance(job, TrainingJob) and job.config.router_aux_loss_coef > 0,
        pixels=pixels,
    )
    if device.type == "cpu" and job.dtype == torch.float32 and not job.config.quant_bits:
        model.choose_cpu_products()
    return model


def _engine_options(job: Job, attention: Attention, loss: StepLoss) -> EngineOptions:
    config = job.config
    plan = job.plan
    lanes = None
    if plan.two_lanes and threads_divide_evenly():
        partitioner = partitioner_for(config, plan, job.outline.shape, workers=1)
        lanes = replace(partitioner, share_prefixes=plan.share_prefixes and attention.can_share_prefixes)
    return EngineOptions(
        loss_function=loss,
        dtype=job.dtype,
        full_finetuning=config.train_type == "full",
        quant_bits=config.quant_bits,
        optimizer=OptimizerOptions(
            name=config.optim,
            betas=(config.adam_beta1, config.adam_beta2),
            epsilon=config.adam_epsilon,
            loraplus_lr_ratio=config.loraplus_lr_ratio if config.train_type == "lora" else 1.0,
        ),
        offload=config.offload,
        weight_decay=config.weight_decay,
        max_grad_norm=config.max_grad_norm,
        # An elastic run may have fewer workers than the plan, and then still shards over all of them.
        shard_size=None if plan.fsdp_shard_size == plan.num_workers else plan.fsdp_shard_size,
        lanes=lanes,
    )
