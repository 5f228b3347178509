"""What a tool's table is made of. Each key has a rule: it is translated, noted, or refused with the reason."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from rayft.errors import InputError
from rayft.recipes.files import load_json

Settings = dict[str, Any]

_TRUE = ("true", "yes", "on", "1")
_FALSE = ("false", "no", "off", "0")
_OFF = (*_FALSE, "none", "null", "", "0.0", "[]", "{}")


@dataclass(kw_only=True)
class Draft:
    """The settings that a recipe's or a command line's keys have given so far."""

    # The keys of both, for a rule that depends on another key.
    given: Settings
    # None if the tool's is refused or cannot be told.
    objective: str | None = "sft"
    # The name of the recipe's file, if there is one.
    recipe_name: str = ""
    # Only those of the recipe, or of the flags, that this draft is for.
    beside: Settings = field(default_factory=dict)
    # Those that the recipe has without a value.
    empty_keys: frozenset[str] = frozenset()
    settings: Settings = field(default_factory=dict)
    # They count only where `settings` has no value.
    fallbacks: Settings = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    # The keys without effect, by reason.
    unused: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    # For each setting, the key that gave it.
    given_as: dict[str, str] = field(default_factory=dict)

    def set(self, key: str, **settings: Any) -> None:
        for name, value in settings.items():
            if str(self.settings.setdefault(name, value)).lower() != str(value).lower():
                raise InputError(f"{self.given_as[name]} and {key} both set {name}. Keep one.")
            self.given_as[name] = key

    def extend(self, key: str, name: str, values: list[Any]) -> None:
        earlier = as_list(self.settings.get(name, []))
        for given_as, items in ((self.given_as.get(name), earlier), (key, values)):
            if any(isinstance(item, dict | list | set | tuple) for item in items):
                raise InputError(f"{given_as} takes a list of names.")
        self.settings[name] = list(dict.fromkeys([*earlier, *values]))
        self.given_as[name] = key

    def is_on(self, key: str) -> bool:
        return is_on(self.given.get(key))

    def differs(self, key: str, how: str) -> None:
        self.notes.append(f"{key} works differently: {how}.")

    def all_notes(self) -> list[str]:
        unused = [
            f"{', '.join(keys)} {'has' if len(keys) == 1 else 'have'} no effect: {reason}."
            for reason, keys in self.unused.items()
        ]
        return self.notes + unused


@dataclass(frozen=True)
class Rule:
    """`apply` takes the key, its value and the draft. It raises `InputError` for a value that rayft cannot follow."""

    apply: Callable[[str, Any, Draft], None]
    # A flag for this setting replaces the key.
    setting: str | None = None


@dataclass(frozen=True, kw_only=True)
class Tool:
    title: str
    # A key may be a pattern, such as galore_*.
    rules: dict[str, Rule]
    # The key that names the model.
    model_key: str
    # The tool's defaults, as rayft's settings, where they change the result.
    defaults: Settings = field(default_factory=dict)
    # Finds rayft's objective from the tool's keys. It raises `InputError` if there is none.
    objective_of: Callable[[Draft], str] | None = None
    # The key that names the objective, if the tool has one.
    objective_key: str = ""
    # By objective, the defaults that are added to the others.
    objective_defaults: dict[str, Settings] = field(default_factory=dict)
    # Changes the whole settings, for what depends on several keys.
    finish: Callable[[Settings, Draft], None] | None = None
    # As flags, these keep their meaning in rayft.
    own_flags: tuple[str, ...] = ()

    def rule_for(self, key: str) -> Rule | None:
        if key in self.rules:
            return self.rules[key]
        return next((rule for name, rule in self.rules.items() if "*" in name and fnmatchcase(key, name)), None)


def table(*rows: tuple[str, Rule]) -> dict[str, Rule]:
    """Each row has its keys, separated by spaces, and their rule."""
    return {key: rule for keys, rule in rows for key in keys.split()}


def refusal(key: str, value: Any, reason: str) -> InputError:
    shown = f" {value}" if isinstance(value, str) and value.lower() not in _TRUE else ""
    return InputError(f"{key}{shown[:80]} is refused: {reason}.")


def to(setting: str, convert: Callable[[Any], Any] | None = None) -> Rule:
    """The same thing under another name."""

    def apply(key: str, value: Any, draft: Draft) -> None:
        draft.set(key, **{setting: convert(value) if convert else value})

    return Rule(apply, setting)


def adds_to(setting: str) -> Rule:
    return Rule(lambda key, value, draft: draft.extend(key, setting, as_names(value)), setting)


def switch(**settings: Any) -> Rule:
    """A boolean that stands for these settings."""

    def apply(key: str, value: Any, draft: Draft) -> None:
        if is_true(key, value):
            draft.set(key, **settings)

    return Rule(apply, next(iter(settings)))


def choice(setting: str | None, reason: str, **values: Settings) -> Rule:
    """Each value stands for some settings. Any other is refused."""

    def apply(key: str, value: Any, draft: Draft) -> None:
        if str(value).lower() not in values:
            raise refusal(key, value, reason)
        draft.set(key, **values[str(value).lower()])

    return Rule(apply, setting)


def no_effect(reason: str) -> Rule:
    return Rule(lambda key, _, draft: draft.unused[reason].append(key))


def differs(how: str, unless: tuple[str, ...] = _OFF) -> Rule:
    """The run is of the same kind, and its numbers are not the tool's."""

    def apply(key: str, value: Any, draft: Draft) -> None:
        if str(value).lower() in unless:
            draft.unused["rayft does the same"].append(key)
        else:
            draft.differs(key, how)

    return Rule(apply)


def refused(reason: str, unless: tuple[str, ...] = _OFF) -> Rule:
    """It is accepted only with a value that asks for what rayft does anyway."""

    def apply(key: str, value: Any, draft: Draft) -> None:
        if str(value).lower() not in unless:
            raise refusal(key, value, reason)
        draft.unused["rayft does the same"].append(key)

    return Rule(apply)


def is_on(value: Any) -> bool:
    return str(value).lower() not in _OFF


def is_true(key: str, value: Any) -> bool:
    text = str(value).lower()
    if text not in _TRUE + _FALSE:
        raise InputError(f"{key} takes true or false (got {value!r:.200}).")
    return text in _TRUE


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def as_names(value: Any) -> list[str]:
    """A list, or one text with commas. A regular expression stays whole."""
    texts = map(str, as_list(value))
    return [name.strip() for text in texts for name in re.split(r",(?![^{]*})", text) if name.strip()]


def as_number(key: str, value: Any) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number):
        raise InputError(f"{key} takes a number (got {value!r:.200}).")
    return number


def as_mapping(key: str, value: Any) -> Settings:
    """A mapping, or JSON for one. Its empty values are left out."""
    try:
        mapping = load_json(value) if isinstance(value, str) else value
        return {str(name): item for name, item in mapping.items() if item is not None}
    except (ValueError, AttributeError):
        raise InputError(f"{key} takes `name: value` lines, or JSON for an object.") from None
