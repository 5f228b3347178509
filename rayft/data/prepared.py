"""The stored form of tokenized data: plain Parquet, stamped with what it was made for."""

from __future__ import annotations

import hashlib
import json
import shlex
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rayft import storage
from rayft.config import Config
from rayft.config.objectives import Feedback
from rayft.data.columns import SIDES
from rayft.data.examples import IGNORE_INDEX, Example, Sequence
from rayft.data.images.files import read_again
from rayft.errors import InputError

# Data is stored as the oldest version that can hold it: 3 adds the columns of preference data, and 4 images.
FORMAT_VERSION = 4
PREFERENCE_VERSION = 3
_SUPERVISED_VERSION = 2
MANIFEST = "prepared.json"
REJECTED_FILE = "rejected.jsonl"
_LARGEST_MANIFEST_BYTES = 16 << 20
_METADATA_KEY = b"rayft"
_PROBE = " It's 12,345.6 °C in 東京!\n\n\tdef f(x):  return x**2  # naïve ÉTÉ"
# Small row groups can be read at random, so the data can be shuffled as a whole.
_GROUP_TOKENS = 32 << 10
_FILE_TOKENS = 64 << 20
# Images count towards both, so a row group has about 2 MiB of them.
_IMAGE_BYTES_PER_STORED_TOKEN = 64
_IDS = pa.list_(pa.int32())
_ORIGIN_COLUMNS = {"source": pa.string(), "line": pa.int64(), "content_hash": pa.int64()}
_TOKEN_COLUMNS = {
    Feedback.NONE: {"input_ids": _IDS, "labels": _IDS, "token_weights": pa.list_(pa.float32())},
    Feedback.PAIRS: {f"{side}_{name}": _IDS for side in SIDES for name in ("input_ids", "labels")},
    Feedback.LABELS: {"input_ids": _IDS, "labels": _IDS, "kto_tag": pa.bool_()},
}


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def tokenizer_behaviour(tokenizer: Any) -> list[Any]:
    """A tokenizer is known by its vocabulary and its output: its JSON changes with the library's version."""
    return [tokenizer.get_vocab(), tokenizer(_PROBE).input_ids]


@dataclass(frozen=True)
class Stamp:
    """What data was prepared for. The first two fields are digests. The names of all are stored keys."""

    tokenizer: str
    chat_template: str
    model: str
    max_length: int
    format_version: int = _SUPERVISED_VERSION
    # As JSON: the variables with which the template rendered most rows. Version 1 has none.
    chat_template_kwargs: str = "{}"
    # From version 4 on: the flags that decide how many tokens an image has.
    image_flags: str = ""

    def as_json(self) -> dict[str, Any]:
        values = asdict(self)
        if not self.has_images:
            del values["image_flags"]
        return values

    @property
    def has_images(self) -> bool:
        return self.format_version == FORMAT_VERSION

    @classmethod
    def of(cls, tokenizer: Any, model: str, max_length: int, template_kwargs: dict[str, Any] | None = None) -> Stamp:
        behaviour = [*tokenizer_behaviour(tokenizer), tokenizer.eos_token]
        template = [tokenizer.chat_template, template_kwargs] if template_kwargs else tokenizer.chat_template
        return cls(
            tokenizer=_digest(behaviour),
            chat_template=_digest(template),
            model=model,
            max_length=max_length,
        )

    @classmethod
    def read(cls, name: str, metadata: dict[bytes, bytes]) -> Stamp | None:
        if _METADATA_KEY not in metadata:
            return None
        try:
            fields = json.loads(metadata[_METADATA_KEY])
            if fields["format_version"] <= FORMAT_VERSION:
                return cls(**fields)
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{name} is prepared data whose metadata is damaged. Prepare it again.") from None
        raise InputError(f"{name} was prepared by a newer rayft. Upgrade, or prepare it again.")

    def check(self, name: str, wanted: Stamp) -> None:
        parts = {"tokenizer": "tokenizer", "chat_template": "chat template, chat_template_kwargs or enable_thinking"}
        for part, description in parts.items():
            if getattr(self, part) != getattr(wanted, part):
                raise InputError(
                    f"{name} was prepared for {self.model}, with another {description} than this run's. "
                    "Prepare it again, or train on the raw data."
                )
        if self.has_images and self.image_flags != wanted.image_flags:
            flags = self.image_flags or "neither --max_pixels nor --processor_kwargs"
            raise InputError(f"The images of {name} were prepared with {flags}. Give the same, or prepare it again.")


def image_flags(config: Config) -> str:
    words = []
    if config.max_pixels:
        words += ["--max_pixels", str(config.max_pixels)]
    if config.processor_kwargs:
        words += ["--processor_kwargs", json.dumps(config.processor_kwargs, sort_keys=True)]
    return shlex.join(words)


def write_manifest(folder: str, stamp: Stamp, complete: bool) -> None:
    storage.write_json(storage.join(folder, MANIFEST), stamp.as_json() | {"complete": complete})


