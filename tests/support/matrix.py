"""Splits slow test cases between `make test` and `make chaos`."""

from itertools import product

import pytest


def slow(*arguments):
    """A case that only `make chaos` runs."""
    return pytest.param(*arguments, marks=pytest.mark.chaos)


def combinations(*axes, quick):
    """Every combination of the axes' values. `make test` runs only those in `quick`."""
    cases = list(product(*axes))
    assert all(case in cases for case in quick)
    return [case if case in quick else slow(*case) for case in cases]
