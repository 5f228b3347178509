"""Runs made-up micro-batches before the first step, so that compiling and running out of memory happen then."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.distributed as dist

from rayft.data.examples import Example, MicroBatch
from rayft.engine.base import Engine
from rayft.errors import TrainingError, first_line
from rayft.loop.events import Emit, Notice
from rayft.loop.ranks import first_problem
from rayft.model.compiling import Compilation
from rayft.model.loss import LossModel
from rayft.plan.memory import SHARDS_WEIGHTS

if TYPE_CHECKING:
    from rayft.config import Config

# The compiler tunes its kernels for the first length that it sees. On a CPU, a long one would only take long.
_CPU_TRIAL_TOKENS = 256
_SHORT_TRIAL_TOKENS = 7


def _made_up_batch(model: LossModel, tokens: int, max_length: int) -> MicroBatch:
    """All of its tokens are labels."""
    vocabulary = model.lm.config.get_text_config().vocab_size
    ids = np.random.default_rng(0).integers(vocabulary, size=tokens, dtype=np.int32)
    parts = np.split(ids, range(max_length, tokens, max_length))
    return MicroBatch.join([Example(part, np.arange(len(part)) > 0) for part in parts])


def _most_tokens(model: LossModel, config: Config) -> int:
    assert config.max_length and config.micro_batch_tokens
    return max(config.max_length, config.micro_batch_tokens if model.route.flat else 0)


def rehearse(engine: Engine, model: LossModel, config: Config) -> None:
    """Runs the largest micro-batch that there can be, with a weight of zero."""
    assert config.max_length
    batch = _made_up_batch(model, _most_tokens(model, config), config.max_length)
    # Twice, because only the second meets the gradients of the one before.
    for _ in range(2):
        engine.backward(batch, 0.0, last=False)


def compile_and_check(engine: Engine, model: LossModel, config: Config, emit: Emit) -> bool:
    """Returns whether the model is compiled. If it differs from eager mode on any rank, it is on none."""
    assert config.max_length
    most = _most_tokens(model, config) // (config.sequence_parallel_size or 1)
    most = _CPU_TRIAL_TOKENS if model.device.type == "cpu" else max(most, _CPU_TRIAL_TOKENS)
    # Odd, because the compiler would tie the length to any width of the model that happens to equal it.
    lengths = [(most - 2) | 1, _SHORT_TRIAL_TOKENS, most // 2]
    batches = [_made_up_batch(model, length, config.max_length) for length in lengths]
    compilation = Compilation(model, getattr(torch, str(config.torch_dtype)))
    problem = first_problem(compilation.check(engine.evaluate, batches))
    if problem:
        compilation.undo()
        emit(Notice(f"The model is not compiled, and runs in eager mode: {problem}"))
    return not problem


@contextmanager
def advising_on_memory(config: Config, recomputes_all: bool) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        tokens = config.micro_batch_tokens or 0
        length = config.max_length or 0
        remedies = {
            f"--micro_batch_tokens {max(length, tokens // 2)}": tokens > length,
            "--gradient_checkpointing true": not recomputes_all,
            "--strategy zero3 or fsdp": config.strategy not in SHARDS_WEIGHTS and dist.get_world_size() > 1,
            "--sequence_parallel_size 2": config.sequence_parallel_size == 1 and dist.get_world_size() % 2 == 0,
            f"--max_length {length // 2}": True,
        }
        advice = "; ".join(remedy for remedy, helps in remedies.items() if helps)
        cure = f"If no other program is using the device, try one of: {advice}."
        raise TrainingError(f"Worker {dist.get_rank()} ran out of memory: {first_line(error)}\n{cure}") from error
