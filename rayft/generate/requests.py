"""What a generator gets and returns."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, Protocol

from rayft.data.examples import Images

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True, kw_only=True)
class Request:
    # Its place among all requests. With the seed, it fixes the random draws.
    number: int
    input_ids: list[int]
    max_new_tokens: int
    images: Images | None = None


# What a generator runs when it has nothing to do. It has no completion.
FILLER = Request(number=-1, input_ids=[0], max_new_tokens=1)


@dataclass(frozen=True, kw_only=True)
class Completion:
    number: int
    # With the stop token, if it came.
    token_ids: list[int]
    finish_reason: FinishReason


@dataclass(frozen=True, kw_only=True)
class Sampling:
    # 0 is greedy.
    temperature: float = 0.0
    top_p: float = 1.0
    # 0 is no limit.
    top_k: int = 0
    seed: int = 0


@dataclass(frozen=True, kw_only=True)
class GenerationOptions:
    method: Literal["continuous", "padded", "alone"]
    # For the model's own `generate`.
    stock_attention: str
    stop_ids: tuple[int, ...]
    sampling: Sampling = Sampling()
    # The most requests at a time, and the most tokens that they may hold together. One request is always taken.
    max_rows: int
    cache_tokens: int
    # The most tokens of prompts in one forward pass.
    prefill_tokens: int = 2048
    # The model's context, if it has a limit.
    context: int | None = None


class Generator(Protocol):
    @property
    def is_busy(self) -> bool: ...

    def add(self, request: Request) -> None: ...

    def step(self) -> list[Completion]:
        """Works for a moment, and returns what has ended.

        With nothing to do it still runs the model, since the ranks of a sharded model must all do so together.
        """
