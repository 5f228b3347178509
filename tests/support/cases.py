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


def slow(*arguments):
    """A case that only `make chaos` runs."""
    return pytest.param(*arguments, marks=pytest.mark.chaos)


def combinations(*axes, quick):
    """Every combination of the axes' values. `make test` runs only those in `quick`."""
    cases = list(product(*axes))
    assert all(case in cases for case in quick)
    return [case if case in quick else slow(*case) for case in cases]
