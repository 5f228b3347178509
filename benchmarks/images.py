"""Questions on pictures in rayft and in a tuned TRL, in turn, on the same model, adapter, rows, steps and cores.

python benchmarks/images.py                        made-up pictures
python benchmarks/images.py --data chats.jsonl     rows of `images` and `messages`: one picture, question and answer
python benchmarks/images.py --trl_only --workloads one --candidates micro=1 micro=3,workers=1 ranks=2

The first step warms up, on pictures of its own. So the timed steps include the first sight of each of theirs.

Beside the names in beside_trl.py, a candidate has:
  workers=0      the data loader's processes
"""

import argparse
import json
import random
import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import mean

import beside_trl
from beside_trl import Comparison
from huggingface_hub import snapshot_download
from PIL import Image, ImageDraw

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
TITLES = {"one": "one question per picture", "several": "several questions per picture"}
TARGETS = {"one": 1.3, "several": 2.5}
MOST_WAITING = 0.02
CANDIDATES = ["micro=1,ranks=2,labels_only=1"]
COLORS = ("red", "green", "blue", "yellow", "white", "purple")
SETTINGS = {"num_train_epochs": 1, "learning_rate": 1e-4, "lr_scheduler_type": "constant", "seed": 42}


@dataclass(frozen=True)
class Candidate(beside_trl.Candidate):
    workers: int = 0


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


def describe_waiting(runs: list[beside_trl.Run]) -> str:
    share = max(run.waiting for run in runs)
    verdict = "met" if share < MOST_WAITING else "missed"
    return f"rayft waits for data at most {share:.2%} of the time (target: under {MOST_WAITING:.0%}, {verdict})."


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, metavar="FILE", help="real rows, JSONL")
    parser.add_argument("--workloads", nargs="+", choices=TITLES, default=list(TITLES), help="questions per picture")
    parser.add_argument("--pictures", type=int, default=3, help="with several questions, timed in place of --steps")
    parser.add_argument("--questions", type=int, default=10, help="on each of those pictures")
    beside_trl.add_options(parser, Candidate, CANDIDATES, batch=6)
    options = parser.parse_args()
    beside_trl.check_options(parser, options)
    if min(options.pictures, options.questions) < 1:
        parser.error("--pictures and --questions must be at least 1")
    if "several" in options.workloads and options.pictures * options.questions % options.batch:
        parser.error("--batch must divide --pictures x --questions, or the tools would end the epoch differently")
    return options


def main() -> None:
    options = parse_options()
    comparison = Comparison(
        model=snapshot_download(MODEL, allow_patterns=["*.json", "merges.txt", "model.safetensors"]),
        peer_script="images.py",
        settings=SETTINGS,
        rayft_settings={"processor_kwargs": json.dumps({"do_image_splitting": False})},
        options=options,
    )
    with tempfile.TemporaryDirectory() as folder:
        pictures = real_pictures(options.data, options) if options.data else made_up_pictures(Path(folder), options)
        workloads = {workload: rows_of(workload, pictures, options) for workload in options.workloads}
        for workload, rows in workloads.items():
            title = TITLES[workload]
            runs = comparison.measure(title, rows, TARGETS[workload], describe(rows[options.batch :], options.batch))
            if "rayft" in runs:
                comparison.note(f"{title}: {describe_waiting(runs['rayft'])}")
    comparison.report()


if __name__ == "__main__":
    main()
