"""transformers reads only local folders and the hub. So each node keeps a copy of a model that is on a store."""

from __future__ import annotations

import hashlib
import os
import re
import socket
from pathlib import Path

from filelock import FileLock

from rayft.errors import InputError, first_line
from rayft.storage.locations import basename, is_on_a_store, join, on_this_node
from rayft.storage.operations import entries
from rayft.storage.ranges import download

_SAFETENSORS = re.compile(r"[^/]+\.safetensors")
_PICKLED_WEIGHTS = re.compile(r"(pytorch|adapter)_model[^/]*\.bin")
# Weights in other formats, a trainer's state, and the folders in which releases keep such things.
_UNUSED = re.compile(r"^(\.|original/|onnx/|checkpoint)|\.(safetensors|bin|pt|pth|ckpt|gguf|onnx|h5|msgpack|npz)$")
_LARGEST_SMALL_FILE = 256 << 20
CACHE_CURE = "Make room, or set HF_ASSETS_CACHE on that node to a folder on another disk."


def cache_folder(name: str) -> Path:
    """Under HF_HOME by default, which is usually on a disk that is large enough for models."""
    from huggingface_hub import constants

    assets = os.environ.get("HF_ASSETS_CACHE") or constants.HF_ASSETS_CACHE
    return Path(assets).expanduser() / "rayft" / name


def weight_files(paths: list[str]) -> list[str]:
    """Those among a model's files that may hold the weights that transformers loads."""
    return list(filter(_SAFETENSORS.fullmatch, paths)) or list(filter(_PICKLED_WEIGHTS.fullmatch, paths))


def loadable(model: str, with_weights: bool = False) -> str:
    """What `from_pretrained` takes on this node. An id on the hub stays as it is."""
    if not is_on_a_store(model):
        return on_this_node(model)
    try:
        return str(_local_copy(model, with_weights))
    except OSError as error:
        where = f"{cache_folder('models')} on {socket.gethostname()}"
        cure = "Check that the node may read it." if error.filename is None and not error.errno else CACHE_CURE
        raise InputError(f"Cannot copy {model} to {where}: {first_line(error)}\n{cure}") from error


def _local_copy(model: str, with_weights: bool) -> Path:
    files = {path: entry for path, entry in entries(model, recursive=True).items() if entry.is_file}
    if not files.keys() & {"config.json", "adapter_config.json"}:
        raise InputError(f"There is no config.json in {model}. Give a folder that holds a model.")
    weights = weight_files(list(files))
    # A name on a store may hold `..`, which would lead out of the copy.
    small = [
        path
        for path, entry in files.items()
        if not _UNUSED.search(path) and entry.size <= _LARGEST_SMALL_FILE and ".." not in path.split("/")
    ]

    # A model that is written again gets another folder.
    facts = [model, [(path, files[path].size, files[path].mtime_ns) for path in small + weights]]
    label = re.sub(r"[^\w.-]", "_", basename(model))
    folder = cache_folder("models") / f"{label}-{hashlib.sha256(repr(facts).encode()).hexdigest()[:16]}"
    folder.mkdir(parents=True, exist_ok=True)
    for path in small + weights if with_weights else small:
        _copy_once(join(model, path), folder / path, lock=Path(f"{folder}.lock"))
    return folder


def _copy_once(location: str, path: Path, lock: Path) -> None:
    if path.exists():
        return
    # The system frees the lock of a process that dies, and the next one starts this file again.
    with FileLock(lock):
        if not path.exists():
            partial = lock.with_suffix(".partial")
            try:
                download(location, partial)
                with partial.open("rb") as file:
                    os.fsync(file.fileno())
                path.parent.mkdir(parents=True, exist_ok=True)
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
