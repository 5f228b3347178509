"""Changes the copies of the base model's files, only where training changed something."""

from __future__ import annotations

import json
import shutil
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, GenerationConfig

from rayft.config.rope_scaling import as_in_transformers_4
from rayft.data.images.processor import with_pixel_limits
from rayft.model.base_files import CONFIG_FILE, GENERATION_FILE, read_json, replace_json, update_json

ChatTemplate = str | dict[str, str]

_TOKENIZER_CONFIG = "tokenizer_config.json"
_TEMPLATE_FILE = "chat_template.jinja"
_NAMED_TEMPLATES = "additional_chat_templates"
# Where processors kept their template before there was a Jinja file.
_PROCESSOR_TEMPLATE_FILES = ("chat_template.json", "processor_config.json")
# transformers 4 wrote the first, and reads the second only since 4.56.
_DTYPE_KEYS = ("torch_dtype", "dtype")


def update_config(folder: Path, model_config: Any, dtype: torch.dtype) -> None:
    """`model_config` is that of the model in memory."""
    path = folder / CONFIG_FILE
    dtype_name = str(dtype).removeprefix("torch.")
    settings = _as_unquantized(read_json(path), dtype_name)
    if not any(settings.get(key) for key in _DTYPE_KEYS) and dtype != torch.float32:
        settings["torch_dtype"] = dtype_name
    # It names the base's file of weights.
    settings.pop("transformers_weights", None)
    if not _ties_embeddings(model_config) and _ties_embeddings(type(model_config).from_pretrained(folder)):
        settings["tie_word_embeddings"] = False
        _text_settings(settings, model_config)["tie_word_embeddings"] = False
    replace_json(path, settings)


def update_sizes(folder: Path, model_config: Any, has_scaled_rope: bool) -> None:
    """The size of the vocabulary, and that of the context."""
    path = folder / CONFIG_FILE
    settings = read_json(path)
    text_config = model_config.get_text_config()
    text_settings = _text_settings(settings, model_config)
    stored_config = type(model_config).from_pretrained(folder).get_text_config()
    if stored_config.vocab_size != text_config.vocab_size:
        text_settings["vocab_size"] = text_config.vocab_size
    if has_scaled_rope:
        text_settings["max_position_embeddings"] = text_config.max_position_embeddings
        if "rope_parameters" in text_settings:
            text_settings["rope_parameters"] = text_config.rope_parameters
            text_settings.pop("rope_scaling", None)
        else:
            text_settings["rope_scaling"] = as_in_transformers_4(text_config)
    replace_json(path, settings)


def _text_settings(settings: dict[str, Any], model_config: Any) -> dict[str, Any]:
    """The part of config.json that holds the text config. For a text model, that is all of it."""
    for name in model_config.sub_configs:
        if name in settings and getattr(model_config, name) is model_config.get_text_config():
            return settings[name]
    return settings


def _as_unquantized(settings: dict[str, Any], dtype_name: str) -> dict[str, Any]:
    """A copy for weights that all have this dtype. The configs of a model's parts are changed too."""
    changed: dict[str, Any] = {}
    for key, value in settings.items():
        if key == "quantization_config":
            continue
        if key in _DTYPE_KEYS and isinstance(value, str):
            changed[key] = dtype_name
        elif isinstance(value, dict) and (key.endswith("config") or "model_type" in value):
            changed[key] = _as_unquantized(value, dtype_name)
        else:
            changed[key] = value
    return changed


def _ties_embeddings(model_config: Any) -> bool:
    parts = (model_config, model_config.get_text_config())
    return any(getattr(part, "tie_word_embeddings", False) for part in parts)


def with_stop_ids(generation: Any, stop_ids: list[int]) -> list[int] | None:
    """`stop_ids`, and then the other tokens at which these generation settings stop."""
    known = generation.eos_token_id
    if isinstance(known, int):
        known = [known]
    elif known is None:
        known = []
    return list(dict.fromkeys([*stop_ids, *known])) or None


def update_generation_config(folder: Path, generation: Any, stop_ids: list[int]) -> None:
    """`generation` holds the settings of the model in memory, which may be those of an adapter's folder."""
    path = folder / GENERATION_FILE
    stored = GenerationConfig.from_pretrained(folder) if path.exists() else GenerationConfig()
    stored_values = _public_settings(stored)
    changes = {key: value for key, value in _public_settings(generation).items() if stored_values.get(key) != value}
    changes.pop("eos_token_id", None)
    all_stop_ids = with_stop_ids(generation, stop_ids) or []
    if set(all_stop_ids) != set(with_stop_ids(stored, []) or []):
        changes["eos_token_id"] = all_stop_ids
    if changes or not path.exists():
        # With this mark, transformers may rebuild the settings from config.json.
        update_json(path, changes | {"_from_model_config": False})


def _public_settings(generation: Any) -> dict[str, Any]:
    settings = json.loads(generation.to_json_string())
    settings.pop("transformers_version", None)
    return {key: value for key, value in settings.items() if not key.startswith("_")}


def read_chat_template(folder: Path) -> ChatTemplate | None:
    """The tokenizer's template, or else the processor's."""
    return _tokenizer_template(folder) or _processor_template(folder)


