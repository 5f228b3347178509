"""training.json: what a saved model says of its training, for programs."""

from __future__ import annotations

import json
import os
from typing import Any

from rayft import storage
from rayft.checkpoint.format import RowCounts, Run, Totals
from rayft.config import Config
from rayft.config.declaration import OnResume
from rayft.config.lookup import settings_with
from rayft.data.sources import anchored
from rayft.errors import InputError

RECORD_FILE = "training.json"
FORMAT_VERSION = 5


def describe_training(config: Config, run: Run, rows: RowCounts, totals: Totals) -> dict[str, Any]:
    """The record of the weights after the steps that `totals` sums up."""
    settings = settings_with(OnResume.FIXED) | {"model_revision", "torch_dtype"}
    others = config.model_dump(include={"ref_model", "teacher_model"}, exclude_none=True)
    return {
        "format_version": FORMAT_VERSION,
        "base_model": _public_name(config.model),
        "base_is_on_the_hub": not os.path.isabs(config.model) and not storage.is_uri(config.model),
        "base_digest": run.identity["model"],
        "adapter": config.adapter and _public_name(config.adapter),
        **{name: _public_name(location) for name, location in others.items()},
        "system": run.system or config.system,
        "chat_template_kwargs": run.chat_template_kwargs,
        "settings": config.model_dump(include=settings, exclude_none=True),
        "data": {
            "sources": [_public_name(anchored(entry)) for entry in config.dataset],
            "commits": run.dataset_commits,
            "rows": rows.model_dump(),
            "examples": totals.examples,
            "tokens": totals.tokens,
            "label_tokens": totals.label_tokens,
        },
        "result": totals.last,
    }


def _public_name(location: str) -> str:
    """The record may be published, so it names no folder or bucket."""
    if storage.is_uri(location) or location.startswith(("/", ".", "~")):
        return storage.basename(location)
    return location


def write_record(folder: str, record: dict[str, Any]) -> None:
    storage.write_json(storage.join(folder, RECORD_FILE), record)


def read_record(folder: str) -> dict[str, Any]:
    record = json.loads(storage.read(storage.join(folder, RECORD_FILE)))
    if record["format_version"] > FORMAT_VERSION:
        raise InputError(f"{folder} was saved by a newer rayft. Upgrade to use it.")
    return record
