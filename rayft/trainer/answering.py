"""Generates the answers of an evaluation on the workers, with the model as its engine holds it."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from rayft.engine.collectives import from_all_ranks
from rayft.events import Emit, Phase
from rayft.generate.method import open_generator
from rayft.generate.requests import Completion
from rayft.model.packed_model import PackedModel
from rayft.trainer.job import Generation, Job, Scoring, WorkerContext

_SECONDS_BETWEEN_EVENTS = 2

# Calls a function inside one forward pass of the wrapped model, without gradients.
RunInside = Callable[[Callable[[], None]], None]
MeasureAnswers = Callable[[], dict[str, Any]]


def measure_answers(
    job: Job, context: WorkerContext, model: PackedModel, run_inside: RunInside, is_sharded: bool
) -> dict[str, Any]:
    """Every rank calls this, and gets the metrics."""
    if not job.generation:
        return {}
    completions = _answer(job.generation, model, run_inside, is_sharded, context.emit)
    metrics = context.ask_driver(Scoring(completions=completions)) if dist.get_rank() == 0 else None
    return from_all_ranks(metrics)[0]


def _answer(
    generation: Generation, model: PackedModel, run_inside: RunInside, is_sharded: bool, emit: Emit
) -> list[Completion]:
    """Each rank takes its part, and gets all completions, in order."""
    requests = generation.requests[dist.get_rank() :: dist.get_world_size()]
    completions: list[Completion] = []
    emitted_at = 0.0

    def show_life() -> None:
        """A long evaluation is no stall."""
        nonlocal emitted_at
        if time.monotonic() - emitted_at > _SECONDS_BETWEEN_EVENTS:
            emitted_at = time.monotonic()
            done = len(completions) / max(1, len(requests))
            emit(Phase(f"generating answers for the metrics, {done:.0%} done", can_stall=True))

    in_lockstep = is_sharded and dist.get_world_size() > 1
    generator = open_generator(model, generation.options, in_lockstep, on_token=show_life)
    for request in requests:
        generator.add(request)

    def has_work() -> bool:
        if not in_lockstep:
            return generator.is_busy
        # Each forward pass of a sharded model needs all ranks.
        is_busy = torch.tensor(float(generator.is_busy), device=model.device)
        dist.all_reduce(is_busy, dist.ReduceOp.MAX)
        return bool(is_busy.item())

    def work() -> None:
        while has_work():
            completions.extend(generator.step())
            show_life()

    run_inside(work)
    # The other ranks may take much longer.
    emit(Phase("generating answers for the metrics"))
    gathered = [completion for own in from_all_ranks(completions) for completion in own]
    return sorted(gathered, key=lambda completion: completion.number)
