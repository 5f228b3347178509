"""Finds how much of the fast path a model can take, by comparing it with the stock model on a small random copy."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rayft.data.examples import Example, Sequence
from rayft.data.steps import MicroBatch
from rayft.errors import first_line
from rayft.model.architecture import auto_class, layer_config, output_layer_of, text_decoder
from rayft.model.capabilities import ModelCapabilities
from rayft.model.experts import experts_per_token
from rayft.model.leaks import first_leak
from rayft.model.logits import LOGIT_SCALE_POWERS
from rayft.model.mixers import chunk_size
from rayft.model.packed_model import PackedModel
from rayft.model.small_copy import VOCAB_SIZE, small_copy
from rayft.model.threads import limited_threads

_LENGTHS = (19, 5, 11)
_ABSOLUTE_TOLERANCE = 1e-4
_RELATIVE_TOLERANCE = 2e-5
_MOST_MIXER_CLASSES = 4
_CPU = torch.device("cpu")


class NotTrainable(Exception):
    """The model is no causal language model over text. The message says why."""


def probe_capabilities(config: Any, max_length: int, trust_remote_code: bool = False) -> ModelCapabilities:
    """The fastest way to run the model that gives the stock model's losses."""
    # On tensors this small, threads would mostly wait for each other.
    with torch.random.fork_rng(devices=[]), torch.no_grad(), limited_threads(1):
        torch.manual_seed(0)
        sequences = [_random_sequence(length) for length in _LENGTHS]
        try:
            lm = small_copy(config, trust_remote_code)
            stock_losses = _stock_losses(lm, sequences)
        except Exception as error:  # Any model code may fail on a config that its authors never saw.
            _refuse_if_it_also_fails_whole(config, trust_remote_code, error)
            note = f"stock model code: a small copy did not run ({first_line(error)})"
            return ModelCapabilities(attention="eager", chunked_loss=False, notes=(note,), has_unused_weights=True)
        if _sees_later_tokens(lm, sequences[0]):
            raise NotTrainable("it sees the tokens that it should predict")
        has_unused_weights = _has_unused_weights(lm, sequences[0])

        found = _choose_attention(lm, sequences, stock_losses, length_dependent_rope(config, max_length))
        separable = found.padding_free and not found.mixers and _can_branch(lm, sequences[0])
        found = replace(
            found,
            separable=separable,
            has_dropout=separable and _has_dropout(lm, sequences[0]),
            mixer_chunk=chunk_size(layer_config(config)) if found.mixers else 1,
            has_unused_weights=has_unused_weights,
        )
        found = _choose_loss(lm, sequences, found)
        return replace(found, has_router_logits=_has_router_logits(lm, sequences, found))


def _refuse_if_it_also_fails_whole(config: Any, trust_remote_code: bool, error: Exception) -> None:
    """The same error at the real size, without weights, is not the small copy's fault."""
    try:
        with torch.device("meta"):
            lm = auto_class(config).from_config(
                config, attn_implementation="eager", trust_remote_code=trust_remote_code
            )
            lm(input_ids=torch.zeros(1, _LENGTHS[0], dtype=torch.long), use_cache=False).logits[0]
    except Exception as whole_error:
        if str(whole_error) == str(error):
            raise NotTrainable(f"it does not run on text alone ({first_line(error)})") from error


def _sees_later_tokens(lm: Any, sequence: Sequence) -> bool:
    input_ids = torch.from_numpy(sequence.input_ids).long()
    changed = torch.cat([input_ids[:2], input_ids[2:].flip(0)])
    before = lm(input_ids=input_ids[None], use_cache=False).logits[0, :2]
    after = lm(input_ids=changed[None], use_cache=False).logits[0, :2]
    return bool((before - after).norm() > _ABSOLUTE_TOLERANCE * before.norm())


