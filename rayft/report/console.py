"""What the user sees: the plan, then a progress bar on a terminal, or plain lines anywhere else."""

from __future__ import annotations

import math
import threading
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import IO

import rich.console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from rayft.checkpoint.events import Started
from rayft.config import ResolvedConfig
from rayft.data.rejects import RowStats
from rayft.data.startup import Data
from rayft.errors import printable
from rayft.events import Event, Metrics, Notice, Phase, Waiting
from rayft.plan.choice import Plan
from rayft.report.history import Line, task_metrics
from rayft.report.summaries import counted, describe_plan, describe_rows, describe_start
from rayft.storage.retries import add_listener, remove_listener

_SECONDS_BETWEEN_LINES = 10
_SECONDS_BETWEEN_WAITING = 30
_MAX_SILENCE_SECONDS = 45
# The speed and the time left are averaged over this many steps.
_RECENT_STEPS = 20
_SHOWN_REWARDS = ("rewards/chosen", "rewards/rejected", "rewards/margins", "rewards/accuracies")
_CENTURY_SECONDS = 100 * 365 * 24 * 3600


def plain_console(stream: IO[str]) -> rich.console.Console:
    """A console that does not read brackets in the user's text as markup."""
    return rich.console.Console(file=stream, markup=False, highlight=False, emoji=False, soft_wrap=True)


@dataclass(frozen=True, kw_only=True)
class _StepTiming:
    seconds: float
    tokens: int
    fraction_of_run: float


