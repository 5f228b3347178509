"""The ways of spreading one model over the ranks, behind one interface."""

from __future__ import annotations

from rayft.engine.base import Engine, EngineOptions
from rayft.engine.ddp import DdpEngine
from rayft.engine.fsdp import FsdpEngine
from rayft.engine.zero import ZeroEngine
from rayft.model.lora import fuse_adapters
from rayft.model.loss import LossModel


def wrap(model: LossModel, strategy: str, options: EngineOptions) -> Engine:
    if strategy != "zero3" and not options.quantized:
        fuse_adapters(model.lm)
    if strategy == "ddp":
        return DdpEngine(model, options)
    if strategy == "fsdp":
        return FsdpEngine(model, options)
    return ZeroEngine(model, options, stage=int(strategy.removeprefix("zero")))
