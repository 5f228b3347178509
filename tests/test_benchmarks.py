"""The benchmarks still run."""

import os
import re
import runpy
import sys
from collections import Counter
from pathlib import Path

import pytest
from support import clusters

GPU_BENCHMARK = Path(__file__).parent.parent / "benchmarks/gpu.py"
KINDS = {"large products", "adapter products", "attention", "cross-entropy", "elementwise"}


@pytest.mark.chaos
def test_the_gpu_benchmark_runs_on_the_pretend_device_without_ray(tmp_path):
    (tmp_path / "ray.py").write_text("raise ImportError")
    python_path = os.pathsep.join([str(tmp_path), str(GPU_BENCHMARK.parents[1])])
    done = clusters.run(
        [sys.executable, GPU_BENCHMARK, "--tiny"],
        os.environ | {"PYTHONPATH": python_path, "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"},
    )
    assert done.returncode == 0, done.stdout + done.stderr

    speeds = {}
    for name, speed, profile in re.findall(r"^(\w+), eager.*: ([\d,]+) tokens/s.*\n((?:  .*\n)+)", done.stdout, re.M):
        speeds[name] = int(speed.replace(",", ""))
        percents = {kind: int(percent) for kind, percent in re.findall(r"^  (\D+?) +(\d+)%", profile, re.M)}
        assert set(percents) >= KINDS
        # Each is rounded.
        assert sum(percents.values()) == pytest.approx(100, abs=3)
    ratio = float(re.search(r"rayft / stock: (.*)", done.stdout)[1])
    assert ratio == pytest.approx(speeds["rayft"] / speeds["stock"], rel=0.02, abs=0.01)


@pytest.mark.parametrize(("loss", "grad_norm", "agrees"), [(2.002, 5.05, True), (2.01, 5.0, False), (2.0, 4.8, False)])
def test_the_gpu_benchmark_fails_if_any_run_differs_from_the_stock_loop(monkeypatch, loss, grad_norm, agrees):
    # The script adds to the path.
    monkeypatch.setattr(sys, "path", list(sys.path))
    benchmark = runpy.run_path(str(GPU_BENCHMARK))
    stock = benchmark["Result"](tokens_per_second=1, loss=2.0, grad_norm=5.0)
    assert benchmark["agree"]([stock, stock._replace(loss=loss, grad_norm=grad_norm)], stock) == agrees


def test_the_image_benchmark_times_the_first_sight_of_every_picture(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(GPU_BENCHMARK.parent)
    monkeypatch.setattr(sys, "argv", ["images.py", "--candidates", "micro=1"])
    benchmark = runpy.run_path(str(GPU_BENCHMARK.with_name("images.py")))
    options = benchmark["parse_options"]()
    pictures = benchmark["made_up_pictures"](tmp_path, options)
    for workload, questions in {"one": 1, "several": options.questions}.items():
        rows = benchmark["rows_of"](workload, pictures, options)
        contents = [Path(row["images"][0]).read_bytes() for row in rows]
        timed = Counter(contents[options.batch :])
        assert set(timed.values()) == {questions}
        assert timed.keys().isdisjoint(contents[: options.batch])
