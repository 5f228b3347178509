"""The sizes of a model that decide its memory and its speed. `model.shape_reading` reads them from a model."""

from __future__ import annotations

from dataclasses import dataclass, replace

from rayft.plan.vision import VisionShape


@dataclass(frozen=True)
class ActivationSize:
    """bytes = fixed + tokens x (per_token + per_pair x max_length)."""

    fixed: float = 0
    per_token: float = 0
    # For each pair of tokens in one sequence.
    per_pair: float = 0

    def at(self, tokens: int, max_length: int) -> float:
        return self.fixed + tokens * (self.per_token + self.per_pair * max_length)


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """What one decoder layer saves for the backward pass."""

    in_16_bits: ActivationSize
    in_fp32: ActivationSize
    # Both in 16 bits: the bytes per token of the widest tensor, and the largest weight that is merged with its adapter.
    widest_bytes_per_token: float
    largest_merged_bytes: float
    head_sizes: tuple[int, ...] = ()


@dataclass(frozen=True, kw_only=True)
class ModelShape:
    layers: int
    hidden_size: int
    vocab_size: int
    num_heads: int = 1
    # Features per token: in the MLP or the active experts, in all query heads, in all key heads, in a layer's norms.
    intermediate_size: int
    query_size: int
    key_size: int
    norm_size: int
    gated_mlp: bool

    # Parameters, without adapters: in all, in the largest layer, and outside the layers.
    num_params: int
    layer_params: int
    outer_params: int
    # In the largest tensor, in the layers' matrices, and in the adapters.
    largest_params: int
    linear_params: int
    adapter_params: int

    # Off the fast path: the heads whose whole attention matrix is saved, and whether all logits are.
    eager_heads: int = 0
    whole_logits: bool = False
    has_experts: bool = False
    # Whether each expert is a module of its own.
    separate_experts: bool = False
    has_logit_softcap: bool = False
    model_type: str = ""

    # As in the model's `ModelCapabilities`.
    padding_free: bool = True
    separable: bool = False
    mixer_chunk: int = 1
    has_dropout: bool = False
    # Whether a forward pass leaves the modules unchanged, so that two can run at once.
    reentrant: bool = False
    # Whether each layer has its own switch for gradient checkpointing.
    can_recompute_some: bool = True
    # One for each layer. There are none if the model's code cannot run without weights.
    footprints: tuple[Footprint, ...] = ()
    # None for a run without images.
    vision: VisionShape | None = None
    # A teacher, or a reference that has weights of its own.
    other: ModelShape | None = None

    def beside(self, other: ModelShape) -> ModelShape:
        """Both models run on the same micro-batches, so those must suit both."""
        return replace(
            self,
            other=other,
            padding_free=self.padding_free and other.padding_free,
            separable=self.separable and other.separable,
            reentrant=self.reentrant and other.reentrant,
            mixer_chunk=max(self.mixer_chunk, other.mixer_chunk),
            separate_experts=self.separate_experts or other.separate_experts,
        )

    @property
    def head_size(self) -> int:
        return self.query_size // self.num_heads

    @property
    def head_sizes(self) -> tuple[int, ...]:
        """As the attention kernel gets them, which is not always what the config says."""
        measured = {size for footprint in self.footprints for size in footprint.head_sizes}
        return tuple(sorted(measured)) or (self.head_size,)

    @property
    def mlp_matrices(self) -> int:
        return 3 if self.gated_mlp else 2

    @property
    def lm_head_params(self) -> int:
        return self.vocab_size * self.hidden_size
