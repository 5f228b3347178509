"""Windows and rows as Arrow tables."""

import random
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
from support import ranks, tiny
from support.templates import as_lists, contents

from rayft import InputError
from rayft.data import blocks
from rayft.data.batching import StepBatcher
from rayft.data.examples import Example, Sequence
from rayft.data.partition import Partitioner
from rayft.data.rows import Origin, Reject, Row, RowKind
from rayft.data.tokenization import EncodedWindow, Encoder


def random_example(rng):
    sequences = []
    for _ in range(rng.randint(1, 3)):
        input_ids = np.array(rng.choices(range(1000), k=rng.randint(2, 20)), np.int32)
        sequences.append(Sequence(input_ids=input_ids, loss_mask=input_ids % 3 > 0))
    return Example(*sequences)


def random_row(rng):
    origin = Origin(
        source=rng.choice(["a.jsonl", "caf\udce9.csv"]), line=rng.randrange(99), offset=rng.randrange(2**40)
    )
    if rng.random() < 0.3:
        return Row(origin=origin, reject=Reject(origin=origin, reason="no answer", detail=rng.choice(["", "é"])))
    examples = [random_example(rng) for _ in range(rng.randint(1, 3))]
    return Row(origin=origin, examples=examples, kind=RowKind.CHAT, format="pairs", truncated=rng.random() < 0.5)


def comparable(rows):
    return [replace(row, examples=as_lists(row.examples)) for row in rows]


@pytest.fixture
def opened(model_dir, tmp_path):
    def opened(rows, **settings):
        return ranks.prepare(model=model_dir(), dataset=tiny.write_jsonl(tmp_path / "rows.jsonl", rows), **settings)

    return opened


@pytest.mark.parametrize("rows", [[*tiny.UNEQUAL, "{broken", {"text": "word " * 999, "\ud800": 1}], ["{broken"]])
def test_each_data_row_is_a_table_row_and_comes_back_whole(opened, rows):
    _, data = opened(rows, max_length=64)
    [window] = Encoder(data.tokenizer_spec, data.rules).map(data.train.windows(0))
    table = blocks.rows_to_table(window.rows)
    table.validate(full=True)
    assert table.num_rows == len(rows)
    assert table["input_ids"].to_pylist() == [
        [[sequence.input_ids.tolist() for sequence in example.sequences] for example in row.examples]
        for row in window.rows
    ]
    assert comparable(blocks.table_to_rows(table)) == contents([window])


@pytest.mark.parametrize("settings", [{"shuffle": False}, {"split_dataset_ratio": 0.5}])
def test_a_window_comes_back_whole_and_fills_a_block(opened, settings):
    _, data = opened(tiny.UNEQUAL, **settings)
    [window] = data.train.windows(0)
    table = blocks.window_to_table(window)
    assert table.nbytes > blocks.BLOCK_BYTES
    back = blocks.table_to_window(table)
    assert back.span == window.span
    assert back.read() == window.read()


@pytest.mark.parametrize("seed", range(10))
def test_windows_are_found_however_blocks_are_split_and_joined(seed):
    rng = random.Random(seed)
    windows = [[random_row(rng) for _ in range(rng.choice([0, 1, 9]))] for _ in range(8)]
    joined = pa.concat_tables(blocks.rows_to_table(rows) for rows in windows)
    pieces = [pa.table({})]
    while len(joined):
        size = rng.choice([0, 1, 4, 25])
        pieces.append(joined.slice(0, size))
        joined = joined.slice(min(size, len(joined)))
    back = [blocks.table_to_rows(table) for table in blocks.whole_windows(pieces)]
    assert [comparable(rows) for rows in back] == [comparable(rows) for rows in windows]


def test_a_window_is_passed_on_without_waiting_for_the_next_block():
    def one_block():
        yield blocks.rows_to_table([random_row(random.Random(0))])
        raise AssertionError("it asked for another block")

    assert len(next(blocks.whole_windows(one_block()))) == 1


def test_an_error_takes_the_place_of_its_window():
    joined = pa.concat_tables([blocks.error_to_table("cannot read it"), blocks.rows_to_table([])])
    failed, empty = blocks.whole_windows([joined])
    with pytest.raises(InputError, match="cannot read it"):
        blocks.table_to_rows(failed)
    assert blocks.table_to_rows(empty) == []


@pytest.mark.parametrize("settings", [{"global_batch_size": 4}, {"global_batch_size": 1, "packing": True}])
def test_an_example_of_several_sequences_reaches_its_rank_whole(opened, settings):
    config, data = opened(tiny.UNEQUAL, max_length=24, max_rejected_ratio=1, **settings)
    rng = random.Random(0)
    rows = [random_row(rng) for _ in range(40)]

    def encode(windows):
        for window in windows:
            yield EncodedWindow(span=window.span, rows=blocks.table_to_rows(blocks.rows_to_table(rows)))

    received = []
    for step in StepBatcher(config, data.train, None, encode):
        batches = Partitioner(ranks=2, micro_batch_tokens=30).split(step)
        micro_batches = [micro_batch for batch in batches for micro_batch in batch.micro_batches]
        examples = [example for micro_batch in micro_batches for example in micro_batch.unpack()]
        assert step.info.examples == len(examples)
        assert step.info.tokens == sum(example.tokens for example in examples)
        assert step.info.label_tokens == sum(micro_batch.loss_mask.sum() for micro_batch in micro_batches)
        received += examples
    sent = [example for row in rows for example in row.examples]
    assert sorted(as_lists(received)) == sorted(as_lists(sent))
