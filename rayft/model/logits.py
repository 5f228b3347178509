"""What a model does to its logits after the output layer, by the names in its config. The probe checks the result."""

from __future__ import annotations

from typing import Any

_FACTORS = ("logit_scale", "lm_head_multiplier", "output_multiplier")
_DIVISORS = ("logits_scaling", "logits_mup_width_multiplier")
# Under one name, some classes multiply, some divide, and some do nothing.
LOGIT_SCALE_POWERS = (1, -1, 0)
_SOFTCAPS = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")


def _first_number(text_config: Any, names: tuple[str, ...]) -> float | None:
    values = (getattr(text_config, name, None) for name in names)
    return next((value for value in values if isinstance(value, int | float) and value), None)


def logit_scale(text_config: Any) -> float:
    return (_first_number(text_config, _FACTORS) or 1) / (_first_number(text_config, _DIVISORS) or 1)


def logit_softcap(text_config: Any) -> float | None:
    return _first_number(text_config, _SOFTCAPS)
