"""The step loop."""

from __future__ import annotations

import math
import resource
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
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
from rayft.loop.scaling import overflow_cure
from rayft.loop.schedule import Schedule
from rayft.loop.scores import Scores
from rayft.plan.flops import Flops

if TYPE_CHECKING:
    from rayft.config import Config


class Loop:
    def __init__(
        self,
        config: Config,
        engine: Engine,
        saver: Checkpointer,
        state: RunState,
        device: torch.device,
        emit: Emit,
        flops: Flops | None,
        has_bf16: bool,
    ) -> None:
        assert config.learning_rate
        self.config, self.engine, self.saver, self.device, self.emit = config, engine, saver, device, emit
        self.schedule = Schedule(
            config.learning_rate, config.lr_scheduler_type, config.warmup_ratio, config.warmup_steps, state.warmed_at
        )
        self.state, self.saved_step, self.saved_at = state, state.cursor.step, time.monotonic()
        self.fp16, self.flops, self.save_seconds = config.torch_dtype == "float16", flops, 0.0
        self.has_bf16 = has_bf16

    def run(self, shares: Iterator[Share], orders: Callable[[], Order]) -> bool:
        """Returns whether the run is finished, as opposed to stopped by an order."""
        started, finished = time.perf_counter(), True
        try:
            for share in shares:
                if share.batch.validation:
                    order = self._evaluate(share, shares, orders)
                else:
                    order = self._train(share, started, orders)
                if order or (self.config.save_steps and self.state.cursor.step % self.config.save_steps == 0):
                    self._save()
                if order == Order.STOP:
                    finished = False
                    break
                if self.state.evaluations_since_best >= (self.config.early_stopping_patience or math.inf):
                    best = f"step {self.state.best_step}"
                    self.emit(Notice(f"Stopping early: the validation loss has not fallen since {best}.", False))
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
        if finished and self.state.skipped_steps == self.state.cursor.step:
            raise TrainingError(
                f"fp16 overflowed in every step, so nothing was learned. {overflow_cure(self.has_bf16)}"
            )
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
        if self.state.cursor.step > self.saved_step:
            started = time.perf_counter()
            self.emit(Phase("saving a checkpoint"))  # It may wait for the upload before, which is no stall.
            self.saver.save(replace(self.state, warmed_at=self.schedule.warmed_at))
            self.saved_step, self.saved_at = self.state.cursor.step, time.monotonic()
            dist.barrier()
            self.emit(Phase(TRAINING))
            self.save_seconds += time.perf_counter() - started

    def _train(self, share: Share, started: float, orders: Callable[[], Order]) -> Order:
        batch, before, after = share.batch, self.state.cursor, share.batch.after
        waited = time.perf_counter() - started
        torch.manual_seed(derive_seed(self.config.seed, "dropout", after.step, dist.get_rank()))
        # Engines average over ranks, and the loss is a mean over the labels of all ranks.
        scale = dist.get_world_size() / batch.label_tokens
        self.engine.loss_scale = self.state.loss_scale.value if self.fp16 else 1.0
        loss_sum = self.engine.accumulate(share.micro_batches, scale)
        learning_rate = self.schedule.learning_rate(after.step, before.progress, after.progress)
        grad_norm = self.engine.step(learning_rate)

        elapsed = time.perf_counter() - started
        order, (waited, elapsed, memory) = self._agree(orders(), waited, elapsed, _peak_memory(self.device))
        dist.all_reduce(loss_sum)
        loss = loss_sum.item() / batch.label_tokens
        if self.fp16:
            self._rescale(after.step, overflowed=not math.isfinite(grad_norm))
        elif not (math.isfinite(loss) and math.isfinite(grad_norm)):
            raise TrainingError(
                f"Step {after.step} has loss {loss:.4g} and gradient norm {grad_norm:.4g}, so no model was saved. "
                "Lower --learning_rate, or use --torch_dtype float32."
            )
        # The longest wait may be that of a rank which began before this one.
        seconds = max(elapsed, time.perf_counter() - started)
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
            "lengths": batch.lengths,
            "new_rows": share.tally.kept,
            "truncated_rows": share.tally.truncated,
            "step_seconds": seconds,
            "data_wait_seconds": waited,
            "save_seconds": self.save_seconds,
            "peak_memory_bytes": int(memory),
            "time": time.time(),
        } | ({"loss_scale": self.engine.loss_scale} if self.fp16 else {})
        if self.flops:
            work = (share.computed_tokens, batch.label_tokens, share.computed_pairs)
            values["mfu"] = self.flops.utilization(*work, seconds * dist.get_world_size())
        self.state, self.save_seconds = replace(self.state, cursor=after), 0.0
        self.emit(share.tally)
        self.emit(Metrics(values, after.progress, after.progress - before.progress))
        return order

    def _rescale(self, step: int, overflowed: bool) -> None:
        scale = self.state.loss_scale.after(step, overflowed, self.has_bf16)
        self.state = replace(self.state, loss_scale=scale, skipped_steps=self.state.skipped_steps + overflowed)
        if overflowed:
            self.emit(Notice(f"Step {step} overflowed in fp16 and is skipped. The loss scale is now {scale.value:g}."))

    def _evaluate(self, share: Share, shares: Iterator[Share], orders: Callable[[], Order]) -> Order:
        """Takes the shares of one pass over the validation data, of which `share` is the first."""
        self.engine.module.eval()
        scores = Scores(self.engine.evaluate, self.emit)
        scores.add(share)
        while not share.batch.after.evaluated:
            if (order := self._agree(orders())[0]) == Order.STOP:
                return order
            if order:
                self._save()
            scores.add(share := next(shares))
        self.engine.module.train()
        state = self.state = replace(self.state, cursor=share.batch.after)
        loss = scores.finish(state.cursor.step, state.cursor.progress)
        self.emit(Phase(TRAINING))
        if not state.cursor.step:
            return Order.GO_ON
        if state.best_loss is not None and loss >= state.best_loss:
            self.state = replace(state, evaluations_since_best=state.evaluations_since_best + 1)
            return Order.GO_ON
        self.state = replace(state, best_step=state.cursor.step, best_loss=loss, evaluations_since_best=0)
        return Order.SAVE if self.config.load_best_model_at_end else Order.GO_ON


def _peak_memory(device: torch.device) -> float:
    if device.type != "cpu":
        return torch.get_device_module(device).max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
