"""Chooses the precision of the computation."""

from __future__ import annotations

from dataclasses import dataclass, field

from rayft.plan.accelerators import Accelerator

# The beginnings of model types that vLLM or Unsloth keep out of fp16. No loss scale cures activations beyond 65,504.
_OVERFLOW_IN_FP16 = ("gemma2", "gemma3", "gemma4", "glm4", "gpt_oss", "plamo2", "qwen3_5", "qwen3_moe")


@dataclass(frozen=True)
class Precision:
    dtype: str
    reasons: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def choose_precision(asked: str | None, card: Accelerator, model_type: str) -> Precision:
    overflows = model_type.startswith(_OVERFLOW_IN_FP16)
    if asked == "float16" and overflows:
        cure = "bfloat16" if card.bf16 else "float32"
        return Precision(asked, warnings=[f"{model_type} models overflow in float16. Use --torch_dtype {cure}."])
    if card.is_cpu:
        if asked in (None, "float32"):
            return Precision("float32")
        return Precision(str(asked), warnings=[f"{asked} is slow on most CPUs. Leave --torch_dtype out for float32."])
    if card.bf16:
        if asked in (None, "bfloat16"):
            return Precision("bfloat16")
        cost = "can overflow" if asked == "float16" else "is several times as slow"
        warning = f"{asked} {cost}, and the {card.name} has bfloat16. Use --torch_dtype bfloat16."
        return Precision(str(asked), warnings=[warning])
    if asked in ("float16", "float32"):
        return Precision(str(asked))
    lack = f"The {card.name} has no bf16 (bfloat16)"
    if overflows:
        dtype = "float32"
        reason = f"{lack}, and {model_type} models overflow in fp16, so the run is in float32, which is slower."
    else:
        dtype = "float16"
        reason = f"{lack}, so the run is in fp16 with loss scaling."
    return Precision(dtype, [reason], [f"{reason} Leave --torch_dtype out."] if asked else [])
