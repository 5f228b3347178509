"""The engine of a lone CPU worker. It runs the two halves of a step side by side, each on half of the threads.

Threads that share an operation wait for each other after it, and for Python before the next. Two lanes do neither.
"""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from functools import partial
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from rayft.data.partition import Partitioner
from rayft.data.steps import ComputedWork, MicroBatch, RankBatch
from rayft.engine.base import EngineOptions, Prepare, Sums, add_up, as_sums
from rayft.engine.ddp import DdpEngine
from rayft.model.packed_model import PackedModel
from rayft.model.threads import limited_threads

# How much more two lanes get done than one.
_SPEEDUP = 1.15

_Gradients = dict[Tensor, Tensor]
_Result = TypeVar("_Result")


def threads_divide_evenly() -> bool:
    return torch.get_num_threads() % 2 == 0


def split_into_lanes(micro_batches: list[MicroBatch], partitioner: Partitioner) -> list[list[MicroBatch]] | None:
    """Two lanes of half the memory each. None if they would be too uneven, or repeat too much of a prefix."""
    examples = [example for batch in micro_batches for example in batch.unpack()]
    halves = replace(partitioner, ranks=2, micro_batch_tokens=partitioner.micro_batch_tokens // 2)
    if max(example.tokens for example in examples) > halves.micro_batch_tokens:
        return None

    def cost(batches: list[MicroBatch]) -> float:
        return sum(sum(map(partitioner.cost, batch.lengths, batch.shared)) for batch in batches)

    lanes = halves.micro_batches(examples)
    slower_lane = max(cost(lane) for lane in lanes)
    return lanes if 2 * slower_lane < _SPEEDUP * cost(micro_batches) else None


class TwoLaneEngine(DdpEngine):
    """Only for a model whose forward pass changes no state and draws no random numbers."""

    def __init__(self, model: PackedModel, options: EngineOptions, partitioner: Partitioner) -> None:
        assert dist.get_world_size() == 1, "lanes leave out DDP's reduction"
        super().__init__(model, options)
        self._partitioner = partitioner
        # torch makes a weight's node in the autograd graph at its first use, and frees it after each pass. Two threads
        # that do so for one weight can crash the process. These references keep the nodes alive.
        self._gradient_edges = [torch.autograd.graph.get_gradient_edge(parameter) for parameter in self.trained]
        # The thread lasts, so that it finds the memory of its last step again.
        self._second_thread = ThreadPoolExecutor(1)

    def accumulate(self, batch: RankBatch, scale: float, prepare: Prepare) -> tuple[Sums, ComputedWork]:
        lanes = split_into_lanes(batch.micro_batches, self._partitioner)
        if lanes is None:
            return super().accumulate(batch, scale, prepare)

        prepare(lanes[0] + lanes[1])
        first, second = self._side_by_side(partial(self._run_lane, scale=scale), lanes)
        first_sums, first_gradients = first
        second_sums, second_gradients = second

        # They are added in a fixed order, so the result does not depend on which lane was faster.
        for parameter, gradient in [*first_gradients.items(), *second_gradients.items()]:
            parameter.grad = gradient if parameter.grad is None else parameter.grad + gradient
        return add_up(first_sums + second_sums), ComputedWork.of(lanes[0] + lanes[1])

    def score_each(self, batches: list[MicroBatch]) -> list[Tensor]:
        tokens = [ComputedWork.of([batch]).tokens for batch in batches]
        middle = min(range(len(batches) + 1), key=lambda count: max(sum(tokens[:count]), sum(tokens[count:])))
        if 2 * max(sum(tokens[:middle]), sum(tokens[middle:])) >= _SPEEDUP * sum(tokens):
            return super().score_each(batches)
        first, second = self._side_by_side(super().score_each, [batches[:middle], batches[middle:]])
        return first + second

    def _side_by_side(
        self, run: Callable[[list[MicroBatch]], _Result], lanes: list[list[MicroBatch]]
    ) -> tuple[_Result, _Result]:
        threads = max(1, torch.get_num_threads() // 2)

        def run_second_lane() -> _Result:
            torch.set_num_threads(threads)  # Each thread has its own setting.
            return run(lanes[1])

        with limited_threads(threads):
            second_lane = self._second_thread.submit(run_second_lane)
            try:
                first_result = run(lanes[0])
            finally:
                wait([second_lane])
        return first_result, second_lane.result()

    def _run_lane(self, batches: list[MicroBatch], scale: float) -> tuple[list[Sums], _Gradients]:
        sums = []
        totals: _Gradients = {}
        for batch in batches:
            loss, metrics = self.module(batch, self.options.loss_function)
            gradients = torch.autograd.grad(loss * (scale * self.loss_scale), self.trained, allow_unused=True)
            for parameter, gradient in zip(self.trained, gradients, strict=True):
                if gradient is not None:
                    totals[parameter] = totals[parameter] + gradient if parameter in totals else gradient.contiguous()
            sums.append(as_sums(loss, metrics))
        return sums, totals
