"""Reads checkpoints and checks them. To resume, each rank reads only its part of the files."""

from __future__ import annotations

import json
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import Tensor, nn

from rayft import storage
from rayft.checkpoint.events import Started
from rayft.checkpoint.format import (
    DAMAGE,
    METRICS_FILE,
    CheckpointIndex,
    Totals,
    checkpoint_folder,
    checkpoint_steps,
    split_tensor_key,
)
from rayft.engine.base import Engine
from rayft.engine.collectives import broadcast_tensors, first_problem, from_all_ranks
from rayft.errors import InputError, TrainingError, first_line
from rayft.events import Emit, Notice
from rayft.model.renaming import names_in_model

_BLOCK_BYTES = 4 << 20


def crc32(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        for block in iter(lambda: file.read(_BLOCK_BYTES), b""):
            checksum = zlib.crc32(block, checksum)
    return checksum


def read_index(location: str) -> CheckpointIndex:
    """Of a checkpoint that the user has named."""
    try:
        return CheckpointIndex.read(location)
    except InputError:
        raise
    except (OSError, *DAMAGE) as error:
        cure = "Give a folder such as OUTPUT_DIR/checkpoints/step-000100."
        raise InputError(f"{location} is not a complete rayft checkpoint: {first_line(error)}\n{cure}") from None


def verify_checkpoint(location: str) -> None:
    """Reads all of it, before other work is removed in its favour."""
    index = read_index(location)
    for files in [index.records, *(shard.files for shard in index.shards)]:
        with storage.ScratchFolder() as scratch:
            for name, checksum in files.items():
                verified_file(location, name, checksum, scratch)


def read_totals(location: str, index: CheckpointIndex) -> Totals:
    """Before version 3, a checkpoint had the metrics themselves."""
    if index.totals:
        return index.totals
    totals = Totals()
    with storage.ScratchFolder() as scratch:
        path = verified_file(location, METRICS_FILE, index.records[METRICS_FILE], scratch)
        for line in path.read_bytes().splitlines():
            totals.add(json.loads(line))
    return totals


def verified_file(location: str, name: str, checksum: int, scratch: Path) -> Path:
    """A local path to a file of a checkpoint that the user has named."""
    try:
        return _fetch_file(location, name, checksum, scratch)
    except DAMAGE as error:
        raise InputError(f"The checkpoint {location} is damaged ({first_line(error)}). Pick another.") from None


def _fetch_file(location: str, name: str, checksum: int, scratch: Path) -> Path:
    path = Path(location, name)
    if storage.is_uri(location):
        path = scratch / name
        storage.download(storage.join(location, name), path)
    if storage.retrying(partial(crc32, path), location) != checksum:
        raise ValueError(f"{name} has changed")
    return path


def trainable_shapes(lm: nn.Module) -> dict[str, list[int]]:
    """Of a model that is not sharded yet."""
    return {name: list(weight.shape) for name, weight in lm.named_parameters() if weight.requires_grad}


def match_parameters(index: CheckpointIndex, lm: nn.Module, shapes: dict[str, list[int]]) -> dict[str, str]:
    """Each stored name, with its name in the model. Version 0.1 trained some models as their text-only class."""
    names = names_in_model(lm, index.shapes)
    stored = {names[name]: shape for name, shape in index.shapes.items()}
    different = sorted(name for name in stored | shapes if stored.get(name) != shapes.get(name))
    if different:
        raise InputError(
            f"The checkpoint holds other parameters than this model trains, such as {different[0]}. Use the same model."
        )
    return names


@dataclass(frozen=True)
class FetchedCheckpoint:
    """A checkpoint that all ranks found intact. This rank's shards are in the local `folder`."""

    index: CheckpointIndex
    folder: Path

    def restore(self, engine: Engine, lm: nn.Module, shapes: dict[str, list[int]], device: torch.device) -> None:
        """`shapes` are those of the trainable parameters. The rank that has read a shard broadcasts it."""
        names = match_parameters(self.index, lm, shapes)
        for number, shard in enumerate(self.index.shards):
            reader = number % dist.get_world_size()
            states: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
            if dist.get_rank() == reader:
                for file in shard.files:
                    for key, tensor in load_file(self.folder / file).items():
                        name, part = split_tensor_key(key)
                        states[name][part] = tensor
            for name in shard.parameters:
                state = broadcast_tensors(states.pop(name, {}), reader, device)
                engine.set_state(lm.get_parameter(names[name]), state)


@contextmanager
def fetch_newest_checkpoint(output_dir: str, first: str | None, emit: Emit) -> Iterator[FetchedCheckpoint | None]:
    """The newest intact checkpoint of the run. Before it has any, that is `first`. Every rank calls this."""
    with _reading_from(output_dir):
        steps = checkpoint_steps(output_dir) if dist.get_rank() == 0 else []
    steps = from_all_ranks(steps)[0]
    candidates = [checkpoint_folder(output_dir, step) for step in reversed(steps)]
    if not candidates and first:
        candidates = [first]

    problems: list[str] = []
    for location in candidates:
        with storage.ScratchFolder() as scratch:
            with _reading_from(location):
                fetched, problem = _try_to_fetch(location, scratch)
            problem = first_problem(problem)
            if not problem:
                for text in problems:
                    emit(Notice(f"{text}, so an older one is used."))
                emit(Started(checkpoint=location))
                yield fetched
                return
        problems.append(f"The checkpoint {location} {problem}")
    if problems:
        cure = (
            "`rayft export` makes a model of any whose weights are whole. To start again, choose another --output_dir."
        )
        raise InputError(".\n".join([*problems[:2], f"There is none to resume from. {cure}"]))
    emit(Started(checkpoint=None))
    yield None


@contextmanager
def _reading_from(location: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cure = "Check that the storage can be reached, and that the temporary folder has room."
        raise TrainingError(f"Cannot read {location}: {first_line(error)}\n{cure}") from error


def _try_to_fetch(location: str, scratch: Path) -> tuple[FetchedCheckpoint | None, str | None]:
    """The checkpoint with this rank's files, or else what is wrong with it."""
    rank = dist.get_rank()
    try:
        index = CheckpointIndex.read(location)
        if not index.resumable:
            return None, "has no optimizer state, because of save_only_model"
        files = dict(index.records) if rank == 0 else {}
        for shard in index.shards[rank :: dist.get_world_size()]:
            files |= shard.files
        for name, checksum in files.items():
            _fetch_file(location, name, checksum, scratch)
    except InputError:
        raise
    except DAMAGE as error:
        return None, f"is damaged ({first_line(error)})"
    return FetchedCheckpoint(index=index, folder=scratch if storage.is_uri(location) else Path(location)), None
