"""How many tokens a second one tokenizer makes, and the coordinator serves to 8, 64 and 512 ranks.

The coordinator is the real actor, but its tokenizers are replaced by a replay of their output, since on a cluster they
have cores of their own. It still converts every Arrow table. Each rank is a thread of this process, and drops its
batches.

    python benchmarks/coordinator.py
"""

import argparse
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

os.environ["TOKENIZERS_PARALLELISM"] = "false"

import ray
from workload import write_rows, write_small_model

from rayft import Config
from rayft.cluster.connection import connect
from rayft.data.blocks import rows_to_table, table_to_rows
from rayft.data.loader import Coordinator, LoaderSpec, receive, start_coordinator
from rayft.data.partition import Partitioner
from rayft.data.placement import PoolSize
from rayft.data.rejects import RowStats
from rayft.data.startup import Data, open_data
from rayft.data.steps import Cursor
from rayft.data.tokenization import EncodedWindow, Encoder

# By the number of ranks, the examples for each: many times the one message that has come when the clock starts.
EXAMPLES = {8: 4096, 64: 1024, 512: 512}


class Replay(Coordinator):
    def start_tokenizers(self, spec):
        encoder = Encoder(spec.tokenizer_spec, spec.rules)
        tables = [rows_to_table(window.rows) for window in encoder.map(spec.train.windows(0))]

        def replay(windows):
            for window in windows:
                yield EncodedWindow(span=window.span, rows=table_to_rows(tables[window.span.number]))

        return replay


def serve(spec: LoaderSpec, ranks: int) -> float:
    """Tokens a second, over all ranks."""
    partitioner = Partitioner(ranks=ranks, micro_batch_tokens=16_384, share_prefixes=True)
    coordinator = start_coordinator(ranks, Replay)
    coordinator.run.remote(spec, partitioner, Cursor(), RowStats())

    def consume(rank: int) -> tuple[float, int]:
        batches = receive(coordinator, rank)
        next(batches)
        started = time.perf_counter()
        return started, sum(batch.info.tokens for batch in batches)

    with ThreadPoolExecutor(ranks) as threads:
        starts, tokens = zip(*threads.map(consume, range(ranks)), strict=True)
    seconds = time.perf_counter() - min(starts)
    ray.kill(coordinator)
    return tokens[0] / seconds


def time_one_tokenizer(data: Data) -> None:
    encoder = Encoder(data.tokenizer_spec, data.rules)
    started = time.perf_counter()
    lengths = [row.examples[0].tokens for window in encoder.map(data.train.windows(0)) for row in window.rows]
    print(f"one tokenizer: {sum(lengths) / (time.perf_counter() - started):,.0f} tokens/s", flush=True)
    print(f"examples have {sum(lengths) / len(lengths):.0f} tokens")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--examples", type=int, nargs="+", default=[4, 32], help="for each rank in a step")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, connect("local"):
        model = write_small_model(Path(folder, "model"))
        rows = write_rows(Path(folder, "rows.jsonl"), 16_384)
        config = Config(model=model, dataset=rows, max_length=2048)
        data = open_data(config)
        time_one_tokenizer(data)
        for ranks, total in EXAMPLES.items():
            for examples in options.examples:
                spec = LoaderSpec(
                    config=config.replace(global_batch_size=ranks * examples, max_steps=total // examples),
                    train=data.train,
                    validation=None,
                    tokenizer_spec=data.tokenizer_spec,
                    rules=data.rules,
                    pool=PoolSize(least=1, most=1),
                )
                speeds = [serve(spec, ranks) / 1e6 for _ in range(options.rounds)]
                spread = f"from {min(speeds):.2f} to {max(speeds):.2f}"
                print(f"{ranks} ranks x {examples} examples: {median(speeds):.2f}M tokens/s, {spread}", flush=True)


if __name__ == "__main__":
    main()
