"""Runs each page's commands in order, as its reader would."""

import shutil
import subprocess
import sys
from contextlib import ExitStack, redirect_stdout

import pytest
from support import tiny
from support.cases import slow

from docs import manual
from rayft.cli import main

# One process makes the first run, which the other pages need.
pytestmark = pytest.mark.xdist_group("manual")

# Commands that begin with these words are not run, for these reasons. test_text.py still parses those of rayft.
NOT_RUN = {
    ". .venv/bin/activate": "the tests already run in that environment",
    "make test": "it is this suite",
    "make test-gpu": "it is a part of this suite",
    "make bench": "it installs other tools, and takes over an hour",
    "make bench-gpu": "it is a benchmark for a GPU",
    "ray get-auth-token": "it writes to the home folder",
    "ray start": "such a head listens beyond loopback",
    "ray job submit": "it needs a head; tests/cluster submits jobs",
    "rayft sweep summaries.yaml": "it needs Ray Tune; tests/run runs sweeps",
    "rayft train --model HuggingFaceTB/SmolLM2-135M-Instruct --dataset s3://my-bucket/data/": "it needs a bucket",
    "vllm": "it is another tool",
    "llama-server": "it is another tool",
    "python llama.cpp/convert_hf_to_gguf.py": "it is another tool",
    "python llama.cpp/convert_lora_to_gguf.py": "it is another tool",
}
PAGES_NOT_RUN = {
    "cloud.md": "it needs a cloud account; tests/cluster/test_cluster_files.py checks it offline",
    "architecture.md": "its code is a part of a class",
}

FIRST_PAGE = "getting-started.md"
# For each page that has something to run: the files that its commands must leave.
RESULTS = {
    FIRST_PAGE: ["output/summaries/report.html", "merged/model.safetensors"],
    "README.md": ["output/quickstart/model", "output/mine/model"],
    "switching.md": ["recipe.yaml", *(f"output/{name}/model" for name in ("llamafactory", "axolotl", "trl", "swift"))],
    "data.md": ["prepared/prepared.json", "output/from-prepared/model"],
    "sources.md": [],
    "training.md": ["output/first/model"],
    "preferences.md": ["output/dpo/model", "output/student/model"],
    "images.md": ["rows.html", "output/images/model"],
    "resuming.md": ["output/second/model"],
    "evaluation.md": ["output/best/model"],
    "results.md": ["merged-bf16/model.safetensors"],
    "predictions.md": ["answers.jsonl"],
    "hardware.md": [],
    "long-context.md": [],
    "models.md": [],
    "python.md": ["output/python/model"],
}
SLOW_PAGES = {"README.md", "switching.md", "evaluation.md"}


def begins_with(line, words):
    return line == words or line.startswith(f"{words} ")


def lines_to_run(block):
    return [line for line in block.lines if not any(begins_with(line, words) for words in NOT_RUN)]


def is_script(block):
    return block.language == "python" and not block.file_name


def run_page(name):
    for block in manual.blocks(manual.page_named(name)):
        if is_script(block):
            exec(block.text, {})
        for line in lines_to_run(block):
            run_line(line)


def run_line(line):
    """Never through a shell, so that a new command of another program fails the test and is not run."""
    command = manual.split_command(line)
    program, *arguments = command.words
    if line == "make quickstart":
        for step in steps_of_quickstart():
            run_line(step)
    elif begins_with(line, "python jobs/before_after.py"):
        done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
        assert "\nAfter: " in done.stdout, done.stderr
    else:
        assert program == "rayft", f"Cannot run `{line}`. Add it to NOT_RUN, with the reason."
        with pytest.MonkeyPatch.context() as patch, ExitStack() as stack:
            for name, value in command.variables.items():
                patch.setenv(name, value)
            if command.output_file:
                file = stack.enter_context(open(command.output_file, "w"))
                stack.enter_context(redirect_stdout(file))
            assert main(arguments) == 0, line


def steps_of_quickstart():
    """What make would run after the installation."""
    words = ["make", "--dry-run", "--no-print-directory", "--old-file=.venv/.installed", "quickstart"]
    done = subprocess.run(words, cwd=manual.ROOT, capture_output=True, text=True, check=True)
    return [line.removeprefix(".venv/bin/") for line in done.stdout.splitlines()]


def missing_results(folder, name):
    return [path for path in RESULTS[name] if not (folder / path).exists()]


@pytest.fixture(scope="module")
def first_run(inputs, tmp_path_factory):
    """The reader's folder after the first page."""
    folder = tmp_path_factory.mktemp("first-run")
    shutil.copytree(inputs, folder, dirs_exist_ok=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        run_page(FIRST_PAGE)
    return folder


def test_every_command_is_run_or_has_a_reason():
    pages = [page for page in manual.PAGES if page.name not in PAGES_NOT_RUN]
    with_work = {
        page.name for page in pages for block in manual.blocks(page) if is_script(block) or lines_to_run(block)
    }
    assert with_work == RESULTS.keys()


def test_every_reason_is_for_a_command_in_the_manual():
    lines = [line for page in manual.PAGES if page.name not in PAGES_NOT_RUN for line in manual.shell_lines(page)]
    assert [words for words in NOT_RUN if not any(begins_with(line, words) for line in lines)] == []


def test_the_first_page(first_run):
    assert missing_results(first_run, FIRST_PAGE) == []
    metrics = tiny.read_jsonl(first_run / "output/summaries/metrics.jsonl")
    losses = [line["eval_loss"] for line in metrics if "eval_loss" in line]
    assert losses[-1] < losses[0]


@pytest.mark.parametrize("name", [slow(name) if name in SLOW_PAGES else name for name in RESULTS if name != FIRST_PAGE])
def test_a_page_after_the_first(name, first_run, tmp_path, monkeypatch):
    shutil.copytree(first_run, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    run_page(name)
    assert missing_results(tmp_path, name) == []
