"""Seeded kills of workers, actors, nodes and the driver, mixed with outages of the store. No step may change.

CHAOS_KILLS is the number of kills in all of these runs together.
"""

import json
import math
import os
import random
from contextlib import ExitStack

import pytest
from support import clusters, files, image_rows, ranks, stores, tiny, vlms
from support.faults import FIGURES
from support.resuming import stop_after
from support.storm import Storm

from rayft import storage
from rayft.storage.growing import read_growing

pytestmark = [pytest.mark.ray, pytest.mark.chaos, pytest.mark.timeout(3600)]

RUNS = {
    "sft-store": {"strategy": "zero2", "lora_dropout": 0.1},
    "dpo-store": {"strategy": "fsdp", "objective": "dpo"},
    "images-store": {"strategy": "ddp", "train_projector": True},
    "sft-disk": {"strategy": "ddp", "train_type": "full", "packing": True, "max_length": 64},
    "dpo-disk": {"strategy": "ddp", "objective": "dpo"},
    "images-disk": {"strategy": "fsdp"},
}
KILLS_IN_A_RUN = math.ceil(int(os.environ.get("CHAOS_KILLS", 200)) / len(RUNS))
VICTIMS = ["worker", "tokenizer", "node", "coordinator", "driver", "worker", "controller", "tokenizer", "mailbox"]


def rows_of(kind):
    if kind == "images":
        rows = image_rows.questions(117)
    elif kind == "dpo":
        rows = [{"prompt": row["question"], "chosen": "yes", "rejected": "no"} for row in tiny.numbered(117)]
    else:
        rows = tiny.numbered(117)
    # Long rows make several windows.
    lines = [files.jsonl([row | {"unused": "x" * 20_000}]) for row in rows]
    lines[50] = b"{broken\n"
    return b"".join(lines)


def write_data(kind, folder):
    storage.write(f"{folder}/rows.jsonl", rows_of(kind))
    for number, size in enumerate(image_rows.SIZES):
        storage.write(f"{folder}/{number}.png", image_rows.content_of(vlms.picture(number, size)))
    return f"{folder}/rows.jsonl"


def victims_for(kind, rng):
    """Each kind of victim has its turn before any has the next."""
    kinds = VICTIMS + ["image actor"] * 2 * (kind == "images")
    victims = []
    while len(victims) < KILLS_IN_A_RUN:
        victims += rng.sample(kinds, len(kinds))
    return victims[:KILLS_IN_A_RUN]


def record(output_dir, name):
    return read_growing(storage.join(str(output_dir), name))


def figures(output_dir):
    lines = map(json.loads, record(output_dir, "metrics.jsonl").splitlines())
    return [{name: line.get(name) for name in FIGURES} for line in lines]


def last_tensors(output_dir, step):
    folder = storage.join(str(output_dir), f"checkpoints/step-{step:06}")
    names = [name for name in storage.file_sizes(folder) if name.endswith(".safetensors")]
    return {name: storage.read(storage.join(folder, name)) for name in names}


@pytest.mark.parametrize("name", RUNS)
def test_no_step_changes_and_nothing_stays(s3, model_dir, vlm, tmp_path, name):
    kind, place = name.split("-")
    rng = random.Random(f"{os.environ.get('CHAOS_SEED', 0)} {name}")
    output_dir = f"s3://bucket/storms/{name}/out" if place == "store" else str(tmp_path / "out")
    settings = {
        "model": vlm("idefics3") if kind == "images" else model_dir(),
        "dataset": write_data(kind, f"s3://bucket/storms/{name}/data"),
        "output_dir": output_dir,
        "num_workers": 2,
        "dataset_num_proc": 1,
        "global_batch_size": 8,
        "learning_rate": 1e-3,
        "warmup_steps": 10,
        "max_steps": 100_000,
        "split_dataset_ratio": 0.05,
        "save_steps": 5,
        "save_total_limit": 2,
        "max_failures": 99,
        **RUNS[name],
    }
    with ExitStack() as stack:
        gate = stack.enter_context(stores.gate(s3["AWS_ENDPOINT_URL"].removeprefix("http://")))
        storm = Storm(stack, gate, settings, tmp_path / "console.log", rng)
        for victim in victims_for(kind, rng):
            storm.strike(victim)
        last_step = storm.stop()
        clusters.wait_for(lambda: not storm.processes_left(), seconds=60)
        files_left = storm.files_left()
        print(f"{KILLS_IN_A_RUN} kills, {gate.failures:.0f} failed requests, {last_step} steps")
        # A run on a disk reads only its data from the store, so an outage may meet no request.
        assert gate.failures or place == "disk", "no outage met a request"

    whole = tmp_path / "whole"
    ranks.drive(**settings | {"output_dir": whole}, commands=stop_after(last_step), timeout=1800)
    assert figures(output_dir) == figures(whole)
    assert record(output_dir, "rejected.jsonl") == record(whole, "rejected.jsonl") != b""
    assert last_tensors(output_dir, last_step) == last_tensors(whole, last_step) != {}
    assert not files_left
    checkpoints = storage.join(output_dir, "checkpoints")
    assert len(storage.children(checkpoints)) == settings["save_total_limit"], list(storage.file_sizes(checkpoints))
    assert not [path for path in storage.file_sizes(output_dir) if ".rayft-" in path or path == "lease.json"]
