"""Finds what a folder or an id holds: a run, a checkpoint, an adapter or a model."""

from __future__ import annotations

import json
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from rayft import storage
from rayft.checkpoint.digests import adapter_digest, model_digest
from rayft.checkpoint.format import DAMAGE, INDEX_FILE, RUN_FILE, checkpoint_folder, checkpoint_steps
from rayft.checkpoint.reading import read_index, read_totals
from rayft.checkpoint.trained import TrainedModel
from rayft.checkpoint.training_record import RECORD_FILE, describe_training, read_record
from rayft.config import Config
from rayft.config.declaration import OnResume
from rayft.config.lookup import old_defaults, settings_with
from rayft.data.sources.streams import reading
from rayft.errors import InputError, first_line
from rayft.model.result_files import read_chat_template
from rayft.paths import read_path, with_absolute_paths
from rayft.storage.adapters import adapter_folder, is_on_the_hub
from rayft.storage.models import loadable
from rayft.storage.staging import UNFINISHED_FILE


def find_trained(name: str, base: str | None, trust_remote_code: bool, base_flag: str = "--base_model") -> TrainedModel:
    """`base` is the model that it was trained from, if that has moved. The user gives it as `base_flag`."""
    location = read_path(name)
    try:
        if storage.is_uri(location) or os.path.exists(location):
            trained = _in_folder(location, base, trust_remote_code)
            if trained.kind != "model":
                _check_base_model(trained, base_flag)
            return replace(trained, named_folder=location)
    except InputError:
        raise
    except (OSError, yaml.YAMLError, *DAMAGE) as error:
        cure = "Check that it can be reached, and that its files are whole."
        raise InputError(f"Cannot read {location}: {first_line(error)}\n{cure}") from None
    if name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise InputError(f"There is no folder {location}. Check the path, or give an id on the hub as owner/name.")
    config = Config(model=name, trust_remote_code=trust_remote_code)
    return TrainedModel(kind="model", location=name, config=config, base=(base, None) if base else None)


def find_base(trained: TrainedModel) -> TrainedModel:
    """The model that `trained` was trained from."""
    if trained.kind != "model":
        return TrainedModel(kind="model", location=trained.config.model, config=trained.config)
    if not trained.base:
        raise InputError(f"{trained.location} does not say what it was trained from. Give that as --base_model.")
    name, revision = trained.base
    base = find_trained(name, None, trained.config.trust_remote_code)
    config = base.config.replace(model_revision=revision or base.config.model_revision)
    return replace(base, config=config)


def find_start(trained: TrainedModel) -> TrainedModel:
    """The model as the training of `trained` found it: its base, with the adapter that it continued."""
    continued = trained.continued or trained.config.adapter
    knows_base = trained.kind != "model" or bool(trained.base)
    is_known = bool(continued) if trained.record.get("adapter") else knows_base
    if trained.record.get("ref_model") or not is_known:
        raise InputError(f"{trained.location} does not say where its reference is. Give that as --ref_model.")
    identity = read_identity(trained)
    if continued:
        location = adapter_folder(continued) if is_on_the_hub(continued) else continued
        start = find_trained(location, trained.config.model, trained.config.trust_remote_code)
        is_same = identity.get("adapter") in (None, adapter_digest(start.location))
    else:
        start = find_base(trained)
        digest = identity.get("model") if trained.kind == "model" else None
        is_same = not digest or "@" in digest or digest == model_digest(start.config.model, None)
    if not is_same:
        raise InputError(f"{start.location} has changed since it was the reference. Give that one as --ref_model.")
    rope_scaling = trained.record.get("settings", {}).get("rope_scaling", {})
    return replace(start, config=start.config.replace(rope_scaling=rope_scaling))


def read_identity(trained: TrainedModel) -> dict[str, Any]:
    """That of its run, with the digests of what it was trained from. A model's folder alone has none."""
    if not trained.named_folder:
        return {}
    for name in (RUN_FILE, INDEX_FILE):
        location = storage.join(trained.named_folder, name)
        # A run's model is usable also if this record is damaged.
        with reading(location), suppress(*DAMAGE):
            return dict(json.loads(storage.read(location))["identity"])
    return {}


