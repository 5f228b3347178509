"""How many tokens a second one tokenizer makes, and the feed serves to 8, 64 and 512 ranks.

The feed is the real actor, but its tokenizers are replaced by a replay of their output, since on a cluster they have
cores of their own. It still unpickles every window. Each rank is a thread of this process, and drops its shares.

    python benchmarks/feed.py
"""

import argparse
import os
import pickle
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
from rayft.data.examples import Cursor
from rayft.data.loader import Coordinator, LoaderSpec, receive, start_coordinator
from rayft.data.partition import Partitioner
from rayft.data.placement import PoolSize
from rayft.data.rejects import RowStats
from rayft.data.startup import open_data
from rayft.data.tokenization import Encoder

# For each rank: many times the one parcel that has come when the clock starts.
EXAMPLES = {8: 4096, 64: 1024, 512: 512}


class Replay(Coordinator):
    def start_tokenizers(self, order):
        encoded = [pickle.dumps(w) for w in Encoder(order.vocabulary, order.rules).map(order.train.windows(0))]
        return lambda windows: (pickle.loads(encoded[w.span.number])._replace(span=w.span) for w in windows)


def serve(order: LoaderSpec, ranks: int) -> float:
    feed = start_coordinator(order, Partitioner(ranks, 16_384, share_prefixes=True), Cursor(), RowStats(), Replay)

    def consume(rank: int) -> tuple[float, int]:
        shares = receive(feed, rank)
        next(shares)
        return time.perf_counter(), sum(share.batch.tokens for share in shares)

    with ThreadPoolExecutor(ranks) as threads:
        starts, tokens = zip(*threads.map(consume, range(ranks)), strict=True)
    seconds = time.perf_counter() - min(starts)
    ray.kill(feed)
    return tokens[0] / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--examples", type=int, nargs="+", default=[4, 32], help="for each rank in a step")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, connect("local"):
        model, rows = write_small_model(Path(folder, "model")), write_rows(Path(folder, "rows.jsonl"), 16_384)
        data = open_data(config := Config(model=model, dataset=rows, max_length=2048))
        encoder, started = Encoder(data.tokenizer_spec, data.rules), time.perf_counter()
        lengths = [
            len(row.examples[0].input_ids) for window in encoder.map(data.train.windows(0)) for row in window.rows
        ]
        print(f"one tokenizer: {sum(lengths) / (time.perf_counter() - started):,.0f} tokens/s", flush=True)
        print(f"examples have {sum(lengths) / len(lengths):.0f} tokens")
        for ranks, total in EXAMPLES.items():
            for examples in options.examples:
                run = config.model_copy(update={"global_batch_size": ranks * examples, "max_steps": total // examples})
                order = LoaderSpec(run, data.train, None, data.tokenizer_spec, data.rules, PoolSize(1, 1))
                speeds = [serve(order, ranks) / 1e6 for _ in range(options.rounds)]
                spread = f"from {min(speeds):.2f} to {max(speeds):.2f}"
                print(f"{ranks} ranks x {examples} examples: {median(speeds):.2f}M tokens/s, {spread}", flush=True)


if __name__ == "__main__":
    main()
