"""Matrices of test cases, of which `make test` runs enough to see each value, and `make chaos` the rest."""

from itertools import product

import pytest

from rayft.engine import ENGINES

STRATEGIES = list(ENGINES)
TRAIN_TYPES = ["lora", "full"]


def every(**axes):
    """All combinations. Each value of the first axis has one quick case, in which the other axes take turns."""
    first, *others = axes.values()
    cases = []
    for indices in product(*(range(len(values)) for values in axes.values())):
        is_quick = all(index == indices[0] % len(values) for index, values in zip(indices[1:], others, strict=True))
        values = [values[index] for index, values in zip(indices, axes.values(), strict=True)]
        cases.append(pytest.param(*values, marks=[] if is_quick else [pytest.mark.chaos]))
    assert all(len(values) <= len(first) for values in others), "a value would have no quick case"
    return pytest.mark.parametrize(list(axes), cases)
