"""Loads the model's config and tokenizer on the driver, and extracts what the tokenizer actors need."""

from __future__ import annotations

import json
import os
from collections.abc import Collection
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache
from transformers import AddedToken, AutoConfig, AutoTokenizer
from transformers.utils import cached_file

from rayft.config import Config
from rayft.config.rope_scaling import scale_rope
from rayft.data.row_rules import TokenizerSpec
from rayft.errors import InputError, first_line
from rayft.storage.adapters import adapter_folder, has_tokenizer
from rayft.storage.models import loadable
from rayft.storage.retries import has_passing_status, retrying

# For base models. It is saved with the result, so inference uses it too.
PLAIN_TEMPLATE = """\
{%- if tools %}{{ 'Tools: ' + tools | tojson + '\\n\\n' }}{% endif %}
{%- for message in messages %}
    {{- message.role | capitalize + ':' }}
    {%- if message.reasoning_content %}{{ ' <think>' + message.reasoning_content + '</think>' }}{% endif %}
    {%- if message.content %}{{ ' ' + message.content }}{% endif %}
    {%- for call in message.tool_calls or [] %}{{ '\\nCall: ' + call.function | tojson }}{% endfor %}
    {%- if message.role == 'assistant' %}{{ eos_token }}{% endif %}
    {{- '\\n\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ 'Assistant:' }}{% endif %}"""


def _from_pretrained(loader: Any, what: str, config: Config) -> Any:
    source = {"revision": config.model_revision, "trust_remote_code": config.trust_remote_code}
    load = partial(loader.from_pretrained, loadable(config.model), **source)
    try:
        # A hub that does not answer at all may mean that this machine is offline, and the user should hear that now.
        return retrying(load, config.model, passes=has_passing_status)
    except Exception as error:  # Damaged files surface as many kinds of error.
        if "trust_remote_code" in str(error):
            advice = "Read it, and add --trust_remote_code if you trust it."
            raise InputError(f"{config.model} comes with Python code of its own. {advice}") from error
        advice = "Give a folder that holds a model, or an id on the Hugging Face hub (a gated one needs HF_TOKEN)."
        raise InputError(f"Cannot load the {what} of {config.model}: {first_line(error)}\n{advice}") from error


def load_model_config(config: Config) -> Any:
    if os.path.exists(os.path.join(loadable(config.model), "adapter_config.json")):
        raise InputError(f"{config.model} is an adapter. To train it further, give it as --adapter.")
    is_local_path = config.model.startswith(("/", "."))
    if is_local_path and not os.path.isfile(os.path.join(config.model, "config.json")):
        raise InputError(f"There is no config.json in {config.model}. Give a folder that holds a model.")
    model_config = _from_pretrained(AutoConfig, "config", config)
    scale_rope(model_config, config.rope_scaling)
    return model_config


def hub_commit(config: Config) -> str | None:
    """The commit of a model from the hub. Its config must be in the cache, as after `load_model_config`."""
    if os.path.isdir(loadable(config.model)):
        return None
    cached = try_to_load_from_cache(config.model, "config.json", revision=config.model_revision)
    if not isinstance(cached, str):
        return config.model_revision
    # The cache keeps the file as snapshots/COMMIT/config.json.
    return Path(cached).parent.name


def load_tokenizer(
    config: Config, trained_template: Any = None, own_folder: str | None = None
) -> tuple[Any, list[str]]:
    """The tokenizer with the run's chat template, and what the user should know about it.

    `own_folder` is an adapter's. Its tokenizer is used if it has other special tokens than the model's.
    The tokenizer gets the attribute `new_token_ids`: those that the model's own lacks.
    """
    base = _from_pretrained(AutoTokenizer, "tokenizer", config)
    tokenizer = base
    if config.adapter and has_tokenizer(adapter_folder(config.adapter)):
        own_folder = adapter_folder(config.adapter)
    if own_folder:
        own = _from_pretrained(AutoTokenizer, "tokenizer", config.replace(model=own_folder, model_revision=None))
        trained_template = trained_template or own.chat_template
        if (own.get_added_vocab(), own.special_tokens_map) != (base.get_added_vocab(), base.special_tokens_map):
            tokenizer = own
    if not _has_working_backend(tokenizer):
        raise InputError(
            f"{config.model} has no tokenizer.json, which rayft needs to find the answers among the tokens."
        )
    base_ids = set(base.added_tokens_decoder)
    base_size = len(base)
    _add_tokens(tokenizer, config)
    tokenizer.new_token_ids = sorted(
        index for index in tokenizer.added_tokens_decoder.keys() - base_ids if index >= base_size
    )
    notes = []
    if config.chat_template:
        tokenizer.chat_template = _read_template(config.chat_template)
    elif trained_template:
        tokenizer.chat_template = trained_template
    elif not tokenizer.chat_template:
        tokenizer.chat_template = _processor_template(config)
    if not tokenizer.chat_template and not config.chat_template:
        if tokenizer.eos_token is None:
            raise InputError(f"{config.model} has neither a chat template nor an end token. Give --chat_template.")
        prefix = "{{- bos_token }}" if _bos_ids(tokenizer) else ""
        tokenizer.chat_template = prefix + PLAIN_TEMPLATE
        example = f"User: ...\\n\\nAssistant: ...{tokenizer.eos_token}"
        notes.append(f'The model has no chat template, so chats get a plain one, saved with it: "{example}".')
    return tokenizer, notes