def _has_unused_weights(lm: Any, sequence: Sequence) -> bool:
    """Also true if a linear layer is frozen, or its weight is read without a call: its adapter may be unused."""
    text_side = nn.ModuleList([text_decoder(lm), lm.get_input_embeddings(), output_layer_of(lm)])
    uncalled = {module for module in text_side.modules() if isinstance(module, nn.Linear)}
    has_frozen_layer = any(not module.weight.requires_grad for module in uncalled)
    hooks = [module.register_forward_hook(lambda module, *_: uncalled.discard(module)) for module in uncalled]
    weights = [weight for weight in text_side.parameters() if weight.requires_grad]
    try:
        with torch.enable_grad(), _training(lm):
            gradients = torch.autograd.grad(_stock_losses(lm, [sequence])[0].sum(), weights, allow_unused=True)
    except Exception as error:  # It is the model's own code.
        raise NotTrainable(f"a training step fails ({first_line(error)})") from error
    finally:
        for hook in hooks:
            hook.remove()
    return has_frozen_layer or bool(uncalled) or any(gradient is None for gradient in gradients)


def _choose_attention(
    lm: Any, sequences: list[Sequence], stock_losses: list[Tensor], known_problem: str | None
) -> ModelCapabilities:
    packed = ModelCapabilities(chunked_loss=False)
    try:
        packed = _with_mixers(lm, sequences, packed)
        problem = known_problem or _mismatch(lm, sequences, stock_losses, packed)
    except Exception as error:  # Whatever goes wrong on the fast path, the stock one remains.
        problem = as_reason(error)
    if not problem:
        return packed
    note = f"one example per forward pass, with stock attention: {problem}"
    alone = ModelCapabilities(attention="sdpa", chunked_loss=False, notes=(note,))
    return replace(alone, attention="eager") if _mismatch(lm, sequences, stock_losses, alone) else alone


def _with_mixers(lm: Any, sequences: list[Sequence], capabilities: ModelCapabilities) -> ModelCapabilities:
    """Adds the class of the first module that leaks, until none does."""
    row_length = sum(len(sequence.input_ids) for sequence in sequences)
    last = sequences[-1]
    for _ in range(_MOST_MIXER_CLASSES + 1):
        with _packed(lm, capabilities) as model:
            run = partial(_nll, model)
            leak = first_leak(lm, partial(run, sequences), partial(run, [last]), row_length, len(last.input_ids))
        if leak is None:
            return capabilities
        name = type(leak).__name__
        if name in capabilities.mixers:
            break
        capabilities = replace(capabilities, mixers=(*capabilities.mixers, name))
    raise NotImplementedError(f"its {name} mixes the examples of a packed row")


@contextmanager
def _packed(lm: Any, capabilities: ModelCapabilities, reports_routing: bool = False) -> Iterator[PackedModel]:
    """Afterwards `lm` is the stock model again."""
    lm.set_attn_implementation(capabilities.attention)
    model = PackedModel(lm, capabilities, _CPU, reports_routing=reports_routing)
    try:
        if lm.config.get_text_config()._attn_implementation != capabilities.attention:
            raise NotImplementedError("its attention cannot be replaced")
        yield model
    finally:
        model.mixers.remove()
        lm.set_attn_implementation("eager")


@contextmanager
def _training(lm: Any) -> Iterator[None]:
    """Only the decoder, since the class around it may want further inputs in training."""
    text_decoder(lm).train()
    try:
        yield
    finally:
        lm.eval()


def _random_sequence(length: int) -> Sequence:
    return Sequence(input_ids=torch.randint(1, VOCAB_SIZE, (length,)).numpy(), loss_mask=np.arange(length) > 0)


def _with_one_label(input_ids: np.ndarray, position: int) -> Sequence:
    return Sequence(input_ids=input_ids, loss_mask=np.arange(len(input_ids)) == position)


def _without_labels(input_ids: np.ndarray) -> Sequence:
    return Sequence(input_ids=input_ids, loss_mask=np.zeros(len(input_ids), bool))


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
    lm: Any, sequences: list[Sequence], stock_losses: list[Tensor], capabilities: ModelCapabilities
) -> str | None:
    """Compares single tokens' losses, since errors of either sign could cancel in a sum."""
    # Pairs of a sequence and a position. A last token lies beyond the window.
    labels = [(index, len(sequence.input_ids) - 1) for index, sequence in enumerate(sequences)]
    # An earlier sequence leaks most into the first label after it.
    labels.append((1, 1))
    try:
        with _packed(lm, capabilities) as model:
            for index, position in labels:
                row = [_without_labels(sequence.input_ids) for sequence in sequences]
                row[index] = _with_one_label(sequences[index].input_ids, position)
                loss = _nll(model, row if capabilities.padding_free else [row[index]])
                if not _is_close(loss, stock_losses[index][position - 1]):
                    return "the result would differ from the stock model's"
    except Exception as error:  # Whatever goes wrong on the fast path, the stock one remains.
        return as_reason(error)
    return None


