"""Splitting a step over ranks and micro-batches."""

import random
from collections import Counter

import numpy as np
import pytest

from rayft.data.batching import Step
from rayft.data.examples import RowOutcomes, Sequence
from rayft.data.partition import Partitioner


@pytest.mark.parametrize("seed", range(40))
def test_dealing_keeps_the_step_and_the_ranks_in_lockstep(seed):
    rng = random.Random(seed)
    lengths = [rng.choice([2, 5, 30, 100, 400]) + rng.randrange(9) for _ in range(rng.randint(1, 40))]
    examples = [Sequence(np.full(n, i + 1), np.arange(n) > 0) for i, n in enumerate(lengths)]
    partitioner = Partitioner(ranks=rng.randint(1, 6), micro_batch_tokens=rng.choice([1, 64, 256, 10_000]))
    shares = partitioner.split(Step(None, examples, RowOutcomes()))
    assert len(shares) == partitioner.ranks
    assert len({len(share.micro_batches) for share in shares}) == 1
    real = [batch for share in shares for batch in share.micro_batches if batch.loss_mask.any()]
    assert Counter(np.concatenate([batch.input_ids for batch in real]).tolist()) == dict(enumerate(lengths, 1))
    assert all(len(batch.input_ids) <= partitioner.micro_batch_tokens or len(batch.lengths) == 1 for batch in real)
    loads = [sum(len(batch.input_ids) for batch in share.micro_batches if batch.loss_mask.any()) for share in shares]
    assert max(loads) - min(loads) <= 1.1 * max(lengths)
