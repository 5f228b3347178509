"""`Config`: the settings as the user gave them, checked, and with other spellings of their values accepted."""

from __future__ import annotations

import difflib
import json
import re
from collections.abc import Iterable
from copy import deepcopy
from itertools import pairwise
from typing import Any, Self

from pydantic import ValidationError, field_validator, model_validator

from rayft.config.aliases import ALIASES, DTYPE_ALIASES, OPTIMIZER_ALIASES, TRANSLATED, WITHOUT_EFFECT
from rayft.config.kinds import MOST_WORKERS, as_list, as_object
from rayft.config.lookup import ranges
from rayft.config.metrics import metric_name, parse_best_metric, parse_metrics
from rayft.config.objectives import OBJECTIVE_SETTINGS, OBJECTIVES, ObjectiveTraits, objectives_with
from rayft.config.rope_scaling import parse_rope_scaling
from rayft.config.settings import Settings
from rayft.config.template_kwargs import ENABLE_THINKING, parse_template_kwargs
from rayft.credentials import URI_WITH_CREDENTIALS, holds_credentials
from rayft.errors import InputError

_OUT_OF_RANGE = (
    "greater_than",
    "greater_than_equal",
    "less_than",
    "less_than_equal",
    "finite_number",
    "int_parsing_size",
)
_SHOWN_CHARACTERS = 200
_SLIP_SIMILARITY = 0.85


