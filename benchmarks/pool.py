"""Rows a second through Ray Data's pool of tokenizers, each with one thread: read, rendered, tokenized and labelled.

    python benchmarks/pool.py MODEL ROWS ACTORS RESULT_FILE

The clock starts at the first window that comes back, since the launch is measured apart.
"""

import sys
import time
from pathlib import Path

from rayft import Config
from rayft.cluster.connection import connect
from rayft.data.placement import PoolSize
from rayft.data.pool import TokenizerPool
from rayft.data.startup import open_data
from rayft.data.windows import collect_garbage_rarely


def main(model: str, rows: str, actors: str, result: str) -> None:
    # This process stands for the coordinator.
    collect_garbage_rarely()
    data = open_data(Config(model=model, dataset=rows))
    with connect("local"):
        pool = TokenizerPool(data.tokenizer_spec, data.rules, PoolSize(least=int(actors), most=int(actors)))
        windows = pool.map(data.train.windows(0))
        next(windows)
        started = time.perf_counter()
        count = 0
        for window in windows:
            assert all(row.examples for row in window.rows), "a row was rejected"
            count += len(window.rows)
        Path(result).write_text(str(count / (time.perf_counter() - started)))
        pool.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
