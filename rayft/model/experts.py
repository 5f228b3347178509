"""Mixtures of experts."""

from __future__ import annotations

from torch import nn


def has_separate_experts(model: nn.Module) -> bool:
    """Whether experts are modules of their own, so that ranks with different tokens run different modules."""
    return any(
        isinstance(getattr(module, "experts", None), nn.ModuleList | nn.ModuleDict) for module in model.modules()
    )
