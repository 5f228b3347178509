import os

# Ranks are forked from this process, and thread pools do not survive a fork. Ray runs only in subprocesses.
os.environ |= {"TOKENIZERS_PARALLELISM": "false", "DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo"}
os.environ |= {"AWS_EC2_METADATA_DISABLED": "true", "HF_HUB_DISABLE_TELEMETRY": "1"}
# A stray call would start a stock Ray, which listens on the network and asks the cloud metadata addresses.
os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"
# A process that misses the S3 server's environment must still not turn to AWS.
os.environ |= {"AWS_ENDPOINT_URL": "http://127.0.0.1:9", "AWS_REGION": "us-east-1"}
os.environ |= {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy"}
os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
os.environ |= {"WANDB_BASE_URL": "http://127.0.0.1:9", "WANDB_API_KEY": "0" * 40}
# At Ray's usual niceness, its workers would get almost no time beside the tests that run without Ray.
os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112
os.environ.pop("MLFLOW_TRACKING_URI", None)
os.environ.pop("RAY_ADDRESS", None)
os.environ.pop("RAYFT_SPOT_NOTICE_URL", None)

import json
import shlex
from functools import cache
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from support import clusters, servers, shapes, stores, tiny, vlms

from rayft.cli import main

torch.set_num_threads(1)


@pytest.fixture(scope="session")
def model_dir(tmp_path_factory):
    """Makes a tiny random model of a family, once, and returns its folder."""

    @cache
    def make(family="llama", **changes):
        return tiny.save_model(tmp_path_factory.mktemp(family), family, **changes)

    return make


@pytest.fixture(scope="session")
def vlm(tmp_path_factory):
    """Makes a tiny vision-language model of a family, once, and returns its folder."""

    @cache
    def make(family="qwen3_vl", seed=0):
        return vlms.save_vlm(tmp_path_factory.mktemp(family), family, seed=seed)

    return make


@pytest.fixture
def command(capfd):
    """Runs a command in this process. The result is its output, or with a `status` above 0 its message."""

    def command(*words, status=0, **settings):
        capfd.readouterr()
        assert main([*words, *clusters.flags(settings)]) == status
        output = capfd.readouterr()
        return output.err if status else output.out

    return command


@pytest.fixture
def plan(tmp_path, capfd):
    """`rayft plan --json` for one of the real models' shapes. With a `status` above 0, the result is the message."""

    def plan(model, words, status=0, recipe=None):
        shapes.config(model).save_pretrained(tmp_path)
        flags = ["--model", str(tmp_path), "--json", "--address", "local", *shlex.split(words)]
        recipes = [str(recipe)] if recipe else []
        assert main(["plan", *recipes, *flags]) == status
        output = capfd.readouterr()
        if status:
            return output.err
        found = SimpleNamespace(**json.loads(output.out), notes=output.err)
        parts = {name: size for name, size in found.memory_bytes.items() if name not in ("total", "host")}
        assert sum(parts.values()) == found.memory_bytes["total"]
        return found

    return plan


@pytest.fixture(scope="session")
def head(s3):
    """One Ray head for all tests. It has 4 CPUs and knows the S3 server; the value is the environment that joins it."""
    with clusters.head(cpus=4) as environment:
        yield environment


@pytest.fixture(scope="session")
def s3():
    """An S3 server for all tests. The value is the environment that leads to it, which this process has too."""
    with servers.s3() as environment, mock.patch.dict(os.environ, environment):
        yield environment


@pytest.fixture
def gated_s3(s3, monkeypatch):
    """The S3 server behind a `Gate`, for this process and those that it starts."""
    with stores.gate(s3["AWS_ENDPOINT_URL"].removeprefix("http://")) as gate:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{gate.host}")
        yield gate


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The tests that use Ray share one process, and so one head. The others run beside them."""
    for item in items:
        if item.get_closest_marker("ray"):
            item.add_marker(pytest.mark.xdist_group("ray"))
