"""Lays a micro-batch out as one row of the tokens that this rank computes."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from rayft.data.steps import MicroBatch


class PackedInputs(NamedTuple):
    input_ids: np.ndarray
    position_ids: np.ndarray
    # For each sequence: how many tokens it adds to the whole row, and how many it attends to.
    query_lengths: list[int]
    key_lengths: list[int]
    # With shared prefixes, the index in the row of every token of every sequence.
    key_indices: np.ndarray | None
    # For each label: the index of the token that predicts it, and its id.
    predictor_indices: np.ndarray
    targets: np.ndarray
    # For each token of each sequence, if this rank computes it: its index in the row, and its sequence.
    token_indices: np.ndarray
    token_sequences: np.ndarray
    # For each sequence: where the tokens that it adds end in the row.
    ends: np.ndarray
    # Under sequence parallelism, which of the micro-batch's labels are this rank's.
    own_labels: np.ndarray | None = None

    @classmethod
    def of(cls, batch: MicroBatch) -> PackedInputs:
        labels = np.flatnonzero(batch.loss_mask)
        inputs = cls(
            input_ids=batch.input_ids,
            position_ids=np.concatenate([np.arange(length) for length in batch.lengths]),
            query_lengths=batch.lengths,
            key_lengths=batch.lengths,
            key_indices=None,
            predictor_indices=labels - 1,
            targets=batch.input_ids[labels],
            token_indices=np.arange(len(batch.input_ids)),
            token_sequences=np.repeat(np.arange(len(batch.lengths)), batch.lengths),
            ends=np.cumsum(batch.lengths),
        )
        return inputs._without_repeats(batch.shared) if any(batch.shared) else inputs

    def _without_repeats(self, shared: list[int]) -> PackedInputs:
        """Drops the tokens that each sequence shares with the one before it.

        The sequences ABC and ABD become the row ABCD. D then attends to the indices 0, 1 and 3.
        """
        # For each sequence, the index of each of its tokens in the shorter row.
        indices_by_sequence = []
        query_lengths = []
        key_indices = []
        indices = np.zeros(0, np.int64)
        row_length = 0
        for length, shared_tokens in zip(self.key_lengths, shared, strict=True):
            new_tokens = length - shared_tokens
            indices = np.concatenate([indices[:shared_tokens], np.arange(row_length, row_length + new_tokens)])
            indices_by_sequence.append(indices)
            row_length += new_tokens
            # A sequence that is all shared asks nothing of attention, and may still have labels.
            if new_tokens:
                query_lengths.append(new_tokens)
                key_indices.append(indices)

        token_indices = np.concatenate(indices_by_sequence)
        is_new = self.position_ids >= np.repeat(shared, self.key_lengths)
        return PackedInputs(
            input_ids=self.input_ids[is_new],
            position_ids=self.position_ids[is_new],
            query_lengths=query_lengths,
            key_lengths=[len(indices) for indices in key_indices],
            key_indices=np.concatenate(key_indices),
            predictor_indices=token_indices[self.predictor_indices],
            targets=self.targets,
            token_indices=token_indices,
            token_sequences=self.token_sequences,
            ends=self.ends - np.cumsum(shared),
        )

    def sliced(self, sp_rank: int, sp_size: int) -> PackedInputs:
        """One of `sp_size` equal slices. A last sequence of fewer than `sp_size` tokens makes the row divisible."""
        padding = np.arange(-len(self.input_ids) % sp_size)
        padding_lengths = [len(padding)] if len(padding) else []
        key_indices = None if self.key_indices is None else np.append(self.key_indices, len(self.input_ids) + padding)
        size = (len(self.input_ids) + len(padding)) // sp_size
        start = sp_rank * size
        is_own_label = self.predictor_indices // size == sp_rank
        is_own_token = self.token_indices // size == sp_rank
        return PackedInputs(
            input_ids=np.append(self.input_ids, padding)[start : start + size],
            position_ids=np.append(self.position_ids, padding)[start : start + size],
            query_lengths=self.query_lengths + padding_lengths,
            key_lengths=self.key_lengths + padding_lengths,
            key_indices=key_indices,
            predictor_indices=self.predictor_indices[is_own_label] - start,
            targets=self.targets[is_own_label],
            token_indices=self.token_indices[is_own_token] - start,
            token_sequences=self.token_sequences[is_own_token],
            ends=(self.ends - start).clip(0, size),
            own_labels=np.flatnonzero(is_own_label),
        )
