"""A run from end to end, as the driver sees it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

from rayft import storage
from rayft.config import PER_DEVICE, Config
from rayft.data.feed import FeedOrder
from rayft.data.shares import Dealer
from rayft.data.startup import Data, open_data
from rayft.data.vocabulary import hub_commit
from rayft.errors import InputError, TrainingError
from rayft.launch import preflight
from rayft.launch.budget import size_pool
from rayft.launch.cluster import connect
from rayft.launch.output import with_absolute_paths, writing
from rayft.launch.resume import describe_run, find_earlier_run, keep_first_choices
from rayft.launch.trainer import run_workers
from rayft.loop.worker import Job
from rayft.plan.choice import choose_plan, resolve, resolve_steps
from rayft.report.console import Console
from rayft.report.logs import captured_output
from rayft.report.records import Records

_FEW_STEPS = 10


@dataclass(frozen=True)
class Result:
    """A finished run. `loss` is the last step's, and `eval_loss` the last evaluation's, if there was one."""

    output_dir: str
    model_dir: str
    steps: int
    loss: float
    eval_loss: float | None


def train(config: Config, dataset: Any = None) -> Result:
    """Fine-tunes a model, on `config.dataset` and on `dataset`, a `ray.data.Dataset`, if there is one.

    Raises `InputError` for a mistake in the input, and `TrainingError` if the run fails.
    """
    config = with_absolute_paths(config)
    if (config.eval_steps or config.eval_on_start) and not config.validates:
        raise InputError("There is nothing to evaluate on. Give --val_dataset or --split_dataset_ratio.")
    earlier = find_earlier_run(config)
    with captured_output() as log, closing(Console(log.terminal, config.logging_steps)) as console:
        per_device = earlier.per_device if earlier else config.model_dump(include=set(PER_DEVICE))
        config = keep_first_choices(config, earlier)
        data = open_data(config, earlier.date if earlier else None, dataset)
        data.check(config)
        config = config.model_copy(update={"model_revision": hub_commit(config)})
        route, trained_values = preflight.check_model(config, data)
        model_dir = storage.join(config.output_dir, "model")
        if earlier:
            earlier.check(describe_run(resolve_steps(config, data.rules.max_length, workers=1), per_device, data))
        if earlier and earlier.result:
            console.say(f"This run has already finished. The model is in {model_dir}")
            return Result(config.output_dir, model_dir, **earlier.result)

        console.phase("connecting to Ray")
        with connect(config.address) as cluster:
            plan = choose_plan(config, cluster.gpus)
            config = resolve(config, plan, data.rules.max_length)
            pool, warnings = size_pool(
                cluster, plan.num_workers, bool(cluster.gpus), config.dataset_num_proc, reserved=dataset is not None
            )
            steps = _estimate_steps(config, data)
            if steps < _FEW_STEPS:
                warnings.append(f"The run has only {steps} steps. For more, lower --global_batch_size or add epochs.")
            if config.warmup_steps >= steps:
                warnings.append(f"warmup_steps is {config.warmup_steps}, so the warm-up lasts for the whole run.")
            notes = [f"Off the fast path: {note}." for note in route.notes]
            plan = replace(plan, warnings=[*data.warnings, *plan.warnings, *notes, *warnings])

            job = Job(config, route, data.tokenizer, data.stop_ids, data.special_ids)
            order = FeedOrder(config, data.train, data.validation, data.vocabulary, data.rules, pool)
            dealer = Dealer(plan.num_workers, plan.micro_batch_tokens if route.flat else 1)
            with (
                writing(config.output_dir),
                closing(Records(config, plan, describe_run(config, per_device, data), log)) as records,
            ):
                console.show_plan(config, plan, cluster.name, data, trained_values, steps)
                console.phase("waiting for Ray to start the workers")
                with (
                    _telling_how_to_go_on(records, config),
                    closing(run_workers(job, order, dealer, plan, cluster)) as events,
                ):
                    for event in events:
                        records.add(event)
                        console.show(event)
                result = records.finish()
        console.show_result(records, model_dir)
    return Result(config.output_dir, model_dir, **result)


@contextmanager
def _telling_how_to_go_on(records: Records, config: Config) -> Iterator[None]:
    try:
        yield
    except (InputError, TrainingError, KeyboardInterrupt) as error:
        with suppress(OSError):
            if step := records.saved_step:
                command = "the same command" + (
                    " without --overwrite_output_dir" if config.overwrite_output_dir else ""
                )
                error.args = (f"{error}\nThe work up to step {step} is saved, and {command} goes on from there.",)
        raise


def _estimate_steps(config: Config, data: Data) -> int:
    assert config.global_batch_size and config.max_length
    examples, tokens = data.estimate()
    batches = (tokens / config.max_length if config.packing else examples) / config.global_batch_size
    whole, part = divmod(config.num_train_epochs, 1)
    return config.max_steps or int(whole) * math.ceil(batches - 1e-9) + math.ceil(part * batches - 1e-9)
