"""Measures a step's size, time and memory, for its line in metrics.jsonl."""

from __future__ import annotations

import resource
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import torch
import torch.distributed as dist

from rayft.data.steps import ComputedWork, RankBatch
from rayft.plan.flops import Flops
from rayft.trainer.job import Job


class StepMeter:
    def __init__(self, job: Job, device: torch.device) -> None:
        self._device = device
        self._flops = None
        # A device's peak is known only for 16 bits.
        if job.accelerator.teraflops and job.config.torch_dtype != "float32":
            peak = job.accelerator.teraflops * 1e12
            self._flops = Flops.of(job.outline.shape, job.config.train_type == "full", peak)
        self._started = time.perf_counter()
        self._wait_seconds = 0.0
        self._save_seconds = 0.0

    def start_waiting(self) -> None:
        self._started = time.perf_counter()

    def start_computing(self) -> None:
        self._wait_seconds = time.perf_counter() - self._started

    @contextmanager
    def saving(self) -> Iterator[None]:
        """The time is reported with the next step."""
        started = time.perf_counter()
        yield
        self._save_seconds += time.perf_counter() - started

    def finish_step(self, batch: RankBatch, computed: ComputedWork) -> dict[str, Any]:
        """Every rank calls this. Times and memory are the largest of any rank."""
        own = [self._wait_seconds, time.perf_counter() - self._started, _peak_memory(self._device)]
        largest = torch.tensor(own, dtype=torch.float32, device=self._device)
        dist.all_reduce(largest, dist.ReduceOp.MAX)
        wait_seconds, step_seconds, peak_memory = largest.tolist()

        info = batch.info
        values = {
            "examples": info.examples,
            "tokens": info.tokens,
            "computed_tokens": computed.tokens,
            "label_tokens": info.label_tokens,
            "lengths": info.lengths,
            "new_rows": batch.outcomes.kept,
            "truncated_rows": batch.outcomes.truncated,
            "step_seconds": step_seconds,
            "data_wait_seconds": wait_seconds,
            "save_seconds": self._save_seconds,
            "peak_memory_bytes": int(peak_memory),
            "time": time.time(),
        }
        if info.sources:
            values["sources"] = {name: asdict(counts) for name, counts in info.sources.items()}
        self._save_seconds = 0.0
        if self._flops:
            device_seconds = step_seconds * dist.get_world_size()
            values["mfu"] = self._flops.utilization(
                computed.tokens, info.label_tokens, computed.attention_pairs, device_seconds
            )
        return values


def _peak_memory(device: torch.device) -> float:
    if device.type != "cpu":
        return torch.get_device_module(device).max_memory_allocated(device)
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
