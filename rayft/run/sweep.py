"""`rayft sweep`: a run for each point of a grid, and which of them is the best."""

from __future__ import annotations

from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial

from rayft import storage
from rayft.checkpoint.lease import Lease
from rayft.cluster.connection import Cluster, connect
from rayft.cluster.hardware import hardware_of
from rayft.cluster.tuning import TrialEnded, TrialEvaluated, TrialStopping, TuningSpec, run_trials
from rayft.config import Config
from rayft.config.declaration import Group, OnEval
from rayft.config.grid import GridPoint
from rayft.config.lookup import declaration_of, settings_with
from rayft.config.options import check_option
from rayft.errors import InputError, TrainingError, command_to_resume, first_line, printable
from rayft.ownership import REPORT_FILE
from rayft.paths import moved_output_notice, write_path, writing
from rayft.report.console import Console, describe_evaluation
from rayft.report.history import History
from rayft.run.sweep_files import Sweep, Trial, read_stopped, write_best_recipe, write_state
from rayft.run.training_inputs import check_validation_settings

# Each trial has a driver process on this node, of about a gigabyte.
_MOST_AT_ONCE = 8


@dataclass(frozen=True, kw_only=True)
class SweepOptions:
    stop_poor_trials: bool = False
    max_concurrent_trials: int | None = None

    def __post_init__(self) -> None:
        if self.max_concurrent_trials is not None:
            check_option("max_concurrent_trials", self.max_concurrent_trials)


def sweep(points: list[GridPoint], options: SweepOptions, console: Console) -> Sweep:
    first = points[0].config
    output_dir = write_path(first.output_dir)
    configs = {point.name: _trial_config(point, output_dir) for point in points}
    for warning in [*_incomparable(points), *moved_output_notice(first.output_dir)]:
        console.warn(warning)

    with ExitStack() as stack:
        with writing(output_dir):
            stopped = read_stopped(output_dir)
            stack.enter_context(closing(Lease(output_dir, console.say)))
            if first.overwrite_output_dir:
                stopped -= configs.keys()
            write_state(output_dir, stopped)
        stack.enter_context(writing(output_dir, failure=TrainingError))
        console.phase("connecting to Ray")
        with connect(first.address) as cluster:
            spec = TuningSpec(
                program=["-m", "rayft.run.trial"],
                tasks=configs,
                at_once=min(len(points), options.max_concurrent_trials or _room(cluster, list(configs.values()))),
                stops_early=options.stop_poor_trials,
                prefers_higher=first.prefers_higher,
            )
            goal = f"the {'highest' if first.prefers_higher else 'lowest'} validation {first.metric_for_best_model}"
            console.say(f"Trials   {len(points)}, {spec.at_once} at a time on {cluster.name}, for {goal}")
            console.say(f"Output   {output_dir}")
            errors = _follow(spec, cluster, output_dir, stopped, console)

        trials = [_outcome(point, configs[point.name], errors[point.name], point.name in stopped) for point in points]
        result = _conclude(trials, first, output_dir, console)
        write_state(output_dir, stopped, result)
    return result


def _trial_config(point: GridPoint, output_dir: str) -> Config:
    config = point.config
    if not config.validates:
        raise InputError("A sweep compares its trials on validation data. Give --val_dataset or --split_dataset_ratio.")
    if config.push_to_hub or config.resume_from_checkpoint:
        raise InputError("push_to_hub and resume_from_checkpoint are for one run. Leave them out of a sweep.")
    check_validation_settings(config)
    run_name = config.run_name and f"{config.run_name}-{point.name}"
    return config.replace(output_dir=storage.join(output_dir, point.name), run_name=run_name)


def _incomparable(points: list[GridPoint]) -> list[str]:
    """Warnings for settings that differ and decide what an evaluation measures."""
    config = points[0].config
    of_validation = {"model", "val_dataset", "metric_rows", "max_samples"} | settings_with(OnEval.INHERITED)
    if config.split_dataset_ratio:
        of_validation |= settings_with(OnEval.INHERITED_WITH_DATA)
    of_validation |= {name for name in Config.model_fields if declaration_of(name).group is Group.GENERATION}
    differing = [
        name
        for name in sorted(of_validation - {"quant_bits", "generation_batch_size"})
        if any(getattr(point.config, name) != getattr(config, name) for point in points)
    ]
    if not differing:
        return []
    return [f"{', '.join(differing)} may also change what validation measures. Compare the trials with care."]


