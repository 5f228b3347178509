"""Runs the two halves of a step side by side, each on half of the CPU's threads.

Threads that share an operation wait for each other after it, and for Python before the next. Two lanes do neither.
"""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor, wait

import torch
from torch import Tensor, nn

from rayft.data.examples import MicroBatch
from rayft.model.threads import limited_threads


def threads_divide_evenly() -> bool:
    return torch.get_num_threads() % 2 == 0


class Lanes:
    """Only for a model whose forward pass changes no state and draws no random numbers."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._trained = model, [p for p in model.parameters() if p.requires_grad]
        # The thread lasts, so that it finds the memory of its last step again.
        self._second = ThreadPoolExecutor(1)

    def accumulate(self, batches: list[MicroBatch], scale: float) -> Tensor:
        """Each lane keeps a sum of its own, so the result does not depend on which is faster."""
        first, second = ([batch for batch in batches if batch.lane == lane] for lane in (0, 1))
        with limited_threads(threads := max(1, torch.get_num_threads() // 2)):
            beside = self._second.submit(self._run, second, scale, threads)
            try:
                loss, gradients = self._run(first, scale, threads)
            finally:
                wait([beside])
        other_loss, other_gradients = beside.result()
        for parameter, gradient in [*gradients.items(), *other_gradients.items()]:
            parameter.grad = gradient if parameter.grad is None else parameter.grad + gradient
        return loss + other_loss

    def _run(self, batches: list[MicroBatch], scale: float, threads: int) -> tuple[Tensor, dict[nn.Parameter, Tensor]]:
        torch.set_num_threads(threads)  # Each thread has its own setting.
        total, sums = torch.zeros(()), dict[nn.Parameter, Tensor]()
        for batch in batches:
            loss = self._model(batch)
            gradients = torch.autograd.grad(loss * scale, self._trained, allow_unused=True)
            for parameter, gradient in zip(self._trained, gradients, strict=True):
                if gradient is not None:
                    sums[parameter] = sums[parameter] + gradient if parameter in sums else gradient.contiguous()
            total += loss.detach()
        return total, sums
