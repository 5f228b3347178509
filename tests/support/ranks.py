"""Runs rayft's workers as forked gloo ranks, without Ray."""

import json
from contextlib import closing
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import deepspeed.runtime.zero.muon.muon_optimizer  # noqa: F401 (seconds of imports, done once and not in every rank)
import torch

from rayft import storage
from rayft.config import Config
from rayft.data.examples import Tally
from rayft.data.startup import open_data
from rayft.launch.evaluation import open_evaluation, summary
from rayft.launch.resume import describe_run
from rayft.loop.events import Notice
from rayft.loop.worker import Job, work
from rayft.model.outline import check_model
from rayft.plan.accelerators import CPU, Hardware
from rayft.plan.choice import choose_plan, dealer_for, resolve
from rayft.plan.steps import resolve_steps
from rayft.report.records import Records
from support.processes import context_for, on_ranks
from support.work import course, go_on, train_rank

LARGE_CPU = Hardware(CPU, host_bytes=1 << 44)


def planned_job(hardware=LARGE_CPU, **settings):
    config = Config(**settings)
    data = open_data(config)
    outline = check_model(config, data.model_config, data.rules.max_length, data.special_ids)
    plan = choose_plan(config, outline.shape, hardware, data.rules.max_length)
    job = Job.of(config, plan, outline.route, outline.shape, hardware.accelerator)
    return replace(job, tokenizer=data.tokenizer, stop_ids=data.stop_ids, special_ids=data.special_ids), data, plan


def planned(**settings):
    job, data, plan = planned_job(**settings)
    return job.config, data, job.route, plan


def prepare(**settings):
    config = Config(**settings)
    data = open_data(config)
    return resolve_steps(config, data.rules.max_length, config.worker_range()[1]), data


def steps(**settings):
    return list(course(*prepare(**settings)))


def train(wrap_shares=None, timeout=120, notices=None, orders=go_on, job_changes=(), device="cpu", **settings):
    """This process stands in for the driver. Returns the lines of metrics.jsonl."""
    job, data, plan = planned_job(**settings)
    job = replace(job, **dict(job_changes))
    config = job.config
    dealer = dealer_for(plan, job.route.flat, config.num_workers)
    events = context_for(device).SimpleQueue()
    run = partial(train_rank, job, data, dealer, events, device, wrap_shares, orders)

    def follow():
        while not events.empty():
            records.add(event := events.get())
            if isinstance(event, Notice) and notices is not None:
                notices.append(event.text)

    with closing(Records(config, plan, describe_run(config, {}, data), SimpleNamespace(take=bytes))) as records:
        try:
            finished = on_ranks(config.num_workers, run, timeout, follow, device)[0]
        finally:
            follow()
        if finished:
            records.finish()
    return [json.loads(line) for line in storage.read(storage.join(config.output_dir, "metrics.jsonl")).splitlines()]


def evaluate(**settings):
    """As `rayft eval --json`."""
    trained, config, data = open_evaluation(Config(**settings), None)
    outline = check_model(config, data.model_config, data.rules.max_length, [])
    plan = choose_plan(config, outline.shape, LARGE_CPU, data.rules.max_length)
    job = Job(config := resolve(config, plan), outline.route, None, [], [], evaluated=trained)
    dealer = dealer_for(plan, outline.route.flat, plan.num_workers)

    def run(rank):
        events, shares = [], (dealer.deal(step)[rank] for step in course(config, data))
        work(job, lambda *_: shares, torch.device("cpu"), events.append, None)
        return events

    events = on_ranks(plan.num_workers, run)[0]
    return summary(events[-1].values, [event for event in events if isinstance(event, Tally)])
