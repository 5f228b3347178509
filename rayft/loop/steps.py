"""The step loop."""

from __future__ import annotations

import math
import resource
import sys
import time
from collections.abc import Iterator

import torch
import torch.distributed as dist

from rayft.data.examples import Share
from rayft.engine.base import Engine
from rayft.errors import TrainingError
from rayft.loop.events import Emit, Metrics
from rayft.loop.schedule import Schedule


def run_steps(engine: Engine, shares: Iterator[Share], schedule: Schedule, device: torch.device, emit: Emit) -> None:
    started = time.perf_counter()
    for share in shares:
        waited = time.perf_counter() - started
        if share.batch.validation:
            _evaluate(engine, share, shares, device, emit)
        else:
            _train(engine, share, schedule, device, emit, started, waited)
        started = time.perf_counter()


def _train(
    engine: Engine, share: Share, schedule: Schedule, device: torch.device, emit: Emit, started: float, waited: float
) -> None:
    batch = share.batch
    emit(share.tally)
    # Engines average over ranks, and the loss is a mean over the labels of all ranks.
    scale = dist.get_world_size() / batch.label_tokens
    loss_sum = torch.zeros((), device=device)
    for micro_batch in share.micro_batches:
        loss_sum += engine.backward(micro_batch, scale, last=micro_batch is share.micro_batches[-1])
    learning_rate = schedule.learning_rate(batch.step, *batch.progress)
    grad_norm = engine.step(learning_rate)

    worst = torch.tensor([waited, _peak_memory(device)], device=device)
    dist.all_reduce(worst, dist.ReduceOp.MAX)
    dist.all_reduce(loss_sum)
    loss = loss_sum.item() / batch.label_tokens
    if not (math.isfinite(loss) and math.isfinite(grad_norm)):
        raise TrainingError(
            f"Step {batch.step} has loss {loss:.4g} and gradient norm {grad_norm:.4g}, so no model was saved. "
            "Lower --learning_rate, or use --torch_dtype float32."
        )
    values = {
        "step": batch.step,
        "epoch": batch.epoch,
        "loss": loss,
        "grad_norm": grad_norm,
        "learning_rate": learning_rate,
        "examples": batch.examples,
        "tokens": batch.tokens,
        "label_tokens": batch.label_tokens,
        "step_seconds": time.perf_counter() - started,
        "data_wait_seconds": worst[0].item(),
        "peak_memory_bytes": int(worst[1].item()),
        "time": time.time(),
    }
    emit(Metrics(values, batch.progress[1]))


def _evaluate(engine: Engine, share: Share, shares: Iterator[Share], device: torch.device, emit: Emit) -> None:
    """Takes the shares of one pass over the validation data, of which `share` is the first."""
    engine.module.eval()
    loss_sum, label_tokens = torch.zeros((), device=device), 0
    while True:
        emit(share.tally)
        for micro_batch in share.micro_batches:
            loss_sum += engine.evaluate(micro_batch)
        label_tokens += share.batch.label_tokens
        if share.batch.ends_pass:
            break
        share = next(shares)
    engine.module.train()
    dist.all_reduce(loss_sum)
    if label_tokens:
        loss = loss_sum.item() / label_tokens
        if not math.isfinite(loss):
            raise TrainingError(f"The validation loss after step {share.batch.step} is {loss}. Lower --learning_rate.")
        emit(Metrics({"step": share.batch.step, "eval_loss": loss, "time": time.time()}, share.batch.progress[1]))


def _peak_memory(device: torch.device) -> float:
    if device.type != "cpu":
        return torch.accelerator.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
