"""Finds what a folder or an id holds: a run, a checkpoint, an adapter or a model."""

from __future__ import annotations

import json
import os
from typing import Any

import yaml

from rayft import storage
from rayft.config import Config
from rayft.data.vocabulary import load_tokenizer
from rayft.errors import InputError, first_line
from rayft.launch.output import findable, with_absolute_paths
from rayft.launch.resume import model_digest, read_checkpoint
from rayft.loop.checkpoint import DAMAGE
from rayft.loop.checkpoint_format import INDEX_FILE, RUN_FILE, checkpoint_folder, checkpoint_steps
from rayft.loop.trained import Trained, local_folder
from rayft.report.card import RECORD_FILE, describe_training, read_record
from rayft.report.history import read_lines


def find_trained(name: str, base: str | None, trust_remote_code: bool) -> Trained:
    """`base` is the model that it was trained from, if that has moved."""
    location = findable(name)
    try:
        if storage.is_uri(location) or os.path.exists(location):
            return _in_folder(location, base, trust_remote_code)
    except InputError:
        raise
    except (OSError, yaml.YAMLError, *DAMAGE) as error:
        raise InputError(f"Cannot read {location}: {first_line(error)}") from None
    if name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise InputError(f"There is no folder {location}.")
    return Trained("model", name, Config(model=name, trust_remote_code=trust_remote_code), {})


def _in_folder(location: str, base: str | None, trust_remote_code: bool) -> Trained:
    def has(name: str) -> bool:
        return storage.exists(storage.join(location, name))

    settings: dict[str, Any] = {}
    if has(RUN_FILE) or has(INDEX_FILE):
        settings = yaml.safe_load(storage.read(storage.join(location, "config.yaml")))
    if has(RUN_FILE):
        if not (has("model") or (steps := checkpoint_steps(location))):
            raise InputError(f"The run in {location} has neither a model nor a checkpoint yet.")
        location = storage.join(location, "model") if has("model") else checkpoint_folder(location, steps[-1])

    def config(record: dict[str, Any], **changes: Any) -> Config:
        # What is stored cannot allow code to run.
        changes |= {"chat_template": None, "trust_remote_code": trust_remote_code}
        return with_absolute_paths(Config(**record.get("settings", {}) | settings | changes))

    if has(INDEX_FILE):
        index, trained_with = read_checkpoint(location), config({}, model=base or settings["model"])
        lines = read_lines(storage.join(location, "metrics.jsonl"))
        record = describe_training(trained_with, index.run, index.training, lines, index.state.cursor.step)
        return _on_its_base(Trained("checkpoint", location, trained_with, record, index.run.chat_template))
    record = read_record(location) if has(RECORD_FILE) else {}
    if has("adapter_config.json"):
        adapter = json.loads(storage.read(storage.join(location, "adapter_config.json")))
        trained_with, template = config(record, model=base or adapter["base_model_name_or_path"]), None
        if has("tokenizer_config.json"):
            own = Config(model=local_folder(location), trust_remote_code=trust_remote_code)
            template = load_tokenizer(own)[0].chat_template
        return _on_its_base(Trained("adapter", location, trained_with, record, template))
    if has("config.json"):
        return Trained("model", location, config(record, model=location, model_revision=None, quant_bits=None), record)
    raise InputError(f"{location} holds no run, checkpoint, adapter or model.")


def _on_its_base(trained: Trained) -> Trained:
    config, wanted = trained.config, trained.record.get("base_digest")
    moved = config.model.startswith(("/", ".")) and not os.path.isdir(config.model)
    # A hub model is known by its name and commit, which say nothing about a local copy of it.
    comparable = wanted and not ("@" in wanted and os.path.isdir(config.model))
    if moved or (comparable and model_digest(config.model, config.model_revision) != wanted):
        raise InputError(
            f"{config.model} is not the model that {trained.location} was trained from. Give that as --base_model."
        )
    return trained
