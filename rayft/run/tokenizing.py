"""Tokenizes for the commands that do not train: in this process if the data is small, and otherwise on Ray."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial

from rayft.config import Config
from rayft.data.sample import estimate_tokens
from rayft.data.startup import Data
from rayft.data.tokenization import Encode, EncodedWindow, Encoder
from rayft.data.windows import Window
from rayft.errors import InputError
from rayft.report.console import Console

# About what one process tokenizes while Ray starts.
_SMALL_TOKENS = 8_000_000


@contextmanager
def open_tokenizers(config: Config, data: Data, console: Console) -> Iterator[Encode]:
    """The console shows how much of each pass over the data is done."""
    console.phase("starting the tokenizers")
    with _open_encoder(config, data) as encode:
        yield partial(_encode_with_progress, encode, console)
    console.end_progress()


def _encode_with_progress(encode: Encode, console: Console, windows: Iterable[Window]) -> Iterator[EncodedWindow]:
    rows = 0
    for window in encode(windows):
        yield window
        rows += len(window.rows)
        console.phase("tokenizing")
        console.show_progress(window.span.end, f"{rows:,} rows tokenized")


@contextmanager
def _open_encoder(config: Config, data: Data) -> Iterator[Encode]:
    asked_for_ray = config.address or (config.dataset_num_proc or 0) > 1
    if not asked_for_ray and estimate_tokens(data.samples) <= _SMALL_TOKENS:
        yield Encoder(data.tokenizer_spec, data.rules).map
        return

    # Imported only here, so that small data needs no Ray.
    from rayft.cluster.budget import size_pool
    from rayft.cluster.connection import connect
    from rayft.data.pool import TokenizerPool

    with connect(config.address) as cluster:
        size, _ = size_pool(cluster, workers=0, on_gpus=False, asked=config.dataset_num_proc)
        pool = TokenizerPool(data.tokenizer_spec, data.rules, size)
        try:
            yield pool.map
        except (InputError, OSError):
            # A bad row or a full disk. On the caller's own Ray, the actors would outlive the command.
            pool.close()
            raise
        pool.close()
