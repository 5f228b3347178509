"""The stored form of a run and of its checkpoints. It is JSON and safetensors, so loading it runs no code.

The names of all fields here are keys in run.json and checkpoint.json. A change to them needs a new format version.
"""

from __future__ import annotations

import json
import re
from collections import Counter
from dataclasses import dataclass, field
from datetime import datetime
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, StringConstraints, ValidationError, field_serializer

from rayft import storage
from rayft.data.rejects import RowStats
from rayft.data.sources.base import CHUNK_BYTES
from rayft.data.steps import Cursor
from rayft.data.windows import WINDOW_BYTES, WINDOW_CHUNKS
from rayft.engine.loss_scale import LossScale
from rayft.errors import InputError

FORMAT_VERSION = 6
RUN_FILE = "run.json"
INDEX_FILE = "checkpoint.json"
_STEP_FOLDER = r"step-(\d{6}|[1-9]\d{6,})"
METRICS_FILE = "metrics.jsonl"
# What reading a missing, cut or changed file raises.
DAMAGE = (FileNotFoundError, ValueError, KeyError, TypeError)

# A cursor counts in windows, so it means nothing under other sizes.
_LAYOUT = {"chunk_bytes": CHUNK_BYTES, "window_chunks": WINDOW_CHUNKS, "window_bytes": WINDOW_BYTES}

# The version that brought each key.
_NEWER_KEYS = {"chat_template_kwargs": 2, "dataset_commits": 2, "model_files": 3, "totals": 3, "record_lines": 3}
_SCHEDULE_START_VERSION = 4

# Files with their CRC-32. No name can lead out of the checkpoint's folder.
Checksums = dict[Annotated[str, StringConstraints(pattern=r"^\w[\w.-]*$")], int]


class _Version(BaseModel):
    format_version: int = FORMAT_VERSION
    layout: dict[str, int] = _LAYOUT


class Run(_Version):
    """run.json: what makes a run this run, and its result once it has one."""

    file_name: ClassVar[str] = RUN_FILE

    identity: dict[str, Any]
    per_device: dict[str, int | None]
    date: datetime
    # What an export needs to know of the data.
    chat_template: str | dict[str, str]
    stop_ids: list[int]
    special_ids: list[int]
    resumed_from: str | None = None
    result: dict[str, Any] | None = None
    # The system prompt of the training rows, if they have one in common.
    system: str | None = None
    # The variables with which the template rendered most of those rows. Version 1 has none.
    chat_template_kwargs: dict[str, Any] = {}
    # The commit that each "owner/name@revision" on the hub stood for. Version 1 has none.
    dataset_commits: dict[str, str] = {}
    # What the finished run has put into model/.
    model_files: list[str] | None = None

    @field_serializer("date")
    def _date_as_text(self, date: datetime) -> str:
        return date.isoformat()

    @classmethod
    def read(cls, folder: str) -> Self:
        return _read(cls, storage.join(folder, cls.file_name))

    def write(self, folder: str, **extra_keys: Any) -> None:
        newer_keys = {key for key, version in _NEWER_KEYS.items() if version > self.format_version}
        content = self.model_dump(exclude=newer_keys)
        if "state" in content and self.format_version < _SCHEDULE_START_VERSION:
            del content["state"]["schedule_start"]
        storage.write_json(storage.join(folder, self.file_name), content | extra_keys)


@dataclass(frozen=True)
class TrainerState:
    """Everything but tensors that the trainer needs to resume. Dropout is seeded anew in each step."""

    cursor: Cursor = field(default_factory=Cursor)
    # The run's progress when warm-up ended.
    warmed_at: float = 0.0
    # The step after which the schedule last started again.
    schedule_start: int = 0
    loss_scale: LossScale = field(default_factory=LossScale)
    skipped_steps: int = 0
    # The best evaluation, and how many have followed it. A metric for which higher is better is stored negated.
    best_step: int | None = None
    best_loss: float | None = None
    evaluations_since_best: int = 0


class Shard(BaseModel):
    """Some parameters with their shapes, and the files that hold them: first the weights, then the optimizer state."""

    parameters: dict[str, list[int]]
    files: Checksums

    @property
    def weights_file(self) -> str:
        return next(iter(self.files))

    def without_optimizer_state(self) -> Shard:
        return Shard(parameters=self.parameters, files={self.weights_file: self.files[self.weights_file]})


class RowCounts(BaseModel):
    kept: int
    truncated: int
    reasons: dict[str, int]

    @classmethod
    def of(cls, stats: RowStats) -> RowCounts:
        return cls(kept=stats.kept, truncated=stats.truncated, reasons=stats.reasons)

    def as_stats(self) -> RowStats:
        return RowStats(kept=self.kept, truncated=self.truncated, reasons=Counter(self.reasons))


