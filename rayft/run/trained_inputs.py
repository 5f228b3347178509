"""The model and the data of `rayft eval` and `rayft predict`. Rows are read as they were in training."""

from __future__ import annotations

from dataclasses import dataclass, replace
from datetime import datetime

from rayft.checkpoint.locate import find_trained
from rayft.checkpoint.trained import TrainedModel
from rayft.config import Config
from rayft.config.declaration import OnEval
from rayft.config.lookup import settings_with
from rayft.config.objectives import OBJECTIVE_SETTINGS
from rayft.data.sources.base import Use
from rayft.data.startup import Data, open_data
from rayft.data.tokenizer_loading import hub_commit
from rayft.data.windows import Corpus
from rayft.errors import InputError
from rayft.paths import with_absolute_paths
from rayft.run import preflight
from rayft.run.starting_point import find_adapter, settle_starting_point

# The planner estimates training only. Plain LoRA keeps the weights frozen too, so its memory is an upper bound.
_PLANNED_AS = {
    "train_type": "lora",
    "lora_dropout": 0.0,
    "neftune_noise_alpha": 0.0,
    "optim": "adamw",
    "use_dora": False,
    "train_projector": False,
    "train_vision_tower": False,
    "train_special_tokens": False,
    "compile": False,
}


@dataclass(frozen=True, kw_only=True)
class TrainedInputs:
    config: Config
    model: TrainedModel
    data: Data

    @property
    def corpus(self) -> Corpus:
        """Without a validation part, it is all of the data."""
        return self.data.validation or replace(self.data.train, shuffle=False)

    def describe_data(self) -> str:
        held_out = "the held-out rows of " if self.config.split_dataset_ratio else ""
        return f"{held_out}{', '.join(self.config.dataset)}"


def open_trained(given: Config, base_model: str | None, date: datetime | None = None) -> TrainedInputs:
    model = find_trained(given.model, base_model, given.trust_remote_code)
    if given.adapter and (given.model == given.adapter or (model.kind == "model" and not model.record)):
        model = find_adapter(given, given.adapter)
    config, _ = settle_starting_point(_inherit_settings(given, model))
    model = replace(
        model, config=model.config.replace(model_revision=config.model_revision, rope_scaling=config.rope_scaling)
    )
    use = Use.VALIDATION if config.val_dataset else Use.EVALUATION
    data = open_data(
        config.replace(seed=_seed_of_split(config, model.config)),
        date,
        chat_template=model.chat_template,
        tokenizer_folder=model.tokenizer_folder,
        use=use,
    )
    config = config.replace(model_revision=hub_commit(config), use_images=data.processor is not None, **_PLANNED_AS)
    preflight.check_installed(config)
    return TrainedInputs(config=config, model=model, data=data)


def _seed_of_split(config: Config, trained_with: Config) -> int:
    """With another seed, the run's training rows would be taken for its held-out ones."""
    is_the_runs_split = trained_with.split_dataset_ratio and config.dataset == trained_with.dataset
    return trained_with.seed if config.split_dataset_ratio and is_the_runs_split else config.seed


def _inherit_settings(given: Config, model: TrainedModel) -> Config:
    """Rows become examples as they did in training. With no data given, the run's validation rows are used."""
    trained_with = model.config
    inherited = settings_with(OnEval.INHERITED)
    if not given.dataset and not given.val_dataset:
        if not trained_with.validates or not (trained_with.dataset or trained_with.val_dataset):
            raise InputError(f"Give --dataset: {given.model} is not a run with validation data of its own.")
        inherited |= settings_with(OnEval.INHERITED_WITH_DATA)
    if "objective" in given.model_fields_set and given.objective != trained_with.objective:
        inherited -= set(OBJECTIVE_SETTINGS) - ({"train_on_prompt"} & set(given.traits.settings))
    elif trained_with.traits.is_preference:
        # KTO's reference point, and the term of sft_weight, are taken over a step.
        inherited |= {"global_batch_size", "packing"}
    settings = trained_with.model_dump(include=inherited) | given.model_dump(exclude_unset=True)
    if trained_with.use_images:
        settings.setdefault("use_images", True)
    settings["adapter"] = None  # `model` has it.
    # The weights have their vocabulary.
    settings |= trained_with.model_dump(include={"new_special_tokens", "new_tokens"})
    if model.record:
        settings["rope_scaling"] = trained_with.rope_scaling
    if given.dataset_weights:
        settings["dataset_weights"] = []  # Every row counts once.
    config = with_absolute_paths(Config(**settings | {"model": trained_with.model}))
    if config.val_dataset:
        # Prepared folders and hub data sets have a validation part, so this also stays `val_dataset`.
        used = [
            text
            for text in config.dataset_revision
            if any(text.rpartition("=")[0] in entry for entry in config.val_dataset)
        ]
        return config.replace(dataset=config.val_dataset, dataset_revision=used)
    return config
