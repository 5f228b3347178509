"""Decides at start-up whether a run has images, and fits the tokenizer's rules and the windows to them."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import Any

from rayft.config import Config
from rayft.data.formats import interpret
from rayft.data.images.files import ImageRules
from rayft.data.images.loading import NoProcessor, add_processor, load_processor, takes_images
from rayft.data.images.references import MISTAKES
from rayft.data.row_rules import RowRules, TokenizerSpec
from rayft.data.rows import BadRow
from rayft.data.sample import Sample
from rayft.data.sources.base import Record
from rayft.data.tokenization import parse_record
from rayft.data.tokenizer_loading import make_tokenizer_spec
from rayft.errors import InputError

# About this many images are checked before the first step.
_IMAGES_IN_A_WINDOW = 256


def image_rules(config: Config) -> ImageRules:
    return ImageRules(working_dir=os.getcwd(), folder=config.image_folder, fetches_urls=config.fetch_image_urls)


def count_images(samples: list[Sample], rules: RowRules, config: Config, model_config: Any) -> list[int]:
    """For each sample. None is read."""
    if config.use_images is False or not takes_images(model_config):
        return [0] * len(samples)
    rules = replace(rules, images=image_rules(config))
    return [sum(_images_in(record, rules) for record in sample.records) for sample in samples]


def _images_in(record: Record, rules: RowRules) -> int:
    try:
        value = parse_record(record)
        try:
            return len(rules.read(value).references)
        except BadRow:
            # A row that is only to be answered.
            return len(interpret(value, rules.renames, needs_answer=False).references)
    except BadRow as error:
        return int(error.reason in MISTAKES)


def set_up_images(
    config: Config,
    model_config: Any,
    tokenizer: Any,
    make_spec: Callable[[], TokenizerSpec],
    rules: RowRules,
    *,
    images_per_row: float,
) -> tuple[TokenizerSpec, RowRules]:
    """With images, `tokenizer` gets the processor's chat template, which is the one that inference uses then."""
    if not takes_images(model_config):
        if config.use_images:
            raise InputError(f"{config.model} takes no images. Give a vision-language model, or leave the images out.")
        return make_spec(), replace(rules, why_no_images="the model takes none; give a vision-language model")
    if config.use_images is False:
        return make_spec(), replace(rules, why_no_images="use_images is false in this run")
    if not config.use_images and not images_per_row:
        return make_spec(), replace(rules, why_no_images="the start-up sample had none; give --use_images true")

    own_template = tokenizer.chat_template
    try:
        loaded = load_processor(config, model_config)
        is_the_bases = own_template == loaded.processor.tokenizer.chat_template and not config.chat_template
        if is_the_bases and loaded.processor.chat_template:
            tokenizer.chat_template = loaded.processor.chat_template
        with_images = replace(rules, images=image_rules(config))
        return add_processor(make_spec(), with_images, config, model_config, loaded), with_images
    except NoProcessor as error:
        if config.use_images or images_per_row > config.max_rejected_ratio:
            raise
        # The other rows can still be trained on.
        tokenizer.chat_template = own_template
        return make_spec(), replace(rules, why_no_images=str(error))


def spec_with_processor(config: Config, model_config: Any, tokenizer: Any) -> TokenizerSpec:
    """For a command that has no data."""
    make_spec = partial(make_tokenizer_spec, tokenizer, model_config, datetime.now())
    rules = RowRules(max_length=2, template_kwargs=config.template_kwargs)
    config = config.replace(use_images=True)
    tokenizer_spec, _ = set_up_images(config, model_config, tokenizer, make_spec, rules, images_per_row=1)
    return tokenizer_spec


def window_parts(samples: list[Sample], image_counts: list[int]) -> int:
    """Into how many parts a window is cut. It follows from the data and the seed, as the order of the rows must."""
    pairs = zip(samples, image_counts, strict=True)
    images = max(sample.window_rows * count / max(1, len(sample.records)) for sample, count in pairs)
    return max(1, math.ceil(images / _IMAGES_IN_A_WINDOW))
