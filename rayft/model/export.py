"""Writes the result in the plain formats of transformers and PEFT, and checks what was written."""

from __future__ import annotations

import copy
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from safetensors import safe_open
from torch import Tensor
from transformers import GenerationConfig

from rayft.errors import TrainingError


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().data)


class Exporter:
    """Made before the model is sharded, while it still shows the shapes and the values that training starts from."""

    def __init__(self, lm: Any, dtype: torch.dtype, writes: bool) -> None:
        self.lm, self.writes = lm, writes
        self.is_adapter = isinstance(lm, PeftModel)
        self.dtype = torch.float32 if self.is_adapter else dtype
        parameters = {name: p for name, p in lm.named_parameters() if p.requires_grad or not self.is_adapter}
        self.shapes = {name: p.shape for name, p in parameters.items()}
        self.checksums = {name: _checksum(p.to(self.dtype)) for name, p in parameters.items() if writes}

    def collect(self, gather: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
        """Every rank calls this, and the one that writes gets the whole weights."""
        parameters = dict(self.lm.named_parameters())
        weights = {}
        for name in self.shapes:
            whole = gather(parameters[name])
            if self.writes:
                weights[name] = whole.detach().to("cpu", self.dtype).contiguous()
        return weights

    def write(self, weights: dict[str, Tensor], folder: Path, tokenizer: Any, stop_ids: list[int]) -> None:
        for name, shape in self.shapes.items():
            if weights[name].shape != shape:
                raise TrainingError(f"{name} came back with shape {tuple(weights[name].shape)}, not {tuple(shape)}.")
        if all(_checksum(weights[name]) == checksum for name, checksum in self.checksums.items()):
            raise TrainingError("Training changed no weight. Raise --learning_rate, or train for more steps.")
        if self.is_adapter:
            self.lm.save_pretrained(folder, state_dict=dict(weights), save_embedding_layers=False)
        else:
            self._write_whole_model(weights, folder)
        tokenizer.save_pretrained(folder)
        self._generation_config(stop_ids).to_json_file(folder / "generation_config.json")
        verify_weights(folder, sum(shape.numel() for shape in self.shapes.values()))

    def _write_whole_model(self, weights: dict[str, Tensor], folder: Path) -> None:
        parameters = dict(self.lm.named_parameters(remove_duplicate=False))
        buffers = {name: value.cpu() for name, value in self.lm.state_dict().items() if name not in parameters}
        # transformers refuses to save generation settings that it gladly loads, and only after hours of training.
        generation, self.lm.generation_config = self.lm.generation_config, GenerationConfig()
        self.lm.save_pretrained(folder, state_dict=weights | buffers)
        self.lm.generation_config = generation
        # It records the dtype of the live model, which may be the fp32 master copy.
        self.lm.config.dtype = self.lm.config.get_text_config().dtype = self.dtype
        self.lm.config.save_pretrained(folder)

    def _generation_config(self, stop_ids: list[int]) -> Any:
        generation = copy.deepcopy(self.lm.generation_config)
        known = generation.eos_token_id
        known = [] if known is None else [known] if isinstance(known, int) else known
        generation.eos_token_id = list(dict.fromkeys([*stop_ids, *known])) or None
        # With this mark, transformers may rebuild the settings from config.json.
        generation._from_model_config = False
        return generation


def verify_weights(folder: Path, expected: int) -> None:
    """Reads the files back. It counts values, because transformers may rename or split tensors as it saves."""
    found = 0
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118 (not a dict)
                tensor = file.get_tensor(name)
                if not tensor.isfinite().all():
                    raise TrainingError(f"{name} is not finite, so the model was not saved. Lower --learning_rate.")
                found += tensor.numel()
    if found < expected:
        raise TrainingError(f"The saved model holds {found:,} of its {expected:,} values.")
