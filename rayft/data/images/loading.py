"""Loads the model's processor on the driver, and checks that rayft's rows get the inputs that it would give them."""

from __future__ import annotations

import inspect
import pickle
import re
from dataclasses import replace
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import transformers
from PIL import Image

from rayft.config import Config
from rayft.data.chat import ChatTemplate
from rayft.data.formats.answers import as_chat
from rayft.data.images.decoding import as_png
from rayft.data.images.processor import Processor, ProcessorSpec, as_arrays, with_pixel_limits
from rayft.data.images.references import IMAGES, MARK
from rayft.data.row_rules import RowRules, TokenizerSpec
from rayft.data.rows import BadRow, Origin
from rayft.data.sources.base import Record
from rayft.data.tokenization import Encoder
from rayft.data.tokenizer_loading import read_model_json
from rayft.errors import InputError, first_line
from rayft.storage.models import loadable
from rayft.storage.retries import has_passing_status, retrying

_VIDEO = "video_processor"
_BEFORE = "RayftBefore"
_AFTER = "RayftAfter"
# Qwen's processors know these only when they are built, and make their size of them.
_NOT_FOR_CALLS = ("min_pixels", "max_pixels")
_SET_BY_RAYFT = ("return_tensors", "device", "data_format", "input_data_format", "chat_template")
_PROBE_SIZES = ((96, 64), (48, 80))


class NoProcessor(InputError):
    """The model's images cannot be used here, whatever the settings are."""


class LoadedProcessor(NamedTuple):
    processor: Any
    call_kwargs: dict[str, Any]
    # None also where the processor scales images itself.
    max_pixels: int | None


def takes_images(model_config: Any) -> bool:
    return model_config.get_text_config() is not model_config or hasattr(model_config, "vision_config")


def load_processor(config: Config, model_config: Any) -> LoadedProcessor:
    """With processor_kwargs and max_pixels applied."""
    plain = _from_pretrained(config, model_config, {})
    if not hasattr(plain, "image_processor"):
        raise NoProcessor(f"{config.model} has no image processor.")
    per_call = set(getattr(getattr(plain.image_processor, "valid_kwargs", None), "__annotations__", ()))
    own = set(inspect.signature(type(plain)).parameters) - {"kwargs", *plain.get_attributes()}
    known = (per_call | own | plain.image_processor.to_dict().keys()) - {*_SET_BY_RAYFT, "max_pixels"}
    for name in config.processor_kwargs.keys() - known:
        names = ", ".join(sorted(name for name in known if not name.endswith(("_type", "_class"))))
        raise InputError(f"processor_kwargs: the processor of {config.model} has no {name!r}. It has: {names}.")

    settings = config.processor_settings
    scales_itself = "max_pixels" in per_call
    if scales_itself:
        settings = with_pixel_limits(settings)
    # A processor's class may have defaults for calls, which would win over what it was built with.
    for_calls = per_call - {*_NOT_FOR_CALLS, "size"} if scales_itself else per_call
    call_kwargs = {name: value for name, value in config.processor_settings.items() if name in for_calls}
    processor = _from_pretrained(config, model_config, settings) if settings else plain
    # A result has it in its processor's files, also where only rayft knows what it means.
    max_pixels = config.max_pixels or getattr(processor.image_processor, "max_pixels", None)
    return LoadedProcessor(processor, call_kwargs, max_pixels=None if scales_itself else max_pixels)


def _from_pretrained(config: Config, model_config: Any, settings: dict[str, Any]) -> Any:
    source = {"revision": config.model_revision or "main", "trust_remote_code": config.trust_remote_code}
    location = loadable(config.model)

    def load() -> Any:
        try:
            return transformers.AutoProcessor.from_pretrained(location, **source, **settings)
        except (ImportError, ValueError):
            processor_class = _processor_class(config, model_config)
            if find_spec("torchvision") or not processor_class or _VIDEO not in processor_class.get_attributes():
                raise
        return _without_video(processor_class, location, source | settings)

    try:
        return retrying(load, config.model, passes=has_passing_status)
    except Exception as error:  # Missing packages and damaged files surface as many kinds of error.
        if settings:
            raise InputError(f"The processor refuses processor_kwargs or max_pixels: {first_line(error)}") from error
        cure = "Install torchvision." if "torchvision" in str(error).lower() else "Check its processor's files."
        raise NoProcessor(f"The processor of {config.model} does not load. {cure} {first_line(error)}") from error


def _processor_class(config: Config, model_config: Any) -> Any:
    files = ("processor_config.json", "preprocessor_config.json", "tokenizer_config.json")
    names = (read_model_json(config, file).get("processor_class") for file in files)
    named = getattr(transformers, next(filter(None, names), ""), None)
    return named or transformers.PROCESSOR_MAPPING.get(type(model_config), None)


def _without_video(processor_class: Any, location: str, options: dict[str, Any]) -> Any:
    """The part of a processor that is for videos needs torchvision, and rayft never calls it."""

    class WithoutVideo(processor_class):
        def check_argument_for_proper_class(self, name: str, argument: Any) -> Any:
            return None if name == _VIDEO else super().check_argument_for_proper_class(name, argument)

    processor = WithoutVideo.from_pretrained(location, **{_VIDEO: transformers.BaseImageProcessor()}, **options)
    # Only building it needed the subclass, which could not be pickled.
    processor.__class__ = processor_class
    return processor


