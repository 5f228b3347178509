"""Starts one run of rayft or of a peer, and checks that it has trained the same adapter in the same precision."""

import json
import os
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

HERE = Path(__file__).resolve().parent
BENCH = HERE.parent / ".bench"
# Of LoRA with rank 8 on every matrix of SmolLM2-135M, which is also the language model of SmolVLM-256M.
TRAINABLE_PARAMS = 2_442_240
# What rayft tells glibc by itself. It is no setting of a peer, but any user could export it.
MALLOC = {"hugetlb": 1, "trim_threshold": 2**31 - 1, "top_pad": 64 << 20, "mmap_threshold": 32 << 20}
ALLOCATOR = {"GLIBC_TUNABLES": ":".join(f"glibc.malloc.{name}={value}" for name, value in MALLOC.items())}


@contextmanager
def running(command: list, allocator: bool = False) -> Iterator[tuple[subprocess.Popen, Path]]:
    """In a new folder that also takes its caches, and offline."""
    with (
        tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder,
        open(BENCH / "last.log", "w") as log,
    ):
        variables = dict.fromkeys(["HF_DATASETS_CACHE", "MODELSCOPE_CACHE"], folder)
        variables |= dict.fromkeys(["HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "USE_HF"], "1")
        variables |= ALLOCATOR if allocator else {}
        options = {"cwd": folder, "env": os.environ | variables, "stdout": log, "stderr": log}
        process = subprocess.Popen(list(map(str, command)), start_new_session=True, **options)
        try:
            yield process, Path(folder)
        finally:
            with suppress(ProcessLookupError):  # Data loaders outlive a peer that ends abruptly.
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def run_peer(command: list, allocator: bool, timeout: float | None = None) -> dict:
    """What a script in peers/ reports."""
    with running(command, allocator) as (process, folder):
        assert process.wait(timeout) == 0, f"the peer failed: see {BENCH}/last.log"
        result = json.loads((folder / "result.json").read_text())
    found = (result["trained"], *result["precision"])
    assert found == (TRAINABLE_PARAMS, "torch.float32"), f"other LoRA or precision: {found}"
    return result


def run_rayft(python: str, settings: dict, timeout: float | None = None) -> list[dict]:
    """The steps in metrics.jsonl."""
    flags = [f"--{name}={value}" for name, value in settings.items()]
    with running([python, "-m", "rayft", "train", "--address=local", *flags]) as (process, folder):
        assert process.wait(timeout) == 0, f"rayft failed: see {BENCH}/last.log"
        lines = [json.loads(line) for line in (folder / "output/metrics.jsonl").read_text().splitlines()]
    said = (BENCH / "last.log").read_text()
    assert f"{TRAINABLE_PARAMS:,} trainable parameters" in said and "float32" in said, "other LoRA or precision"
    return [line for line in lines if "loss" in line]
