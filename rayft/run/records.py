"""The files in output_dir that describe a run. The driver alone writes them."""

from __future__ import annotations

import json
import re
from collections import Counter
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

import yaml

from rayft import storage
from rayft.checkpoint.commit import CheckpointCommitter
from rayft.checkpoint.events import BestStepChosen, Saved, Saving, Started
from rayft.checkpoint.format import CheckpointIndex, RowCounts, RowsSoFar, Run, own_step
from rayft.checkpoint.training_record import describe_training, write_record
from rayft.config import Config, ResolvedConfig
from rayft.config.declaration import OnResume
from rayft.config.settings import settings_with
from rayft.data.examples import RowOutcomes
from rayft.data.lines import LineNumbers
from rayft.data.rejects import RowStats
from rayft.data.sources import anchored
from rayft.errors import TrainingError, printable
from rayft.events import Event, Metrics, RowsRead, Running
from rayft.plan.choice import Plan
from rayft.report.card import write_card
from rayft.report.logs import Log
from rayft.run.growing_file import GrowingFile, json_line, reject_line

_METRICS_FILE = "metrics.jsonl"
_REJECTED_FILE = "rejected.jsonl"
_COLOUR_CODES = re.compile(rb"\x1b\[[0-9;]*m")


def recipe_text(config: Config) -> str:
    """config.yaml: a recipe that repeats the run."""
    settings = config.model_dump(exclude=settings_with(OnResume.NOT_STORED), exclude_none=True)
    for name in ("dataset", "val_dataset"):
        settings[name] = [storage.as_shipped(anchored(entry)) for entry in settings[name]]
    settings["model"] = storage.as_shipped(config.model)
    if config.chat_template:
        settings["chat_template"] = storage.as_shipped(storage.absolute(config.chat_template))
    return yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)


