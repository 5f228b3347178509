"""Questions on pictures in rayft and in a tuned TRL, in turn, on the same model, adapter, rows, steps and cores.

python benchmarks/images.py                        made-up pictures
python benchmarks/images.py --data chats.jsonl     rows of `images` and `messages`: one picture, question and answer
python benchmarks/images.py --trl_only --workloads one --candidates micro=1 micro=3,workers=1 ranks=2

The first step warms up, on pictures of its own. So the timed steps include the first sight of each of theirs.

A candidate is one way to run TRL, as NAME=NUMBER with commas between:
  micro=1        rows in a micro-batch
  workers=0      the data loader's processes
  ranks=1        processes, which divide the cores
  allocator=1    0 leaves out what rayft tells glibc by itself
  labels_only=0  1 patches TRL to run the output layer at labels only, as it does on a GPU
"""

import argparse
import json
import os
import random
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from statistics import mean, median

from compare import BENCH, HERE, running
from huggingface_hub import snapshot_download
from PIL import Image, ImageDraw
from workload import total, write_lines

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
# Rank 8 on the linear layers of the language model.
TRAINABLE_PARAMS = 2_442_240
TITLES = {"one": "one question per picture", "several": "several questions per picture"}
TARGETS = {"one": 1.3, "several": 2.5}
MOST_WAITING = 0.02
CANDIDATES = ["micro=1,ranks=2,labels_only=1"]
COLORS = ("red", "green", "blue", "yellow", "white", "purple")
# Rounding stays far below this. Other rows, pixels, labels or adapters do not.
LOSS_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Candidate:
    micro: int = 1
    workers: int = 0
    ranks: int = 1
    allocator: int = 1
    labels_only: int = 0

    @property
    def name(self) -> str:
        shown = [field.name for field in fields(self) if getattr(self, field.name) != field.default]
        words = [f"{name}={getattr(self, name)}" for name in dict.fromkeys(["micro", *shown])]
        return f"TRL, {','.join(words)}"


@dataclass(kw_only=True)
class Run:
    seconds: float
    losses: list[float]
    # Only rayft reports it.
    wait_seconds: float = 0.0


def candidate(text: str) -> Candidate:
    words = (word.split("=") for word in text.split(","))
    return Candidate(**{name: int(value) for name, value in words})


def chat(picture: Path, question: str, answer: str) -> dict:
    messages = [{"role": "user", "content": f"<image>{question}"}, {"role": "assistant", "content": answer}]
    return {"messages": messages, "images": [str(picture)]}


def made_up_pictures(folder: Path, options: argparse.Namespace) -> list[list[dict]]:
    """For each picture, its rows. It has one shape on a dark ground."""
    rng = random.Random(options.seed)
    pictures = []
    for number in range(options.batch + max(options.steps * options.batch, options.pictures)):
        color = rng.choice(COLORS)
        shape = rng.choice(["circle", "square"])
        left = rng.randrange(40)
        top = rng.randrange(40)
        picture = Image.new("RGB", (64, 64), tuple(rng.choices(range(48), k=3)))
        canvas = ImageDraw.Draw(picture)
        draw = canvas.ellipse if shape == "circle" else canvas.rectangle
        draw([left, top, left + 20, top + 20], fill=color)
        path = folder / f"{number}.png"
        picture.save(path)
        answers = {"what is the color of the shape?": color, f"what is the {color} shape?": shape}
        for other in COLORS:
            for kind in ("circle", "square", "shape"):
                is_there = other == color and kind in (shape, "shape")
                answers[f"does the image contain a {other} {kind}?"] = "yes" if is_there else "no"
        pictures.append([chat(path, question, answers[question]) for question in rng.sample(list(answers), 20)])
    return pictures


def real_pictures(path: Path, options: argparse.Namespace) -> list[list[dict]]:
    """For each picture, its rows. The pictures are in a seeded order."""
    by_picture: dict[Path, list[dict]] = {}
    for line in filter(str.strip, path.read_text().splitlines()):
        row = json.loads(line)
        if len(row.get("images", [])) != 1 or len(row.get("messages", [])) != 2:
            raise SystemExit(f"Each row of {path} needs one path in images, and a question and an answer in messages.")
        picture = (path.parent / row["images"][0]).resolve()
        question, answer = (message["content"] for message in row["messages"])
        by_picture.setdefault(picture, []).append(chat(picture, question.replace("<image>", "").strip(), answer))
    pictures = list(by_picture.values())
    random.Random(options.seed).shuffle(pictures)
    return pictures


