"""The sizes of a model that decide its memory."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Growth:
    """Bytes, by how they grow with a micro-batch."""

    fixed: float = 0
    per_token: float = 0
    # For each pair of tokens in one example.
    per_pair: float = 0

    def at(self, tokens: int, longest: int) -> float:
        return self.fixed + tokens * (self.per_token + self.per_pair * longest)


@dataclass(frozen=True)
class Footprint:
    """What one decoder layer keeps for the backward pass, in 16 bits and in fp32."""

    half: Growth
    fp32: Growth
    # In 16 bits: the bytes per token of the widest tensor, and the largest weight that is merged with its adapter.
    widest: float
    largest_merged: float
    head_sizes: tuple[int, ...] = ()


@dataclass(frozen=True)
class ModelShape:
    layers: int
    hidden: int
    # Values per token in the feed-forward block, in the queries, and in the keys.
    intermediate: int
    queries: int
    keys: int
    vocabulary: int
    # Values per token that pass through a norm in one layer.
    normed: int
    gated: bool
    # Parameters: in all, in the largest layer, outside the layers, in the largest tensor, and in the layers' matrices.
    num_params: int
    layer_params: int
    outer_params: int
    largest_params: int
    linear_params: int
    adapter_params: int
    # Of the off-path models: heads whose whole attention matrix is kept, and whether all logits are.
    eager_heads: int = 0
    whole_logits: bool = False
    separate_experts: bool = False
    heads: int = 1
    has_experts: bool = False
    caps_logits: bool = False
    # As in the model's `ModelCapabilities`.
    separable: bool = False
    has_dropout: bool = False
    # Whether a forward pass leaves the modules as they are, so that two can run at once.
    reentrant: bool = False
    model_type: str = ""
    # Whether several examples share a forward pass, and whether each layer has its own switch for checkpointing.
    flat: bool = True
    can_recompute_some: bool = True
    # One for each layer. There are none if the model's code cannot run without weights.
    footprints: tuple[Footprint, ...] = ()

    @property
    def head_size(self) -> int:
        return self.queries // self.heads

    @property
    def head_sizes(self) -> tuple[int, ...]:
        """As the attention kernel gets them, which is not always what the config says."""
        measured = {size for footprint in self.footprints for size in footprint.head_sizes}
        return tuple(sorted(measured)) or (self.head_size,)

    @classmethod
    def of(
        cls, lm: Any, layers: list[Any], lora_rank: int, eager: bool, whole_logits: bool, separate_experts: bool
    ) -> ModelShape:
        """`lm` is the model without weights, with its adapters if it has any."""
        text = lm.config.get_text_config()
        hidden, heads = text.hidden_size, getattr(text, "num_attention_heads", 1)
        head_size = getattr(text, "head_dim", None) or hidden // heads
        key_heads = getattr(text, "num_key_value_heads", None) or heads
        dense = getattr(text, "intermediate_size", None) or getattr(text, "n_inner", None) or 4 * hidden
        dense = max(dense) if isinstance(dense, list) else dense
        expert = getattr(text, "moe_intermediate_size", None) or dense
        active = getattr(text, "num_experts_per_tok", None)

        def size(module: Any) -> int:
            adapter = hasattr(lm, "peft_config")
            return sum(p.numel() for p in module.parameters() if not (adapter and p.requires_grad))

        largest = max(layers, key=size, default=lm)
        names = [name for name, _ in largest.named_modules()]
        matrices = [
            p for layer in layers for name, p in layer.named_parameters() if p.ndim == 2 and "lora_" not in name
        ]
        adapters = sum(p.numel() for p in lm.parameters()) - size(lm)
        per_head = sum(name.endswith(("q_norm", "k_norm")) for name in names) // 2
        norms = sum("norm" in name or name.startswith("ln_") for name in names if "." not in name)
        return cls(
            layers=len(layers) or text.num_hidden_layers,
            hidden=hidden,
            intermediate=active * expert + getattr(text, "shared_expert_intermediate_size", 0) if active else dense,
            queries=heads * head_size,
            keys=key_heads * head_size,
            vocabulary=text.vocab_size,
            normed=max(1, norms) * hidden + per_head * (heads + key_heads) * head_size,
            gated=any("gate" in name for name in names),
            num_params=size(lm),
            layer_params=size(largest) if layers else 0,
            outer_params=size(lm) - sum(map(size, layers)),
            largest_params=max(p.numel() for p in lm.parameters()),
            linear_params=sum(p.numel() for p in matrices),
            adapter_params=adapters or lora_rank * sum(sum(p.shape) for p in matrices),
            eager_heads=heads * eager,
            whole_logits=whole_logits,
            separate_experts=separate_experts,
            heads=heads,
            has_experts=bool(active),
            caps_logits=bool(getattr(text, "final_logit_softcapping", None)),
            model_type=text.model_type,
        )
