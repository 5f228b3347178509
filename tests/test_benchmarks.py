"""The benchmarks still run."""

import os
import sys
from pathlib import Path

from support import clusters


def test_the_gpu_benchmark_runs_on_the_pretend_device_without_ray(tmp_path):
    (tmp_path / "ray.py").write_text("raise ImportError")
    script = Path(__file__).parent.parent / "benchmarks/gpu.py"
    done = clusters.run(
        [sys.executable, script, "--tiny"],
        os.environ | {"PYTHONPATH": str(tmp_path), "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"},
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "loss within" in done.stdout and "rayft / stock" in done.stdout
    for text in ("% of FLOPs", "large products", "adapter products", "  attention", "cross-entropy", "elementwise"):
        assert done.stdout.count(text) == 2, text
