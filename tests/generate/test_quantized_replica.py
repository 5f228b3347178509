"""A quantized layer's scales must be on the device of its weights."""

from functools import partial

import pytest
import torch
from support import pretend
from support.processes import on_ranks, own_device

from rayft.checkpoint.locate import find_trained
from rayft.generate.method import open_generator
from rayft.generate.replica import ReplicaSpec, load_replica
from rayft.generate.requests import GenerationOptions, Request
from rayft.model.capabilities import ModelCapabilities

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="torch has room for only one kind of device")
CPU = torch.device("cpu")


def answer(spec, devices):
    generator = open_generator(load_replica(spec, devices), spec.options)
    generator.add(Request(number=0, input_ids=[5, 17, 40, 8], max_new_tokens=4))
    completions = []
    with torch.no_grad():
        while generator.is_busy:
            completions += generator.step()
    return completions


def on_one_device_and_on_two(spec, rank):
    return answer(spec, [CPU]), answer(spec, [CPU, own_device(pretend.NAME)])


@pytest.mark.parametrize("quant_bits", [4, 8])
def test_a_quantized_model_is_spread_over_two_devices(model_dir, quant_bits):
    spec = ReplicaSpec(
        model=find_trained(model_dir(num_hidden_layers=6), None, False),
        capabilities=ModelCapabilities(),
        dtype=torch.float32,
        quant_bits=quant_bits,
        options=GenerationOptions(
            method="continuous", stock_attention="eager", stop_ids=(), max_rows=1, cache_tokens=100
        ),
    )
    [(on_one, on_two)] = on_ranks(1, partial(on_one_device_and_on_two, spec), device=pretend.NAME)
    assert len(on_one[0].token_ids) == 4
    assert on_two == on_one
