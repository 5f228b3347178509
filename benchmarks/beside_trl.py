"""Runs rayft and some tunings of TRL in turn on the same rows, and makes a table of their speeds.

A candidate is one way to run TRL, as NAME=NUMBER with commas between. Every benchmark has these names:
  micro=1        rows in a micro-batch
  ranks=1        processes, which divide the cores
  allocator=1    0 leaves out what rayft tells glibc by itself
  labels_only=0  1 patches TRL to run the output layer at labels only, as it does on a GPU
"""

import argparse
import json
import os
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from statistics import median
from typing import Self

from running import BENCH, HERE, run_peer, run_rayft
from workload import total, write_lines

# Rounding stays far below this. Other rows, labels or adapters do not.
LOSS_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Candidate:
    micro: int = 1
    ranks: int = 1
    allocator: int = 1
    labels_only: int = 0

    @classmethod
    def parse(cls, text: str) -> Self:
        words = (word.split("=") for word in text.split(","))
        return cls(**{name: int(value) for name, value in words})

    @property
    def name(self) -> str:
        shown = [option.name for option in fields(self) if getattr(self, option.name) != option.default]
        words = [f"{name}={getattr(self, name)}" for name in dict.fromkeys(["micro", *shown])]
        return f"TRL, {','.join(words)}"


@dataclass(kw_only=True)
class Run:
    # Without the first step, which warms up.
    rows_per_second: float
    losses: list[float]
    # The part of that time in which the steps waited for data. Only rayft reports it.
    waiting: float = 0.0


def add_options(parser: argparse.ArgumentParser, kind: type[Candidate], candidates: list[str], batch: int) -> None:
    cores = len(os.sched_getaffinity(0))
    parser.add_argument("--trl_only", action="store_true", help="leave out rayft, to compare candidates")
    parser.add_argument("--candidates", type=kind.parse, nargs="+", default=list(map(kind.parse, candidates)))
    parser.add_argument("--batch", type=int, default=batch, help="rows in a step")
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one that warms up")
    parser.add_argument("--rounds", type=int, default=3, help="turns that each tool gets")
    parser.add_argument("--seed", type=int, default=0, help="of the rows and their order")
    parser.add_argument("--threads", type=int, default=cores, choices=range(1, cores + 1), metavar="CORES")
    parser.add_argument("--timeout", type=float, default=1800, help="most seconds for one run")
    # Each tool runs in a folder of its own. Links stay, or Python would lose its virtual environment.
    parser.add_argument("--rayft_python", type=os.path.abspath, default=sys.executable)
    parser.add_argument("--trl_python", type=os.path.abspath, default=sys.executable)


def check_options(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    if min(options.batch, options.steps, options.rounds) < 1:
        parser.error("--batch, --steps and --rounds must be at least 1")
    for tuning in options.candidates:
        if not 1 <= tuning.ranks <= options.threads:
            parser.error(f"{tuning.name}: ranks must be from 1 to --threads")
        if tuning.micro < 1 or options.batch % (tuning.micro * tuning.ranks):
            parser.error(f"{tuning.name}: micro x ranks must divide --batch")


@dataclass(kw_only=True)
class Comparison:
    model: str
    # In peers/.
    peer_script: str
    # Both tools have these names.
    settings: dict
    rayft_settings: dict
    options: argparse.Namespace
    _table: list[str] = field(default_factory=list)
    _notes: list[str] = field(default_factory=list)
    _largest_gap: float = 0.0

    def __post_init__(self) -> None:
        # Both tools inherit this, and rayft counts its threads from it.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: self.options.threads])
        BENCH.mkdir(exist_ok=True)

    def measure(self, title: str, rows: list[dict], target: float, description: str) -> dict[str, list[Run]]:
        """By the tool's name. The first rows make the step that warms up."""
        runs = defaultdict(list)
        with tempfile.TemporaryDirectory() as folder:
            file = write_lines(Path(folder, "rows.jsonl"), rows)
            for _ in range(self.options.rounds):
                for name, run in self._one_round(file, timed_rows=len(rows) - self.options.batch):
                    print(f"{title} | {name} | {run.rows_per_second:.3f}", file=sys.stderr, flush=True)
                    runs[name].append(run)
        self._table += _table_lines(title, runs, target)
        steps = zip(*(run.losses for own in runs.values() for run in own), strict=True)
        gap = max(max(losses) - min(losses) for losses in steps)
        self._largest_gap = max(self._largest_gap, gap)
        self.note(f"{title}: {description}. The losses differ by at most {gap:.1e}.")
        return dict(runs)

    def note(self, text: str) -> None:
        self._notes.append(text)

    def report(self) -> None:
        header = ["| Workload | Tool | Rows/s | Range | rayft / TRL | Target | Losses |", "|---" * 7 + "|"]
        print(*header, *self._table, "", *self._notes, sep="\n")
        if self._largest_gap > LOSS_TOLERANCE:
            raise SystemExit("The losses differ, so the runs did not do the same work.")

    def _one_round(self, rows: Path, timed_rows: int) -> Iterator[tuple[str, Run]]:
        if not self.options.trl_only:
            yield "rayft", self._run_rayft(rows, timed_rows)
        for tuning in self.options.candidates:
            yield tuning.name, self._run_trl(tuning, rows, timed_rows)

    def _run_rayft(self, rows: Path, timed_rows: int) -> Run:
        settings = self.settings | self.rayft_settings | {"model": self.model, "dataset": rows}
        settings |= {"global_batch_size": self.options.batch, "shuffle": "false", "warmup_ratio": 0}
        steps = run_rayft(self.options.rayft_python, settings, self.options.timeout)
        seconds = total(steps, "step_seconds")
        return Run(
            rows_per_second=timed_rows / seconds,
            losses=[step["loss"] for step in steps],
            waiting=total(steps, "data_wait_seconds") / seconds,
        )

    def _run_trl(self, tuning: Candidate, rows: Path, timed_rows: int) -> Run:
        order = asdict(tuning) | {"model": self.model, "rows": str(rows), "settings": self.settings}
        order |= {"batch": self.options.batch, "threads": self.options.threads}
        command = [self.options.trl_python, HERE / "peers" / self.peer_script, json.dumps(order)]
        result = run_peer(command, bool(tuning.allocator), self.options.timeout)
        return Run(rows_per_second=timed_rows / result["seconds"], losses=result["losses"])


def _table_lines(title: str, runs: dict[str, list[Run]], target: float) -> Iterator[str]:
    """The fastest first. The target is met if it is met beside the first of TRL's lines."""
    speeds = {name: [run.rows_per_second for run in own] for name, own in runs.items()}
    medians = {name: median(values) for name, values in speeds.items()}
    for name in sorted(medians, key=medians.get, reverse=True):
        cells = [title, name, f"{medians[name]:.3f}", f"{min(speeds[name]):.3f} to {max(speeds[name]):.3f}"]
        if name != "rayft" and "rayft" in medians:
            ratio = medians["rayft"] / medians[name]
            verdict = "met" if ratio >= target else "missed"
            cells += [f"{ratio:.2f}x", f"{target}x, {verdict}"]
        else:
            cells += ["", ""]
        cells.append(" ".join(f"{loss:.4f}" for loss in runs[name][0].losses))
        yield f"| {' | '.join(cells)} |"
