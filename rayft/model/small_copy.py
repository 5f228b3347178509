"""A small random model with the structure of a large one. Sizes are recognized by their names in the config."""

from __future__ import annotations

import math
import re
from typing import Any

import torch
from torch import nn

from rayft.model.architecture import auto_class, unused_towers
from rayft.model.module_paths import is_within

VOCAB_SIZE = 96
# Every window and threshold in tokens becomes this short, so that a few tokens cross it.
WINDOW = 6
_HEADS = 2
_MAX_PARAMETERS = 200_000_000

_HIDDEN_SIZE = r"hidden_size|d_model|n_embd|embed_dim|emb_dim"
_QUERY_HEADS = r"(\w+_)?attention_heads(_per_layer)?|num_heads|n_heads?"
_KEY_HEADS = r"(\w+_)?(key_value_heads|kv_heads|kv_n_heads|query_groups)"
# Upper limits. Depth and head size stay: the order of layer types and rotary settings depend on them.
_LIMITS = {
    r"(\w+_)?vocab(_size\w*)?": VOCAB_SIZE,
    r"\w*(intermediate_size|ffn_dim|ffn_hidden_size|lora_rank|lowrank|expert_dim|moe_hidden_size)\w*": 32,
    r"n_inner|d_inner|d_ff|dim_ff|dff|feed_forward_size|\w+_multiple_of|make_\w+_divisible_by": 32,
    r"(moe_)?num_(local_)?experts|n_routed_experts|zero_expert_num|(\w+_)?(d_state|state_size)": 4,
    r"num_experts_per_tok(en)?|top_k_experts|moe_top_?k|moe_k|linear_num_(value_)?heads|index(er)?_(n|num)_heads": 2,
    r"(mamba_)?n_?groups?|topk_group|num_expert_group|linear_num_key_heads": 1,
    r"(\w+_)?window(_size|_len)?|attention_chunk_size|local_attention|floor_scale|\w+_n_floor|rel_extent": WINDOW,
    r"index_topk|indexer_budget|(mamba_)?chunk_size|\w+_chunk_length": 8,
    r"index_kpool|index_block_size|index_topk_blocks|index_compression": 2,
}
# In a Mamba layer, heads x head size is a multiple of the hidden size.
_MAMBA_HEADS = {
    "mamba_n_heads": "mamba_d_head",
    "mamba_num_heads": "mamba_head_dim",
    "n_mamba_heads": "mamba_headdim",
    "num_heads": "head_dim",
}


def small_copy(config: Any, trust_remote_code: bool) -> Any:
    """In fp32, with eager attention. A vision or audio tower has no values."""
    with torch.device("meta"):
        lm = auto_class(config).from_config(
            _small_config(config),
            attn_implementation="eager",
            dtype=torch.float32,
            trust_remote_code=trust_remote_code,
        )
    towers = unused_towers(lm)
    text_side = [module for path, module in lm.named_modules() if not is_within(path, towers)]
    parameters = (parameter for module in text_side for parameter in module.parameters(recurse=False))
    if sum(parameter.numel() for parameter in parameters) > _MAX_PARAMETERS:
        raise ValueError("its config does not shrink")
    for module in text_side:
        module.to_empty(device="cpu", recurse=False)
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
            tensor.detach().zero_()
    lm.init_weights()
    for module in text_side:
        for parameter in module.parameters(recurse=False):
            randomize(parameter.detach())
    for module in text_side:
        soften_attention(module)
    # A model may read its device from a tower.
    for path in towers:
        _fill_with_placeholders(lm.get_submodule(path))
    return lm.eval()


def _small_config(config: Any) -> Any:
    try:
        return type(config).from_dict(small_settings(config))
    except Exception:  # A config may check, with an error of any kind, that its image and audio tokens are in range.
        return type(config).from_dict(small_settings(config, config.get_text_config().vocab_size))


def _fill_with_placeholders(tower: nn.Module) -> None:
    """Zeros on the CPU that take no memory."""
    for module in tower.modules():
        for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            zeros = torch.zeros((), dtype=tensor.dtype).expand(tensor.shape)
            if isinstance(tensor, nn.Parameter):
                zeros = nn.Parameter(zeros, requires_grad=False)
            setattr(module, name, zeros)