def as_reason(error: Exception) -> str:
    """rayft's own refusals are plain sentences already."""
    return first_line(error) if isinstance(error, NotImplementedError) else f"its code fails ({first_line(error)})"


def _choose_loss(lm: Any, sequences: list[Sequence], capabilities: ModelCapabilities) -> ModelCapabilities:
    output_layer = output_layer_of(lm)
    problem: str | None = "that layer is no plain linear layer"
    if type(output_layer) is nn.Linear:
        # A cap on the logits only shows when they are large.
        output_layer.weight = nn.Parameter(torch.randn_like(output_layer.weight))
        stock_losses = _stock_losses(lm, sequences)
        for power in LOGIT_SCALE_POWERS:
            chunked = replace(capabilities, chunked_loss=True, logit_scale_power=power)
            problem = _mismatch(lm, sequences, stock_losses, chunked)
            if not problem:
                return chunked
    return replace(capabilities, notes=(*capabilities.notes, f"whole logits from the stock output layer: {problem}"))


def _has_router_logits(lm: Any, sequences: list[Sequence], capabilities: ModelCapabilities) -> bool:
    """Whether the model has an auxiliary loss of its own, and rayft's gives the same value."""
    if not experts_per_token(layer_config(lm.config)):
        return False
    row = sequences if capabilities.padding_free else sequences[:1]
    try:
        expected = torch.zeros(())
        for sequence in row:
            input_ids = torch.from_numpy(sequence.input_ids).long()[None]
            stock = lm(input_ids=input_ids, output_router_logits=True, use_cache=False)
            expected += stock.aux_loss * int(sequence.loss_mask.sum())
        with _packed(lm, capabilities, reports_routing=True) as model:
            batch = MicroBatch.pack([Example(sequence) for sequence in row])
            return _is_close(model.outputs(batch).router_aux_sum(), expected)
    except Exception:  # The model can still train without it.
        return False


def _can_branch(lm: Any, sequence: Sequence) -> bool:
    """A model that also mixes neighbouring tokens outside attention would mix the wrong ones after a shared prefix."""
    prefix_length = len(sequence.input_ids) // 2
    branch = np.concatenate([sequence.input_ids[:prefix_length], sequence.input_ids[:2]])
    row = [_without_labels(sequence.input_ids), _with_one_label(branch, prefix_length + 1)]
    try:
        with _packed(lm, ModelCapabilities(chunked_loss=False)) as model:
            with_sharing = _nll(model, row, shared=[0, prefix_length])
            without_sharing = _nll(model, row)
    except Exception:  # The model can still run without sharing.
        return False
    return _is_close(with_sharing, without_sharing)


def _has_dropout(lm: Any, sequence: Sequence) -> bool:
    """Of any kind, under whatever name the config has for it."""
    rng_state = torch.get_rng_state()
    with _training(lm), _packed(lm, ModelCapabilities(chunked_loss=False)) as model:
        _nll(model, [sequence])
    return not torch.equal(rng_state, torch.get_rng_state())


def length_dependent_rope(config: Any, max_length: int) -> str | None:
    """These rotary embeddings change with the longest sequence in the row, at lengths far beyond the probe's."""
    text_config = layer_config(config)
    rope = getattr(text_config, "rope_parameters", None) or {}
    by_layer_type = [settings for settings in rope.values() if isinstance(settings, dict)]
    for settings in [rope, *by_layer_type]:
        kind = settings.get("rope_type", "")
        if kind == "longrope" or "dynamic" in kind:
            threshold = settings.get("original_max_position_embeddings") or text_config.max_position_embeddings
            if max_length > threshold:
                return f"its rotary embedding depends on the longest example, beyond {threshold} tokens"
    return None
