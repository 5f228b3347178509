"""Runs the model's own processor on the images of one sequence.

It gets them in a short text of rayft's, and not in the row's. So all rows with the same images have one result.
"""

from __future__ import annotations

import pickle
import threading
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from rayft.data.examples import ImageFile, Sequence
from rayft.data.images.decoding import fitted_size
from rayft.data.images.files import load_image
from rayft.data.rows import BadRow
from rayft.errors import InputError

Size = tuple[int, int]

_GAP = "RayftGap"
_KEPT_EXPANSIONS = 1024


@dataclass(frozen=True, kw_only=True)
class ProcessorSpec:
    # So that a node needs none of the model's files, and only a process that uses it imports torch.
    pickled: bytes
    call_kwargs: dict[str, Any]
    # None also where the processor has this setting itself.
    max_pixels: int | None
    # The token that the processor replaces by an image's tokens, and that with the template's tokens around it.
    placeholder: str
    frame: str
    # The id of the tokens whose embeddings are an image's features.
    image_token_id: int | None
    # Whether the chat template takes an image as a content part. If not, the placeholder goes into the text.
    takes_parts: bool = True


class Expansion(NamedTuple):
    """What the processor makes of one image's placeholder."""

    text: str
    # From its first special token to its last. Plain text outside those may join the tokens of the row.
    input_ids: np.ndarray


class ProcessedImages(NamedTuple):
    """The model's inputs for the short text."""

    input_ids: np.ndarray
    spans: tuple[range, ...]
    # Arrays of 1 x tokens x ..., such as the tokens' types, and all that is about the images themselves.
    per_token: dict[str, np.ndarray]
    per_image: dict[str, Any]

    @property
    def pixel_bytes(self) -> int:
        return sum(value.nbytes for value in self.per_image.values() if isinstance(value, np.ndarray))

    def inputs_for(self, sequence: Sequence) -> dict[str, Any]:
        """What the processor would give for the sequence's own text."""
        assert sequence.images
        sources = np.zeros(len(sequence.input_ids), np.int64)
        for own, span in zip(sequence.images.spans, self.spans, strict=True):
            sources[own.start : own.stop] = span
            sources[own.stop :] = span.stop
        per_token = {name: values[:, sources] for name, values in self.per_token.items()}
        return {"input_ids": sequence.input_ids[None].astype(np.int64), **per_token, **self.per_image}