def read_manifest(folder: str) -> dict[str, Any] | None:
    """None if the folder has none, or has somebody's data of the same name."""
    location = storage.join(folder, MANIFEST)
    found = storage.info(location)
    if not found.is_file or found.size > _LARGEST_MANIFEST_BYTES:
        return None
    try:
        manifest = dict(json.loads(storage.read(location)))
    except (ValueError, TypeError):
        return None
    return manifest if {"complete", "tokenizer", "format_version"} <= manifest.keys() else None


def rejected_file(output_dir: str) -> str:
    """The name of a run's list of rejected rows. Prepared data in the same folder keeps the usual one for its own."""
    return "rejected-in-training.jsonl" if read_manifest(output_dir) else REJECTED_FILE


def prepared_folder(name: str, validation: bool) -> str | None:
    """If `name` is the output of `rayft prepare`, its subfolder with the wanted split."""
    manifest = read_manifest(storage.absolute(name))
    if not manifest:
        return None
    if not manifest["complete"]:
        raise InputError(f"`rayft prepare` did not finish {name}. Run it again.")
    folder = storage.join(name, "validation" if validation else "train")
    if not storage.exists(storage.absolute(folder)):
        raise InputError(f"{name} was prepared without validation data. Use --split_dataset_ratio, or other data.")
    return folder


class PreparedExample(NamedTuple):
    """An example, and the line of the raw data that it came from."""

    source: str
    line: int
    content_hash: int
    example: Example
    images: tuple[bytes, ...] = ()


def data_file_name(number: int) -> str:
    return f"{number:06}.parquet"


class ExampleWriter:
    """Writes examples to numbered files. Each is made in `scratch`, so that storing it can be tried again."""

    def __init__(self, folder: str, stamp: Stamp, feedback: Feedback, scratch: Path) -> None:
        self._folder = folder
        metadata = {_METADATA_KEY: json.dumps(stamp.as_json())}
        image_columns = {"images": pa.list_(pa.large_binary())} if stamp.has_images else {}
        self._schema = pa.schema(_TOKEN_COLUMNS[feedback] | image_columns | _ORIGIN_COLUMNS, metadata)
        self._scratch = scratch
        self._writer: pq.ParquetWriter | None = None
        self._group: list[PreparedExample] = []
        self._group_tokens = 0
        self._groups_in_file = 0
        self._stored_files = 0

    def add(self, prepared: PreparedExample) -> None:
        # The files themselves, so that the data can move. Both sides of a pair have the same.
        images = prepared.example.sequences[0].images
        contents = tuple(map(read_again, images.files)) if images else ()
        self._group.append(prepared._replace(images=contents))
        self._group_tokens += prepared.example.tokens + sum(map(len, contents)) // _IMAGE_BYTES_PER_STORED_TOKEN
        if self._group_tokens >= _GROUP_TOKENS:
            self._write_group()
        if self._groups_in_file == _FILE_TOKENS // _GROUP_TOKENS:
            self._store_file()

    def finish(self) -> None:
        if self._group:
            self._write_group()
        self._store_file()

    def _write_group(self) -> None:
        if self._writer is None:
            self._writer = pq.ParquetWriter(self._scratch, self._schema, compression="zstd")
        self._writer.write_table(_to_table(self._group, self._schema))
        self._groups_in_file += 1
        self._group = []
        self._group_tokens = 0

    def _store_file(self) -> None:
        if self._writer is None:
            return
        self._writer.close()
        storage.upload(self._scratch, storage.join(self._folder, data_file_name(self._stored_files)))
        self._writer = None
        self._groups_in_file = 0
        self._stored_files += 1


def _to_table(group: list[PreparedExample], schema: pa.Schema) -> pa.Table:
    """The schema picks its own from the columns."""
    columns: dict[str, list[Any]] = {
        "kto_tag": [prepared.example.is_good for prepared in group],
        "images": [prepared.images for prepared in group],
        "source": [prepared.source for prepared in group],
        "line": [prepared.line for prepared in group],
        "content_hash": [prepared.content_hash for prepared in group],
    }
    prefixes = [name.removesuffix("input_ids") for name in schema.names if name.endswith("input_ids")]
    for index, prefix in enumerate(prefixes):
        sequences = [prepared.example.sequences[index] for prepared in group]
        columns[f"{prefix}input_ids"] = [sequence.input_ids for sequence in sequences]
        columns[f"{prefix}labels"] = [labels_of(sequence) for sequence in sequences]
        masks = [sequence.loss_mask for sequence in sequences]
        columns[f"{prefix}token_weights"] = [None if mask.dtype == bool else mask for mask in masks]
    return pa.table({name: columns[name] for name in schema.names}, schema=schema)


def labels_of(sequence: Sequence) -> np.ndarray:
    """As transformers has them: unshifted, and -100 where nothing is learned."""
    return np.where(sequence.loss_mask, sequence.input_ids, np.int32(IGNORE_INDEX))
