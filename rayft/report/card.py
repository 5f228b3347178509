"""What a saved model says of its training: training.json for programs, and a model card for people."""

from __future__ import annotations

import json
import os
import re
from posixpath import basename
from typing import Any

import yaml

from rayft import storage
from rayft.config import Config
from rayft.data.rejects import Account
from rayft.data.sources import anchored
from rayft.errors import InputError
from rayft.loop.checkpoint_format import Run

RECORD_FILE = "training.json"
FORMAT_VERSION = 1
_NO_SETTINGS = {"model", "tokenizer", "chat_template", "dataset", "val_dataset"}


def _short(location: str) -> str:
    """The card may be published, so it names no folder or bucket."""
    is_place = storage.is_uri(location) or location.startswith(("/", ".", "~"))
    return basename(storage.split_query(location)[0].rstrip("/")) if is_place else location


def describe_training(
    config: Config, run: Run, rows: Account, lines: list[dict[str, Any]], step: int
) -> dict[str, Any]:
    """Of the weights after `step`. `lines` are those of metrics.jsonl."""
    steps = [line for line in lines if "loss" in line and line["step"] <= step]
    scores = [line for line in lines if "eval_loss" in line and line["step"] == step]
    names = {*run.identity, "model_revision", "torch_dtype"} - _NO_SETTINGS
    data: dict[str, Any] = {"sources": [_short(anchored(entry)) for entry in config.dataset], "rows": rows.as_json()}
    data |= {name: sum(line[name] for line in steps) for name in ("examples", "tokens", "label_tokens")}
    result = {name: steps[-1][name] for name in ("step", "epoch", "loss")}
    result |= {name: line[name] for line in scores for name in ("eval_loss", "eval_token_accuracy") if name in line}
    return {
        "format_version": FORMAT_VERSION,
        "base_model": _short(config.model),
        "base_is_on_the_hub": not os.path.isabs(config.model),
        "base_digest": run.identity["model"],
        "system": run.system or config.system,
        "settings": config.model_dump(include=names, exclude_none=True),
        "data": data,
        "result": result,
    }


def read_record(folder: str) -> dict[str, Any]:
    record = json.loads(storage.read(storage.join(folder, RECORD_FILE)))
    if record["format_version"] > FORMAT_VERSION:
        raise InputError(f"{folder} was saved by a newer rayft. Upgrade to use it.")
    return record


def write_card(folder: str, record: dict[str, Any]) -> None:
    is_adapter = storage.exists(storage.join(folder, "adapter_config.json"))
    header = {"library_name": "peft" if is_adapter else "transformers", "pipeline_tag": "text-generation"}
    header |= {"base_model": record["base_model"]} if record["base_is_on_the_hub"] else {}
    loader = "peft.AutoPeftModelForCausalLM" if is_adapter else "transformers.AutoModelForCausalLM"
    parts = [
        f"---\n{yaml.safe_dump(header | {'tags': ['rayft', 'sft']})}---",
        f"# A fine-tuned {'LoRA adapter' if is_adapter else 'model'}",
        f"It was trained with rayft, and loads with `{loader}`. Use the chat template and the generation settings in "
        "this folder" + (", and the system prompt below." if record["system"] else "."),
        _section("Base model", {"name": record["base_model"]}),
        *([_section("System prompt", {"system": record["system"]})] if record["system"] else []),
        *(_section(name.capitalize(), record[name]) for name in ("result", "data", "settings")),
    ]
    storage.write(storage.join(folder, "README.md"), "\n\n".join(parts).encode() + b"\n")
    storage.write_json(storage.join(folder, RECORD_FILE), record)


def _section(title: str, values: dict[str, Any]) -> str:
    """Users' text stays text, inside a fence that it cannot close."""
    text = yaml.safe_dump(values, sort_keys=False, allow_unicode=True)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"## {title}\n\n{fence}yaml\n{text}{fence}"
