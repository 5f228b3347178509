"""Checks the settings and the data of `rayft train` without a cluster, and plans its job."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from typing import Any

from rayft import storage
from rayft.checkpoint.extension import made_longer
from rayft.checkpoint.format import Run
from rayft.checkpoint.identity import check_same_run, describe_run, find_earlier_run, keep_first_choices
from rayft.checkpoint.ownership import refuse_to_replace, survey_output
from rayft.checkpoint.reading import verify_checkpoint
from rayft.checkpoint.trained import TrainedModel
from rayft.config import Config
from rayft.data.sources import name_of
from rayft.data.startup import Data, open_data
from rayft.data.tokenizer_loading import hub_commit
from rayft.errors import InputError
from rayft.model.outline import ModelOutline, check_model
from rayft.objectives import objective_for
from rayft.paths import writing
from rayft.plan.accelerators import Hardware
from rayft.plan.choice import resolve
from rayft.plan.step_size import resolve_steps
from rayft.report.trackers import check_trackers
from rayft.run import preflight
from rayft.run.metric_rows import MetricRows
from rayft.run.other_model import find_other_model, outline_other_model, with_other_model
from rayft.trainer.job import OtherModel, TrainingJob

_DEFAULT_METRIC_ROWS = 100


@dataclass(frozen=True, kw_only=True)
class TrainingInputs:
    """The user's settings and data, once they have passed their checks."""

    # With the model's revision pinned, and with what an earlier launch has fixed.
    config: Config
    data: Data
    # The run that is resumed, if there is one.
    earlier: Run | None
    # The same as it is stored. It differs if it had finished, and is now made longer.
    stored: Run | None
    metric_rows: MetricRows | None
    # The teacher, or the reference if the settings name one.
    other: TrainedModel | None


def check_inputs(config: Config, dataset: Any) -> TrainingInputs:
    check_validation_settings(config)
    if config.metrics and "eval_on_start" not in config.model_fields_set:
        # It gives the base model's answers, and shows a faulty metric before any work is done.
        config = config.replace(eval_on_start=True)
    check_trackers(config)
    with writing(config.output_dir):
        refuse_to_replace(config.output_dir, _named_inputs(config))
        folder = survey_output(config.output_dir)
        stored = find_earlier_run(config, folder)
        earlier = stored and made_longer(stored, config, folder)
    if earlier:
        config = keep_first_choices(config, earlier)

    # Some chat templates insert the date, which stays that of the first launch.
    date = earlier.date if earlier else None
    data = open_data(config, date=date, dataset=dataset, commits=earlier.dataset_commits if earlier else None)
    data.check(config)
    config = config.replace(model_revision=hub_commit(config), dataset_revision=data.pinned_revisions)
    config = config.replace(use_images=data.processor is not None)
    other = find_other_model(config, data.tokenizer)

    if earlier:
        # `keep_first_choices` has fixed the batch size, so the number of workers does not matter here.
        step_settings = resolve_steps(config, data.rules.max_length, workers=1)
        check_same_run(earlier, describe_run(config, step_settings, data, other))
    rows = None
    if config.metrics and data.validation:
        rows = MetricRows(config, data, data.validation, _DEFAULT_METRIC_ROWS)
    return TrainingInputs(config=config, data=data, earlier=earlier, stored=stored, metric_rows=rows, other=other)


def _named_inputs(config: Config) -> list[str]:
    entries = [name_of(entry) for entry in (*config.dataset, *config.val_dataset)]
    names = (config.model, config.adapter, config.other_model, config.chat_template, *entries)
    locations = [storage.absolute(name) for name in names if name]
    return [location for location in locations if storage.is_uri(location) or os.path.exists(location)]


def outline_models(inputs: TrainingInputs) -> tuple[ModelOutline, OtherModel | None]:
    config = inputs.config
    if config.resume_from_checkpoint and config.overwrite_output_dir:
        verify_checkpoint(config.resume_from_checkpoint)
    preflight.check_installed(config)
    data = inputs.data
    outline = check_model(config, data.model_config, data.rules.max_length, _special_ids(inputs), data.processor)
    other = None
    if inputs.other:
        other = outline_other_model(config, inputs.other, data.rules.max_length, data.tokenizer, data.processor)
    return with_other_model(outline, other), other


def _special_ids(inputs: TrainingInputs) -> list[int]:
    """They decide which embeddings are trained, so a resumed run keeps those of its first launch."""
    return inputs.earlier.special_ids if inputs.earlier else inputs.data.trained_token_ids(inputs.config)


def plan_job(
    inputs: TrainingInputs, outline: ModelOutline, other: OtherModel | None, hardware: Hardware
) -> TrainingJob:
    config = inputs.config
    plan = preflight.plan_for(config, outline, hardware, inputs.data.size())
    resolved = resolve(config, plan)
    job = TrainingJob(
        config=resolved,
        plan=plan,
        outline=outline,
        accelerator=hardware.accelerator,
        objective=objective_for(resolved),
        other=other,
        tokenizer=inputs.data.tokenizer,
        stop_ids=inputs.data.stop_ids,
        special_ids=_special_ids(inputs),
        may_fall_back=config.strategy == "auto",
    )
    if not inputs.metric_rows:
        return job
    generation, warnings = inputs.metric_rows.generation_for(job)
    return replace(job, generation=generation, plan=replace(plan, warnings=plan.warnings + warnings))


def check_validation_settings(config: Config) -> None:
    for name in ("eval_on_start", "load_best_model_at_end", "early_stopping_patience", "metrics"):
        if getattr(config, name) and not config.validates:
            cure = "Give --val_dataset or --split_dataset_ratio."
            raise InputError(f"There is nothing to evaluate on for {name}. {cure}")
    if config.metric_for_best_model not in config.measured:
        raise InputError(
            f"metric_for_best_model is {config.metric_for_best_model}, and evaluations measure only "
            f"{', '.join(config.measured)}. Choose one of those, or add it to --metrics."
        )