def rows_of(workload: str, pictures: list[list[dict]], options: argparse.Namespace) -> list[dict]:
    """Shuffled here, so that both tools have the same steps."""
    questions = options.questions if workload == "several" else 1
    count = options.pictures if workload == "several" else options.steps * options.batch
    warm_up = [rows[0] for rows in pictures[: options.batch]]
    usable = [rows[:questions] for rows in pictures[options.batch :] if len(rows) >= questions]
    if len(usable) < count:
        raise SystemExit("Too few pictures have enough questions. Lower --steps, --pictures or --questions.")
    timed = [row for rows in usable[:count] for row in rows]
    random.Random(options.seed).shuffle(timed)
    return warm_up + timed


def describe(timed: list[dict], batch: int) -> str:
    pictures = [row["images"][0] for row in timed]
    per_step = mean(len(set(pictures[start : start + batch])) for start in range(0, len(pictures), batch))
    return f"{len(timed)} timed rows on {len(set(pictures))} pictures; a step of {batch} has {per_step:.1f} pictures"


def common_settings() -> dict:
    """Both tools have these names."""
    return {"num_train_epochs": 1, "learning_rate": 1e-4, "lr_scheduler_type": "constant", "seed": 42}


def run_rayft(model: str, rows: Path, options: argparse.Namespace) -> Run:
    settings = common_settings() | {"model": model, "dataset": rows, "address": "local"}
    settings |= {"global_batch_size": options.batch, "shuffle": "false", "warmup_ratio": 0}
    settings["processor_kwargs"] = json.dumps({"do_image_splitting": False})
    flags = [f"--{name}={value}" for name, value in settings.items()]
    with running([options.rayft_python, "-m", "rayft", "train", *flags]) as (process, folder):
        assert process.wait(options.timeout) == 0, f"rayft failed: see {BENCH}/last.log"
        lines = [json.loads(line) for line in (folder / "output/metrics.jsonl").read_text().splitlines()]
    said = (BENCH / "last.log").read_text()
    assert f"{TRAINABLE_PARAMS:,} trainable parameters" in said and "float32" in said, "other LoRA or precision"
    steps = [line for line in lines if "loss" in line]
    return Run(
        seconds=total(steps, "step_seconds"),
        losses=[step["loss"] for step in steps],
        wait_seconds=total(steps, "data_wait_seconds"),
    )


def run_trl(tuning: Candidate, model: str, rows: Path, options: argparse.Namespace) -> Run:
    order = asdict(tuning) | {"model": model, "rows": str(rows), "settings": common_settings()}
    order |= {"batch": options.batch, "threads": options.threads}
    command = [options.trl_python, HERE / "peers/images.py", json.dumps(order)]
    with running(command, bool(tuning.allocator)) as (process, folder):
        assert process.wait(options.timeout) == 0, f"TRL failed: see {BENCH}/last.log"
        result = json.loads((folder / "result.json").read_text())
    found = (result["trained"], *result["precision"])
    assert found == (TRAINABLE_PARAMS, "torch.float32"), f"other LoRA or precision: {found}"
    return Run(seconds=result["seconds"], losses=result["losses"])


def one_round(model: str, rows: Path, options: argparse.Namespace) -> Iterator[tuple[str, Run]]:
    if not options.trl_only:
        yield "rayft", run_rayft(model, rows, options)
    for tuning in options.candidates:
        yield tuning.name, run_trl(tuning, model, rows, options)


def table_lines(workload: str, runs: dict[str, list[Run]], timed_rows: int) -> Iterator[str]:
    """The fastest first. The target is met if it is met beside the first of TRL's lines."""
    speeds = {name: [timed_rows / run.seconds for run in own] for name, own in runs.items()}
    medians = {name: median(values) for name, values in speeds.items()}
    for name in sorted(medians, key=medians.get, reverse=True):
        cells = [TITLES[workload], name, f"{medians[name]:.3f}", f"{min(speeds[name]):.3f} to {max(speeds[name]):.3f}"]
        if name != "rayft" and "rayft" in medians:
            ratio = medians["rayft"] / medians[name]
            verdict = "met" if ratio >= TARGETS[workload] else "missed"
            cells += [f"{ratio:.2f}x", f"{TARGETS[workload]}x, {verdict}"]
        else:
            cells += ["", ""]
        cells.append(" ".join(f"{loss:.4f}" for loss in runs[name][0].losses))
        yield f"| {' | '.join(cells)} |"


