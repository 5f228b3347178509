"""Mixtures of experts: their parts, and the loss that spreads tokens over them.

Tensor names end in their shape: T tokens, S sequences, X experts.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from rayft.model.module_paths import last_name

_TOP_K_NAMES = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_k", "moe_top_k")


def experts_per_token(text_config: Any) -> int:
    """0 for a dense model."""
    values = (getattr(text_config, name, None) for name in _TOP_K_NAMES)
    top_k = next(filter(None, values), 0)
    return max(top_k) if isinstance(top_k, list) else top_k


def has_separate_experts(model: nn.Module) -> bool:
    """Whether experts are modules of their own, so that ranks with different tokens run different modules."""
    return any(
        isinstance(getattr(module, "experts", None), nn.ModuleList | nn.ModuleDict) for module in model.modules()
    )


def _holds_experts(name: str, module: nn.Module) -> bool:
    return name == "experts" or type(module).__name__.endswith("Experts")


def stacked_expert_weights(lm: nn.Module) -> Iterator[str]:
    """The names of the weights that hold one matrix for each expert."""
    for path, module in lm.named_modules():
        if _holds_experts(last_name(path), module):
            yield from (f"{path}.{name}" for name, weight in module.named_parameters(recurse=False) if weight.ndim == 3)


def router_paths(lm: nn.Module) -> Iterator[str]:
    """The modules that decide how much each expert adds, a shared expert's gate included."""
    for path, module in lm.named_modules():
        children = dict(module.named_children())
        if any(_holds_experts(name, child) for name, child in children.items()):
            yield from (f"{path}.{name}" for name in children if name.endswith("gate") or "router" in name)


@dataclass(frozen=True, kw_only=True)
class Routing:
    # For each layer with experts, T x X.
    logits: Sequence[Tensor]
    top_k: int
    # For each token of each sequence: its row in the logits, and its sequence. A shared prefix counts for each.
    tokens: Tensor
    sequences: Tensor

    def usage(self, num_sequences: int) -> Tensor:
        """S x 2 x X, summed over tokens and layers: how often each expert is chosen, and its probability."""
        total_T2X: Any = 0
        for logits in self.logits:
            probabilities_TX = logits.flatten(0, -2).float().softmax(-1)
            chosen_TX = torch.zeros_like(probabilities_TX).scatter_(1, probabilities_TX.topk(self.top_k).indices, 1)
            total_T2X = total_T2X + torch.stack([chosen_TX, probabilities_TX], dim=1)
        usage_S2X = total_T2X.new_zeros(num_sequences, *total_T2X.shape[1:])
        return usage_S2X.index_add(0, self.sequences, total_T2X.index_select(0, self.tokens))


def load_balancing_loss(usage_S2X: Tensor) -> Tensor:
    """For each sequence, experts x sum of (how often an expert is chosen x its mean probability).

    This is the Switch Transformer's loss, as transformers takes it of a batch of one sequence.
    """
    chosen_SX, probability_SX = usage_S2X.unbind(1)
    # Each token's probabilities add up to one in each layer.
    tokens_S = probability_SX.detach().sum(1)
    return chosen_SX.shape[1] * (chosen_SX * probability_SX).sum(1) / tokens_S.square()
