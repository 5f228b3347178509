"""Runs cases in a forked child, under a cap on memory and on processor time."""

import faulthandler
import multiprocessing
import os
import random
import resource
import shutil
import signal
import sys
import traceback
from collections import Counter, deque
from contextlib import contextmanager
from dataclasses import dataclass, field

import psutil
import pyarrow as pa
from huggingface_hub import constants

from rayft.errors import InputError

# A case takes milliseconds. The limit counts processor time, so a busy machine does not change the result.
PROCESSOR_SECONDS = 30
# For a case that waits and uses no processor.
WAITING_SECONDS = 200
# Of address space, above what the child inherits. Threads and Arrow's allocator reserve much that they never touch.
MEMORY_BYTES = 3 << 30

REFUSED = "refused"
ACCEPTED = "accepted"
# It was accepted, and the result was compared with an independent one.
COMPARED = "compared"


@dataclass
class Report:
    outcomes: Counter = field(default_factory=Counter)
    # For each case that failed: the folder that has its files, and the traceback.
    failures: dict = field(default_factory=dict)


@contextmanager
def never_refused(what):
    """Elsewhere, an `InputError` is a case's good end."""
    try:
        yield
    except InputError as error:
        raise AssertionError(f"{what} is refused") from error


def run_cases(check, seeds, folder):
    """`check` makes one case from a `random.Random`, in the working directory, and returns its outcome."""
    report = Report()
    waiting = deque(seeds)
    while waiting:
        _run_until_a_crash(check, waiting, folder, report)
    return report


def _run_until_a_crash(check, waiting, folder, report):
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_work, args=(check, list(waiting), folder, sender))
    child.start()
    sender.close()
    try:
        while waiting:
            case_folder = folder / waiting.popleft()
            if not receiver.poll(WAITING_SECONDS):
                report.failures[case_folder] = "It hangs."
                return
            try:
                outcome = receiver.recv()
            except EOFError:
                child.join()
                stack = (folder / "crash.txt").read_text()
                report.failures[case_folder] = f"{stack}\nIt ended with status {child.exitcode}."
                return
            if outcome in (REFUSED, ACCEPTED, COMPARED):
                report.outcomes[outcome] += 1
            else:
                report.failures[case_folder] = outcome
    finally:
        child.kill()
        child.join()
        receiver.close()


def _work(check, seeds, folder, sender):
    _stay_offline(folder)
    limit = psutil.Process().memory_info().vms + MEMORY_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with open(folder / "crash.txt", "w") as crash_file:
        faulthandler.enable(crash_file)
        # The signal then ends the process, also inside a regular expression or a library's native code.
        faulthandler.register(signal.SIGPROF, crash_file, chain=True)
        for seed in seeds:
            case_folder = folder / seed
            case_folder.mkdir()
            os.chdir(case_folder)
            signal.setitimer(signal.ITIMER_PROF, PROCESSOR_SECONDS)
            outcome = _outcome(check, seed)
            if outcome in (REFUSED, ACCEPTED, COMPARED):
                shutil.rmtree(case_folder)
            sender.send(outcome)


def _outcome(check, seed):
    try:
        return check(random.Random(seed))
    except InputError as error:
        return traceback.format_exc() if _ran_out_of_memory(error) else REFUSED
    except Exception:
        return traceback.format_exc(limit=-12)


def _ran_out_of_memory(error):
    """Without the cap, such a case would have gone on. Arrow only reserves the size that a damaged header names."""
    cause = error.__context__
    return isinstance(cause, MemoryError) and not isinstance(cause, pa.ArrowException)


def _stay_offline(folder):
    """Arrow's own clients use no socket of Python's. So the cases also hold no URI: see `mutations.is_local`."""
    os.environ["HF_HUB_OFFLINE"] = "1"
    constants.HF_HUB_OFFLINE = True
    constants.HF_HUB_CACHE = str(folder / "hub")
    constants.HF_ASSETS_CACHE = str(folder / "assets")

    def refuse_sockets(event, _arguments):
        if event in ("socket.connect", "socket.getaddrinfo"):
            # Not an exception, which the caller might catch.
            os.abort()

    sys.addaudithook(refuse_sockets)
