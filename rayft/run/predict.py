"""`rayft predict`: a model's answers to the rows of some data, in a file."""

from __future__ import annotations

import hashlib
import math
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch

from rayft import storage
from rayft.checkpoint.digests import adapter_digest, model_digest
from rayft.checkpoint.format import CheckpointIndex
from rayft.cluster.replicas import BLOCK_REQUESTS, PoolSpec
from rayft.config import Config
from rayft.config.options import check_option
from rayft.data.sources.listing import data_suffix, matches_glob
from rayft.errors import InputError, TrainingError, first_line
from rayft.events import Event
from rayft.generate.answers import make_prompter
from rayft.generate.method import context_of, plan_generation
from rayft.generate.replica import ReplicaSpec
from rayft.generate.requests import Completion, Sampling
from rayft.generate.scoring import Scorer, describe_unused
from rayft.model.outline import ModelOutline, check_model
from rayft.paths import moved_output_notice, write_path
from rayft.plan.accelerators import Hardware
from rayft.plan.fitting import USABLE, gibibytes
from rayft.plan.precision import choose_precision
from rayft.report.console import Console
from rayft.report.summaries import counted
from rayft.run.backend import OpenBackend, open_ray_backend
from rayft.run.prediction_lines import PredictionLines
from rayft.run.predictions_file import PredictionsFile, read_record
from rayft.run.trained_inputs import TrainedInputs, open_trained

# The rest of a device is for the cache and the activations.
_MOST_FOR_WEIGHTS = 0.85
_UNKNOWN_CONTEXT = 32768
_PLAIN_SUFFIXES = (".jsonl", ".ndjson", ".json", ".txt")
_FOLDER_OR_ARCHIVE = ("/", ".gz", ".zst", ".bz2")


@dataclass(frozen=True, kw_only=True)
class PredictOptions:
    output: str
    overwrite: bool = False
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    devices_per_worker: int | None = None
    base_model: str | None = None

    def __post_init__(self) -> None:
        for name in ("temperature", "top_p", "top_k", "devices_per_worker"):
            if getattr(self, name) is not None:
                check_option(name, getattr(self, name))
        name = storage.split_query(self.output)[0].lower()
        # rayft's own readers would take it for another format.
        is_other_data = data_suffix(name) and not name.endswith(_PLAIN_SUFFIXES)
        if is_other_data or name.endswith(_FOLDER_OR_ARCHIVE):
            raise InputError(f"--output {self.output} must name a plain JSONL file, such as answers.jsonl.")
        if not self.temperature and (self.top_k or self.top_p < 1):
            raise InputError("top_p and top_k are for sampling. Give a --temperature above 0, or leave them out.")

    def sampling(self, seed: int) -> Sampling:
        if not self.temperature:
            return Sampling()
        return Sampling(temperature=self.temperature, top_p=self.top_p, top_k=self.top_k, seed=seed)


@dataclass(frozen=True, kw_only=True)
class Predictions:
    """The fields are the keys of `rayft predict --json`."""

    output: str
    answers: int
    generated_tokens: int
    # The number of answers by why they ended, and of rows by why they have none.
    finish_reasons: dict[str, int]
    rejected: dict[str, int]
    # Each metric's mean, and the number of answers that it is over.
    metrics: dict[str, float | None]
    scored: dict[str, int]


