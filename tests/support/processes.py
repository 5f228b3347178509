"""Runs a function on several ranks, each a process of its own, without Ray."""

import gc
import multiprocessing
import pickle
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

from support import pretend

# Seconds of imports, done once and not in every rank.
_PRELOADED = [
    "deepspeed.runtime.zero.muon.muon_optimizer",
    "peft.tuners.lora.bnb",
    "rayft.trainer.worker",
    "support.work",
]


def context_for(device):
    """A process that has run a backward pass cannot give its children a device, so those come from a fresh one."""
    if device == "cpu":
        return multiprocessing.get_context("fork")
    context = multiprocessing.get_context("forkserver")
    # Other imports could start CUDA, which no fork survives.
    context.set_forkserver_preload(["torch"] if torch.cuda.is_available() else _PRELOADED)
    return context


def own_device(device):
    return torch.device("cpu") if device == "cpu" else torch.device(device, dist.get_rank() * (device == "cuda"))


def _join(device, **options):
    if device == pretend.NAME:
        pretend.install()
        pretend.init_process_group(**options)
        pretend.tell_deepspeed()
    elif device == "cuda":
        torch.cuda.set_device(options["rank"])
        dist.init_process_group("nccl", **options)
    else:
        dist.init_process_group("gloo", **options)


def _main(function, device, pipe, options):
    torch.set_num_threads(1)  # Rebuilds torch's thread pool, before the loader's threads race to do so.
    try:
        _join(device, **options)
        result = function(options["rank"])
        dist.barrier()
    except Exception as error:
        error.add_note(traceback.format_exc())
        result = error
    pipe.send_bytes(pickle.dumps(result))


def on_ranks(count, function, timeout=120, device="cpu"):
    """The results of `function(rank)`. Raises the first error of any rank. Off the CPU, `function` is pickled."""
    return list(poll_ranks(count, function, timeout, device))[-1]


def poll_ranks(count, function, timeout, device):
    """As `on_ranks`. It yields None while the ranks work, and at last their results."""
    gc.freeze()  # A collection in a rank would copy every page of this process.
    context = context_for(device)
    pipes = [context.Pipe(duplex=False) for _ in range(count)]
    with tempfile.TemporaryDirectory() as folder:
        options = {"init_method": f"file://{folder}/store", "timeout": timedelta(seconds=timeout), "world_size": count}
        ranks = []
        try:
            for rank, (_, sender) in enumerate(pipes):
                process = context.Process(target=_main, args=(function, device, sender, options | {"rank": rank}))
                process.start()
                ranks.append(process)
                sender.close()
            results, waiting = {}, {receiver: rank for rank, (receiver, _) in enumerate(pipes)}
            deadline = time.monotonic() + timeout + 60
            while waiting:
                while not (ready := wait(waiting, 0.02)):
                    assert time.monotonic() < deadline, "the ranks hang"
                    yield None
                result = results[waiting.pop(ready[0])] = pickle.loads(ready[0].recv_bytes())
                if isinstance(result, Exception):
                    raise result
            yield [results[rank] for rank in range(count)]
        finally:
            for process in ranks:
                process.kill()
                process.join()
