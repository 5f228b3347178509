"""fp16's loss scale, the same for every engine."""

from __future__ import annotations

from dataclasses import dataclass

from rayft.errors import TrainingError

_GROWTH_STEPS = 200
_LARGEST = 2.0**24


def overflow_cure(has_bf16: bool) -> str:
    dtypes = "bfloat16 or float32" if has_bf16 else "float32"
    return f"Lower --learning_rate, or use --torch_dtype {dtypes}."


@dataclass(frozen=True)
class LossScale:
    """It halves at each overflow, and doubles after 200 steps without one."""

    # Lower than the usual 65,536, which costs a short run its first steps.
    value: float = 4096.0
    clean_steps: int = 0

    def after(self, step: int, overflowed: bool, has_bf16: bool = True) -> LossScale:
        if overflowed and self.value <= 1:
            cure = overflow_cure(has_bf16)
            raise TrainingError(f"fp16 keeps overflowing, at step {step} even without loss scaling. {cure}")
        if overflowed:
            return LossScale(self.value / 2)
        if self.clean_steps + 1 == _GROWTH_STEPS:
            return LossScale(min(2 * self.value, _LARGEST))
        return LossScale(self.value, self.clean_steps + 1)
