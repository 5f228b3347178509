"""Writes the result in the plain formats of transformers and PEFT, and checks what was written."""

from __future__ import annotations

import copy
import json
import re
import zlib
from collections.abc import Callable
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from peft import PeftModel
from safetensors import safe_open
from torch import Tensor
from transformers import GenerationConfig

from rayft.errors import TrainingError

# A model is written in about this many pieces, one file each, within these limits in bytes.
_PIECES = 16
SMALLEST_PIECE = 32 * 2**20
_LARGEST_PIECE = 4 * 2**30
_NO_SHARD_LIMIT = 2**62


def _checksum(tensor: Tensor) -> int:
    as_bytes = tensor.detach().contiguous().view(-1).view(torch.uint8)
    return zlib.crc32(as_bytes.numpy().data)


def _layer_of(parameter_name: str) -> str:
    """`model.layers.3` for `model.layers.3.mlp.up_proj.weight`. A name outside the layers stays as it is."""
    return re.sub(r"(\.\d+)\..*", r"\1", parameter_name)


def with_stop_ids(generation: Any, stop_ids: list[int]) -> list[int] | None:
    """`stop_ids`, and then the other tokens at which these generation settings stop."""
    known = generation.eos_token_id
    if isinstance(known, int):
        known = [known]
    elif known is None:
        known = []
    return list(dict.fromkeys([*stop_ids, *known])) or None


class Exporter:
    """Made before the model is sharded, while it still shows the shapes and the weights that training starts from."""

    def __init__(self, lm: Any, dtype: torch.dtype, must_change: bool) -> None:
        self.lm = lm
        self.is_adapter = isinstance(lm, PeftModel)
        self.dtype = torch.float32 if self.is_adapter else dtype
        self.shapes: dict[str, torch.Size] = {}
        self.checksums: dict[str, int] = {}
        for name, parameter in lm.named_parameters():
            if self.is_adapter and not parameter.requires_grad:
                continue
            self.shapes[name] = parameter.shape
            if must_change:
                self.checksums[name] = _checksum(parameter.to(self.dtype))

    def save(
        self, gather: Callable[[Tensor], Tensor], folder: Path | None, tokenizer: Any, stop_ids: list[int]
    ) -> None:
        """Every rank calls this. The one that writes has a folder, and holds one piece of the weights at a time."""
        if not folder:
            # Gathering is a collective, so this rank takes part.
            parameters = dict(self.lm.named_parameters())
            for name in self.shapes:
                self._check_shape(name, gather(parameters[name]))
            return
        self._write_weights(gather, folder)
        if not self.is_adapter:
            # transformers would record the dtype of the live model, which may be the fp32 master copy.
            self.lm.config.dtype = self.dtype
            self.lm.config.get_text_config().dtype = self.dtype
            self.lm.config.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        self._generation_config(stop_ids).to_json_file(folder / "generation_config.json")
        verify_weights(folder, self._num_params)

    @property
    def _num_params(self) -> int:
        return sum(shape.numel() for shape in self.shapes.values())

    def _check_shape(self, name: str, gathered: Tensor) -> None:
        expected = self.shapes[name]
        if gathered.shape != expected:
            raise TrainingError(f"{name} came back with shape {tuple(gathered.shape)}, not {tuple(expected)}.")

    def _write_weights(self, gather: Callable[[Tensor], Tensor], folder: Path) -> None:
        parameters = dict(self.lm.named_parameters())
        pieces = self._pieces()
        weight_map: dict[str, str] = {}
        changed = False
        for number, names in enumerate(pieces, start=1):
            weights = {}
            for name in names:
                gathered = gather(parameters[name])
                self._check_shape(name, gathered)
                weights[name] = gathered.detach().to("cpu", self.dtype).contiguous()
                changed = changed or _checksum(weights[name]) != self.checksums.get(name)
            if self.is_adapter:
                self.lm.save_pretrained(folder, state_dict=weights, save_embedding_layers=False)
                continue
            if number == 1:
                weights.update(self._buffers())
            file = f"model-{number:05}-of-{len(pieces):05}.safetensors" if len(pieces) > 1 else "model.safetensors"
            for stored_name in self._write_piece(weights, folder / file):
                weight_map[stored_name] = file
        if not changed:
            raise TrainingError("Training changed no weight. Raise --learning_rate, or train for more steps.")
        if len(pieces) > 1:
            index = {"metadata": {"total_size": self._num_params * self.dtype.itemsize}, "weight_map": weight_map}
            (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))

    def _pieces(self) -> list[list[str]]:
        """The names in each file. A layer stays whole, since transformers may join or split its tensors as it saves."""
        if self.is_adapter:
            return [list(self.shapes)]
        sizes = {name: shape.numel() * self.dtype.itemsize for name, shape in self.shapes.items()}
        limit = min(_LARGEST_PIECE, max(SMALLEST_PIECE, sum(sizes.values()) / _PIECES))
        pieces: list[list[str]] = [[]]
        for _, names_in_layer in groupby(sizes, key=_layer_of):
            if sum(sizes[name] for name in pieces[-1]) >= limit:
                pieces.append([])
            pieces[-1].extend(names_in_layer)
        return pieces

    def _buffers(self) -> dict[str, Tensor]:
        parameters = dict(self.lm.named_parameters(remove_duplicate=False))
        return {name: tensor.cpu() for name, tensor in self.lm.state_dict().items() if name not in parameters}

    def _write_piece(self, weights: dict[str, Tensor], path: Path) -> list[str]:
        """Through transformers, which gives the tensors their stored names. Returns those."""
        # transformers refuses to save some generation settings that it loads, which would fail after hours of training.
        generation = self.lm.generation_config
        self.lm.generation_config = GenerationConfig()
        with TemporaryDirectory(dir=path.parent) as scratch:
            self.lm.save_pretrained(scratch, state_dict=weights, max_shard_size=_NO_SHARD_LIMIT)
            Path(scratch, "model.safetensors").rename(path)
            for remote_code in Path(scratch).glob("*.py"):
                remote_code.replace(path.with_name(remote_code.name))
        self.lm.generation_config = generation
        with safe_open(path, "pt") as file:
            return list(file.keys())

    def _generation_config(self, stop_ids: list[int]) -> Any:
        generation = copy.deepcopy(self.lm.generation_config)
        generation.eos_token_id = with_stop_ids(generation, stop_ids)
        # With this mark, transformers may rebuild the settings from config.json.
        generation._from_model_config = False
        return generation


def verify_weights(folder: Path, expected: int) -> None:
    """Reads the files back. It counts parameters, because transformers may rename or split tensors as it saves."""
    found = 0
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118 (not a dict)
                tensor = file.get_tensor(name)
                if not tensor.isfinite().all():
                    raise TrainingError(f"{name} is not finite, so the model was not saved. Lower --learning_rate.")
                found += tensor.numel()
    if found < expected:
        raise TrainingError(f"The saved model holds {found:,} of its {expected:,} parameters.")
