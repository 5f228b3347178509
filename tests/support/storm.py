"""A run of the real command on a cluster of its own, whose processes are killed at random, and whose store fails."""

import os
import re
import signal
import subprocess
import tempfile
import time
from contextlib import ExitStack, suppress

import psutil

from support import clusters, stores

# By a part of their processes' titles.
ACTORS = {
    "worker": "RayTrainWorker",
    "coordinator": "ray::Coordinator",
    "controller": "TrainController",
    "mailbox": "ray::Mailbox",
    "tokenizer": "MapWorker",
    "image actor": "ImageActor",
}
# The run goes on without these. After any other kill, it starts again.
HEALED_IN_PLACE = ("tokenizer", "image actor")
OUTAGES = [500, 503, stores.BAD_GATEWAY, stores.HANG_UP, stores.CUT_SHORT, stores.LOSE_ANSWER]
# Ray would take 20 seconds to give up on a node.
_QUICK_HEALTH_CHECKS = {"RAY_health_check_period_ms": "500", "RAY_health_check_initial_delay_ms": "1000"}
_STEP_LINE = re.compile(rb"%  step (\d+)  loss")
_PATIENCE_SECONDS = 300


class Storm:
    """Every process has one temporary folder, which is also its working directory. So whatever stays can be found."""

    def __init__(self, stack, gate, settings, log, rng):
        self.settings = settings
        self.rng = rng
        self._gate = gate
        self._log = log
        self._output = stack.enter_context(log.open("ab"))
        self.temporary = stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))
        variables = _QUICK_HEALTH_CHECKS | {"TMPDIR": self.temporary, "AWS_ENDPOINT_URL": f"http://{gate.host}"}
        self._environment = stack.enter_context(clusters.head(cpus=0, jobs=True, variables=variables))
        self._node = stack.enter_context(ExitStack())
        self._drivers = stack.enter_context(ExitStack())
        self._start_node()
        self._files_of_the_cluster = set(os.listdir(self.temporary))
        self._start_driver()

    def _start_node(self):
        # Bits depend on the number of threads. With 3 CPUs, each of two workers has one, as forked ranks do.
        self._node.enter_context(clusters.node(self._environment, cpus=3, cwd=self.temporary))

    def _start_driver(self):
        words = [clusters.BIN / "rayft", "train", *clusters.flags(self.settings | {"logging_steps": 1})]
        options = {"cwd": self.temporary, "stdout": self._output, "stderr": subprocess.STDOUT}
        self._driver = self._drivers.enter_context(clusters.running(words, self._environment, **options))

    def _wait(self, condition):
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while True:
            assert self._driver.poll() is None, f"the driver has ended:\n{self._last_words()}"
            assert time.monotonic() < deadline, f"the run hangs:\n{self._last_words()}"
            result = condition()
            if result:
                return result
            time.sleep(0.1)

    def _last_words(self):
        return self._log.read_text()[-3000:]

    def _said_since(self, position):
        with self._log.open("rb") as file:
            file.seek(position)
            return file.read()

    def wait_for_step(self):
        position = self._log.stat().st_size
        self._wait(lambda: _STEP_LINE.search(self._said_since(position)))

    def _processes_of(self, victim):
        return clusters.actors(self._environment, ACTORS.get(victim, ACTORS["worker"]))

    def strike(self, victim):
        """One kill: in training, or while the run is still starting. A third of them come with an outage."""
        # A controller that dies before its workers have started keeps their resources, as docs/resuming.md says.
        if self.rng.random() < 0.5 or victim == "controller":
            self.wait_for_step()
            # Nothing of an earlier attempt may pile up while the run goes on.
            clusters.wait_for(lambda: len(self._processes_of("controller")) == 1, seconds=60)
        self._wait(lambda: self._processes_of(victim))
        if self.rng.random() < 1 / 3:
            self._gate.fail(self.rng.choice(OUTAGES), seconds=self.rng.uniform(1, 5))
        time.sleep(self.rng.uniform(0, 1.5))

        target = self.rng.choice(self._wait(lambda: self._processes_of(victim)))
        workers = self._processes_of("worker")
        self._output.write(f"[the test kills the {victim}]\n".encode())
        self._output.flush()
        if victim == "driver":
            self._driver.kill()
            self._driver.wait()
            self._start_driver()
        elif victim == "node":
            self._node.close()
            self._start_node()
        else:
            with suppress(psutil.NoSuchProcess):
                target.kill()
        doomed = [target] if victim in HEALED_IN_PLACE else [target, *workers]
        self._wait(lambda: not any(map(_is_alive, doomed)))

    def stop(self):
        """As Ctrl-C does, once the run has recovered. Returns the number of the last step."""
        self._wait(lambda: time.time() > self._gate.until)
        for _ in range(3):
            self.wait_for_step()
        self._driver.send_signal(signal.SIGTERM)
        assert self._driver.wait(_PATIENCE_SECONDS) == 1, self._last_words()
        assert "Run the same command to resume." in self._last_words()
        return int(_STEP_LINE.findall(self._log.read_bytes())[-1])

    def processes_left(self):
        """Those of the run, also if their parents have died."""
        left = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                title = " ".join(process.cmdline())
                is_of_the_run = any(name in title for name in [*ACTORS.values(), "PlacementGroupCleaner", "bin/rayft"])
                if is_of_the_run and process.cwd() in (self.temporary, self._environment["RAY_TMPDIR"]):
                    left.append(title)
        return left

    def files_left(self):
        """torch keeps a cache there for the next run."""
        new = set(os.listdir(self.temporary)) - self._files_of_the_cluster
        return [name for name in new if not name.startswith("torchinductor_")]


def _is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
