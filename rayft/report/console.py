"""What a person sees: the plan, then a progress bar, or plain lines off a terminal."""

from __future__ import annotations

import time
from collections import deque
from datetime import timedelta
from typing import IO

import rich.console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from rayft.config import Config
from rayft.loop.events import Event, Metrics, Notice, Phase
from rayft.plan.choice import Plan
from rayft.report.records import Records

_LINE_SECONDS = 10
_SILENCE_SECONDS = 60
_RECENT_STEPS = 20


def plain_console(stream: IO[str]) -> rich.console.Console:
    """Users' text stays text: brackets in it are no markup."""
    return rich.console.Console(file=stream, markup=False, highlight=False, emoji=False, soft_wrap=True)


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


class Console:
    def __init__(self, stream: IO[str], logging_steps: int | None) -> None:
        self._out, self._logging_steps = plain_console(stream), logging_steps
        self._started = self._heard = self._spoke = time.monotonic()
        self._phase = "waiting for Ray to start the workers"
        # For each recent step: its seconds, its tokens, and the share of the run that it was.
        self._recent: deque[tuple[float, int, float]] = deque(maxlen=_RECENT_STEPS)
        self._progress = 0.0
        self._bar = Progress(
            BarColumn(bar_width=20),
            TaskProgressColumn(),
            TextColumn("{task.description}", markup=False),
            console=self._out,
            disable=not self._out.is_terminal,
            refresh_per_second=2,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._task = self._bar.add_task(self._phase, total=1.0)

    def show_plan(
        self, config: Config, plan: Plan, cluster: str, formats: list[str], trained_values: int, steps: int
    ) -> None:
        method = f"LoRA of rank {config.lora_rank}" if config.train_type == "lora" else "full fine-tuning"
        workers = _count(plan.num_workers, "GPU worker" if plan.backend == "nccl" else "CPU worker")
        batch = config.global_batch_size or 0
        size = f"{batch} x {config.max_length:,} tokens" if config.packing else _count(batch, "example")
        length = f"{steps:,}" if config.max_steps else f"about {steps:,}"
        rows = {
            "Model": f"{config.model}, {method}, {trained_values:,} trained values",
            "Data": f"{', '.join(config.dataset)}: {'; '.join(formats[:3])}, up to {config.max_length:,} tokens",
            "Steps": f"{length} of {size}, learning rate {config.learning_rate:g}",
            "Workers": f"{workers} on {cluster}, {plan.strategy}, {plan.torch_dtype}",
            "Output": config.output_dir,
        }
        for name, text in rows.items():
            self._out.print(f"{name:<8} {text}")
        for warning in plan.warnings:
            self.warn(warning)
        if not self._bar.disable:
            self._bar.start()

    def warn(self, text: str) -> None:
        self._out.print(f"warning: {text}", style="yellow")

    def show(self, event: Event | None) -> None:
        now = time.monotonic()
        if event is None:
            if now - max(self._heard, self._spoke) > _SILENCE_SECONDS:
                self._say(f"Still {self._phase}: nothing new for {_clock(now - self._heard)}.")
            return
        self._heard = now
        if isinstance(event, Notice):
            self.warn(event.text)
        elif isinstance(event, Phase):
            self._phase = event.text
            if not self._recent:
                self._bar.update(self._task, description=event.text)
        elif isinstance(event, Metrics) and "eval_loss" in event.values:
            self._say(f"step {event.values['step']}  validation loss {event.values['eval_loss']:.4f}")
        elif isinstance(event, Metrics):
            self._show_step(event)

    def _show_step(self, event: Metrics) -> None:
        values, first = event.values, not self._recent
        self._recent.append((values["step_seconds"], values["tokens"], event.progress - self._progress))
        self._progress = event.progress
        seconds, tokens, progress = map(sum, zip(*self._recent, strict=True))
        left = _clock(seconds / progress * (1 - event.progress)) if progress > 0 else "?"
        line = f"step {values['step']}  loss {values['loss']:.4f}  {tokens / seconds:,.0f} tokens/s  {left} left"
        self._bar.update(self._task, completed=event.progress, description=line)
        every = self._logging_steps
        due = values["step"] % every == 0 if every else time.monotonic() - self._spoke >= _LINE_SECONDS
        if self._bar.disable and (due or first or event.progress == 1):
            self._say(f"{event.progress:4.0%}  {line}")

    def _say(self, line: str) -> None:
        self._out.print(line)
        self._spoke = time.monotonic()

    def show_result(self, records: Records, model_dir: str) -> None:
        self.close()
        for name, account in (("Training", records.training), ("Validation", records.validation)):
            if account.rows:
                cut = f" ({account.truncated:,} cut to max_length)" if account.truncated else ""
                rejected = f"{account.rejected:,} rejected ({account.by_reason()}): see rejected.jsonl"
                self._say(f"{name} rows: {account.kept:,} used{cut}, {rejected if account.rejected else '0 rejected'}.")
        steps = _count(records.latest["step"], "step")
        self._say(f"Finished {steps} in {_clock(time.monotonic() - self._started)}. The model is in {model_dir}")

    def close(self) -> None:
        if not self._bar.disable:
            self._bar.stop()
