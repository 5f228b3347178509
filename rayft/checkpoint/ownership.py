"""Tells the files in output_dir that a run has written from anybody else's. Only the first kind may be replaced."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from rayft import storage
from rayft.checkpoint.format import (
    DAMAGE,
    METRICS_FILE,
    RUN_FILE,
    CheckpointIndex,
    Run,
    checkpoint_files,
    checkpoint_folder,
)
from rayft.checkpoint.lease import LEASE_FILE, has_others_lease_file
from rayft.checkpoint.training_record import RECORD_FILE, read_record
from rayft.data.prepared import rejected_file
from rayft.errors import InputError
from rayft.model.base_files import CONFIG_FILE, GENERATION_FILE, TOKENIZER_AND_PROCESSOR_FILES, remote_code
from rayft.ownership import REPORT_FILE, is_report
from rayft.storage.models import loadable
from rayft.storage.staging import UNFINISHED_FILE, is_partial, unfinished_files

# A run writes all of these as it starts, so in a run's folder they are its own.
_STARTING_FILES = (RUN_FILE, "plan.json", "config.yaml", METRICS_FILE, "run.log")
_RUN_FILE_BEGINS = re.compile(rb'\{\n  "format_version": \d+,\n  "layout"')
_PLAN_KEYS = {"strategy", "num_workers", "memory_bytes", "reasons"}

# For a model whose run has no list of its files.
_RESULT_FILES = [*TOKENIZER_AND_PROCESSOR_FILES, GENERATION_FILE, RECORD_FILE, "README.md"]
_ADAPTER_FILES = ["adapter_config.json", "adapter_model.safetensors"]
_WEIGHT_FILES = [CONFIG_FILE, "model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json"]


@dataclass(frozen=True, kw_only=True)
class OutputFolder:
    """What a run finds in output_dir."""

    location: str
    # From run.json, or else from the newest checkpoint whose index can be read.
    run: Run | None
    # Whether run.json cannot be read, although a run has been here.
    is_damaged: bool
    has_checkpoints: bool
    has_steps: bool
    # Within model/.
    model_files: list[str]
    # What a run would write over, and is not rayft's.
    others_files: list[str]

    @property
    def model_dir(self) -> str:
        return storage.join(self.location, "model")

    @property
    def has_whole_model(self) -> bool:
        return bool(self.model_files) and UNFINISHED_FILE not in self.model_files


def refuse_to_replace(output_dir: str, inputs: Iterable[str]) -> None:
    """`inputs` are the locations that the run reads."""
    written = [storage.join(output_dir, name) for name in ("model", *_run_files(output_dir))]
    for location in inputs:
        if any(storage.is_within(location, own) for own in written):
            raise InputError(f"The run would replace {location}, which it starts from. Choose another --output_dir.")


def survey_output(output_dir: str) -> OutputFolder:
    entries = set(storage.children(output_dir))
    files = storage.file_sizes(output_dir, recursive=False)
    # A run needs these names for folders.
    others: list[str] = [name for name in ("checkpoints", "held_out", "model") if name in files]
    checkpoints = {} if "checkpoints" in files else checkpoint_files(output_dir)
    index = _newest_index(output_dir, checkpoints)
    run = _read_run(output_dir) if RUN_FILE in entries else None
    is_a_runs = run is not None or _was_a_runs(output_dir, entries, index)
    recovered = index.run if run is None and index else run

    if not is_a_runs:
        others += [name for name in _run_files(output_dir) if name in entries]
    if not is_a_runs and index is None:
        others += [f"checkpoints/step-{step:06}" for step in checkpoints]
    if REPORT_FILE in entries and not is_report(storage.join(output_dir, REPORT_FILE)):
        others.append(REPORT_FILE)
    if LEASE_FILE in entries and has_others_lease_file(output_dir):
        others.append(LEASE_FILE)

    model_dir = storage.join(output_dir, "model")
    in_model = [] if "model" in files else list(storage.file_sizes(model_dir))
    own = _own_model_files(model_dir, in_model, run) if in_model and (is_a_runs or index) else []
    others += [f"model/{path}" for path in in_model if path not in own]

    return OutputFolder(
        location=output_dir,
        run=recovered,
        is_damaged=is_a_runs and run is None,
        has_checkpoints=bool(checkpoints),
        has_steps=is_a_runs and bool(files.get(METRICS_FILE)),
        model_files=own,
        others_files=others,
    )


def _run_files(output_dir: str) -> list[str]:
    return [*_STARTING_FILES, rejected_file(output_dir)]


def _read_run(output_dir: str) -> Run | None:
    try:
        return Run.read(output_dir)
    except InputError:
        raise
    except (IsADirectoryError, *DAMAGE):
        return None


def _newest_index(output_dir: str, steps: Iterable[int]) -> CheckpointIndex | None:
    for step in sorted(steps, reverse=True):
        try:
            return CheckpointIndex.read(checkpoint_folder(output_dir, step))
        except InputError:
            raise
        except DAMAGE:
            continue
    return None


def _was_a_runs(output_dir: str, entries: set[str], index: CheckpointIndex | None) -> bool:
    """For a folder whose run.json is missing, cut short, or somebody else's."""
    has_own_plan = False
    with suppress(AttributeError, *DAMAGE):
        has_own_plan = json.loads(storage.read(storage.join(output_dir, "plan.json"))).keys() >= _PLAN_KEYS
    if RUN_FILE not in entries:
        return has_own_plan and (index is not None or _has_record(storage.join(output_dir, "model")))
    content = storage.read(storage.join(output_dir, RUN_FILE))
    if _RUN_FILE_BEGINS.match(content):
        return True
    with suppress(ValueError):
        json.loads(content)
        return False
    # A run that is killed as it starts may leave only an empty one.
    is_only_empty = not content and entries.isdisjoint(set(_run_files(output_dir)) - {RUN_FILE})
    return has_own_plan or index is not None or is_only_empty


def _own_model_files(model_dir: str, paths: list[str], run: Run | None) -> list[str]:
    """`run` is None if run.json cannot be read."""
    listed = unfinished_files(model_dir)
    if listed is None and run:
        listed = run.model_files
    if listed is not None:
        return [path for path in paths if path in (*listed, UNFINISHED_FILE) or is_partial(path)]
    # A model in the folder of a run that has not finished was put there by somebody else.
    has_finished = bool(run.result) if run else _has_record(model_dir)
    if not has_finished:
        return []
    patterns = _RESULT_FILES + (_ADAPTER_FILES if "adapter_config.json" in paths else _WEIGHT_FILES)
    own = [path for path in paths if any(PurePosixPath("/", path).match(f"/{pattern}") for pattern in patterns)]
    if any(path.endswith(".py") for path in paths):
        folder = Path(loadable(model_dir))
        settings_files = [folder / path for path in own if path.endswith("config.json")]
        own += [path.relative_to(folder).as_posix() for path in remote_code(folder, settings_files)]
    return own


def _has_record(model_dir: str) -> bool:
    try:
        return "base_digest" in read_record(model_dir)
    except (NotADirectoryError, *DAMAGE):
        return False
