"""`rayft eval`: one pass of a model over some data, on workers that train and write nothing."""

from __future__ import annotations

import math
from collections import defaultdict
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from rayft.checkpoint.digests import trained_digest
from rayft.checkpoint.locate import find_base, find_start, read_identity
from rayft.cluster.launcher import LaunchSpec
from rayft.config import Config
from rayft.config.metrics import metric_name
from rayft.data.lines import LineNumbers
from rayft.data.rejects import RowStats
from rayft.data.rows import Origin, RowOutcomes
from rayft.data.tokenizer_loading import load_tokenizer
from rayft.errors import InputError
from rayft.events import ExampleLosses, Metrics, Notice, Phase, RowsRead, Waiting
from rayft.generate.comparing import compare
from rayft.generate.scoring import Scores
from rayft.model.outline import check_model
from rayft.objectives import objective_for
from rayft.plan.choice import resolve
from rayft.report.console import Console
from rayft.run import preflight
from rayft.run.backend import Backend, OpenBackend, open_ray_backend
from rayft.run.metric_rows import MetricRows
from rayft.run.other_model import find_other_model, outline_other_model, with_other_model
from rayft.run.trained_inputs import TrainedInputs, open_trained
from rayft.trainer.job import EvaluationJob, OtherModel, Scoring

_LISTED_REJECTS = 1000
_DEFAULT_METRIC_ROWS = 10_000
# exp() of more than this is beyond a float.
_LARGEST_LOSS = 700
_OF_PREFERENCES = (
    *("rewards/accuracies", "rewards/margins", "rewards/chosen", "rewards/rejected"),
    *("logps/chosen", "logps/rejected", "kl"),
)


@dataclass
class _Pass:
    """What one model's evaluation gave."""

    summary: dict[str, Any] = field(default_factory=dict)
    losses: ExampleLosses | None = None
    # Of each generated answer.
    scores: list[Scores] = field(default_factory=list)


def evaluate(
    given: Config,
    base_model: str | None,
    console: Console,
    open_backend: OpenBackend = open_ray_backend,
    compare_base: bool = False,
) -> dict[str, Any]:
    """Returns what `rayft eval --json` prints."""
    inputs = open_trained(given, base_model)
    config = inputs.config
    data = replace(inputs.data, validation=inputs.corpus)
    inputs.data.check(config)
    if compare_base and config.objective != "sft":
        raise InputError(
            f"compare_base compares supervised losses, and not those of {config.objective}. "
            "Evaluate the base model by itself, or use --objective sft."
        )
    base = find_base(inputs.model) if compare_base else None
    if base:
        _check_same_tokens(base.config, inputs)
    rows = MetricRows(config, data, inputs.corpus, _DEFAULT_METRIC_ROWS) if config.metrics else None
    console.phase("checking the model")
    outline = check_model(config, data.model_config, data.rules.max_length, special_ids=[], processor=data.processor)
    other = _other_model(given, inputs)
    outline = with_other_model(outline, other)

    console.phase("connecting to Ray")
    with open_backend(config.address) as backend:
        hardware = backend.find_hardware(config.accelerator)
        plan = preflight.plan_for(config, outline, hardware)
        resolved = resolve(config, plan)
        job = EvaluationJob(
            config=resolved,
            plan=plan,
            outline=outline,
            accelerator=hardware.accelerator,
            objective=objective_for(resolved),
            other=other,
            model=inputs.model,
            keeps_example_losses=compare_base,
        )
        generation, warnings = rows.generation_for(job) if rows else (None, [])
        job = replace(job, generation=generation)
        spec = LaunchSpec(job=job, data=data, hardware=hardware)
        console.say(f"Evaluating {job.model.location} with {plan.num_workers} x {plan.accelerator} on {backend.name}")
        console.say(f"Data            {inputs.describe_data()}")
        for warning in [*data.warnings, *warnings, *backend.check(spec)]:
            console.warn(warning)
        tuned = _run(spec, backend, rows, console)
        if not base:
            return tuned.summary

        console.say(f"Evaluating {base.location}")
        vocab_size = data.model_config.get_text_config().vocab_size
        before = _run(replace(spec, job=replace(job, model=base, vocab_size=vocab_size)), backend, rows, console)
    names = ("loss", "perplexity", "token_accuracy", "metrics", "cut_off", "samples")
    base_summary = {name: before.summary[name] for name in names if name in before.summary}
    comparison = _compare(before, tuned, rows, config)
    return tuned.summary | {"base": {"model": base.location} | base_summary, "comparison": comparison}


