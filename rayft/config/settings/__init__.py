"""Declares every setting. They are one flat set of names, each a YAML key, a flag and a field of `Config`."""

from __future__ import annotations

from pydantic import ConfigDict

from rayft.config.settings.generating import GeneratingSettings
from rayft.config.settings.images import ImageSettings
from rayft.config.settings.inputs import InputSettings
from rayft.config.settings.objective import ObjectiveSettings
from rayft.config.settings.running import RunningSettings
from rayft.config.settings.training import TrainingSettings

PER_DEVICE = ("per_device_train_batch_size", "gradient_accumulation_steps")


class Settings(GeneratingSettings, RunningSettings, ImageSettings, TrainingSettings, ObjectiveSettings, InputSettings):
    """The fields of `Config`. pydantic lists those of the last base first."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)