def _tokenizer_template(folder: Path) -> ChatTemplate | None:
    templates = {path.stem: path.read_text("utf-8") for path in folder.glob(f"{_NAMED_TEMPLATES}/*.jinja")}
    if (folder / _TEMPLATE_FILE).is_file():
        templates["default"] = (folder / _TEMPLATE_FILE).read_text("utf-8")
    if templates:
        return templates["default"] if list(templates) == ["default"] else templates
    stored = read_json(folder / _TOKENIZER_CONFIG).get("chat_template")
    if isinstance(stored, list):
        return {entry["name"]: entry["template"] for entry in stored}
    return stored


def _processor_template(folder: Path) -> ChatTemplate | None:
    templates = (read_json(folder / name).get("chat_template") for name in _PROCESSOR_TEMPLATE_FILES)
    return next(filter(None, templates), None)


def update_chat_template(folder: Path, template: ChatTemplate | None) -> None:
    """A new template replaces the old one in every file that has it, since each tool reads another file."""
    if not template or template == _tokenizer_template(folder):
        return
    by_name = template if isinstance(template, dict) else {"default": template}
    shutil.rmtree(folder / _NAMED_TEMPLATES, ignore_errors=True)
    if read_json(folder / _TOKENIZER_CONFIG).get("chat_template") and not (folder / _TEMPLATE_FILE).exists():
        _write_template_in_tokenizer_config(folder, template)
    else:
        _write_template_files(folder, by_name)
        if read_json(folder / _TOKENIZER_CONFIG).get("chat_template"):
            _write_template_in_tokenizer_config(folder, template)
    for name in _PROCESSOR_TEMPLATE_FILES:
        if read_json(folder / name).get("chat_template"):
            update_json(folder / name, {"chat_template": by_name["default"]})


def _write_template_files(folder: Path, by_name: dict[str, str]) -> None:
    for name, text in by_name.items():
        path = folder / _TEMPLATE_FILE if name == "default" else folder / _NAMED_TEMPLATES / f"{Path(name).name}.jinja"
        path.parent.mkdir(exist_ok=True)
        path.write_text(text, "utf-8")


def _write_template_in_tokenizer_config(folder: Path, template: ChatTemplate) -> None:
    stored: Any = template
    if isinstance(template, dict):
        stored = [{"name": name, "template": text} for name, text in template.items()]
    update_json(folder / _TOKENIZER_CONFIG, {"chat_template": stored})


def update_processor(folder: Path, settings: dict[str, Any]) -> None:
    """The image processor's settings are in the processor's file, or in an older one of their own."""
    if not settings:
        return
    path = folder / "processor_config.json"
    stored = read_json(path)
    changes = {name: value for name, value in settings.items() if name in stored}
    if isinstance(stored.get("image_processor"), dict):
        changes["image_processor"] = _with_settings(stored["image_processor"], settings)
    update_json(path, changes)
    own_path = folder / "preprocessor_config.json"
    if own_path.exists():
        update_json(own_path, _with_settings(read_json(own_path), settings))


def _with_settings(stored: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    has_pixel_limits = {"merge_size", "min_pixels"} & stored.keys()
    return stored | (with_pixel_limits(settings) if has_pixel_limits else settings)


def complete_tokenizer(folder: Path, tokenizer: Any) -> None:
    """Makes sure that `tokenizer` loads from the folder."""
    if not any((folder / name).exists() for name in ["tokenizer.json", *tokenizer.vocab_files_names.values()]):
        # This node has only the base's weights, and the tokenizer came from the driver.
        tokenizer.save_pretrained(folder)
    elif not (folder / CONFIG_FILE).exists():
        _name_tokenizer_class(folder, tokenizer)


def update_tokens(folder: Path, tokenizer: Any) -> None:
    """Writes the tokens that the settings have added, and their eos_token, into every file that lists such tokens."""
    if not getattr(tokenizer, "was_changed", False):
        return
    added = json.loads(tokenizer.backend_tokenizer.to_str())["added_tokens"]
    if (folder / "tokenizer.json").exists():
        update_json(folder / "tokenizer.json", {"added_tokens": added})
    else:
        tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
    by_id = {str(token["id"]): {name: token[name] for name in token if name != "id"} for token in added}
    update_json(folder / _TOKENIZER_CONFIG, {"added_tokens_decoder": by_id, "eos_token": tokenizer.eos_token})
    if (folder / "special_tokens_map.json").exists():
        update_json(folder / "special_tokens_map.json", {"eos_token": tokenizer.eos_token})
    if (folder / "added_tokens.json").exists():
        update_json(folder / "added_tokens.json", {token["content"]: token["id"] for token in added})


def _name_tokenizer_class(folder: Path, tokenizer: Any) -> None:
    """transformers may take the class from config.json, which an adapter does not have."""
    settings = read_json(folder / _TOKENIZER_CONFIG)
    stored_name = settings.get("tokenizer_class")
    # Both major versions of transformers know the generic class by its old name.
    name = type(tokenizer).__name__.replace("TokenizersBackend", "PreTrainedTokenizerFast")
    if "auto_map" in settings or stored_name in (name, f"{name}Fast"):
        return
    if not stored_name or not _loads_the_same(folder, tokenizer):
        update_json(folder / _TOKENIZER_CONFIG, {"tokenizer_class": name})


def _loads_the_same(folder: Path, tokenizer: Any) -> bool:
    """A tokenizer class may override parts of tokenizer.json, so another class may give other ids."""
    try:
        loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception:  # A class that does not fit the files fails in many ways.
        return False
    text = "Text  with 12345 digits,\n\n\ttabs and ünïcode: 你好! It's done. "
    return loaded(text).input_ids == tokenizer(text).input_ids and loaded.eos_token == tokenizer.eos_token
