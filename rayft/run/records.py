"""The files in output_dir that describe a run. The driver alone writes them."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

import yaml

from rayft import storage
from rayft.checkpoint.commit import CheckpointCommitter, RecordsAtStep
from rayft.checkpoint.events import BestStepChosen, Saved, Saving, Started
from rayft.checkpoint.format import (
    FORMAT_VERSION,
    METRICS_FILE,
    CheckpointIndex,
    RowCounts,
    RowsSoFar,
    Run,
    Totals,
    checkpoint_folder,
    checkpoint_steps,
    own_step,
)
from rayft.checkpoint.lease import LeaseLost
from rayft.checkpoint.ownership import OutputFolder
from rayft.checkpoint.reading import read_totals
from rayft.checkpoint.retention import remove_checkpoints_after
from rayft.checkpoint.training_record import describe_training, write_record
from rayft.config import Config, ResolvedConfig
from rayft.config.declaration import OnResume
from rayft.config.lookup import settings_with
from rayft.data.held_out import remove_held_out
from rayft.data.lines import LineNumbers
from rayft.data.prepared import REJECTED_FILE, rejected_file
from rayft.data.rejects import RowStats
from rayft.data.rows import RowOutcomes
from rayft.data.sources import anchored
from rayft.errors import TrainingError, first_line, printable
from rayft.events import Event, Metrics, RowsRead, Running
from rayft.ownership import REPORT_FILE
from rayft.plan.choice import Plan
from rayft.report.card import write_card
from rayft.report.logs import Log
from rayft.run.record_files import JsonLinesFile, RunLog, fill_in_lines, lines_at, reject_values
from rayft.storage.growing import remove_growing
from rayft.storage.staging import UNFINISHED_FILE, mark_unfinished, remove_unfinished, unfinished_files


def recipe_text(config: Config) -> str:
    """config.yaml: a recipe that repeats the run."""
    settings = config.model_dump(exclude=settings_with(OnResume.NOT_STORED), exclude_none=True)
    for name in ("dataset", "val_dataset"):
        settings[name] = [storage.as_shipped(anchored(entry)) for entry in settings[name]]
    settings["model"] = storage.as_shipped(config.model)
    for name in settings.keys() & {"adapter", "ref_model", "teacher_model"}:
        settings[name] = storage.as_shipped(settings[name])
    if config.chat_template:
        settings["chat_template"] = storage.as_shipped(storage.absolute(config.chat_template))
    return yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)


class Records:
    def __init__(
        self, config: ResolvedConfig, plan: Plan, run: Run, folder: OutputFolder, log: Log, warn: Callable[[str], None]
    ) -> None:
        self._config = config.as_config()
        self._plan = plan
        # A run from an earlier version goes on in this one's format.
        self._run = run.model_copy(update={"format_version": FORMAT_VERSION, "model_files": None})
        # A run that is made longer keeps its earlier model usable, until the new one is ready.
        keeps_model = folder.has_whole_model and config.lr_restarts and not config.overwrite_output_dir
        self.earlier_model_files = folder.model_files if keeps_model else []
        self._run.model_files = self.earlier_model_files or None
        self._warn = warn
        self._line_of = LineNumbers()
        self._checkpoints = CheckpointCommitter(config, self._run, self._save_lines)
        self.training_rows = RowStats()
        self.validation_rows = RowStats()
        self.totals = Totals()
        # If the saved model is not the last step's.
        self.best_step: int | None = None

        # From here on the list is in the model's folder, since run.json is about to lose it.
        if folder.has_whole_model and not keeps_model:
            mark_unfinished(folder.model_dir, folder.model_files)
        rejected = self._path(rejected_file(config.output_dir))
        if config.overwrite_output_dir:
            self._remove_earlier_run(rejected)
        if config.overwrite_output_dir or not folder.run or folder.run.identity != run.identity:
            remove_held_out(config.output_dir)
        # First, because it shows that the other files are rayft's.
        self._run.write(config.output_dir)
        storage.write_json(self._path("plan.json"), asdict(plan))
        self._write_recipe()
        self._metrics = JsonLinesFile(self._path(METRICS_FILE))
        self._rejected = JsonLinesFile(rejected)
        self._log = RunLog(self._path("run.log"), log)

    def add(self, event: Event | None) -> None:
        self._log.copy_new_lines()
        if isinstance(event, Metrics):
            self._metrics.append([event.values])
            self.totals.add(event.values)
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
        model_files = unfinished_files(model_dir)
        if not model_files:
            cure = "Use an output_dir that all nodes share."
            raise TrainingError(f"The workers finished, but the model is not in {model_dir}. {cure}")
        totals = self._totals_at(self.best_step) if self.best_step else self.totals
        record = describe_training(self._config, self._run, RowCounts.of(self.training_rows), totals)
        write_card(model_dir, record)
        write_record(model_dir, record)
        fill_in_lines(self._rejected, self._line_of)
        self._save_lines(whole=True)
        steps = self.totals.last["step"]
        result = {"steps": steps, "loss": self.totals.last_finite_loss, "eval_loss": totals.last.get("eval_loss")}
        self._run.write(self._config.output_dir, result=result, model_files=model_files)
        storage.remove(storage.join(model_dir, UNFINISHED_FILE))
        try:
            self._checkpoints.retention.drop_optimizer_state()
            remove_held_out(self._config.output_dir)
        except OSError as error:
            self._warn(f"The run is finished, but files that it no longer needs stay: {first_line(error)}")
        return result

    def saved_step(self) -> int | None:
        """That of the newest checkpoint. It is known also when the storage is gone."""
        known = self._checkpoints.retention.newest_step
        if known:
            return known
        with storage.without_waiting(), suppress(OSError):
            return max(checkpoint_steps(self._config.output_dir), default=None)
        return None

    def note_failure(self, error: Exception) -> None:
        with storage.without_waiting(), suppress(OSError, LeaseLost):
            self._run.write(self._config.output_dir, failure=printable(str(error)))

    def close(self) -> None:
        """What the checkpoints need is already stored."""
        with storage.without_waiting(), suppress(OSError, LeaseLost):
            self._save_lines(whole=True)
        self._metrics.file.close()
        self._rejected.file.close()
        self._log.close()

    def _path(self, name: str) -> str:
        return storage.join(self._config.output_dir, name)

    def _remove_earlier_run(self, rejected: str) -> None:
        kept_step = own_step(self._config.output_dir, self._config.resume_from_checkpoint)
        remove_checkpoints_after(self._config.output_dir, kept_step)
        remove_unfinished(self._path("model"))
        storage.remove(self._path(REPORT_FILE))
        with suppress(OSError):
            remove_growing(self._path("run.log"))
        # A checkpoint that stays needs its first lines.
        if not kept_step:
            remove_growing(self._path(METRICS_FILE))
            remove_growing(rejected)

    def _write_recipe(self) -> None:
        storage.write(self._path("config.yaml"), recipe_text(self._config).encode())

    def _save_lines(self, whole: bool = False) -> None:
        self._metrics.file.save(whole)
        self._rejected.file.save(whole)

    def _add_rows(self, outcomes: RowOutcomes) -> None:
        stats = self.validation_rows if outcomes.validation else self.training_rows
        stats.add(outcomes)
        self._line_of.learn(outcomes.line_spans)
        self._rejected.append([reject_values(row, self._line_of.if_near(row.origin)) for row in outcomes.rejects])

    def _totals_at(self, step: int) -> Totals:
        folder = checkpoint_folder(self._config.output_dir, step)
        totals = read_totals(folder, CheckpointIndex.read(folder))
        # A checkpoint of save_steps is taken before the step's evaluation.
        for line in self._metrics.lines():
            if "eval_loss" in line:
                totals.add(line)
        return totals

    def _begin_checkpoint(self, saving: Saving) -> None:
        records = RecordsAtStep(
            rows=RowsSoFar(training=RowCounts.of(self.training_rows), validation=RowCounts.of(self.validation_rows)),
            totals=self.totals.model_copy(deep=True),
            lines={METRICS_FILE: self._metrics.count, REJECTED_FILE: self._rejected.count},
            recipe=recipe_text(self._config).encode(),
        )
        self._checkpoints.begin(saving, records)

    def _roll_back_to(self, checkpoint: str | None) -> None:
        """The steps after the checkpoint will be taken again, so their records go."""
        if checkpoint is None:
            self.training_rows = RowStats()
            self.validation_rows = RowStats()
            self.totals = Totals()
            self._checkpoints.roll_back_to(None)
            self._metrics.replace([])
            self._rejected.replace([])
            return
        index = CheckpointIndex.read(checkpoint)
        self.training_rows = index.rows.training.as_stats()
        self.validation_rows = index.rows.validation.as_stats()
        self.totals = read_totals(checkpoint, index)
        metrics, rejected = lines_at(checkpoint, index, self._warn)
        self._checkpoints.roll_back_to(index)
        self._metrics.replace(metrics)
        self._rejected.replace(rejected)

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