class Console:
    def __init__(self, stream: IO[str], logging_steps: int | None = None) -> None:
        self._out = plain_console(stream)
        self._logging_steps = logging_steps
        self._started_at = time.monotonic()
        self._last_event_at = self._started_at
        self._last_line_at = self._started_at
        self._phase = "reading the model's config and a sample of the data"
        self._recent_steps: deque[_StepTiming] = deque(maxlen=_RECENT_STEPS)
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
        self._closed = threading.Event()
        self._waiting_shown_at = -math.inf
        add_listener(self.show_waiting)
        threading.Thread(target=self._report_long_silences, daemon=True).start()

    def say(self, line: str, style: str | None = None) -> None:
        self._out.print(printable(line), style=style)
        self._last_line_at = time.monotonic()

    def warn(self, text: str) -> None:
        self.say(f"warning: {text}", style="yellow")

    def show_waiting(self, text: str) -> None:
        """Many threads and processes may wait for the same thing."""
        if time.monotonic() - self._waiting_shown_at >= _SECONDS_BETWEEN_WAITING:
            self._waiting_shown_at = time.monotonic()
            self.say(text)

    def phase(self, text: str) -> None:
        """Sets what the command is busy with. It is shown if that takes long."""
        self._phase = text
        if not self._recent_steps and self._bar.live.is_started:
            self._bar.update(self._task, description=text)

    def show_plan(
        self, config: ResolvedConfig, plan: Plan, cluster: str, data: Data, trainable_params: int, steps: int
    ) -> None:
        """The summary at the start of training."""
        for line in describe_start(config, plan, cluster, data, trainable_params, steps):
            self.say(line)
        for warning in plan.warnings:
            self.warn(warning)
        if not self._bar.disable:
            self._bar.start()

    def explain_plan(self, plan: Plan) -> None:
        """The output of `rayft plan`."""
        for line in describe_plan(plan):
            self.say(line)
        for warning in plan.warnings:
            self.warn(warning)

    def show(self, event: Event | None) -> None:
        if event is not None:
            self._last_event_at = time.monotonic()
        if isinstance(event, Notice) and event.warning:
            self.warn(event.text)
        elif isinstance(event, Notice):
            self.say(event.text)
        elif isinstance(event, Waiting):
            self.show_waiting(event.text)
        elif isinstance(event, Phase):
            self.phase(event.text)
        elif isinstance(event, Started):
            # After a restart, the first step waits for the tokenizers again.
            self._recent_steps.clear()
            if event.checkpoint:
                self.say(f"Resuming from {event.checkpoint}")
        elif isinstance(event, Metrics) and "eval_loss" in event.values:
            self.say(describe_evaluation(event.values))
            for name, values in event.values.get("eval_sources", {}).items():
                self.say(f"  {values['loss']:.4f} on {name}")
        elif isinstance(event, Metrics):
            self._show_step(event)

    def show_progress(self, fraction: float, line: str) -> None:
        """For a command without steps."""
        self._last_event_at = time.monotonic()
        self._bar.update(self._task, completed=fraction, description=line)
        if not self._bar.disable:
            self._bar.start()
        elif time.monotonic() - self._last_line_at >= _SECONDS_BETWEEN_LINES:
            self.say(f"{fraction:4.0%}  {line}")

    def end_progress(self) -> None:
        """Stops the bar, so that a result can follow it. Later phases and waits are still shown."""
        if self._bar.live.is_started:
            self._bar.stop()

    def show_accounts(self, training: RowStats, validation: RowStats) -> None:
        """How many rows were used, and how many were rejected."""
        if training.rows:
            self.say(f"Training rows: {describe_rows(training)}.")
        if validation.rows:
            self.say(f"Validation rows: {describe_rows(validation)}.")

    def show_sources(self, totals: Mapping[str, Mapping[str, int]]) -> None:
        for name, counts in totals.items():
            self.say(f"Trained on {counts['rows']:,} rows and {counts['tokens']:,} tokens of {name}")

    def show_result(
        self,
        training: RowStats,
        validation: RowStats,
        steps: int,
        best_step: int | None,
        best_by: str,
        model_dir: str,
        report: str | None,
    ) -> None:
        self.end_progress()
        self.show_accounts(training, validation)
        if best_step:
            quality = "lowest" if best_by == "loss" else "best"
            self.say(f"The model is that of step {best_step}, which had the {quality} validation {best_by}.")
        if report:
            self.say(f"The report is {report}")
        elapsed = _duration(time.monotonic() - self._started_at)
        self.say(f"Finished {counted(steps, 'step')} in {elapsed}. The model is in {model_dir}")

    def close(self) -> None:
        self._closed.set()
        remove_listener(self.show_waiting)
        self.end_progress()

    def _show_step(self, event: Metrics) -> None:
        metrics = event.values
        is_first = not self._recent_steps
        seconds = metrics["step_seconds"]
        if is_first:
            # It waits for the tokenizers to start, which says nothing about the later steps.
            seconds -= metrics["data_wait_seconds"]
        self._recent_steps.append(_StepTiming(seconds=seconds, tokens=metrics["tokens"], fraction_of_run=event.gain))

        loss = "overflow" if metrics["loss"] is None else f"{metrics['loss']:.4f}"
        rewards = "".join(f"  {name} {metrics[name]:.3f}" for name in _SHOWN_REWARDS if metrics.get(name) is not None)
        line = f"step {metrics['step']}  loss {loss}{rewards}  {self._describe_speed(event.progress)}"
        self._bar.update(self._task, completed=event.progress, description=line)
        is_last = event.progress == 1
        if self._bar.disable and (is_first or is_last or self._line_is_due(metrics["step"])):
            self.say(f"{event.progress:4.0%}  {line}")

    def _describe_speed(self, progress: float) -> str:
        """time left = seconds of the recent steps / their fraction of the run * (1 - progress)"""
        seconds = sum(step.seconds for step in self._recent_steps)
        tokens = sum(step.tokens for step in self._recent_steps)
        fraction = sum(step.fraction_of_run for step in self._recent_steps)
        time_left = _duration(seconds / fraction * (1 - progress)) if fraction > 0 else "?"
        return f"{tokens / seconds:,.0f} tokens/s  {time_left} left"

    def _line_is_due(self, step: int) -> bool:
        if self._logging_steps:
            return step % self._logging_steps == 0
        return time.monotonic() - self._last_line_at >= _SECONDS_BETWEEN_LINES

    def _report_long_silences(self) -> None:
        while not self._closed.wait(timeout=1):
            last_change = self._last_line_at
            if self._bar.live.is_started:
                # Events move the bar, which also shows that the run is alive.
                last_change = max(last_change, self._last_event_at)
            now = time.monotonic()
            if now - last_change > _MAX_SILENCE_SECONDS:
                self.say(f"Still {self._phase}. The command has run for {_duration(now - self._started_at)}.")


def describe_evaluation(line: Line) -> str:
    metrics = [f"  {name} {value:.4f}" for name, value in task_metrics(line).items()]
    return f"step {line['step']}  validation loss {line['eval_loss']:.4f}{''.join(metrics)}"


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds))) if seconds < _CENTURY_SECONDS else "over a century"
