"""The files in output_dir that describe a run."""

from __future__ import annotations

import json
import re
import tempfile
import time
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

import yaml

from rayft import storage
from rayft.config import Config
from rayft.data.examples import Reject, Tally
from rayft.data.lines import LineNumbers
from rayft.data.rejects import Account
from rayft.data.sources import anchored
from rayft.errors import TrainingError, printable
from rayft.loop.checkpoint_format import RECORDS, RUN_FILE, Index, Run, own_step
from rayft.loop.events import Began, Chosen, Event, Metrics, Running, Saved, Saving
from rayft.plan.choice import Plan
from rayft.report.card import describe_training, write_card
from rayft.report.checkpoints import Checkpoints
from rayft.report.logs import Log

_UPLOAD_SECONDS = 15
_COLOURS = re.compile(rb"\x1b\[[0-9;]*m")
# These describe one launch, not the run.
_NOT_SAVED = {"address", "overwrite_output_dir", "resume_from_checkpoint"}


class GrowingFile:
    """Can be read while it grows. An object store cannot append, so there it is uploaded anew from time to time."""

    def __init__(self, location: str) -> None:
        self.location, self.remote = location, storage.is_uri(location)
        self._file = tempfile.TemporaryFile() if self.remote else open(location, "a+b")  # noqa: SIM115 (see close)
        self._uploaded_at, self._uploaded_size = -float(_UPLOAD_SECONDS), -1

    def append(self, content: bytes) -> None:
        self._file.write(content)
        self._file.flush()
        if time.monotonic() - self._uploaded_at >= _UPLOAD_SECONDS:
            self.publish()

    def content(self) -> bytes:
        self._file.seek(0)
        return self._file.read()

    def replace(self, content: bytes) -> None:
        self._file.seek(0)
        self._file.truncate()
        self._uploaded_size = -1
        self.append(content)

    def publish(self) -> None:
        if self.remote and self._file.tell() != self._uploaded_size:
            storage.write(self.location, self.content())
            self._uploaded_at, self._uploaded_size = time.monotonic(), self._file.tell()

    def close(self) -> None:
        with self._file:
            self.publish()


def _json_line(values: dict[str, Any]) -> bytes:
    return json.dumps(values).encode() + b"\n"


def reject_line(reject: Reject, line: LineNumbers) -> bytes:
    origin, reason, detail = reject
    return _json_line({"source": origin.source, "line": line(origin), "reason": reason, "detail": detail})


def recipe_text(config: Config) -> str:
    settings = config.model_dump(exclude=_NOT_SAVED, exclude_none=True)
    for name in ("dataset", "val_dataset"):
        settings[name] = [storage.as_shipped(anchored(entry)) for entry in settings[name]]
    settings["model"] = storage.as_shipped(config.model)
    if config.chat_template:
        settings["chat_template"] = storage.as_shipped(storage.absolute(config.chat_template))
    return yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)


