"""Decides whether the run in output_dir is the one that these settings describe, so that it may be resumed."""

from __future__ import annotations

import json
from dataclasses import asdict
from typing import Any

from rayft import storage
from rayft.checkpoint.digests import adapter_digest, model_digest, trained_digest
from rayft.checkpoint.format import RUN_FILE, Run, checkpoint_steps, own_step
from rayft.checkpoint.ownership import OutputFolder
from rayft.checkpoint.reading import read_index
from rayft.checkpoint.trained import TrainedModel
from rayft.checkpoint.training_record import RECORD_FILE, read_record
from rayft.config import PER_DEVICE, Config
from rayft.config.declaration import OnResume
from rayft.config.lookup import old_defaults, settings_with
from rayft.config.metrics import FROM_THE_OBJECTIVE
from rayft.data.prepared import Stamp
from rayft.data.startup import Data
from rayft.errors import InputError
from rayft.ownership import refuse_others_files
from rayft.plan.step_size import StepSettings

_ONLY_FOR_IMAGES = ("fetch_image_urls", "max_pixels", "processor_kwargs")


def find_earlier_run(config: Config, folder: OutputFolder) -> Run | None:
    """The run that this one resumes: that of output_dir, or of the checkpoint that the user picked."""
    found = None if config.overwrite_output_dir else _run_in(folder)
    # A finished run writes nothing, so nothing is in its way.
    if not (found and found.result):
        refuse_others_files(folder.location, folder.others_files)
    picked = config.resume_from_checkpoint
    if not picked or (found and found.resumed_from == picked):
        return found
    index = read_index(picked)
    if not index.resumable:
        raise InputError(
            f"{picked} has no optimizer state, because of save_only_model. `rayft export` makes a model of it."
        )
    if found:
        newest = max(checkpoint_steps(config.output_dir), default=-1)
        if found.result or own_step(config.output_dir, picked) != newest:
            raise InputError(
                f"Resuming from {picked} would replace other work in {config.output_dir}. Choose another --output_dir."
            )
    run = index.run
    run.resumed_from = picked
    return run


def _run_in(folder: OutputFolder) -> Run | None:
    """A run that failed before its first step left nothing of value, and does not count."""
    if not (folder.model_files or folder.has_steps or folder.has_checkpoints):
        return None
    if folder.run is None:
        if folder.is_damaged and (folder.has_whole_model or folder.has_checkpoints):
            raise InputError(
                f"{storage.join(folder.location, RUN_FILE)} is damaged, and no checkpoint can stand in for it. "
                "What the folder holds is left as it is. Choose another --output_dir."
            )
        return None
    result = folder.run.result
    if folder.is_damaged and folder.has_whole_model and RECORD_FILE in folder.model_files:
        last = read_record(folder.model_dir)["result"]
        result = {"steps": last["step"], "loss": last["loss"], "eval_loss": last.get("eval_loss")}
    return folder.run.model_copy(update={"result": result if folder.has_whole_model else None})


def keep_first_choices(config: Config, earlier: Run) -> Config:
    """The hub's revision and a batch size given per device were resolved at the first launch, and stay as they were."""
    model, _, commit = earlier.identity["model"].partition("@")
    if model == config.model and not config.model_revision:
        config = config.replace(model_revision=commit or None)
    # A run from before this setting keeps the adapters that it has, under the command that began it.
    if "adapt_experts" not in config.model_fields_set and earlier.identity.get("adapt_experts", "peft") == "peft":
        config = config.replace(adapt_experts="peft")
    if "data_version" not in config.model_fields_set:
        config = config.replace(data_version=earlier.identity.get("data_version", 1))
    if config.use_images is None:
        config = config.replace(use_images=earlier.identity.get("use_images", False))
    if "lr_restarts" not in config.model_fields_set:
        config = _with_restarts_of(earlier, config)
    per_device = config.model_dump(include=set(PER_DEVICE))
    if not any(per_device.values()) or config.global_batch_size:
        return config
    size = earlier.identity["global_batch_size"]
    if per_device != earlier.per_device:
        raise InputError(
            f"The run in {config.output_dir} has steps of {size} examples. To resume it, give "
            f"--global_batch_size {size} and no size per device. Otherwise choose another --output_dir."
        )
    return config.replace(global_batch_size=size, per_device_train_batch_size=None, gradient_accumulation_steps=None)


