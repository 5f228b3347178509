"""Finds whether a model's images can be packed, by comparing that with the stock model on a small random copy.

The copy has the real patches and projector. The layers of its tower pass their input on, and record its size.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rayft.data.examples import Example, ImageFile, Images, Sequence
from rayft.data.images.decoding import as_png
from rayft.data.images.files import digest_of
from rayft.data.images.loading import probe_images
from rayft.data.images.pixels import PixelSupply
from rayft.data.images.processor import ProcessedImages, ProcessorSpec
from rayft.data.prefixes import PrefixGroup, sort_by_prefix
from rayft.data.steps import MicroBatch
from rayft.errors import first_line
from rayft.model.architecture import repeated_layers, text_decoder
from rayft.model.capabilities import ModelCapabilities
from rayft.model.image_features import on_device
from rayft.model.packed_model import PackedModel, decoder_layers
from rayft.model.probe import as_reason
from rayft.model.small_copy import VOCAB_SIZE, randomize, shrink, small_copy
from rayft.model.vision import merging_module, vision_modules
from rayft.plan.vision import VisionShape

_TOLERANCE = 2e-4
_TEXT_TOKENS = 7
_CPU = torch.device("cpu")


class _Supply(PixelSupply):
    """It has the probe's images ready."""

    def __init__(self, spec: ProcessorSpec) -> None:
        super().__init__(spec)
        self.processed: dict[bytes, ProcessedImages] = {}
        self.images = []
        for image in probe_images():
            content = as_png(image)
            file = ImageFile(name="probe", source=content, digest=digest_of(content), size=image.size)
            self.processed[file.digest] = self.processor.process((file,))
            self.images.append(Images(files=(file,), spans=self.processed[file.digest].spans))

    def get(self, images: Images) -> ProcessedImages:
        return self.processed[images.key]


def probe_image_capabilities(
    config: Any, of_text: ModelCapabilities, spec: ProcessorSpec, trust_remote_code: bool
) -> tuple[ModelCapabilities, VisionShape]:
    supply = _Supply(spec)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        sequences = _sequences(supply)
        problem = ""
        for variant in (config, _with_linked_widths(config)):
            try:
                layer_inputs: list[int] = []
                lm = _small_copy_that_sees(variant, trust_remote_code, layer_inputs)
                with _called_modules(lm) as with_image:
                    expected = [_stock_logprobs(lm, sequences[0], supply)]
                shape = _measured_shape(layer_inputs, supply.get(supply.images[0]))
                expected += [_stock_logprobs(lm, sequence, supply) for sequence in sequences[1:-1]]
                with _called_modules(lm) as without_image:
                    expected.append(_stock_logprobs(lm, sequences[-1], supply))
            except Exception as error:  # Any model code may fail on a config that its authors never saw.
                problem = problem or first_line(error)
                continue
            found = _choose(lm, sequences, expected, of_text, supply)
            return with_skipped_layers(found, with_image != without_image), shape
    stock = _alone(of_text, f"a small copy did not run on an image; see any processor_kwargs ({problem})")
    has_cross_attention = bool(getattr(config.get_text_config(), "cross_attention_layers", None))
    return with_skipped_layers(replace(stock, chunked_loss=False), has_cross_attention), VisionShape.guessed(config)


def with_skipped_layers(capabilities: ModelCapabilities, skips: bool) -> ModelCapabilities:
    return replace(capabilities, skips_layers=skips, has_unused_weights=capabilities.has_unused_weights or skips)


def _choose(
    lm: Any, sequences: list[Sequence], expected: list[Tensor], of_text: ModelCapabilities, supply: _Supply
) -> ModelCapabilities:
    mismatch = partial(_mismatch, lm, sequences, expected, supply)
    problem = None
    if of_text.padding_free:
        for joins_images in (True, False):
            packed = replace(of_text, joins_images=joins_images)
            problem = mismatch(packed)
            if not problem:
                return packed
    alone = _alone(of_text, problem)
    # Where the module that takes the images also has the output layer, no call ends at the hidden states.
    if merging_module(lm) is lm:
        alone = replace(alone, chunked_loss=False)
    whole_logits = replace(alone, chunked_loss=False)
    candidates = (alone, replace(alone, attention="eager"), whole_logits)
    return next((one for one in candidates if not mismatch(one)), replace(whole_logits, attention="eager"))


def _alone(of_text: ModelCapabilities, problem: str | None) -> ModelCapabilities:
    if not of_text.padding_free:
        return of_text
    note = f"one example per forward pass, with stock attention: with images, {problem}"
    return replace(of_text, attention="sdpa", separable=False, mixers=(), mixer_chunk=1, notes=(*of_text.notes, note))


