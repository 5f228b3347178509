"""Runs the trials of a sweep on Ray Tune.

A trial is a driver process of its own on this node, and so an ordinary run: it gets its workers from the cluster, and
resumes from its folder. Tune decides when each starts, and which are stopped.
"""

from __future__ import annotations

import math
import os
import queue
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Generator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import ray
from ray import tune
from ray.tune.schedulers import ASHAScheduler, TrialScheduler

from rayft.cluster.connection import Cluster, SharedCluster
from rayft.cluster.environment import NEIGHBOURS_VARIABLE
from rayft.errors import TrainingError
from rayft.storage import ScratchFolder

_POLL_SECONDS = 0.2
_MOST_EVALUATIONS = 2**20
_QUOTED_LOG_CHARACTERS = 1000
_EXIT_SECONDS = 60


@dataclass(frozen=True, kw_only=True)
class TuningSpec:
    # The arguments of Python that start a trial's process. It gets the descriptor of a connection as one more.
    program: list[str]
    # By the trial's name: the first thing that its process receives.
    tasks: dict[str, Any]
    at_once: int
    stops_early: bool
    prefers_higher: bool


@dataclass(frozen=True, kw_only=True)
class TrialEvaluated:
    name: str
    line: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class TrialStopping:
    name: str


@dataclass(frozen=True, kw_only=True)
class TrialEnded:
    name: str
    error: str | None


TrialEvent = TrialEvaluated | TrialStopping | TrialEnded


@dataclass(frozen=True)
class _Signs:
    """Empty files, by which this process and the trials' actors tell each other things while Tune waits for a step."""

    folder: Path

    @property
    def interrupted(self) -> Path:
        return self.folder / "interrupted"

    def poor(self, name: str) -> Path:
        return self.folder / f"poor-{name}"

    def running(self, name: str) -> Path:
        return self.folder / f"running-{name}"

    def any_is_running(self) -> bool:
        return any(self.folder.glob("running-*"))


@dataclass(frozen=True, kw_only=True)
class _Launch:
    """What a trial's actor needs to start a process that is like this one."""

    spec: TuningSpec
    cluster: SharedCluster
    python: str
    environment: dict[str, str]
    directory: str
    signs: _Signs


class _Events(queue.SimpleQueue[Any]):
    def __reduce__(self) -> tuple[type[_Events], tuple[()]]:
        """Tune saves its scheduler and its callbacks, which hold this. Nothing loads them again."""
        return _Events, ()


class _Trial(tune.Trainable):
    """A step lasts until the process has an evaluation, or has ended. It sends a dict for each, and waits to go on."""

    def setup(self, config: dict[str, Any], launch: _Launch) -> None:
        self._name = config["name"]
        self._signs = launch.signs
        self._was_interrupted = False
        self._evaluations = 0
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (it lasts as long as the actor)
        own_end, other_end = socket.socketpair()
        with other_end:
            self._process = subprocess.Popen(
                [launch.python, "-P", *launch.spec.program, str(other_end.fileno())],
                pass_fds=[other_end.fileno()],
                env=launch.environment,
                cwd=launch.directory,
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=subprocess.STDOUT,
            )
        self._connection = Connection(own_end.detach())
        self._connection.send((launch.cluster, launch.spec.tasks[self._name]))
        self._signs.running(self._name).touch()

    def step(self) -> dict[str, Any]:
        try:
            if self._evaluations:
                self._connection.send(self._signs.poor(self._name).exists())
            self._wait_for_message()
            message = self._connection.recv()
        except (EOFError, OSError):
            message = {"error": self._describe_death()}
        if "error" in message:
            self._process.wait(_EXIT_SECONDS)
            self._signs.running(self._name).unlink()
            # Tune wants the scheduler's keys in every result.
            return {"done": True, "error": message["error"], "evaluations": 0, "score": math.nan}
        self._evaluations += 1
        return {"evaluations": self._evaluations, "score": message["score"], "lines": [message["line"]]}

    def cleanup(self) -> None:
        """The process ends when its connection does."""
        self._connection.close()

    def _wait_for_message(self) -> None:
        while True:
            if self._signs.interrupted.exists() and not self._was_interrupted:
                self._was_interrupted = True
                # It saves after its step, and ends.
                self._process.terminate()
            if self._connection.poll(_POLL_SECONDS):
                return

    def _describe_death(self) -> str:
        status = self._process.wait(_EXIT_SECONDS)
        self._log.seek(0)
        output = self._log.read().decode(errors="replace").strip()[-_QUOTED_LOG_CHARACTERS:]
        return f"Its process ended with status {status}, perhaps for lack of memory. Its last output:\n{output}"


