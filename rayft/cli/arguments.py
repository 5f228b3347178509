"""Turns a command line into a command, its options, and its `Config` or folders."""

from __future__ import annotations

import logging
import os
from dataclasses import dataclass, field
from typing import Any

from rayft.cli.commands import COMMANDS, Command, one_value
from rayft.cli.parser import parse_flags, usage_hint
from rayft.cli.settings import is_boolean, takes_list
from rayft.config import Config
from rayft.config.aliases import ALIASES, TRANSLATED, WITHOUT_EFFECT
from rayft.config.grid import GridPoint, expand_grid
from rayft.errors import InputError
from rayft.recipes import translate

logger = logging.getLogger(__name__)

Flags = dict[str, list[str]]


@dataclass(frozen=True, kw_only=True)
class Invocation:
    """A valid command line. It has either `config` or `folders`."""

    command: str
    options: dict[str, Any]
    config: Config | None = None
    folders: list[str] = field(default_factory=list)


def parse_arguments(words: list[str]) -> Invocation:
    if not words:
        raise InputError(f"No command given. Choose from: {', '.join(COMMANDS)}.")
    name = words[0]
    positionals, flags = parse_flags(name, words[1:])
    command = COMMANDS[name]
    options = _pop_options(command, flags)
    if not command.takes_settings:
        if not _is_complete(command, positionals, options):
            raise InputError(usage_hint(name))
        return Invocation(command=name, options=options, folders=positionals)

    for option in command.options:
        if option.required and not options[option.name]:
            raise InputError(f"{name} needs --{option.name}. {usage_hint(name)}")
    recipe = _recipe(positionals, flags)
    settings = {name: _setting_value(name, values) for name, values in flags.items()}
    if name == "sweep":
        points = _grid_points(recipe, settings, options.pop("grid"), options.pop("from"))
        return Invocation(command=name, options=options | {"points": points}, config=points[0].config)

    config = _translate(recipe, settings, options.pop("from"), shown=set())
    has_validation_flag = "val_dataset" in flags or "split_dataset_ratio" in flags
    if name in ("eval", "predict") and "dataset" in flags and not has_validation_flag:
        # The user means the data on the command line, and not the recipe's validation data.
        config = config.replace(val_dataset=[], split_dataset_ratio=0.0)
    return Invocation(command=name, options=options, config=config)


def _pop_options(command: Command, flags: Flags) -> dict[str, Any]:
    """Removes the command's own flags, so that only settings are left, and returns their values."""
    options = {}
    for option in command.options:
        values = flags.pop(option.name, None)
        if option.alias in flags:
            values = flags.pop(option.alias)
        options[option.name] = option.default if values is None else option.convert(option.name, values)
    return options


def _is_complete(command: Command, folders: list[str], options: dict[str, Any]) -> bool:
    if not folders:
        return False
    if len(folders) > 1 and not command.takes_many_folders:
        return False
    return all(options[option.name] for option in command.options if option.required)


def _recipe(positionals: list[str], flags: Flags) -> str | None:
    if "config" in flags:
        # As TRL takes its recipe.
        positionals = [*positionals, one_value("config", flags.pop("config"))]
    if positionals and os.path.isdir(positionals[0]):
        folder = positionals[0]
        raise InputError(f"{folder} is a folder, and not a recipe. For a model or a run, give --model {folder}.")
    if len(positionals) > 1:
        raise InputError(f"Expected at most one recipe before the flags, and got: {' '.join(positionals)}")
    return positionals[0] if positionals else None


def _translate(recipe: str | None, settings: dict[str, Any], tool: str | None, shown: set[str]) -> Config:
    """It shows the notes that are not yet in `shown`."""
    notes: list[str] = []
    try:
        return translate(recipe, settings, tool, notes).config
    finally:
        for note in notes:
            if note not in shown:
                logger.info("%s", note)
        shown.update(notes)


def _grid_points(recipe: str | None, settings: dict[str, Any], grid: Flags, tool: str | None) -> list[GridPoint]:
    """A point's values are flags, so another tool's defaults follow them as they would in a single run."""
    values = {name: [text.split("+") if takes_list(name) else text for text in texts] for name, texts in grid.items()}
    shown: set[str] = set()
    return expand_grid(values, lambda point: _translate(recipe, settings | point, tool, shown))


def _setting_value(name: str, values: list[str]) -> Any:
    """The value as a recipe would hold it. `Config` converts the text."""
    if name in WITHOUT_EFFECT or name not in (*Config.model_fields, *ALIASES, *TRANSLATED):
        if not values:
            return True
        return values[0] if len(values) == 1 else values
    if not values and is_boolean(name):
        return True
    if values and takes_list(name):
        return values
    if name == "loss_type" and len(values) > 1:
        # TRL and ms-swift add several losses.
        return values
    return one_value(name, values)
