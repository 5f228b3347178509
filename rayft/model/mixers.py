"""Keeps the sequences of a packed row apart in modules that mix tokens outside attention.

Linear attention, Mamba and convolutions know nothing of packing. So such a module gets the sequences as the rows of a
batch, padded on the right, where a causal module cannot see the padding. The rest of the model stays padding-free.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from inspect import signature
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rayft.model.architecture import text_decoder
from rayft.model.kernels import VarlenMetadata, to_device

# Linear attention works in chunks of this many tokens. Mamba's size is in its config.
_DEFAULT_CHUNK = 64
# A sequence joins a batch of longer ones if its padding is within either limit.
_PADDING_TOKENS = 16
_PADDING_FRACTION = 1 / 8
# The makers' packages: the module, its name for pip, and words in the names of the functions that it replaces.
_KERNEL_PACKAGES = (
    ("fla", "flash-linear-attention", ("gated_delta_rule", "kda", "kimi_delta")),
    ("mamba_ssm", "mamba-ssm", ("selective_scan", "selective_state", "chunk_scan")),
    ("causal_conv1d", "causal-conv1d", ("causal_conv1d_fn",)),
)


def chunk_size(text_config: Any) -> int:
    """A mixer pads each sequence to a multiple of this, and needs memory for the padding too."""
    return getattr(text_config, "mamba_chunk_size", None) or getattr(text_config, "chunk_size", None) or _DEFAULT_CHUNK


def group_by_length(lengths: list[int], chunk: int) -> list[list[int]]:
    """The indices of the sequences in each batch. The first of a batch is its longest."""
    groups: list[list[int]] = []
    longest = 0
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        length = lengths[index]
        has_little_padding = longest - length <= max(_PADDING_TOKENS, _PADDING_FRACTION * longest)
        if not has_little_padding or math.ceil(length / chunk) != math.ceil(longest / chunk):
            groups.append([])
            longest = length
        groups[-1].append(index)
    return groups


class _Batches:
    """Moves tensors of 1 x tokens x ... between a packed row and padded batches."""

    def __init__(self, lengths: list[int], chunk: int, device: torch.device) -> None:
        starts = [0, *accumulate(lengths)]
        self.tokens = starts[-1]
        self.device = device
        # Rows and length, for each batch.
        self.shapes: list[tuple[int, int]] = []
        sources = []
        places = np.empty(self.tokens, np.int64)
        filled = 0
        for group in group_by_length(lengths, chunk):
            longest = lengths[group[0]]
            self.shapes.append((len(group), longest))
            for index in group:
                # The padding repeats the last token.
                sources.append(starts[index] + np.arange(longest).clip(max=lengths[index] - 1))
                places[starts[index] : starts[index + 1]] = filled + np.arange(lengths[index])
                filled += longest
        self._sources = to_device(torch.from_numpy(np.concatenate(sources)), device)
        self._places = to_device(torch.from_numpy(places), device)

    def split(self, value: Any) -> list[Any]:
        """An argument of a mixer, for each batch."""
        if isinstance(value, VarlenMetadata):
            return [VarlenMetadata([length] * rows, self.device, value.kernel) for rows, length in self.shapes]
        if isinstance(value, tuple) and value:
            return list(zip(*map(self.split, value), strict=True))
        if not isinstance(value, Tensor) or value.shape[:2] != (1, self.tokens):
            return [value] * len(self.shapes)
        parts = value[0].index_select(0, self._sources).split([rows * length for rows, length in self.shapes])
        return [part.unflatten(0, shape) for part, shape in zip(parts, self.shapes, strict=True)]

    def join(self, results: list[Any]) -> Any:
        first = results[0]
        if isinstance(first, tuple):
            return tuple(self.join(list(parts)) for parts in zip(*results, strict=True))
        if not isinstance(first, Tensor) or first.shape[:2] != self.shapes[0]:
            return first
        return torch.cat([result.flatten(0, 1) for result in results]).index_select(0, self._places)[None]


class Mixers:
    """Takes over the `forward` of the decoder's modules of these classes."""

    def __init__(self, lm: Any, class_names: tuple[str, ...]) -> None:
        self.modules = [module for module in text_decoder(lm).modules() if type(module).__name__ in class_names]
        self._chunk = chunk_size(lm.config.get_text_config()) if self.modules else 1
        self._batches: _Batches | None = None
        for module in self.modules:
            # The batches' shapes would be constants of a compiled graph.
            module.forward = torch.compiler.disable(partial(self._run, module))

    def set_lengths(self, lengths: list[int], device: torch.device) -> None:
        """They hold until the next micro-batch, since checkpointed layers run again in the backward pass."""
        is_packed = self.modules and len(lengths) > 1
        self._batches = _Batches(lengths, self._chunk, device) if is_packed else None

    def remove(self) -> None:
        for module in self.modules:
            del module.forward

    def _run(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        forward = partial(type(module).forward, module)
        batches = self._batches
        if batches is None:
            return forward(*args, **kwargs)
        results = []
        parts = batches.split((args, tuple(kwargs.values())))
        for (_, length), (own_args, own_values) in zip(batches.shapes, parts, strict=True):
            own_kwargs = dict(zip(kwargs, own_values, strict=True))
            # The makers' kernels are tuned for their own chunks, and never run on a CPU.
            is_short = length < self._chunk and batches.device.type == "cpu"
            if not is_short:
                results.append(forward(*own_args, **own_kwargs))
                continue
            with _chunks_of(length, module) as options:
                results.append(forward(*own_args, **own_kwargs, **options))
        return batches.join(results)


@contextmanager
def _chunks_of(length: int, module: Any) -> Iterator[dict[str, int]]:
    """The chunk's size changes only rounding, and work grows with its square. Yields further arguments for the call."""
    if hasattr(module, "chunk_size"):
        usual = module.chunk_size
        module.chunk_size = min(usual, length)
        try:
            yield {}
        finally:
            module.chunk_size = usual
    elif _passes_options_to_delta_rule(type(module)):
        yield {"chunk_size": length}
    else:
        yield {}


def _passes_options_to_delta_rule(module_class: Any) -> bool:
    takes_options = "kwargs" in signature(module_class.forward).parameters
    return takes_options and module_class.__name__.endswith("GatedDeltaNet")


def missing_kernels(modules: list[nn.Module]) -> Iterator[str]:
    """The packages that transformers would use for these modules on a GPU, and that are not installed."""
    files = {sys.modules[type(module).__module__] for module in modules}
    functions = " ".join(name for file in files for name in vars(file))
    for package, pip_name, words in _KERNEL_PACKAGES:
        if any(word in functions for word in words) and not find_spec(package):
            yield pip_name
