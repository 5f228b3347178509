"""A whole copy of a model that generates for many threads at once, on one device or spread over several."""

from __future__ import annotations

import queue
import threading
from concurrent.futures import Future
from dataclasses import dataclass

import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module

from rayft.checkpoint.trained import TrainedModel
from rayft.data.images.pixels import PixelSupply
from rayft.data.images.processor import ProcessorSpec
from rayft.generate.method import open_generator
from rayft.generate.requests import Completion, GenerationOptions, Request
from rayft.model.capabilities import ModelCapabilities
from rayft.model.materialize import materialize
from rayft.model.packed_model import PackedModel, decoder_layers


@dataclass(frozen=True, kw_only=True)
class ReplicaSpec:
    model: TrainedModel
    capabilities: ModelCapabilities
    processor: ProcessorSpec | None = None
    dtype: torch.dtype
    quant_bits: int
    options: GenerationOptions


def load_replica(spec: ReplicaSpec, devices: list[torch.device]) -> PackedModel:
    """The layers are divided among the devices by their size. All else is on the first."""
    lm = spec.model.load(spec.capabilities.attention)
    pixels = PixelSupply(spec.processor) if spec.processor else None
    model = PackedModel(lm, spec.capabilities.with_adapters_of(lm), devices[0], pixels=pixels)
    model.requires_grad_(False).eval()
    model.autocast = None if spec.dtype == torch.float32 else spec.dtype
    if devices[0].type == "cpu" and spec.dtype == torch.float32 and not spec.quant_bits:
        model.choose_cpu_products()

    placement = _place_layers(model, devices)
    for _ in materialize(model, spec.dtype, spec.dtype, spec.quant_bits, placement=placement):
        pass  # There is nothing to shard.
    for layer, device in placement.items():
        # Again, since the last piece has brought all buffers to the first device.
        layer.to(device)
        add_hook_to_module(layer, AlignDevicesHook(execution_device=device, io_same_device=True))
    return model


def _place_layers(model: PackedModel, devices: list[torch.device]) -> dict[torch.nn.Module, torch.device]:
    """Only those that are not on the first device."""
    layers = decoder_layers(model.lm)
    sizes = [sum(parameter.numel() for parameter in layer.parameters()) for layer in layers]
    total = sum(parameter.numel() for parameter in model.parameters())
    placed = total - sum(sizes)
    placement = {}
    for layer, size in zip(layers, sizes, strict=True):
        # The device on which the layer's middle falls.
        index = int((placed + size / 2) * len(devices) / total)
        placed += size
        if index:
            placement[layer] = devices[index]
    return placement


class Replica:
    """One thread loads and runs the model. It takes new requests between two steps.

    Each thread that computes gets OpenMP threads of its own. With more of those than cores, OpenMP puts them to sleep
    after every operation, and waking them can take as long as the work. So no other thread may touch the model.
    """

    def __init__(self, spec: ReplicaSpec, devices: list[torch.device]) -> None:
        self._inbox: queue.SimpleQueue[list[tuple[Request, Future[Completion]]]] = queue.SimpleQueue()
        self._futures: dict[int, list[Future[Completion]]] = {}
        self._loaded = threading.Event()
        threading.Thread(target=self._serve, args=(spec, devices, torch.get_num_threads()), daemon=True).start()
        self._loaded.wait()

    def generate(self, requests: list[Request]) -> list[Completion]:
        futures: list[Future[Completion]] = [Future() for _ in requests]
        self._inbox.put(list(zip(requests, futures, strict=True)))
        return [future.result() for future in futures]

    def _serve(self, spec: ReplicaSpec, devices: list[torch.device], threads: int) -> None:
        torch.set_num_threads(threads)  # Each thread has its own setting.
        try:
            model = load_replica(spec, devices)
            self._generator = open_generator(model, spec.options)
            self._loaded.set()
            with torch.no_grad(), model.autocasting():
                while True:
                    self._take_requests()
                    for completion in self._generator.step():
                        for future in self._futures.pop(completion.number):
                            future.set_result(completion)
        except Exception as error:
            self._loaded.set()
            self._fail_for_good(error)

    def _take_requests(self) -> None:
        while not self._generator.is_busy or not self._inbox.empty():
            for request, future in self._inbox.get():
                # Ray may send a request again while its first try is still running.
                if request.number not in self._futures:
                    self._generator.add(request)
                self._futures.setdefault(request.number, []).append(future)

    def _fail_for_good(self, error: Exception) -> None:
        futures = [future for own in self._futures.values() for future in own]
        while True:
            for future in futures:
                future.set_exception(error)
            futures = [future for _, future in self._inbox.get()]
