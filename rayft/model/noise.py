"""NEFTune: uniform noise on the embeddings, within +-alpha / sqrt(the example's length x hidden size)."""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rayft.data.shuffle import derive_seed
from rayft.data.steps import MicroBatch


@dataclass(kw_only=True)
class EmbeddingNoise:
    """A sequence's noise follows from its tokens and the step, so no layout of the workers changes it."""

    alpha: float
    seed: int
    # The trainer sets it.
    step: int = 0

    @contextmanager
    def added_to(self, embeddings: nn.Module, batch: MicroBatch, sp_rank: int) -> Iterator[None]:
        with embeddings.register_forward_hook(partial(self._add, batch, sp_rank)):
            yield

    def _add(self, batch: MicroBatch, sp_rank: int, _module: nn.Module, _inputs: object, output: Tensor) -> Tensor:
        _, tokens, width = output.shape
        sequences = np.split(batch.input_ids, np.cumsum(batch.lengths)[:-1])
        noise = torch.cat([self._draw(input_ids, width, output.device) for input_ids in sequences])
        own = noise[sp_rank * tokens : (sp_rank + 1) * tokens]
        # Sequence parallelism may have padded the row.
        return output + F.pad(own, (0, 0, 0, tokens - len(own))).to(output.dtype)

    def _draw(self, input_ids: np.ndarray, width: int, device: torch.device) -> Tensor:
        content = zlib.crc32(input_ids.astype(np.int32).tobytes())
        generator = torch.Generator(device).manual_seed(derive_seed(self.seed, "noise", self.step, content))
        limit = self.alpha / math.sqrt(len(input_ids) * width)
        return torch.empty(len(input_ids), width, device=device).uniform_(-limit, limit, generator=generator)
