"""Chooses the precision of the computation."""

from __future__ import annotations

from dataclasses import dataclass, field

from rayft.plan.accelerators import Accelerator

# Prefixes of the model types that vLLM or Unsloth keep out of fp16. No loss scale helps activations above 65,504.
_OVERFLOW_IN_FP16 = ("gemma2", "gemma3", "gemma4", "glm4", "gpt_oss", "plamo2", "qwen3_5", "qwen3_moe")


@dataclass(frozen=True)
class Precision:
    dtype: str
    reasons: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def choose_precision(requested: str | None, accelerator: Accelerator, model_type: str) -> Precision:
    overflows = model_type.startswith(_OVERFLOW_IN_FP16)
    if requested == "float16" and overflows:
        safe_dtype = "bfloat16" if accelerator.bf16 else "float32"
        warning = f"{model_type} models overflow in float16. Use --torch_dtype {safe_dtype}."
        return Precision(dtype=requested, warnings=[warning])

    if accelerator.is_cpu:
        if requested is None or requested == "float32":
            return Precision(dtype="float32")
        warning = f"{requested} is slow on most CPUs. Leave --torch_dtype out for float32."
        return Precision(dtype=requested, warnings=[warning])

    if accelerator.bf16:
        if requested is None or requested == "bfloat16":
            return Precision(dtype="bfloat16")
        drawback = "can overflow" if requested == "float16" else "is several times as slow"
        warning = f"{requested} {drawback}, and the {accelerator.name} has bfloat16. Use --torch_dtype bfloat16."
        return Precision(dtype=requested, warnings=[warning])

    if requested is not None and requested != "bfloat16":
        return Precision(dtype=requested)
    no_bf16 = f"The {accelerator.name} has no bf16 (bfloat16)"
    if overflows:
        dtype = "float32"
        reason = f"{no_bf16}, and {model_type} models overflow in fp16, so the run is in float32, which is slower."
    else:
        dtype = "float16"
        reason = f"{no_bf16}, so the run is in fp16 with loss scaling."
    warnings = [f"{reason} Leave --torch_dtype out."] if requested else []
    return Precision(dtype=dtype, reasons=[reason], warnings=warnings)
