"""rayft beside TRL and ms-swift, in turn, on the same model, rows, token ids, precision, LoRA and examples per step.

make bench                               everything, on generated rows: about 80 minutes on two cores
make bench FLAGS="--gsm8k train.jsonl"   with GSM8K's questions and answers in place of generated ones
make bench FLAGS="launch --rounds 1"     some of: questions tools launch large huge
make bench FLAGS="large --skip defaults" without the peers whose names in the table hold a word
"""

import argparse
import compileall
import json
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from statistics import median
from typing import NamedTuple

from huggingface_hub import snapshot_download
from running import BENCH, HERE, run_peer, run_rayft, running
from transformers import AutoTokenizer
from workload import TOKENIZER, questions, tool_calls, write_lines

BATCH = 8
# The first warms up.
STEPS = 4
SYSTEM = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"
NAMES = {"swift": "ms-swift", "trl": "TRL"}
DEFAULTS = {"trl": {}, "swift": {"gradient_accumulation_steps": BATCH}}
# Both say that batches without padding need flash-attention, so they take one example at a time.
TUNED = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": BATCH, "gradient_checkpointing": False}
# With these, TRL tokenizes a row once and not twice, and makes two passes fewer.
LEAN = {"trl": {"assistant_only_loss": True, "max_length": None}, "swift": {}}
Figures = Iterator[tuple[str, str, float]]


class Entrant(NamedTuple):
    tool: str
    kind: str
    settings: dict
    allocator: bool = False
    ranks: int = 1

    @property
    def name(self) -> str:
        return f"{NAMES[self.tool]}, {self.kind}"


class Rows:
    """The same chats in two files, since by default TRL learns the prompt too unless it is apart from the answer."""

    def __init__(self, name: str, make, model: str) -> None:
        def chats():
            for row in make():
                roles = [("system", row.get("system")), ("user", row["question"]), ("assistant", row["answer"])]
                yield [{"role": role, "content": content} for role, content in roles if content]

        self.model = model
        self.chats = chats
        self.messages = BENCH / f"{name}.jsonl"
        self.split = BENCH / f"{name}-split.jsonl"
        write_lines(self.messages, ({"messages": chat} for chat in chats()))
        write_lines(self.split, ({"prompt": chat[:-1], "completion": chat[-1:]} for chat in chats()))

    def steps(self, count: int) -> list[list[list[int]]]:
        tokenizer = AutoTokenizer.from_pretrained(self.model)
        ids = [tokenizer.apply_chat_template(chat, return_dict=False) for chat in islice(self.chats(), count * BATCH)]
        return [ids[start : start + BATCH] for start in range(0, len(ids), BATCH)]


def time_peer(entrant: Entrant, rows: Rows, steps: int = 0) -> dict:
    tool = entrant.tool
    order = {"tool": tool, "model": rows.model, "system": SYSTEM, "settings": entrant.settings, "steps": steps}
    apart = tool == "trl" and not entrant.settings.get("assistant_only_loss")
    order |= {"rows": str(rows.split if apart else rows.messages), "in_order": bool(steps), "ranks": entrant.ranks}
    launched = time.time()
    command = [BENCH / tool / "bin/python", HERE / "peers/train.py", json.dumps(order)]
    result = run_peer(command, entrant.allocator)
    return result | {"launch": result["started"] - launched}


def time_rayft(rows: Rows, steps: int, **more: object) -> tuple[float, list[dict]]:
    """The seconds until the first step has its data, and the lines of metrics.jsonl."""
    settings = {"model": rows.model, "dataset": rows.messages, "global_batch_size": BATCH, "max_steps": steps}
    launched = time.time()
    lines = run_rayft(sys.executable, settings | more)
    return lines[0]["time"] - lines[0]["step_seconds"] + lines[0]["data_wait_seconds"] - launched, lines


def training(title: str, rows: Rows, entrants: list[Entrant]) -> Figures:
    wanted = rows.steps(STEPS)
    title = f"Training on {title}, tokens/s"
    tokens = [sum(map(len, step)) for step in wanted]
    _, ours = time_rayft(rows, STEPS, shuffle="false")
    assert [step["tokens"] for step in ours] == tokens, "other numbers of tokens"
    yield title, "rayft", sum(tokens[1:]) / (ours[-1]["time"] - ours[0]["time"])
    for entrant in entrants:
        done = time_peer(entrant, rows, STEPS)["steps"]
        for step, examples, own in zip(done, wanted, ours, strict=True):
            # A peer may leave out the newline after the end of the answer, or learn it.
            pairs = zip(sorted(step["examples"]), sorted(examples), strict=True)
            assert all(given in (ids, ids[:-1]) for given, ids in pairs), "other ids"
            assert step["labels"] - own["label_tokens"] in (0, BATCH), "other labels"
        yield title, entrant.name, sum(tokens[1:]) / (done[-1]["time"] - done[0]["time"])


