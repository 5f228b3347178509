"""Sends the metrics to TensorBoard, Weights & Biases or MLflow. Each has a thread, so that none can hold up the run."""

from __future__ import annotations

import json
import os
import queue
import tempfile
import threading
import time
import uuid
from collections.abc import Callable
from importlib.util import find_spec
from posixpath import basename
from typing import Any, Protocol

from rayft import storage
from rayft.config import Config
from rayft.errors import InputError, first_line
from rayft.events import Event, Metrics

_MODULES = {"tensorboard": "tensorboardX", "wandb": "wandb", "mlflow": "mlflow"}
_CLOSING_SECONDS = 60
_UPLOAD_SECONDS = 60


def check_trackers(config: Config) -> None:
    for name in config.report_to:
        if not find_spec(_MODULES[name]):
            cure = f"In rayft's folder, run: pip install '.[{name}]'. Or leave --report_to out."
            raise InputError(f"report_to {name} needs a package that is not installed. {cure}")


class _Tracker(Protocol):
    """`run_id` is what a later launch gives to go on with the same run."""

    run_id: str

    def log(self, step: int, values: dict[str, float], when: float) -> None: ...

    def close(self, finished: bool) -> None: ...


def _name(config: Config) -> str:
    return basename(storage.split_query(config.output_dir)[0].rstrip("/"))


def _local_home(config: Config) -> str:
    """For a tracker's own store, which cannot be an object store."""
    os.makedirs(
        home := os.path.expanduser("~/rayft") if storage.is_uri(config.output_dir) else config.output_dir, exist_ok=True
    )
    return home


class _TensorBoard:
    def __init__(self, config: Config, run_id: str | None) -> None:
        self.run_id, self._location = "tensorboard", storage.join(config.output_dir, "tensorboard")
        self._scratch = tempfile.TemporaryDirectory(prefix="rayft-") if storage.is_uri(self._location) else None
        self._writer: Any = None
        self._step, self._uploaded_at = 0, time.monotonic()

    def log(self, step: int, values: dict[str, float], when: float) -> None:
        from tensorboardX import SummaryWriter

        trains = "train/epoch" in values
        upcoming = step if trains else step + 1
        if self._writer is None or upcoming <= self._step:
            # Steps are taken again after a restart, and TensorBoard is told to forget the first time.
            self._close_writer()
            folder = self._scratch.name if self._scratch else self._location
            options = {"purge_step": upcoming, "filename_suffix": f".{time.time_ns()}"}
            self._writer = SummaryWriter(folder, flush_secs=10, **options)
        self._step = step
        for name, value in values.items():
            self._writer.add_scalar(name, value, step, when)
        if time.monotonic() - self._uploaded_at > _UPLOAD_SECONDS:
            self._upload()

    def _close_writer(self) -> None:
        if self._writer:
            self._writer.close()

    def _upload(self) -> None:
        self._uploaded_at = time.monotonic()
        if self._scratch:
            storage.copy(self._scratch.name, self._location)

    def close(self, finished: bool) -> None:
        self._close_writer()
        self._upload()


class _Wandb:
    def __init__(self, config: Config, run_id: str | None) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        self.run_id = run_id or uuid.uuid4().hex[:12]
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "rayft"),
            name=os.environ.get("WANDB_NAME", _name(config)),
            id=self.run_id,
            resume="allow",
            dir=os.environ.get("WANDB_DIR", _local_home(config)),
            settings=wandb.Settings(console="off"),
        )
        self._run.config.update(config.model_dump(), allow_val_change=True)
        # Its own step counter cannot go back, and ours does after a restart.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, values: dict[str, float], when: float) -> None:
        self._run.log({"step": step, **values})

    def close(self, finished: bool) -> None:
        self._run.finish(exit_code=int(not finished))


class _Mlflow:
    def __init__(self, config: Config, run_id: str | None) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        from mlflow import MlflowClient
        from mlflow.entities import Param

        store = os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{_local_home(config)}/mlflow.db"
        self._client = client = MlflowClient(store)
        if run_id:
            self.run_id = run_id
            client.update_run(run_id, "RUNNING")
            return
        found = client.get_experiment_by_name(name := os.environ.get("MLFLOW_EXPERIMENT_NAME", "rayft"))
        experiment = found.experiment_id if found else client.create_experiment(name)
        self.run_id = client.create_run(experiment, run_name=_name(config)).info.run_id
        client.log_batch(self.run_id, params=[Param(key, str(value)[:500]) for key, value in config])

    def log(self, step: int, values: dict[str, float], when: float) -> None:
        from mlflow.entities import Metric

        self._client.log_batch(self.run_id, [Metric(name, x, int(1000 * when), step) for name, x in values.items()])

    def close(self, finished: bool) -> None:
        self._client.set_terminated(self.run_id, "FINISHED" if finished else "KILLED")


_KINDS: dict[str, Callable[[Config, str | None], _Tracker]] = {
    "tensorboard": _TensorBoard,
    "wandb": _Wandb,
    "mlflow": _Mlflow,
}


def _scalars(line: dict[str, Any]) -> dict[str, float]:
    numbers = {name: x for name, x in line.items() if isinstance(x, int | float) and name not in ("step", "time")}
    if "eval_loss" in line:
        return {f"eval/{name.removeprefix('eval_')}": x for name, x in numbers.items()}
    numbers["tokens_per_second"] = line["tokens"] / line["step_seconds"]
    return {f"train/{name}": x for name, x in numbers.items()}


class Trackers:
    def __init__(self, config: Config, resumed: bool, warn: Callable[[str], None]) -> None:
        self._config, self._warn, self.finished = config, warn, False
        self._folder = storage.join(config.output_dir, "trackers")
        if not resumed:
            self._forget_earlier_run()
        self._queues: dict[str, queue.SimpleQueue[Any]] = {name: queue.SimpleQueue() for name in config.report_to}
        self._threads = [threading.Thread(target=self._serve, args=(n,), name=n, daemon=True) for n in self._queues]
        for thread in self._threads:
            thread.start()

    def _forget_earlier_run(self) -> None:
        """Only what rayft wrote, since the user may have folders of these names."""
        board = storage.join(self._config.output_dir, "tensorboard")
        if storage.exists(storage.join(self._folder, "tensorboard.json")):
            for name in storage.children(board):
                if name.startswith("events.out.tfevents."):
                    storage.remove(storage.join(board, name))
        for name in _KINDS:
            storage.remove(storage.join(self._folder, f"{name}.json"))

    def _serve(self, name: str) -> None:
        lines, note = self._queues[name], storage.join(self._folder, f"{name}.json")
        try:
            tracker = _KINDS[name](self._config, json.loads(storage.read(note))["id"] if storage.exists(note) else None)
            storage.write_json(note, {"id": tracker.run_id})
            for line in iter(lines.get, None):
                tracker.log(line["step"], _scalars(line), line["time"])
            tracker.close(self.finished)
        except Exception as error:  # A tracker's client may raise anything, and the run is worth more.
            del self._queues[name]
            self._warn(f"{name} failed ({first_line(error)}), and gets no more metrics. They stay in metrics.jsonl.")

    def add(self, event: Event | None) -> None:
        if isinstance(event, Metrics):
            self._send(event.values)

    def _send(self, line: dict[str, Any] | None) -> None:
        for lines in list(self._queues.values()):
            lines.put(line)

    def close(self) -> None:
        self._send(None)
        deadline = time.monotonic() + _CLOSING_SECONDS
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))
            if thread.is_alive():
                self._warn(f"{thread.name} did not finish within {_CLOSING_SECONDS} seconds, and may lack some steps.")
