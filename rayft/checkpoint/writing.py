"""Saves the engine's state by parameter name. Each rank writes only its part of the files."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn

from rayft import storage
from rayft.checkpoint.events import Saved, Saving
from rayft.checkpoint.format import Shard, TrainerState, checkpoint_folder, tensor_key
from rayft.checkpoint.reading import crc32
from rayft.engine.base import Engine
from rayft.errors import TrainingError, first_line
from rayft.events import Emit

_SHARD_PARAMS = 100_000_000


class CheckpointWriter:
    def __init__(
        self, engine: Engine, lm: nn.Module, shapes: dict[str, list[int]], output_dir: str, emit: Emit
    ) -> None:
        """`shapes` are those of the trainable parameters, before they were sharded."""
        self._engine = engine
        self._lm = lm
        self._shapes = shapes
        self._output_dir = output_dir
        self._emit = emit
        self._shard_parameters = _assign_to_shards(shapes)
        self._uploader = ThreadPoolExecutor(1)
        self._upload: Future[None] | None = None

    def save(self, state: TrainerState) -> None:
        """Returns once this rank's files are written locally. A thread then checksums and uploads them."""
        self.wait()
        world_size = dist.get_world_size()
        self._emit(Saving(state=state, ranks=world_size))
        location = checkpoint_folder(self._output_dir, state.cursor.step)
        own_numbers = range(dist.get_rank(), len(self._shard_parameters), world_size)
        with ExitStack() as cleanup:
            folder = cleanup.enter_context(storage.ScratchFolder()) if storage.is_uri(location) else Path(location)
            self._write_shards(folder, location)
            store = partial(self._store, state.cursor.step, own_numbers, folder, location)
            self._upload = self._uploader.submit(store, cleanup.pop_all())

    def _write_shards(self, folder: Path, location: str) -> None:
        """In each round every rank takes one shard. All are gathered first, so no rank waits while another writes."""
        world_size = dist.get_world_size()
        numbers = range(len(self._shard_parameters))
        for first in numbers[::world_size]:
            files: dict[str, dict[str, Tensor]] = {}
            for number in numbers[first : first + world_size]:
                files |= self._gather_shard(number, keep=number == first + dist.get_rank())
            with storing(str(folder)):
                for name in files:
                    storage.retrying(partial(_write_file, files[name], folder / name), location)

    def wait(self, block: bool = True) -> None:
        """Raises the error of the last upload, if it had one."""
        if self._upload and (block or self._upload.done()):
            self._upload.result()

    def _gather_shard(self, number: int, keep: bool) -> dict[str, dict[str, Tensor]]:
        """Every rank takes part. The one that keeps the shard gets its tensors, by file."""
        weights: dict[str, Tensor] = {}
        optimizer_state: dict[str, Tensor] = {}
        for name in self._shard_parameters[number]:
            state = self._engine.get_state(self._lm.get_parameter(name))
            if not keep:
                continue
            for part, tensor in state.items():
                target = weights if part == "weight" else optimizer_state
                dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
                target[tensor_key(name, part)] = tensor.detach().to("cpu", dtype, copy=True).contiguous()
        return dict(zip(_file_names(number), [weights, optimizer_state], strict=True)) if keep else {}

    def _store(self, step: int, numbers: range, folder: Path, location: str, cleanup: ExitStack) -> None:
        shards = []
        with cleanup, storing(location):
            for number in numbers:
                checksums = {name: _store_file(folder / name, location) for name in _file_names(number)}
                parameters = {name: self._shapes[name] for name in self._shard_parameters[number]}
                shards.append(Shard(parameters=parameters, files=checksums))
        self._emit(Saved(step=step, shards=shards))


def _write_file(tensors: dict[str, Tensor], path: Path) -> None:
    storage.check_fence(str(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        save_file(tensors, path)
    except SafetensorError as error:
        # Its number tells whether the error may pass.
        number = re.search(r"os error (\d+)", str(error))
        raise OSError(int(number[1]) if number else 0, str(error)) from error
    # safetensors makes its files private, whatever the umask. The folder's mode has the umask in it.
    with suppress(OSError):  # A mounted bucket has no modes.
        path.chmod(path.parent.stat().st_mode & 0o666)


def _store_file(path: Path, location: str) -> int:
    """Makes the file outlast this machine. Returns its checksum."""
    if storage.is_uri(location):
        storage.upload(path, storage.join(location, path.name))
    else:
        with path.open("rb") as file:
            os.fsync(file.fileno())
    return storage.retrying(partial(crc32, path), location)


def _file_names(number: int) -> list[str]:
    return [f"weights-{number:05}.safetensors", f"optimizer-{number:05}.safetensors"]


def _assign_to_shards(shapes: dict[str, list[int]]) -> list[list[str]]:
    """The parameters of each shard. A small model is still spread over all ranks."""
    sizes = {name: math.prod(shape) for name, shape in shapes.items()}
    limit = min(_SHARD_PARAMS, sum(sizes.values()) / dist.get_world_size())
    shards: list[list[str]] = []
    filled = limit
    for name, size in sizes.items():
        if filled >= limit:
            shards.append([])
            filled = 0
        shards[-1].append(name)
        filled += size
    return shards


@contextmanager
def storing(location: str) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        cure = "Check that the storage can be reached and has room. Earlier checkpoints are whole."
        raise TrainingError(f"Cannot write {location}: {first_line(error)}\n{cure}") from error
