"""No rank holds the whole model, from loading to export."""

import multiprocessing
import os
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from support import clusters, ranks, releases, servers, tiny
from support.processes import on_ranks
from transformers import AutoModelForCausalLM

from rayft.model import export


def private_bytes():
    """Anonymous memory. Mapped files are shared by all ranks, and the system may drop them at will."""
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("RssAnon"))
    return int(line.split()[1]) * 1024


pytestmark = pytest.mark.xdist_group("large model")


@pytest.fixture(scope="module")
def large_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    sizes = {"hidden_size": 1024, "intermediate_size": 2816, "head_dim": 256}
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(tiny.config("llama", num_hidden_layers=23, **sizes))
    model.to_empty(device="cpu")
    for parameter in model.parameters():
        parameter.data.copy_(torch.randn(parameter.shape[-1]) * 0.01)
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def peaks_of_four_ranks(model, strategy, tmp_path):
    """The most private memory that each rank adds, from loading to export."""
    peaks = multiprocessing.get_context("fork").Array("q", 4)

    def watch(rank, start):
        while True:
            peaks[rank] = max(peaks[rank], private_bytes() - start)
            time.sleep(0.005)

    def watching(batches):
        """Called in each rank, just before it loads the model."""
        threading.Thread(target=watch, args=(torch.distributed.get_rank(), private_bytes()), daemon=True).start()
        return batches

    dataset = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.pairs([(1, 1)] * 5))
    settings = {"model": model, "dataset": dataset, "output_dir": tmp_path, "target_modules": "v_proj"}
    # ZeRO-3 gathers ahead only from the second micro-batch on.
    ranks.train(**settings, micro_batch_tokens=1, strategy=strategy, num_workers=4, wrap_batches=watching)
    return list(peaks)


@pytest.mark.chaos
@pytest.mark.parametrize("strategy", ["zero3", "fsdp"])
def test_four_ranks_each_stay_below_half_the_model(large_model, tmp_path, strategy):
    size = (large_model / "model.safetensors").stat().st_size
    peaks = peaks_of_four_ranks(large_model, strategy, tmp_path)
    print(f"{strategy}: {max(peaks) / size:.2f} of {size / 1e9:.2f} GB")
    assert size > 1e9
    assert size / 5 < min(peaks) <= max(peaks) < size / 2


@pytest.mark.chaos
@pytest.mark.parametrize("layout", ["gpt_oss", "qwen3_moe"])
def test_four_ranks_each_stay_below_half_of_a_dequantized_release(tmp_path, monkeypatch, layout):
    """One of the ranks also writes the copy. In fp32, which is what CPU ranks train in."""
    make_config, quantize, settings = releases.LAYOUTS[layout]
    sizes = {"hidden_size": 512, "intermediate_size": 512, "moe_intermediate_size": 512, "num_hidden_layers": 32}
    config = make_config(**sizes, num_local_experts=releases.EXPERTS)
    if layout == "qwen3_moe":
        quantize = releases.per_tensor
        settings = releases.PER_TENSOR
    on_ranks(1, lambda rank: bool(releases.save(tmp_path / "release", config, quantize, settings, torch.float32)))
    monkeypatch.setenv("HF_ASSETS_CACHE", str(tmp_path / "assets"))
    (tmp_path / "run").mkdir()
    peaks = peaks_of_four_ranks(tmp_path / "release", "fsdp", tmp_path / "run")
    size = sum(file.stat().st_size for file in (tmp_path / "assets").rglob("*.safetensors"))
    print(f"{layout}: {max(peaks) / size:.2f} of {size / 1e9:.2f} GB")
    assert size > 1e9
    assert size / 5 < min(peaks) <= max(peaks) < size / 2


def test_export_holds_one_piece_at_a_time(large_model, tmp_path):
    lm = AutoModelForCausalLM.from_pretrained(large_model)
    exporter = export.Exporter(lm, torch.float32, must_change=True)
    start = private_bytes()
    peak = 0

    def gather(parameter):
        nonlocal peak
        peak = max(peak, private_bytes() - start)
        return parameter.detach() + 1

    exporter.save(gather, tmp_path, tiny.tokenizer(), [])
    assert peak < (large_model / "model.safetensors").stat().st_size / 4
    assert AutoModelForCausalLM.from_pretrained(tmp_path).model.norm.weight.equal(lm.model.norm.weight + 1)


LOAD_THRICE = """
from support.processes import on_ranks
from rayft import Config
from rayft.data.tokenizer_loading import hub_commit, load_model_config
from rayft.model.loading import load_base

config = Config(model="org/tiny")
on_ranks(1, lambda rank: bool(load_model_config(config)))
config = Config(model="org/tiny", model_revision=hub_commit(config))
on_ranks(3, lambda rank: bool(load_base(config, "sdpa")))
print(config.model_revision)
"""


def test_a_node_s_ranks_share_one_download_of_a_pinned_commit(model_dir, tmp_path):
    """The hub's client reads its endpoint as it is imported, so this runs in a process of its own."""
    with servers.model_hub("org/tiny", Path(model_dir()), tmp_path / "log") as host:
        environment = os.environ | {"HF_ENDPOINT": f"http://{host}", "HF_HOME": str(tmp_path), "HF_TOKEN": ""}
        done = clusters.run([sys.executable, "-c", LOAD_THRICE], environment, cwd=Path(__file__).parents[1])
    assert done.stdout.split()[-1:] == [servers.COMMIT], done.stderr
    assert (tmp_path / "log").read_text().count("GET model.safetensors") == 1


LOAD_A_RELEASE = """
from support.processes import on_ranks
from rayft import Config
from rayft.model.loading import load_base

on_ranks(2, lambda rank: bool(load_base(Config(model="org/tiny"), "eager")))
print(load_base(Config(model="org/tiny"), "eager").name_or_path)
"""


@pytest.mark.chaos
def test_a_quantized_release_on_the_hub_is_downloaded_and_copied_once(tmp_path):
    release = releases.save(tmp_path / "release", releases.gpt_oss(), releases.mxfp4, {"quant_method": "mxfp4"})
    # The stand-in for the hub cannot list files, which a download of several needs.
    save_file(releases.read_tensors(release), release / "model.safetensors")
    (release / "consolidated.safetensors").write_text("the maker's own format")
    with servers.model_hub("org/tiny", release, tmp_path / "log") as host:
        environment = os.environ | {"HF_ENDPOINT": f"http://{host}", "HF_HOME": str(tmp_path), "HF_TOKEN": ""}
        environment.pop("HF_ASSETS_CACHE", None)
        done = clusters.run([sys.executable, "-c", LOAD_A_RELEASE], environment, cwd=Path(__file__).parents[1])
    assert done.stdout.split()[-1:] == ["org/tiny"], done.stderr
    downloads = (tmp_path / "log").read_text()
    assert downloads.count("GET model.safetensors") == 1
    assert "consolidated" not in downloads
    assert len(list(tmp_path.glob("assets/rayft/dequantized/tiny-*/config.json"))) == 1
