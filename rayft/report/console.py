"""What a person sees: the plan, then a progress bar, or plain lines off a terminal."""

from __future__ import annotations

import threading
import time
from collections import deque
from datetime import timedelta
from typing import IO

import rich.console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from rayft.checkpoint.events import Started
from rayft.config import ResolvedConfig
from rayft.data.rejects import RowStats
from rayft.data.startup import Data
from rayft.errors import printable
from rayft.events import Event, Metrics, Notice, Phase
from rayft.plan.choice import Plan
from rayft.plan.fitting import gibibytes

_LINE_SECONDS = 10
_SILENCE_SECONDS = 45
_RECENT_STEPS = 20


def plain_console(stream: IO[str]) -> rich.console.Console:
    """Users' text stays text: brackets in it are no markup."""
    return rich.console.Console(file=stream, markup=False, highlight=False, emoji=False, soft_wrap=True)


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _method(plan: Plan) -> str:
    extras = ["compiled"] * plan.compile + ["offload"] * plan.offload
    extras += [f"gradient checkpointing in {_count(plan.recomputed_layers, 'layer')}"] * plan.gradient_checkpointing
    extras += [f"sequences split over {plan.sequence_parallel_size}"] * (plan.sequence_parallel_size > 1)
    return ", ".join([plan.strategy, plan.torch_dtype, *extras])


class Console:
    def __init__(self, stream: IO[str], logging_steps: int | None = None) -> None:
        self._out, self._logging_steps = plain_console(stream), logging_steps
        self._started = self._heard = self._spoke = time.monotonic()
        self._phase = "reading the model's config and a sample of the data"
        # For each recent step: its seconds, its tokens, and the share of the run that it was.
        self._recent: deque[tuple[float, int, float]] = deque(maxlen=_RECENT_STEPS)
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
        threading.Thread(target=self._break_silence, daemon=True).start()

    def _break_silence(self) -> None:
        while not self._closed.wait(1):
            now = time.monotonic()
            # A bar that moves is no silence.
            latest = max(self._spoke, self._heard if self._bar.live.is_started else 0)
            if now - latest > _SILENCE_SECONDS:
                self.say(f"Still {self._phase}. The command has run for {_clock(now - self._started)}.")

    def phase(self, text: str) -> None:
        self._phase = text
        if not self._recent and self._bar.live.is_started:
            self._bar.update(self._task, description=text)

    def show_plan(
        self, config: ResolvedConfig, plan: Plan, cluster: str, data: Data, trainable_params: int, steps: int
    ) -> None:
        method = f"LoRA of rank {config.lora_rank}" if config.train_type == "lora" else "full fine-tuning"
        method += " on 4-bit weights" if config.quant_bits else ""
        batch = config.global_batch_size or 0
        size = f"{batch} x {config.max_length:,} tokens" if config.packing else _count(batch, "example")
        length = f"{steps:,}" if config.max_steps else f"about {steps:,}"
        names = ", ".join(source.name for source in data.train.sources)
        rows = {
            "Model": f"{config.model}, {method}, {trainable_params:,} trained values",
            "Data": f"{names}: {'; '.join(data.formats()[:3])}, up to {config.max_length:,} tokens",
            "Steps": f"{length} of {size}, learning rate {config.learning_rate:g}",
            "Workers": f"{config.num_workers} x {plan.accelerator} on {cluster}, {_method(plan)}",
            "Output": config.output_dir,
        }
        for name, text in rows.items():
            self.say(f"{name:<8} {text}")
        for warning in plan.warnings:
            self.warn(warning)
        if not self._bar.disable:
            self._bar.start()

    def explain_plan(self, plan: Plan) -> None:
        self.say(f"Workers  {plan.num_workers} x {plan.accelerator} over {plan.backend}, {_method(plan)}")
        self.say(f"Memory   of {gibibytes(plan.device_memory_bytes)} for each, at a max_length of {plan.max_length:,}:")
        for part, size in plan.memory_bytes.items():
            self.say(f"  {'on the host' if part == 'host' else part:<12}{gibibytes(size):>12}")
        self.say(
            f"Time     an estimated {plan.estimated_step_seconds:,.2f} s a step, "
            f"of which {plan.estimated_communication_seconds:,.2f} s are communication: "
            f"{plan.estimated_tokens_per_second:,} tokens/s"
        )
        for reason in plan.reasons:
            self.say(reason)
        for warning in plan.warnings:
            self.warn(warning)

    def warn(self, text: str) -> None:
        self.say(f"warning: {text}", style="yellow")

    def show(self, event: Event | None) -> None:
        if event is not None:
            self._heard = time.monotonic()
        if isinstance(event, Notice):
            (self.warn if event.warning else self.say)(event.text)
        elif isinstance(event, Phase):
            self.phase(event.text)
        elif isinstance(event, Started) and event.checkpoint:
            self.say(f"Resuming from {event.checkpoint}")
        elif isinstance(event, Metrics) and "eval_loss" in event.values:
            self.say(f"step {event.values['step']}  validation loss {event.values['eval_loss']:.4f}")
        elif isinstance(event, Metrics):
            self._show_step(event)

    def _show_step(self, event: Metrics) -> None:
        values, first = event.values, not self._recent
        # The first step waits for the tokenizers to start, which says nothing about the rest.
        self._recent.append(
            (values["step_seconds"] - values["data_wait_seconds"] * first, values["tokens"], event.gain)
        )
        seconds, tokens, progress = map(sum, zip(*self._recent, strict=True))
        left = _clock(seconds / progress * (1 - event.progress)) if progress > 0 else "?"
        loss = "overflow" if values["loss"] is None else f"{values['loss']:.4f}"
        line = f"step {values['step']}  loss {loss}  {tokens / seconds:,.0f} tokens/s  {left} left"
        self._bar.update(self._task, completed=event.progress, description=line)
        every = self._logging_steps
        due = values["step"] % every == 0 if every else time.monotonic() - self._spoke >= _LINE_SECONDS
        if self._bar.disable and (due or first or event.progress == 1):
            self.say(f"{event.progress:4.0%}  {line}")

    def say(self, line: str, style: str | None = None) -> None:
        self._out.print(printable(line), style=style)
        self._spoke = time.monotonic()

    def show_accounts(self, training: RowStats, validation: RowStats) -> None:
        for name, row_stats in (("Training", training), ("Validation", validation)):
            if row_stats.rows:
                cut = f" ({row_stats.truncated:,} cut to max_length)" if row_stats.truncated else ""
                rejected = f"{row_stats.rejected:,} rejected ({row_stats.by_reason()}): see rejected.jsonl"
                self.say(
                    f"{name} rows: {row_stats.kept:,} used{cut}, {rejected if row_stats.rejected else '0 rejected'}."
                )

    def show_result(
        self,
        training: RowStats,
        validation: RowStats,
        steps: int,
        best_step: int | None,
        model_dir: str,
        report: str | None,
    ) -> None:
        self.close()
        self.show_accounts(training, validation)
        if best_step:
            self.say(f"The model is that of step {best_step}, which had the lowest validation loss.")
        if report:
            self.say(f"The report is {report}")
        elapsed = _clock(time.monotonic() - self._started)
        self.say(f"Finished {_count(steps, 'step')} in {elapsed}. The model is in {model_dir}")

    def close(self) -> None:
        self._closed.set()
        if not self._bar.disable:
            self._bar.stop()
