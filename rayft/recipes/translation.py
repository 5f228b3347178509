"""Applies a tool's table to a recipe and flags. It reports all of their problems at once."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from typing import Any

import yaml

from rayft.config import PER_DEVICE, Config
from rayft.config.objectives import OBJECTIVES
from rayft.errors import InputError
from rayft.recipes.files import read_recipe
from rayft.recipes.own import RAYFT
from rayft.recipes.recognition import TOOLS, describe_unknown_key, recognize, signed_by
from rayft.recipes.rules import Draft, Rule, Settings, Tool, as_mapping, to

# A flag for the first replaces the recipe's value of the others, which says the same thing in another way.
_REPLACES = {
    "per_device_train_batch_size": ("global_batch_size",),
    "gradient_accumulation_steps": ("global_batch_size",),
    "global_batch_size": PER_DEVICE,
    "num_train_epochs": ("max_steps",),
}
# rayft's own recipes have always kept both.
_REPLACES_IN_OTHER_TOOLS = {
    "warmup_ratio": ("warmup_steps",),
    "val_dataset": ("split_dataset_ratio",),
    "split_dataset_ratio": ("val_dataset",),
    "model": ("model_revision",),
    "strategy": ("offload",),
}


@dataclass(frozen=True, kw_only=True)
class Translation:
    config: Config
    # Such as "rayft" or "Axolotl".
    tool: str
    # What was assumed, what works differently, and what has no effect.
    notes: list[str]

    @property
    def recipe(self) -> str:
        """What `rayft convert` prints."""
        return as_recipe(self.config)


def as_recipe(config: Config) -> str:
    """The settings that were given, in rayft's own words."""
    settings = config.model_dump(exclude_unset=True, exclude_none=True)
    return yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)


def translate(path: str | None, flags: Settings, tool_name: str | None, notes: list[str]) -> Translation:
    """`notes` gets its lines also if this raises `InputError`."""
    if tool_name and tool_name not in TOOLS:
        raise InputError(f"--from takes one of {', '.join(TOOLS)} (got {tool_name!r}).")
    stored = read_recipe(path) if path else {}
    recipe = {key: value for key, value in stored.items() if value is not None}
    # Flags do not change what a recipe means.
    keys = recipe or flags
    tool = TOOLS[tool_name] if tool_name else recognize(keys, is_recipe=bool(recipe))
    signed = signed_by(keys)
    if tool is not RAYFT:
        notes.append(f"These settings are read as {tool.title}'s, with its defaults.")
    elif signed and not tool_name:
        notes.append(f"rayft's own defaults apply. For those of {TOOLS[signed].title}, add --from {signed}.")

    empty_keys = frozenset(stored.keys() - recipe.keys())
    translator = _Translator(tool, recipe | flags, empty_keys, recipe_name=os.path.basename(path or ""))
    settings = translator.settings_of(recipe, flags)
    notes += translator.notes()
    problems = translator.problems
    try:
        config = Config(**settings)
    except InputError as error:
        problems += str(error).splitlines()
    if problems:
        raise InputError("\n".join(dict.fromkeys(problems)))
    return Translation(config=config, tool=tool.title, notes=notes)


