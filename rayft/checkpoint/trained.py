"""Loads the result of training again, from a model's folder, an adapter or a checkpoint."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal

from safetensors import safe_open
from torch import Tensor

from rayft import storage
from rayft.checkpoint.format import CheckpointIndex
from rayft.checkpoint.reading import match_parameters, trainable_shapes, verified_file
from rayft.config import Config
from rayft.errors import InputError
from rayft.model.adapter_loading import AdapterMismatch, load_adapter
from rayft.model.adapters import make_trainable
from rayft.model.loading import load_base
from rayft.model.result_files import with_stop_ids
from rayft.storage.adapters import has_tokenizer
from rayft.storage.models import loadable


@cache
def _scratch(location: str) -> storage.ScratchFolder:
    """It lasts as long as the process, whose tensors are mapped from its files."""
    return storage.ScratchFolder()


def checkpoint_weights(location: str, index: CheckpointIndex, names: dict[str, str]) -> dict[str, Tensor]:
    """By their names in the model. `names` gives that for each stored name."""
    weights: dict[str, Tensor] = {}
    scratch = _scratch(location).path
    for shard in index.shards:
        path = verified_file(location, shard.weights_file, shard.files[shard.weights_file], scratch)
        with safe_open(path, "pt") as file:
            weights |= {names[name]: file.get_tensor(name) for name in shard.parameters}
    return weights


@dataclass(frozen=True, kw_only=True)
class TrainedModel:
    kind: Literal["model", "adapter", "checkpoint"]
    location: str
    # The settings that it was trained with, as far as they are known. Their `model` is what loads first.
    config: Config
    # The content of training.json, if there is any.
    record: dict[str, Any] = field(default_factory=dict)
    chat_template: str | dict[str, str] | None = None
    # For a model that was trained in full: the name and the revision of its base, as far as they are known.
    base: tuple[str, str | None] | None = None
    # For an adapter: where the one is that it continued, if the run's own folder tells.
    continued: str | None = None
    # The folder that the user has named. For a run, `location` lies within it.
    named_folder: str | None = None

    @property
    def tokenizer_folder(self) -> str | None:
        """An adapter's own, if its training may have added tokens."""
        keeps_tokenizer = self.record and not self.config.changes_tokenizer and not self.record.get("adapter")
        if self.kind != "adapter" or keeps_tokenizer:
            return None
        folder = loadable(self.location)
        return folder if has_tokenizer(folder) else None

    def load(self, attention: str | None) -> Any:
        """With no `attention`, transformers chooses."""
        lm = load_base(self.config, attention)
        if self.kind == "adapter":
            lm = self._with_adapter(lm)
        elif self.kind == "checkpoint":
            lm = self._with_checkpoint(lm)
        return lm.eval()

    def _with_adapter(self, lm: Any) -> Any:
        try:
            return load_adapter(lm, loadable(self.location, with_weights=True))
        except AdapterMismatch as error:
            problem = f"The adapter {self.location} does not load on {self.config.model}: {str(error).rstrip('.')}."
            cure = "Give the model that it was trained from as --base_model, and check that its files are whole."
            raise InputError(f"{problem}\n{cure}") from error

    def _with_checkpoint(self, lm: Any) -> Any:
        location = storage.on_this_node(self.location)
        index = CheckpointIndex.read(location)
        lm = make_trainable(lm, self.config, index.special_ids)
        names = match_parameters(index, lm, trainable_shapes(lm))
        for name, weight in checkpoint_weights(location, index, names).items():
            lm.get_parameter(name).data = weight
        lm.generation_config.eos_token_id = with_stop_ids(lm.generation_config, index.stop_ids)
        return lm