def predict(
    given: Config, options: PredictOptions, console: Console, open_backend: OpenBackend = open_ray_backend
) -> Predictions:
    location = write_path(options.output)
    scorer = Scorer(given.metrics)
    try:
        earlier = read_record(location)
        # Some chat templates insert the date, which stays that of the first launch.
        inputs = open_trained(
            given, options.base_model, date=earlier["date"] if earlier and not options.overwrite else None
        )
        _check_output(location, inputs)
        for warning in [*inputs.data.warnings, *moved_output_notice(options.output)]:
            console.warn(warning)
        max_length = _longest_prompt(given, inputs)
        prompter = make_prompter(inputs.config, inputs.data, max_length, needs_answer=False)
        prompter = replace(prompter, usual_template_kwargs=inputs.model.record.get("chat_template_kwargs", {}))
        date = inputs.data.tokenizer_spec.date
        with closing(
            PredictionsFile(location, _identity(inputs, options), date, options.overwrite, console.say)
        ) as file:
            lines = PredictionLines(inputs.config, inputs.corpus, prompter, scorer, file)
            _fill(lines, _Launch(inputs, options, max_length, console), open_backend)
            file.finish()
    except OSError as error:
        cure = "Check that it can be reached and written, and has room."
        raise InputError(f"Cannot use {location}: {first_line(error)}\n{cure}") from error

    if not lines.finish_reasons:
        problem = f"No row can be answered. For example, {lines.first_reject}"
        raise InputError(problem if lines.first_reject else "The data has no rows. Check the files of --dataset.")
    if lines.first_reject:
        console.warn(f"No answer for {counted(lines.rejected.total(), 'row')}. For example, {lines.first_reject}")
    for name, count in scorer.counts.items():
        if not count:
            console.warn(describe_unused(name))
    return Predictions(
        output=location,
        answers=lines.finish_reasons.total(),
        generated_tokens=lines.tokens,
        finish_reasons=dict(lines.finish_reasons),
        rejected=dict(lines.rejected),
        metrics=scorer.means(),
        scored=dict(scorer.counts),
    )


