"""training.json: what a saved model says of its training, for programs."""

from __future__ import annotations

import json
import os
from posixpath import basename
from typing import Any

from rayft import storage
from rayft.checkpoint.format import RowCounts, Run
from rayft.config import Config
from rayft.config.declaration import OnResume
from rayft.config.settings import settings_with
from rayft.data.sources import anchored
from rayft.errors import InputError

RECORD_FILE = "training.json"
FORMAT_VERSION = 2


def describe_training(config: Config, run: Run, rows: RowCounts, metrics_jsonl: bytes, step: int) -> dict[str, Any]:
    """The record of the weights after `step`."""
    lines = [json.loads(line) for line in metrics_jsonl.splitlines()]
    steps = [line for line in lines if "loss" in line and line["step"] <= step]
    result = {name: steps[-1][name] for name in ("step", "epoch", "loss")}
    for line in lines:
        if line["step"] == step:
            result |= {name: line[name] for name in ("eval_loss", "eval_token_accuracy") if name in line}
    settings = settings_with(OnResume.FIXED) | {"model_revision", "torch_dtype"}
    return {
        "format_version": FORMAT_VERSION,
        "base_model": _public_name(config.model),
        "base_is_on_the_hub": not os.path.isabs(config.model),
        "base_digest": run.identity["model"],
        "system": run.system or config.system,
        "chat_template_kwargs": run.chat_template_kwargs,
        "settings": config.model_dump(include=settings, exclude_none=True),
        "data": {
            "sources": [_public_name(anchored(entry)) for entry in config.dataset],
            "commits": run.dataset_commits,
            "rows": rows.model_dump(),
            "examples": sum(line["examples"] for line in steps),
            "tokens": sum(line["tokens"] for line in steps),
            "label_tokens": sum(line["label_tokens"] for line in steps),
        },
        "result": result,
    }


def _public_name(location: str) -> str:
    """The record may be published, so it names no folder or bucket."""
    if storage.is_uri(location) or location.startswith(("/", ".", "~")):
        return basename(storage.split_query(location)[0].rstrip("/"))
    return location


def write_record(folder: str, record: dict[str, Any]) -> None:
    storage.write_json(storage.join(folder, RECORD_FILE), record)


def read_record(folder: str) -> dict[str, Any]:
    record = json.loads(storage.read(storage.join(folder, RECORD_FILE)))
    if record["format_version"] > FORMAT_VERSION:
        raise InputError(f"{folder} was saved by a newer rayft. Upgrade to use it.")
    return record
