"""What the trainer needs from an engine."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from rayft.data.partition import Partitioner
from rayft.data.steps import ComputedWork, MicroBatch, RankBatch
from rayft.model.outputs import LossFunction, Outputs
from rayft.model.packed_model import PackedModel

MOMENTS = ("exp_avg", "exp_avg_sq")

# An objective's sums by name. One of them is "loss".
Sums = dict[str, Tensor]
# Gets all of a rank's micro-batches in a step, before the first is trained on.
Prepare = Callable[[list[MicroBatch]], None]


@dataclass(frozen=True, kw_only=True)
class OptimizerOptions:
    # A value of the setting optim.
    name: str = "adamw"
    betas: tuple[float, float] = (0.9, 0.999)
    epsilon: float = 1e-8
    loraplus_lr_ratio: float = 1.0


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    loss_function: LossFunction
    dtype: torch.dtype
    # Whether the model's own weights are trained. Adapters stay in fp32 on a base of any dtype.
    full_finetuning: bool = False
    quant_bits: int = 0
    offload: bool = False
    optimizer: OptimizerOptions = OptimizerOptions()
    weight_decay: float = 0.0
    max_grad_norm: float = 1.0
    # Under FSDP, the ranks that share one copy of the model. None is all of them.
    shard_size: int | None = None
    # For a lone CPU worker that may run two micro-batches at once: the partitioner that made its micro-batches.
    lanes: Partitioner | None = None

    @property
    def half_dtype(self) -> torch.dtype | None:
        return None if self.dtype == torch.float32 else self.dtype


class Engine(ABC):
    """Wraps a `PackedModel`. Gradients are averaged over ranks, in fp32. Every rank makes the same calls."""

    # Under fp16, gradients are this much larger from `backward` until `optimizer_step`.
    loss_scale = 1.0

    def __init__(self, model: PackedModel, options: EngineOptions) -> None:
        self.model = model
        self.options = options
        # What is called. An engine may put its wrapper around `model` here.
        self.module: nn.Module = model

    def accumulate(self, batch: RankBatch, scale: float, prepare: Prepare) -> tuple[Sums, ComputedWork]:
        """Adds the gradients of `scale` x the loss, for all of this rank's micro-batches in a step."""
        prepare(batch.micro_batches)
        last = batch.micro_batches[-1]
        sums = [self.forward_backward(micro, scale, is_last=micro is last) for micro in batch.micro_batches]
        return add_up(sums), batch.computed

    @abstractmethod
    def forward_backward(self, batch: MicroBatch, scale: float, is_last: bool) -> Sums:
        """Adds the gradients of `scale` x the loss. The sums that it returns are not scaled."""

    @abstractmethod
    def optimizer_step(self, learning_rate: float) -> float:
        """Clips, updates and clears the gradients. Returns their norm before clipping.

        If that is not finite, nothing is updated.
        """

    def evaluate(self, batch: MicroBatch) -> Sums:
        return as_sums(*self.forward_only(batch, self.options.loss_function))

    def score(self, batches: list[MicroBatch]) -> list[Tensor]:
        """The log-probability of each sequence in each micro-batch, without dropout."""
        with self._in_eval_mode():
            return self.score_each(batches)

    def score_each(self, batches: list[MicroBatch]) -> list[Tensor]:
        return [self.forward_only(batch, sequence_logprobs) for batch in batches]

    def run_inside(self, function: Callable[[], None]) -> None:
        """Calls it inside one forward pass without gradients, where it may run the model any number of times."""
        self.forward_only(None, function)

    def forward_only(self, batch: MicroBatch | None, function: Callable[..., Any]) -> Any:
        with torch.no_grad():
            return self.module(batch, function)

    @contextmanager
    def _in_eval_mode(self) -> Iterator[None]:
        # Not `module.training`, which DeepSpeed leaves true in either mode.
        was_training = self.model.training
        self.model.eval()
        yield
        self.model.train(was_training)

    @abstractmethod
    def local_weights(self) -> list[Tensor]:
        """This rank's parts of the trained weights. The next forward pass computes with what is written to them."""

    @abstractmethod
    def gather(self, parameter: Tensor) -> Tensor:
        """The whole master copy of a parameter."""

    @abstractmethod
    def get_state(self, parameter: Tensor) -> dict[str, Tensor]:
        """A trained parameter's whole "weight", and the parts of its optimizer state."""

    @abstractmethod
    def set_state(self, parameter: Tensor, state: dict[str, Tensor]) -> None:
        """The inverse of `get_state`."""


def sequence_logprobs(outputs: Outputs, _batch: MicroBatch) -> Tensor:
    return outputs.sequence_logprobs()


def as_sums(loss: Tensor, metrics: dict[str, Tensor]) -> Sums:
    return {name: value.detach() for name, value in {"loss": loss, **metrics}.items()}


def add_up(parts: list[Sums]) -> Sums:
    return {name: torch.stack([sums[name] for sums in parts]).sum() for name in parts[0]}
