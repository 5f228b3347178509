"""The device of the `gpu` tests: the machine's GPUs, or else the pretend one."""

from functools import cache

import torch

from rayft.cluster.hardware import describe_device
from rayft.plan.accelerators import Hardware, by_name, from_probe
from support import pretend, ranks

IS_REAL = torch.cuda.is_available()
NAME = "cuda" if IS_REAL else pretend.NAME
COUNT = min(2, torch.cuda.device_count()) if IS_REAL else 2


@cache
def card():
    return from_probe(None, "GPU", *describe_device("GPU")) if IS_REAL else by_name("A100-80G")


def train(**settings):
    defaults = {"num_workers": COUNT, "compile": False, "max_length": 256, "micro_batch_tokens": 256}
    return ranks.train(device=NAME, hardware=Hardware(card(), COUNT), timeout=240, **defaults | settings)
