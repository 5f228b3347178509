"""Chooses max_length from the settings, the model's context and the sample."""

from __future__ import annotations

from typing import Any

from rayft.config import Config
from rayft.data.examples import next_power_of_two
from rayft.data.rows import TOO_LONG, RowKind
from rayft.data.sample import Sample

SHORTEST_DEFAULT = 2048
# For a model whose config names no context length.
_UNKNOWN_CONTEXT = 32768


def longest_allowed(config: Config, text_config: Any, warnings: list[str]) -> int:
    """max_length if the model can take it, and otherwise the model's context. It may append to `warnings`."""
    # A config may say -1 for no limit.
    context = max(0, getattr(text_config, "max_position_embeddings", None) or 0)
    if config.max_length is None:
        return context or _UNKNOWN_CONTEXT
    if not context or config.max_length <= context:
        return config.max_length
    beyond = f"max_length {config.max_length:,} is beyond the model's context of {context:,} tokens"
    has_rotary_positions = getattr(text_config, "rope_parameters", None) or getattr(text_config, "rope_theta", None)
    if has_rotary_positions:
        warnings.append(f"{beyond}: longer examples would train positions that it has never seen.")
        return config.max_length
    warnings.append(f"{beyond}, and it has no further positions, so {context:,} is used.")
    return context


def default_max_length(samples: list[Sample], limit: int) -> int:
    """The power of two that covers the samples, from SHORTEST_DEFAULT up to `limit`, with which they were encoded."""
    # Documents are split to fit, so their length says nothing about the limit.
    rows = [row for sample in samples for row in sample.rows if row.kind != RowKind.DOCUMENT]
    if any(row.reject and row.reject.reason == TOO_LONG for row in rows):
        return limit
    longest = max((example.longest_sequence for row in rows for example in row.examples), default=1)
    return min(limit, max(SHORTEST_DEFAULT, next_power_of_two(longest)))
