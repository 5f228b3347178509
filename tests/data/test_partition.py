"""Splitting a step over ranks and micro-batches."""

import random

import numpy as np
import pytest
from support.templates import as_lists

from rayft.data.examples import Example, Sequence
from rayft.data.partition import Partitioner
from rayft.data.prefixes import SHARED_MEMORY
from rayft.data.rows import RowOutcomes
from rayft.data.steps import Step


def random_examples(rng, most_sequences, prefixes):
    """The sequences of an example start with the same one of `prefixes`."""
    examples = []
    for _ in range(rng.randint(1, 40)):
        prefix = rng.choice(prefixes)
        sequences = []
        for _ in range(rng.randint(1, most_sequences)):
            length = rng.choice([2, 5, 30, 100, 400]) + rng.randrange(9)
            input_ids = np.array(prefix + rng.choices(range(1, 1000), k=length), np.int32)
            sequences.append(Sequence(input_ids=input_ids, loss_mask=np.arange(len(input_ids)) > len(prefix)))
        examples.append(Example(*sequences))
    return examples


def split_and_check(partitioner, examples):
    """Checks what holds for every split. Returns each rank's micro-batches, without the fillers."""
    batches = partitioner.split(Step(info=None, examples=examples, outcomes=RowOutcomes()))
    assert len(batches) == partitioner.ranks
    assert len({len(batch.micro_batches) for batch in batches}) == 1
    by_rank = [[micro for micro in batch.micro_batches if micro.loss_mask.any()] for batch in batches]
    micro_batches = [micro for own in by_rank for micro in own]
    received = [example for micro in micro_batches for example in micro.unpack()]
    assert sorted(as_lists(received)) == sorted(as_lists(examples))
    assert batches[0].computed.tokens == sum(sum(micro.lengths) - sum(micro.shared) for micro in micro_batches)
    return by_rank


@pytest.mark.parametrize("most_sequences", [1, 3])
@pytest.mark.parametrize("seed", range(20))
def test_examples_stay_whole_and_the_ranks_get_even_work(seed, most_sequences):
    rng = random.Random(seed)
    examples = random_examples(rng, most_sequences, prefixes=[[]])
    limit = rng.choice([1, 64, 256, 10_000])
    by_rank = split_and_check(Partitioner(ranks=rng.randint(1, 6), micro_batch_tokens=limit), examples)
    for micro_batches in by_rank:
        for micro in micro_batches:
            assert len(micro.input_ids) <= limit or len(micro.example_sizes) == 1
            assert not any(micro.shared)
    loads = [sum(len(micro.input_ids) for micro in micro_batches) for micro_batches in by_rank]
    assert max(loads) - min(loads) <= 1.1 * max(example.tokens for example in examples)


def test_a_shared_prefix_is_really_in_the_sequence_before():
    steps_that_share = 0
    for seed in range(40):
        rng = random.Random(seed)
        prefixes = [rng.choices(range(1, 1000), k=rng.choice([0, 40, 300])) for _ in range(rng.randint(1, 4))]
        examples = random_examples(rng, most_sequences=3, prefixes=prefixes)
        limit = rng.choice([1, 256, 2000, 10_000])
        partitioner = Partitioner(ranks=rng.randint(1, 6), micro_batch_tokens=limit, share_prefixes=True)
        micro_batches = [micro for own in split_and_check(partitioner, examples) for micro in own]
        for micro in micro_batches:
            sequences = [sequence.input_ids.tolist() for example in micro.unpack() for sequence in example.sequences]
            assert len(micro.shared) == len(sequences)
            assert micro.shared[0] == 0
            for before, sequence, shared in zip(sequences, sequences[1:], micro.shared[1:], strict=False):
                assert shared <= min(len(before), len(sequence))
                assert before[:shared] == sequence[:shared]
            memory = sum(micro.lengths)
            if any(micro.shared):
                memory += SHARED_MEMORY * sum(micro.lengths) - sum(micro.shared)
            assert memory <= limit or len(micro.example_sizes) == 1
        steps_that_share += any(any(micro.shared) for micro in micro_batches)
    assert steps_that_share >= 20
