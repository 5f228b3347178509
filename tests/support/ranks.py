"""Runs rayft's own driver with forked gloo ranks in place of Ray's workers."""

import io
import json
import os
from contextlib import closing, nullcontext, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from itertools import chain
from types import SimpleNamespace
from unittest import mock

import deepspeed.runtime.zero.muon.muon_optimizer  # noqa: F401 (seconds of imports, done once and not in every rank)
import torch

from rayft import storage
from rayft.config import PER_DEVICE, Config, ResolvedConfig
from rayft.data.startup import open_data
from rayft.engine.zero import import_deepspeed
from rayft.events import Asking, Notice
from rayft.generate.method import open_generator
from rayft.generate.replica import load_replica
from rayft.plan.accelerators import CPU, Hardware
from rayft.plan.step_size import resolve_steps
from rayft.report.console import Console
from rayft.run import evaluate as evaluation
from rayft.run import predict as predicting
from rayft.run.predict import PredictOptions
from rayft.run.train import TrainingDriver
from support.processes import context_for, poll_ranks
from support.work import keep_going, run_rank, step_batcher

# DeepSpeed asks the compiler which of its extensions it could build. That is done once, and not in every rank.
with mock.patch.dict(os.environ):
    import_deepspeed(torch.device("cpu"))

LARGE_CPU = Hardware(CPU, host_bytes=1 << 44)


class Stopped(KeyboardInterrupt):
    """The workers saved and stopped, as they do after Ctrl-C."""


class Planned(Exception):
    """Ends the driver as soon as it has made its job."""


@dataclass
class ForkedRanks:
    """A `Backend` of the driver's."""

    hardware: Hardware = LARGE_CPU
    device: str = "cpu"
    timeout: float = 120
    # Both run in the ranks: a generator function around a rank's batches, and the source of commands.
    wrap_batches: object = None
    commands: object = keep_going
    # Fields of the job and of its plan that only the workers see changed.
    job_changes: dict = field(default_factory=dict)
    plan_changes: dict = field(default_factory=dict)
    # Gets the text of each notice.
    notices: list = field(default_factory=list)
    only_plan: bool = False
    name = "forked ranks"

    def open(self, address):
        return nullcontext(self)

    def find_hardware(self, accelerator):
        return self.hardware

    def check(self, spec):
        if self.only_plan:
            raise Planned(spec)
        return []

    def run(self, spec):
        job = replace(spec.job, plan=replace(spec.job.plan, **self.plan_changes), **self.job_changes)
        events = context_for(self.device).SimpleQueue()
        answers = context_for(self.device).SimpleQueue()
        work = partial(run_rank, job, spec.data, events, answers, self.device, self.wrap_batches, self.commands)
        with closing(poll_ranks(job.plan.num_workers, work, self.timeout, self.device)) as polls:
            try:
                for results in polls:
                    yield from self._drain(events, answers)
                    if results and not results[0]:
                        raise Stopped
            except Exception:
                yield from self._drain(events, answers)
                raise

    def generate(self, spec, blocks):
        """In this process."""
        model = load_replica(spec.replica, [torch.device("cpu")])
        generator = open_generator(model, spec.replica.options)
        for block in chain(blocks, [None]):
            for request in block or ():
                generator.add(request)
            while block is None and generator.is_busy:
                with torch.no_grad(), model.autocasting():
                    completions = generator.step()
                yield from completions

    def _drain(self, events, answers):
        while not events.empty():
            event = events.get()
            if isinstance(event, Notice):
                self.notices.append(event.text)
            yield event
            if isinstance(event, Asking):
                answers.put(event.answer)


def _separate(arguments):
    """Each argument is a field of `ForkedRanks` or a setting."""
    own = {name: value for name, value in arguments.items() if name in ForkedRanks.__dataclass_fields__}
    return ForkedRanks(**own), Config(**{name: value for name, value in arguments.items() if name not in own})


def drive(callback=None, **arguments):
    """As `rayft train`, without report.html."""
    backend, config = _separate(arguments)
    with closing(Console(io.StringIO())) as console, suppress(Stopped):
        TrainingDriver(config, console, SimpleNamespace(take=bytes), callback=callback).run(None, backend.open)
    return config.output_dir


def train(**arguments):
    """As `drive`. Returns the lines of metrics.jsonl."""
    return [json.loads(line) for line in storage.read(storage.join(drive(**arguments), "metrics.jsonl")).splitlines()]


def evaluate(compare_base=False, base_model=None, **arguments):
    """As `rayft eval --json`."""
    backend, config = _separate(arguments)
    with closing(Console(io.StringIO())) as console:
        return evaluation.evaluate(config, base_model, console, backend.open, compare_base)


def predict(output, options=(), **arguments):
    """As `rayft predict`. Returns its result, and the lines of its file."""
    backend, config = _separate(arguments)
    options = PredictOptions(output=str(output), **dict(options))
    with closing(Console(io.StringIO())) as console:
        result = predicting.predict(config, options, console, backend.open)
    return result, [json.loads(line) for line in storage.read(str(output)).splitlines()]


def planned_job(**arguments):
    """The job that `train` would hand to the workers. Nothing is written."""
    try:
        train(only_plan=True, **arguments)
    except Planned as planned:
        return planned.args[0].job
    raise AssertionError("the run had already finished")


def prepare(**settings):
    """The settings and the data as the loader gets them, with no look at the model's weights or the hardware."""
    config = Config(**settings)
    data = open_data(config)
    steps = resolve_steps(config, data.rules.max_length, config.worker_range()[1])
    hardware = {"strategy": "ddp", "offload": False, "torch_dtype": "float32", "compile": False}
    hardware |= {"num_workers": 1, "sequence_parallel_size": 1}
    hardware |= {"gradient_checkpointing": False, "micro_batch_tokens": steps.max_length}
    given = config.model_dump(exclude={*PER_DEVICE, "strategy"}, exclude_none=True)
    return ResolvedConfig(**hardware | given | asdict(steps)), data


def steps(**settings):
    return list(step_batcher(*prepare(**settings)))