def _with_restarts_of(earlier: Run, config: Config) -> Config:
    """They lie before the end of the earlier run. A run that is shorter than that is refused later."""
    unit = length_setting(config.max_steps)
    if unit != length_setting(earlier.identity["max_steps"]) or getattr(config, unit) < earlier.identity[unit]:
        return config
    return config.replace(lr_restarts=earlier.identity.get("lr_restarts", []))


def length_setting(max_steps: int | None) -> str:
    """The name of the setting that says how long a run is."""
    return "max_steps" if max_steps else "num_train_epochs"


def describe_run(config: Config, steps: StepSettings, data: Data, other: TrainedModel | None) -> Run:
    """`other` is the teacher, or the reference if the settings name one."""
    return Run(
        identity=_identity(config, steps, data) | _other_identity(config, other),
        per_device=config.model_dump(include=set(PER_DEVICE)),
        date=data.tokenizer_spec.date,
        chat_template=data.tokenizer.chat_template,
        stop_ids=data.stop_ids,
        special_ids=data.trained_token_ids(config),
        system=data.system,
        dataset_commits=data.commits,
        chat_template_kwargs=data.template_kwargs,
    )


def _identity(config: Config, steps: StepSettings, data: Data) -> dict[str, Any]:
    """Files are known by their content, not their path, so a run can move to another machine."""
    stamp = Stamp.of(data.tokenizer, config.model, data.rules.max_length)
    sources = []
    for sample in data.samples:
        size = sum(file.size for file in sample.source.files)
        images = f", images {sample.image_digest}" if sample.image_digest else ""
        sources.append(f"{size:,} bytes, sample {sample.digest}{images}")
    training_sources = len(data.train.sources)
    return {
        **config.model_dump(include=settings_with(OnResume.FIXED)),
        **asdict(steps),
        "model": model_digest(config.model, config.model_revision),
        "adapter": config.adapter and adapter_digest(config.adapter),
        "tokenizer": stamp.tokenizer[:16],
        "chat_template": stamp.chat_template[:16],
        "dataset": sources[:training_sources],
        "val_dataset": sources[training_sources:],
        **_best_by(config),
    }


def _other_identity(config: Config, other: TrainedModel | None) -> dict[str, str | None]:
    digest = trained_digest(other) if other else None
    return {"ref_model": config.ref_model and digest, "teacher_model": config.teacher_model and digest}


def _best_by(config: Config) -> dict[str, Any]:
    """A checkpoint holds the best evaluation so far, which later ones must be comparable with."""
    if config.metric_for_best_model == "loss" and not config.prefers_higher:
        return {}
    best_by = {"metric": config.metric_for_best_model, "greater_is_better": config.prefers_higher}
    if config.metric_for_best_model not in FROM_THE_OBJECTIVE:
        best_by |= config.model_dump(include={"max_new_tokens", "metric_rows", "answer_turn"})
    return {"metric_for_best_model": best_by}


def check_same_run(earlier: Run, now: Run) -> None:
    """A setting that did not yet exist when `earlier` was stored counts with its old default."""
    newer = {"adapter", "ref_model", "teacher_model", "metric_for_best_model"}
    stored = old_defaults(settings_with(OnResume.FIXED) | newer) | earlier.identity
    current = old_defaults({"metric_for_best_model"}) | now.identity
    if not current["use_images"]:
        current = {name: value for name, value in current.items() if name not in _ONLY_FOR_IMAGES}
    changes = [
        f"  {name} was {json.dumps(stored[name])}, and is now {json.dumps(value)}"
        for name, value in current.items()
        if stored[name] != value
    ]
    if not changes:
        return
    cure = "Undo that to resume it, or choose another --output_dir. --overwrite_output_dir would delete its work."
    if earlier.resumed_from:
        cure = "Undo that to resume it. To train its weights in a new way, see `rayft export`."
    raise InputError("\n".join(["The earlier run differs from this one:", *changes, cure]))