@dataclass(frozen=True)
class _Launch:
    inputs: TrainedInputs
    options: PredictOptions
    max_length: int
    console: Console

    def plan(self, outline: ModelOutline, hardware: Hardware) -> PoolSpec:
        config = self.inputs.config
        accelerator = hardware.accelerator
        precision = choose_precision(config.torch_dtype, accelerator, outline.shape.model_type)
        dtype = getattr(torch, precision.dtype)
        shape = outline.shape
        quantized = shape.linear_params if config.quant_bits else 0
        weight_bytes = (shape.num_params - quantized) * dtype.itemsize + quantized * (config.quant_bits or 0) / 8

        devices = self._devices_each(weight_bytes, hardware)
        fewest, most = config.worker_range(
            default=1 if accelerator.is_cpu else max(1, (hardware.count or 1) // devices)
        )
        workers = max(fewest, min(most, (hardware.count or most) // devices))
        generation, notes = plan_generation(
            config.replace(torch_dtype=precision.dtype),
            self.inputs.data,
            outline,
            accelerator,
            free_bytes=USABLE * devices * hardware.memory_each(workers) - weight_bytes,
            longest=outline.max_length,
        )
        for warning in [*hardware.warnings, *precision.warnings, *notes]:
            self.console.warn(warning)
        replica = ReplicaSpec(
            model=self.inputs.model,
            capabilities=outline.capabilities,
            processor=outline.processor,
            dtype=dtype,
            quant_bits=config.quant_bits or 0,
            options=replace(generation, sampling=self.options.sampling(config.seed)),
        )
        return PoolSpec(config=config, replica=replica, hardware=hardware, workers=workers, devices_each=devices)

    def _devices_each(self, weight_bytes: float, hardware: Hardware) -> int:
        accelerator = hardware.accelerator
        asked = self.options.devices_per_worker
        if accelerator.is_cpu:
            if asked and asked > 1:
                raise InputError("devices_per_worker is for GPUs and NPUs. On CPUs, leave it out.")
            return 1
        devices = asked or math.ceil(weight_bytes / (_MOST_FOR_WEIGHTS * USABLE * accelerator.memory_bytes))
        if devices > hardware.per_node:
            raise InputError(
                f"A worker needs {devices} x {accelerator.name} on one node for {gibibytes(int(weight_bytes))} of "
                f"weights, and a node has {hardware.per_node}. Use --quant_bits 4, or larger nodes."
            )
        return devices


def _fill(lines: PredictionLines, launch: _Launch, open_backend: OpenBackend) -> None:
    console = launch.console
    inputs = launch.inputs
    console.phase("reading the lines of an earlier launch")
    lines.resume()
    earlier_lines = lines.written
    if not lines.needs_answers():
        if earlier_lines:
            console.say("Every row has its answer already.")
        return
    if earlier_lines:
        console.say(f"Resuming after {earlier_lines:,} lines.")

    console.phase("checking the model")
    context = context_of(inputs.data.model_config)
    longest = min(launch.max_length + inputs.config.max_new_tokens, context or math.inf)
    # As a full model, since no adapter has to fit it.
    outline = check_model(
        inputs.config.replace(train_type="full"),
        inputs.data.model_config,
        int(longest),
        special_ids=[],
        processor=inputs.data.processor,
    )
    console.phase("connecting to Ray")
    with open_backend(inputs.config.address) as backend:
        spec = launch.plan(outline, backend.find_hardware(inputs.config.accelerator))
        console.say(f"Model    {inputs.model.location}")
        console.say(f"Data     {inputs.describe_data()}")
        console.say(f"Workers  {_describe_workers(spec)} on {backend.name}, {_describe_method(spec)}")
        try:
            with closing(backend.generate(spec, lines.blocks(BLOCK_REQUESTS, context))) as events:
                _follow(events, lines, console)
        except (TrainingError, KeyboardInterrupt) as error:
            if lines.finish_reasons:
                command = "the same command without --overwrite" if launch.options.overwrite else "the same command"
                error.args = (f"{error}\n{lines.written:,} lines are saved. Run {command} to resume.",)
            raise


def _follow(events: Iterator[Event | Completion | None], lines: PredictionLines, console: Console) -> None:
    answers = lines.finish_reasons.total()
    tokens = 0
    # The time before the first answer is mostly loading.
    started = None
    for event in events:
        if not isinstance(event, Completion):
            console.show(event)
            continue
        lines.add(event)
        answers += 1
        if started is None:
            started = time.monotonic()
        else:
            tokens += len(event.token_ids)
        seconds = time.monotonic() - started
        speed = f"  {tokens / seconds:,.0f} tokens/s" if seconds > 1 else ""
        console.phase("generating")
        console.show_progress(lines.progress, f"{answers:,} answered{speed}")


def _describe_workers(spec: PoolSpec) -> str:
    name = spec.hardware.accelerator.name
    return f"{spec.workers} x {name}" if spec.devices_each == 1 else f"{spec.workers} of {spec.devices_each} x {name}"


def _describe_method(spec: PoolSpec) -> str:
    methods = {"continuous": "continuous batching", "padded": "padded batches", "alone": "one row at a time"}
    return f"{str(spec.replica.dtype).removeprefix('torch.')}, {methods[spec.replica.options.method]}"


def _check_output(location: str, inputs: TrainedInputs) -> None:
    files = inputs.data.file_locations
    # A pattern would find the file in the next launch.
    patterns = [entry for entry in inputs.config.dataset if "*" in entry]
    if any(storage.same(location, file) for file in files) or any(matches_glob(location, own) for own in patterns):
        raise InputError(f"--output {location} is part of the data. Choose a file outside it.")


def _longest_prompt(given: Config, inputs: TrainedInputs) -> int:
    """Training's max_length was for its memory, and is no reason to leave a row without an answer."""
    context = context_of(inputs.data.model_config)
    if not context:
        return given.max_length or _UNKNOWN_CONTEXT
    return min(given.max_length or context, context - 1)


def _identity(inputs: TrainedInputs, options: PredictOptions) -> dict[str, Any]:
    """What decides the answer to a prompt. The prompts themselves are compared line by line."""
    model = inputs.model
    config = inputs.config
    weights = model_digest(config.model, config.model_revision)
    if model.kind == "adapter":
        weights += f" + {adapter_digest(model.location)}"
    elif model.kind == "checkpoint":
        index = CheckpointIndex.read(model.location)
        checksums = [shard.files[shard.weights_file] for shard in index.shards]
        weights += f" + {hashlib.sha256(repr(checksums).encode()).hexdigest()[:16]}"
    settings = config.model_dump(include={"max_new_tokens", "quant_bits", "rope_scaling", "torch_dtype"})
    if config.truncation_strategy == "left":
        settings["max_length"] = config.max_length
    if inputs.data.processor and config.processor_settings:
        settings["processor"] = config.processor_settings
    return {"model": weights, **settings, **asdict(options.sampling(config.seed))}
