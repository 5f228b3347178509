"""What a model's config says about quantized weights in its files."""

from __future__ import annotations

from copy import deepcopy
from dataclasses import dataclass
from typing import Any, Literal

from rayft.errors import InputError

# What transformers assumes for an FP8 config that names no block size.
_DEFAULT_FP8_BLOCK = (128, 128)


@dataclass(frozen=True, kw_only=True)
class StoredQuantization:
    name: Literal["MXFP4", "FP8"]
    # The rows and columns of the FP8 blocks that share one scale.
    block_sizes: tuple[tuple[int, int], ...] = ()


def stored_quantization(model_config: Any, model: str) -> StoredQuantization | None:
    """None for a model that is not quantized. A format that rayft cannot dequantize is refused."""
    holders = _quantized_configs(model_config)
    if not holders:
        return None
    settings = holders[0].quantization_config
    if not isinstance(settings, dict):
        raise InputError(f"The quantization_config in the config.json of {model} is not an object. Repair that file.")
    method = _method(settings)
    if method == "mxfp4":
        return StoredQuantization(name="MXFP4")
    if method == "fp8":
        block_size = settings.get("weight_block_size") or _DEFAULT_FP8_BLOCK
        return StoredQuantization(name="FP8", block_sizes=(_checked_block_size(block_size, model),))
    if method == "compressed-tensors":
        return _compressed_tensors(settings, model)
    raise _refusal(model, method)


def unquantized_config(model_config: Any, model: str) -> Any:
    """The config of the model as it is trained. The one that is given does not change."""
    if not stored_quantization(model_config, model):
        return model_config
    model_config = deepcopy(model_config)
    for holder in _quantized_configs(model_config):
        del holder.quantization_config
    return model_config


def dequantization_notices(model_config: Any, model: str, num_params: int) -> list[str]:
    """What the plan says about a quantized release."""
    quantization = stored_quantization(model_config, model)
    if not quantization:
        return []
    gibibytes = 2 * num_params / 2**30
    return [
        f"{model} is stored in {quantization.name}, and rayft uses it dequantized. The first load on each node writes "
        f"a copy of about {gibibytes:,.1f} GiB to $HF_HOME/assets/rayft, which stays until you delete it."
    ]


def _quantized_configs(model_config: Any) -> list[Any]:
    """A multimodal model has its quantization_config at the top, in its text_config, or in both."""
    text_config = model_config.get_text_config(decoder=True)
    candidates = [model_config] if text_config is model_config else [model_config, text_config]
    return [candidate for candidate in candidates if getattr(candidate, "quantization_config", None)]


def _method(settings: dict[str, Any]) -> str:
    if settings.get("quant_method"):
        return str(settings["quant_method"]).lower()
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return "bitsandbytes"
    return "a method that its config does not name"


def _compressed_tensors(settings: dict[str, Any], model: str) -> StoredQuantization:
    """This container holds many formats. Only FP8 values times their scales can be read as they are."""
    sparsity = (settings.get("sparsity_config") or {}).get("format", "dense")
    if sparsity != "dense":
        raise _refusal(model, f"compressed-tensors ({sparsity})")
    if settings.get("transform_config"):
        raise _refusal(model, "compressed-tensors (rotated weights)")
    block_sizes = []
    for group in (settings.get("config_groups") or {}).values():
        weights = group.get("weights") if isinstance(group, dict) else None
        if not weights:
            continue
        kind = f"{weights.get('type')}{weights.get('num_bits')}"
        if kind != "float8":
            raise _refusal(model, f"compressed-tensors ({kind})")
        if not weights.get("symmetric", True) or weights.get("actorder") == "group":
            raise _refusal(model, "compressed-tensors (float8 with zero points or reordered groups)")
        if weights.get("block_structure"):
            block_sizes.append(_checked_block_size(weights["block_structure"], model))
        elif weights.get("strategy") == "group":
            block_sizes.append(_checked_block_size([1, weights.get("group_size")], model))
    if settings.get("format") not in ("float-quantized", "naive-quantized"):
        raise _refusal(model, f"compressed-tensors ({settings.get('format')})")
    return StoredQuantization(name="FP8", block_sizes=tuple(block_sizes))


def _checked_block_size(sizes: Any, model: str) -> tuple[int, int]:
    is_pair = isinstance(sizes, list | tuple) and len(sizes) == 2
    if not is_pair or not all(isinstance(size, int) and size > 0 for size in sizes):
        raise InputError(
            f"The config.json of {model} gives the FP8 block size as {sizes}. It must be two positive integers."
        )
    return sizes[0], sizes[1]


def _refusal(model: str, method: str) -> InputError:
    return InputError(
        f"{model} is quantized with {method}, and rayft can dequantize only MXFP4 and FP8. "
        "Give the model that it was made from. To train that in less memory, add --quant_bits 4."
    )