def _other_model(given: Config, inputs: TrainedInputs) -> OtherModel | None:
    config = inputs.config
    data = inputs.data
    other = find_other_model(config, data.tokenizer)
    if not config.traits.needs:
        return None
    if other and not given.other_model:
        name = "ref_model" if config.ref_model else "teacher_model"
        if read_identity(inputs.model).get(name) not in (None, trained_digest(other)):
            raise InputError(
                f"{other.location} has changed since the run. To use it all the same, give it as --{name}."
            )
    outlined = outline_other_model(
        config, other or find_start(inputs.model), data.rules.max_length, data.tokenizer, data.processor
    )
    if other:
        return outlined
    # The start of training had the same rows of embeddings as its end.
    return replace(outlined, new_token_ids=[data.model_config.get_text_config().vocab_size - 1])


def _check_same_tokens(base: Config, inputs: TrainedInputs) -> None:
    if base.model == inputs.config.model:
        return
    own_vocabulary = inputs.data.tokenizer.get_vocab()
    if not load_tokenizer(base)[0].get_vocab().items() <= own_vocabulary.items():
        cure = "Give the model that it was trained from as --base_model."
        raise InputError(f"{base.model} has another tokenizer than {inputs.model.location}. {cure}")


def _run(spec: LaunchSpec, backend: Backend, rows: MetricRows | None, console: Console) -> _Pass:
    result = _Pass()
    outcomes = []
    with closing(backend.run(spec)) as events:
        for event in events:
            if isinstance(event, Notice | Phase | Waiting):
                console.show(event)
            elif isinstance(event, RowsRead):
                outcomes.append(event.outcomes)
            elif isinstance(event, ExampleLosses):
                result.losses = event
            elif isinstance(event, Scoring) and rows:
                event.answer = rows.score(event.completions)
                result.scores = rows.scores
            elif isinstance(event, Metrics):
                result.summary = _summary(event.values, spec.job.config, outcomes)
                result.summary |= _metrics(event.values, spec.job.config, result)
                # Workers that die after this would send them all again.
                outcomes = []
    return result


def _summary(values: dict[str, Any], config: Config, all_outcomes: list[RowOutcomes]) -> dict[str, Any]:
    stats = RowStats()
    for outcomes in all_outcomes:
        stats.add(outcomes)
    rejects = [reject for outcomes in all_outcomes for reject in outcomes.rejects]
    line_of = LineNumbers()
    line_of.learn(span for outcomes in all_outcomes for span in outcomes.line_spans)
    nll = values.get("eval_loss" if config.objective == "sft" else "eval_nll_loss")
    preferences = {name: values[f"eval_{name}"] for name in _OF_PREFERENCES if f"eval_{name}" in values}
    optional: dict[str, Any] = {}
    if config.objective != "sft":
        optional["objective"] = config.objective
    if preferences:
        optional["preferences"] = preferences
    if "eval_sources" in values:
        optional["sources"] = values["eval_sources"]
    return {
        "loss": values["eval_loss"],
        "perplexity": None if nll is None else math.exp(min(nll, _LARGEST_LOSS)),
        "token_accuracy": values.get("eval_token_accuracy"),
        **optional,
        "examples": values["eval_examples"],
        "label_tokens": values["eval_label_tokens"],
        "rows": stats.rows,
        "kept": stats.kept,
        "truncated": stats.truncated,
        "rejected": dict(stats.reasons.most_common()),
        "rejected_rows": [
            {"source": reject.origin.source, "line": line_of(reject.origin), "reason": reject.reason}
            for reject in rejects[:_LISTED_REJECTS]
        ],
    }


def _metrics(values: dict[str, Any], config: Config, result: _Pass) -> dict[str, Any]:
    if not config.metrics:
        return {}
    names = list(map(metric_name, config.metrics))
    return {
        "metrics": {name: values[f"eval_{name}"] for name in names},
        "scored": {name: sum(scores[name] is not None for scores in result.scores) for name in names},
        **{name: values[f"eval_{name}"] for name in ("answers", "too_long_to_answer", "cut_off", "samples")},
    }


def _compare(base: _Pass, tuned: _Pass, rows: MetricRows | None, config: Config) -> dict[str, dict[str, Any]]:
    assert base.losses and tuned.losses
    tables = {"loss": np.array([base.losses.sums, tuned.losses.sums, tuned.losses.labels])}
    for name in map(metric_name, config.metrics):
        assert rows
        # The answers of one chat are not independent, so they are drawn together.
        by_row: defaultdict[Origin, np.ndarray] = defaultdict(lambda: np.zeros(3))
        for prompt, before, after in zip(rows.prompts, base.scores, tuned.scores, strict=True):
            if before[name] is not None and after[name] is not None:
                by_row[prompt.origin] += np.array([before[name], after[name], 1])
        if by_row:
            tables[name] = np.array(list(by_row.values())).T
    return {name: asdict(compare(table[0], table[1], table[2], config.seed)) for name, table in tables.items()}
