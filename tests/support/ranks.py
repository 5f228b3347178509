"""Runs rayft's workers as forked gloo ranks, without Ray."""

import gc
import json
import multiprocessing
import pickle
import tempfile
import time
import traceback
from contextlib import closing
from dataclasses import replace
from datetime import timedelta
from multiprocessing.connection import wait
from types import SimpleNamespace

import deepspeed.runtime.zero.muon.muon_optimizer  # noqa: F401 (seconds of imports, done once and not in every rank)
import torch
import torch.distributed as dist

from rayft import storage
from rayft.config import Config
from rayft.data.encoder import Encoder
from rayft.data.examples import Tally
from rayft.data.startup import open_data
from rayft.data.steps import Course
from rayft.launch.evaluation import open_evaluation, summary
from rayft.launch.preflight import check_model
from rayft.launch.resume import describe_run
from rayft.loop.events import Notice, Order, Saved
from rayft.loop.worker import Job, work
from rayft.plan.accelerators import CPU, Hardware
from rayft.plan.choice import choose_plan, dealer_for, resolve
from rayft.plan.steps import resolve_steps
from rayft.report.records import Records


def on_ranks(count, function, timeout=120, meanwhile=lambda: None):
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
            deadline = time.monotonic() + timeout + 60
            while waiting:
                while not (ready := wait(waiting, 0.02)):
                    assert time.monotonic() < deadline, "the ranks hang"
                    meanwhile()
                result = results[waiting.pop(ready[0])] = pickle.loads(ready[0].recv_bytes())
                if isinstance(result, Exception):
                    raise result
            return [results[rank] for rank in range(count)]
        finally:
            for rank in ranks:
                rank.kill()
                rank.join()


def planned(**settings):
    config = Config(**settings)
    data = open_data(config)
    outline = check_model(config, data.model_config, data.rules.max_length, data.special_ids)
    plan = choose_plan(config, outline.shape, Hardware(CPU, host_bytes=1 << 44), data.rules.max_length)
    return resolve(config, plan), data, outline.route, plan


def prepare(**settings):
    config = Config(**settings)
    data = open_data(config)
    return resolve_steps(config, data.rules.max_length, config.worker_range()[1]), data


def course(config, data, *start):
    return Course(config, data.train, data.validation, Encoder(data.vocabulary, data.rules).map, *start)


def steps(**settings):
    return list(course(*prepare(**settings)))


def train(
    wrap_shares=lambda shares: shares, timeout=120, notices=None, orders=lambda: Order.GO_ON, job_changes=(), **settings
):
    """This process stands in for the driver. Returns the lines of metrics.jsonl."""
    config, data, route, plan = planned(**settings)
    job = Job(config, route, data.tokenizer, data.stop_ids, data.special_ids, config.resume_from_checkpoint)
    job = replace(job, **dict(job_changes))
    dealer = dealer_for(plan, route.flat, config.num_workers)
    events = multiprocessing.get_context("fork").SimpleQueue()

    def run(rank):
        def open_feed(cursor, account, can_share):
            deal = replace(dealer, share_prefixes=dealer.share_prefixes and can_share).deal
            return wrap_shares(deal(step)[rank] for step in course(config, data, cursor, account))

        def emit(event):
            if rank == 0 or isinstance(event, Saved):
                events.put(event)

        return work(job, open_feed, torch.device("cpu"), emit, orders)

    def follow():
        while not events.empty():
            records.add(event := events.get())
            if isinstance(event, Notice) and notices is not None:
                notices.append(event.text)

    with closing(Records(config, plan, describe_run(config, {}, data), SimpleNamespace(take=bytes))) as records:
        try:
            finished = on_ranks(config.num_workers, run, timeout, follow)[0]
        finally:
            follow()
        if finished:
            records.finish()
    return [json.loads(line) for line in storage.read(storage.join(config.output_dir, "metrics.jsonl")).splitlines()]


def evaluate(**settings):
    """As `rayft eval --json`."""
    trained, config, data = open_evaluation(Config(**settings), None)
    outline = check_model(config, data.model_config, data.rules.max_length, [])
    plan = choose_plan(config, outline.shape, Hardware(CPU, host_bytes=1 << 44), data.rules.max_length)
    job = Job(config := resolve(config, plan), outline.route, None, [], [], evaluated=trained)
    dealer = dealer_for(plan, outline.route.flat, plan.num_workers)

    def run(rank):
        events, shares = [], (dealer.deal(step)[rank] for step in course(config, data))
        work(job, lambda *_: shares, torch.device("cpu"), events.append, None)
        return events

    events = on_ranks(plan.num_workers, run)[0]
    return summary(events[-1].values, [event for event in events if isinstance(event, Tally)])