class Config(Settings):
    """The settings of a run. A setting left at `None` is chosen at launch; the run's config.yaml has the choice."""

    def __init__(self, /, **settings: Any) -> None:
        settings = {name.replace("-", "_"): value for name, value in settings.items()}
        problems = [describe_unknown(name) for name in settings if name not in Settings.model_fields]
        if problems:
            raise InputError("\n".join(problems))
        if settings.get("adapter") and not settings.get("model"):
            # It stands for the adapter's base model, until the adapter has been read.
            settings["model"] = settings["adapter"]
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise InputError("\n".join(map(_describe, error.errors()))) from None

    @field_validator("torch_dtype", mode="before")
    @classmethod
    def _short_dtype_names(cls, value: Any) -> Any:
        return DTYPE_ALIASES.get(value, value) if isinstance(value, str) else value

    @field_validator("optim", mode="before")
    @classmethod
    def _transformers_optimizer_names(cls, value: Any) -> Any:
        return OPTIMIZER_ALIASES.get(value, value) if isinstance(value, str) else value

    @field_validator("quant_bits")
    @classmethod
    def _four_or_eight(cls, value: int | None) -> int | None:
        if value and value not in (4, 8):
            raise ValueError("must be 4 or 8")
        return value

    @field_validator("rope_scaling", mode="before")
    @classmethod
    def _rope_scaling_from_text(cls, value: Any) -> Any:
        return parse_rope_scaling(value)

    @field_validator("train_on_prompt", mode="before")
    @classmethod
    def _boolean_or_messages(cls, value: Any) -> Any:
        if str(value).lower() not in ("true", "false", "messages"):
            raise ValueError("must be true, false or messages")
        return value

    @field_validator("compile", mode="before")
    @classmethod
    def _auto_is_unset(cls, value: Any) -> Any:
        return None if str(value).lower() == "auto" else value

    @field_validator("num_workers", mode="before")
    @classmethod
    def _number_or_range(cls, value: Any) -> Any:
        if value is None:
            return None
        found = re.fullmatch(r"([1-9][0-9]{,8})(?::([1-9][0-9]{,8}))?", str(value).strip())
        if found:
            fewest = int(found[1])
            most = int(found[2] or fewest)
            if fewest <= most <= MOST_WORKERS:
                return fewest if fewest == most else found[0]
        raise ValueError(f"must be a number {ranges()['num_workers']}, or a range such as 2:8")

    @field_validator("resume_from_checkpoint", mode="before")
    @classmethod
    def _true_is_the_newest(cls, value: Any) -> Any:
        return None if str(value).lower() == "true" else value

    @field_validator("max_steps", "save_total_limit", mode="before")
    @classmethod
    def _minus_one_is_unset(cls, value: Any) -> Any:
        return None if value in (-1, "-1") else value

    @field_validator("report_to", mode="before")
    @classmethod
    def _none_is_no_tracker(cls, value: Any) -> Any:
        value = as_list(value)
        return [name for name in value if name != "none"] if isinstance(value, list) else value

    @field_validator("columns", mode="before")
    @classmethod
    def _columns_from_json(cls, value: Any) -> Any:
        try:
            return json.loads(value) if isinstance(value, str) else value
        except (ValueError, RecursionError):
            raise ValueError("""must be JSON, as in '{"dialogue": "prompt", "summary": "response"}'""") from None

    @field_validator("processor_kwargs", mode="before")
    @classmethod
    def _processor_kwargs_from_json(cls, value: Any) -> Any:
        value = as_object(value, example='{"do_image_splitting": false}')
        if "max_pixels" in value:
            raise ValueError("give max_pixels as a setting of its own")
        return value

    @field_validator("chat_template_kwargs", mode="before")
    @classmethod
    def _template_kwargs_from_json(cls, value: Any) -> Any:
        return parse_template_kwargs(value)

    @field_validator("metrics", mode="before")
    @classmethod
    def _known_metrics(cls, value: Any) -> Any:
        return parse_metrics(value)

    @field_validator("metric_for_best_model", mode="before")
    @classmethod
    def _name_of_best_metric(cls, value: Any) -> Any:
        return parse_best_metric(value)

    @model_validator(mode="after")
    def _consistent(self) -> Config:
        if not self.chat_template_kwargs.items() <= self.template_kwargs.items():
            raise ValueError("enable_thinking contradicts the one in chat_template_kwargs: keep one.")
        if self.val_dataset and self.split_dataset_ratio:
            raise ValueError("val_dataset and split_dataset_ratio both give validation data: keep one.")
        if self.num_workers and any(count % (self.sequence_parallel_size or 1) for count in self.worker_range()):
            size = self.sequence_parallel_size
            raise ValueError(f"num_workers, {self.num_workers}, must be a multiple of sequence_parallel_size, {size}.")
        if self.train_on_prompt and self.mask_history:
            raise ValueError("train_on_prompt learns all of a chat, and mask_history only its last answer: keep one.")
        ends = [0, *self.lr_restarts, self.max_steps or self.num_train_epochs]
        if any(earlier >= later for earlier, later in pairwise(ends)):
            raise ValueError("lr_restarts must rise, and lie before max_steps or num_train_epochs.")
        if self.max_steps and any(restart % 1 for restart in self.lr_restarts):
            raise ValueError("With max_steps, lr_restarts are whole steps.")
        locations = [self.model, self.output_dir, *self.dataset, *self.val_dataset]
        locations += filter(None, [self.resume_from_checkpoint, self.adapter, self.other_model, self.image_folder])
        if any(map(holds_credentials, locations)):
            raise ValueError(URI_WITH_CREDENTIALS)
        return self

    @model_validator(mode="after")
    def _fits_the_objective(self) -> Config:
        # An evaluation may still take it from its run.
        if "objective" not in self.model_fields_set:
            return self
        for name in OBJECTIVE_SETTINGS:
            is_used = name in self.traits.settings
            if not is_used and getattr(self, name) != type(self).model_fields[name].default:
                cure = f"Leave it out, or use --objective {objectives_with(name)}."
                raise ValueError(f"{name} has no meaning with the objective {self.objective}. {cure}")
        if self.objective == "distill" and (self.beta or 0) > 1:
            raise ValueError("With distill, beta is from 0 (forward KL) to 1 (reverse KL).")
        if self.traits.is_preference and self.beta == 0:
            raise ValueError(f"With {self.objective}, beta must be above 0.")
        if self.label_smoothing and self.loss_type != "sigmoid":
            raise ValueError(f"label_smoothing goes with loss_type sigmoid, and not {self.loss_type}: leave one out.")
        return self

    def replace(self, **changes: Any) -> Self:
        """A copy with some settings changed. Unlike `model_copy`, it is validated."""
        return type(self)(**self.model_dump(exclude_unset=True) | changes)

    def worker_range(self, default: int = 1) -> tuple[int, int]:
        """The fewest and the most workers. They differ only in an elastic run."""
        fewest, _, most = str(self.num_workers or default).partition(":")
        return int(fewest), int(most or fewest)

    @property
    def template_kwargs(self) -> dict[str, Any]:
        """chat_template_kwargs, with enable_thinking if that was given."""
        given = self.model_dump(include={ENABLE_THINKING}, exclude_unset=True, exclude_none=True)
        return self.chat_template_kwargs | given

    @property
    def traits(self) -> ObjectiveTraits:
        return OBJECTIVES[self.objective]

    @property
    def other_model(self) -> str | None:
        """The reference or the teacher, if the user has named one."""
        return self.ref_model or self.teacher_model

    @property
    def measured(self) -> list[str]:
        """The names of what an evaluation measures."""
        return ["loss", *self.traits.measured, *map(metric_name, self.metrics)]

    @property
    def prefers_higher(self) -> bool:
        """Of metric_for_best_model."""
        given = self.model_dump(include={"greater_is_better"}, exclude_unset=True, exclude_none=True)
        return given.get("greater_is_better", self.metric_for_best_model != "loss")

    @property
    def processor_settings(self) -> dict[str, Any]:
        """processor_kwargs, with max_pixels if that was given."""
        # A copy, since a processor may change its arguments.
        return deepcopy(self.processor_kwargs) | ({"max_pixels": self.max_pixels} if self.max_pixels else {})

    @property
    def trains_vision(self) -> bool:
        return self.train_projector or self.train_vision_tower

    @property
    def changes_tokenizer(self) -> bool:
        return bool(self.new_special_tokens or self.new_tokens or self.eos_token)

    @property
    def needs_bitsandbytes(self) -> bool:
        return self.quant_bits == 4 or self.optim == "adamw_8bit"

    @property
    def validates(self) -> bool:
        return bool(self.val_dataset or self.split_dataset_ratio)


