"""What the base model's files hold, and the loaded model does not: ignored tensors, and the last digits of some."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.core_model_loading import rename_source_key

from rayft.model.base_files import CONFIG_FILE, read_json
from rayft.model.renaming import loading_rules

_FLOATS = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64}


@dataclass(frozen=True, kw_only=True)
class _StoredTensor:
    # None for any dtype but a float of 16 bits or more.
    float_dtype: torch.dtype | None
    numel: int
    read: Callable[[], Tensor]


class StoredWeights:
    """Made before the model is sharded, which changes the names of its classes. The files stay open from then on."""

    def __init__(self, folder: Path, lm: Any) -> None:
        # A quantized release is loaded from a copy, which has no scales and no blocks.
        folder = getattr(lm, "dequantized_copy", folder)
        self._tensors = dict(_list_tensors(folder))
        sizes: Counter[torch.dtype | None] = Counter()
        for tensor in self._tensors.values():
            sizes[tensor.float_dtype] += tensor.numel
        self._main_dtype = max(_FLOATS.values(), key=lambda dtype: sizes[dtype])

        self._ignored: list[str] = []
        # The stored names of the weights that have more digits than most, by their names in the model.
        self._precise: dict[str, str] = {}
        loaded = set()
        for stored_name, name, is_converted in _names_in_model(lm, list(self._tensors)):
            if name is None:
                self._ignored.append(stored_name)
                continue
            loaded.add(name)
            if not is_converted and self._is_precise(stored_name):
                self._precise[name] = stored_name
        self._tied_names = _tied_names(lm, loaded)

    def name_of(self, name: str) -> str:
        """Of the names of a tied weight, the one that the base has. Other tools look only for that."""
        return self._tied_names.get(name, name)

    def _is_precise(self, stored_name: str) -> bool:
        """The makers of a 16-bit model keep a few weights in fp32, such as the decay rates of linear attention."""
        return self._tensors[stored_name].float_dtype == torch.float32 and self._main_dtype.itemsize == 2

    def cast(self, name: str, weight: Tensor, dtype: torch.dtype) -> Tensor:
        """A weight of the model as the result stores it."""
        if not weight.is_floating_point():
            return weight
        if name not in self._precise:
            return weight.to(dtype)
        stored = self._tensors[self._precise[name]].read()
        # Loading may have rounded it. If that is the only change, the result gets the original.
        is_untrained = any(torch.equal(stored.to(rounding), weight) for rounding in (weight.dtype, self._main_dtype))
        return stored.clone() if is_untrained else weight.float()

    def ignored_sizes(self) -> dict[str, int]:
        """The tensors that transformers skips and servers may use, such as layers for multi-token prediction."""
        return {name: self._tensors[name].numel for name in sorted(self._ignored)}

    def read_ignored(self, name: str, dtype: torch.dtype) -> Tensor:
        stored = self._tensors[name]
        return stored.read().to(dtype) if stored.float_dtype == self._main_dtype else stored.read()


def _tied_names(lm: Any, loaded: set[str]) -> dict[str, str]:
    """For each weight that was not loaded under its first name, the name under which it was."""
    aliases = {weight: name for name, weight in lm.named_parameters(remove_duplicate=False) if name in loaded}
    return {name: aliases[weight] for name, weight in lm.named_parameters() if name not in loaded and weight in aliases}


def _names_in_model(lm: Any, stored_names: list[str]) -> Iterator[tuple[str, str | None, bool]]:
    """Each stored name, the weight that transformers loads it into, and whether it is joined or split on the way."""
    renamings, converters = loading_rules(lm)
    weights = lm.state_dict()
    for stored_name in stored_names:
        name, converter = rename_source_key(stored_name, renamings, converters, lm.base_model_prefix, weights)
        if name in weights:
            yield stored_name, name, converter is not None
        elif stored_name in weights:
            yield stored_name, stored_name, False
        else:
            yield stored_name, None, False


def _list_tensors(folder: Path) -> Iterator[tuple[str, _StoredTensor]]:
    for path in _weight_files(folder):
        if path.suffix == ".safetensors":
            file = safe_open(path, "pt")
            for name in file.keys():  # noqa: SIM118 (not a dict)
                header = file.get_slice(name)
                float_dtype = _FLOATS.get(header.get_dtype())
                numel = math.prod(header.get_shape())
                yield name, _StoredTensor(float_dtype=float_dtype, numel=numel, read=partial(file.get_tensor, name))
            continue
        # Without their values, since the oldest of these files cannot be mapped.
        for name, tensor in torch.load(path, map_location="meta", weights_only=True).items():
            float_dtype = tensor.dtype if tensor.dtype in _FLOATS.values() else None
            read = partial(_read_pickled, path, name)
            yield name, _StoredTensor(float_dtype=float_dtype, numel=tensor.numel(), read=read)


def _read_pickled(path: Path, name: str) -> Tensor:
    return torch.load(path, map_location="cpu", weights_only=True, mmap=is_zipfile(path))[name].clone()


def _weight_files(folder: Path) -> list[Path]:
    """Those that transformers reads. A folder may hold the same weights in other formats too."""
    names = ["model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"]
    named_in_config = read_json(folder / CONFIG_FILE).get("transformers_weights")
    if named_in_config:
        names = [named_in_config]
    for name in names:
        if not (folder / name).is_file():
            continue
        files = set(read_json(folder / name)["weight_map"].values()) if name.endswith(".json") else {name}
        return [folder / file for file in sorted(files)]
    return []
