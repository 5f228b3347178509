"""An evaluation is a run of no steps, whose validation data is all its data."""

from __future__ import annotations

import math
from contextlib import closing
from dataclasses import replace
from typing import Any

from rayft.config import Config
from rayft.data.examples import Tally
from rayft.data.lines import LineNumbers
from rayft.data.rejects import Account
from rayft.data.startup import Data, open_data
from rayft.data.vocabulary import hub_commit
from rayft.errors import InputError
from rayft.launch import preflight
from rayft.launch.cluster import connect
from rayft.launch.finding import find_trained
from rayft.launch.launcher import Launcher
from rayft.launch.output import with_absolute_paths
from rayft.launch.supervisor import Supervisor
from rayft.loop.events import Metrics, Notice, Phase
from rayft.loop.trained import Trained
from rayft.loop.worker import Job
from rayft.model.outline import check_model
from rayft.report.console import Console

# What makes rows into the model's examples, and what picks the run's own validation rows.
_INHERITED = {"system", "columns", "max_length", "truncation_strategy", "quant_bits", "model_revision"}
_OWN_DATA = {"dataset", "val_dataset", "split_dataset_ratio", "seed"}
_FIXED = {"train_type": "lora", "lora_dropout": 0.0, "train_special_tokens": False, "eval_on_start": False}
_FIXED |= {"compile": False}
_LISTED_REJECTS = 1000


def open_evaluation(given: Config, base: str | None) -> tuple[Trained, Config, Data]:
    trained = find_trained(given.model, base, given.trust_remote_code)
    own_data = not (given.dataset or given.val_dataset)
    if own_data and not (trained.config.validates and (trained.config.dataset or trained.config.val_dataset)):
        raise InputError(f"Give --dataset: {given.model} is no run that has validation data of its own.")
    settings = trained.config.model_dump(include=_INHERITED | (_OWN_DATA if own_data else set()))
    config = Config(**settings | given.model_dump(exclude_unset=True) | _FIXED | {"model": trained.config.model})
    config = with_absolute_paths(config)
    if config.val_dataset:
        # Prepared folders and hub data sets have a validation part, so this stays `val_dataset`.
        config = config.model_copy(update={"dataset": config.val_dataset})
    trained = replace(trained, config=trained.config.model_copy(update={"model_revision": config.model_revision}))
    local = config.model_copy(update={"model": trained.base.model})
    data = open_data(local, chat_template=trained.chat_template)
    data.check(config)
    update = {"max_steps": 0, "model_revision": hub_commit(local)}
    return (
        trained,
        config.model_copy(update=update),
        replace(data, validation=data.validation or replace(data.train, shuffle=False)),
    )


def evaluate(given: Config, base: str | None, console: Console) -> dict[str, Any]:
    trained, config, data = open_evaluation(given, base)
    preflight.check_installed(config)
    outline = check_model(config, data.model_config, data.rules.max_length, [])
    console.phase("connecting to Ray")
    with connect(config.address) as cluster:
        hardware, plan = preflight.plan_for(config, outline, cluster)
        job = Job.of(config, plan, outline.route, outline.shape, hardware.accelerator)
        job = replace(job, checkpoint=None, evaluated=trained)
        launcher = Launcher(job, data, plan, hardware, cluster, reserved_cpus=0)
        console.say(f"Evaluating {trained.location} with {plan.num_workers} x {plan.accelerator} on {cluster.name}")
        held_out = "the held-out rows of " * bool(config.split_dataset_ratio)
        console.say(f"Data            {held_out}{', '.join(config.dataset)}")
        for warning in (*data.warnings, *launcher.check()):
            console.warn(warning)
        tallies, scores = [], {}
        with closing(Supervisor(launcher).events()) as events:
            for event in events:
                if isinstance(event, Notice | Phase):
                    console.show(event)
                elif isinstance(event, Tally):
                    tallies.append(event)
                elif isinstance(event, Metrics):
                    # Workers that die after this would tell it all again.
                    scores, tallies = summary(event.values, tallies), []
    return scores


def summary(values: dict[str, Any], tallies: list[Tally]) -> dict[str, Any]:
    account, line = Account(), LineNumbers()
    for tally in tallies:
        account.add(tally)
    rejects = [reject for tally in tallies for reject in tally.rejects][:_LISTED_REJECTS]
    return {
        "loss": values["eval_loss"],
        "perplexity": math.exp(min(values["eval_loss"], 700)),
        "token_accuracy": values["eval_token_accuracy"],
        "examples": values["eval_examples"],
        "label_tokens": values["eval_label_tokens"],
        "rows": account.rows,
        "kept": account.kept,
        "truncated": account.truncated,
        "rejected": dict(account.reasons.most_common()),
        "rejected_rows": [{"source": r.origin.source, "line": line(r.origin), "reason": r.reason} for r in rejects],
    }
