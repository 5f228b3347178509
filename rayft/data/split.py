"""Decides which rows `split_dataset_ratio` holds out."""

from __future__ import annotations

import json
from dataclasses import dataclass
from functools import lru_cache
from hashlib import blake2b
from posixpath import basename
from typing import Any

from rayft import storage
from rayft.data.examples import Sequence
from rayft.data.formats import Content, Document, Reading
from rayft.data.images.files import digest_of
from rayft.data.images.references import IMAGES
from rayft.data.messages import Message
from rayft.data.rows import Origin, Row
from rayft.data.shuffle import derive_seed
from rayft.data.sources.base import Record

# 2^64 / the golden ratio.
_GOLDEN_STEP = 0x9E3779B97F4A7C15
_HASH_BYTES = 7


@dataclass(frozen=True)
class Split:
    """The training side or the held-out side."""

    ratio: float
    seed: int
    held_out: bool
    # As in data_version 1: by the file's name and the row's place in it.
    by_place: bool = False

    def point(self, content_hash: int) -> float:
        """Evenly spread from 0 to 1. The rows below the ratio are held out."""
        return derive_seed(self.seed, "split", content_hash) / 2**64

    def holds_content(self, content_hash: int) -> bool:
        """A row that cannot be read is listed with the training rows."""
        is_held_out = bool(content_hash) and self.point(content_hash) < self.ratio
        return is_held_out == self.held_out

    def divide(self, rows: list[Row]) -> tuple[list[Row], list[Row]]:
        """By content: the rows on this side, and those on the other."""
        own: list[Row] = []
        others: list[Row] = []
        for row in rows:
            side = own if self.holds_content(row.content_hash) else others
            side.append(row)
        return own, others

    def holds_place(self, record: Record) -> bool:
        """A row is held out if (chunk's phase + line / golden ratio) mod 1 < ratio."""
        origin = _raw_origin(record.value) or record.origin
        phase = _chunk_phase(self.seed, origin.source, origin.offset)
        point = (phase + origin.line * _GOLDEN_STEP) % 2**64
        is_held_out = point < self.ratio * 2**64
        return is_held_out == self.held_out


def content_hash(reading: Reading, row: Any) -> int:
    """Of what the row says, whatever its format, marks and other columns. It is above 0, and fits an int64."""
    own = _hash_of(reading.content, row)
    if reading.images and "content_hash" not in row:
        own = _hash("\0".join([str(own), *_further_texts({IMAGES: reading.images})]))
    if reading.rejected is None:
        return own
    other = _hash_of(reading.rejected, row)
    # A prepared pair has one stored hash.
    return own if own == other else _hash(f"{own} {other}")


def _hash_of(content: Content, row: Any) -> int:
    if isinstance(content, Document):
        return _hash(content.text.strip())
    if isinstance(content, Sequence):
        # The examples that one row was prepared into stay together.
        if type(row.get("content_hash")) is int and 0 < row["content_hash"] < 2**63:
            return row["content_hash"]
        origin = _raw_origin(row)
        return _hash(f"{origin.source} {origin.line}" if origin else content.input_ids.tobytes().hex())
    texts = [document["text"] for document in content.documents]
    for message in content.messages:
        texts.append(message["role"])
        texts.append(message["content"].strip())
        if len(message) > 2:
            texts += _further_texts(message)
    return _hash("\0".join(texts))


def _further_texts(message: Message) -> list[str]:
    """Without the ids of calls, which differ between copies."""
    calls = [json.dumps(call["function"], sort_keys=True, default=str) for call in message.get("tool_calls", ())]
    reasoning = message.get("reasoning_content", "").strip()
    # By their names, so that a row's side is known before its images are read.
    images = [digest_of(image).hex() if isinstance(image, bytes) else str(image) for image in message.get(IMAGES, ())]
    return [reasoning, *calls, *images] if reasoning else calls + images


def _hash(text: str) -> int:
    digest = blake2b(text.encode(errors="surrogatepass"), digest_size=_HASH_BYTES).digest()
    return int.from_bytes(digest, "little") + 1


def _raw_origin(value: Any) -> Origin | None:
    """A prepared example names the row that it was made from."""
    if isinstance(value, dict) and "input_ids" in value and type(value.get("line")) is int:
        return Origin(source=str(value.get("source")), line=value["line"])
    return None


@lru_cache(maxsize=256)
def _chunk_phase(seed: int, source: str, offset: int) -> int:
    path, _ = storage.split_query(source)
    return derive_seed(seed, "split", basename(path), offset)
