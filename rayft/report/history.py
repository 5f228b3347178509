"""Reads a run's records back, while it goes or afterwards."""

from __future__ import annotations

import json
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

import yaml

from rayft import storage
from rayft.errors import InputError, first_line

Line = dict[str, Any]
_SHOWN_REJECTS = 20
_ALIVE_SECONDS = 60


def _lines(location: str) -> Iterator[Line]:
    """The last line of a live run may be half written."""
    with suppress(FileNotFoundError):
        for text in storage.read(location).splitlines():
            with suppress(ValueError):
                if isinstance(line := json.loads(text), dict):
                    yield line


def read_lines(location: str) -> list[Line]:
    return list(_lines(location))


@dataclass(frozen=True)
class History:
    location: str
    settings: dict[str, Any]
    plan: dict[str, Any]
    # finished, running, failed or stopped
    status: str
    failure: str | None
    steps: list[Line]
    evaluations: list[Line]
    rejected: Counter[str]
    first_rejects: list[Line]

    @classmethod
    def read(cls, folder: str) -> History:
        def text(name: str) -> bytes:
            return storage.read(storage.join(folder, name))

        try:
            run, plan = dict(json.loads(text("run.json"))), dict(json.loads(text("plan.json")))
            settings, lines = (
                dict(yaml.safe_load(text("config.yaml"))),
                read_lines(storage.join(folder, "metrics.jsonl")),
            )
            rejects = _lines(storage.join(folder, "rejected.jsonl"))
            first = list(islice(rejects, _SHOWN_REJECTS))
            rejected = Counter(line["reason"] for line in first) + Counter(line["reason"] for line in rejects)
        except (FileNotFoundError, NotADirectoryError):
            raise InputError(f"There is no run in {folder}. Give the output_dir of `rayft train`.") from None
        except (OSError, ValueError, KeyError, TypeError, yaml.YAMLError) as error:
            raise InputError(f"Cannot read the run in {folder}: {first_line(error)}") from None
        status = "finished" if run.get("result") else "failed" if run.get("failure") else "stopped"
        with suppress(OSError, ValueError, KeyError, TypeError):
            if status == "stopped" and time.time() - json.loads(text("lease.json"))["renewed"] < _ALIVE_SECONDS:
                status = "running"
        steps, evaluations = ([line for line in lines if key in line] for key in ("loss", "eval_loss"))
        return cls(folder, settings, plan, status, run.get("failure"), steps, evaluations, rejected, first)

    def total(self, name: str) -> float:
        return sum(line.get(name, 0) for line in self.steps)

    def seconds(self) -> dict[str, float]:
        """Where the time went. The first step's wait is the tokenizers' start."""
        waited, first = self.total("data_wait_seconds"), self.steps[0]["data_wait_seconds"] if self.steps else 0
        return {
            "compute": self.total("step_seconds") - waited,
            "waiting for data": waited - first,
            "checkpoints": self.total("save_seconds"),
            "validation": sum(line.get("eval_seconds", 0) for line in self.evaluations),
        }
