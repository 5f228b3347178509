"""The stored form of tokenized data: plain Parquet, stamped with what it was made for."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rayft import storage
from rayft.data.examples import Sequence
from rayft.errors import InputError

FORMAT_VERSION = 1
MANIFEST = "prepared.json"
_KEY = b"rayft"
_PROBE = " It's 12,345.6 °C in 東京!\n\n\tdef f(x):  return x**2  # naïve ÉTÉ"
# Small groups can be read at random, and so shuffled as a whole.
_GROUP_TOKENS = 32 << 10
_FILE_TOKENS = 64 << 20
_SCHEMA = pa.schema(
    {"input_ids": pa.list_(pa.int32()), "labels": pa.list_(pa.int32()), "source": pa.string(), "line": pa.int64()}
)


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


@dataclass(frozen=True)
class Stamp:
    tokenizer: str
    chat_template: str
    model: str
    max_length: int
    format_version: int = FORMAT_VERSION

    @classmethod
    def of(cls, tokenizer: Any, model: str, max_length: int) -> Stamp:
        """The tokenizer is known by its vocabulary and its work: its JSON changes with the library's version."""
        behaviour = [tokenizer.get_vocab(), tokenizer(_PROBE).input_ids, tokenizer.eos_token]
        return cls(_digest(behaviour), _digest(tokenizer.chat_template), model, max_length)

    @classmethod
    def read(cls, name: str, metadata: dict[bytes, bytes]) -> Stamp | None:
        if _KEY not in metadata:
            return None
        fields = json.loads(metadata[_KEY])
        if fields["format_version"] > FORMAT_VERSION:
            raise InputError(f"{name} was prepared by a newer rayft. Upgrade, or prepare it again.")
        return cls(**fields)

    def check(self, name: str, wanted: Stamp) -> None:
        for part in ("tokenizer", "chat_template"):
            if getattr(self, part) != getattr(wanted, part):
                raise InputError(
                    f"{name} was prepared for {self.model}, with another {part.replace('_', ' ')} than this run's. "
                    "Prepare it again, or train on the raw data."
                )


def write_manifest(folder: str, stamp: Stamp, complete: bool) -> None:
    storage.write_json(storage.join(folder, MANIFEST), asdict(stamp) | {"complete": complete})


def prepared_folder(name: str, validation: bool) -> str | None:
    """If `name` is the output of `rayft prepare`, its subfolder with the wanted split."""
    manifest = storage.join(storage.absolute(name), MANIFEST)
    try:
        complete = json.loads(storage.read(manifest))["complete"]
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None  # There is none, or it is somebody's data of the same name.
    if not complete:
        raise InputError(f"`rayft prepare` did not finish {name}. Run it again.")
    folder = storage.join(name, "validation" if validation else "train")
    if not storage.exists(storage.absolute(folder)):
        raise InputError(f"{name} was prepared without validation data. Use --split_dataset_ratio, or other data.")
    return folder


def write_examples(folder: str, examples: Iterable[tuple[str, int, Sequence]], stamp: Stamp) -> None:
    """Writes each example, with its source and line, to numbered files."""
    schema, examples = _SCHEMA.with_metadata({_KEY: json.dumps(asdict(stamp))}), iter(examples)
    filesystem, path = storage.resolve(folder)
    filesystem.create_dir(path)

    def next_group() -> list[tuple[str, int, Sequence]]:
        group, tokens = [], 0
        while tokens < _GROUP_TOKENS and (item := next(examples, None)):
            group.append(item)
            tokens += len(item[2].input_ids)
        return group

    group, number = next_group(), 0
    while group:
        with pq.ParquetWriter(f"{path}/{number:06}.parquet", schema, filesystem, compression="zstd") as writer:
            for _ in range(_FILE_TOKENS // _GROUP_TOKENS):
                sources, lines, rows = zip(*group, strict=True)
                columns = [[row.input_ids for row in rows], [labels_of(row) for row in rows], sources, lines]
                writer.write_table(pa.table(columns, schema=schema))
                if not (group := next_group()):
                    break
        number += 1


def labels_of(example: Sequence) -> np.ndarray:
    """As transformers has them: unshifted, and -100 where nothing is learned."""
    return np.where(example.loss_mask, example.input_ids, np.int32(-100))
