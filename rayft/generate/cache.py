"""The keys and values of the sequences in flight, and attention over them. Each sequence has a slot.

Tensor names end in their shape: S slots, H query heads, K key heads, G = H / K, T new tokens, C cached tokens,
D head size.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rayft.model.attention import attend_in_one_sequence
from rayft.model.scored_attention import AttentionRules

# Room grows by this factor, so that copying the cache is a small part of the work.
_GROWTH = 1.25
_ALIGNMENT = 16


class Chunk(NamedTuple):
    """Tokens of a prompt: their slot, their first position, and how many they are."""

    slot: int
    start: int
    length: int


class SlotCache:
    """In a forward pass, the first slots each get one new token. The chunks of prompts follow those in the row."""

    def __init__(self, max_slots: int, max_tokens: int) -> None:
        self._max_slots = max_slots
        self._max_tokens = max_tokens
        self._slots = 0
        self._capacity = 0
        # For each call of attention in a forward pass: the keys and the values.
        self._layers: list[list[Tensor]] = []
        self._next_layer = 0
        self._positions: list[int] = []
        self._chunks: list[Chunk] = []
        # What all layers of a forward pass share.
        self._shared: dict[tuple[Any, ...], Tensor] = {}

    def reserve(self, slots: int, length: int, final_length: int) -> None:
        """Makes room for `slots` sequences of `length` tokens, none of which will grow beyond `final_length`."""
        if slots <= self._slots and length <= self._capacity:
            return
        self._capacity = _aligned(min(final_length, int(_GROWTH * length)))
        self._slots = max(slots, min(2 * slots, self._max_slots, self._max_tokens // self._capacity))
        for layer in self._layers:
            for index, old_SKCD in enumerate(layer):
                kept_SKCD = old_SKCD[:slots, :, :length]
                layer[index] = self._allocate(old_SKCD)
                layer[index][: len(kept_SKCD), :, : kept_SKCD.shape[2]] = kept_SKCD

    def copy(self, source: int, target: int, length: int) -> None:
        for layer in self._layers:
            for states_SKCD in layer:
                states_SKCD[target, :, :length] = states_SKCD[source, :, :length]

    def begin_pass(self, positions: list[int], chunks: list[Chunk]) -> None:
        """`positions` are those of the single new tokens."""
        self._next_layer = 0
        self._positions = positions
        self._chunks = chunks
        self._shared = {}

    def attend(self, query_1HTD: Tensor, key_1KTD: Tensor, value_1KTD: Tensor, rules: AttentionRules) -> Tensor:
        """Stores the new keys and values. The output is 1 x T x H x D."""
        if self._next_layer == len(self._layers):
            self._layers.append([self._allocate(key_1KTD), self._allocate(value_1KTD)])
        keys_SKCD, values_SKCD = self._layers[self._next_layer]
        self._next_layer += 1

        outputs_THD = []
        done = len(self._positions)
        if done:
            device = keys_SKCD.device
            slots_S = self._once(("slots", device), lambda: torch.arange(done, device=device))
            positions_S = self._positions_on(device)
            keys_SKCD[slots_S, :, positions_S] = key_1KTD[0, :, :done].transpose(0, 1)
            values_SKCD[slots_S, :, positions_S] = value_1KTD[0, :, :done].transpose(0, 1)
            query_SHD = query_1HTD[0, :, :done].transpose(0, 1)
            outputs_THD.append(self._attend_single_tokens(query_SHD, keys_SKCD, values_SKCD, rules))
        for slot, start, length in self._chunks:
            new = slice(done, done + length)
            keys_1KCD = keys_SKCD[slot : slot + 1, :, : start + length]
            values_1KCD = values_SKCD[slot : slot + 1, :, : start + length]
            keys_1KCD[:, :, start:] = key_1KTD[:, :, new]
            values_1KCD[:, :, start:] = value_1KTD[:, :, new]
            outputs_THD.append(attend_in_one_sequence(query_1HTD[:, :, new], keys_1KCD, values_1KCD, rules))
            done += length
        return torch.cat(outputs_THD)[None]

    def _attend_single_tokens(
        self, query_SHD: Tensor, keys_SKCD: Tensor, values_SKCD: Tensor, rules: AttentionRules
    ) -> Tensor:
        """The heads that share a key head stand in the place of queries, so that each key is read only once."""
        slots, heads, _ = query_SHD.shape
        first = max(0, min(self._positions) - rules.window + 1) if rules.window else 0
        visible = slice(first, max(self._positions) + 1)
        keys_SKCD = keys_SKCD[:slots, :, visible]
        seen_SKCD = values_SKCD[:slots, :, visible]
        query_SKGD = query_SHD.unflatten(1, (keys_SKCD.shape[1], -1))
        mask_key = ("mask", query_SHD.device, query_SHD.dtype, rules.window)
        mask_S11C = self._once(mask_key, lambda: self._mask(query_SHD, visible, rules.window))
        # On a CPU, plain products are faster than SDPA for so few queries.
        if not rules.needs_scores and query_SHD.device.type != "cpu":
            output = F.scaled_dot_product_attention(query_SKGD, keys_SKCD, seen_SKCD, mask_S11C, scale=rules.scale)
            return output.reshape(slots, heads, -1)

        scores_SKGC = (query_SKGD @ keys_SKCD.mT).float().mul_(rules.scale)
        if rules.softcap:
            scores_SKGC = torch.tanh(scores_SKGC / rules.softcap) * rules.softcap
        scores_SKGC += mask_S11C
        if rules.sinks_H is not None:
            sinks_SKG1 = rules.sinks_H.float().view(1, keys_SKCD.shape[1], -1, 1).expand(slots, -1, -1, -1)
            scores_SKGC = torch.cat([scores_SKGC, sinks_SKG1], dim=-1)
        weights_SKGC = scores_SKGC.softmax(-1)[..., : keys_SKCD.shape[2]]
        if values_SKCD.device.type == "cpu" and values_SKCD.dtype == torch.float32:
            return self._weighted_sums(weights_SKGC, values_SKCD, visible).view(slots, heads, -1)
        return (weights_SKGC.to(seen_SKCD.dtype) @ seen_SKCD).reshape(slots, heads, -1)

    def _weighted_sums(self, weights_SKGC: Tensor, values_SKCD: Tensor, visible: slice) -> Tensor:
        """The weights times the visible values. On a CPU, this kernel takes half the time of so many thin products."""
        slots, key_heads, group, _ = weights_SKGC.shape

        def value_indices() -> Tensor:
            starts = torch.arange(slots * key_heads).repeat_interleave(group) * self._capacity
            return starts[:, None] + torch.arange(visible.start, visible.stop)

        indices = self._once(("values", key_heads, group, visible.start), value_indices)
        weights = weights_SKGC.flatten(0, 2)
        return F.embedding_bag(indices, values_SKCD.flatten(0, 2), mode="sum", per_sample_weights=weights)

    def _mask(self, like: Tensor, visible: slice, window: int | None) -> Tensor:
        key_positions_C = torch.arange(visible.start, visible.stop, device=like.device)
        distance_SC = self._positions_on(like.device)[:, None] - key_positions_C
        is_hidden_SC = (distance_SC < 0) | (distance_SC >= (window or visible.stop))
        return like.new_zeros(distance_SC.shape).masked_fill_(is_hidden_SC, -torch.inf)[:, None, None]

    def _positions_on(self, device: torch.device) -> Tensor:
        return self._once(("positions", device), lambda: torch.tensor(self._positions).to(device))

    def _once(self, key: tuple[Any, ...], make: Callable[[], Tensor]) -> Tensor:
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]

    def _allocate(self, like: Tensor) -> Tensor:
        """Zeros, since NaN would pass through a mask."""
        return like.new_zeros(self._slots, like.shape[1], self._capacity, like.shape[3])


def _aligned(length: int) -> int:
    return math.ceil(length / _ALIGNMENT) * _ALIGNMENT
