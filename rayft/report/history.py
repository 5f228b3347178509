"""Reads a run's records back, during the run or after it."""

from __future__ import annotations

import json
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import yaml

from rayft import storage
from rayft.checkpoint.lease import LEASE_FILE
from rayft.config.metrics import OTHER_EVALUATION_KEYS
from rayft.data.prepared import rejected_file
from rayft.errors import InputError, first_line
from rayft.storage.growing import read_growing

# One line of metrics.jsonl or rejected.jsonl.
Line = dict[str, Any]
Status = Literal["finished", "running", "failed", "stopped"]

_SHOWN_REJECTS = 20
# A run counts as running if it renewed its lease this recently.
_ALIVE_SECONDS = 60


@dataclass(frozen=True, kw_only=True)
class TimeBreakdown:
    """Where the time of a run went, in seconds."""

    compute: float
    data_wait: float
    checkpoints: float
    validation: float

    @property
    def total(self) -> float:
        return self.compute + self.data_wait + self.checkpoints + self.validation

    def fraction(self, seconds: float) -> float:
        return seconds / self.total if self.total > 0 else 0.0


@dataclass(frozen=True, kw_only=True)
class History:
    location: str
    settings: dict[str, Any]
    plan: dict[str, Any]
    status: Status
    failure: str | None
    steps: list[Line]
    evaluations: list[Line]
    # The number of rejected rows for each reason.
    rejected: Counter[str]
    first_rejects: list[Line]

    @classmethod
    def read(cls, folder: str) -> History:
        try:
            # dict() refuses a file that holds something else.
            run = dict(json.loads(_read_file(folder, "run.json")))
            plan = dict(json.loads(_read_file(folder, "plan.json")))
            settings = dict(yaml.safe_load(_read_file(folder, "config.yaml")))
            metrics = list(read_lines(folder, "metrics.jsonl"))
            rejected, first_rejects = _read_rejects(folder)
        except (FileNotFoundError, NotADirectoryError):
            raise InputError(f"There is no run in {folder}. Give the output_dir of `rayft train`.") from None
        except (OSError, ValueError, KeyError, TypeError, yaml.YAMLError) as error:
            cure = "Check that it can be reached, and that its files are whole."
            raise InputError(f"Cannot read the run in {folder}: {first_line(error)}\n{cure}") from None
        return cls(
            location=folder,
            settings=settings,
            plan=plan,
            status=_status(folder, run),
            failure=run.get("failure"),
            steps=[line for line in metrics if "loss" in line],
            evaluations=[line for line in metrics if "eval_loss" in line],
            rejected=rejected,
            first_rejects=first_rejects,
        )

    def total(self, metric: str) -> float:
        return sum(line.get(metric, 0) for line in self.steps)

    def result_evaluation(self) -> Line | None:
        """That of the model which the run has saved, or would save now."""
        trained = [line for line in self.evaluations if line["step"]]
        name = self.settings.get("metric_for_best_model", "loss")
        scored = [line for line in trained if line.get(f"eval_{name}") is not None]
        if not scored or not self.settings.get("load_best_model_at_end"):
            return trained[-1] if trained else None
        pick = max if self.settings.get("greater_is_better", name != "loss") else min
        return pick(scored, key=lambda line: line[f"eval_{name}"])

    def time_breakdown(self) -> TimeBreakdown:
        data_wait = self.total("data_wait_seconds")
        # The first step waits for the tokenizers to start, which is not counted.
        startup_wait = self.steps[0]["data_wait_seconds"] if self.steps else 0
        return TimeBreakdown(
            compute=self.total("step_seconds") - data_wait,
            data_wait=data_wait - startup_wait,
            checkpoints=self.total("save_seconds"),
            validation=sum(line.get("eval_seconds", 0) for line in self.evaluations),
        )


def task_metrics(line: Line) -> dict[str, float]:
    """Those of the setting `metrics` in an evaluation's line, and the accuracy and margin of preferences, by name."""
    names = [key.removeprefix("eval_") for key, value in line.items() if key.startswith("eval_") and value is not None]
    shown_elsewhere = ("loss", "token_accuracy", *OTHER_EVALUATION_KEYS)
    return {name: line[f"eval_{name}"] for name in names if name not in shown_elsewhere}


def _read_file(folder: str, name: str) -> bytes:
    return storage.read(storage.join(folder, name))


def read_lines(folder: str, name: str) -> Iterator[Line]:
    return parse_lines(read_growing(storage.join(folder, name)))


def parse_lines(content: bytes) -> Iterator[Line]:
    for text in content.splitlines():
        try:
            line = json.loads(text)
        except ValueError:
            # The last line of a live run may be half written.
            continue
        if isinstance(line, dict):
            yield line


def _read_rejects(folder: str) -> tuple[Counter[str], list[Line]]:
    """Counts all rejected rows by reason, and keeps only the first few."""
    reasons: Counter[str] = Counter()
    first_rejects: list[Line] = []
    for line in read_lines(folder, rejected_file(folder)):
        reasons[line["reason"]] += 1
        if len(first_rejects) < _SHOWN_REJECTS:
            first_rejects.append(line)
    return reasons, first_rejects


def _status(folder: str, run: dict[str, Any]) -> Status:
    if run.get("result"):
        return "finished"
    if run.get("failure"):
        return "failed"
    try:
        lease = json.loads(_read_file(folder, LEASE_FILE))
        lease_age = time.time() - lease["renewed"]
    except (OSError, ValueError, KeyError, TypeError):
        return "stopped"
    return "running" if lease_age < _ALIVE_SECONDS else "stopped"
