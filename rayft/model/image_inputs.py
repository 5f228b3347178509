"""Puts the features and the positions of images into a packed row.

Tensor names end in their shape: T tokens, F tokens that have features, E hidden size, A axes of positions.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rayft.data.examples import Images
from rayft.model.image_features import ImageFeatures
from rayft.model.kernels import to_device


class RowImages(NamedTuple):
    """The images of a sequence of which the row has some tokens."""

    images: Images
    features: ImageFeatures
    # Where those tokens are. They follow one another, in the row and in their sequence.
    tokens: slice


def decoder_inputs(
    embed: nn.Module, input_ids_T: np.ndarray, offsets_T: np.ndarray, parts: list[RowImages], device: torch.device
) -> dict[str, Any]:
    """In place of input_ids. `offsets_T` has each token's index in its sequence."""
    places = []
    own_rows = []
    for images, features, tokens in parts:
        offsets_F = np.concatenate([span.start + own for span, own in zip(images.spans, features.offsets, strict=True)])
        own_offsets = offsets_T[tokens]
        first, last = np.searchsorted(offsets_F, (own_offsets[0], own_offsets[-1] + 1)).tolist()
        places.append(tokens.start + offsets_F[first:last] - own_offsets[0])
        own_rows.append(slice(first, last))
    places_F = np.concatenate(places)
    indices_F = to_device(torch.from_numpy(places_F), device)

    def joined(tensors: list[Any]) -> Tensor:
        return torch.cat([tensor[rows] for tensor, rows in zip(tensors, own_rows, strict=True)])

    # A model may have no embedding for an image's token.
    text_ids_T = input_ids_T.astype(np.int64)
    text_ids_T[places_F] = 0
    embeddings_1TE = embed(to_device(torch.from_numpy(text_ids_T), device)[None])
    inputs: dict[str, Any] = {}
    for name, example in parts[0].features.arguments.items():
        values = [part.features.arguments[name] for part in parts]
        if isinstance(example, list):
            inputs[name] = [joined(list(of_layer)) for of_layer in zip(*values, strict=True)]
            continue
        is_embeddings = name == "inputs_embeds"
        of_text = embeddings_1TE[0] if is_embeddings else example.new_zeros(len(input_ids_T), *example.shape[1:])
        inputs[name] = of_text.index_copy(0, indices_F, joined(values).to(of_text.dtype))[None]
    if parts[0].features.positions is not None:
        inputs["position_ids"] = to_device(torch.from_numpy(_positions(offsets_T, parts)), device)[:, None]
    return inputs


def _positions(offsets_T: np.ndarray, parts: list[RowImages]) -> np.ndarray:
    """An image takes fewer positions than it has tokens, so the text after it is shifted."""
    assert parts[0].features.positions
    axes = len(parts[0].features.positions[0])
    positions_AT = np.tile(offsets_T, (axes, 1)).astype(parts[0].features.positions[0].dtype)
    for images, features, tokens in parts:
        assert features.positions
        offsets = offsets_T[tokens]
        own_AT = positions_AT[:, tokens]
        shift_A1 = np.zeros((axes, 1), positions_AT.dtype)
        for span, within in zip(images.spans, features.positions, strict=True):
            is_inside = (offsets >= span.start) & (offsets < span.stop)
            own_AT[:, is_inside] = span.start + shift_A1 + within[:, offsets[is_inside] - span.start]
            shift_A1 = shift_A1 + within[:, -1:] - len(span)
            own_AT[:, offsets >= span.stop] = offsets[offsets >= span.stop] + shift_A1
    return positions_AT
