"""One small class for each tracker: TensorBoard, Weights & Biases and MLflow. Each imports its library when used."""

from __future__ import annotations

import os
import re
import time
import uuid
from contextlib import suppress
from typing import Any, Protocol

from rayft import storage
from rayft.config import Config

_SECONDS_BETWEEN_UPLOADS = 60
# A larger event file is closed, so that it is uploaded only once more.
_EVENT_FILE_BYTES = 256 << 10
# Its last part is rayft's: the time in nanoseconds.
OWN_EVENT_FILE = re.compile(r"events\.out\.tfevents\..*\.\d{19}")
_MLFLOW_MAX_PARAM_LENGTH = 500


class TrackerClient(Protocol):
    # A resumed run passes it to the constructor, to continue the same run in the tracker.
    run_id: str

    def log(self, step: int, scalars: dict[str, float], timestamp: float, is_evaluation: bool) -> None: ...

    def close(self, finished: bool) -> None: ...


def tensorboard_dir(config: Config) -> str:
    return storage.join(config.output_dir, "tensorboard")


class TensorBoardClient:
    def __init__(self, config: Config, run_id: str | None) -> None:
        self.run_id = "tensorboard"
        self._location = tensorboard_dir(config)
        # Event files for an object store are written here, and uploaded from time to time.
        self._scratch = storage.ScratchFolder() if storage.is_uri(self._location) else None
        self._writer: Any = None
        self._last_step = 0
        self._uploaded_at = time.monotonic()

    def log(self, step: int, scalars: dict[str, float], timestamp: float, is_evaluation: bool) -> None:
        # An evaluation follows its step, so that step is not taken again.
        first_new_step = step + 1 if is_evaluation else step
        if self._writer is None or first_new_step <= self._last_step:
            self._open_writer(purge_step=first_new_step)
        self._last_step = step
        for name, value in scalars.items():
            self._writer.add_scalar(name, value, step, timestamp)
        if time.monotonic() - self._uploaded_at > _SECONDS_BETWEEN_UPLOADS:
            # The next upload makes up for one that fails.
            with storage.without_waiting(), suppress(OSError):
                self._upload()

    def close(self, finished: bool) -> None:
        self._close_writer()
        self._upload()

    def _open_writer(self, purge_step: int) -> None:
        """A restart repeats some steps. TensorBoard hides what was logged before for `purge_step` and later."""
        from tensorboardX import SummaryWriter

        self._close_writer()
        storage.check_fence(self._location)
        folder = str(self._scratch.path) if self._scratch else self._location
        self._writer = SummaryWriter(folder, flush_secs=10, purge_step=purge_step, filename_suffix=f".{time.time_ns()}")

    def _close_writer(self) -> None:
        if self._writer:
            self._writer.close()
            self._writer = None

    def _upload(self) -> None:
        self._uploaded_at = time.monotonic()
        if not self._scratch:
            return
        paths = list(self._scratch.path.iterdir())
        if sum(path.stat().st_size for path in paths) > _EVENT_FILE_BYTES:
            self._close_writer()
        for path in paths:
            storage.upload(path, storage.join(self._location, path.name))
            if not self._writer:
                path.unlink()


class WandbClient:
    def __init__(self, config: Config, run_id: str | None) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        self.run_id = os.environ.get("WANDB_RUN_ID") or run_id or uuid.uuid4().hex[:12]
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "rayft"),
            name=config.run_name or os.environ.get("WANDB_NAME", storage.basename(config.output_dir)),
            id=self.run_id,
            resume="allow",
            dir=os.environ.get("WANDB_DIR", _local_dir(config)),
            settings=wandb.Settings(console="off"),
        )
        self._run.config.update(config.model_dump(), allow_val_change=True)
        # wandb's own step counter cannot go back, and ours does after a restart.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, scalars: dict[str, float], timestamp: float, is_evaluation: bool) -> None:
        self._run.log({"step": step, **scalars})

    def close(self, finished: bool) -> None:
        self._run.finish(exit_code=0 if finished else 1)


class MlflowClient:
    def __init__(self, config: Config, run_id: str | None) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        import mlflow

        tracking_uri = os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{_local_dir(config)}/mlflow.db"
        self._client = mlflow.MlflowClient(tracking_uri)
        given = os.environ.get("MLFLOW_RUN_ID")
        if not given and run_id and not self._has_run(run_id):
            # The database was on the disk of an earlier head.
            run_id = None
        self.run_id = given or run_id or self._create_run(config)
        self._client.update_run(self.run_id, "RUNNING")

    def log(self, step: int, scalars: dict[str, float], timestamp: float, is_evaluation: bool) -> None:
        from mlflow.entities import Metric

        milliseconds = int(1000 * timestamp)
        metrics = [Metric(key=name, value=value, timestamp=milliseconds, step=step) for name, value in scalars.items()]
        self._client.log_batch(self.run_id, metrics)

    def close(self, finished: bool) -> None:
        self._client.set_terminated(self.run_id, "FINISHED" if finished else "KILLED")

    def _has_run(self, run_id: str) -> bool:
        from mlflow.exceptions import MlflowException

        try:
            self._client.get_run(run_id)
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return False
        return True

    def _experiment_id(self) -> str:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "rayft")
        experiment = self._client.get_experiment_by_name(name)
        return experiment.experiment_id if experiment else self._client.create_experiment(name)

    def _create_run(self, config: Config) -> str:
        from mlflow.entities import Param

        experiment_id = os.environ.get("MLFLOW_EXPERIMENT_ID") or self._experiment_id()
        run_name = config.run_name or storage.basename(config.output_dir)
        run_id = self._client.create_run(experiment_id, run_name=run_name).info.run_id
        params = [Param(name, str(value)[:_MLFLOW_MAX_PARAM_LENGTH]) for name, value in config]
        self._client.log_batch(run_id, params=params)
        return run_id


def _local_dir(config: Config) -> str:
    """A folder for a tracker's own files, which cannot be on an object store."""
    folder = os.path.expanduser("~/rayft") if storage.is_uri(config.output_dir) else config.output_dir
    os.makedirs(folder, exist_ok=True)
    return folder
