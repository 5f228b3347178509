"""Recognizes what rayft has written inside a folder of data, so that it is not read as data."""

from __future__ import annotations

from collections.abc import Collection
from posixpath import basename, dirname, join

PREDICTIONS_RECORD = "predictions.json"
_RUN_FILES = (
    *("run.json", "plan.json", "lease.json", "config.yaml", "run.log", "report.html"),
    *("metrics.jsonl", "rejected.jsonl", "rejected-in-training.jsonl"),
    *("model", "model.partial", "checkpoints", "held_out"),
    *("mlflow.db", "tensorboard", "trackers", "wandb", "mlruns"),
)
_SWEEP_FILES = ("sweep.json", "lease.json", "best.yaml", "report.html")
# Two files that show what a folder is, and the names that rayft writes in it. None stands for all.
_KINDS: list[tuple[str, str, tuple[str, ...] | None]] = [
    ("plan.json", "run.json", _RUN_FILES),
    ("prepared.json", "rejected.jsonl", ("prepared.json", "rejected.jsonl", "train", "validation")),
    ("sweep.json", "lease.json", _SWEEP_FILES),
    ("sweep.json", "best.yaml", _SWEEP_FILES),
    ("training.json", "generation_config.json", None),
]


def predictions_folder(file_name: str) -> str:
    """The name of the folder that `predict` keeps beside its file."""
    return f".{file_name}.rayft"


def own_output(paths: Collection[str]) -> set[str]:
    """Those of the paths, which are relative to one folder. The user's own files beside a run's stay data."""
    prefixes = []
    for path in paths:
        folder = dirname(path)
        if join(folder, predictions_folder(basename(path)), PREDICTIONS_RECORD) in paths:
            prefixes.append(join(path, ""))
        for marker, second, names in _KINDS:
            if basename(path) == marker and join(folder, second) in paths:
                prefixes += [join(folder, name, "") for name in names] if names else [join(folder, "")]
    starts = tuple(prefixes)
    return {path for path in paths if f"{path}/".startswith(starts)}
