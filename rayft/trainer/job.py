"""What the driver hands to the workers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from rayft.checkpoint.trained import TrainedModel
from rayft.config import ResolvedConfig
from rayft.data.images.pixels import ProcessAhead
from rayft.data.images.processor import ProcessorSpec
from rayft.data.rejects import RowStats
from rayft.data.steps import Cursor, RankBatch
from rayft.events import Asking, Command, Emit
from rayft.generate.requests import Completion, GenerationOptions, Request
from rayft.model.outline import ModelOutline
from rayft.objectives import Objective
from rayft.plan.accelerators import Accelerator
from rayft.plan.choice import Plan


@dataclass(frozen=True, kw_only=True)
class Generation:
    """What each evaluation generates, for its metrics."""

    requests: list[Request]
    options: GenerationOptions


@dataclass(kw_only=True)
class Scoring(Asking):
    """Asks for the metrics of these answers, as keys of the evaluation's line."""

    completions: list[Completion]


@dataclass(frozen=True, kw_only=True)
class OtherModel:
    """A teacher, or a reference that has weights of its own."""

    model: TrainedModel
    outline: ModelOutline
    # It gets rows for these, if it lacks them.
    new_token_ids: list[int]


@dataclass(frozen=True, kw_only=True)
class Job:
    config: ResolvedConfig
    plan: Plan
    outline: ModelOutline
    accelerator: Accelerator
    objective: Objective
    other: OtherModel | None = None
    generation: Generation | None = None

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.config.torch_dtype)


@dataclass(frozen=True, kw_only=True)
class TrainingJob(Job):
    tokenizer: Any
    stop_ids: list[int]
    # The special tokens in the data.
    special_ids: list[int]
    # Whether the planner chose the strategy, so that another may take its place.
    may_fall_back: bool
    # Raises once the run may no longer write to output_dir. The driver sets it when it has the lease.
    check_lease: Callable[[], None] | None = None
    has_callback: bool = False
    # Those in model/, which the result replaces.
    earlier_model_files: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class EvaluationJob(Job):
    """One pass over the data. It writes nothing."""

    model: TrainedModel
    keeps_example_losses: bool = False
    # A base model gets rows for the tokens that training added.
    vocab_size: int = 0


@dataclass(frozen=True, kw_only=True)
class WorkerContext:
    """A worker's device, and its connections to the data and to the driver."""

    device: torch.device
    # From where to start, the rows read before that, and whether the devices can share prefixes.
    open_loader: Callable[[Cursor, RowStats, bool], Iterator[RankBatch]]
    emit: Emit
    next_command: Callable[[], Command]
    # Sends the event, and waits for the answer. Only for rank 0.
    ask_driver: Callable[[Asking], Any]
    # Starts what processes this rank's images. Without it, a thread of the worker does.
    open_image_actors: Callable[[ProcessorSpec], ProcessAhead] | None = None
