"""One attempt: a `TorchTrainer` with a fixed number of workers, which ends at its first failure."""

from __future__ import annotations

import os
import tempfile
import threading
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any

import ray
import ray.train
from ray.train.torch import TorchTrainer
from ray.train.v2._internal.callbacks.datasets import DatasetsCallback
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback

from rayft.cluster.connection import Cluster
from rayft.cluster.control import Mail, open_mailbox
from rayft.cluster.controller import Introduce, NoRequests, Rendezvous
from rayft.cluster.hardware import worker_bundle
from rayft.cluster.preloading import worker_variables
from rayft.cluster.worker import Assignment, train_worker
from rayft.data.loader import LoaderSpec
from rayft.data.partition import Partitioner
from rayft.events import Command
from rayft.model.groups import COLLECTIVE_TIMEOUT
from rayft.plan.accelerators import Hardware
from rayft.trainer.job import Job, TrainingJob

_LAST_SECONDS = 20


class _Trainer(TorchTrainer):
    mailbox: Any

    def _initialize_and_run_controller(self, **parts: Any) -> Any:
        parts["scaling_policy"] = NoRequests(self.scaling_config)
        return super()._initialize_and_run_controller(**parts)

    def _create_default_callbacks(self) -> list[Any]:
        """These start a process each. The feed serves the data, and a private cluster needs no cleaning."""
        unused = (DatasetsCallback, PlacementGroupCleanerCallback) if self.backend_config.folder else DatasetsCallback
        callbacks = [callback for callback in super()._create_default_callbacks() if not isinstance(callback, unused)]
        return [*callbacks, Introduce(self.mailbox)]


def scaling(workers: int, hardware: Hardware) -> Any:
    resources = worker_bundle(hardware)
    return ray.train.ScalingConfig(num_workers=workers, use_gpu="GPU" in resources, resources_per_worker=resources)


class Attempt:
    def __init__(
        self, job: Job, order: LoaderSpec, partitioner: Partitioner, hardware: Hardware, cluster: Cluster
    ) -> None:
        self.workers, self._mailbox, self._mail = partitioner.ranks, open_mailbox(), Mail()
        self._scratch = tempfile.TemporaryDirectory(prefix="rayft-", dir=cluster.folder, ignore_cleanup_errors=True)
        assignment = Assignment(
            ray.put(job), ray.put((order, partitioner)), self._mailbox, writes=isinstance(job, TrainingJob)
        )
        folder = str(cluster.folder) if cluster.folder else None
        trainer = _Trainer(
            lambda: train_worker(assignment),
            torch_config=Rendezvous(hardware.accelerator.backend, int(COLLECTIVE_TIMEOUT.total_seconds()), folder),
            scaling_config=scaling(self.workers, hardware),
            run_config=ray.train.RunConfig(
                name=os.path.basename(self._scratch.name),
                storage_path=self._scratch.name,
                worker_runtime_env={"env_vars": worker_variables(hardware.accelerator.is_cpu)},
                failure_config=ray.train.FailureConfig(max_failures=0, max_preemption_failures=0),
            ),
        )
        trainer.mailbox = self._mailbox
        self.outcome: Future[object] = Future()
        # On the main thread, Ray Train would take over Ctrl-C and exit with status 0.
        threading.Thread(target=self._fit, args=(trainer,), daemon=True).start()

    def _fit(self, trainer: TorchTrainer) -> None:
        try:
            self.outcome.set_result(trainer.fit())
        except BaseException as error:
            self.outcome.set_exception(error)

    def exchange(self, order: Command) -> Mail:
        self._mail = ray.get(self._mailbox.exchange.remote(int(order))).opened()
        return self._mail

    def close(self, patience: float) -> None:
        """Waits up to `patience` seconds for the workers to be gone."""
        if not self.outcome.done() and self._mail.controller:
            with suppress(ray.exceptions.RayError):
                (controller := ray.get(self._mail.controller[0], timeout=_LAST_SECONDS)).abort.remote()
                if wait([self.outcome], patience).not_done:
                    ray.kill(controller)
            # A thread that is still inside Ray when that shuts down takes the process with it.
            wait([self.outcome], _LAST_SECONDS)
        ray.kill(self._mailbox)
        self._scratch.cleanup()
