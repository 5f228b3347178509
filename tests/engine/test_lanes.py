"""Two halves of a step that run at once on a CPU, against the plain loop."""

import json
import random
import threading
import time
from dataclasses import replace

import numpy as np
import pytest
from support import plain, ranks, tiny
from support.cases import every

from rayft import Config
from rayft.data.examples import Example, Sequence
from rayft.data.partition import Partitioner
from rayft.data.steps import ComputedWork
from rayft.engine.lanes import split_into_lanes
from rayft.model.packed_model import PackedModel
from rayft.plan.accelerators import CPU, Hardware
from rayft.plan.choice import choose_plan

ROWS = tiny.pairs([(40, 30), (38, 33), (20, 9), (18, 12), (60, 5), (55, 9)] * 3)


def lanes_of(rows, limit=8192):
    examples = [Example(Sequence(np.array(ids, np.int32), np.arange(len(ids)) > 0)) for ids in rows]
    partitioner = Partitioner(ranks=1, micro_batch_tokens=limit, share_prefixes=True, preferred_tokens=1536)
    [micro_batches] = partitioner.micro_batches(examples)
    return split_into_lanes(micro_batches, partitioner)


@pytest.fixture
def run(tmp_path, monkeypatch):
    """`before_pass` runs in the worker, in each lane's thread, before each forward pass."""

    def run(model, before_pass, name="out", **settings):
        def forward(*arguments):
            before_pass(threading.current_thread() is threading.main_thread())
            return original(*arguments)

        original = PackedModel.forward
        settings |= {"shuffle": False, "lr_scheduler_type": "constant", "learning_rate": 1e-3, "global_batch_size": 6}
        dataset = tiny.write_jsonl(tmp_path / "rows.jsonl", ROWS)
        with monkeypatch.context() as patch:
            patch.setattr(PackedModel, "forward", forward)
            patch.setattr("rayft.trainer.worker.threads_divide_evenly", lambda: True)
            return ranks.train(model=model, dataset=dataset, output_dir=tmp_path / name, **settings)

    return run


@every(family=["llama", "gemma3_text", "gemma2"], settings=[{}, {"micro_batch_tokens": 260, "share_prefixes": False}])
def test_two_lanes_run_at_once_and_match_the_plain_loop(run, model_dir, tmp_path, family, settings):
    both_lanes = threading.Barrier(2, timeout=20)
    waited = set()

    def meet_once(is_first_lane):
        if is_first_lane not in waited:
            waited.add(is_first_lane)
            both_lanes.wait()

    model = model_dir(family)
    metrics = run(model, meet_once, **settings)
    wanted, trained = plain.train(model, ROWS, "lora", batch=6, rates=[1e-3] * 3)
    plain.assert_same_steps(metrics, wanted)
    plain.assert_same_model(model, tmp_path / "out/model", trained)
    assert json.loads((tmp_path / "out/plan.json").read_text())["two_lanes"]


def test_the_speed_of_the_lanes_changes_no_bit(run, model_dir, tmp_path):
    run(model_dir(), lambda is_first_lane: time.sleep(0.1 * is_first_lane), "first_late")
    run(model_dir(), lambda is_first_lane: time.sleep(0.1 * (not is_first_lane)), "second_late")
    one, other = (tmp_path / name / "model/adapter_model.safetensors" for name in ("first_late", "second_late"))
    assert one.read_bytes() == other.read_bytes()


@pytest.mark.parametrize("first_lane_fails", [True, False])
def test_an_error_in_either_lane_is_raised(run, model_dir, first_lane_fails):
    with pytest.raises(ZeroDivisionError):
        run(model_dir(), lambda is_first_lane: 1 / (is_first_lane != first_lane_fails))


@pytest.mark.parametrize(
    ("rows", "limit", "uses_lanes"),
    [
        ([[n] * 200 for n in range(8)], 8192, True),
        ([[n] * 200 for n in range(8)], 399, False),
        ([[1] * 200], 8192, False),
        ([[1] * 900, [2] * 100], 8192, False),
        ([[0] * 900 + [n] * 20 for n in range(1, 9)], 8192, False),
    ],
)
def test_lanes_are_used_only_where_they_are_faster_and_fit(rows, limit, uses_lanes):
    assert (lanes_of(rows, limit) is not None) == uses_lanes


@pytest.mark.parametrize("seed", range(20))
def test_two_lanes_hold_every_example_within_the_limit_of_one(seed):
    rng = random.Random(seed)
    rows = [[7] * rng.choice([0, 30]) + [n] * rng.randint(2, 200) for n in range(10, rng.randint(30, 50))]
    limit = rng.randint(460, 3000)
    lanes = lanes_of(rows, limit)
    examples = [example for lane in lanes for batch in lane for example in batch.unpack()]
    assert sorted(example.sequences[0].input_ids.tolist() for example in examples) == sorted(rows)
    largest = [max(ComputedWork.of([batch]).tokens for batch in lane) for lane in lanes]
    assert sum(largest) <= limit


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
        ("stablelm", {}, {}),
        ("mixtral", {}, {}),
    ],
)
def test_no_lanes_where_two_passes_could_disturb_each_other(model_dir, tmp_path, family, changes, settings):
    dataset = tiny.write_jsonl(tmp_path / "rows.jsonl", ROWS)
    assert not ranks.planned_job(
        model=model_dir(family, **changes), dataset=dataset, output_dir=tmp_path, **settings
    ).plan.two_lanes


def test_the_plan_counts_the_second_lane_and_drops_it_where_it_does_not_fit(model_dir, tmp_path):
    dataset = tiny.write_jsonl(tmp_path / "rows.jsonl", ROWS)
    config = Config(model=model_dir(), micro_batch_tokens=4096)
    shape = ranks.planned_job(model=model_dir(), dataset=dataset, output_dir=tmp_path).outline.shape

    def plan(shape, host_bytes=1 << 44):
        return choose_plan(config, shape, Hardware(CPU, host_bytes=host_bytes), 2048)

    one, two = plan(replace(shape, reentrant=False)), plan(shape)
    assert (one.two_lanes, two.two_lanes) == (False, True)
    assert two.memory_bytes["working"] > 2 * one.memory_bytes["working"] + one.memory_bytes["activations"] / 2
    tight = plan(shape, int(two.memory_bytes["total"] * (1 << 44) / two.device_memory_bytes))
    assert (tight.two_lanes, tight.gradient_checkpointing, tight.memory_bytes) == (False, False, one.memory_bytes)
