"""What a sweep writes beside its trials' folders: sweep.json, best.yaml and report.html."""

from __future__ import annotations

import json
import zlib
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any, Literal

import yaml

from rayft import storage
from rayft.checkpoint.lease import LEASE_FILE, has_others_lease_file
from rayft.config import Config
from rayft.config.declaration import OnResume
from rayft.config.lookup import settings_with
from rayft.errors import InputError
from rayft.ownership import REPORT_FILE, is_report, refuse_others_files

FORMAT_VERSION = 1
SWEEP_FILE = "sweep.json"
BEST_FILE = "best.yaml"


@dataclass(frozen=True, kw_only=True)
class Trial:
    name: str
    output_dir: str
    # Its values of the grid.
    values: dict[str, Any]
    status: Literal["finished", "stopped early", "failed"]
    # Of the model that it has saved.
    score: float | None = None
    steps: int | None = None
    error: str | None = None


@dataclass(frozen=True, kw_only=True)
class Sweep:
    """The fields are the keys of `rayft sweep --json`."""

    metric: str
    # The best first.
    trials: list[Trial]
    best: Trial
    recipe: str
    report: str | None


def read_stopped(output_dir: str) -> set[str]:
    """The names of the trials that an earlier launch has asked to stop. Other files in the way are refused."""
    if storage.exists(storage.join(output_dir, "run.json")):
        raise InputError(
            f"{output_dir} holds a run, and a sweep needs a folder of its own. Choose another --output_dir."
        )
    names = storage.children(output_dir)
    stored = None
    with suppress(FileNotFoundError, IsADirectoryError, ValueError, KeyError, TypeError):
        content = json.loads(storage.read(storage.join(output_dir, SWEEP_FILE)))
        stored = (int(content["format_version"]), set(content["asked_to_stop"]))
    if stored and stored[0] > FORMAT_VERSION:
        raise InputError("This sweep was saved by a newer rayft. Upgrade to resume it.")

    others = [SWEEP_FILE] if SWEEP_FILE in names and not stored else []
    if BEST_FILE in names and not _is_unedited(storage.read(storage.join(output_dir, BEST_FILE))):
        others.append(BEST_FILE)
    if REPORT_FILE in names and not (stored and is_report(storage.join(output_dir, REPORT_FILE))):
        others.append(REPORT_FILE)
    if has_others_lease_file(output_dir):
        others.append(LEASE_FILE)
    refuse_others_files(output_dir, others)
    return stored[1] if stored else set()


def write_state(output_dir: str, stopped: set[str], result: Sweep | None = None) -> None:
    state = {"format_version": FORMAT_VERSION, "asked_to_stop": sorted(stopped)}
    storage.write_json(storage.join(output_dir, SWEEP_FILE), state | (asdict(result) if result else {}))


def write_best_recipe(output_dir: str, best: Trial) -> str:
    """The trial's own recipe, without its folder, so that running it makes a new run."""
    settings = yaml.safe_load(storage.read(storage.join(best.output_dir, "config.yaml")))
    defaults = {name: field.default for name, field in Config.model_fields.items()}
    left_out = {"output_dir", "run_name"} | settings_with(OnResume.NOT_STORED)
    kept = {
        name: value
        for name, value in settings.items()
        if name not in left_out and (value != defaults[name] or name in best.values)
    }
    location = storage.join(output_dir, BEST_FILE)
    storage.write(location, _with_checksum(yaml.safe_dump(kept, sort_keys=False, allow_unicode=True).encode()))
    return location


def _with_checksum(recipe: bytes) -> bytes:
    return f"# The best trial of a sweep (checksum {zlib.crc32(recipe):08x}).\n".encode() + recipe


def _is_unedited(content: bytes) -> bool:
    """A recipe that the user has edited is the user's."""
    return content == _with_checksum(content.partition(b"\n")[2])
