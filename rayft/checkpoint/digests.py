"""Short texts that tell whether weights have changed, without reading all of them. Runs store them."""

from __future__ import annotations

import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from pathlib import Path

from rayft import storage
from rayft.checkpoint.reading import read_index
from rayft.checkpoint.trained import TrainedModel
from rayft.data.sources.streams import reading
from rayft.storage.adapters import adapter_folder
from rayft.storage.ranges import StoredObject

_WEIGHT_SAMPLES = 64
_WEIGHT_SAMPLE_BYTES = 1024
_SAMPLING_THREADS = 32


def trained_digest(trained: TrainedModel) -> str:
    digest = model_digest(trained.config.model, trained.config.model_revision)
    if trained.kind == "adapter":
        return f"{digest} with the adapter {adapter_digest(trained.location)}"
    if trained.kind == "checkpoint":
        checksums = [shard.files[shard.weights_file] for shard in read_index(trained.location).shards]
        return f"{digest} with the checkpoint {sum(checksums):x}"
    return digest


def model_digest(model: str, revision: str | None) -> str:
    """A hub model's name and commit, or a hash of a folder's config and of samples of its weights."""
    is_folder = storage.is_uri(model) or os.path.isfile(os.path.join(model, "config.json"))
    if not is_folder:
        return f"{model}@{revision or ''}"
    with reading(model):
        digest = hashlib.sha256(storage.read(storage.join(model, "config.json")))
        for name in storage.children(model):
            if fnmatchcase(name, "*.safetensors") or fnmatchcase(name, "pytorch_model*.bin"):
                digest.update(_samples_of(storage.join(model, name)))
    return digest.hexdigest()[:16]


def adapter_digest(source: str) -> str:
    folder = Path(adapter_folder(source))
    digest = hashlib.sha256()
    for path in sorted(folder.glob("adapter_model.*")):
        digest.update(_samples_of(str(path)))
    return digest.hexdigest()[:16]


def _samples_of(location: str) -> bytes:
    file = StoredObject(location)
    starts = [file.size() * sample // _WEIGHT_SAMPLES for sample in range(_WEIGHT_SAMPLES)]
    with ThreadPoolExecutor(_SAMPLING_THREADS) as threads:
        return b"".join(threads.map(lambda start: file.read(start, start + _WEIGHT_SAMPLE_BYTES), starts))
