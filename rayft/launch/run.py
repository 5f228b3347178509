"""A run from end to end, as the driver sees it."""

from __future__ import annotations

import math
from contextlib import closing
from dataclasses import dataclass, replace

from rayft import storage
from rayft.config import Config
from rayft.data.feed import FeedOrder
from rayft.data.shares import Dealer
from rayft.data.startup import Data, open_data
from rayft.errors import InputError, TrainingError
from rayft.launch import preflight
from rayft.launch.budget import size_pool
from rayft.launch.cluster import connect
from rayft.launch.trainer import run_workers
from rayft.loop.worker import Job
from rayft.plan.choice import choose_plan, resolve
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


def train(config: Config) -> Result:
    """Fine-tunes a model. Raises `InputError` for a mistake in the input, and `TrainingError` if the run fails."""
    config = preflight.with_absolute_paths(config)
    preflight.check_output_dir(config)
    if (config.eval_steps or config.eval_on_start) and not config.validates:
        raise InputError("There is nothing to evaluate on. Give --val_dataset or --split_dataset_ratio.")
    with captured_output() as log, closing(Console(log.terminal, config.logging_steps)) as console:
        data = open_data(config)
        data.check(config)
        route, trained_values = preflight.check_model(config, data)
        with connect(config.address) as cluster:
            plan = choose_plan(config, cluster.gpus)
            config = resolve(config, plan, data.rules.max_length)
            pool, warnings = size_pool(cluster, plan.num_workers, bool(cluster.gpus), config.dataset_num_proc)
            steps = _estimate_steps(config, data)
            if steps < _FEW_STEPS:
                warnings.append(f"The run has only {steps} steps. For more, lower --global_batch_size or add epochs.")
            notes = [f"Off the fast path: {note}." for note in route.notes]
            plan = replace(plan, warnings=[*data.warnings, *plan.warnings, *notes, *warnings])

            job = Job(config, route, data.tokenizer, data.stop_ids)
            order = FeedOrder(config, data.train, data.validation, data.vocabulary, data.rules, pool)
            dealer = Dealer(plan.num_workers, plan.micro_batch_tokens if route.flat else 1)
            with closing(Records(config, plan, log)) as records:
                console.show_plan(config, plan, cluster.name, data.formats(), trained_values, steps)
                with closing(run_workers(job, order, dealer, plan, cluster)) as events:
                    for event in events:
                        records.add(event)
                        console.show(event)
        model_dir = storage.join(config.output_dir, "model")
        if not storage.exists(storage.join(model_dir, "generation_config.json")):
            raise TrainingError(f"The workers finished, but the model is not in {model_dir}.")
        console.show_result(records, model_dir)
    last = records.latest
    return Result(config.output_dir, model_dir, last["step"], last["loss"], last.get("eval_loss"))


def _estimate_steps(config: Config, data: Data) -> int:
    assert config.global_batch_size and config.max_length
    examples, tokens = data.estimate()
    batches = (tokens / config.max_length if config.packing else examples) / config.global_batch_size
    whole, part = divmod(config.num_train_epochs, 1)
    return config.max_steps or int(whole) * math.ceil(batches - 1e-9) + math.ceil(part * batches - 1e-9)
