"""The model's own `generate`, on batches that are padded on the left."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import LogitsProcessorList

from rayft.data.examples import Sequence
from rayft.generate.requests import FILLER, Completion, GenerationOptions, Request
from rayft.generate.sampling import check_finite, with_noise
from rayft.model.packed_model import PackedModel

# A batch lasts as long as its longest answer, so a larger one gains little.
_MOST_ROWS = 32


def padded_inputs(prompts: list[list[int]]) -> dict[str, Tensor]:
    """Each is padded with its own first token, which a repetition penalty has already counted."""
    length = max(map(len, prompts))
    return {
        "input_ids": torch.tensor([prompt[:1] * (length - len(prompt)) + prompt for prompt in prompts]),
        "attention_mask": torch.tensor([[0] * (length - len(prompt)) + [1] * len(prompt) for prompt in prompts]),
    }


class PaddedGenerator:
    """`on_token` is called for each new token of a batch, since one step may take minutes."""

    def __init__(
        self, model: PackedModel, options: GenerationOptions, in_lockstep: bool, on_token: Callable[[], None]
    ) -> None:
        self._model = model
        self._options = options
        self._in_lockstep = in_lockstep
        self._on_token = on_token
        self._waiting: list[Request] = []

    @property
    def is_busy(self) -> bool:
        return bool(self._waiting)

    def add(self, request: Request) -> None:
        self._waiting.append(request)

    def step(self) -> list[Completion]:
        batch = self._take_batch() or [FILLER]
        inputs = padded_inputs([request.input_ids for request in batch])
        length = inputs["input_ids"].shape[1]
        inputs = {name: tensor.to(self._model.device) for name, tensor in inputs.items()}
        if batch[0].images:
            assert self._model.images
            prompt = Sequence(np.array(batch[0].input_ids), np.zeros(length, bool), batch[0].images)
            inputs |= self._model.images.stock_inputs(prompt)

        def choose(token_ids: Tensor, logits: Tensor) -> Tensor:
            self._on_token()
            check_finite(logits.amax(dim=-1))
            draws = [(request.number, token_ids.shape[1] - length) for request in batch]
            return with_noise(logits, self._options.sampling, draws)

        stop_ids = list(self._options.stop_ids)
        with self._model.as_stock_model(self._options.stock_attention) as lm:
            output: Any = lm.generate(
                **inputs,
                max_new_tokens=batch[0].max_new_tokens,
                do_sample=False,
                num_beams=1,
                num_return_sequences=1,
                return_dict_in_generate=False,
                logits_processor=LogitsProcessorList([choose]),
                eos_token_id=stop_ids or None,
                pad_token_id=stop_ids[0] if stop_ids else 0,
                synced_gpus=self._in_lockstep,
                disable_compile=True,
            )
        answers = zip(batch, output[:, length:].tolist(), strict=True)
        return [self._completion(request, token_ids) for request, token_ids in answers if request is not FILLER]

    def _take_batch(self) -> list[Request]:
        """The oldest request, and those nearest to it in length.

        They have the same max_new_tokens, or padding could take a row beyond the model's context.
        A request with images runs alone.
        """
        if not self._waiting:
            return []
        oldest = self._waiting[0]
        others = [request for request in self._waiting[1:] if request.max_new_tokens == oldest.max_new_tokens]
        others = [request for request in others if not (request.images or oldest.images)]
        others.sort(key=lambda request: abs(len(request.input_ids) - len(oldest.input_ids)))
        max_rows = min(self._options.max_rows, _MOST_ROWS) if self._options.method == "padded" else 1
        batch = [oldest]
        for request in others[: max_rows - 1]:
            longest = max(len(row.input_ids) for row in [*batch, request])
            if (len(batch) + 1) * (longest + oldest.max_new_tokens) > self._options.cache_tokens:
                break
            # The stock model takes all of a batch's prompts in one forward pass.
            if (len(batch) + 1) * longest > 4 * self._options.prefill_tokens:
                break
            batch.append(request)
        taken = {request.number for request in batch}
        self._waiting = [request for request in self._waiting if request.number not in taken]
        return batch

    def _completion(self, request: Request, token_ids: list[int]) -> Completion:
        for count, token_id in enumerate(token_ids, start=1):
            if token_id in self._options.stop_ids:
                return Completion(number=request.number, token_ids=token_ids[:count], finish_reason="stop")
        return Completion(number=request.number, token_ids=token_ids, finish_reason="length")
