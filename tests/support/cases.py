"""Matrices of test cases, of which `make test` runs enough to see each value, and `make chaos` the rest."""

from itertools import product

import pytest

from rayft.engine import ENGINES

STRATEGIES = list(ENGINES)
TRAIN_TYPES = ["lora", "full"]


def every(quick=None, **axes):
    """All combinations. Each value of the first axis, or each in `quick`, has one quick case.

    In those, the values of the other axes take turns.
    """
    first, *others = axes.values()
    quick = quick or first
    assert all(len(values) <= len(quick) for values in others), "a value would have no quick case"
    quick_cases = [(value, *(values[turn % len(values)] for values in others)) for turn, value in enumerate(quick)]
    cases = combinations(*axes.values(), quick=quick_cases)
    return pytest.mark.parametrize(list(axes), cases)


def slow(*arguments):
    """A case that only `make chaos` runs."""
    return pytest.param(*arguments, marks=pytest.mark.chaos)


def combinations(*axes, quick):
    """Every combination of the axes' values. `make test` runs only those in `quick`."""
    cases = list(product(*axes))
    assert all(case in cases for case in quick)
    return [case if case in quick else slow(*case) for case in cases]
