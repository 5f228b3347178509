"""Runs rayft's workers as forked gloo ranks, without Ray."""

import gc
import multiprocessing
import pickle
import tempfile
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

import deepspeed.runtime.zero.muon.muon_optimizer  # noqa: F401 (seconds of imports, done once and not in every rank)
import torch
import torch.distributed as dist

from rayft.config import Config
from rayft.data.encoder import Encoder
from rayft.data.shares import Dealer
from rayft.data.startup import open_data
from rayft.data.steps import Course
from rayft.launch.preflight import check_model
from rayft.loop.events import Metrics
from rayft.loop.worker import Job, work
from rayft.plan.choice import choose_plan, resolve


def on_ranks(count, function, timeout=120):
    """The results of `function(rank)`. Raises the first error of any rank."""

    def main(rank, store, pipe):
        torch.set_num_threads(1)  # Rebuilds torch's thread pool, before the loader's threads race to do so.
        try:
            wait_limit = timedelta(seconds=timeout)
            dist.init_process_group("gloo", f"file://{store}", wait_limit, world_size=count, rank=rank)
            result = function(rank)
            dist.barrier()
        except Exception as error:
            error.add_note(traceback.format_exc())
            result = error
        pipe.send_bytes(pickle.dumps(result))

    gc.freeze()  # A collection in a rank would copy every page of this process.
    context = multiprocessing.get_context("fork")
    pipes = [context.Pipe(duplex=False) for _ in range(count)]
    with tempfile.TemporaryDirectory() as folder:
        ranks = [context.Process(target=main, args=(i, f"{folder}/store", pipes[i][1])) for i in range(count)]
        try:
            for rank, (_, sender) in zip(ranks, pipes, strict=True):
                rank.start()
                sender.close()
            results, waiting = {}, {receiver: rank for rank, (receiver, _) in enumerate(pipes)}
            while waiting:
                ready = wait(waiting, timeout + 10)
                assert ready, "the ranks hang"
                result = results[waiting.pop(ready[0])] = pickle.loads(ready[0].recv_bytes())
                if isinstance(result, Exception):
                    raise result
            return [results[rank] for rank in range(count)]
        finally:
            for rank in ranks:
                rank.kill()
                rank.join()


def prepare(**settings):
    config = Config(**settings)
    data = open_data(config)
    return resolve(config, choose_plan(config, gpus=0), data.rules.max_length), data


def course(config, data, encode=None):
    return Course(config, data.train, data.validation, encode or Encoder(data.vocabulary, data.rules).map)


def steps(**settings):
    return list(course(*prepare(**settings)))


def train(wrap_shares=lambda shares: shares, timeout=120, **settings):
    """Returns the lines that metrics.jsonl would hold."""
    config, data = prepare(**settings)
    route, _ = check_model(config, data)
    job = Job(config, route, data.tokenizer, data.stop_ids)
    dealer = Dealer(config.num_workers, config.micro_batch_tokens if route.flat else 1)

    def run(rank):
        events = []
        shares = (dealer.deal(step)[rank] for step in course(config, data))
        work(job, wrap_shares(shares), torch.device("cpu"), events.append)
        return [event.values for event in events if isinstance(event, Metrics)]

    return on_ranks(config.num_workers, run, timeout)[0]