def _room(cluster: Cluster, configs: list[Config]) -> int:
    """How many of the largest trial fit at once."""
    hardware = hardware_of(cluster, configs[0].accelerator)
    accelerator = hardware.accelerator
    if accelerator.is_cpu:
        workers = max(config.worker_range()[1] for config in configs)
        # On a shared cluster, each also has a tokenizer.
        fitting = cluster.cores // workers if cluster.cores else cluster.cpus // (workers + 1)
    else:
        workers = max(config.worker_range(default=hardware.count or 1)[1] for config in configs)
        after_scaling = hardware.on_the_head + cluster.autoscaler.capacity(accelerator.resource)
        fitting = int(min(max(hardware.count or 0, after_scaling) / workers, _MOST_AT_ONCE))
    return max(1, min(fitting, _MOST_AT_ONCE))


def _follow(
    spec: TuningSpec, cluster: Cluster, output_dir: str, stopped: set[str], console: Console
) -> dict[str, str | None]:
    """Returns each trial's error, or None. It adds to `stopped`."""
    errors: dict[str, str | None] = {}
    try:
        with closing(run_trials(spec, cluster, console.say)) as events:
            for event in events:
                console.phase(f"running trials: {len(errors)} of {len(spec.tasks)} have ended")
                if isinstance(event, TrialEvaluated):
                    console.say(f"{event.name}: {describe_evaluation(event.line)}")
                elif isinstance(event, TrialStopping):
                    stopped.add(event.name)
                    write_state(output_dir, stopped)
                elif isinstance(event, TrialEnded):
                    errors[event.name] = event.error
                    outcome = f"has failed: {event.error}" if event.error else "has ended."
                    console.say(f"{event.name} {outcome}")
    except KeyboardInterrupt as interruption:
        command = command_to_resume(any(config.overwrite_output_dir for config in spec.tasks.values()))
        interruption.args = (f" Run {command} to resume.",)
        raise
    return {name: errors.get(name, "Ray Tune did not run it.") for name in spec.tasks}


def _outcome(point: GridPoint, config: Config, error: str | None, was_asked_to_stop: bool) -> Trial:
    trial = partial(Trial, name=point.name, output_dir=config.output_dir, values=point.values)
    if error:
        return trial(status="failed", error=printable(error))
    history = History.read(config.output_dir)
    score = (history.result_evaluation() or {}).get(f"eval_{config.metric_for_best_model}")
    if score is None:
        error = f"It had finished without measuring {config.metric_for_best_model}. Choose another --output_dir."
        return trial(status="failed", error=error)
    last = history.steps[-1]
    is_short = last["step"] < config.max_steps if config.max_steps else last["epoch"] < config.num_train_epochs
    return trial(
        status="stopped early" if was_asked_to_stop and is_short else "finished", score=score, steps=last["step"]
    )


def _conclude(trials: list[Trial], config: Config, output_dir: str, console: Console) -> Sweep:
    """Trials that were stopped come after those that finished, since their recipes would give other models."""
    sign = -1 if config.prefers_higher else 1
    statuses = ["finished", "stopped early", "failed"]
    ranked = sorted(trials, key=lambda trial: (statuses.index(trial.status), sign * (trial.score or 0)))
    if ranked[0].error:
        raise TrainingError(f"Every trial has failed. The first, {ranked[0].name}: {ranked[0].error}")
    return Sweep(
        metric=config.metric_for_best_model,
        trials=ranked,
        best=ranked[0],
        recipe=write_best_recipe(output_dir, ranked[0]),
        report=_write_report(ranked, output_dir, console),
    )


def _write_report(trials: list[Trial], output_dir: str, console: Console) -> str | None:
    console.phase("writing the report")
    location = storage.join(output_dir, REPORT_FILE)
    try:
        from rayft.report.page import write_page

        with_records = [trial for trial in trials if storage.exists(storage.join(trial.output_dir, "config.yaml"))]
        write_page([History.read(trial.output_dir) for trial in with_records], location)
    except Exception as error:  # The trials are saved, and that is what counts.
        console.warn(f"report.html was not written ({first_line(error)}). Try `rayft report` on the trials' folders.")
        return None
    return location