class Processor:
    def __init__(self, spec: ProcessorSpec) -> None:
        self.spec = spec
        self._cached_expansions = lru_cache(_KEPT_EXPANSIONS)(self._expansions)
        self._lock_for = lru_cache(_KEPT_EXPANSIONS)(lambda _sizes: threading.Lock())

    @cached_property
    def stock(self) -> Any:
        # Imported only here, since it brings torch.
        from transformers.dynamic_module_utils import init_hf_modules

        # Code that came with the model is found there.
        init_hf_modules()
        return pickle.loads(self.spec.pickled)

    @cached_property
    def _special_ids(self) -> list[int]:
        added = self.stock.tokenizer.added_tokens_decoder
        return [token_id for token_id, token in added.items() if token.content.strip()]

    def expansions(self, sizes: tuple[Size, ...]) -> list[Expansion]:
        """An image's tokens follow from its size alone, so threads that ask for one size share the work."""
        with self._lock_for(sizes):
            return self._cached_expansions(sizes)

    def _expansions(self, sizes: tuple[Size, ...]) -> list[Expansion]:
        blanks = [Image.new("RGB", fitted_size(size, self.spec.max_pixels), "gray") for size in sizes]
        try:
            return self._expansions_in(self._run(blanks)["input_ids"][0], len(sizes))
        except Exception as error:  # A processor checks sizes in many ways.
            shown = ", ".join(f"{width} x {height}" for width, height in sizes)
            raise BadRow("image refused by the processor", f"{shown} pixels: {' '.join(str(error).split())}") from None

    def process(self, files: tuple[ImageFile, ...]) -> ProcessedImages:
        return self.process_decoded([load_image(file) for file in files])

    def process_decoded(self, images: list[Image.Image]) -> ProcessedImages:
        inputs = self._run([self.fitted(image) for image in images])
        input_ids = inputs.pop("input_ids")[0]
        spans = find_spans(input_ids, self._expansions_in(input_ids, len(images)))
        if spans is None:
            raise InputError("The model's processor writes an image in a way that rayft cannot follow.")
        per_token = {name: value for name, value in inputs.items() if _is_per_token(name, value, len(input_ids))}
        per_image = {name: value for name, value in inputs.items() if name not in per_token}
        return ProcessedImages(input_ids=input_ids, spans=spans, per_token=per_token, per_image=per_image)

    def fitted(self, image: Image.Image) -> Image.Image:
        return image.resize(fitted_size(image.size, self.spec.max_pixels), Image.Resampling.BICUBIC)

    def _text(self, count: int) -> str:
        return self.spec.frame.join([_GAP] * (count + 1))

    def _run(self, images: list[Image.Image]) -> dict[str, Any]:
        text = self._text(len(images))
        options = {"add_special_tokens": False, "return_tensors": "pt", **self.spec.call_kwargs}
        return as_arrays(self.stock(text=[text], images=[images], **options))

    def _expansions_in(self, input_ids: np.ndarray, count: int) -> list[Expansion]:
        """Both texts are decoded, so that the spaces which some tokenizers add cancel out."""
        tokenizer = self.stock.tokenizer
        plain_ids = tokenizer.encode(self._text(count), add_special_tokens=False)

        def between_gaps(ids: list[int]) -> list[str]:
            return tokenizer.decode(ids, clean_up_tokenization_spaces=False).split(_GAP)[1:-1]

        expansions = []
        for plain_piece, piece in zip(between_gaps(plain_ids), between_gaps(input_ids.tolist()), strict=True):
            before, _, after = plain_piece.partition(self.spec.placeholder)
            piece_ids = np.array(tokenizer.encode(piece, add_special_tokens=False), np.int32)
            special = np.flatnonzero(np.isin(piece_ids, self._special_ids))
            text = piece.removeprefix(before).removesuffix(after)
            expansions.append(Expansion(text=text, input_ids=piece_ids[special[0] : special[-1] + 1]))
        return expansions


def with_pixel_limits(settings: dict[str, Any]) -> dict[str, Any]:
    """For Qwen's processors, where the limits in the model's files would win over a given size."""
    size = settings.get("size")
    if not isinstance(size, dict):
        return settings
    names = {"shortest_edge": "min_pixels", "longest_edge": "max_pixels"}
    return {name: size[edge] for edge, name in names.items() if edge in size} | settings


def as_arrays(inputs: Any) -> dict[str, Any]:
    """Tensors become arrays, which Ray passes without a copy."""
    arrays = {}
    for name, value in inputs.items():
        if hasattr(value, "is_floating_point"):
            value = (value.float() if value.is_floating_point() else value).numpy()
        arrays[name] = value
    return arrays


def _is_per_token(name: str, value: Any, tokens: int) -> bool:
    # An image may happen to have as many patches as the text has tokens.
    return isinstance(value, np.ndarray) and value.shape[:2] == (1, tokens) and not name.startswith("pixel")


def find_spans(input_ids: np.ndarray, expansions: list[Expansion]) -> tuple[range, ...] | None:
    """Where each image's tokens are, one after the other. None if some are not there."""
    spans = []
    done = 0
    for _, wanted in expansions:
        starts = done + np.flatnonzero(input_ids[done:] == wanted[0])
        matches = (start for start in starts.tolist() if np.array_equal(input_ids[start : start + len(wanted)], wanted))
        start = next(matches, None)
        if start is None:
            return None
        done = start + len(wanted)
        spans.append(range(start, done))
    return tuple(spans)
