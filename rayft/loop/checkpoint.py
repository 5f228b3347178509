"""Saves and restores the engine's state by parameter name. Each rank writes, and reads, only its part of the files."""

from __future__ import annotations

import os
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from rayft import storage
from rayft.engine.base import STATE, Engine
from rayft.errors import InputError, TrainingError, first_line
from rayft.loop.checkpoint_format import Index, RunState, Shard, checkpoint_folder, checkpoint_steps
from rayft.loop.events import Began, Emit, Notice, Saved, Saving
from rayft.loop.ranks import first_problem, from_all_ranks

DAMAGE = (FileNotFoundError, ValueError, KeyError, TypeError)
_SHARD_VALUES = 100_000_000


def _crc32(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            checksum = zlib.crc32(block, checksum)
    return checksum


@dataclass(frozen=True)
class Fetched:
    """A checkpoint that all ranks found whole. This rank's shards are in the local folder."""

    index: Index
    folder: Path


@contextmanager
def fetched_checkpoint(output_dir: str, first: str | None, emit: Emit) -> Iterator[Fetched | None]:
    """The newest whole checkpoint of the run. Before it has any, that is `first`."""
    steps = from_all_ranks(checkpoint_steps(output_dir) if dist.get_rank() == 0 else None)[0]
    candidates = [checkpoint_folder(output_dir, step) for step in reversed(steps)] or ([first] if first else [])
    problems: list[str] = []
    for location in candidates:
        with tempfile.TemporaryDirectory(prefix="rayft-") as scratch:
            fetched, problem = None, None
            try:
                fetched = _fetch(location, Path(scratch))
            except InputError:
                raise
            except DAMAGE as error:
                problem = f"is damaged ({first_line(error)})"
            except OSError as error:
                cure = "Check that the storage can be reached, and that the temporary folder has room."
                raise TrainingError(f"Cannot read {location}: {first_line(error)}\n{cure}") from error
            if fetched and not fetched.index.resumable:
                problem = "has no optimizer state, because of save_only_model"
            if not (problem := first_problem(problem)):
                for text in problems:
                    emit(Notice(f"{text}, so an older one is used."))
                emit(Began(location))
                yield fetched
                return
        problems.append(f"The checkpoint {location} {problem}")
    if problems:
        cure = (
            "`rayft export` makes a model of any whose weights are whole. To start again, choose another --output_dir."
        )
        raise InputError(".\n".join([*problems[:2], f"There is none to go on from. {cure}"]))
    emit(Began(None))
    yield None


def _fetch(location: str, scratch: Path) -> Fetched:
    index, rank = Index.read(location), dist.get_rank()
    mine = [shard.files for shard in index.shards[rank :: dist.get_world_size()]] + [index.records] * (rank == 0)
    for files in mine if index.resumable else ():
        for name, checksum in files.items():
            fetch_file(location, name, checksum, scratch)
    return Fetched(index, scratch if storage.is_uri(location) else Path(location))


def fetch_file(location: str, name: str, checksum: int, scratch: Path) -> Path:
    path = (scratch if storage.is_uri(location) else Path(location)) / name
    if storage.is_uri(location):
        storage.copy(storage.join(location, name), str(path))
    if _crc32(path) != checksum:
        raise ValueError(f"{name} has changed")
    return path


def verified_file(location: str, name: str, checksum: int, scratch: Path) -> Path:
    """As `fetch_file`, for a checkpoint that the user has named."""
    try:
        return fetch_file(location, name, checksum, scratch)
    except DAMAGE as error:
        raise InputError(f"The checkpoint {location} is damaged ({first_line(error)}). Pick another.") from None


class Checkpointer:
    def __init__(
        self, engine: Engine, lm: Any, shapes: dict[str, torch.Size], output_dir: str, device: torch.device, emit: Emit
    ) -> None:
        self.engine, self.lm, self.output_dir, self.device, self.emit = engine, lm, output_dir, device, emit
        self.shapes = {name: list(shapes[name]) for name, p in lm.named_parameters() if p.requires_grad}
        self._uploader = ThreadPoolExecutor(1)
        self._upload: Future[None] | None = None

    def restore(self, saved: Fetched) -> None:
        shards, parameters = saved.index.shards, dict(self.lm.named_parameters())
        if {name: shape for shard in shards for name, shape in shard.parameters.items()} != self.shapes:
            raise InputError("The checkpoint holds other parameters than this model trains. Use the same model.")
        for number, shard in enumerate(shards):
            reader = number % dist.get_world_size()
            tensors: dict[str, Tensor] = {}
            for file in shard.files if dist.get_rank() == reader else ():
                tensors |= load_file(saved.folder / file)
            for name, shape in shard.parameters.items():
                state = {}
                for part in STATE:
                    empty = torch.empty([] if part == "step" else shape)
                    state[part] = tensors.pop(_key(name, part), empty).to(self.device)
                    dist.broadcast(state[part], reader)
                self.engine.restore(parameters[name], state)

    def save(self, state: RunState) -> None:
        """Returns once this rank's files are written locally. Checking and uploading them goes on behind."""
        self.wait()
        self.emit(Saving(state, dist.get_world_size()))
        location = checkpoint_folder(self.output_dir, state.cursor.step)
        folder = Path(tempfile.mkdtemp(prefix="rayft-") if storage.is_uri(location) else location)
        groups = self._groups()
        rank = dist.get_rank()
        written = []
        # In each round every rank takes one shard. All are gathered first, so no rank waits while another writes.
        for first in range(0, len(groups), dist.get_world_size()):
            files: dict[str, dict[str, Tensor]] = {}
            for number in range(first, min(first + dist.get_world_size(), len(groups))):
                files |= self._gather_shard(number, groups[number], keep=number == first + rank)
            if files:
                with storing(location):
                    folder.mkdir(parents=True, exist_ok=True)
                    for file in files:
                        save_file(files[file], folder / file)
                written.append((groups[first + rank], list(files)))
        self._upload = self._uploader.submit(self._store, state.cursor.step, folder, location, written)

    def _gather_shard(self, number: int, names: list[str], keep: bool) -> dict[str, dict[str, Tensor]]:
        """Every rank takes part. The one that keeps the shard gets its tensors, by file."""
        weights: dict[str, Tensor] = {}
        optimizer: dict[str, Tensor] = {}
        for name in names:
            for part, tensor in self.engine.state(self.lm.get_parameter(name)).items():
                if keep:
                    copy = tensor.detach().to("cpu", torch.float32, copy=True).contiguous()
                    (weights if part == "weight" else optimizer)[_key(name, part)] = copy
        files = {f"weights-{number:05}.safetensors": weights, f"optimizer-{number:05}.safetensors": optimizer}
        return files if keep else {}

    def _groups(self) -> list[list[str]]:
        """The parameters of each shard. A small model is still spread over all ranks."""
        sizes = {name: torch.Size(shape).numel() for name, shape in self.shapes.items()}
        limit = min(_SHARD_VALUES, sum(sizes.values()) / dist.get_world_size())
        groups: list[list[str]] = []
        filled = limit
        for name, size in sizes.items():
            if filled >= limit:
                groups.append([])
                filled = 0
            groups[-1].append(name)
            filled += size
        return groups

    def _store(self, step: int, folder: Path, location: str, written: list[tuple[list[str], list[str]]]) -> None:
        with storing(location):
            for file in (file for _, files in written for file in files):
                # safetensors makes its files private, whatever the umask. The folder's mode has the umask in it.
                (folder / file).chmod(folder.stat().st_mode & 0o666)
                with (folder / file).open("rb") as opened:
                    os.fsync(opened.fileno())
            shards = [
                Shard({name: self.shapes[name] for name in names}, {file: _crc32(folder / file) for file in files})
                for names, files in written
            ]
            if storage.is_uri(location):
                try:
                    storage.copy(str(folder), location)
                finally:
                    shutil.rmtree(folder)
        self.emit(Saved(step, shards))

    def wait(self, block: bool = True) -> None:
        """Raises the error of the last upload, if it had one."""
        if self._upload and (block or self._upload.done()):
            self._upload.result()


def _key(name: str, part: str) -> str:
    return name if part == "weight" else f"{name}:{part}"


@contextmanager
def storing(location: str) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        cure = "Check that the storage can be reached and has room. Earlier checkpoints are whole."
        raise TrainingError(f"Cannot write {location}: {first_line(error)}\n{cure}") from error