class _GentleAsha(ASHAScheduler):
    """Tune would kill a poor trial. This asks it to stop, so that it saves its model and its report like any run."""

    def __init__(self, launch: _Launch, events: _Events) -> None:
        mode = "max" if launch.spec.prefers_higher else "min"
        super().__init__("evaluations", "score", mode, max_t=_MOST_EVALUATIONS, grace_period=1, reduction_factor=2)
        self.signs = launch.signs
        self.events = events

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        name = trial.config["name"]
        if super().on_trial_result(tune_controller, trial, result) == TrialScheduler.STOP:
            self.signs.poor(name).touch()
            self.events.put(TrialStopping(name=name))
        return TrialScheduler.CONTINUE


class _Listener(tune.Callback):
    def __init__(self, signs: _Signs, events: _Events) -> None:
        self.signs = signs
        self.events = events

    def on_trial_result(self, iteration: int, trials: Any, trial: Any, result: dict[str, Any], **_: Any) -> None:
        for line in result.get("lines", ()):
            self.events.put(TrialEvaluated(name=trial.config["name"], line=line))

    def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        self.events.put(TrialEnded(name=trial.config["name"], error=trial.last_result.get("error")))

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        self.signs.running(trial.config["name"]).unlink(missing_ok=True)
        error = trial.get_error()
        self.events.put(TrialEnded(name=trial.config["name"], error=_last_line(error) if error else "Its actor died."))


class _AfterInterruption(tune.Stopper):
    def __init__(self, signs: _Signs) -> None:
        self.signs = signs

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False

    def stop_all(self) -> bool:
        return self.signs.interrupted.exists() and not self.signs.any_is_running()


def run_trials(spec: TuningSpec, cluster: Cluster, say: Callable[[str], None]) -> Generator[TrialEvent | None]:
    """None comes several times a second. Closing this has the running trials save and end."""
    events = _Events()
    # Tune needs a folder, although the trials' own folders hold all that a resume needs.
    with ScratchFolder(cluster.folder) as scratch:
        launch = _Launch(
            spec=spec,
            cluster=SharedCluster.of(cluster),
            python=sys.executable,
            environment=os.environ | {NEIGHBOURS_VARIABLE: str(spec.at_once if cluster.private else 1)},
            directory=os.getcwd(),
            signs=_Signs(scratch),
        )
        # On the main thread, Tune would take over Ctrl-C.
        thread = threading.Thread(target=_fit, args=(launch, str(scratch), events), daemon=True)
        thread.start()
        try:
            while thread.is_alive() or not events.empty():
                try:
                    event = events.get(timeout=_POLL_SECONDS)
                except queue.Empty:
                    event = None
                if isinstance(event, BaseException):
                    raise TrainingError(f"Ray Tune failed: {_last_line(event)}") from event
                yield event
        finally:
            launch.signs.interrupted.touch()
            if launch.signs.any_is_running():
                say("The running trials save after their step, and then stop. Interrupt again to stop at once.")
            thread.join()


def _last_line(error: BaseException) -> str:
    """Tune's errors are whole tracebacks."""
    return str(error).strip().rpartition("\n")[2]


def _fit(launch: _Launch, scratch: str, events: _Events) -> None:
    try:
        node_id = ray.get_runtime_context().get_node_id()
        address = next(node["NodeManagerAddress"] for node in ray.nodes() if node["NodeID"] == node_id)
        # The actor only waits, and takes no CPU. This resource holds it to the driver's node, where the files are.
        on_this_node = tune.PlacementGroupFactory([{f"node:{address}": 0.001}])
        tuner = tune.Tuner(
            tune.with_resources(tune.with_parameters(_Trial, launch=launch), on_this_node),
            param_space={"name": tune.grid_search(list(launch.spec.tasks))},
            tune_config=tune.TuneConfig(
                scheduler=_GentleAsha(launch, events) if launch.spec.stops_early else None,
                max_concurrent_trials=launch.spec.at_once,
                reuse_actors=False,
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=tune.RunConfig(
                name=os.path.basename(scratch),
                storage_path=scratch,
                callbacks=[_Listener(launch.signs, events)],
                stop=_AfterInterruption(launch.signs),
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
                verbose=0,
            ),
        )
        tuner.fit()
    except BaseException as error:
        events.put(error)
