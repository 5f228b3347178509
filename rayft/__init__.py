"""Fine-tune language models on Ray."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rayft.config import Config
    from rayft.errors import InputError, TrainingError
    from rayft.run.train import Result, train

__all__ = ["Config", "InputError", "Result", "TrainingError", "train"]

_HOMES = {
    "Config": "rayft.config",
    "InputError": "rayft.errors",
    "TrainingError": "rayft.errors",
    "Result": "rayft.run.train",
    "train": "rayft.run.train",
}


def __getattr__(name: str) -> Any:
    # Lazy, so that `--help` and the tokenizer actors never pay for importing torch.
    if name not in _HOMES:
        raise AttributeError(f"module 'rayft' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