def _has(folder: str, name: str) -> bool:
    return storage.exists(storage.join(folder, name))


def _in_folder(location: str, base: str | None, trust_remote_code: bool) -> TrainedModel:
    settings: dict[str, Any] = {}
    is_a_run = _has(location, RUN_FILE) or (_has(location, "config.yaml") and bool(checkpoint_steps(location)))
    if is_a_run or _has(location, INDEX_FILE):
        settings = yaml.safe_load(storage.read(storage.join(location, "config.yaml")))
    if is_a_run:
        location = _newest_result(location)
    if _has(location, UNFINISHED_FILE):
        raise InputError(f"{location} was not written to its end. Run the command that writes it again.")
    record = read_record(location) if _has(location, RECORD_FILE) else {}
    settings = record.get("settings", {}) | settings
    if settings:
        settings = old_defaults(settings_with(OnResume.FIXED)) | settings
    # What is stored cannot allow code to run.
    settings |= {"chat_template": None, "trust_remote_code": trust_remote_code}

    if _has(location, INDEX_FILE):
        return _checkpoint(location, _config(settings, model=base or settings["model"]))
    if _has(location, "adapter_config.json"):
        adapter = json.loads(storage.read(storage.join(location, "adapter_config.json")))
        if adapter.get("revision") and not base:
            settings["model_revision"] = adapter["revision"]
        config = _config(settings, model=base or adapter["base_model_name_or_path"], adapter=None)
        return replace(_adapter(location, config, record), continued=settings.get("adapter"))
    if _has(location, "config.json"):
        # Its own files have the effect of these.
        applied = dict.fromkeys(["model_revision", "quant_bits", "adapter", "rope_scaling", "eos_token"])
        config = _config(settings, model=location, new_special_tokens=[], new_tokens=[], **applied)
        origin = (base, None) if base else _stored_base(settings, record)
        return TrainedModel(kind="model", location=location, config=config, record=record, base=origin)
    raise InputError(
        f"{location} holds no run, checkpoint, adapter or model. "
        "Give the output_dir of `rayft train`, or a folder that has config.json or adapter_config.json."
    )


def _stored_base(settings: dict[str, Any], record: dict[str, Any]) -> tuple[str, str | None] | None:
    """Its name and its revision. The record alone does not say where a base in a folder is."""
    name = settings.get("model")
    if not name and record.get("base_is_on_the_hub"):
        name = record["base_model"]
    return (name, settings.get("model_revision")) if name else None


def _newest_result(output_dir: str) -> str:
    model_dir = storage.join(output_dir, "model")
    if storage.children(model_dir) and not _has(model_dir, UNFINISHED_FILE):
        return model_dir
    steps = checkpoint_steps(output_dir)
    if not steps:
        raise InputError(
            f"The run in {output_dir} has neither a model nor a checkpoint yet. Wait for one, or resume the run."
        )
    return checkpoint_folder(output_dir, steps[-1])


def _config(settings: dict[str, Any], **changes: Any) -> Config:
    return with_absolute_paths(Config(**settings | changes))


def _checkpoint(location: str, config: Config) -> TrainedModel:
    index = read_index(location)
    record = describe_training(config, index.run, index.rows.training, read_totals(location, index))
    return TrainedModel(
        kind="checkpoint", location=location, config=config, record=record, chat_template=index.chat_template
    )


def _adapter(location: str, config: Config, record: dict[str, Any]) -> TrainedModel:
    chat_template = read_chat_template(Path(loadable(location)))
    return TrainedModel(kind="adapter", location=location, config=config, record=record, chat_template=chat_template)


def _check_base_model(trained: TrainedModel, flag: str) -> None:
    config = trained.config
    digest = trained.record.get("base_digest")
    is_folder = os.path.isdir(config.model) or storage.is_uri(config.model)
    has_moved = config.model.startswith(("/", ".")) and not is_folder
    # A hub model is known by its name and commit, which say nothing about a local copy of it.
    comparable = digest and not ("@" in digest and is_folder)
    if has_moved or (comparable and model_digest(config.model, config.model_revision) != digest):
        raise InputError(
            f"{config.model} is not the model that {trained.location} was trained from. Give that as {flag}."
        )
