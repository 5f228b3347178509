"""Finds how much of the fast path a model can take, by comparing it with the stock model on a small random copy."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rayft.data.examples import Example, MicroBatch, Sequence
from rayft.errors import first_line
from rayft.model.architecture import auto_class
from rayft.model.attention import FLAT_ATTENTION
from rayft.model.capabilities import ModelCapabilities
from rayft.model.packed_model import PackedModel
from rayft.model.threads import limited_threads

_VOCAB_SIZE = 96
_WINDOW = 6
_LENGTHS = (19, 5, 11)
_ABSOLUTE_TOLERANCE = 1e-4
_RELATIVE_TOLERANCE = 2e-5
_MAX_PARAMETERS = 200_000_000
_CPU = torch.device("cpu")
# Upper limits for the copy. Depth and head size stay: the order of layer types and rotary settings depend on them.
_LIMITS = {
    **dict.fromkeys(["vocab_size", "vocab_size_per_layer_input"], _VOCAB_SIZE),
    **dict.fromkeys(["intermediate_size", "intermediate_size_mlp", "moe_intermediate_size", "n_inner", "ffn_dim"], 32),
    **dict.fromkeys(["shared_expert_intermediate_size", "q_lora_rank", "kv_lora_rank"], 32),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 4),
    **dict.fromkeys(["num_experts_per_tok", "linear_num_value_heads"], 2),
    **dict.fromkeys(["n_group", "topk_group", "linear_num_key_heads"], 1),
    **dict.fromkeys(["sliding_window", "attention_chunk_size", "window_size"], _WINDOW),
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 0),
}
_MAX_HEADS = 2


def probe_capabilities(config: Any, max_length: int, trust_remote_code: bool = False) -> ModelCapabilities:
    """The fastest way to run the model that gives the stock model's losses."""
    # On tensors this small, threads would mostly wait for each other.
    with torch.random.fork_rng(devices=[]), torch.no_grad(), limited_threads(1):
        torch.manual_seed(0)
        sequences = [_random_sequence(length) for length in _LENGTHS]
        try:
            lm = _small_copy(config, trust_remote_code)
            stock_losses = _stock_losses(lm, sequences)
        except Exception as error:  # Any model code may fail on a config that its authors never saw.
            note = f"stock model code: a small copy did not run ({first_line(error)})"
            return ModelCapabilities(attention="eager", chunked_loss=False, notes=(note,))

        notes = []
        attention = FLAT_ATTENTION
        problem = _mismatch(lm, sequences, stock_losses, attention) or _length_dependent_rope(config, max_length)
        if problem:
            notes.append(f"one example per forward pass, with stock attention: {problem}")
            attention = "eager" if _mismatch(lm, sequences, stock_losses, "sdpa") else "sdpa"
        separable = attention == FLAT_ATTENTION and _can_branch(lm, sequences[0])
        has_dropout = separable and _has_dropout(lm, sequences[0])

        problem = _chunked_loss_mismatch(lm, sequences, attention)
        if problem:
            notes.append(f"whole logits from the stock output layer: {problem}")
        return ModelCapabilities(
            attention=attention,
            chunked_loss=not problem,
            notes=tuple(notes),
            separable=separable,
            has_dropout=has_dropout,
        )


def _random_sequence(length: int) -> Sequence:
    return Sequence(input_ids=torch.randint(1, _VOCAB_SIZE, (length,)).numpy(), loss_mask=np.arange(length) > 0)


def _with_one_label(input_ids: np.ndarray, position: int) -> Sequence:
    return Sequence(input_ids=input_ids, loss_mask=np.arange(len(input_ids)) == position)


def _without_labels(input_ids: np.ndarray) -> Sequence:
    return Sequence(input_ids=input_ids, loss_mask=np.zeros(len(input_ids), bool))


def _small_config(config: Any) -> Any:
    small = copy.deepcopy(config)
    text_config = small.get_text_config()
    for name in small.sub_configs:
        tower: Any = getattr(small, name, None)
        if tower is not text_config and hasattr(tower, "num_hidden_layers"):
            tower.num_hidden_layers = 1
    for name, limit in _LIMITS.items():
        size = getattr(text_config, name, None)
        if isinstance(size, int) and size > limit:
            setattr(text_config, name, limit)
    heads = getattr(text_config, "num_attention_heads", 0)
    if heads > _MAX_HEADS:
        text_config.hidden_size = text_config.hidden_size // heads * _MAX_HEADS
        text_config.num_attention_heads = _MAX_HEADS
        key_heads = getattr(text_config, "num_key_value_heads", None)
        if key_heads:
            # Grouped heads stay grouped.
            text_config.num_key_value_heads = 1 if key_heads < heads else _MAX_HEADS
    return small


