"""A run from end to end, as the driver sees it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

from rayft import storage
from rayft.config import PER_DEVICE, Config
from rayft.data.startup import open_data
from rayft.data.vocabulary import hub_commit
from rayft.errors import InputError, TrainingError, first_line
from rayft.launch import preflight
from rayft.launch.cluster import connect
from rayft.launch.launcher import Launcher
from rayft.launch.lease import Lease
from rayft.launch.output import moved_output_notice, with_absolute_paths, writing
from rayft.launch.resume import describe_run, find_earlier_run, keep_first_choices, verify_checkpoint
from rayft.launch.supervisor import Supervisor
from rayft.loop.worker import Job
from rayft.model.outline import check_model
from rayft.plan.steps import estimate_steps, resolve_steps
from rayft.report.console import Console
from rayft.report.findings import findings
from rayft.report.history import History
from rayft.report.logs import captured_output
from rayft.report.records import Records
from rayft.report.trackers import Trackers, check_trackers

_FEW_STEPS = 10


@dataclass(frozen=True)
class Result:
    """A finished run. `loss` is the last step's, and `eval_loss` the saved model's, if there is validation data."""

    output_dir: str
    model_dir: str
    steps: int
    loss: float
    eval_loss: float | None


def train(config: Config, dataset: Any = None) -> Result:
    """Fine-tunes a model, on `config.dataset` and on `dataset`, a `ray.data.Dataset`, if there is one.

    Raises `InputError` for a mistake in the input, and `TrainingError` if the run fails.
    """
    moved = moved_output_notice(config.output_dir)
    config = given = with_absolute_paths(config)
    for name in ("eval_on_start", "load_best_model_at_end", "early_stopping_patience"):
        if getattr(config, name) and not config.validates:
            raise InputError(
                f"There is nothing to evaluate on for {name}. Give --val_dataset or --split_dataset_ratio."
            )
    check_trackers(config)
    earlier, model_dir = find_earlier_run(config), storage.join(config.output_dir, "model")
    with captured_output() as log, closing(Console(log.terminal, config.logging_steps)) as console:
        per_device = earlier.per_device if earlier else config.model_dump(include=set(PER_DEVICE))
        config = keep_first_choices(config, earlier)
        data = open_data(config, earlier.date if earlier else None, dataset)
        data.check(config)
        config = config.model_copy(update={"model_revision": hub_commit(config)})
        if earlier:
            earlier.check(describe_run(resolve_steps(config, data.rules.max_length, workers=1), per_device, data))
        if earlier and earlier.result:
            console.say(f"This run has already finished. The model is in {model_dir}")
            return Result(config.output_dir, model_dir, **earlier.result)
        if config.resume_from_checkpoint and config.overwrite_output_dir:
            verify_checkpoint(config.resume_from_checkpoint)
        preflight.check_installed(config)
        special_ids = earlier.special_ids if earlier else data.special_ids
        outline = check_model(config, data.model_config, data.rules.max_length, special_ids)

        console.phase("connecting to Ray")
        with connect(config.address) as cluster, ExitStack() as stack:
            hardware, plan = preflight.plan_for(config, outline, cluster, data.size())
            job = replace(
                Job.of(config, plan, outline.route, outline.shape, hardware.accelerator),
                tokenizer=data.tokenizer,
                stop_ids=data.stop_ids,
                special_ids=special_ids,
            )
            config = job.config
            launcher = Launcher(job, data, plan, hardware, cluster, reserved_cpus=int(dataset is not None))
            steps = estimate_steps(config, data.size())
            warnings = [*data.warnings, *plan.warnings, *launcher.check(), *_remarks(config, steps), *moved]
            plan = replace(plan, warnings=warnings)
            with writing(config.output_dir):
                lease = stack.enter_context(closing(Lease(config.output_dir, console.say)))
                if find_earlier_run(given) != earlier:
                    raise InputError(f"Another run has just written to {config.output_dir}. Run the command again.")
                records = Records(config, plan, earlier or describe_run(config, per_device, data), log)
                trackers = stack.enter_context(closing(Trackers(config, bool(earlier), console.warn)))
            console.show_plan(config, plan, cluster.name, data, outline.trained_values, steps)
            with (
                _telling_how_to_go_on(records, config, lease),
                writing(config.output_dir, TrainingError),
                closing(records),
            ):
                with closing(Supervisor(launcher).events()) as events:
                    for event in events:
                        lease.check()
                        records.add(event)
                        trackers.add(event)
                        console.show(event)
                result, trackers.finished = records.finish(), True
        console.show_result(records, model_dir, _write_report(config.output_dir, console))
    return Result(config.output_dir, model_dir, **result)


def _write_report(output_dir: str, console: Console) -> str | None:
    try:
        from rayft.report.page import write_page

        write_page([run := History.read(output_dir)], location := storage.join(output_dir, "report.html"))
    except Exception as error:  # The model is saved, and that is what counts.
        console.warn(f"report.html was not written ({first_line(error)}). Try `rayft report`.")
        return None
    for text in findings(run):
        if not text.endswith(tuple(run.plan["warnings"])):  # Those were told at the start.
            console.warn(text)
    return location


def _remarks(config: Config, steps: int) -> Iterator[str]:
    """What is allowed, and probably not meant."""
    if steps < _FEW_STEPS:
        yield f"The run has only {steps} step{'s' * (steps != 1)}. For more, lower --global_batch_size or add epochs."
    if config.warmup_steps >= steps:
        yield f"warmup_steps is {config.warmup_steps}, so the warm-up lasts for the whole run."
    if config.eval_steps and not config.validates:
        yield "eval_steps has no effect without --val_dataset or --split_dataset_ratio."


@contextmanager
def _telling_how_to_go_on(records: Records, config: Config, lease: Lease) -> Iterator[None]:
    try:
        yield
    except (InputError, TrainingError, KeyboardInterrupt) as error:
        if isinstance(error, Exception) and not lease.lost:
            records.note_failure(error)
        with suppress(OSError):
            if step := records.saved_step:
                command = "the same command" + (
                    " without --overwrite_output_dir" if config.overwrite_output_dir else ""
                )
                error.args = (f"{error}\nThe work up to step {step} is saved, and {command} goes on from there.",)
            elif isinstance(error, KeyboardInterrupt):
                error.args = (" Nothing was saved yet, so the same command starts again.",)
        raise
