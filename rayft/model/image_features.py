"""Gets from the stock model what it would hand to its text decoder for some images.

The model runs on the images in a short text, and is stopped as it calls the decoder. So its own code has run the tower,
put the features in place and made the positions, and rayft needs no code for any one model.

Tensor names end in their shape: F tokens that have features, C tokens of the short texts, E hidden size, A axes.
"""

from __future__ import annotations

import threading
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rayft.data.examples import Images, Sequence
from rayft.data.images.pixels import PixelSupply
from rayft.data.images.processor import ProcessedImages
from rayft.model.architecture import text_decoder
from rayft.model.kernels import to_device
from rayft.model.vision import merging_module, use_stock_attention_in_towers, vision_modules
from rayft.plan.vision import TOKENS_IN_A_CALL

# Of the host's memory, for the features of images that may come again.
CACHE_BYTES = 512 << 20
# rayft makes these arguments of the decoder for the packed row.
_MADE_ANEW = ("input_ids", "inputs_embeds", "position_ids", "attention_mask", "cache_position")


class ImageFeatures(NamedTuple):
    """Of the images of one sequence."""

    # The decoder's arguments, each with a row for every token that has features. Those in a list have no other rows.
    arguments: dict[str, Tensor | list[Tensor]]
    # For each image: which tokens of its span have features.
    offsets: list[np.ndarray]
    # For each image: A x (span + 1) positions, counted from its start. None if the model counts tokens.
    positions: list[np.ndarray] | None

    def moved(self, move: Callable[[Tensor], Tensor]) -> ImageFeatures:
        arguments = {
            name: list(map(move, value)) if isinstance(value, list) else move(value)
            for name, value in self.arguments.items()
        }
        return self._replace(arguments=arguments)

    @property
    def size(self) -> int:
        """In bytes."""
        values = [value if isinstance(value, list) else [value] for value in self.arguments.values()]
        return sum(tensor.nbytes for tensors in values for tensor in tensors)


class _ReachedDecoder(Exception):
    pass


class _Interception(threading.local):
    """What happens to the decoder's next call. Each lane has its own."""

    # It is filled with the call's arguments, and the call does not happen.
    captured: dict[str, Any] | None = None
    # They take the place of the call's.
    replacements: dict[str, Any] | None = None


class _FeatureCache:
    """Drops what was used longest ago."""

    def __init__(self) -> None:
        self._items: OrderedDict[bytes, ImageFeatures] = OrderedDict()
        self._size = 0
        self._lock = threading.Lock()

    def get(self, key: bytes) -> ImageFeatures | None:
        with self._lock:
            if key in self._items:
                self._items.move_to_end(key)
            return self._items.get(key)

    def add(self, key: bytes, features: ImageFeatures) -> None:
        with self._lock:
            if key not in self._items:
                self._size += features.size
            self._items[key] = features
            while self._size > CACHE_BYTES:
                _, oldest = self._items.popitem(last=False)
                self._size -= oldest.size


