"""Sends the metrics to the trackers of `report_to`. Each has its own thread, so that none can block the run."""

from __future__ import annotations

import json
import queue
import threading
import time
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

from rayft import storage
from rayft.config import Config
from rayft.errors import InputError, first_line
from rayft.events import Event, Metrics
from rayft.report.tracker_clients import MlflowClient, TensorBoardClient, TrackerClient, WandbClient, tensorboard_dir

_CLIENTS: dict[str, Callable[[Config, str | None], TrackerClient]] = {
    "tensorboard": TensorBoardClient,
    "wandb": WandbClient,
    "mlflow": MlflowClient,
}
_REQUIRED_MODULES = {"tensorboard": "tensorboardX", "wandb": "wandb", "mlflow": "mlflow"}
_CLOSE_TIMEOUT_SECONDS = 60


def check_trackers(config: Config) -> None:
    for name in config.report_to:
        if not find_spec(_REQUIRED_MODULES[name]):
            fix = f"In rayft's folder, run: pip install '.[{name}]'. Or leave --report_to out."
            raise InputError(f"report_to {name} needs a package that is not installed. {fix}")


class Trackers:
    def __init__(self, config: Config, resumed: bool, warn: Callable[[str], None]) -> None:
        self._config = config
        self._warn = warn
        # The caller sets it before `close`, so that the trackers mark the run as a success.
        self.finished = False
        if not resumed:
            self._remove_earlier_run()
        # Each queue holds lines of metrics.jsonl, and None after the last.
        self._queues: dict[str, queue.SimpleQueue[Any]] = {name: queue.SimpleQueue() for name in config.report_to}
        self._threads = [
            threading.Thread(target=self._serve, args=(name,), name=name, daemon=True) for name in self._queues
        ]
        for thread in self._threads:
            thread.start()

    def add(self, event: Event | None) -> None:
        if isinstance(event, Metrics):
            self._send(event.values)

    def close(self) -> None:
        self._send(None)
        deadline = time.monotonic() + _CLOSE_TIMEOUT_SECONDS
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))
            if thread.is_alive():
                problem = f"{thread.name} did not finish within {_CLOSE_TIMEOUT_SECONDS} seconds"
                self._warn(f"{problem}, and may lack some steps.")

    def _send(self, line: dict[str, Any] | None) -> None:
        # A copy, because the thread of a tracker that fails removes its queue.
        for lines in list(self._queues.values()):
            lines.put(line)

    def _run_id_file(self, name: str) -> str:
        folder = storage.join(self._config.output_dir, "trackers")
        return storage.join(folder, f"{name}.json")

    def _remove_earlier_run(self) -> None:
        """Removes only what rayft wrote, since the user may have folders of these names."""
        if storage.exists(self._run_id_file("tensorboard")):
            folder = tensorboard_dir(self._config)
            for file in storage.children(folder):
                if file.startswith("events.out.tfevents."):
                    storage.remove(storage.join(folder, file))
        for name in _CLIENTS:
            storage.remove(self._run_id_file(name))

    def _serve(self, name: str) -> None:
        lines = self._queues[name]
        try:
            client = self._open_client(name)
            for line in iter(lines.get, None):
                is_evaluation = "eval_loss" in line
                client.log(line["step"], _scalars(line, is_evaluation), line["time"], is_evaluation)
            client.close(self.finished)
        except Exception as error:  # A tracker's library may raise anything, and the run matters more.
            del self._queues[name]
            self._warn(f"{name} failed ({first_line(error)}), and gets no more metrics. They stay in metrics.jsonl.")

    def _open_client(self, name: str) -> TrackerClient:
        run_id_file = self._run_id_file(name)
        run_id = None
        if storage.exists(run_id_file):
            run_id = json.loads(storage.read(run_id_file))["id"]
        client = _CLIENTS[name](self._config, run_id)
        storage.write_json(run_id_file, {"id": client.run_id})
        return client


def _scalars(line: dict[str, Any], is_evaluation: bool) -> dict[str, float]:
    """The numbers of a line of metrics.jsonl, under the names that the trackers show."""
    numbers = {}
    for name, value in line.items():
        if isinstance(value, int | float) and name not in ("step", "time"):
            numbers[name] = value
    # By number, since a tracker may not take the characters of a path.
    for number, values in enumerate(line.get("eval_sources", {}).values(), start=1):
        numbers[f"loss_of_source_{number}"] = values["loss"]
    if is_evaluation:
        return {f"eval/{name.removeprefix('eval_')}": value for name, value in numbers.items()}
    numbers["tokens_per_second"] = line["tokens"] / line["step_seconds"]
    return {f"train/{name}": value for name, value in numbers.items()}
