"""The embeddings of a chat's special tokens, which a base model may never have trained."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rayft.config import Config

_SPARE_ROWS = 16
# TrainedModel rows are about as far from each other as from zero.
_ALIKE = 0.1


def token_rows(lm: Any, ids: list[int]) -> dict[str, list[int]]:
    """PEFT's `trainable_token_indices`. It follows a tied output layer by itself."""
    inputs, outputs = lm.get_input_embeddings(), lm.get_output_embeddings()
    layers = [inputs] if outputs.weight is inputs.weight else [inputs, outputs]
    return {name: ids for name, module in lm.named_modules() if module in layers}


def untrained_token_warning(lm: Any, config: Config, tokenizer: Any, stop_ids: list[int]) -> str | None:
    """Tokens that were never seen all drift the same way, so a frozen output layer cannot tell them apart."""
    if config.train_type != "lora" or config.train_special_tokens or "lm_head" in config.target_modules:
        return None
    weight = lm.get_output_embeddings().weight.detach()
    spare = {*tokenizer.added_tokens_decoder, *range(len(weight))[-_SPARE_ROWS:]}
    for stop in stop_ids:
        row, others = weight[stop].float(), weight[[i for i in spare if i != stop and i < len(weight)]].float()
        if (others - row).norm(dim=1).min() <= _ALIKE * row.norm():
            return (
                f"The model has never learned {tokenizer.convert_ids_to_tokens(stop)}, which ends an answer, and LoRA "
                "leaves its embedding frozen, so the result may never stop. Add --train_special_tokens."
            )
    return None


def unknown_stop_warning(lm: Any, config: Config, tokenizer: Any, stop_ids: list[int]) -> str | None:
    """PEFT takes its generation settings from the base model, and not from the adapter's folder."""
    known = lm.generation_config.eos_token_id
    unknown = [stop for stop in stop_ids if stop not in (known if isinstance(known, list) else [known])]
    if config.train_type != "lora" or not unknown:
        return None
    return (
        f"The base model does not stop at {tokenizer.convert_ids_to_tokens(unknown[0])}, which ends an answer. With "
        "the adapter, pass generation_config=GenerationConfig.from_pretrained(ADAPTER) to generate."
    )