def launch(rows: Rows, count: int, entrants: list[Entrant]) -> Figures:
    title = f"Launch to first step, {count:,} rows, s"
    yield title, "rayft", time_rayft(rows, 1)[0]
    for entrant in entrants:
        result = time_peer(entrant, rows)
        yield title, entrant.name, result["launch"]
        if count > BATCH and not entrant.settings.keys() & {"streaming", "lazy_tokenize"}:
            yield f"Tokenizing {count:,} rows, rows/s", entrant.name, count / result["tokenizing_seconds"]


def tokenizing(rows: Rows, count: int) -> Figures:
    for actors in (1, 2):
        with running([sys.executable, HERE / "pool.py", rows.model, rows.messages, actors, "speed"]) as (process, at):
            assert process.wait() == 0, f"rayft failed: see {BENCH}/last.log"
            speed = float((at / "speed").read_text())
        yield f"Tokenizing {count:,} rows, rows/s", "rayft" if actors == 2 else "rayft, one actor", speed


def parts(options: argparse.Namespace) -> dict:
    """For each part, what makes its rows, and what runs one round on them."""

    def entered(kind: str, settings: dict, tools=NAMES, lean: bool = True, **process) -> list[Entrant]:
        entrants = [Entrant(tool, kind, settings | (LEAN[tool] if lean else {}), **process) for tool in tools]
        return [entrant for entrant in entrants if not any(word in entrant.name for word in options.skip)]

    halved = TUNED | {"gradient_accumulation_steps": BATCH // 2, "ddp_find_unused_parameters": False}
    trainers = entered("one rank", TUNED) + entered("two ranks", halved, allocator=True, ranks=2)
    defaults = [entrant for tool in NAMES for entrant in entered("defaults", DEFAULTS[tool], [tool], lean=False)]
    trainers += defaults
    parallel = entered("two processes", TUNED | {"dataset_num_proc": 2})
    lazy = entered("streaming", TUNED | {"streaming": True})
    lazy += entered("lazy_tokenize", TUNED | {"lazy_tokenize": True}, ["swift"])
    # At 200,000 rows they take the longest by far, so they run in the first round only.
    once = iter([defaults])

    def asked():
        if not options.gsm8k:
            return questions(8 * BATCH)
        return map(json.loads, options.gsm8k.read_text().splitlines()[: 8 * BATCH])

    def large(rows: Rows) -> Figures:
        yield from tokenizing(rows, 200_000)
        yield from launch(rows, 200_000, lazy + parallel + next(once, []))

    title = "GSM8K" if options.gsm8k else "generated questions"
    return {
        "questions": (asked, lambda rows: training(title, rows, trainers)),
        "tools": (lambda: tool_calls(8 * BATCH), lambda rows: training("tool calls", rows, trainers)),
        "launch": (lambda: questions(BATCH), lambda rows: launch(rows, BATCH, entered("tuned", TUNED) + defaults)),
        "large": (lambda: questions(200_000), large),
        "huge": (lambda: questions(2_000_000), lambda rows: launch(rows, 2_000_000, lazy)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["questions", "tools", "launch", "large", "huge"])
    parser.add_argument("--gsm8k", type=Path, help="JSONL with `question` and `answer`")
    parser.add_argument("--rounds", type=int, default=3, help="2M rows get one")
    parser.add_argument("--skip", nargs="+", default=[], metavar="WORD")
    options = parser.parse_args()
    compileall.compile_dir(HERE.parent / "rayft", quiet=1)  # As pip has done for the peers.
    model = snapshot_download(TOKENIZER, allow_patterns=["*.json", "model.safetensors"])
    figures: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for part in options.parts:
        make, one_round = parts(options)[part]
        rows = Rows(part, make, model)
        for _ in range(1 if part == "huge" else options.rounds):
            for title, entrant, value in one_round(rows):
                print(f"{title} | {entrant} | {value:.2f}", file=sys.stderr, flush=True)
                figures[title][entrant].append(value)
    print("| Measure | Tool | Median | Range |\n|---|---|---|---|")
    for title, entrants in figures.items():
        for entrant, values in entrants.items():
            print(f"| {title} | {entrant} | {median(values):,.1f} | {min(values):,.1f} to {max(values):,.1f} |")


if __name__ == "__main__":
    main()
