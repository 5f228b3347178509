"""Reads a YAML recipe into settings."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import yaml

from rayft.errors import InputError

# Their values go to a template or a processor, for which the text "false" is not false.
_TYPED_MAPPINGS = ("chat_template_kwargs", "processor_kwargs")


def _null_resolvers() -> dict[str, list[Any]]:
    """Of YAML's rules that give plain text a type, only those for null. They are listed by the text's first letter."""
    resolvers = {}
    for first_letter, rules in yaml.SafeLoader.yaml_implicit_resolvers.items():
        resolvers[first_letter] = [(tag, pattern) for tag, pattern in rules if tag.endswith(":null")]
    return resolvers


def _setting_name(key: Any) -> str:
    return str(key).replace("-", "_")


class _RecipeLoader(yaml.SafeLoader):
    """Leaves every value but null as text for `Config` to convert. YAML would turn `007` into 7, and `no` false."""

    yaml_implicit_resolvers = _null_resolvers()

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Refuses a key with two values, of which YAML would silently keep the last."""
        seen: dict[str, Any] = {}
        for key, value in node.value:
            name = _setting_name(key.value)
            if name in seen and seen[name] != value.value:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            seen[name] = value.value
        return super().construct_mapping(node, deep)


def _typed_value(content: bytes, name: str, as_text: Any) -> Any:
    try:
        return json.loads(json.dumps(yaml.safe_load(content)[name], default=str))
    except (TypeError, ValueError):
        # Such as a date that does not exist.
        return as_text


def read_recipe(path: str) -> dict[str, Any]:
    """A key without a value has None."""
    try:
        content = Path(path).read_bytes()
        settings = yaml.load(content, _RecipeLoader)
        for name in _TYPED_MAPPINGS if isinstance(settings, dict) else ():
            if isinstance(settings.get(name), dict):
                settings[name] = _typed_value(content, name, settings[name])
    except OSError as error:
        raise InputError(f"Cannot read the recipe {path}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"The recipe {path} is not valid YAML{line}: {error.problem}.") from None
    except yaml.YAMLError:
        raise InputError(f"The recipe {path} is not UTF-8 text. Save it as UTF-8.") from None
    if not isinstance(settings, dict):
        raise InputError(f"The recipe {path} must hold `name: value` lines. Data goes after --dataset.")
    return {_setting_name(key): value for key, value in settings.items()}