def add_processor(
    tokenizer_spec: TokenizerSpec, rules: RowRules, config: Config, model_config: Any, loaded: LoadedProcessor
) -> TokenizerSpec:
    processor, call_kwargs, max_pixels = loaded
    tokens = (getattr(processor, name, None) for name in ("image_placeholder_token", "image_token"))
    placeholder = str(next(filter(None, tokens), ""))
    if not placeholder:
        raise NoProcessor(f"The processor of {config.model} has no token that marks an image's place in a text.")
    template = tokenizer_spec.chat_template(processor.tokenizer.get_added_vocab(), rules.template_kwargs)
    frame = _frame_in(template, placeholder, processor.tokenizer.get_added_vocab())
    spec = ProcessorSpec(
        pickled=pickle.dumps(processor),
        call_kwargs=call_kwargs,
        max_pixels=max_pixels,
        placeholder=placeholder,
        frame=frame or placeholder,
        image_token_id=getattr(model_config, "image_token_id", None),
        takes_parts=frame is not None,
    )
    tokenizer_spec = replace(tokenizer_spec, processor=spec)
    problem = _mismatch(tokenizer_spec, rules, config)
    if problem and tokenizer_spec.begin_ids:
        # Unlike a tokenizer, a processor adds the begin token to a chat whose template has none.
        templates = {name: "{{ bos_token }}" + source for name, source in tokenizer_spec.templates.items()}
        with_begin = replace(tokenizer_spec, templates=templates)
        if not _mismatch(with_begin, rules, config):
            return with_begin
    if problem:
        raise NoProcessor(f"rayft cannot give {config.model} images as its processor does: {problem}.")
    return tokenizer_spec


def _frame_in(template: ChatTemplate, placeholder: str, added_tokens: dict[str, int]) -> str | None:
    """The placeholder with the special tokens that the template writes around it. None if it takes no such part."""
    question = {"role": "user", "content": _BEFORE + MARK + _AFTER, IMAGES: [b""]}
    rendered = template.renderer.probe([question], prompt=True)
    if rendered.count(placeholder) != 1 or _AFTER not in rendered or f"{_AFTER!r}}}" in rendered:
        return None
    between = rendered.partition(_BEFORE)[2].partition(_AFTER)[0]
    if placeholder not in between:
        return placeholder
    special = "|".join(re.escape(token) for token in added_tokens if token.strip() and token in between)
    found = re.search(f"(?:{special})*{re.escape(placeholder)}(?:{special})*", between)
    return found[0] if found else placeholder


def probe_images() -> list[Image.Image]:
    rng = np.random.default_rng(0)
    return [
        Image.fromarray(rng.integers(256, size=(height, width, 3), dtype=np.uint8)) for width, height in _PROBE_SIZES
    ]


def give_the_same(one: ProcessorSpec, other: ProcessorSpec) -> bool:
    first = Processor(one).process_decoded(probe_images())
    second = Processor(other).process_decoded(probe_images())
    arrays = {name: value for name, value in first.per_image.items() if isinstance(value, np.ndarray)}
    has_same_pixels = all(np.array_equal(value, second.per_image.get(name, ())) for name, value in arrays.items())
    return has_same_pixels and np.array_equal(first.input_ids, second.input_ids)


def _mismatch(tokenizer_spec: TokenizerSpec, rules: RowRules, config: Config) -> str | None:
    """Compares a row with what the processor makes of the whole chat. Images stand first, in text and side by side."""
    assert tokenizer_spec.processor
    first, second = probe_images()
    images = [first, second, first]
    messages = [
        {"role": "user", "content": f"{MARK}What is this?"},
        {"role": "assistant", "content": "Noise."},
        {"role": "user", "content": f"And these,\n{MARK}{MARK} then?"},
        {"role": "assistant", "content": "More of it."},
    ]
    row = {"messages": messages, IMAGES: [as_png(image) for image in images]}
    plain_rules = RowRules(max_length=1 << 20, template_kwargs=rules.template_kwargs, images=rules.images)
    encoder = Encoder(tokenizer_spec, replace(plain_rules, mask_history=True))
    record = Record(Origin(source="probe", line=1), row)
    [encoded] = encoder.encode([record])
    if encoded.reject:
        if config.processor_kwargs or config.max_pixels:
            raise InputError(f"With these processor_kwargs and max_pixels, a simple row fails: {encoded.reject.detail}")
        return f"a simple row is rejected ({encoded.reject.reason}: {encoded.reject.detail})"

    [sequence] = encoded.examples[0].sequences
    assert sequence.images
    processor = Processor(tokenizer_spec.processor)
    try:
        actual = processor.process(sequence.images.files).inputs_for(sequence)
        chat = as_chat(plain_rules.read(row).content)
        expected = _stock_inputs(processor, encoder.template.prompt(chat, len(messages) - 1), images)
    except (BadRow, InputError, TypeError, ValueError) as error:
        return first_line(error)
    prompt_length = expected["input_ids"].shape[1]
    for name, value in expected.items():
        if not isinstance(value, np.ndarray):
            continue
        own = actual.get(name)
        if own is not None and own.shape[:2] == (1, len(sequence.input_ids)):
            own = own[:, :prompt_length]
        if own is None or not np.array_equal(own, value):
            return f"their {name} differ"
    return None


def _stock_inputs(processor: Processor, prompt: str, images: list[Image.Image]) -> dict[str, Any]:
    """As the processor's `apply_chat_template` goes on from the rendered text."""
    begin = processor.stock.tokenizer.bos_token
    options = {"add_special_tokens": False} if begin and prompt.startswith(begin) else {}
    fitted = [processor.fitted(image) for image in images]
    inputs = processor.stock(
        text=[prompt], images=[fitted], return_tensors="pt", **options, **processor.spec.call_kwargs
    )
    return as_arrays(inputs)