def _add_tokens(tokenizer: Any, config: Config) -> None:
    if not config.changes_tokenizer:
        return
    if config.adapter and config.eos_token not in tokenizer.get_vocab():
        raise InputError(
            f"An adapter keeps its vocabulary, which lacks the eos_token {config.eos_token}. Give another."
        )
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in config.new_tokens])
    special = [AddedToken(text, normalized=False, special=True) for text in config.new_special_tokens]
    tokenizer.add_tokens(special, special_tokens=True)
    if config.eos_token:
        tokenizer.add_special_tokens({"eos_token": config.eos_token})
    # A result otherwise gets the base's files as they are.
    tokenizer.was_changed = True


def read_model_json(config: Config, name: str) -> dict[str, Any]:
    """One of the model's optional files. The result is empty if the model has none of that name."""
    try:
        path = cached_file(loadable(config.model), name, revision=config.model_revision)
    except OSError:
        return {}
    try:
        content = json.loads(Path(path).read_bytes()) if path else {}
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {name} of {config.model}: {first_line(error)}. Repair or remove it.") from None
    return content if isinstance(content, dict) else {}


def _processor_template(config: Config) -> Any:
    """Multimodal models may keep their template in a file that only their processor reads."""
    for name in ("chat_template.json", "processor_config.json"):
        template = read_model_json(config, name).get("chat_template")
        if isinstance(template, list):
            return {entry["name"]: entry["template"] for entry in template}
        if template:
            return template
    return None


def load_stop_ids(config: Config, model_config: Any) -> list[int]:
    """The ids at which `generate` stops for the base model."""
    stop_ids = read_model_json(config, "generation_config.json").get("eos_token_id")
    for part in (model_config, model_config.get_text_config()):
        if stop_ids is None:
            stop_ids = getattr(part, "eos_token_id", None)
    return [stop_ids] if isinstance(stop_ids, int) else list(stop_ids or [])


def _has_working_backend(tokenizer: Any) -> bool:
    """If the tokenizer's files are missing, transformers may build one with an empty vocabulary."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        return False
    return bool(tokenizer("text", add_special_tokens=False).input_ids)


def _read_template(path: str) -> str:
    try:
        return Path(path).expanduser().read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"chat_template must be a Jinja file in UTF-8: {first_line(error)}") from error


def _bos_ids(tokenizer: Any) -> list[int]:
    """The id of the BOS token if the tokenizer puts it before a text, or else nothing."""
    first_ids = tokenizer("text").input_ids[:1]
    return first_ids if first_ids == [tokenizer.bos_token_id] else []


def _sanitized_tokens(tokenizer: Any) -> list[str]:
    """The special tokens that this tokenizer would encode as plain text if a message held them."""
    if not getattr(tokenizer, "sanitize_control_tokens", False):
        return []
    return [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]


def make_tokenizer_spec(
    tokenizer: Any, model_config: Any, date: datetime, stop_ids: Collection[int] = ()
) -> TokenizerSpec:
    added = tokenizer.added_tokens_decoder
    templates = tokenizer.chat_template
    if not isinstance(templates, dict):
        templates = {"default": templates}
    if "default" not in templates:
        raise InputError(
            f"The model has the chat templates {', '.join(templates)} but no default. Give --chat_template."
        )
    return TokenizerSpec(
        # A tokenizer class may override parts of tokenizer.json, so the file itself is not enough.
        tokenizer_json=tokenizer.backend_tokenizer.to_str(),
        templates=templates,
        variables=dict(tokenizer.special_tokens_map),
        begin_ids=_bos_ids(tokenizer),
        end_ids=[] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id],
        declared_stops=[added[stop].content for stop in (*stop_ids, tokenizer.eos_token_id) if stop in added],
        sanitized=_sanitized_tokens(tokenizer),
        embedding_rows=model_config.get_text_config().vocab_size,
        date=date,
    )
