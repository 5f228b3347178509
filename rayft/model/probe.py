"""Finds how much of the fast path a model can take, by comparing it with the stock model on a small random copy."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

from rayft.data.examples import Example, MicroBatch, Sequence
from rayft.errors import first_line
from rayft.model.attention import FLAT_ATTENTION
from rayft.model.capabilities import ModelCapabilities
from rayft.model.packed_model import PackedModel
from rayft.model.threads import limited_threads

_VOCABULARY = 96
_WINDOW = 6
_LENGTHS = (19, 5, 11)
_TOLERANCE = 1e-4
_MAX_PARAMETERS = 200_000_000
_CPU = torch.device("cpu")
# Upper limits for the copy. Depth and head size stay: the order of layer types and rotary settings depend on them.
_LIMITS = {
    **dict.fromkeys(["vocab_size", "vocab_size_per_layer_input"], _VOCABULARY),
    **dict.fromkeys(["intermediate_size", "intermediate_size_mlp", "moe_intermediate_size", "n_inner", "ffn_dim"], 32),
    **dict.fromkeys(["shared_expert_intermediate_size", "q_lora_rank", "kv_lora_rank"], 32),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 4),
    **dict.fromkeys(["num_experts_per_tok", "linear_num_value_heads"], 2),
    **dict.fromkeys(["n_group", "topk_group", "linear_num_key_heads"], 1),
    **dict.fromkeys(["sliding_window", "attention_chunk_size", "window_size"], _WINDOW),
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 0),
}


def probe_capabilities(config: Any, max_length: int, trust_remote_code: bool = False) -> ModelCapabilities:
    """The fastest route that gives the stock model's losses."""
    # On tensors this small, threads would mostly wait for each other.
    with torch.random.fork_rng(devices=[]), torch.no_grad(), limited_threads(1):
        torch.manual_seed(0)
        examples = [Sequence(torch.randint(1, _VOCABULARY, (n,)).numpy(), np.arange(n) > 0) for n in _LENGTHS]
        try:
            lm = _small_copy(config, trust_remote_code)
            wanted = _stock_losses(lm, examples)
        except Exception as error:  # Any model code may fail on a config that its authors never saw.
            return ModelCapabilities(
                "eager", False, (f"stock model code: a small copy did not run ({first_line(error)})",)
            )

        notes = []
        for attention in (FLAT_ATTENTION, "sdpa", "eager"):
            problem = _mismatch(lm, ModelCapabilities(attention, chunked_loss=False), examples, wanted)
            if attention == FLAT_ATTENTION:
                problem = problem or _length_dependent_rope(config, max_length)
                if problem:
                    notes.append(f"one example per forward pass, with stock attention: {problem}")
            if not problem:
                break
        separable = attention == FLAT_ATTENTION and _can_branch(lm, examples[0])
        has_dropout = separable and _has_dropout(lm, examples[0])

        # A cap on the logits only shows when they are large.
        lm.set_attn_implementation("eager")
        if (output_layer := lm.get_output_embeddings()) is not None:
            output_layer.weight = torch.nn.Parameter(torch.randn_like(output_layer.weight))
        problem = _mismatch(lm, ModelCapabilities(attention), examples, _stock_losses(lm, examples))
        if problem:
            notes.append(f"whole logits from the stock output layer: {problem}")
        return ModelCapabilities(attention, not problem, tuple(notes), separable, has_dropout)


def _small_copy(config: Any, trust_remote_code: bool) -> Any:
    small = copy.deepcopy(config)
    text = small.get_text_config()
    for name in small.sub_configs:
        tower: Any = getattr(small, name, None)
        if tower is not text and hasattr(tower, "num_hidden_layers"):
            tower.num_hidden_layers = 1
    for name, limit in _LIMITS.items():
        if isinstance(value := getattr(text, name, None), int) and value > limit:
            setattr(text, name, limit)
    if (heads := getattr(text, "num_attention_heads", 0)) > 2:
        text.hidden_size, text.num_attention_heads = text.hidden_size // heads * 2, 2
        if key_heads := getattr(text, "num_key_value_heads", None):
            text.num_key_value_heads = 1 if key_heads < heads else 2
    options = {"attn_implementation": "eager", "dtype": torch.float32, "trust_remote_code": trust_remote_code}
    with torch.device("meta"):
        if AutoModelForCausalLM.from_config(small, **options).num_parameters() > _MAX_PARAMETERS:
            raise ValueError("its config does not shrink")
    lm = AutoModelForCausalLM.from_config(small, **options).eval()
    # At the usual small start, attention is nearly uniform and adds little, which would hide a wrong position or mask.
    for parameter in lm.parameters():
        if parameter.ndim == 2:
            parameter.normal_(std=0.5 * lm.config.get_text_config().hidden_size ** -0.5)
    return lm


