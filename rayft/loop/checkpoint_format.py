"""The stored form of a run and of its checkpoints. It is JSON and safetensors, so loading it runs no code."""

from __future__ import annotations

import json
import re
from dataclasses import asdict, dataclass, field
from datetime import datetime
from typing import Any

from rayft import storage
from rayft.data.examples import Cursor
from rayft.data.rejects import Account
from rayft.data.sources.base import CHUNK_BYTES
from rayft.data.windows import WINDOW_BYTES, WINDOW_CHUNKS
from rayft.errors import InputError
from rayft.loop.scaling import LossScale

FORMAT_VERSION = 1
RUN_FILE = "run.json"
INDEX_FILE = "checkpoint.json"
RECORDS = ("metrics.jsonl", "rejected.jsonl")
# A cursor counts in windows, so it means nothing under other sizes.
_LAYOUT = {"chunk_bytes": CHUNK_BYTES, "window_chunks": WINDOW_CHUNKS, "window_bytes": WINDOW_BYTES}


@dataclass
class Run:
    """What makes a run this run, and its result once it has one."""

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

    def as_json(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, "layout": _LAYOUT} | asdict(self) | {"date": self.date.isoformat()}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Run:
        if fields["format_version"] > FORMAT_VERSION or fields["layout"] != _LAYOUT:
            raise InputError("This run was saved by a newer rayft. Upgrade to go on with it.")
        own = {name: fields[name] for name in cls.__dataclass_fields__ if name in fields}
        own["date"] = datetime.fromisoformat(fields["date"])
        return cls(**own)

    def check(self, now: Run) -> None:
        changed = [
            f"  {name} was {json.dumps(value)}, and is now {json.dumps(now.identity[name])}"
            for name, value in self.identity.items()
            if value != now.identity[name]
        ]
        if changed:
            cure = "Undo that to go on with it, choose another --output_dir, or add --overwrite_output_dir."
            if self.resumed_from:
                cure = "Undo that to go on with it. To train its weights in a new way, see `rayft export`."
            raise InputError("\n".join(["The earlier run differs from this one:", *changed, cure]))


@dataclass(frozen=True)
class RunState:
    """Everything but tensors that the loop needs to go on. Dropout is seeded anew in each step."""

    cursor: Cursor = field(default_factory=Cursor)
    warmed_at: float = 0.0
    loss_scale: LossScale = field(default_factory=LossScale)
    skipped_steps: int = 0
    # The evaluation with the lowest loss, and how many have followed it.
    best_step: int | None = None
    best_loss: float | None = None
    evaluations_since_best: int = 0


@dataclass(frozen=True)
class Shard:
    """Some parameters with their shapes, and the files that hold them with their CRC-32: weights, then optimizer."""

    parameters: dict[str, list[int]]
    files: dict[str, int]


@dataclass
class Index:
    """Written last. A folder without it is no checkpoint."""

    run: Run
    state: RunState
    training: Account
    validation: Account
    shards: list[Shard]
    # The CRC-32 of the files that are no shards, and whether save_steps asked for this checkpoint.
    records: dict[str, int]
    scheduled: bool

    @property
    def resumable(self) -> bool:
        return all(len(shard.files) > 1 for shard in self.shards)

    def write(self, folder: str) -> None:
        fields = self.run.as_json() | {"state": asdict(self.state), "shards": [asdict(shard) for shard in self.shards]}
        rows = {"training": self.training.as_json(), "validation": self.validation.as_json()}
        storage.write_json(
            storage.join(folder, INDEX_FILE),
            fields | {"rows": rows, "records": self.records, "scheduled": self.scheduled},
        )

    @classmethod
    def read(cls, folder: str) -> Index:
        fields = json.loads(storage.read(storage.join(folder, INDEX_FILE)))
        run, cursor = Run.from_json(fields), fields["state"]["cursor"]
        cursor, scale = Cursor(**cursor | {"place": tuple(cursor["place"])}), LossScale(**fields["state"]["loss_scale"])
        state = RunState(**fields["state"] | {"cursor": cursor, "loss_scale": scale})
        training, validation = (Account.from_json(fields["rows"][name]) for name in ("training", "validation"))
        shards = [Shard(**shard) for shard in fields["shards"]]
        if not all(
            re.fullmatch(r"\w[\w.-]*", name)
            for files in [fields["records"], *(s.files for s in shards)]
            for name in files
        ):
            raise ValueError("it names a file outside its folder")
        return cls(run, state, training, validation, shards, fields["records"], fields["scheduled"])


def checkpoint_folder(output_dir: str, step: int) -> str:
    return storage.join(output_dir, f"checkpoints/step-{step:06}")


def checkpoint_steps(output_dir: str, complete: bool = True) -> list[int]:
    """The newest comes last."""
    names = storage.children(storage.join(output_dir, "checkpoints"))
    steps = sorted(int(found[1]) for name in names if (found := re.fullmatch(r"step-(\d{6,})", name)))
    return [
        s for s in steps if not complete or storage.exists(storage.join(checkpoint_folder(output_dir, s), INDEX_FILE))
    ]


def own_step(output_dir: str, checkpoint: str | None) -> int:
    """The step of a checkpoint in this output folder, and 0 for any other."""
    steps = checkpoint_steps(output_dir) if checkpoint else []
    return next((step for step in steps if storage.same(checkpoint_folder(output_dir, step), checkpoint or "")), 0)
