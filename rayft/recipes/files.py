"""Reads a YAML recipe into settings, and the JSON that a recipe holds or names."""

from __future__ import annotations

import json
from typing import Any

import yaml

from rayft.errors import InputError, first_line

# Their values go to a template or a processor, for which the text "false" is not false.
_TYPED_MAPPINGS = ("chat_template_kwargs", "processor_kwargs")
_MAX_BYTES = 16 << 20
# Python prints and compares nested values by recursion.
_MAX_NESTING = 100
_TOO_DEEP = f"it is nested more than {_MAX_NESTING} levels deep"
# A few lines of aliases that name each other can stand for gigabytes.
_MAX_ALIASED_CHARACTERS = 200_000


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


def read_recipe(path: str) -> dict[str, Any]:
    """A key without a value has None."""
    content = _read_bytes(path)
    try:
        return _parse_recipe(path, content)
    except InputError:
        raise
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"The recipe {path} is not valid YAML{line}: {_with_cure(str(error.problem))}") from None
    except yaml.reader.ReaderError as error:
        if error.encoding != "unicode":
            raise InputError(f"The recipe {path} is not UTF-8 text. Save it as UTF-8.") from None
        character = f"U+{error.character:04X} at character {error.position + 1}"
        raise InputError(f"The recipe {path} has the control character {character}. Remove it.") from None
    except RecursionError:
        raise InputError(f"The recipe {path} is refused: {_TOO_DEEP}.") from None
    except Exception as error:  # For `!!int x` and the like, PyYAML passes on the error of the conversion.
        problem = f"a value does not fit its !!tag, or has a wrong escape ({first_line(error)})"
        raise InputError(f"The recipe {path} is not valid YAML: {problem}.") from None


def _with_cure(problem: str) -> str:
    if problem == "but found another document":
        return "a second document begins. Remove this `---`, or give each recipe its own file."
    if problem == "mapping values are not allowed here":
        return f"{problem}. Put a value that holds `: ` in quotes, and check the line's indentation."
    return f"{problem}."


def _read_bytes(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            content = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read the recipe {path}: {error.strerror}.") from None
    except ValueError:
        raise InputError(f"Cannot read the recipe {path!a}: no file can have that name.") from None
    if len(content) > _MAX_BYTES:
        raise InputError(f"The recipe {path} has more than {_MAX_BYTES >> 20} MiB. Data goes after --dataset.")
    return content


def _parse_recipe(path: str, content: bytes) -> dict[str, Any]:
    # These nodes have YAML's usual types, and no alias in them has been expanded yet.
    root = yaml.compose(content, yaml.SafeLoader)
    if root:
        _check_expanded_size(path, root, limit=2 * len(content) + _MAX_ALIASED_CHARACTERS)
    as_text = yaml.load(content, _RecipeLoader)
    if not root or not isinstance(as_text, dict):
        raise InputError(f"The recipe {path} must hold `name: value` lines. Data goes after --dataset.")
    settings = {_setting_name(key): value for key, value in as_text.items()}
    for key, node in root.value:
        name = _setting_name(key.value)
        if name in _TYPED_MAPPINGS and isinstance(settings[name], dict):
            settings[name] = _typed_value(node, as_text=settings[name])
    return settings


def _check_expanded_size(path: str, root: yaml.Node, limit: int) -> None:
    """`limit` is about a number of characters. An alias that names itself is infinitely deep."""
    size = 0
    waiting = [(root, 0)]
    while waiting:
        node, depth = waiting.pop()
        size += 1 + len(node.value)
        if depth > _MAX_NESTING:
            raise InputError(f"The recipe {path} is refused: {_TOO_DEEP}.")
        if size > limit:
            raise InputError(f"The aliases in the recipe {path} stand for too much text. Use fewer of them.")
        if isinstance(node, yaml.SequenceNode):
            waiting += [(item, depth + 1) for item in node.value]
        elif isinstance(node, yaml.MappingNode):
            waiting += [(part, depth + 1) for pair in node.value for part in pair]


def _typed_value(node: yaml.Node, as_text: Any) -> Any:
    try:
        return json.loads(json.dumps(yaml.SafeLoader("").construct_document(node), default=str))
    except (TypeError, ValueError):
        # Such as a date that does not exist.
        return as_text


def load_json(text: str | bytes) -> Any:
    """As `json.loads`. It also raises `ValueError` for deep nesting."""
    try:
        value = json.loads(text)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    level = [value]
    for _ in range(_MAX_NESTING):
        level = [child for parent in level for child in _children(parent)]
    if level:
        raise ValueError(_TOO_DEEP)
    return value


def _children(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return list(value.values())
    return value if isinstance(value, list) else []
