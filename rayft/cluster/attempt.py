"""One attempt: a `TorchTrainer` with a fixed number of workers, which ends at its first failure."""

from __future__ import annotations

import threading
from collections.abc import Collection
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any

import ray
import ray.train
from ray.train.torch import TorchTrainer

from rayft.cluster import compat
from rayft.cluster.connection import Cluster
from rayft.cluster.control import Mail, open_mailbox
from rayft.cluster.controller import ControllerFinder, ProcessGroupConfig
from rayft.cluster.environment import paused_garbage_collection, worker_variables
from rayft.cluster.hardware import worker_bundle
from rayft.data.loader import LoaderSpec, start_coordinator
from rayft.data.partition import Partitioner
from rayft.data.placement import avoiding
from rayft.errors import Fault
from rayft.events import Command
from rayft.model.groups import COLLECTIVE_TIMEOUT
from rayft.plan.accelerators import Hardware
from rayft.storage import ScratchFolder
from rayft.trainer.job import Job

# How long to wait for the controller to start, and for `fit` to return after the controller was killed.
_CONTROLLER_SECONDS = 20
_POLL_SECONDS = 0.1


def scaling_config(workers: int, hardware: Hardware, avoided_nodes: Collection[str] = ()) -> Any:
    resources = worker_bundle(hardware)
    return ray.train.ScalingConfig(
        num_workers=workers,
        use_gpu="GPU" in resources,
        resources_per_worker=resources,
        label_selector=avoiding(avoided_nodes) or None,
    )


class Attempt:
    """Starts in the background as soon as it is made."""

    def __init__(
        self, *, job: Job, loader_spec: LoaderSpec, partitioner: Partitioner, hardware: Hardware, cluster: Cluster
    ) -> None:
        self.workers = partitioner.ranks
        self.outcome: Future[object] = Future()
        self._mailbox = open_mailbox()
        # Kept, so that the attempt can be ended after the mailbox has died.
        self._last_mail = Mail()
        # Ray Train needs a folder for its run, although rayft stores nothing there.
        self._scratch = ScratchFolder(cluster.folder)

        trainer = TorchTrainer(
            # These are large, so all workers fetch the same copy. The controller never unpickles them.
            _train_function(ray.put(job), ray.put((loader_spec, partitioner)), self._mailbox),
            torch_config=ProcessGroupConfig(
                backend=hardware.accelerator.backend,
                timeout=COLLECTIVE_TIMEOUT,
                rendezvous_folder=cluster.folder,
                controller_finder=ControllerFinder(self._mailbox),
                mailbox=self._mailbox,
            ),
            scaling_config=scaling_config(self.workers, hardware, loader_spec.pool.avoided_nodes),
            run_config=ray.train.RunConfig(
                name=self._scratch.path.name,
                storage_path=str(self._scratch.path),
                worker_runtime_env={"env_vars": worker_variables(hardware.accelerator.is_cpu)},
                failure_config=ray.train.FailureConfig(max_failures=0, max_preemption_failures=0),
            ),
        )
        # On the main thread, Ray Train would take over Ctrl-C and exit with status 0.
        threading.Thread(target=self._fit, args=(trainer,), daemon=True).start()

    def _fit(self, trainer: TorchTrainer) -> None:
        try:
            self.outcome.set_result(trainer.fit())
        except BaseException as error:
            self.outcome.set_exception(error)

    def exchange(self, command: Command) -> Mail:
        """Sends a command to the workers, and fetches what they have sent."""
        try:
            self._last_mail = ray.get(self._mailbox.exchange.remote(int(command)))
        except ray.exceptions.RayError as error:
            raise Fault("The actor that carries the workers' messages died.") from error
        return self._last_mail

    def answer(self, value: Any) -> None:
        self._mailbox.answer.remote(value)

    def close(self, grace_seconds: float) -> None:
        """Ends the run if it still runs. After `grace_seconds`, its processes are killed."""
        with suppress(ray.exceptions.RayError, Fault):
            controller = self._find_controller()
            if controller is not None:
                if not self.outcome.done():
                    compat.abort_controller(controller)
                    self._ends_within(grace_seconds)
                # Also after the run has ended, so that its end does not depend on who still holds its handle.
                ray.kill(controller)
        # A thread that is still inside Ray when Ray shuts down takes the process with it.
        self._ends_within(_CONTROLLER_SECONDS)
        ray.kill(self._mailbox)
        # A controller that was killed has not given the workers' resources back.
        if self._last_mail.placement_group is not None:
            ray.util.remove_placement_group(self._last_mail.placement_group)
        self._scratch.close()

    def _find_controller(self) -> Any:
        """None if the run has ended without one. A controller that is still starting is waited for."""
        for _ in range(round(_CONTROLLER_SECONDS / _POLL_SECONDS)):
            if self._last_mail.controller is not None:
                return ray.get(self._last_mail.controller, timeout=_CONTROLLER_SECONDS)
            if self.outcome.done():
                break
            self.exchange(Command.CONTINUE)
            self._ends_within(_POLL_SECONDS)
        return None

    def _ends_within(self, seconds: float) -> bool:
        return bool(wait([self.outcome], timeout=seconds).done)


def _train_function(job: ray.ObjectRef, loader: ray.ObjectRef, mailbox: Any) -> Any:
    def train_function() -> None:
        context = ray.train.get_context()
        # First, so that the coordinator's process starts while this one imports the trainer.
        coordinator = start_coordinator(context.get_world_size()) if context.get_world_rank() == 0 else None
        with paused_garbage_collection():
            from rayft.cluster.worker import train_worker
        train_worker(job, loader, mailbox, coordinator)

    return train_function
