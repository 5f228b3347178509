"""Fuses stored tensors, such as those of single experts, before transformers loads them.

transformers maps a tensor only if the file has it as the model does. What it fuses stays in the memory of each process.
The rules for fusing are those of transformers.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from copy import deepcopy
from typing import Any

from torch import Tensor
from transformers.core_model_loading import dot_natural_key, rename_source_key

from rayft.errors import InputError, first_line
from rayft.model.renaming import loading_rules


def fused_tensors(stored: Mapping[str, Tensor], skeleton: Any) -> Iterator[dict[str, Tensor]]:
    """The tensors to write, about one parameter at a time. `skeleton` is the model without weights.

    The caller empties each dict that it gets, which frees its tensors before the next ones are made.
    """
    rules = _Rules(skeleton)
    patterns_seen: set[str] = set()
    for target, sources in rules.group(stored).items():
        patterns = {pattern for pattern in sources.values() if pattern}
        # transformers saves a model in the layout that it has loaded. So that results keep the layout of the release,
        # the first parameter of each kind stays as it is stored.
        is_first = not patterns <= patterns_seen
        patterns_seen |= patterns
        if patterns:
            # The first is fused too, which shows whether all its parts are there.
            fused = rules.convert(target, sources, stored)
            if not is_first and rules.loads_unchanged(fused):
                yield fused
                continue
            del fused
        for name in sources:
            yield {name: stored[name]}


class _Rules:
    """How transformers turns the tensors in a model's files into its parameters."""

    def __init__(self, skeleton: Any) -> None:
        self._skeleton = skeleton
        self._expected = skeleton.state_dict()
        self._renamings, self._converters = loading_rules(skeleton)
        self._converter_of = {
            pattern: converter for converter in self._converters for pattern in converter.source_patterns
        }

    def group(self, names: Iterable[str]) -> dict[str, dict[str, str | None]]:
        """For each parameter: the stored names that make it, each with the pattern of its converter, if it has one."""
        groups: dict[str, dict[str, str | None]] = defaultdict(dict)
        prefix = self._skeleton.base_model_prefix
        # In this order, expert 10 follows expert 9.
        for name in sorted(names, key=dot_natural_key):
            target, pattern = rename_source_key(name, self._renamings, self._converters, prefix, self._expected)
            if target in self._expected:
                groups[target][name] = pattern
            else:
                groups[name][name] = None
        return groups

    def convert(self, target: str, sources: dict[str, str | None], tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        first_pattern = next(pattern for pattern in sources.values() if pattern)
        converter = deepcopy(self._converter_of[first_pattern])
        for name, pattern in sources.items():
            converter.add_tensor(target, name, pattern, tensors[name])
        problem = f"The tensors in the model's files do not add up to {target}"
        try:
            converted = converter.convert(target, model=self._skeleton, config=self._skeleton.config)
        except RuntimeError as error:
            raise InputError(f"{problem}: {first_line(error)} Get the model again.") from error
        fused = {name: value[0] if isinstance(value, list) else value for name, value in converted.items()}
        if target in fused and fused[target].shape != self._expected[target].shape:
            shapes = f"they give the shape {tuple(fused[target].shape)}, not {tuple(self._expected[target].shape)}"
            raise InputError(f"{problem}: {shapes}. Get the model again.")
        return fused

    def loads_unchanged(self, fused: dict[str, Tensor]) -> bool:
        """A rule that keeps a tensor's name, such as a permutation, would be applied a second time on loading."""
        for target, sources in self.group(fused).items():
            if list(sources) != [target] or target not in self._expected:
                return False
            if sources[target] and self.convert(target, sources, fused).get(target) is not fused[target]:
                return False
        return True