def randomize(weight: torch.Tensor) -> None:
    """With the usual small or zero weights, a layer adds little, and would hide a wrong position or mask."""
    if not weight.is_floating_point():
        return
    if weight.ndim >= 2:
        weight.normal_(std=0.5 * max(weight.shape[-1], 1) ** -0.5)
    elif weight.any():
        # A scale of one would hide that it is skipped.
        weight.mul_(torch.empty_like(weight).uniform_(0.7, 1.3))
    else:
        weight.normal_(std=0.2)


def soften_attention(module: Any) -> None:
    """Unscaled scores of random weights are so large that a few layers make a large difference out of rounding."""
    weight = getattr(getattr(module, "q_norm", None), "weight", None)
    if weight is not None and getattr(module, "scaling", None) == 1:
        weight.detach().div_(weight.numel() ** 0.5)


def small_settings(config: Any, vocab_size: int = VOCAB_SIZE) -> dict[str, Any]:
    """The config as a dict, with a small text side."""
    settings = config.to_dict()
    text_config = config.get_text_config()
    small = shrink(text_config.to_dict(), vocab_size)
    parts = {name: getattr(config, name, None) for name in config.sub_configs}
    if text_config is config:
        return small | {name: shrink(settings[name], vocab_size) for name in parts if _is_stack(settings.get(name))}

    # The whole config and the towers repeat some of the text side's sizes.
    repeated = {name: small[name] for name in ("vocab_size", "hidden_size") if name in settings and name in small}
    for name, part in parts.items():
        if part is text_config:
            settings[name] = small
        elif part is not None:
            for link in {"out_hidden_size", "text_hidden_size", "adapter_out_dim"} & settings[name].keys():
                settings[name][link] = small.get("hidden_size", settings[name][link])
    return settings | repeated


def _is_stack(settings: Any) -> bool:
    return isinstance(settings, dict) and bool(_first(settings, _HIDDEN_SIZE) and _first(settings, _QUERY_HEADS))


def shrink(settings: dict[str, Any], vocab_size: int = VOCAB_SIZE) -> dict[str, Any]:
    """The settings of one stack of layers, with narrow layers and short windows."""
    heads = _first(settings, _QUERY_HEADS)
    hidden_size = _first(settings, _HIDDEN_SIZE)
    # Grouped products need rows of whole 16-byte blocks.
    small_hidden_size = min(hidden_size, _HEADS * 8 * math.ceil(hidden_size / heads / 8) if heads else 64)

    def small_value(name: str, value: Any, neighbours: dict[str, Any]) -> Any:
        if isinstance(value, dict):
            return {key: small_value(str(key), item, neighbours | value) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [small_value(name, item, neighbours) for item in value]
        if type(value) is not int:
            return value
        if re.fullmatch(r"(pad|bos|eos|decoder_start)_token_id", name):
            return value if value < vocab_size else 0
        if re.fullmatch(_KEY_HEADS, name):
            # Grouped heads stay grouped.
            query_heads = heads
            if "key_value" in name:
                query_heads = neighbours.get(name.replace("key_value_heads", "attention_heads")) or heads
            return 1 if value < query_heads else min(value, _HEADS)
        if re.fullmatch(_QUERY_HEADS, name):
            return min(value, _HEADS)
        for pattern, limit in _LIMITS.items():
            if re.fullmatch(pattern, name):
                return min(value, vocab_size if limit == VOCAB_SIZE else limit)
        is_width = re.search(r"size|dim|width|d_model|n_embd", name) and "head" not in name
        if is_width and hidden_size and value in (hidden_size, 2 * hidden_size):
            return value // hidden_size * small_hidden_size
        return value

    small = small_value("", settings, {})
    _fit_mamba_heads(small, small_hidden_size)
    return small


def _first(settings: dict[str, Any], pattern: str) -> int:
    """The value of the shortest name that matches, or 0."""
    names = [name for name, value in settings.items() if type(value) is int and re.fullmatch(pattern, name)]
    preferred = [name for name in ("hidden_size", "num_attention_heads") if name in names]
    return settings[min(preferred or names, key=len)] if names else 0


def _fit_mamba_heads(settings: dict[str, Any], hidden_size: int) -> None:
    expand = settings.get("mamba_expand") or settings.get("expand")
    if not expand:
        return
    inner_size = int(expand * hidden_size)
    if settings.get("mamba_d_ssm"):
        settings["mamba_d_ssm"] = inner_size
    for heads, head_size in _MAMBA_HEADS.items():
        if heads in settings and head_size in settings:
            settings[heads] = _HEADS
            settings[head_size] = inner_size // _HEADS
