"""Writes the result in the plain formats of transformers and PEFT, and checks what was written."""

from __future__ import annotations

import json
import re
import zlib
from collections.abc import Callable, Iterable
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from peft import PeftModel
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers import GenerationConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from rayft.errors import TrainingError
from rayft.model.architecture import output_layer_of
from rayft.model.base_files import copy_adapters_tokenizer, copy_base_files, update_json
from rayft.model.result_files import (
    complete_tokenizer,
    update_chat_template,
    update_config,
    update_generation_config,
    update_processor,
    update_sizes,
    update_tokens,
)
from rayft.model.stored_weights import StoredWeights

# A model is written in about this many pieces, one file each, within these limits in bytes.
_PIECES = 16
SMALLEST_PIECE = 32 * 2**20
_LARGEST_PIECE = 4 * 2**30
_NO_SHARD_LIMIT = 2**62
_LENGTH_BYTES = 8
_OF_AN_ADAPTER = re.compile(r"\.lora_|\.modules_to_save\.")


def _checksum(tensor: Tensor) -> int:
    as_bytes = tensor.detach().contiguous().view(-1).view(torch.uint8)
    return zlib.crc32(as_bytes.numpy().data)


def _layer_of(parameter_name: str) -> str:
    """`model.layers.3` for `model.layers.3.mlp.up_proj.weight`. A name outside the layers stays as it is."""
    return re.sub(r"(\.\d+)\..*", r"\1", parameter_name)


def _in_pieces(sizes: dict[str, int], limit: float) -> list[list[str]]:
    """The names in each file. A layer stays whole, since transformers may join or split its tensors as it saves."""
    pieces: list[list[str]] = []
    for _, names_in_layer in groupby(sizes, key=_layer_of):
        if not pieces or sum(sizes[name] for name in pieces[-1]) >= limit:
            pieces.append([])
        pieces[-1].extend(names_in_layer)
    return pieces


