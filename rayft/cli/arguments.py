"""Turns a command line into a `Config`, and `Config` into help."""

from __future__ import annotations

import math
import os
import textwrap
from contextlib import suppress
from typing import Any, Literal, get_args, get_origin

from rayft.config import PER_DEVICE, Config
from rayft.config.aliases import ALIASES, TRANSLATED, WITHOUT_EFFECT
from rayft.config.recipe import read_recipe
from rayft.config.settings import check_name
from rayft.config.translation import note, translate
from rayft.errors import InputError


def split_flags(words: list[str]) -> tuple[list[str], dict[str, list[str]]]:
    """The words before the first flag, and the words after each flag. Of a repeated flag, the last counts."""
    leading: list[str] = []
    flags: dict[str, list[str]] = {}
    values = leading
    for word in words:
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            name = name.replace("-", "_")
            # A repeated --dataset adds to the list: dropping a data set in silence would be worse.
            earlier = flags.get(name, []) if _takes_list(name) else []
            values = flags[name] = earlier + ([value] if equals else [])
        else:
            values.append(word)
    return leading, flags


def take_options(flags: dict[str, list[str]], kinds: dict[str, type]) -> dict[str, Any]:
    """Removes a command's own flags from `flags`, and returns their values."""
    options: dict[str, Any] = {}
    for name, kind in kinds.items():
        values = flags.pop(name, None)
        if kind is bool and values not in (None, [], ["true"], ["false"]):
            raise InputError(f"--{name} takes true, false or nothing. A recipe or a folder goes before the flags.")
        if kind is not bool and values is not None and len(values) != 1:
            raise InputError(f"--{name} takes one value.")
        options[name] = values in ([], ["true"]) if kind is bool else values and _convert(name, kind, values[0])
    return options


def _convert(name: str, kind: type, text: str) -> Any:
    with suppress(ValueError):
        if kind is str or (kind is int) <= kind(text) < math.inf:
            return kind(text)
    raise InputError(f"--{name} takes a {'whole number above 0' if kind is int else 'number from 0'} (got {text!r}).")


def build_config(leading: list[str], flags: dict[str, list[str]]) -> Config:
    if leading and os.path.isdir(leading[0]):
        raise InputError(
            f"{leading[0]} is a folder, and not a recipe. For a model or a run, give --model {leading[0]}."
        )
    if len(leading) > 1:
        raise InputError(f"Expected at most one recipe before the flags, and got: {' '.join(leading)}")
    settings = translate(read_recipe(leading[0])) if leading else {}
    overrides = translate({name: _flag_value(name, values) for name, values in flags.items()})
    if (per_node := os.environ.get("NPROC_PER_NODE", "")).isdecimal() and "num_workers" not in settings | overrides:
        nodes = os.environ.get("NNODES", "")
        settings["num_workers"] = int(per_node) * (int(nodes) if nodes.isdecimal() else 1)
        note(f"num_workers is {settings['num_workers']}, from NPROC_PER_NODE.")
    if overrides.keys() & set(PER_DEVICE):
        settings.pop("global_batch_size", None)
    if "global_batch_size" in overrides:
        settings |= dict.fromkeys(PER_DEVICE)
    if "num_train_epochs" in overrides:
        settings.pop("max_steps", None)
    return Config(**settings | overrides)


def _takes_list(name: str) -> bool:
    name = ALIASES.get(name, name)
    return name in Config.model_fields and get_origin(Config.model_fields[name].annotation) is list


def _flag_value(name: str, values: list[str]) -> Any:
    if name in WITHOUT_EFFECT:
        return values
    if name not in TRANSLATED:
        check_name(ALIASES.get(name, name))
    if not values:
        field = Config.model_fields.get(ALIASES.get(name, name))
        if name in ("bf16", "fp16") or (field and field.annotation in (bool, bool | None)):
            return True
        raise InputError(f"--{name} needs a value.")
    if _takes_list(name):
        return values
    if len(values) > 1:
        raise InputError(f"--{name} takes one value, and got {len(values)}. Quote spaces; a recipe goes first.")
    return values[0]


def _choices(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for part in get_args(annotation) for choice in _choices(part)]


def describe_setting(name: str) -> str:
    field = Config.model_fields[name]
    text = field.description or ""
    if choices := _choices(field.annotation):
        text = f"{' | '.join(choices)}: {text}"
    if field.is_required():
        return f"{text} (required)"
    if field.default in (None, [], {}):
        return text
    default = " ".join(field.default) if isinstance(field.default, list) else str(field.default).lower()
    return f"{text} (default: {default})"


def settings_help() -> str:
    return "\n".join(
        textwrap.fill(describe_setting(name), 118, initial_indent=f"  --{name:<29}", subsequent_indent=" " * 33)
        for name in Config.model_fields
    )
