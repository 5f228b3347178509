"""Reads a YAML recipe into settings."""

from __future__ import annotations

from pathlib import Path
from typing import Any, ClassVar

import yaml

from rayft.errors import InputError


class _RecipeLoader(yaml.SafeLoader):
    """Leaves every value but null as text for `Config` to convert. YAML would turn `007` into 7, and `no` false."""

    yaml_implicit_resolvers: ClassVar[Any] = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith(":null")]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            name = str(key.value).replace("-", "_")
            if name in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            seen.add(name)
        return super().construct_mapping(node, deep)


def read_recipe(path: str) -> dict[str, Any]:
    try:
        settings = yaml.load(Path(path).read_bytes(), _RecipeLoader)
    except OSError as error:
        raise InputError(f"Cannot read the recipe {path}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"The recipe {path} is not valid YAML{line}: {error.problem}.") from None
    except yaml.YAMLError:
        raise InputError(f"The recipe {path} is not UTF-8 text. Save it as UTF-8.") from None
    if not isinstance(settings, dict):
        raise InputError(f"The recipe {path} must hold `name: value` lines. Data goes after --dataset.")
    return {str(name).replace("-", "_"): value for name, value in settings.items() if value is not None}