class RowsSoFar(BaseModel):
    training: RowCounts
    validation: RowCounts


class Totals(BaseModel):
    """The sums of the lines of metrics.jsonl."""

    examples: int = 0
    tokens: int = 0
    label_tokens: int = 0
    # By name, if there are several.
    sources: dict[str, dict[str, int]] = {}
    # The last step with its epoch and loss, and its evaluation if it has had one.
    last: dict[str, Any] = {}
    # A step that overflowed in fp16 has no loss.
    last_finite_loss: float | None = None

    def add(self, line: dict[str, Any]) -> None:
        if "loss" not in line:
            if line["step"] == self.last.get("step"):
                self.last |= {name: line[name] for name in ("eval_loss", "eval_token_accuracy") if name in line}
            return
        self.examples += line["examples"]
        self.tokens += line["tokens"]
        self.label_tokens += line["label_tokens"]
        for source, counts in line.get("sources", {}).items():
            before = self.sources.get(source, {})
            self.sources[source] = {name: before.get(name, 0) + count for name, count in counts.items()}
        self.last = {name: line[name] for name in ("step", "epoch", "loss")}
        if line["loss"] is not None:
            self.last_finite_loss = line["loss"]


class CheckpointIndex(Run):
    """checkpoint.json. It is written last, so a folder without it is no checkpoint."""

    file_name: ClassVar[str] = INDEX_FILE

    state: TrainerState
    shards: list[Shard]
    rows: RowsSoFar
    # The files that are no shards: the recipe and, before version 3, copies of the metrics and the rejected rows.
    records: Checksums
    # Whether save_steps asked for this checkpoint.
    scheduled: bool
    # From version 3 on: the sums of the run's metrics, and how many lines they and the rejected rows had.
    totals: Totals | None = None
    record_lines: dict[str, int] = {}

    @property
    def run(self) -> Run:
        return Run(**dict(self))

    @property
    def shapes(self) -> dict[str, list[int]]:
        """Of all parameters, by their stored names."""
        return {name: shape for shard in self.shards for name, shape in shard.parameters.items()}

    @property
    def resumable(self) -> bool:
        return all(len(shard.files) > 1 for shard in self.shards)


_Stored = TypeVar("_Stored", bound=_Version)


def _read(kind: type[_Stored], location: str) -> _Stored:
    # Not pydantic's own JSON, which refuses the surrogates that stand for a name's bytes that are not UTF-8.
    content = json.loads(storage.read(location))
    try:
        # First the version alone, since a newer format may not pass the other checks.
        version = _Version.model_validate(content)
        if version.format_version > FORMAT_VERSION or version.layout != _LAYOUT:
            raise InputError("This run was saved by a newer rayft. Upgrade to resume it.")
        return kind.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        raise ValueError(": ".join([*map(str, first["loc"][:1]), first["msg"]])) from None


def checkpoint_folder(output_dir: str, step: int) -> str:
    return storage.join(output_dir, f"checkpoints/step-{step:06}")


def checkpoint_files(output_dir: str) -> dict[int, list[str]]:
    """The names of the files of each step's folder, complete or not. The newest comes last."""
    by_step: dict[int, list[str]] = {}
    for path in storage.file_sizes(storage.join(output_dir, "checkpoints")):
        match = re.fullmatch(rf"{_STEP_FOLDER}/([^/]+)", path)
        if match:
            by_step.setdefault(int(match[1]), []).append(match[2])
    return dict(sorted(by_step.items()))


def steps_with_a_folder(output_dir: str) -> list[int]:
    """Also those whose folder is empty."""
    matches = [re.fullmatch(_STEP_FOLDER, name) for name in storage.children(storage.join(output_dir, "checkpoints"))]
    return sorted(int(match[1]) for match in matches if match)


def checkpoint_steps(output_dir: str) -> list[int]:
    """Those of the complete checkpoints. The newest comes last."""
    return [step for step, names in checkpoint_files(output_dir).items() if INDEX_FILE in names]


def own_step(output_dir: str, checkpoint: str | None) -> int:
    """The step of a checkpoint in this output folder, and 0 for any other."""
    if not checkpoint:
        return 0
    for step in checkpoint_steps(output_dir):
        if storage.same(checkpoint_folder(output_dir, step), checkpoint):
            return step
    return 0


def tensor_key(parameter: str, part: str) -> str:
    """The name in a shard's files of a parameter's weight, or of a part of its optimizer state."""
    return parameter if part == "weight" else f"{parameter}:{part}"


def split_tensor_key(key: str) -> tuple[str, str]:
    """The inverse of `tensor_key`."""
    parameter, _, part = key.partition(":")
    return parameter, part or "weight"
