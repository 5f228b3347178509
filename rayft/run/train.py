"""`rayft train`: a run from end to end, as the driver sees it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, redirect_stderr, redirect_stdout
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from rayft import storage
from rayft.checkpoint.extension import describe_extension
from rayft.checkpoint.identity import describe_run, find_earlier_run
from rayft.checkpoint.lease import Lease, LeaseLost, check_lease
from rayft.checkpoint.ownership import survey_output
from rayft.cluster.launcher import LaunchSpec
from rayft.config import Config, ResolvedConfig
from rayft.errors import InputError, TrainingError, command_to_resume, first_line
from rayft.events import Asking, Metrics
from rayft.ownership import REPORT_FILE
from rayft.paths import moved_output_notice, writing
from rayft.plan.step_size import estimate_steps, resolve_steps
from rayft.report.card import MERGE_FOR_ROPE, MERGE_FOR_VLLM
from rayft.report.console import Console
from rayft.report.diagnostics import diagnose
from rayft.report.history import History
from rayft.report.logs import Log, captured_output
from rayft.report.summaries import counted
from rayft.report.trackers import Trackers
from rayft.run.backend import Backend, OpenBackend, open_ray_backend
from rayft.run.publishing import open_repository, push_to_hub
from rayft.run.records import Records
from rayft.run.starting_point import settle_starting_point
from rayft.run.training_inputs import TrainingInputs, check_inputs, outline_models, plan_job
from rayft.trainer.job import Scoring, TrainingJob

_FEW_STEPS = 10

# Gets each line of metrics.jsonl. If it returns True, the run ends there.
Callback = Callable[[dict[str, Any]], bool | None]


@dataclass(frozen=True)
class Result:
    """A finished run. `loss` is the last step's, and `eval_loss` the saved model's, if there is validation data."""

    output_dir: str
    model_dir: str
    steps: int
    loss: float
    eval_loss: float | None


def train(config: Config, dataset: Any = None, callback: Callback | None = None) -> Result:
    """Fine-tunes a model, on `config.dataset` and on `dataset` if there is one.

    That is a `ray.data.Dataset`, or a `Dataset` or `IterableDataset` of Hugging Face.
    `callback` gets the metrics of each step and evaluation. If it returns True, the model is saved and the run ends.

    Raises `InputError` for a mistake in the input, and `TrainingError` if the run fails.
    """
    with captured_output() as log, closing(Console(log.terminal, config.logging_steps)) as console:
        driver = TrainingDriver(
            config, console, log, with_report=True, callback=callback and _printing_to(log, callback)
        )
        result = driver.run(dataset, open_ray_backend)
        if driver.records:
            console.show_sources(driver.records.totals.sources)
            console.show_result(
                training=driver.records.training_rows,
                validation=driver.records.validation_rows,
                steps=result.steps,
                best_step=driver.records.best_step,
                best_by=config.metric_for_best_model,
                model_dir=result.model_dir,
                report=driver.report,
            )
        if config.push_to_hub:
            console.say("Uploading the model to the hub.")
            console.phase("uploading the model")
            console.say(f"The model is on the hub: {push_to_hub(config, result.model_dir)}")
    return result


def _printing_to(log: Log, callback: Callback) -> Callback:
    """All other output goes to run.log."""

    def call(metrics: dict[str, Any]) -> bool | None:
        with redirect_stdout(log.terminal), redirect_stderr(log.errors):
            return callback(metrics)

    return call


class TrainingDriver:
    def __init__(
        self, config: Config, console: Console, log: Log, with_report: bool = False, callback: Callback | None = None
    ) -> None:
        self._config, self._warnings = settle_starting_point(config)
        self._warnings += moved_output_notice(config.output_dir)
        self._callback = callback
        self._console = console
        self._log = log
        # It stays None if the run had already finished.
        self.records: Records | None = None
        self._with_report = with_report
        self.report: str | None = None

    def run(self, dataset: Any, open_backend: OpenBackend) -> Result:
        # Refuse all that can be refused without a cluster.
        inputs = check_inputs(self._config, dataset)
        if inputs.earlier and inputs.earlier.result:
            result = self._result(inputs.earlier.result)
            self._console.say(f"This run has already finished. The model is in {result.model_dir}")
            return result
        self._console.phase("checking the model")
        outline, other = outline_models(inputs)
        if inputs.stored and inputs.stored.result:
            self._console.say(describe_extension(inputs.stored, self._config.output_dir))
        if self._config.push_to_hub:
            open_repository(self._config)

        self._console.phase("connecting to Ray")
        with open_backend(self._config.address) as backend:
            hardware = backend.find_hardware(self._config.accelerator)
            spec = LaunchSpec(
                job=plan_job(inputs, outline, other, hardware),
                data=inputs.data,
                hardware=hardware,
                # The tasks of a caller's Dataset need a CPU.
                reserved_cpus=0 if dataset is None else 1,
            )
            return self._launch(inputs, spec, backend)

    def _launch(self, inputs: TrainingInputs, spec: LaunchSpec, backend: Backend) -> Result:
        job = spec.job
        assert isinstance(job, TrainingJob)
        config = job.config
        step_settings = resolve_steps(inputs.config, config.max_length, job.plan.num_workers)
        num_steps = estimate_steps(inputs.config, step_settings, inputs.data.size())
        warnings = [*inputs.data.warnings, *job.plan.warnings, *backend.check(spec)]
        warnings += [*_probable_mistakes(config, num_steps), *self._warnings]
        plan = replace(job.plan, reasons=job.plan.reasons + inputs.data.describe_mix(), warnings=warnings)
        run = inputs.earlier or describe_run(inputs.config, step_settings, inputs.data, inputs.other)

        with ExitStack() as stack:
            # Take over output_dir. Nothing was written before this point.
            with writing(config.output_dir):
                lease = stack.enter_context(closing(Lease(config.output_dir, self._console.say)))
                folder = survey_output(config.output_dir)
                if find_earlier_run(self._config, folder) != inputs.stored:
                    raise InputError(f"Another run has just written to {config.output_dir}. Run the command again.")
                self.records = Records(config, plan, run, folder, self._log, self._console.warn)
                is_resumed = inputs.earlier is not None
                trackers = stack.enter_context(closing(Trackers(config.as_config(), is_resumed, self._console.warn)))
            self._console.show_plan(config, plan, backend.name, inputs.data, job.outline.trainable_params, num_steps)

            # From here on, an error also says how much of the work is saved.
            stack.enter_context(_explaining_how_to_resume(config, self.records))
            stack.enter_context(writing(config.output_dir, failure=TrainingError))
            stack.enter_context(closing(self.records))
            job = replace(
                job,
                check_lease=partial(check_lease, config.output_dir, lease.id),
                has_callback=self._callback is not None,
                earlier_model_files=tuple(self.records.earlier_model_files),
            )
            ends_run = False
            with closing(backend.run(replace(spec, job=job))) as events:
                for event in events:
                    lease.raise_if_lost()
                    self.records.add(event)
                    trackers.add(event)
                    self._console.show(event)
                    if self._callback and isinstance(event, Metrics):
                        ends_run |= bool(self._callback(deepcopy(event.values)))
                    elif isinstance(event, Scoring) and inputs.metric_rows:
                        event.answer = inputs.metric_rows.score(event.completions)
                    elif isinstance(event, Asking):
                        event.answer = ends_run
            self._console.phase("completing the run's files")
            result = self.records.finish()
            trackers.finished = True
            if self._with_report:
                self.report = _write_report(config.output_dir, self._console)
        return self._result(result)

    def _result(self, values: dict[str, Any]) -> Result:
        output_dir = self._config.output_dir
        return Result(output_dir=output_dir, model_dir=storage.join(output_dir, "model"), **values)


def _probable_mistakes(config: ResolvedConfig, steps: int) -> Iterator[str]:
    if steps < _FEW_STEPS:
        cure = "raise --max_steps" if config.max_steps else "lower --global_batch_size or add epochs"
        yield f"The run has only {counted(steps, 'step')}. For more, {cure}."
    if config.warmup_steps >= steps:
        yield f"warmup_steps is {config.warmup_steps}, so the warm-up lasts for the whole run."
    if config.eval_steps and not config.validates:
        yield "eval_steps has no effect without --val_dataset or --split_dataset_ratio."
    if config.train_special_tokens and config.train_type == "lora":
        yield MERGE_FOR_VLLM
    if config.rope_scaling and config.train_type == "lora":
        yield MERGE_FOR_ROPE
    if config.train_type == "full" and (config.modules_to_save or config.use_dora or config.use_rslora):
        yield "modules_to_save, use_dora and use_rslora have no effect with train_type full."


@contextmanager
def _explaining_how_to_resume(config: ResolvedConfig, records: Records) -> Iterator[None]:
    try:
        yield
    except LeaseLost:
        raise  # What the folder holds is no longer this run's.
    except (InputError, TrainingError, KeyboardInterrupt) as error:
        if isinstance(error, Exception):
            records.note_failure(error)
        step = records.saved_step()
        command = command_to_resume(config.overwrite_output_dir)
        if step:
            error.args = (f"{error}\nThe work up to step {step} is saved. Run {command} to resume.",)
        elif isinstance(error, KeyboardInterrupt):
            error.args = (" Nothing was saved yet, so the same command starts again.",)
        raise


def _write_report(output_dir: str, console: Console) -> str | None:
    console.phase("writing the report")
    location = storage.join(output_dir, REPORT_FILE)
    try:
        from rayft.report.page import write_page

        history = History.read(output_dir)
        write_page([history], location)
    except Exception as error:  # The model is saved, and that is what counts.
        console.warn(f"report.html was not written ({first_line(error)}). Try `rayft report`.")
        return None
    for text in diagnose(history):
        console.warn(text)
    return location
