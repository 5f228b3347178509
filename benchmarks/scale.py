"""Whether start-up time, memory and disk grow with the data or with max_length.

    python benchmarks/scale.py start    `rayft train` for 20 steps on 20k, 200k and 2M rows, and at two max_lengths
    python benchmarks/scale.py hub      the same on 20k and 2M rows, from a local server that speaks the hub's protocol
    python benchmarks/scale.py pass     all 2M rows through the tokenizer pool and the coordinator, to one rank
    python benchmarks/scale.py resume   the first step of a new run on 1M rows, and of one that resumes 90% into them
    python benchmarks/scale.py wait     the fraction of 150 steps spent waiting for data, which come from four windows

Add --folder DIR to keep the generated files (2.5 GB) for the next time.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from statistics import median

from workload import tree_memory, write_rows, write_small_model

SIZES = (20_000, 200_000, 2_000_000)


def train_command(model: Path, rows: Path | str, output_dir: str, **settings: int) -> list[str]:
    command = [sys.executable, "-m", "rayft", "train", "--address", "local"]
    for name, value in {"model": model, "dataset": rows, "output_dir": output_dir, **settings}.items():
        command += [f"--{name}", str(value)]
    return command


def read_metrics(output_dir: str) -> list[dict]:
    return [json.loads(line) for line in Path(output_dir, "metrics.jsonl").read_text().splitlines()]


def train(model: Path, rows: Path | str, max_length: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
        output_dir = f"{scratch}/out"
        command = train_command(model, rows, output_dir, max_steps=20, global_batch_size=16, max_length=max_length)
        # Whatever the run writes, temporary or cached, lands under `scratch`.
        environment = os.environ | dict.fromkeys(["TMPDIR", "HF_HOME", "XDG_CACHE_HOME"], scratch)
        started = time.time()
        memory = 0
        disk = 0
        for now in tree_memory(subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL)):
            used = subprocess.run(["du", "-sk", scratch], capture_output=True).stdout.split()[0]
            memory = max(memory, now)
            disk = max(disk, int(used))
        steps = read_metrics(output_dir)
    return {
        "first step, s": steps[0]["time"] - started,
        "next steps, s": steps[-1]["time"] - steps[0]["time"],
        "peak memory, MiB": memory / 2**20,
        "peak disk, MiB": disk / 2**10,
    }


def start(model: Path, files: dict[int, Path], rounds: int) -> None:
    cases = [(count, 2048) for count in SIZES] + [(SIZES[0], 120_000)]
    compare_starts(model, files, cases, rounds)


def start_from_hub(model: Path, files: dict[int, Path], rounds: int) -> None:
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from support import servers

    repos = {f"org/rows{count}": (None, {"train.jsonl": path.read_bytes()}) for count, path in files.items()}
    with servers.hub(repos) as host:
        os.environ |= {"HF_ENDPOINT": f"http://{host}", "HF_TOKEN": "dummy"}
        names = {count: f"org/rows{count}" for count in files}
        compare_starts(model, names, [(count, 2048) for count in files], rounds)


def compare_starts(model: Path, data: Mapping[int, Path | str], cases: list[tuple[int, int]], rounds: int) -> None:
    """Each case is a number of rows and a max_length."""
    runs = [{case: train(model, data[case[0]], case[1]) for case in cases} for _ in range(rounds)]
    for case in cases:
        print(f"{case[0]:,} rows, max_length {case[1]:,}")
        for name in runs[0][case]:
            value = median(run[case][name] for run in runs)
            base = median(run[cases[0]][name] for run in runs)
            print(f"  {name:<18}{value:9.1f}{value / base:7.2f}x")


def resume(model: Path, rows: Path, rounds: int) -> None:
    """Training that far would take hours, so a real checkpoint's cursor is moved there."""
    from rayft.data.sources.base import CHUNK_BYTES
    from rayft.data.windows import WINDOW_CHUNKS

    def first_step(folder: str, step: int) -> float:
        started = time.time()
        process = subprocess.Popen(train_command(model, rows, folder), stdout=subprocess.DEVNULL)
        metrics = Path(folder, "metrics.jsonl")
        while not (metrics.exists() and metrics.read_text().count("\n") > step):
            assert process.poll() is None
            time.sleep(0.5)
        process.terminate()
        process.wait()
        line = read_metrics(folder)[step]
        print(f"step {line['step']} at epoch {line['epoch']:.2f} after {line['time'] - started:.1f} s", flush=True)
        return line["time"] - started

    ratios = []
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as folder:
            new = first_step(folder, 0)
            path = max(Path(folder).glob("checkpoints/*/checkpoint.json"))
            index = json.loads(path.read_text())
            cursor = index["state"]["cursor"]
            window = int(0.9 * rows.stat().st_size / CHUNK_BYTES / WINDOW_CHUNKS)
            cursor |= {"place": [0, window, 700, 0], "epoch": 0.9, "progress": 0.9}
            path.write_text(json.dumps(index))
            ratios.append(first_step(folder, cursor["step"]) / new)
    print(f"resumed / new: median {median(ratios):.2f}, from {min(ratios):.2f} to {max(ratios):.2f}")