class _Translator:
    def __init__(self, tool: Tool, given: Settings, empty_keys: frozenset[str], recipe_name: str) -> None:
        self._tool = tool
        self._of_flags = Draft(given=given, empty_keys=empty_keys)
        self._of_recipe = Draft(given=given, empty_keys=empty_keys)
        self._of_both = Draft(given=given, empty_keys=empty_keys, recipe_name=recipe_name)
        self.problems: list[str] = []

    def settings_of(self, recipe: Settings, flags: Settings) -> Settings:
        objective = self._find_objective(recipe, flags)
        for draft in (self._of_flags, self._of_recipe, self._of_both):
            draft.objective = objective
        overrides = self._apply(flags, self._of_flags, is_flag=True, replaced={})
        # Under rayft's own keys a replaced one may still set more, as zero2_offload does.
        kept = {key: value for key, value in recipe.items() if key not in flags or self._tool is RAYFT}
        # Keys that describe the data still hold beside --columns.
        replaced = {name: value for name, value in overrides.items() if name != "columns" or self._tool is RAYFT}
        settings = self._apply(kept, self._of_recipe, is_flag=False, replaced=replaced)
        if "columns" in overrides:
            overrides["columns"] = self._columns_with_flag(overrides["columns"], recipe, settings)
        replaces = _REPLACES if self._tool is RAYFT else _REPLACES | _REPLACES_IN_OTHER_TOOLS
        for name in overrides.keys() & replaces.keys():
            for other in replaces[name]:
                settings.pop(other, None)
        settings |= overrides
        if self._tool.objective_of and objective and (objective != "sft" or "objective" in settings):
            settings["objective"] = objective
        if "num_workers" not in settings:
            settings |= self._from_launcher_variables()
        if self._tool.finish:
            self._add_defaults(settings)
        return settings

    def notes(self) -> list[str]:
        drafts = (self._of_recipe, self._of_flags, self._of_both)
        return list(dict.fromkeys(note for draft in drafts for note in draft.all_notes()))

    def _columns_with_flag(self, flag: Any, recipe: Settings, settings: Settings) -> Any:
        """The flag replaces the recipe's own `columns`, and adds to another tool's description of the data."""
        try:
            of_flag = as_mapping("columns", flag)
            of_key = as_mapping("columns", recipe.get("columns", {}))
            described = {} if self._tool is RAYFT else as_mapping("columns", settings.get("columns", {}))
        except InputError:
            # `Config` reports a wrong flag. A wrong key is replaced.
            return flag
        taken = [purpose for purpose in of_flag.values() if purpose != "ignore"]
        columns = {name: purpose for name, purpose in described.items() if purpose not in taken} | of_flag
        lost = {name: purpose for name, purpose in (described | of_key).items() if name not in columns}
        if lost:
            entries = json.dumps(lost, ensure_ascii=False, default=str)
            self._of_both.notes.append(f"--columns replaces the recipe's {entries}. If that still holds, add it.")
        return columns if described else flag

    def _find_objective(self, recipe: Settings, flags: Settings) -> str | None:
        """It comes first, since the meaning of other keys depends on it."""
        tool = self._tool
        keys = flags if flags.keys() & {"objective", tool.objective_key} else recipe
        named = keys.get("objective")
        if not tool.objective_of or (named and tool.objective_key not in keys):
            return str(named) if str(named) in OBJECTIVES else None
        try:
            found = tool.objective_of(self._of_both)
        except InputError as error:
            self.problems.append(str(error))
            return None
        if named and named != found:
            self.problems.append(f"{tool.objective_key} and objective both set objective. Keep one.")
        return found

    def _apply(self, keys: Settings, draft: Draft, is_flag: bool, replaced: Settings) -> Settings:
        draft.beside = keys
        for key, value in keys.items():
            rule = self._rule_for(key, is_flag)
            if rule and value is None:
                # From Python, this takes a key out of the recipe.
                if key in Config.model_fields:
                    draft.set(key, **{key: Config.model_fields[key].default})
                continue
            if not rule:
                self.problems.append(describe_unknown_key(key, self._tool))
                continue
            is_replaced = rule.setting in replaced
            if is_replaced and self._tool is not RAYFT:
                continue
            try:
                rule.apply(key, value, draft)
            except InputError as error:
                if not is_replaced:
                    self.problems += str(error).splitlines()
        return draft.fallbacks | draft.settings

    def _rule_for(self, key: str, is_flag: bool) -> Rule | None:
        """A tool's pattern does not take one of rayft's own settings, which every recipe may have."""
        own_rule = RAYFT.rule_for(key) or (to(key) if key in Config.model_fields else None)
        if is_flag and key in self._tool.own_flags:
            return own_rule
        return self._tool.rules.get(key) or own_rule or self._tool.rule_for(key)

    def _from_launcher_variables(self) -> Settings:
        """ms-swift and LLaMA-Factory take the number of workers from the environment."""
        per_node = os.environ.get("NPROC_PER_NODE", "")
        if not per_node.isdecimal():
            return {}
        nodes = os.environ.get("NNODES", "")
        num_workers = int(per_node) * (int(nodes) if nodes.isdecimal() else 1)
        self._of_both.notes.append(f"num_workers is {num_workers}, from NPROC_PER_NODE.")
        return {"num_workers": num_workers}

    def _add_defaults(self, settings: Settings) -> None:
        assert self._tool.finish
        given = set(settings)
        defaults = self._tool.defaults | self._tool.objective_defaults.get(self._of_both.objective or "", {})
        if "adapter" in settings:
            defaults["train_type"] = "lora"
        for name in given & _REPLACES.keys():
            for other in _REPLACES[name]:
                defaults.pop(other, None)
        if "max_steps" in given and str(settings["max_steps"]) != "-1":
            defaults.pop("num_train_epochs", None)
        settings.update(defaults | settings)
        try:
            self._tool.finish(settings, self._of_both)
        except InputError as error:
            self.problems.append(str(error))
        except (ValueError, OverflowError):
            self.problems.append("A size or a rank is not a finite number.")
        # `finish` also translates keys that depend on others. Those are no defaults.
        given |= self._of_both.given_as.keys()
        added = [f"{name} {json.dumps(value)}" for name, value in settings.items() if name not in given]
        if added:
            self._of_both.notes.append(f"From {self._tool.title}'s defaults: {', '.join(added)}.")
