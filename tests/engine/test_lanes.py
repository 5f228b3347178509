"""Two halves of a step that run at once on a CPU, against the plain loop."""

import random
import threading
import time
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import plain, ranks, tiny
from torch import nn

from rayft.data.batching import Step
from rayft.data.examples import Cursor, MicroBatch, RowOutcomes, Sequence, StepInfo
from rayft.data.partition import Partitioner
from rayft.engine.lanes import Lanes
from rayft.model.outline import check_model
from rayft.model.threads import limited_threads
from rayft.plan.accelerators import CPU, Hardware
from rayft.plan.choice import choose_plan

ROWS = tiny.pairs([(40, 30), (38, 33), (20, 9), (18, 12), (60, 5), (55, 9)] * 3)


def dealt(rows, limit=8192, validation=False):
    examples = [Sequence(np.array(ids, np.int32), np.arange(len(ids)) > 0) for ids in rows]
    step = Step(StepInfo(Cursor(), len(rows), 0, 0, validation), examples, RowOutcomes())
    [share] = Partitioner(1, limit, share_prefixes=True, preferred_tokens=1536, two_lanes=True).split(step)
    return share.micro_batches


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
@pytest.mark.parametrize("settings", [{}, {"micro_batch_tokens": 260, "share_prefixes": False}])
def test_two_lanes_match_the_plain_loop(model_dir, tmp_path, family, settings):
    def in_two_lanes(shares):
        for share in shares:
            assert {batch.lane for batch in share.micro_batches} == {0, 1}
            yield share

    model, dataset = model_dir(family), tiny.write_jsonl(tmp_path / "rows.jsonl", ROWS)
    settings = settings | {
        "shuffle": False,
        "lr_scheduler_type": "constant",
        "learning_rate": 1e-3,
        "global_batch_size": 6,
    }
    metrics = ranks.train(in_two_lanes, model=model, dataset=dataset, output_dir=tmp_path / "out", **settings)
    wanted, trained = plain.train(model, ROWS, "lora", batch=6, rates=[1e-3] * 3)
    plain.assert_same_steps(metrics, wanted)
    plain.assert_same_model(model, tmp_path / "out/model", trained)


class Slowed(nn.Module):
    """The gradient is the sum of numbers that round differently in each order."""

    def __init__(self, pauses):
        super().__init__()
        self.weight, self.unused = nn.Parameter(torch.ones(())), nn.Parameter(torch.ones(()))
        self.pauses, self.both, self.threads = pauses, threading.Barrier(2, timeout=20), set()

    def forward(self, batch):
        self.both.wait()
        self.threads.add(torch.get_num_threads())
        time.sleep(self.pauses[batch.lane])
        return self.weight * batch.input_ids[0].item()


def batches(*lanes):
    return [MicroBatch(np.array([x]), None, [1], lane=lane) for lane, values in enumerate(lanes) for x in values]


@pytest.mark.parametrize("pauses", [(0, 0.02), (0.02, 0)])
def test_the_lanes_run_at_once_and_their_speed_changes_no_bit(pauses):
    model = Slowed(pauses)
    with limited_threads(4):
        loss = Lanes(model).accumulate(batches([1e8, -1e8], [1.0, 2.0]), 2.0)
        assert (model.threads, torch.get_num_threads()) == ({2}, 4)
    assert (loss.item(), model.weight.grad.item(), model.unused.grad) == (3, 6, None)


@pytest.mark.parametrize("lanes", [([1.0], ["text"]), (["text"], [1.0])])
def test_an_error_in_either_lane_is_raised(lanes):
    with pytest.raises(TypeError):
        Lanes(Slowed((0, 0))).accumulate(batches(*lanes), 1.0)


@pytest.mark.parametrize(
    ("rows", "options", "lanes"),
    [
        ([[n] * 200 for n in range(8)], {}, {0, 1}),
        ([[n] * 200 for n in range(8)], {"validation": True}, {0}),
        ([[n] * 200 for n in range(8)], {"limit": 399}, {0}),
        ([[1] * 200], {}, {0}),
        ([[1] * 900, [2] * 100], {}, {0}),
        ([[0] * 900 + [n] * 20 for n in range(1, 9)], {}, {0}),
    ],
)
def test_lanes_are_used_only_where_they_are_faster_and_fit(rows, options, lanes):
    assert {batch.lane for batch in dealt(rows, **options)} == lanes


@pytest.mark.parametrize("seed", range(20))
def test_two_lanes_hold_every_example_within_the_limit_of_one(seed):
    rng = random.Random(seed)
    rows = [[7] * rng.choice([0, 30]) + [n] * rng.randint(2, 200) for n in range(10, rng.randint(30, 50))]
    given = dealt(rows, limit := rng.randint(460, 3000))
    seen = [part.tolist() for batch in given for part in np.split(batch.input_ids, np.cumsum(batch.lengths)[:-1])]
    assert sorted(seen) == sorted(rows)
    computed = [[len(b.input_ids) - sum(b.shared or ()) for b in given if b.lane == lane] for lane in (0, 1)]
    assert sum(map(max, computed)) <= limit


@pytest.mark.parametrize(
    ("family", "changes", "settings"),
    [
        ("llama", {}, {"lora_dropout": 0.1}),
        ("llama", {}, {"num_workers": 2}),
        ("llama", {}, {"num_workers": "1:2"}),
        ("llama", {}, {"strategy": "zero1"}),
        ("llama", {}, {"train_type": "full"}),
        ("llama", {}, {"torch_dtype": "bf16"}),
        ("llama", {}, {"gradient_checkpointing": True}),
        ("llama", {}, {"trust_remote_code": True}),
        ("llama", {"attention_dropout": 0.1}, {}),
        ("gemma2", {}, {}),
        ("mixtral", {}, {}),
    ],
)
def test_no_lanes_where_two_passes_could_disturb_each_other(model_dir, tmp_path, family, changes, settings):
    dataset = tiny.write_jsonl(tmp_path / "rows.jsonl", ROWS)
    assert not ranks.planned(model=model_dir(family, **changes), dataset=dataset, **settings)[3].two_lanes


def test_the_plan_counts_the_second_lane_and_drops_it_where_it_does_not_fit(model_dir, tmp_path):
    dataset = tiny.write_jsonl(tmp_path / "rows.jsonl", ROWS)
    config, data = ranks.prepare(model=model_dir(), dataset=dataset, micro_batch_tokens=4096)
    shape = check_model(config, data.model_config, 2048, []).shape

    def plan(shape, host_bytes=1 << 44):
        return choose_plan(config, shape, Hardware(CPU, host_bytes=host_bytes), 2048)

    one, two = plan(replace(shape, reentrant=False)), plan(shape)
    assert (one.two_lanes, two.two_lanes) == (False, True)
    assert two.memory_bytes["working"] > 2 * one.memory_bytes["working"] + one.memory_bytes["activations"] / 2
    tight = plan(shape, int(two.memory_bytes["total"] * (1 << 44) / two.device_memory_bytes))
    assert (tight.two_lanes, tight.gradient_checkpointing, tight.memory_bytes) == (False, False, one.memory_bytes)
