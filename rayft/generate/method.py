"""Chooses the fastest way to generate that gives the answers of plain `generate`, and sizes it."""

from __future__ import annotations

from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from typing import Any

import torch

from rayft.config import Config
from rayft.data.startup import Data
from rayft.generate.continuous import ContinuousGenerator
from rayft.generate.padded import PaddedGenerator, padded_inputs
from rayft.generate.requests import GenerationOptions, Generator
from rayft.model.outline import ModelOutline
from rayft.model.packed_model import PackedModel
from rayft.model.probe import length_dependent_rope
from rayft.model.small_copy import VOCAB_SIZE, small_copy
from rayft.model.stored_quantization import unquantized_config
from rayft.model.threads import limited_threads
from rayft.plan.accelerators import GIB, Accelerator
from rayft.plan.shape import ModelShape

_ROWS_ON_CPU = 128
_ROWS_ON_A_DEVICE = 256
# A host's memory is also other programs'.
_MOST_CACHE_ON_CPU = 4 * GIB
_PROBE_LENGTHS = (11, 3, 8)
_PROBE_TOLERANCE = 1e-3
# Generation settings that change greedy answers, and that only `generate` applies, on a row without padding.
_RARE_SETTINGS = (
    "min_length",
    "min_new_tokens",
    "no_repeat_ngram_size",
    "bad_words_ids",
    "sequence_bias",
    "suppress_tokens",
    "begin_suppress_tokens",
    "forced_bos_token_id",
    "forced_eos_token_id",
    "exponential_decay_length_penalty",
)


def context_of(model_config: Any) -> int | None:
    """A config may say -1 for no limit."""
    positions = getattr(model_config.get_text_config(), "max_position_embeddings", None)
    return positions if positions and positions > 0 else None


def plan_generation(
    config: Config, data: Data, outline: ModelOutline, accelerator: Accelerator, *, free_bytes: float, longest: int
) -> tuple[GenerationOptions, list[str]]:
    """`longest` is the most tokens of a prompt with its answer. Also returns why it is slower, if it is."""
    cache_bytes = min(free_bytes / 2, _MOST_CACHE_ON_CPU) if accelerator.is_cpu else free_bytes / 2
    value_bytes = 4 if (config.torch_dtype or "float32") == "float32" else 2
    options = GenerationOptions(
        method="continuous",
        stock_attention="eager",
        stop_ids=tuple(dict.fromkeys([*data.stop_ids, *data.declared_stop_ids])),
        max_rows=config.generation_batch_size or (_ROWS_ON_CPU if accelerator.is_cpu else _ROWS_ON_A_DEVICE),
        cache_tokens=int(max(0, cache_bytes) // (value_bytes * _cached_values(outline.shape))),
        context=context_of(data.model_config),
    )
    rope_problem = length_dependent_rope(data.model_config, longest)
    if outline.capabilities.separable and not rope_problem:
        return options, []

    attention, can_pad = _probe_stock_model(unquantized_config(data.model_config, config.model), config)
    options = replace(options, stock_attention=attention, method="alone")
    if rope_problem:
        cure = "Keep --max_length plus --max_new_tokens within that."
        return options, [f"Answers are generated one at a time, which is slow: {rope_problem}. {cure}"]
    if not can_pad:
        return options, ["Answers are generated one at a time, which is slow: padding would change this model's."]
    return replace(options, method="padded"), []


def open_generator(
    model: PackedModel,
    options: GenerationOptions,
    in_lockstep: bool = False,
    on_token: Callable[[], None] = lambda: None,
) -> Generator:
    if any(getattr(model.lm.generation_config, name, None) for name in _RARE_SETTINGS):
        options = replace(options, method="alone")
    if options.method == "continuous":
        return ContinuousGenerator(model, options)
    return PaddedGenerator(model, options, in_lockstep, on_token)


def _cached_values(shape: ModelShape) -> int:
    """For one token: a key and a value for each key head of each layer."""
    key_heads = max(1, shape.key_size // shape.head_size)
    return 2 * shape.layers * key_heads * max(shape.head_sizes)


def _probe_stock_model(model_config: Any, config: Config) -> tuple[str, bool]:
    """The attention to use, and whether a padded batch gives each row the logits that it gets alone."""
    with torch.random.fork_rng(devices=[]), torch.no_grad(), limited_threads(1):
        torch.manual_seed(0)
        prompts = [torch.randint(1, VOCAB_SIZE, (length,)).tolist() for length in _PROBE_LENGTHS]
        try:
            lm = small_copy(deepcopy(model_config), config.trust_remote_code)
            expected = torch.cat([_logits(lm, [prompt]) for prompt in prompts])
        except Exception:  # Any model code may fail on a config that its authors never saw.
            return "eager", False
        for attention in ("sdpa", "eager"):
            try:
                lm.set_attn_implementation(attention)
                if (_logits(lm, prompts) - expected).norm() <= _PROBE_TOLERANCE * expected.norm():
                    return attention, True
            except Exception:  # The model has no such attention, or takes no padding.
                continue
    return "eager", False


def _logits(lm: Any, prompts: list[list[int]]) -> torch.Tensor:
    settings = {"do_sample": False, "eos_token_id": None, "pad_token_id": 0, "disable_compile": True}
    output = lm.generate(
        **padded_inputs(prompts), max_new_tokens=3, output_logits=True, return_dict_in_generate=True, **settings
    )
    return torch.stack(output.logits, dim=1)
