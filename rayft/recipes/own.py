"""rayft's own recipes and flags, which may use a few names of other tools without taking on their defaults."""

from __future__ import annotations

import re
from contextlib import suppress
from typing import Any

from rayft.config.aliases import ALIASES, BOOLEAN_TRANSLATED, DTYPE_ALIASES, WITHOUT_EFFECT
from rayft.errors import InputError
from rayft.recipes.datasets import name_column
from rayft.recipes.launchers import from_accelerate, from_deepspeed
from rayft.recipes.rules import Draft, Rule, Tool, as_list, as_mapping, as_number, is_true, no_effect, refusal, to


def _deepspeed(key: str, value: Any, draft: Draft) -> None:
    draft.set(key, **from_deepspeed(value, draft))


def _accelerate(_key: str, value: Any, draft: Draft) -> None:
    """Every other key of the same recipe or command line overrides this file."""
    draft.fallbacks |= from_accelerate(str(value), draft)


def _precision(key: str, value: Any, draft: Draft) -> None:
    if is_true(key, value):
        draft.set(key, torch_dtype={"bf16": "bfloat16", "fp16": "float16"}[key])


def _torch_dtype(key: str, value: Any, draft: Draft) -> None:
    draft.set(key, torch_dtype=DTYPE_ALIASES.get(str(value), value))


def _eval_strategy(key: str, value: Any, draft: Draft) -> None:
    contradicts_eval_steps = "eval_steps" in draft.given and value != "steps"
    if value not in ("no", "steps", "epoch") or contradicts_eval_steps:
        raise InputError("Leave eval_strategy out. Validation data is evaluated every eval_steps, or every epoch.")
    draft.unused["validation data, if given, is evaluated every eval_steps or every epoch"].append(key)


def _warmup_steps(key: str, value: Any, draft: Draft) -> None:
    """As in transformers 5, a number below 1 is a ratio."""
    is_ratio = False
    # `Config` refuses what is no number, and names the range.
    with suppress(InputError):
        is_ratio = 0 < as_number(key, value) < 1
    if is_ratio:
        draft.set(key, warmup_ratio=value)
    else:
        draft.set(key, warmup_steps=value)


def _columns(key: str, value: Any, draft: Draft) -> None:
    """Another tool's description of its data may have named columns already."""
    if key not in draft.settings:
        draft.set(key, columns=value)
        return
    for column, purpose in as_mapping(key, value).items():
        try:
            name_column(draft, column, purpose)
        except InputError as error:
            raise refusal(key, None, str(error)) from None


def _target_modules(lora_target: Any) -> list[str]:
    """LLaMA-Factory separates the names with commas, and says `all` for every linear layer."""
    names = re.split(r"[,\s]+", " ".join(map(str, as_list(lora_target))))
    return ["all-linear"] if names == ["all"] else names


RULES: dict[str, Rule] = {
    **{name: to(setting) for name, setting in ALIASES.items()},
    **{name: no_effect(reason) for name, reason in WITHOUT_EFFECT.items()},
    **dict.fromkeys(BOOLEAN_TRANSLATED, Rule(_precision, "torch_dtype")),
    "torch_dtype": Rule(_torch_dtype, "torch_dtype"),
    "lora_target": to("target_modules", _target_modules),
    "columns": Rule(_columns, "columns"),
    "deepspeed": Rule(_deepspeed, "strategy"),
    "fsdp_config": Rule(_accelerate, "strategy"),
    "eval_strategy": Rule(_eval_strategy),
    "warmup_steps": Rule(_warmup_steps, "warmup_steps"),
}
RAYFT = Tool(title="rayft", rules=RULES, model_key="model")
