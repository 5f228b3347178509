"""The setting rope_scaling, and what it does to a model's config."""

from __future__ import annotations

import math
from typing import Any

from rayft.config.kinds import as_object
from rayft.errors import InputError

# Each kind, and the numbers that it takes beside its factor and the original context.
_KINDS = {
    "linear": (),
    "yarn": ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim"),
    "llama3": ("low_freq_factor", "high_freq_factor"),
}
_ORIGINAL_CONTEXT = "original_max_position_embeddings"
_LLAMA3_DEFAULTS = {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
# These describe the rotation itself, whatever its scaling.
_KEPT = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")
_LARGEST = 1e9


def parse_rope_scaling(value: Any) -> dict[str, Any]:
    """From a kind's name, JSON or a mapping. Raises `ValueError`."""
    if not value:
        return {}
    if isinstance(value, str) and not value.lstrip().startswith("{"):
        value = {"rope_type": value}
    if not isinstance(value, str | dict):
        raise ValueError("must be a name such as yarn, or JSON")
    numbers = dict(as_object(value, example='{"rope_type": "yarn", "factor": 4}'))
    old_name = numbers.pop("type", None)
    kind = str(numbers.pop("rope_type", old_name))
    if kind in ("dynamic", "longrope"):
        raise ValueError(f"{kind} scales by the longest example of a micro-batch, so it cannot be exact. Use yarn")
    if kind not in _KINDS:
        raise ValueError(f"rope_type must be one of {', '.join(_KINDS)}")
    parsed: dict[str, Any] = {"rope_type": kind}
    for name, text in numbers.items():
        if name not in ("factor", _ORIGINAL_CONTEXT, *_KINDS[kind]):
            raise ValueError(f"{kind} takes no {name}")
        number = float(str(text))
        lowest = 1 if name in ("factor", _ORIGINAL_CONTEXT) else 0
        if not lowest <= number <= _LARGEST:
            raise ValueError(f"{name} must be from {lowest} to {_LARGEST:,.0f}")
        parsed[name] = int(number) if name == _ORIGINAL_CONTEXT else number
    return parsed


def with_factor(scaling: dict[str, Any], model_config: Any, max_length: int | None) -> dict[str, Any]:
    """The default factor stretches the context to max_length. If that fits already, nothing is scaled."""
    if not scaling or "factor" in scaling:
        return scaling
    if not max_length:
        raise InputError("""rope_scaling needs --max_length, or a factor: '{"rope_type": "yarn", "factor": 4}'.""")
    text_config = model_config.get_text_config()
    original = _original_context(scaling, text_config)
    if max_length <= text_config.max_position_embeddings:
        return {}
    return scaling | {"factor": float(math.ceil(max_length / original))}


def scale_rope(model_config: Any, scaling: dict[str, Any]) -> None:
    """`scaling` has its factor. It replaces any that the model has."""
    if not scaling:
        return
    text_config = model_config.get_text_config()
    original = _original_context(scaling, text_config)
    parameters = _parameters_of(text_config)
    kept = {name: parameters[name] for name in _KEPT if name in parameters}
    parameters.clear()
    parameters.update(kept)
    if scaling["rope_type"] == "llama3":
        parameters.update(_LLAMA3_DEFAULTS)
    parameters.update(scaling | {_ORIGINAL_CONTEXT: original})
    if scaling["rope_type"] == "linear":
        del parameters[_ORIGINAL_CONTEXT]
    text_config.max_position_embeddings = int(original * scaling["factor"])


def as_in_transformers_4(text_config: Any) -> dict[str, Any]:
    """The value of rope_scaling in config.json, which holds the rotation's base elsewhere."""
    parameters = _parameters_of(text_config)
    return {name: value for name, value in parameters.items() if name not in ("rope_theta", "partial_rotary_factor")}


def _original_context(scaling: dict[str, Any], text_config: Any) -> int:
    stored = _parameters_of(text_config).get(_ORIGINAL_CONTEXT)
    return scaling.get(_ORIGINAL_CONTEXT) or stored or text_config.max_position_embeddings


def _parameters_of(text_config: Any) -> dict[str, Any]:
    """Where each kind of layer has its own, only those that see the whole context are scaled."""
    parameters = getattr(text_config, "rope_parameters", None) or {}
    parameters = parameters.get("full_attention", parameters) or {}
    if "rope_theta" not in parameters:
        raise InputError(f"A {text_config.model_type} has no rotary positions to scale. Leave --rope_scaling out.")
    return parameters
