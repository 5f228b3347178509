"""Decides whether the run in output_dir is the one that these settings describe."""

from __future__ import annotations

import hashlib
import json
import os
import tempfile
from dataclasses import replace
from pathlib import Path

from rayft import storage
from rayft.config import PER_DEVICE, Config
from rayft.data.prepared import Stamp
from rayft.data.startup import Data
from rayft.errors import InputError, first_line
from rayft.launch.output import writing
from rayft.loop.checkpoint import DAMAGE, verified_file
from rayft.loop.checkpoint_format import RUN_FILE, Index, Run, checkpoint_steps, own_step

# The settings that fix what is learned. All others may change when a run goes on.
_FIXED = (
    *("train_type", "lora_rank", "lora_alpha", "lora_dropout", "target_modules", "train_special_tokens", "quant_bits"),
    *("split_dataset_ratio", "max_length", "truncation_strategy", "shuffle", "seed", "columns", "system"),
    *("global_batch_size", "packing", "learning_rate", "weight_decay", "max_grad_norm", "lr_scheduler_type"),
    *("warmup_ratio", "warmup_steps", "num_train_epochs", "max_steps"),
)
_WEIGHT_SAMPLES = 64


def read_checkpoint(location: str) -> Index:
    try:
        return Index.read(location)
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError) as error:
        cure = "Give a folder such as OUTPUT_DIR/checkpoints/step-000100."
        raise InputError(f"{location} is no whole checkpoint of rayft's: {first_line(error)}\n{cure}") from None


def verify_checkpoint(location: str) -> None:
    """Before other work is removed in its favour."""
    index = read_checkpoint(location)
    for files in [index.records, *(shard.files for shard in index.shards)]:
        with tempfile.TemporaryDirectory(prefix="rayft-") as scratch:
            for name, checksum in files.items():
                verified_file(location, name, checksum, Path(scratch))


def find_earlier_run(config: Config) -> Run | None:
    """The run that this one goes on with: that of output_dir, or of the checkpoint that was picked."""
    found, picked = _run_in_output_dir(config), config.resume_from_checkpoint
    if not picked or (found and found.resumed_from == picked):
        return found
    index = read_checkpoint(picked)
    if not index.resumable:
        raise InputError(
            f"{picked} has no optimizer state, because of save_only_model. `rayft export` makes a model of it."
        )
    if found:
        newest = max(checkpoint_steps(config.output_dir), default=-1)
        if found.result or own_step(config.output_dir, picked) != newest:
            cure = "Choose another --output_dir, or add --overwrite_output_dir."
            raise InputError(f"Going on from {picked} would replace other work in {config.output_dir}. {cure}")
    return replace(index.run, resumed_from=picked)


def _run_in_output_dir(config: Config) -> Run | None:
    """A run that failed before its first step left nothing of value, and does not count."""

    def has(name: str) -> bool:
        found = storage.info(storage.join(config.output_dir, name))
        return bool(found.size) if found.is_file else storage.exists(storage.join(config.output_dir, name))

    result = Path(config.output_dir, "model").resolve()
    if os.path.isdir(config.model) and Path(config.model).resolve().is_relative_to(result):
        raise InputError(f"The result would replace {config.model}, which it starts from. Choose another --output_dir.")
    with writing(config.output_dir):
        ours = has(RUN_FILE)
        # A config.yaml alone is somebody's recipe.
        taken = any(map(has, ("model", "metrics.jsonl", "checkpoints"))) or (has("config.yaml") and not ours)
        if config.overwrite_output_dir or not taken:
            return None
        try:
            run = Run.from_json(json.loads(storage.read(storage.join(config.output_dir, RUN_FILE))))
        except InputError:
            raise
        except DAMAGE:
            cure = "Choose another --output_dir, or add --overwrite_output_dir."
            raise InputError(f"{config.output_dir} holds files that this run would replace. {cure}") from None
        if not has("model"):
            run.result = None
        return run


def keep_first_choices(config: Config, earlier: Run | None) -> Config:
    """The hub's revision and a step size given per device were resolved at the first launch, and stay as they were."""
    if earlier is None:
        return config
    model, _, commit = earlier.identity["model"].partition("@")
    if model == config.model and not config.model_revision:
        config = config.model_copy(update={"model_revision": commit or None})
    given = {name: getattr(config, name) for name in PER_DEVICE}
    if not any(given.values()) or config.global_batch_size:
        return config
    size = earlier.identity["global_batch_size"]
    if given != earlier.per_device:
        raise InputError(
            f"The run in {config.output_dir} has steps of {size} examples. To go on with it, give "
            f"--global_batch_size {size} and no size per device. Otherwise choose another --output_dir."
        )
    return config.model_copy(update=dict.fromkeys(PER_DEVICE) | {"global_batch_size": size})


def describe_run(config: Config, per_device: dict[str, int | None], data: Data) -> Run:
    """Files are known by their content, not their path, so a run can move to another machine."""
    stamp = Stamp.of(data.tokenizer, config.model, data.rules.max_length)
    sources = [f"{sum(file.size for file in s.source.files):,} bytes, sample {s.digest}" for s in data.samples]
    identity = config.model_dump(include=set(_FIXED)) | {
        "model": model_digest(config.model, config.model_revision),
        "tokenizer": stamp.tokenizer[:16],
        "chat_template": stamp.chat_template[:16],
        "dataset": sources[: len(data.train.sources)],
        "val_dataset": sources[len(data.train.sources) :],
    }
    tokens = (data.tokenizer.chat_template, data.stop_ids, data.special_ids)
    return Run(identity, per_device, data.vocabulary.date, *tokens, system=data.system)


def model_digest(model: str, revision: str | None) -> str:
    if not os.path.isfile(os.path.join(model, "config.json")):
        return f"{model}@{revision or ''}"
    digest = hashlib.sha256(Path(model, "config.json").read_bytes())
    for path in sorted([*Path(model).glob("*.safetensors"), *Path(model).glob("pytorch_model*.bin")]):
        with path.open("rb") as file:
            for sample in range(_WEIGHT_SAMPLES):
                digest.update(os.pread(file.fileno(), 1024, path.stat().st_size * sample // _WEIGHT_SAMPLES))
    return digest.hexdigest()[:16]
