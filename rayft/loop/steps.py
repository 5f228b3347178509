"""The step loop."""

from __future__ import annotations

import math
import resource
import sys
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from rayft.data.examples import Share
from rayft.data.shuffle import derive_seed
from rayft.engine.base import Engine
from rayft.errors import InputError, TrainingError
from rayft.loop.checkpoint import Checkpointer
from rayft.loop.checkpoint_format import RunState
from rayft.loop.events import TRAINING, Emit, Metrics, Notice, Order, Phase
from rayft.loop.scaling import CURE
from rayft.loop.schedule import Schedule

if TYPE_CHECKING:
    from rayft.config import Config


class Loop:
    def __init__(
        self, config: Config, engine: Engine, saver: Checkpointer, state: RunState, device: torch.device, emit: Emit
    ) -> None:
        assert config.learning_rate
        self.config, self.engine, self.saver, self.device, self.emit = config, engine, saver, device, emit
        self.schedule = Schedule(
            config.learning_rate, config.lr_scheduler_type, config.warmup_ratio, config.warmup_steps, state.warmed_at
        )
        self.cursor, self.saved_step, self.saved_at = state.cursor, state.cursor.step, time.monotonic()
        self.fp16, self.scale, self.skipped = config.torch_dtype == "float16", state.loss_scale, state.skipped_steps

    def run(self, shares: Iterator[Share], orders: Callable[[], Order]) -> bool:
        """Returns whether the run is finished, as opposed to stopped by an order."""
        started, finished = time.perf_counter(), True
        try:
            for share in shares:
                if share.batch.validation:
                    order = self._evaluate(share, shares, orders)
                else:
                    order = self._train(share, started, orders)
                if order or (self.config.save_steps and self.cursor.step % self.config.save_steps == 0):
                    self._save()
                if order == Order.STOP:
                    finished = False
                    break
                self.saver.wait(block=False)
                started = time.perf_counter()
        except InputError:
            # The feed tells every rank of bad data at the same point, so they can still save together.
            self._save()
            self.saver.wait()
            dist.barrier()
            raise
        self.emit(Phase("storing the last checkpoint"))
        self.saver.wait()
        if finished and self.skipped == self.cursor.step:
            raise TrainingError(f"fp16 overflowed in every step, so nothing was learned. {CURE}")
        return finished

    def _agree(self, order: Order, *figures: float) -> tuple[Order, list[float]]:
        """The strongest order of any rank, and the largest of each figure."""
        if time.monotonic() - self.saved_at >= 60 * self.config.save_minutes:
            order = max(order, Order.SAVE)
        values = torch.tensor([order, *figures], dtype=torch.float32, device=self.device)
        dist.all_reduce(values, dist.ReduceOp.MAX)
        strongest, *largest = values.tolist()
        return Order(int(strongest)), largest

    def _save(self) -> None:
        if self.cursor.step > self.saved_step:
            self.emit(Phase("saving a checkpoint"))  # It may wait for the upload before, which is no stall.
            self.saver.save(RunState(self.cursor, self.schedule.warmed_at, self.scale, self.skipped))
            self.saved_step, self.saved_at = self.cursor.step, time.monotonic()
            dist.barrier()
            self.emit(Phase(TRAINING))

    def _train(self, share: Share, started: float, orders: Callable[[], Order]) -> Order:
        batch, before, after = share.batch, self.cursor, share.batch.after
        waited = time.perf_counter() - started
        torch.manual_seed(derive_seed(self.config.seed, "dropout", after.step, dist.get_rank()))
        # Engines average over ranks, and the loss is a mean over the labels of all ranks.
        scale = dist.get_world_size() / batch.label_tokens
        self.engine.loss_scale = self.scale.value if self.fp16 else 1.0
        loss_sum = torch.zeros((), device=self.device)
        for micro_batch in share.micro_batches:
            loss_sum += self.engine.backward(micro_batch, scale, last=micro_batch is share.micro_batches[-1])
        learning_rate = self.schedule.learning_rate(after.step, before.progress, after.progress)
        grad_norm = self.engine.step(learning_rate)

        order, (waited, memory) = self._agree(orders(), waited, _peak_memory(self.device))
        dist.all_reduce(loss_sum)
        loss = loss_sum.item() / batch.label_tokens
        if self.fp16:
            self._rescale(after.step, overflowed=not math.isfinite(grad_norm))
        elif not (math.isfinite(loss) and math.isfinite(grad_norm)):
            raise TrainingError(
                f"Step {after.step} has loss {loss:.4g} and gradient norm {grad_norm:.4g}, so no model was saved. "
                "Lower --learning_rate, or use --torch_dtype float32."
            )
        values = {
            "step": after.step,
            "epoch": after.epoch,
            "loss": loss if math.isfinite(loss) else None,
            "grad_norm": grad_norm if math.isfinite(grad_norm) else None,
            "learning_rate": learning_rate,
            "examples": batch.examples,
            "tokens": batch.tokens,
            "computed_tokens": share.computed_tokens,
            "label_tokens": batch.label_tokens,
            "step_seconds": time.perf_counter() - started,
            "data_wait_seconds": waited,
            "peak_memory_bytes": int(memory),
            "time": time.time(),
        } | ({"loss_scale": self.engine.loss_scale} if self.fp16 else {})
        self.cursor = after
        self.emit(share.tally)
        self.emit(Metrics(values, after.progress, after.progress - before.progress))
        return order

    def _rescale(self, step: int, overflowed: bool) -> None:
        self.scale, self.skipped = self.scale.after(step, overflowed), self.skipped + overflowed
        if overflowed:
            self.emit(
                Notice(f"Step {step} overflowed in fp16 and is skipped. The loss scale is now {self.scale.value:g}.")
            )

    def _evaluate(self, share: Share, shares: Iterator[Share], orders: Callable[[], Order]) -> Order:
        """Takes the shares of one pass over the validation data, of which `share` is the first."""
        self.engine.module.eval()
        loss_sum, label_tokens, tallies = torch.zeros((), device=self.device), 0, []
        while True:
            for micro_batch in share.micro_batches:
                loss_sum += self.engine.evaluate(micro_batch)
            label_tokens += share.batch.label_tokens
            tallies.append(share.tally)
            if share.batch.after.evaluated:
                break
            if (order := self._agree(orders())[0]) == Order.STOP:
                return order
            if order:
                self._save()
            self.emit(Phase(TRAINING))  # A long pass is no stall.
            share = next(shares)
        self.engine.module.train()
        dist.all_reduce(loss_sum)
        self.cursor, loss = share.batch.after, loss_sum.item() / label_tokens
        if not math.isfinite(loss):
            raise TrainingError(f"The validation loss after step {self.cursor.step} is {loss}. Lower --learning_rate.")
        # Only now, since a pass that is broken off is taken again from its beginning.
        for tally in tallies:
            self.emit(tally)
        self.emit(Metrics({"step": self.cursor.step, "eval_loss": loss, "time": time.time()}, self.cursor.progress))
        return Order.GO_ON


def _peak_memory(device: torch.device) -> float:
    if device.type != "cpu":
        return torch.get_device_module(device).max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
