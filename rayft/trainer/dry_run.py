"""Runs synthetic micro-batches before the first step, so that compiling and running out of memory happen then."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
import torch.distributed as dist

from rayft.config import ResolvedConfig
from rayft.data.examples import Example, Sequence
from rayft.data.rows import RowOutcomes
from rayft.data.steps import ComputedWork, Cursor, MicroBatch, RankBatch, StepInfo
from rayft.engine.base import Engine
from rayft.engine.collectives import first_problem
from rayft.errors import TrainingError, first_line
from rayft.events import Emit, Notice, Phase
from rayft.model.compiling import Compilation
from rayft.model.packed_model import PackedModel
from rayft.objectives import Supervised
from rayft.plan.memory import SHARDS_WEIGHTS
from rayft.trainer.job import Job
from rayft.trainer.step_loss import StepLoss

# The compiler tunes its kernels for the first length that it sees. On a CPU, a long one would only take long.
_CPU_TRIAL_TOKENS = 256
_SHORT_TRIAL_TOKENS = 7
# A teacher may have fewer rows of padding in its vocabulary, and every model has this many tokens.
_TRIAL_IDS = 256


def _synthetic_batch(model: PackedModel, tokens: int, max_length: int, sequences: int = 1) -> MicroBatch:
    """All of its tokens are labels. Each example has `sequences` equal ones, which share nothing."""
    vocab_size = min(_TRIAL_IDS, model.lm.config.get_text_config().vocab_size)
    input_ids = np.random.default_rng(0).integers(vocab_size, size=tokens // sequences, dtype=np.int32)
    examples = []
    for part in np.split(input_ids, range(max_length, len(input_ids), max_length)):
        # A sequence needs a label, since some objectives divide by their number.
        loss_mask = np.arange(len(part)) > 0
        if loss_mask.any():
            examples.append(Example(*[Sequence(input_ids=part, loss_mask=loss_mask)] * sequences))
    return MicroBatch.pack(examples)


def _largest_micro_batch(config: ResolvedConfig, padding_free: bool) -> int:
    largest_example = config.max_length * config.traits.sequences
    if padding_free:
        return max(largest_example, config.micro_batch_tokens)
    return largest_example


def memory_dry_run(engine: Engine, model: PackedModel, loss: StepLoss, job: Job, emit: Emit) -> None:
    """Runs the largest micro-batch that there can be, with a weight of zero."""
    emit(Phase("trying the largest micro-batch", can_stall=True))
    config = job.config
    tokens = _largest_micro_batch(config, job.outline.shape.padding_free)
    batch = _synthetic_batch(model, tokens, config.max_length, config.traits.sequences)
    info = StepInfo(after=Cursor(), examples=0, tokens=0, label_tokens=0, validation=False)
    step = RankBatch(info=info, micro_batches=[batch], outcomes=RowOutcomes(), computed=ComputedWork.of([batch]))
    loss.prepare(step, [batch])
    # Twice, because only the second meets the gradients of the one before.
    for _ in range(2):
        engine.forward_backward(batch, scale=0.0, is_last=False)


def compile_and_check(engine: Engine, model: PackedModel, config: ResolvedConfig, emit: Emit) -> bool:
    """Returns whether the model is compiled. If it differs from eager mode on any rank, it is on none."""
    emit(Phase("compiling the model"))
    tokens = _CPU_TRIAL_TOKENS
    if model.device.type != "cpu":
        tokens = max(tokens, _largest_micro_batch(config, padding_free=True) // config.sequence_parallel_size)
    # Odd, because the compiler would tie the length to any width of the model that happens to equal it.
    odd_tokens = tokens - 1 if tokens % 2 == 0 else tokens - 2
    lengths = [odd_tokens, _SHORT_TRIAL_TOKENS, tokens // 2]
    batches = [_synthetic_batch(model, length, config.max_length) for length in lengths]

    compilation = Compilation(model, engine.options.dtype)
    problem = first_problem(compilation.check(partial(engine.forward_only, function=Supervised().loss), batches))
    if problem:
        compilation.undo()
        emit(Notice(f"The model is not compiled, and runs in eager mode: {problem}"))
    return not problem


@contextmanager
def advising_on_memory(job: Job) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        cure = f"If no other program is using the device, try one of: {'; '.join(_memory_remedies(job))}."
        raise TrainingError(f"Worker {dist.get_rank()} ran out of memory: {first_line(error)}\n{cure}") from error


def _memory_remedies(job: Job) -> Iterator[str]:
    config = job.config
    if config.micro_batch_tokens > config.max_length:
        yield f"--micro_batch_tokens {max(config.max_length, config.micro_batch_tokens // 2)}"
    if job.plan.recomputed_layers < job.outline.shape.layers:
        yield "--gradient_checkpointing true"
    if config.strategy not in SHARDS_WEIGHTS and dist.get_world_size() > 1:
        yield "--strategy zero3 or fsdp"
    if config.sequence_parallel_size == 1 and dist.get_world_size() % 2 == 0:
        yield "--sequence_parallel_size 2"
    yield f"--max_length {config.max_length // 2}"
