"""Tokenizes for the commands that do not train: in this process if the data is small, and otherwise on Ray."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from rayft.config import Config
from rayft.data.sample import estimate_tokens
from rayft.data.startup import Data
from rayft.data.tokenization import Encode, Encoder

# About what one process tokenizes while Ray starts.
_SMALL_TOKENS = 8_000_000


@contextmanager
def open_tokenizers(config: Config, data: Data) -> Iterator[Encode]:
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
        yield pool.map
        pool.close()
