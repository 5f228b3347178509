"""Real processes, killed by their id, in runs of the real command. Each run must end as an unbroken one does."""

import json
import os
import random
import signal
import sys
import time
from contextlib import ExitStack, suppress

import psutil
import pytest
from support import clusters, plain, ranks, tiny

from rayft import storage

pytestmark = pytest.mark.ray
chaos = pytest.mark.chaos
ACTORS = {"worker": "RayTrainWorker", "tokenizer": "MapWorker", "coordinator": "ray::Coordinator"}
FIGURES = ("step", "loss", "grad_norm", "eval_loss", "learning_rate", "examples", "tokens", "epoch")


class Run:
    """A command that can be started again and again, and the same run without Ray or faults."""

    def __init__(self, stack, environment, model, folder, **changes):
        rows = [row | {"unused": "x" * 20_000} for row in tiny.numbered(117)]
        rows[50] = "{broken"
        self.settings = {"model": model, "dataset": tiny.write_jsonl(folder / "rows.jsonl", rows), "num_workers": 2}
        self.settings |= {"global_batch_size": 8, "learning_rate": 1e-3, "lora_dropout": 0.1, "save_steps": 7}
        self.settings |= {"split_dataset_ratio": 0.05, "max_steps": 300, "save_total_limit": 2, "max_failures": 99}
        self.settings |= {"output_dir": str(folder / "out"), "dataset_num_proc": 1} | changes
        self.stack = stack
        self.environment = environment
        self.folder = folder

    def start(self, **changes):
        words = [clusters.BIN / "rayft", "train", *clusters.flags(self.settings | changes)]
        self.process = self.stack.enter_context(clusters.running(words, self.environment))

    def read(self, name):
        with suppress(FileNotFoundError):
            return storage.read(storage.join(self.settings["output_dir"], name))
        return b""

    def metrics(self):
        return [json.loads(line) for line in self.read("metrics.jsonl").splitlines(True) if line.endswith(b"\n")]

    def wait(self, condition, seconds=240):
        def check():
            assert self.process.poll() is None, self.process.communicate()
            return condition()

        return clusters.wait_for(check, seconds, pause=0.01)

    def wait_for_step(self, step=0):
        """Until a step from `step` on has been taken after this call."""
        since = time.time()
        return self.wait(lambda: [m for m in self.metrics()[-1:] if m["step"] >= step and m["time"] > since])[0]["step"]

    def wait_for_a_save(self):
        """Until a checkpoint is begun and not yet whole."""
        folders = self.folder / "out/checkpoints"
        self.wait_for_step()
        self.wait(lambda: [f for f in folders.glob("*") if not (f / "checkpoint.json").exists()])

    def kill(self, victim, rng=random):
        if victim == "job":
            self.process.kill()
            self.process.wait()
            self.start()
        else:
            rng.choice(self.wait(lambda: clusters.actors(self.environment, ACTORS[victim]))).kill()

    def finish(self, exactly=True):
        stdout, stderr = self.process.communicate(timeout=400)
        assert self.process.returncode == 0, stderr
        whole = self.folder / "whole"
        plainly = {"output_dir": whole} | ({} if exactly else {"num_workers": 1, "strategy": "ddp"})
        wanted = ranks.train(**self.settings | plainly)
        metrics = self.metrics()
        plain.assert_same_steps(metrics, [line for line in wanted if "loss" in line])
        for name in FIGURES if exactly else FIGURES[4:]:
            assert [line.get(name) for line in metrics] == [line.get(name) for line in wanted], name
        assert self.read("rejected.jsonl") == (whole / "rejected.jsonl").read_bytes() != b""
        weights = "model/adapter_model.safetensors"
        assert not exactly or self.read(weights) == (whole / weights).read_bytes()
        return stdout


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