def _small_copy(config: Any, trust_remote_code: bool) -> Any:
    small = _small_config(config)
    options = {"attn_implementation": "eager", "dtype": torch.float32, "trust_remote_code": trust_remote_code}
    with torch.device("meta"):
        if auto_class(small).from_config(small, **options).num_parameters() > _MAX_PARAMETERS:
            raise ValueError("its config does not shrink")
    lm = auto_class(small).from_config(small, **options).eval()
    # With the usual small weights, attention is nearly uniform and adds little, and would hide
    # a wrong position or mask.
    std = 0.5 * lm.config.get_text_config().hidden_size ** -0.5
    for parameter in lm.parameters():
        if parameter.ndim == 2:
            parameter.normal_(std=std)
    return lm


def _nll(model: PackedModel, sequences: list[Sequence], shared: list[int] | None = None) -> Tensor:
    batch = MicroBatch.pack([Example(sequence) for sequence in sequences], shared)
    return model.outputs(batch).nll_sum()


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    return bool(torch.isclose(actual, expected, rtol=_RELATIVE_TOLERANCE, atol=_ABSOLUTE_TOLERANCE))


def _stock_losses(lm: Any, sequences: list[Sequence]) -> list[Tensor]:
    """For each sequence, the loss of each token after the first."""
    losses = []
    for sequence in sequences:
        input_ids = torch.from_numpy(sequence.input_ids).long()
        logits = lm(input_ids=input_ids[None], use_cache=False).logits[0]
        losses.append(F.cross_entropy(logits[:-1], input_ids[1:], reduction="none"))
    return losses


def _mismatch(
    lm: Any, sequences: list[Sequence], stock_losses: list[Tensor], attention: str, chunked_loss: bool = False
) -> str | None:
    """Compares single tokens' losses, since errors of either sign could cancel in a sum."""
    # Pairs of a sequence and a position. A last token lies beyond the window.
    labels = [(index, len(sequence.input_ids) - 1) for index, sequence in enumerate(sequences)]
    # An earlier sequence leaks most into the first label after it.
    labels.append((1, 1))
    try:
        lm.set_attn_implementation(attention)
        if lm.config._attn_implementation != attention:
            return "its attention cannot be replaced"
        model = PackedModel(lm, ModelCapabilities(attention=attention, chunked_loss=chunked_loss), _CPU)
        for index, position in labels:
            row = [_without_labels(sequence.input_ids) for sequence in sequences]
            row[index] = _with_one_label(sequences[index].input_ids, position)
            loss = _nll(model, row if model.capabilities.padding_free else [row[index]])
            if not _is_close(loss, stock_losses[index][position - 1]):
                return "the result would differ from the stock model's"
    except Exception as error:  # Whatever goes wrong on the fast path, the stock one remains.
        return first_line(error)
    return None


def _chunked_loss_mismatch(lm: Any, sequences: list[Sequence], attention: str) -> str | None:
    lm.set_attn_implementation("eager")
    output_layer = lm.get_output_embeddings()
    if output_layer is not None:
        # A cap on the logits only shows when they are large.
        output_layer.weight = torch.nn.Parameter(torch.randn_like(output_layer.weight))
    return _mismatch(lm, sequences, _stock_losses(lm, sequences), attention, chunked_loss=True)


def _can_branch(lm: Any, sequence: Sequence) -> bool:
    """A model that also mixes neighbouring tokens outside attention would mix the wrong ones after a shared prefix."""
    prefix_length = len(sequence.input_ids) // 2
    branch = np.concatenate([sequence.input_ids[:prefix_length], sequence.input_ids[:2]])
    row = [_without_labels(sequence.input_ids), _with_one_label(branch, prefix_length + 1)]
    try:
        model = PackedModel(lm, ModelCapabilities(chunked_loss=False), _CPU)
        with_sharing = _nll(model, row, shared=[0, prefix_length])
        without_sharing = _nll(model, row)
    except Exception:  # The model can still run without sharing.
        return False
    return _is_close(with_sharing, without_sharing)


def _has_dropout(lm: Any, sequence: Sequence) -> bool:
    """Of any kind, under whatever name the config has for it."""
    rng_state = torch.get_rng_state()
    _nll(PackedModel(lm.train(), ModelCapabilities(chunked_loss=False), _CPU), [sequence])
    lm.eval()
    return not torch.equal(rng_state, torch.get_rng_state())


def _length_dependent_rope(config: Any, max_length: int) -> str | None:
    """These rotary embeddings change with the longest sequence in the row, at lengths far beyond the probe's."""
    text_config = config.get_text_config()
    rope = getattr(text_config, "rope_parameters", None) or {}
    by_layer_type = [settings for settings in rope.values() if isinstance(settings, dict)]
    for settings in [rope, *by_layer_type]:
        kind = settings.get("rope_type", "")
        if kind == "longrope" or "dynamic" in kind:
            threshold = settings.get("original_max_position_embeddings") or text_config.max_position_embeddings
            if max_length > threshold:
                return f"its rotary embedding depends on the longest example, beyond {threshold} tokens"
    return None
