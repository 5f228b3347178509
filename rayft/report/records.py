"""The files in output_dir that describe a run."""

from __future__ import annotations

import json
import re
import tempfile
import time
from dataclasses import asdict
from typing import Any

import yaml

from rayft import storage
from rayft.config import Config
from rayft.data.examples import Tally
from rayft.data.lines import LineNumbers
from rayft.data.rejects import Account
from rayft.errors import InputError, first_line
from rayft.loop.events import Event, Metrics
from rayft.plan.choice import Plan
from rayft.report.logs import Log

_UPLOAD_SECONDS = 15
_COLOURS = re.compile(rb"\x1b\[[0-9;]*m")
# These describe one launch, not the run.
_NOT_SAVED = {"address", "overwrite_output_dir"}


class GrowingFile:
    """Can be read while it grows. An object store cannot append, so there it is uploaded anew from time to time."""

    def __init__(self, location: str) -> None:
        self.location, self.remote = location, storage.is_uri(location)
        self._file = tempfile.TemporaryFile() if self.remote else open(location, "w+b")  # noqa: SIM115 (see close)
        self._uploaded_at, self._uploaded_size = -float(_UPLOAD_SECONDS), -1

    def append(self, content: bytes) -> None:
        self._file.write(content)
        self._file.flush()
        if time.monotonic() - self._uploaded_at >= _UPLOAD_SECONDS:
            self.publish()

    def publish(self) -> None:
        if self.remote and self._file.tell() != self._uploaded_size:
            self._file.seek(0)
            storage.write(self.location, self._file.read())
            self._uploaded_at, self._uploaded_size = time.monotonic(), self._file.tell()

    def close(self) -> None:
        with self._file:
            self.publish()


def _json_line(values: dict[str, Any]) -> bytes:
    return json.dumps(values).encode() + b"\n"


def recipe_text(config: Config) -> str:
    settings = config.model_dump(exclude=_NOT_SAVED, exclude_none=True)
    for name in ("dataset", "val_dataset"):
        settings[name] = [storage.absolute(entry) for entry in settings[name]]
    if config.chat_template:
        settings["chat_template"] = storage.absolute(config.chat_template)
    return yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)


class Records:
    def __init__(self, config: Config, plan: Plan, log: Log) -> None:
        folder = config.output_dir
        try:
            storage.write(storage.join(folder, "plan.json"), json.dumps(asdict(plan), indent=2).encode() + b"\n")
            storage.write(storage.join(folder, "config.yaml"), recipe_text(config).encode())
            self._metrics, self._rejected, self._log_file = (
                GrowingFile(storage.join(folder, name)) for name in ("metrics.jsonl", "rejected.jsonl", "run.log")
            )
        except OSError as error:
            raise InputError(f"Cannot write to output_dir {folder}: {first_line(error)}") from error
        self._log, self._line = log, LineNumbers()
        self.training, self.validation = Account(), Account()
        self.latest: dict[str, Any] = {}

    def add(self, event: Event | None) -> None:
        self._log_file.append(_COLOURS.sub(b"", self._log.take()))
        if isinstance(event, Metrics):
            self.latest |= event.values
            self._metrics.append(_json_line(event.values))
        elif isinstance(event, Tally):
            (self.validation if event.validation else self.training).add(event)
            for origin, reason, detail in event.rejects:
                row = {"source": origin.source, "line": self._line(origin), "reason": reason, "detail": detail}
                self._rejected.append(_json_line(row))

    def close(self) -> None:
        self.add(None)
        for file in (self._metrics, self._rejected, self._log_file):
            file.close()