class Exporter:
    """Made before the model is sharded, while it still shows the shapes and the weights that training starts from."""

    def __init__(
        self,
        lm: Any,
        dtype: torch.dtype,
        must_change: bool,
        base: Path | None = None,
        processor_settings: dict[str, Any] | None = None,
    ) -> None:
        """`base` holds the base model's files. The default is the folder that `lm` was loaded from."""
        self._processor_settings = processor_settings or {}
        self.lm = lm
        self.is_adapter = isinstance(lm, PeftModel)
        self.dtype = torch.float32 if self.is_adapter else dtype
        self._base = base or Path(lm.config.name_or_path)
        self._stored = None if self.is_adapter else StoredWeights(self._base, lm)
        self._adapter_loader = _adapter_loader(lm.get_base_model()) if self.is_adapter else {}
        self.shapes: dict[str, torch.Size] = {}
        self.checksums: dict[str, int] = {}
        self._stores_embeddings = self.is_adapter and getattr(lm, "adapter_stores_embeddings", False)
        layers = [lm.get_input_embeddings(), output_layer_of(lm)] if self._stores_embeddings else []
        embeddings = {parameter for layer in layers for parameter in layer.parameters()}
        for name, parameter in lm.named_parameters():
            is_in_adapter = parameter.requires_grad or bool(_OF_AN_ADAPTER.search(name)) or parameter in embeddings
            if self.is_adapter and not is_in_adapter:
                continue
            self.shapes[name] = parameter.shape
            # Frozen weights do not count: an engine may round them.
            if must_change and parameter.requires_grad:
                self.checksums[name] = _checksum(self._cast(name, parameter))
        self._has_changed = not must_change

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
        if self._stored:
            self._write_model(gather, folder, self._stored)
        else:
            self._write_adapter(gather, folder)
        if not self._has_changed:
            raise TrainingError("Training changed no weight. Raise --learning_rate, or train for more steps.")

        copy_base_files(self._base, folder, tokenizer, with_config=not self.is_adapter)
        copy_adapters_tokenizer(folder, tokenizer)
        if not self.is_adapter:
            update_config(folder, self.lm.config, self.dtype)
            update_sizes(folder, self.lm.config, getattr(self.lm, "has_scaled_rope", False))
        complete_tokenizer(folder, tokenizer)
        update_tokens(folder, tokenizer)
        update_chat_template(folder, tokenizer.chat_template)
        update_processor(folder, self._processor_settings)
        update_generation_config(folder, self.lm.generation_config, stop_ids)

    @property
    def _num_params(self) -> int:
        return sum(shape.numel() for shape in self.shapes.values())

    def _check_shape(self, name: str, gathered: Tensor) -> None:
        expected = self.shapes[name]
        if gathered.shape != expected:
            raise TrainingError(f"{name} came back with shape {tuple(gathered.shape)}, not {tuple(expected)}.")

    def _cast(self, name: str, weight: Tensor) -> Tensor:
        weight = weight.detach().cpu()
        return self._stored.cast(name, weight, self.dtype) if self._stored else weight.to(self.dtype)

    def _gather_piece(self, gather: Callable[[Tensor], Tensor], names: Iterable[str]) -> dict[str, Tensor]:
        parameters = dict(self.lm.named_parameters())
        weights = {}
        for name in names:
            gathered = gather(parameters[name])
            self._check_shape(name, gathered)
            weights[name] = self._cast(name, gathered).contiguous()
            if not self._has_changed and name in self.checksums:
                self._has_changed = _checksum(weights[name]) != self.checksums[name]
        return weights

    def _write_adapter(self, gather: Callable[[Tensor], Tensor], folder: Path) -> None:
        weights = self._gather_piece(gather, self.shapes)
        # PEFT wants a tied weight under each of its names.
        first_names = {parameter: name for name, parameter in self.lm.named_parameters()}
        for name, parameter in self.lm.named_parameters(remove_duplicate=False):
            if name not in weights and first_names[parameter] in weights:
                weights[name] = weights[first_names[parameter]].clone()
        self.lm.save_pretrained(folder, state_dict=weights, save_embedding_layers=self._stores_embeddings)
        update_json(folder / "adapter_config.json", self._adapter_loader)
        verify_weights(folder, self._num_params)

    def _write_model(self, gather: Callable[[Tensor], Tensor], folder: Path, stored: StoredWeights) -> None:
        numels = {name: shape.numel() for name, shape in self.shapes.items()}
        piece_bytes = min(_LARGEST_PIECE, max(SMALLEST_PIECE, self._num_params * self.dtype.itemsize / _PIECES))
        pieces = _in_pieces(numels, piece_bytes / self.dtype.itemsize)
        ignored_pieces = _in_pieces(stored.ignored_sizes(), piece_bytes / self.dtype.itemsize)
        paths = _piece_paths(folder, len(pieces) + len(ignored_pieces))

        for number, names in enumerate(pieces):
            weights = {stored.name_of(name): weight for name, weight in self._gather_piece(gather, names).items()}
            if number == 0:
                weights.update(self._buffers())
            self._write_piece(weights, paths[number])
        # Before the ignored tensors are there, which could hide that a weight is missing.
        verify_weights(folder, self._num_params)

        written = _weight_map(paths[: len(pieces)])
        for names, path in zip(ignored_pieces, paths[len(pieces) :], strict=True):
            weights = {name: stored.read_ignored(name, self.dtype) for name in names if name not in written}
            save_file(weights, path, metadata={"format": "pt"})
        if len(paths) > 1:
            total_size = sum(map(_tensor_bytes, paths))
            index = {"metadata": {"total_size": total_size}, "weight_map": _weight_map(paths)}
            (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))

    def _buffers(self) -> dict[str, Tensor]:
        parameters = dict(self.lm.named_parameters(remove_duplicate=False))
        return {name: tensor.cpu() for name, tensor in self.lm.state_dict().items() if name not in parameters}

    def _write_piece(self, weights: dict[str, Tensor], path: Path) -> None:
        """Through transformers, which gives the tensors their stored names."""
        # transformers refuses to save some generation settings that it loads, which would fail after hours of training.
        generation = self.lm.generation_config
        self.lm.generation_config = GenerationConfig()
        with TemporaryDirectory(dir=path.parent) as scratch:
            self.lm.save_pretrained(scratch, state_dict=weights, max_shard_size=_NO_SHARD_LIMIT)
            Path(scratch, "model.safetensors").rename(path)
        self.lm.generation_config = generation


def _adapter_loader(lm: Any) -> dict[str, Any]:
    """The settings in adapter_config.json that make PEFT's automatic loaders build the class that was trained.

    For the task CAUSAL_LM, they build a multimodal model's text-only class, which has other names, or they fail.
    """
    model_class = type(lm)
    is_causal_class = model_class.__name__ in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
    if is_causal_class or not model_class.__module__.startswith("transformers."):
        return {}
    auto_mapping = {"base_model_class": model_class.__name__, "parent_library": model_class.__module__}
    return {"task_type": None, "auto_mapping": auto_mapping}


def _piece_paths(folder: Path, count: int) -> list[Path]:
    if count == 1:
        return [folder / "model.safetensors"]
    return [folder / f"model-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1)]


def _weight_map(paths: list[Path]) -> dict[str, str]:
    weight_map: dict[str, str] = {}
    for path in paths:
        with safe_open(path, "pt") as file:
            weight_map |= dict.fromkeys(file.keys(), path.name)
    return weight_map


def _tensor_bytes(path: Path) -> int:
    """A safetensors file is the length of its header, the header, and the tensors."""
    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(_LENGTH_BYTES), "little")
    return path.stat().st_size - _LENGTH_BYTES - header_bytes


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
