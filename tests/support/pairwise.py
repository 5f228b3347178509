"""Few cases that together hold every pair of values of several axes. A value is (axis, name)."""

import random
from itertools import combinations, product

_CANDIDATES = 30


def all_pairs(axes):
    values = [[(axis, name) for name in names] for axis, names in axes.items()]
    return [frozenset(pair) for first, second in combinations(values, 2) for pair in product(first, second)]


def pairs_in(case):
    return {frozenset(pair) for pair in combinations(case.items(), 2)}


def case_with(pair, axes, apart, wanted, rng):
    """A case that holds `pair`, no other pair of `apart`, and many of `wanted`. On a tie, an axis' first value wins."""
    case = dict(sorted(pair))
    for axis in rng.sample(list(axes), len(axes)):
        if axis in case:
            continue
        new_pairs = {name: {frozenset([(axis, name), other]) for other in case.items()} for name in axes[axis]}
        allowed = [name for name in axes[axis] if not new_pairs[name] & apart]
        case[axis] = max(allowed, key=lambda name: len(new_pairs[name] & wanted))
    return {axis: case[axis] for axis in axes}


def covering_cases(axes, apart, seed):
    """Cases that hold every pair but those in `apart`, and none of those."""
    rng = random.Random(seed)
    missing = [pair for pair in all_pairs(axes) if pair not in apart]
    cases = []
    while missing:
        wanted = set(missing)
        candidates = [case_with(rng.choice(missing), axes, apart, wanted, rng) for _ in range(_CANDIDATES)]
        best = max(candidates, key=lambda case: len(pairs_in(case) & wanted))
        cases.append(best)
        covered = pairs_in(best)
        missing = [pair for pair in missing if pair not in covered]
    return cases
