"""`rayft plan`: what would run, and why. It needs a model's config.json, and no hardware."""

from __future__ import annotations

from dataclasses import replace

from rayft.cluster.connection import connect, find_head
from rayft.cluster.hardware import hardware_of
from rayft.config import Config
from rayft.data.images.setup import spec_with_processor
from rayft.data.max_length import SHORTEST_DEFAULT, longest_allowed
from rayft.data.startup import open_data
from rayft.data.tokenizer_loading import load_model_config, load_tokenizer
from rayft.errors import InputError, first_line
from rayft.model.outline import check_model
from rayft.plan.accelerators import Hardware
from rayft.plan.choice import Plan
from rayft.run import preflight
from rayft.run.other_model import find_other_model, outline_other_model, with_other_model
from rayft.run.starting_point import settle_starting_point


def make_plan(config: Config) -> Plan:
    """Uses the data if it can be read, and plans without it otherwise."""
    config, warnings = settle_starting_point(config)
    model_config = load_model_config(config)
    remarks: list[str] = []
    max_length = longest_allowed(config, model_config.get_text_config(), warnings)
    if config.max_length is None:
        max_length = min(max_length, SHORTEST_DEFAULT)
    special_ids: list[int] = []
    data_size = None
    tokenizer = None
    processor = None

    if config.dataset:
        try:
            data = open_data(config)
            model_config = data.model_config
            max_length = data.rules.max_length
            special_ids = data.trained_token_ids(config)
            data_size = data.size()
            tokenizer = data.tokenizer
            processor = data.processor
            remarks += data.describe_mix()
        except InputError as error:
            text = f"The plan is for a max_length of {max_length:,}, without the data: {first_line(error)}"
            if config.max_length is None or config.train_special_tokens:
                warnings.append(text)
            else:
                # Only the estimate of the time needs the data.
                remarks.append(text)

    if data_size is None and (config.use_images or config.trains_vision):
        processor = spec_with_processor(config, model_config, load_tokenizer(config)[0]).processor
    outline = check_model(config, model_config, max_length, special_ids, processor)
    other = find_other_model(config, tokenizer, needs_weights=False)
    if other:
        outline = with_other_model(outline, outline_other_model(config, other, max_length, tokenizer, processor))
    plan = preflight.plan_for(config, outline, _find_hardware(config), data_size)
    return replace(plan, reasons=plan.reasons + remarks, warnings=warnings + plan.warnings)


def _find_hardware(config: Config) -> Hardware:
    """Asks a cluster if there is one. It never starts a private Ray."""
    if find_head(config.address) == "local":
        return hardware_of(None, config.accelerator)
    with connect(config.address) as cluster:
        return hardware_of(cluster, config.accelerator)
