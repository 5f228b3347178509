"""Real processes, killed by their id, in runs of the real command. Each run must end as an unbroken one does."""

import os
import random
import signal
import sys
import time
from contextlib import ExitStack

import psutil
import pytest
from support import clusters, stores
from support.faults import ACTORS, Run

from rayft import storage
from rayft.storage.staging import UNFINISHED_FILE

pytestmark = pytest.mark.ray
chaos = pytest.mark.chaos


@pytest.fixture(scope="module")
def head():
    """Bits depend on the number of threads. With 3 CPUs, each of two workers has one, as forked ranks do."""
    with clusters.head(cpus=3) as environment:
        yield environment


@pytest.fixture
def new_run(model_dir, tmp_path):
    with ExitStack() as stack:
        yield lambda environment, **changes: Run(stack, environment, model_dir(), tmp_path, **changes)


@pytest.mark.timeout(900)
def test_a_tokenizer_and_a_worker_die_and_the_run_heals(head, new_run):
    run = new_run(head, strategy="zero2", max_steps=120)
    run.start()
    run.wait_for_step(10)
    run.kill("tokenizer")
    run.wait_for_step(60)
    run.kill("worker")
    stdout = run.finish()
    assert "A worker died" in stdout and "Resuming from" in stdout


@chaos
@pytest.mark.timeout(900)
def test_the_pool_s_read_task_dies_and_no_window_is_skipped(head, new_run):
    run = new_run(head, max_steps=200)
    run.start()
    run.wait_for_step(20)
    [reader] = run.wait(lambda: clusters.actors(head, "QueuedWindows"))
    reader.kill()
    assert "read task died" in run.finish()


@chaos
@pytest.mark.timeout(900)
def test_a_killed_controller_does_not_keep_the_workers_cpus(head, new_run):
    """This head has no dashboard, without which Ray Train does not notice that its controller has died."""
    run = new_run(head, max_steps=100, wait_minutes=1)
    run.start()
    run.wait_for_step(10)
    [controller] = clusters.actors(head, "TrainController")
    controller.kill()
    assert "Resuming from" in run.finish()


@chaos
@pytest.mark.timeout(2400)
@pytest.mark.parametrize("packing", [False, True])
def test_kills_at_chosen_and_at_random_moments(head, new_run, packing):
    rng = random.Random(f"{os.environ.get('CHAOS_SEED')} {packing}")
    packed = {"packing": True, "max_length": 64, "global_batch_size": 5, "strategy": "fsdp"}
    run = new_run(head, max_steps=500, **packed if packing else {})
    run.start()
    moments = {
        "in an epoch": lambda: (run.wait_for_step(), time.sleep(rng.random() / 2)),
        "at an epoch's end": lambda: (run.wait_for_step(), run.wait(lambda: "eval_loss" in run.metrics()[-1])),
        "in a save": run.wait_for_a_save,
    }
    kills = [(victim, moment) for victim in (*ACTORS, "job") for moment in moments]
    rng.shuffle(kills)
    run.wait_for_step(8)
    for victim, moment in kills:
        moments[moment]()
        print(f"killing the {victim} {moment}, after step {run.metrics()[-1]['step']}", flush=True)
        workers = clusters.actors(head, ACTORS["worker"])
        run.kill(victim, rng)
        if victim != "tokenizer":
            assert not psutil.wait_procs(workers, 90)[1], "workers outlived their attempt"
    run.finish()


@chaos
@pytest.mark.timeout(900)
def test_the_whole_cycle_on_s3(s3, new_run):
    with clusters.head(cpus=3) as head:
        run = new_run(head, output_dir="s3://bucket/cycle", save_steps=20, max_steps=400, save_only_model=True)
        run.start()
        run.wait(lambda: storage.children("s3://bucket/cycle/checkpoints")[1:])
        run.process.send_signal(signal.SIGTERM)
        assert "Run the same command to resume." in run.process.communicate(timeout=90)[1]
        assert run.process.returncode == 1
        run.start()
        newest = storage.children("s3://bucket/cycle/checkpoints")[-1]
        run.wait(lambda: storage.children("s3://bucket/cycle/checkpoints")[0] > newest)
        run.kill("job")
        assert "Resuming from s3://bucket/cycle/checkpoints/" in run.finish()
        assert len(storage.children("s3://bucket/cycle/checkpoints")) == 2
        run.start()
        assert "already finished" in run.process.communicate()[0]


@chaos
@pytest.mark.timeout(900)
@pytest.mark.parametrize("victim", ["worker", "job"])
def test_a_kill_while_the_final_model_is_stored(s3, new_run, tmp_path, victim):
    model = f"s3://bucket/final-{victim}/model"
    with ExitStack() as stack:
        gate = stack.enter_context(stores.gate(s3["AWS_ENDPOINT_URL"].removeprefix("http://")))
        head = stack.enter_context(clusters.head(cpus=3, variables={"AWS_ENDPOINT_URL": f"http://{gate.host}"}))
        run = new_run(head, output_dir=f"s3://bucket/final-{victim}", max_steps=16)
        run.start()
        run.wait(lambda: storage.children(model))
        # The upload must last until the kill.
        gate.delay = 1
        run.wait(lambda: len(storage.children(model)) > 1)
        assert UNFINISHED_FILE in storage.children(model)
        run.kill(victim)
        gate.delay = 0
        assert "Resuming from" in run.finish()
    assert sorted(storage.children(model)) == sorted(os.listdir(tmp_path / "whole/model"))


@chaos
@pytest.mark.timeout(900)
def test_a_second_run_is_refused_and_a_stall_ends_in_a_message(head, new_run):
    run = new_run(head, max_steps=10**6, stall_minutes=0.3, max_failures=0)
    run.start()
    run.wait_for_step(10)
    second = clusters.rayft("train", environment=head, **run.settings)
    assert (second.returncode, "Another run is using" in second.stderr) == (2, True)
    workers = clusters.actors(head, ACTORS["worker"])
    workers[0].suspend()
    stderr = run.process.communicate(timeout=90)[1]
    assert run.process.returncode == 1, stderr
    assert "has stalled" in stderr and "does not answer" in stderr
    assert not psutil.wait_procs(workers, 60)[1]


DRAIN = """
import time, ray
ray.init()
node = next(node for node in ray.nodes() if node["Alive"] and node["Resources"]["CPU"] == 2)
deadline = int(time.time() * 1000) + 60_000
gcs = ray._private.worker.global_worker.gcs_client
preemption = 2
assert gcs.drain_node(node["NodeID"], preemption, b"spot", deadline)[0]
"""


@chaos
@pytest.mark.timeout(1200)
def test_an_elastic_run_is_warned_loses_a_node_and_gains_one(new_run):
    with clusters.head(cpus=1) as head, clusters.node(head, cpus=2) as node:
        run = new_run(head, num_workers="1:3", lora_dropout=0, strategy="zero2", save_steps=10**6, max_steps=900)
        run.start()
        run.wait_for_step(20)
        drained = clusters.run([sys.executable, "-c", DRAIN], head)
        assert drained.returncode == 0, drained.stderr
        run.wait(lambda: list(run.folder.glob("out/checkpoints/*/checkpoint.json")))
        workers = clusters.actors(head, ACTORS["worker"])
        clusters.end(node)
        psutil.wait_procs(workers, 120)
        run.wait_for_step()
        with clusters.node(head, cpus=1):
            stdout = run.finish(exactly=False)
    assert [line.split()[2] for line in stdout.splitlines() if line.startswith("Training on")][-1] == "2"
    assert all(f"Training on {count} of" in stdout for count in (3, 1))
    assert "about to be taken away" in stdout
