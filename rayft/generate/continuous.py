"""Continuous batching: as soon as one answer ends, the next prompt takes its place. Nothing is padded."""

from __future__ import annotations

import os
from collections import deque
from dataclasses import dataclass

import torch
from torch import Tensor

from rayft.data.examples import same_images_until
from rayft.generate.cache import Chunk, SlotCache
from rayft.generate.requests import FILLER, Completion, FinishReason, GenerationOptions, Request
from rayft.generate.sampling import check_finite, with_noise
from rayft.model.image_features import ImageFeatures
from rayft.model.image_inputs import RowImages
from rayft.model.packed_model import PackedModel

# Copying a shorter prefix takes longer than computing it.
_LEAST_SHARED_TOKENS = 8


@dataclass
class _Row:
    request: Request
    # The prompt, and then what was generated.
    token_ids: list[int]
    # How many of them are in the cache.
    cached: int = 0
    features: ImageFeatures | None = None

    @property
    def generated(self) -> list[int]:
        return self.token_ids[len(self.request.input_ids) :]

    @property
    def uncached(self) -> int:
        return len(self.token_ids) - self.cached


def _final_length(request: Request) -> int:
    return len(request.input_ids) + request.max_new_tokens


class ContinuousGenerator:
    """For a model whose tokens meet only in attention. A row's place in `_rows` is its slot in the cache."""

    def __init__(self, model: PackedModel, options: GenerationOptions) -> None:
        self._model = model
        self._options = options
        self._repetition_penalty = model.lm.generation_config.repetition_penalty or 1.0
        self._cache = SlotCache(options.max_rows, options.cache_tokens)
        self._waiting: deque[Request] = deque()
        self._rows: list[_Row] = []

    @property
    def is_busy(self) -> bool:
        return bool(self._rows or self._waiting)

    def add(self, request: Request) -> None:
        self._waiting.append(request)

    def step(self) -> list[Completion]:
        if not self.is_busy:
            self.add(FILLER)
        self._admit()
        last = self._rows[-1]
        if last.uncached > self._options.prefill_tokens:
            # The other rows wait for a long prompt, so that no slot is freed before a prompt that is half done.
            self._forward([], [Chunk(len(self._rows) - 1, last.cached, self._options.prefill_tokens)])
            return []

        answering = [row for row in self._rows if row.cached >= len(row.request.input_ids)]
        new_rows = enumerate(self._rows[len(answering) :], start=len(answering))
        chunks = [Chunk(slot, row.cached, row.uncached) for slot, row in new_rows]
        logits_RV = self._forward(answering, chunks)
        for row, token_id in zip(self._rows, self._choose(logits_RV), strict=True):
            row.token_ids.append(token_id)
        return self._remove_finished()

    def _admit(self) -> None:
        """Takes prompts while there are slots, room in the cache, and room in this forward pass."""
        options = self._options
        new_tokens = sum(row.uncached for row in self._rows if not row.generated)
        while self._waiting and len(self._rows) < options.max_rows:
            request = self._waiting[0]
            longest = max(_final_length(other) for other in [request, *(row.request for row in self._rows)])
            if self._rows and (len(self._rows) + 1) * longest > options.cache_tokens:
                return
            source, shared = self._longest_prefix(request)
            own_tokens = len(request.input_ids) - shared
            if new_tokens and new_tokens + own_tokens > options.prefill_tokens:
                return
            new_tokens += own_tokens
            self._rows.append(_Row(self._waiting.popleft(), list(request.input_ids), cached=shared))
            if shared:
                self._reserve()
                self._cache.copy(source, len(self._rows) - 1, shared)

    def _longest_prefix(self, request: Request) -> tuple[int, int]:
        """The slot that has the most of these tokens, and how many. The last one is computed, for its logits."""
        wanted = request.input_ids[:-1]
        lengths = []
        for row in self._rows:
            same_tokens = len(os.path.commonprefix([wanted, row.token_ids[: row.cached]]))  # noqa: RUF071
            lengths.append(same_images_until(request.images, row.request.images, same_tokens))
        longest = max(lengths, default=0)
        return (lengths.index(longest), longest) if longest >= _LEAST_SHARED_TOKENS else (0, 0)

    def _reserve(self) -> None:
        length = max(len(row.token_ids) for row in self._rows)
        self._cache.reserve(len(self._rows), length, max(_final_length(row.request) for row in self._rows))

    def _forward(self, answering: list[_Row], chunks: list[Chunk]) -> Tensor:
        """The logits after each answering row's newest token, and after each chunk."""
        self._reserve()
        self._cache.begin_pass([row.cached for row in answering], chunks)
        input_ids: list[int] = []
        position_ids: list[int] = []
        last_indices = []
        images = []
        self._encode_images()
        single_tokens = [Chunk(slot, row.cached, 1) for slot, row in enumerate(answering)]
        for slot, start, length in single_tokens + chunks:
            row = self._rows[slot]
            if row.request.images and row.features:
                place = slice(len(input_ids), len(input_ids) + length)
                images.append(RowImages(row.request.images, row.features, place))
            input_ids += row.token_ids[start : start + length]
            position_ids += range(start, start + length)
            last_indices.append(len(input_ids) - 1)
            row.cached += length
        return self._model.next_token_logits(input_ids, position_ids, last_indices, self._cache.attend, images)

    def _encode_images(self) -> None:
        """Those of the new rows. A row keeps their features, since its answer's positions follow from them."""
        waiting = [(row, row.request.images) for row in self._rows if row.request.images and not row.features]
        if waiting:
            assert self._model.images
            features = self._model.images.encode(images for _, images in waiting)
            for row, images in waiting:
                row.features = features[images.key]

    def _choose(self, logits_RV: Tensor) -> list[int]:
        if self._repetition_penalty != 1:
            logits_RV = self._penalize_repeats(logits_RV)
        draws = [(row.request.number, len(row.generated)) for row in self._rows]
        largest_R, token_ids_R = with_noise(logits_RV, self._options.sampling, draws).max(dim=-1)
        check_finite(largest_R)
        return token_ids_R.tolist()

    def _penalize_repeats(self, logits_RV: Tensor) -> Tensor:
        """As `generate` does, if the model's generation settings ask for it."""
        length = max(len(row.token_ids) for row in self._rows)
        # A token counts once, however often it is there.
        seen = [row.token_ids + row.token_ids[:1] * (length - len(row.token_ids)) for row in self._rows]
        seen_RC = torch.tensor(seen).to(logits_RV.device)
        logits_RC = logits_RV.gather(1, seen_RC)
        penalty = self._repetition_penalty
        return logits_RV.scatter(1, seen_RC, torch.where(logits_RC < 0, logits_RC * penalty, logits_RC / penalty))

    def _remove_finished(self) -> list[Completion]:
        completions = []
        for slot in reversed(range(len(self._rows))):
            row = self._rows[slot]
            has_stopped = row.token_ids[-1] in self._options.stop_ids
            if not has_stopped and len(row.token_ids) < _final_length(row.request):
                continue
            if row.request is not FILLER:
                reason: FinishReason = "stop" if has_stopped else "length"
                completions.append(Completion(number=row.request.number, token_ids=row.generated, finish_reason=reason))
            # The last row moves into the free slot, so that the slots in use stay one block.
            last = self._rows.pop()
            if last is not row:
                self._cache.copy(len(self._rows), slot, last.cached)
                self._rows[slot] = last
        return completions