class ImageEncoder:
    """It communicates with no other rank, so each rank may have any number of images."""

    def __init__(self, lm: Any, supply: PixelSupply, device: torch.device, joins_images: bool) -> None:
        """With `joins_images`, those of several sequences may pass through the tower together."""
        self._supply = supply
        self._device = device
        self._joins_images = joins_images
        self._cache = _FeatureCache()
        self._interception = _Interception()
        self.merger = merging_module(lm)
        self.modules = vision_modules(lm)
        decoder = text_decoder(lm)
        around_decoder = [child for child in self.merger.children() if decoder in child.modules()]
        self._hooks = [
            module.register_forward_pre_hook(self._intercept, prepend=True, with_kwargs=True)
            for module in {decoder, *around_decoder}
        ]
        use_stock_attention_in_towers(lm)
        supply.consumers.append(lambda images: self._cache.get(images.key) is None)

    def remove(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def parameters(self) -> list[nn.Parameter]:
        inner = [parameter for module in self.modules for parameter in module.parameters()]
        return [*self.merger.parameters(recurse=False), *inner]

    @cached_property
    def is_frozen(self) -> bool:
        return not any(parameter.requires_grad for parameter in self.parameters())

    def stock_inputs(self, sequence: Sequence) -> dict[str, Any]:
        """For the stock model, on one sequence that has images."""
        assert sequence.images
        return self._on_device(self._supply.get(sequence.images).inputs_for(sequence))

    def encode(self, wanted: Iterable[Images]) -> dict[bytes, ImageFeatures]:
        """By their keys."""
        found = {}
        missing = {}
        for key, images in {images.key: images for images in wanted}.items():
            cached = self._cache.get(key)
            if cached:
                found[key] = cached.moved(lambda tensor: to_device(tensor, self._device))
            else:
                missing[key] = self._supply.get(images)
        for keys in self._calls(missing):
            with torch.set_grad_enabled(torch.is_grad_enabled() and not self.is_frozen):
                found |= dict(zip(keys, self._features_of([missing[key] for key in keys]), strict=True))
        if self.is_frozen:
            for key in missing:
                self._cache.add(key, found[key].moved(Tensor.cpu))
        return found

    @contextmanager
    def giving_decoder(self, arguments: dict[str, Any]) -> Iterator[None]:
        """For a call of the whole model, which has no parameters for all that its decoder takes."""
        self._interception.replacements = arguments
        try:
            yield
        finally:
            self._interception.replacements = None

    def _intercept(self, _module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        interception = self._interception
        if interception.captured is not None:
            interception.captured.update(kwargs)
            raise _ReachedDecoder
        if interception.replacements is not None:
            return args, kwargs | {"input_ids": None} | interception.replacements
        return None

    def _calls(self, processed: dict[bytes, ProcessedImages]) -> list[list[bytes]]:
        """Images share a call only if their arrays join without padding."""

        def count_tokens(keys: list[bytes]) -> int:
            return sum(len(processed[key].input_ids) for key in keys)

        calls_by_kind: defaultdict[object, list[list[bytes]]] = defaultdict(list)
        for key, own in processed.items():
            arrays = [*own.per_image.values(), *own.per_token.values()]
            can_join = self._joins_images and all(isinstance(array, np.ndarray) and array.ndim for array in arrays)
            kind = tuple(array.shape[1:] for array in own.per_image.values()) if can_join else key
            calls = calls_by_kind[kind]
            if not calls or count_tokens([*calls[-1], key]) > TOKENS_IN_A_CALL:
                calls.append([])
            calls[-1].append(key)
        return [keys for calls in calls_by_kind.values() for keys in calls]

    def _features_of(self, processed: list[ProcessedImages]) -> list[ImageFeatures]:
        input_ids_C = np.concatenate([own.input_ids for own in processed])
        arguments = self._decoder_arguments(_joined(processed) | {"input_ids": input_ids_C[None]})
        if not isinstance(arguments.get("inputs_embeds"), Tensor):
            raise NotImplementedError("it gives its decoder no embeddings")
        position_ids = arguments.get("position_ids")
        positions_AC = None
        if position_ids is not None and position_ids.ndim == 3:
            positions_AC = position_ids[:, 0].cpu().numpy()
        has_features_C = input_ids_C == self._supply.processor.spec.image_token_id
        if not has_features_C.any():
            raise NotImplementedError("its config does not say which tokens are an image's")
        per_token, per_feature = _sort_arguments(arguments, len(input_ids_C), int(has_features_C.sum()))

        results = []
        start = 0
        for own in processed:
            stop = start + len(own.input_ids)
            places_F = start + np.flatnonzero(has_features_C[start:stop])
            indices_F = to_device(torch.from_numpy(places_F), self._device)
            before = int(has_features_C[:start].sum())
            values: dict[str, Tensor | list[Tensor]] = {}
            for name, tensor in per_token.items():
                values[name] = tensor[0].index_select(0, indices_F)
            for name, tensors in per_feature.items():
                values[name] = [tensor[before : before + len(places_F)].clone() for tensor in tensors]
            spans = [range(start + span.start, start + span.stop) for span in own.spans]
            offsets = [np.flatnonzero(has_features_C[span.start : span.stop]) for span in spans]
            positions = None if positions_AC is None else [_positions_within(positions_AC, span) for span in spans]
            results.append(ImageFeatures(arguments=values, offsets=offsets, positions=positions))
            start = stop
        return results

    def _decoder_arguments(self, inputs: dict[str, Any]) -> dict[str, Any]:
        captured: dict[str, Any] = {}
        self._interception.captured = captured
        try:
            with suppress(_ReachedDecoder):
                # Not a call of the module, since an engine's hooks would wait for its end.
                self.merger.forward(**self._on_device(inputs), use_cache=False)
        finally:
            self._interception.captured = None
        return captured

    def _on_device(self, inputs: dict[str, Any]) -> dict[str, Any]:
        return on_device(inputs, self._device, tower_dtype(self.modules))


def tower_dtype(modules: list[nn.Module]) -> torch.dtype:
    dtypes = (weight.dtype for module in modules for weight in module.parameters() if weight.is_floating_point())
    return next(dtypes, torch.float32)


def on_device(inputs: dict[str, Any], device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    """A processor's arrays as tensors. Pixels get `dtype`."""
    tensors = dict(inputs)
    for name, value in inputs.items():
        if isinstance(value, np.ndarray):
            # A copy, since a model may change its inputs, and other micro-batches need them too.
            tensor = to_device(torch.tensor(value), device)
            tensors[name] = tensor.to(dtype) if tensor.is_floating_point() else tensor
    return tensors


def _joined(processed: list[ProcessedImages]) -> dict[str, Any]:
    """As one long text with all the images."""
    first = processed[0]
    if len(processed) == 1:
        return first.per_token | first.per_image
    per_token = {name: np.concatenate([own.per_token[name] for own in processed], axis=1) for name in first.per_token}
    return per_token | {name: np.concatenate([own.per_image[name] for own in processed]) for name in first.per_image}


def _positions_within(positions_AC: np.ndarray, span: range) -> np.ndarray:
    return positions_AC[:, span.start : span.stop + 1] - positions_AC[:, span.start - 1, None] - 1


def _sort_arguments(
    arguments: dict[str, Any], tokens: int, features: int
) -> tuple[dict[str, Tensor], dict[str, list[Tensor]]]:
    """Those with a value for each token, and lists of features for deeper layers."""
    per_token = {"inputs_embeds": arguments["inputs_embeds"]}
    per_feature = {}
    for name, value in arguments.items():
        if name in _MADE_ANEW or not isinstance(value, Tensor | list | tuple | dict):
            continue
        if isinstance(value, Tensor) and value.shape[:2] == (1, tokens):
            per_token[name] = value
        elif isinstance(value, list | tuple) and all(isinstance(x, Tensor) and len(x) == features for x in value):
            per_feature[name] = list(value)
        else:
            raise NotImplementedError(f"its decoder takes {name}")
    return per_token, per_feature