def _nll(model: PackedModel, sequences: list[Sequence], shared: list[int] | None = None) -> torch.Tensor:
    batch = MicroBatch.pack([Example(sequence) for sequence in sequences], shared)
    return model.outputs(batch).nll_sum()


def _stock_losses(lm: Any, examples: list[Sequence]) -> torch.Tensor:
    rows = [torch.from_numpy(example.input_ids).long() for example in examples]
    logits = [lm(input_ids=ids[None], use_cache=False).logits[0] for ids in rows]
    return torch.cat([F.cross_entropy(x[:-1], ids[1:], reduction="none") for x, ids in zip(logits, rows, strict=True)])


def _mismatch(lm: Any, capabilities: ModelCapabilities, examples: list[Sequence], wanted: torch.Tensor) -> str | None:
    """Compares single tokens' losses, since errors of either sign could cancel in a sum."""
    try:
        lm.set_attn_implementation(capabilities.attention)
        if lm.config._attn_implementation != capabilities.attention:
            return "its attention cannot be replaced"
        model = PackedModel(lm, capabilities, _CPU)
        first_label = 0
        for index, example in enumerate(examples):
            # The last token lies beyond the window, and the second is where an earlier example leaks most.
            for position in (1, len(example.input_ids) - 1) if index == 1 else (len(example.input_ids) - 1,):
                marked = [
                    Sequence(e.input_ids, (np.arange(len(e.input_ids)) == position) & (e is example)) for e in examples
                ]
                got = _nll(model, marked if capabilities.padding_free else [marked[index]])
                if not torch.isclose(got, wanted[first_label + position - 1], rtol=_TOLERANCE / 5, atol=_TOLERANCE):
                    return "the result would differ from the stock model's"
            first_label += len(example.input_ids) - 1
    except Exception as error:  # Whatever goes wrong on the fast path, the stock one remains.
        return first_line(error)
    return None


def _can_branch(lm: Any, example: Sequence) -> bool:
    """A model that also mixes neighbouring tokens outside attention would mix the wrong ones after a branch."""
    trunk = len(example.input_ids) // 2
    branch = np.concatenate([example.input_ids[:trunk], example.input_ids[:2]])
    examples = [
        Sequence(example.input_ids, example.loss_mask & False),
        Sequence(branch, np.arange(len(branch)) == trunk + 1),
    ]
    try:
        model = PackedModel(lm, ModelCapabilities(chunked_loss=False), _CPU)
        got, wanted = (_nll(model, examples, shared) for shared in ([0, trunk], None))
    except Exception:  # As above.
        return False
    return bool(torch.isclose(got, wanted, rtol=_TOLERANCE / 5, atol=_TOLERANCE))


def _has_dropout(lm: Any, example: Sequence) -> bool:
    """Of any kind, under whatever name the config has for it."""
    before = torch.get_rng_state()
    _nll(PackedModel(lm.train(), ModelCapabilities(chunked_loss=False), _CPU), [example])
    lm.eval()
    return not torch.equal(before, torch.get_rng_state())


def _length_dependent_rope(config: Any, max_length: int) -> str | None:
    """These rotary embeddings change with the longest example in the row, at lengths far beyond the probe's."""
    text = config.get_text_config()
    rope = getattr(text, "rope_parameters", None) or {}
    for settings in [rope, *(value for value in rope.values() if isinstance(value, dict))]:
        kind = settings.get("rope_type", "")
        if kind == "longrope" or "dynamic" in kind:
            threshold = settings.get("original_max_position_embeddings") or text.max_position_embeddings
            if max_length > threshold:
                return f"its rotary embedding depends on the longest example, beyond {threshold} tokens"
    return None