def describe_waiting(runs: list[Run]) -> str:
    share = sum(run.wait_seconds for run in runs) / sum(run.seconds for run in runs)
    verdict = "met" if share < MOST_WAITING else "missed"
    return f"rayft waits for data {share:.2%} of the time (target: under {MOST_WAITING:.0%}, {verdict})."


def loss_gap(runs: dict[str, list[Run]]) -> float:
    steps = zip(*(run.losses for own in runs.values() for run in own), strict=True)
    return max(max(losses) - min(losses) for losses in steps)


def parse_options() -> argparse.Namespace:
    cores = len(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, metavar="FILE", help="real rows, JSONL")
    parser.add_argument("--workloads", nargs="+", choices=TITLES, default=list(TITLES), help="questions per picture")
    parser.add_argument("--trl_only", action="store_true", help="leave out rayft, to compare candidates")
    parser.add_argument("--candidates", type=candidate, nargs="+", default=list(map(candidate, CANDIDATES)))
    parser.add_argument("--batch", type=int, default=6, help="rows in a step")
    parser.add_argument("--steps", type=int, default=3, help="timed steps with one question per picture")
    parser.add_argument("--pictures", type=int, default=3, help="in the timed epoch with several questions")
    parser.add_argument("--questions", type=int, default=10, help="on each of those pictures")
    parser.add_argument("--rounds", type=int, default=1, help="turns that each tool gets")
    parser.add_argument("--seed", type=int, default=0, help="of the pictures and the order")
    parser.add_argument("--threads", type=int, default=cores, choices=range(1, cores + 1), metavar="CORES")
    parser.add_argument("--timeout", type=float, default=1800, help="most seconds for one run")
    # Each tool runs in a folder of its own. Links stay, or Python would lose its virtual environment.
    parser.add_argument("--rayft_python", type=os.path.abspath, default=sys.executable)
    parser.add_argument("--trl_python", type=os.path.abspath, default=sys.executable)
    options = parser.parse_args()
    if min(options.batch, options.steps, options.pictures, options.questions, options.rounds) < 1:
        parser.error("--batch, --steps, --pictures, --questions and --rounds must be at least 1")
    if "several" in options.workloads and options.pictures * options.questions % options.batch:
        parser.error("--batch must divide --pictures x --questions, or the tools would end the epoch differently")
    for tuning in options.candidates:
        if not 1 <= tuning.ranks <= options.threads:
            parser.error(f"{tuning.name}: ranks must be from 1 to --threads")
        if tuning.micro < 1 or options.batch % (tuning.micro * tuning.ranks):
            parser.error(f"{tuning.name}: micro x ranks must divide --batch")
    return options


def measure(model: str, workload: str, rows: list[dict], options: argparse.Namespace) -> dict[str, list[Run]]:
    runs: dict[str, list[Run]] = {}
    with tempfile.TemporaryDirectory() as folder:
        file = write_lines(Path(folder, "rows.jsonl"), rows)
        for _ in range(options.rounds):
            for name, run in one_round(model, file, options):
                speed = (len(rows) - options.batch) / run.seconds
                print(f"{TITLES[workload]} | {name} | {speed:.3f}", file=sys.stderr, flush=True)
                runs.setdefault(name, []).append(run)
    return runs


def main() -> None:
    options = parse_options()
    # Both tools inherit this, and rayft counts its threads from it.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: options.threads])
    BENCH.mkdir(exist_ok=True)
    model = snapshot_download(MODEL, allow_patterns=["*.json", "merges.txt", "model.safetensors"])

    table = ["| Workload | Tool | Rows/s | Range | rayft / TRL | Target | Losses |", "|---" * 7 + "|"]
    notes = []
    largest_gap = 0.0
    with tempfile.TemporaryDirectory() as folder:
        pictures = real_pictures(options.data, options) if options.data else made_up_pictures(Path(folder), options)
        workloads = {workload: rows_of(workload, pictures, options) for workload in options.workloads}
        for workload, rows in workloads.items():
            timed = rows[options.batch :]
            runs = measure(model, workload, rows, options)
            table += table_lines(workload, runs, len(timed))
            gap = loss_gap(runs)
            largest_gap = max(largest_gap, gap)
            summary = describe(timed, options.batch)
            notes.append(f"{TITLES[workload]}: {summary}. The losses differ by at most {gap:.1e}.")
            if "rayft" in runs:
                notes.append(f"{TITLES[workload]}: {describe_waiting(runs['rayft'])}")
    print(*table, "", *notes, sep="\n")
    if largest_gap > LOSS_TOLERANCE:
        raise SystemExit("The losses differ, so the runs did not do the same work.")


if __name__ == "__main__":
    main()