def describe_unknown(name: str) -> str:
    """Why a name is no setting, with the nearest one that is."""
    ours = (ALIASES | TRANSLATED).get(name)
    if ours:
        return f"Outside the command line and recipes, give {ours} in place of {name}."
    if name in WITHOUT_EFFECT:
        return f"Leave {name} out: {WITHOUT_EFFECT[name]}."
    hint = did_you_mean(name, Settings.model_fields) or "`rayft train --help` lists the settings."
    return f"Unknown setting {name!r}. {hint}"


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Only for a slip of the keyboard. A name that is merely alike would mislead."""
    known = list(known)
    nearest = difflib.get_close_matches(name, known, n=1, cutoff=_SLIP_SIMILARITY)
    nearest = nearest or [other for other in known if other.startswith(f"{name}_")]
    return f"Did you mean {nearest[0]}?" if len(nearest) == 1 else ""


def _describe(error: Any) -> str:
    message = error["msg"].removeprefix("Value error, ")
    if not error["loc"]:
        return message
    name = error["loc"][0]
    if error["type"] == "missing":
        return f"{name} is required: give --{name}, or `{name}:` in a recipe."
    if error["type"] == "too_short" and error["input"] == "":
        return f"{name} must not be empty."
    given = repr(error["input"])[:_SHOWN_CHARACTERS]
    if error["type"] in _OUT_OF_RANGE and name in ranges():
        return f"{name} must be {ranges()[name]} (got {given})."
    if error["type"] == "string_pattern_mismatch":
        return f"{name} must be an address such as http://HOST/PATH, without a password."
    return f"{name}: {message} (got {given})."