class Records:
    """The driver alone writes these. It also completes each checkpoint, with the records as they were at its step."""

    def __init__(self, config: Config, plan: Plan, run: Run, log: Log) -> None:
        self._config, self._run, self._log, self._line = config, run, log, LineNumbers()
        self._plan = plan
        self._checkpoints = Checkpoints(config, run)
        if config.overwrite_output_dir:
            self._checkpoints.remove_after(own_step(config.output_dir, config.resume_from_checkpoint))
            for name in (*RECORDS, "run.log", "model", "report.html"):
                storage.remove(self._place(name))
        storage.write_json(self._place("plan.json"), asdict(plan))
        storage.write_json(self._place(RUN_FILE), run.as_json())
        storage.write(self._place("config.yaml"), recipe_text(config).encode())
        self._files = {name: GrowingFile(self._place(name)) for name in RECORDS}
        self._log_file = GrowingFile(self._place("run.log"))
        self.training, self.validation = Account(), Account()
        self.latest: dict[str, Any] = {}
        self.chosen_step: int | None = None

    def _place(self, name: str) -> str:
        return storage.join(self._config.output_dir, name)

    def add(self, event: Event | None) -> None:
        self._log_file.append(_COLOURS.sub(b"", self._log.take()))
        if isinstance(event, Metrics):
            self.latest |= {name: value for name, value in event.values.items() if value is not None}
            self._files["metrics.jsonl"].append(_json_line(event.values))
        elif isinstance(event, Tally):
            (self.validation if event.validation else self.training).add(event)
            self._files["rejected.jsonl"].append(b"".join(reject_line(reject, self._line) for reject in event.rejects))
        elif isinstance(event, Began):
            self._go_back_to(event.checkpoint)
        elif isinstance(event, Running):
            self._note_what_runs(event)
        elif isinstance(event, Chosen):
            self.chosen_step = event.step
        elif isinstance(event, Saving):
            files = {name: file.content() for name, file in self._files.items()}
            files["config.yaml"] = recipe_text(self._config).encode()
            self._checkpoints.begin(event, self.training + Account(), self.validation + Account(), files)
        elif isinstance(event, Saved):
            self._checkpoints.add(event)

    def _note_what_runs(self, running: Running) -> None:
        plan = replace(
            self._plan,
            strategy=running.strategy,
            attention=running.attention,
            compile=running.compile,
            onednn=running.onednn,
            share_prefixes=self._plan.share_prefixes and running.can_share_prefixes,
            two_lanes=self._plan.two_lanes and running.can_use_lanes,
        )
        if plan.strategy != self._plan.strategy:
            reason = f"fsdp: the workers cannot load DeepSpeed. The estimates are those of {self._plan.strategy}."
            plan = replace(plan, fsdp_shard_size=plan.num_workers, reasons=[reason, *plan.reasons[1:]])
        self._config = self._config.model_copy(update={"strategy": plan.strategy, "compile": plan.compile})
        storage.write_json(self._place("plan.json"), asdict(plan))
        storage.write(self._place("config.yaml"), recipe_text(self._config).encode())

    def _go_back_to(self, checkpoint: str | None) -> None:
        """The steps after it will be taken again, so their records go."""
        index = Index.read(checkpoint) if checkpoint else None
        self.training, self.validation = (index.training, index.validation) if index else (Account(), Account())
        self._checkpoints.remove_after(index.state.cursor.step if index else 0)
        for name, file in self._files.items():
            file.replace(storage.read(storage.join(checkpoint, name)) if checkpoint else b"")
        lines = self._files["metrics.jsonl"].content().splitlines()
        self.latest = {name: value for line in lines for name, value in json.loads(line).items() if value is not None}

    @property
    def saved_step(self) -> int:
        return self._checkpoints.newest_step()

    def finish(self) -> dict[str, Any]:
        if not storage.exists(self._place("model/generation_config.json")):
            raise TrainingError(f"The workers finished, but the model is not in {self._place('model')}.")
        lines = list(map(json.loads, self._files["metrics.jsonl"].content().splitlines()))
        record = describe_training(
            self._config, self._run, self.training, lines, self.chosen_step or self.latest["step"]
        )
        write_card(self._place("model"), record)
        eval_loss = record["result"].get("eval_loss")
        result = {"steps": self.latest["step"], "loss": self.latest["loss"], "eval_loss": eval_loss}
        for file in self._files.values():
            file.publish()
        storage.write_json(self._place(RUN_FILE), replace(self._run, result=result).as_json())
        self._checkpoints.drop_optimizer_state()
        return result

    def note_failure(self, error: Exception) -> None:
        with suppress(OSError):
            storage.write_json(self._place(RUN_FILE), self._run.as_json() | {"failure": printable(str(error))})

    def close(self) -> None:
        self.add(None)
        for file in (*self._files.values(), self._log_file):
            file.close()
