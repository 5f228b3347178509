"""Writes the result in the plain formats of transformers and PEFT, and checks what was written."""

from __future__ import annotations

import copy
import json
import math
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

SMALLEST_PIECE = 32 << 20
_LARGEST_PIECE = 4 << 30


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().data)


def with_stop_ids(generation: Any, stop_ids: list[int]) -> list[int] | None:
    known = generation.eos_token_id
    known = [] if known is None else [known] if isinstance(known, int) else known
    return list(dict.fromkeys([*stop_ids, *known])) or None


class Exporter:
    """Made before the model is sharded, while it still shows the shapes and the values that training starts from."""

    def __init__(self, lm: Any, dtype: torch.dtype, must_change: bool) -> None:
        self.lm = lm
        self.is_adapter = isinstance(lm, PeftModel)
        self.dtype = torch.float32 if self.is_adapter else dtype
        parameters = {name: p for name, p in lm.named_parameters() if p.requires_grad or not self.is_adapter}
        self.shapes = {name: p.shape for name, p in parameters.items()}
        self.checksums = {name: _checksum(p.to(self.dtype)) for name, p in parameters.items() if must_change}

    def save(
        self, gather: Callable[[Tensor], Tensor], folder: Path | None, tokenizer: Any, stop_ids: list[int]
    ) -> None:
        """Every rank calls this. The one that writes has a folder, and holds one piece of the weights at a time."""
        parameters, pieces, changed = dict(self.lm.named_parameters()), self._pieces(), False
        files: dict[str, str] = {}
        for number, names in enumerate(pieces, 1):
            weights = {}
            for name in names:
                whole = gather(parameters[name])
                if whole.shape != (shape := self.shapes[name]):
                    raise TrainingError(f"{name} came back with shape {tuple(whole.shape)}, not {tuple(shape)}.")
                if folder:
                    weights[name] = whole.detach().to("cpu", self.dtype).contiguous()
                    changed = changed or _checksum(weights[name]) != self.checksums.get(name)
            if folder and self.is_adapter:
                self.lm.save_pretrained(folder, state_dict=weights, save_embedding_layers=False)
            elif folder:
                file = f"model-{number:05}-of-{len(pieces):05}.safetensors" if len(pieces) > 1 else "model.safetensors"
                files |= dict.fromkeys(self._write_piece(weights | self._buffers(names), folder / file), file)
        if not folder:
            return
        if not changed:
            raise TrainingError("Training changed no weight. Raise --learning_rate, or train for more steps.")
        values = sum(shape.numel() for shape in self.shapes.values())
        if len(pieces) > 1:
            index = {"metadata": {"total_size": values * self.dtype.itemsize}, "weight_map": files}
            (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
        if not self.is_adapter:
            # transformers would record the dtype of the live model, which may be the fp32 master copy.
            self.lm.config.dtype = self.lm.config.get_text_config().dtype = self.dtype
            self.lm.config.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        self._generation_config(stop_ids).to_json_file(folder / "generation_config.json")
        verify_weights(folder, values)

    def _pieces(self) -> list[list[str]]:
        """A layer is never split, because transformers may join or part its tensors as it saves."""
        sizes = {name: shape.numel() * self.dtype.itemsize for name, shape in self.shapes.items()}
        limit = math.inf if self.is_adapter else min(_LARGEST_PIECE, max(SMALLEST_PIECE, sum(sizes.values()) / 16))
        pieces: list[list[str]] = [[]]
        for _, layer in groupby(sizes, key=lambda name: re.sub(r"(\.\d+)\..*", r"\1", name)):
            if sum(sizes[name] for name in pieces[-1]) >= limit:
                pieces.append([])
            pieces[-1] += layer
        return pieces

    def _buffers(self, piece: list[str]) -> dict[str, Tensor]:
        if piece[0] != next(iter(self.shapes)):
            return {}
        parameters = dict(self.lm.named_parameters(remove_duplicate=False))
        return {name: value.cpu() for name, value in self.lm.state_dict().items() if name not in parameters}

    def _write_piece(self, weights: dict[str, Tensor], path: Path) -> list[str]:
        """Through transformers, which gives the tensors their stored names. Returns those."""
        # transformers refuses to save generation settings that it gladly loads, and only after hours of training.
        generation, self.lm.generation_config = self.lm.generation_config, GenerationConfig()
        with TemporaryDirectory(dir=path.parent) as scratch:
            self.lm.save_pretrained(scratch, state_dict=weights, max_shard_size=2**62)
            Path(scratch, "model.safetensors").rename(path)
            for code in Path(scratch).glob("*.py"):
                code.replace(path.with_name(code.name))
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
