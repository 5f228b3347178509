"""The planner's memory estimate beside the measured peak of live tensors, on CPU ranks.

Each case trains a step of two micro-batches. After every operator, the sizes of all live storages are added up.

    python benchmarks/memory.py [--first N] [--last N]
"""

import argparse
import gc
import multiprocessing
import os
import tempfile
import weakref
from contextlib import suppress

os.environ |= {"DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo"}

import deepspeed.runtime.zero.muon.muon_optimizer  # noqa: F401 (imported once, and not in every rank)
import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM

from rayft import Config
from rayft.data.examples import Example, MicroBatch
from rayft.engine import wrap
from rayft.engine.base import EngineOptions
from rayft.model.loading import make_trainable
from rayft.model.loss import LossModel, Route
from rayft.model.outline import check_model
from rayft.plan.memory import Setup, estimate

RANKS = 2
SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
MODELS = {
    "llama": ((128, 352, 8, 4, 2), {"vocab_size": 2000}),
    "qwen3": ((192, 768, 5, 6, 2), {"vocab_size": 6000, "head_dim": 32, "tie_word_embeddings": True}),
}


class LiveTensors(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.storages, self.peak = weakref.WeakValueDictionary(), 0
        gc.collect()
        self._note(value for value in gc.get_objects() if type(value) in (torch.Tensor, torch.nn.Parameter))

    def _note(self, values) -> None:
        for value in values:
            if type(value) in (torch.Tensor, torch.nn.Parameter) and not value.is_meta:
                with suppress(RuntimeError, NotImplementedError):
                    storage = value.untyped_storage()
                    self.storages[id(storage)] = storage

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # It comes back as operators on its shards.
        result, known = operator(*args, **kwargs or {}), len(self.storages)
        self._note(tree_leaves((result, args)))
        if len(self.storages) > known:
            self.peak = max(self.peak, sum(storage.nbytes() for storage in self.storages.values()))
        return result


def measure(rank: int, store: str, model_config, config: Config, setup: Setup, results) -> None:
    torch.set_num_threads(1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    dist.init_process_group("gloo", f"file://{store}", world_size=RANKS, rank=rank)
    lm = AutoModelForCausalLM.from_config(model_config, attn_implementation=Route().attention)
    if setup.checkpointing:
        lm.gradient_checkpointing_enable({"use_reentrant": False})
    model = LossModel(make_trainable(lm, config, []).train(), Route(), torch.device("cpu"))
    options = EngineOptions(torch.bfloat16 if setup.half else torch.float32, setup.full, False, False, 0.0, 1.0)
    example = Example(np.arange(setup.longest, dtype=np.int32), np.arange(setup.longest) > 0)
    batches = [MicroBatch.join([example] * (setup.tokens // setup.longest)) for _ in range(2)]
    with LiveTensors() as live:
        engine = wrap(model, setup.strategy, options)
        live.peak = 0  # The random model began whole and in fp32, where a real one is mapped from its files.
        engine.accumulate(batches, 1e-3)
        engine.step(1e-4)
    results.put(live.peak)
    dist.barrier()


def cases():
    """Every strategy, type and checkpointing at two sizes, with the lengths and precisions taking turns."""
    strategies = ("ddp", "zero1", "zero2", "zero3", "fsdp")
    grid = [(s, full, again) for s in strategies for full in (False, True) for again in (False, True)]
    for size, family in enumerate(MODELS):
        for number, (strategy, full, checkpointing) in enumerate(grid):
            tokens = (256, 512, 1024)[(number + size) % 3]
            half = bool(size) != (number % 5 == 4)
            yield family, Setup(strategy, RANKS, full, half, False, checkpointing, False, tokens, 256)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--last", type=int)
    options, ratios, forks = parser.parse_args(), [], multiprocessing.get_context("fork")
    torch.set_num_threads(1)
    for family, setup in list(cases())[options.first : options.last]:
        model_config = AutoConfig.for_model(
            family, **dict(zip(SIZES, MODELS[family][0], strict=True)), **MODELS[family][1]
        )
        config = Config(model=family, train_type="full" if setup.full else "lora")
        parts, results = estimate(check_model(config, model_config, 2048, []).shape, setup), forks.Queue()
        gc.collect()
        gc.freeze()
        with tempfile.TemporaryDirectory() as folder:
            work = (f"{folder}/store", model_config, config, setup, results)
            ranks = [forks.Process(target=measure, args=(rank, *work), daemon=True) for rank in range(RANKS)]
            for rank in ranks:
                rank.start()
            peak = max(results.get(timeout=300) for _ in ranks)
            for rank in ranks:
                rank.join()
        ratios.append(parts["total"] / peak)
        kind = f"{config.train_type} {'bf16' if setup.half else 'fp32'} {'checkpointed' * setup.checkpointing}"
        sizes = " ".join(f"{name[:3]} {size / 2**20:.1f}" for name, size in (parts | {"real": peak}).items())
        print(f"{family} {setup.strategy:<5} {kind:<22} {setup.tokens:>4} tokens {ratios[-1]:.2f}  {sizes}", flush=True)
    print(f"estimate / measured: {min(ratios):.2f} to {max(ratios):.2f}, over {len(ratios)} cases")


if __name__ == "__main__":
    main()