def _mismatch(
    lm: Any, sequences: list[Sequence], expected: list[Tensor], supply: _Supply, capabilities: ModelCapabilities
) -> str | None:
    examples = [Example(sequence) for sequence in sequences]
    group = sort_by_prefix(examples) if capabilities.separable else PrefixGroup.unshared(examples)
    batches = [group.pack()] if capabilities.padding_free else [MicroBatch.pack([one]) for one in examples]
    model = None
    try:
        lm.set_attn_implementation(capabilities.attention)
        model = PackedModel(lm, capabilities, _CPU, pixels=supply, joins_images_on_cpu=True)
        actual = torch.cat([model.outputs(batch).token_logprobs() for batch in batches])
    except Exception as error:  # Whatever goes wrong on the fast path, the stock one remains.
        return as_reason(error)
    finally:
        if model and model.images:
            model.images.remove()
            model.mixers.remove()
        lm.set_attn_implementation("eager")
    in_order = torch.cat([expected[examples.index(example)] for example in group.examples])
    is_close = torch.allclose(actual, in_order, rtol=_TOLERANCE / 10, atol=_TOLERANCE)
    return None if is_close else "the result would differ from the stock model's"


def _sequences(supply: _Supply) -> list[Sequence]:
    """Two questions on one image, the first of them on another, and text alone."""
    image_ids = {token_id for own in supply.processed.values() for token_id in own.input_ids.tolist()}
    text_ids = np.array([token_id for token_id in range(1, VOCAB_SIZE) if token_id not in image_ids])
    before, question, other_question = np.random.default_rng(0).choice(text_ids, (3, _TEXT_TOKENS))
    first, second = supply.images
    sequences = []
    for images, after in ((first, question), (first, other_question), (second, question)):
        [span] = images.spans
        input_ids = np.concatenate([before, supply.get(images).input_ids[span.start : span.stop], after])
        loss_mask = np.arange(len(input_ids)) >= len(before) + len(span)
        placed = images._replace(spans=(range(len(before), len(before) + len(span)),))
        sequences.append(Sequence(input_ids, loss_mask, placed))
    return [*sequences, Sequence(other_question, np.arange(_TEXT_TOKENS) > 0)]


def _stock_logprobs(lm: Any, sequence: Sequence, supply: _Supply) -> Tensor:
    inputs = supply.get(sequence.images).inputs_for(sequence) if sequence.images else {}
    tensors = on_device(inputs | {"input_ids": sequence.input_ids[None]}, _CPU, torch.float32)
    labels = torch.from_numpy(np.flatnonzero(sequence.loss_mask))
    logits = lm(**tensors, use_cache=False).logits[0, labels - 1]
    return -F.cross_entropy(logits, tensors["input_ids"][0, labels], reduction="none")


@contextmanager
def _called_modules(lm: Any) -> Iterator[set[nn.Module]]:
    """Those with weights in the decoder's layers. An expert is left out, since it may just not be chosen."""
    watched = [
        module
        for layer in decoder_layers(lm)
        for name, module in layer.named_modules()
        if list(module.parameters()) and "experts." not in name
    ]
    called: set[nn.Module] = set()
    hooks = [module.register_forward_pre_hook(lambda module, _: called.add(module)) for module in watched]
    yield called
    for hook in hooks:
        hook.remove()


def _with_linked_widths(config: Any) -> Any:
    """For a projector whose config repeats the text side's width under any name."""
    config = deepcopy(config)
    text_config = config.get_text_config()
    width = getattr(text_config, "hidden_size", None)
    small_width = shrink(text_config.to_dict()).get("hidden_size")
    for part in (config, *(getattr(config, name) for name in config.sub_configs)):
        if part is None or part is text_config:
            continue
        for name, value in list(vars(part).items()):
            if type(value) is int and value == width and "token" not in name:
                setattr(part, name, small_width)
    return config


def _small_copy_that_sees(config: Any, trust_remote_code: bool, layer_inputs: list[int]) -> Any:
    lm = small_copy(deepcopy(config), trust_remote_code)
    for module in text_decoder(lm).modules():
        if isinstance(module, nn.Embedding):
            # The processor's ids are beyond the small vocabulary.
            module.register_forward_pre_hook(lambda module, args: args[0] % module.num_embeddings)

    def pass_on(*args: Any, **kwargs: Any) -> Tensor:
        hidden = args[0] if args else kwargs["hidden_states"]
        layer_inputs.append(hidden.numel())
        return hidden

    for tower in vision_modules(lm):
        layers = repeated_layers(lm, tower)
        for layer in layers:
            layer.forward = pass_on
        in_layers = {module for layer in layers for module in layer.modules()}
        for module in tower.modules():
            if module in in_layers:
                continue
            for name, placeholder in module.named_parameters(recurse=False):
                weight = torch.ones(placeholder.shape)
                randomize(weight.flatten(1) if weight.ndim > 2 else weight)
                setattr(module, name, nn.Parameter(weight, requires_grad=False))
    return lm


def _measured_shape(layer_inputs: list[int], processed: ProcessedImages) -> VisionShape:
    tokens = sum(map(len, processed.spans))
    return VisionShape(
        layer_inputs=sum(layer_inputs) / tokens,
        widest_input=max(layer_inputs, default=0) / tokens,
        pixel_bytes=processed.pixel_bytes / tokens,
    )
