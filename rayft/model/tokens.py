"""The embeddings of new tokens and of a chat's special tokens, which a base model may never have trained."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from rayft.errors import InputError
from rayft.model.architecture import embedding_paths, output_layer_of
from rayft.model.module_paths import last_name

if TYPE_CHECKING:
    from rayft.config import Config

# The last rows of a vocabulary are often padding, which is never trained.
_PADDING_ROWS = 16
# A row this close to another, relative to its norm, is untrained. Trained rows are as far apart as they are long.
_UNTRAINED_DISTANCE = 0.1


def make_room_for(lm: Any, token_ids: list[int]) -> None:
    """Many models have spare rows, which new tokens take first."""
    rows = len(lm.get_input_embeddings().weight)
    resize_embeddings(lm, max([rows - 1, *token_ids]) + 1)


@torch.no_grad()
def resize_embeddings(lm: Any, rows: int) -> None:
    """A new row is the mean of the old ones: the same on every rank, and no likelier than the average token."""
    old_rows = len(lm.get_input_embeddings().weight)
    if rows == old_rows:
        return
    lm.resize_token_embeddings(rows, mean_resizing=False)
    for weight in {lm.get_input_embeddings().weight, *output_layer_of(lm).parameters()}:
        weight[old_rows:] = weight[:old_rows].mean(dim=0, dtype=torch.float32)


def trainable_token_indices(lm: Any, token_ids: list[int], saved: list[str]) -> dict[str, list[int]] | None:
    """For PEFT's setting of that name. `saved` has the paths of the modules that are trained in full."""
    embeddings = lm.get_input_embeddings()
    output_layer = output_layer_of(lm)
    paths = embedding_paths(lm)
    frozen = [path for path in paths if path not in saved]
    if output_layer.weight is embeddings.weight and frozen:
        if frozen != paths:
            names = " and ".join(last_name(path) for path in paths)
            raise InputError(f"{names} share their weight. To train tokens, give both as modules_to_save, or neither.")
        # PEFT follows a tied output layer by itself.
        frozen = [path for path in paths if lm.get_submodule(path) is embeddings]
    return dict.fromkeys(frozen, token_ids) or None


def untrained_token_warning(lm: Any, config: Config, tokenizer: Any, stop_ids: list[int]) -> str | None:
    """Tokens that were never seen all drift the same way, so a frozen output layer cannot tell them apart."""
    if config.train_type != "lora" or type(output_layer_of(lm)) is not torch.nn.Linear:
        return None
    weight = output_layer_of(lm).weight.detach()
    token_ids = range(len(weight))
    likely_untrained = {*tokenizer.added_tokens_decoder, *token_ids[-_PADDING_ROWS:]}
    for stop in stop_ids:
        row = weight[stop].float()
        other_ids = [token_id for token_id in likely_untrained if token_id != stop and token_id in token_ids]
        nearest_distance = (weight[other_ids].float() - row).norm(dim=1).min()
        if nearest_distance <= _UNTRAINED_DISTANCE * row.norm():
            return (
                f"The model has never learned {tokenizer.convert_ids_to_tokens(stop)}, which ends an answer, and LoRA "
                "leaves its embedding frozen, so the result may never stop. Add --train_special_tokens."
            )
    return None


def unknown_stop_warning(lm: Any, config: Config, tokenizer: Any, stop_ids: list[int]) -> str | None:
    """PEFT takes its generation settings from the base model, and not from the adapter's folder."""
    known = lm.generation_config.eos_token_id
    if not isinstance(known, list):
        known = [known]
    unknown = [stop for stop in stop_ids if stop not in known]
    if config.train_type != "lora" or not unknown:
        return None
    return (
        f"The base model does not stop at {tokenizer.convert_ids_to_tokens(unknown[0])}, which ends an answer. With "
        "the adapter, pass generation_config=GenerationConfig.from_pretrained(ADAPTER) to generate."
    )