class Records:
    def __init__(self, config: ResolvedConfig, plan: Plan, run: Run, log: Log) -> None:
        self._config = config.as_config()
        self._plan = plan
        self._run = run
        self._log = log
        self._line_of = LineNumbers()
        self._checkpoints = CheckpointCommitter(config, run)
        self.training_rows = RowStats()
        self.validation_rows = RowStats()
        # If the saved model is not the last step's.
        self.best_step: int | None = None
        self.sources: dict[str, Counter[str]] = {}

        if config.overwrite_output_dir:
            self._checkpoints.roll_back_to(own_step(config.output_dir, config.resume_from_checkpoint))
            for name in (_METRICS_FILE, _REJECTED_FILE, "run.log", "model", "report.html"):
                storage.remove(self._path(name))
        storage.write_json(self._path("plan.json"), asdict(plan))
        run.write(config.output_dir)
        self._write_recipe()
        self._metrics = GrowingFile(self._path(_METRICS_FILE))
        self._rejected = GrowingFile(self._path(_REJECTED_FILE))
        self._log_file = GrowingFile(self._path("run.log"))

    def add(self, event: Event | None) -> None:
        self._copy_log()
        if isinstance(event, Metrics):
            self._metrics.append(json_line(event.values))
        elif isinstance(event, RowsRead):
            self._add_rows(event.outcomes)
        elif isinstance(event, Started):
            self._roll_back_to(event.checkpoint)
        elif isinstance(event, Running):
            self._note_what_runs(event)
        elif isinstance(event, BestStepChosen):
            self.best_step = event.step
        elif isinstance(event, Saving):
            self._begin_checkpoint(event)
        elif isinstance(event, Saved):
            self._checkpoints.add(event)

    def finish(self) -> dict[str, Any]:
        """Completes the model's folder, and marks the run as finished. Returns its result."""
        model_dir = self._path("model")
        if not storage.exists(storage.join(model_dir, "generation_config.json")):
            raise TrainingError(f"The workers finished, but the model is not in {model_dir}.")
        metrics = self._metrics.content()
        steps = [line for line in map(json.loads, metrics.splitlines()) if "loss" in line]
        last_step = steps[-1]["step"]
        # A step that overflowed in fp16 has no loss.
        last_loss = next(line["loss"] for line in reversed(steps) if line["loss"] is not None)

        rows = RowCounts.of(self.training_rows)
        record = describe_training(self._config, self._run, rows, metrics, self.best_step or last_step)
        write_card(model_dir, record)
        write_record(model_dir, record)
        self.sources = self._sum_by_source()
        self._metrics.publish()
        self._rejected.publish()
        result = {"steps": last_step, "loss": last_loss, "eval_loss": record["result"].get("eval_loss")}
        self._run.write(self._config.output_dir, result=result)
        self._checkpoints.retention.drop_optimizer_state()
        return result

    def note_failure(self, error: Exception) -> None:
        with suppress(OSError):
            self._run.write(self._config.output_dir, failure=printable(str(error)))

    def close(self) -> None:
        self._copy_log()
        for file in (self._metrics, self._rejected, self._log_file):
            file.close()

    def _sum_by_source(self) -> dict[str, Counter[str]]:
        """What each of several sources has added to all steps."""
        totals: dict[str, Counter[str]] = {}
        for line in map(json.loads, self._metrics.content().splitlines()):
            for name, counts in line.get("sources", {}).items():
                totals.setdefault(name, Counter()).update(counts)
        return totals

    def _path(self, name: str) -> str:
        return storage.join(self._config.output_dir, name)

    def _write_recipe(self) -> None:
        storage.write(self._path("config.yaml"), recipe_text(self._config).encode())

    def _copy_log(self) -> None:
        self._log_file.append(_COLOUR_CODES.sub(b"", self._log.take()))

    def _add_rows(self, outcomes: RowOutcomes) -> None:
        stats = self.validation_rows if outcomes.validation else self.training_rows
        stats.add(outcomes)
        self._rejected.append(b"".join(reject_line(reject, self._line_of) for reject in outcomes.rejects))

    def _begin_checkpoint(self, saving: Saving) -> None:
        rows = RowsSoFar(training=RowCounts.of(self.training_rows), validation=RowCounts.of(self.validation_rows))
        records = {
            _METRICS_FILE: self._metrics.content(),
            _REJECTED_FILE: self._rejected.content(),
            "config.yaml": recipe_text(self._config).encode(),
        }
        self._checkpoints.begin(saving, rows, records)

    def _roll_back_to(self, checkpoint: str | None) -> None:
        """The steps after the checkpoint will be taken again, so their records go."""
        if checkpoint is None:
            self.training_rows = RowStats()
            self.validation_rows = RowStats()
            self._checkpoints.roll_back_to(0)
            self._metrics.replace(b"")
            self._rejected.replace(b"")
            return
        index = CheckpointIndex.read(checkpoint)
        self.training_rows = index.rows.training.as_stats()
        self.validation_rows = index.rows.validation.as_stats()
        self._checkpoints.roll_back_to(index.state.cursor.step)
        self._metrics.replace(storage.read(storage.join(checkpoint, _METRICS_FILE)))
        self._rejected.replace(storage.read(storage.join(checkpoint, _REJECTED_FILE)))

    def _note_what_runs(self, running: Running) -> None:
        plan = replace(
            self._plan,
            strategy=running.strategy,
            attention=running.attention,
            compile=running.compile,
            onednn=running.onednn,
            share_prefixes=self._plan.share_prefixes and running.can_share_prefixes,
            two_lanes=running.two_lanes,
        )
        if plan.strategy != self._plan.strategy:
            reason = f"fsdp: the workers cannot load DeepSpeed. The estimates are those of {self._plan.strategy}."
            plan = replace(plan, fsdp_shard_size=plan.num_workers, reasons=[reason, *plan.reasons[1:]])
        self._config = self._config.replace(strategy=plan.strategy, compile=plan.compile)
        storage.write_json(self._path("plan.json"), asdict(plan))
        self._write_recipe()