def wait(model: Path, rows: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(train_command(model, rows, folder, max_steps=150), check=True, stdout=sys.stderr)
        steps = read_metrics(folder)[1:]
    tokens = sum(step["tokens"] for step in steps)
    waited = sum(step["data_wait_seconds"] for step in steps)
    seconds = sum(step["step_seconds"] for step in steps)
    print(f"waiting: {waited / seconds:.2%}, at {tokens / seconds:,.0f} tokens/s")


def drain(model: str, rows: str) -> None:
    from rayft import Config
    from rayft.cluster.connection import connect
    from rayft.data.loader import LoaderSpec, receive, start_coordinator
    from rayft.data.partition import Partitioner
    from rayft.data.placement import PoolSize
    from rayft.data.rejects import RowStats
    from rayft.data.startup import open_data
    from rayft.data.steps import Cursor

    config = Config(model=model, dataset=rows, global_batch_size=512, max_length=2048)
    data = open_data(config)
    with connect("local"):
        spec = LoaderSpec(
            config=config,
            train=data.train,
            validation=None,
            tokenizer_spec=data.tokenizer_spec,
            rules=data.rules,
            pool=PoolSize(least=2, most=2),
        )
        coordinator = start_coordinator(ranks=1)
        coordinator.run.remote(spec, Partitioner(ranks=1, micro_batch_tokens=4096), Cursor(), RowStats())
        print("examples:", sum(batch.info.examples for batch in receive(coordinator, 0)))


def full_pass(model: Path, rows: Path) -> None:
    process = subprocess.Popen([sys.executable, __file__, "drain", model, rows], stderr=subprocess.DEVNULL)
    samples = list(tree_memory(process))
    tenths = [max(samples[len(samples) * n // 10 : len(samples) * (n + 1) // 10]) >> 20 for n in range(10)]
    print(f"peak memory in each tenth of the pass, MiB: {tenths}; last / second: {tenths[-1] / tenths[1]:.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["start", "hub", "pass", "resume", "wait"])
    parser.add_argument("--folder", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.folder or Path(scratch)
        model = write_small_model(folder / "model")

        def file(count: int) -> Path:
            path = folder / f"{count}.jsonl"
            return path if path.exists() else write_rows(path, count)

        if options.what == "start":
            start(model, {count: file(count) for count in SIZES}, options.rounds)
        elif options.what == "hub":
            start_from_hub(model, {count: file(count) for count in (SIZES[0], SIZES[-1])}, options.rounds)
        elif options.what == "resume":
            resume(model, file(1_000_000), options.rounds)
        elif options.what == "wait":
            wait(model, file(SIZES[0]))
        else:
            full_pass(model, file(SIZES[-1]))


if __name__ == "__main__":
    if sys.argv[1:2] == ["drain"]:
        drain(*sys.argv[2:])
    else:
        main()
