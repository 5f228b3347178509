"""The step loop. Every rank runs it, and all take the same branches."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from rayft.checkpoint.format import TrainerState
from rayft.checkpoint.writing import CheckpointWriter
from rayft.data.shuffle import derive_seed
from rayft.data.steps import Cursor, RankBatch
from rayft.engine.base import Engine, Sums
from rayft.engine.collectives import from_all_ranks
from rayft.engine.loss_scale import overflow_cure
from rayft.errors import InputError, TrainingError
from rayft.events import Asking, Command, Metrics, Notice, Phase, RowsRead
from rayft.model.noise import EmbeddingNoise
from rayft.trainer.answering import MeasureAnswers
from rayft.trainer.evaluator import Evaluator
from rayft.trainer.job import TrainingJob, WorkerContext
from rayft.trainer.schedule import Schedule, part_of_run
from rayft.trainer.step_loss import StepLoss
from rayft.trainer.step_meter import StepMeter

_TRAINING = Phase("training", can_stall=True)


class Trainer:
    def __init__(
        self,
        job: TrainingJob,
        context: WorkerContext,
        engine: Engine,
        loss: StepLoss,
        writer: CheckpointWriter,
        state: TrainerState,
        noise: EmbeddingNoise | None = None,
        measure_answers: MeasureAnswers = dict,
    ) -> None:
        self.job = job
        self.config = job.config
        self.context = context
        self.emit = context.emit
        self.engine = engine
        self.loss = loss
        self.writer = writer
        self.state = state
        self.noise = noise
        self.measure_answers = measure_answers
        self.schedule = Schedule(
            peak=self.config.learning_rate,
            shape=self.config.lr_scheduler_type,
            warmup_ratio=self.config.warmup_ratio,
            warmup_steps=self.config.warmup_steps,
            min_ratio=self.config.min_lr_ratio,
            decay_ratio=self.config.decay_ratio,
            decay_shape=self.config.decay_type,
            warmed_at=state.warmed_at,
        )
        self.meter = StepMeter(job, context.device)
        self.is_fp16 = self.config.torch_dtype == "float16"
        self.has_bf16 = job.accelerator.bf16 or job.accelerator.is_cpu
        self.last_saved_step = state.cursor.step
        self.last_saved_at = time.monotonic()

    def train(self, batches: Iterator[RankBatch]) -> bool:
        """Returns whether the run is finished, as opposed to stopped by a command."""
        self.emit(_TRAINING)
        try:
            finished = self._loop(batches)
        except InputError:
            # The loader tells every rank of bad data at the same point, so they can still save together.
            self.save_checkpoint()
            self.writer.wait()
            dist.barrier()
            raise
        self.emit(Phase("storing the last checkpoint"))
        self.writer.wait()
        if finished and self.state.skipped_steps == self.state.cursor.step:
            cure = overflow_cure(self.has_bf16)
            raise TrainingError(f"fp16 overflowed in every step, so nothing was learned. {cure}")
        return finished

    def _loop(self, batches: Iterator[RankBatch]) -> bool:
        save_steps = self.config.save_steps
        self.meter.start_waiting()
        for batch in batches:
            if batch.info.validation:
                command = self.evaluate(batch, batches)
            else:
                self.train_step(batch)
                command = self._agree_on_command()

            if command >= Command.SAVE or (save_steps and self.state.cursor.step % save_steps == 0):
                self.save_checkpoint()
            if command == Command.STOP:
                return False
            reason = self._reason_to_stop_early()
            if reason:
                self.emit(Notice(f"Stopping early: {reason}.", warning=False))
                return True
            self.writer.wait(block=False)
            self.meter.start_waiting()
        return True

    def train_step(self, batch: RankBatch) -> None:
        """One optimizer step on loss = (the objective's sums on all ranks) / (the step's tokens or examples)."""
        self.meter.start_computing()
        before = self.state.cursor
        after = batch.info.after
        torch.manual_seed(derive_seed(self.config.seed, "dropout", after.step, dist.get_rank()))
        if self.noise:
            self.noise.step = after.step
        global_count = self.job.objective.count(batch.info)

        self.engine.loss_scale = self.state.loss_scale.value if self.is_fp16 else 1.0
        # Engines average gradients over the ranks, and the factor world_size makes that a sum.
        scale = dist.get_world_size() / global_count
        sums, computed = self.engine.accumulate(batch, scale, prepare=partial(self.loss.prepare, batch))
        learning_rate = self._learning_rate(before, after)
        grad_norm = self.engine.optimizer_step(learning_rate)

        means = self.job.objective.summarize(self._global_means(sums, global_count))
        self._check_finite(after.step, means["loss"], grad_norm)
        self.state = replace(self.state, cursor=after)

        values: dict[str, Any] = {"step": after.step, "epoch": after.epoch}
        for name, value in {**means, "grad_norm": grad_norm}.items():
            values[name] = value if math.isfinite(value) else None  # JSON has no NaN.
        values["learning_rate"] = learning_rate
        values |= self.meter.finish_step(batch, computed)
        if self.is_fp16:
            values["loss_scale"] = self.engine.loss_scale
        self.emit(RowsRead(batch.outcomes))
        self.emit(Metrics(values, progress=after.progress, gain=after.progress - before.progress))

    def _learning_rate(self, before: Cursor, after: Cursor) -> float:
        done_before, done_after = part_of_run(self.config, before, after)
        if done_before == 0:
            self.state = replace(self.state, schedule_start=before.step)
        return self.schedule.learning_rate(after.step - self.state.schedule_start, done_before, done_after)

    def evaluate(self, batch: RankBatch, batches: Iterator[RankBatch]) -> Command:
        """One pass over the validation data, which begins with `batch`."""
        self.engine.model.eval()
        evaluator = Evaluator(self.job, self.loss, self.engine.evaluate, self.emit)
        evaluator.add(batch)
        while not batch.info.after.evaluated:
            command = self._agree_on_command()
            if command == Command.STOP:
                return command
            if command == Command.SAVE:
                self.save_checkpoint()
            batch = next(batches)
            evaluator.add(batch)

        cursor = batch.info.after
        self.state = replace(self.state, cursor=cursor)
        values = evaluator.finish(cursor.step, cursor.progress, self.measure_answers)
        self.engine.model.train()
        self.emit(_TRAINING)
        if cursor.step == 0:
            return Command.CONTINUE
        score = values.get(f"eval_{self.config.metric_for_best_model}")
        if score is None:
            raise InputError(f"{self.config.metric_for_best_model} is None for every row, so no step is the best.")
        # Checkpoints store it as `best_loss`, for which lower is better.
        loss = -score if self.config.prefers_higher else score
        if self.state.best_loss is not None and loss >= self.state.best_loss:
            self.state = replace(self.state, evaluations_since_best=self.state.evaluations_since_best + 1)
            return Command.CONTINUE
        self.state = replace(self.state, best_step=cursor.step, best_loss=loss, evaluations_since_best=0)
        return Command.SAVE if self.config.load_best_model_at_end else Command.CONTINUE

    def save_checkpoint(self) -> None:
        if self.state.cursor.step == self.last_saved_step:
            return
        with self.meter.saving():
            self.emit(Phase("saving a checkpoint"))
            self.writer.save(replace(self.state, warmed_at=self.schedule.warmed_at))
            self.last_saved_step = self.state.cursor.step
            self.last_saved_at = time.monotonic()
            dist.barrier()
            self.emit(_TRAINING)

    def _global_means(self, sums: Sums, global_count: int) -> dict[str, float]:
        totals = torch.stack(list(sums.values()))
        dist.all_reduce(totals)
        # Each rank of a sequence-parallel group holds the sums of the whole group.
        divisor = global_count * self.config.sequence_parallel_size
        return {name: total / divisor for name, total in zip(sums, totals.tolist(), strict=True)}

    def _check_finite(self, step: int, loss: float, grad_norm: float) -> None:
        """Under fp16, an overflow only costs its step, which the engine has skipped."""
        if self.is_fp16:
            overflowed = not math.isfinite(grad_norm)
            scale = self.state.loss_scale.after(step, overflowed, self.has_bf16)
            self.state = replace(self.state, loss_scale=scale, skipped_steps=self.state.skipped_steps + overflowed)
            if overflowed:
                skipped = f"Step {step} overflowed in fp16 and is skipped."
                self.emit(Notice(f"{skipped} The loss scale is now {scale.value:g}."))
        elif not (math.isfinite(loss) and math.isfinite(grad_norm)):
            raise TrainingError(
                f"Step {step} has loss {loss:.4g} and gradient norm {grad_norm:.4g}, so no model was saved. "
                "Lower --learning_rate, or use --torch_dtype float32."
            )

    def _reason_to_stop_early(self) -> str | None:
        if self._caller_ends_the_run():
            return "the callback asked for that"
        patience = self.config.early_stopping_patience
        if patience and self.state.evaluations_since_best >= patience:
            change = "risen" if self.config.prefers_higher else "fallen"
            metric = self.config.metric_for_best_model
            return f"the validation {metric} has not {change} since step {self.state.best_step}"
        return None

    def _caller_ends_the_run(self) -> bool:
        """The calling program's callback sees each step before the next one begins."""
        if not self.job.has_callback:
            return False
        answer = self.context.ask_driver(Asking()) if dist.get_rank() == 0 else False
        return any(from_all_ranks(answer))

    def _agree_on_command(self) -> Command:
        """The strongest of any rank: only rank 0 hears the driver, and the ranks' clocks differ."""
        command = self.context.next_command()
        if time.monotonic() - self.last_saved_at >= 60 * self.config.save_minutes:
            command = max(command, Command.SAVE)
        strongest = torch.tensor(command, dtype=torch.float32, device=self.context.device)
        dist.all_reduce(strongest, dist.ReduceOp.MAX)
        return Command(int(strongest.item()))
