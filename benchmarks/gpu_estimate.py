"""An estimate of the GPU benchmark for machines without a GPU: counted operators and bytes, at assumed rates.

A dry run counts one micro-batch of LoRA on Qwen2.5-7B's shape, of 2 x 4,096 tokens. The rates are an H100's.

    python benchmarks/gpu_estimate.py
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from support import shapes
from support.dry_run import Work, dry_run

from rayft.model.capabilities import ModelCapabilities
from rayft.plan.candidate import Candidate

TOKENS = 8192
PRODUCT_FLOPS = 680e12
FLASH_2_FLOPS = 320e12
FLASH_3_FLOPS = 550e12
BYTES_PER_SECOND = 2.7e12


def seconds(kind: str, work: Work, fused: bool, attention_flops: float) -> float:
    """max(FLOPs / rate, bytes / bandwidth)."""
    computing = work.flops / (attention_flops if kind == "attention" else PRODUCT_FLOPS)
    return max(computing, (work.fused_bytes if fused else work.bytes) / BYTES_PER_SECOND)


def main() -> None:
    candidate = Candidate(
        strategy="ddp", workers=1, full_finetuning=False, half_precision=True, tokens=TOKENS, max_length=4096
    )
    counter = dry_run(shapes.config("7B"), ModelCapabilities(), candidate)
    print(f"{'For each token':<18}{'operators':>10}{'GFLOP':>8}{'MB':>8}{'MB if fused':>13}")
    for kind, work in sorted(counter.work.items()):
        sizes = f"{work.bytes / TOKENS / 1e6:>8.1f}{work.fused_bytes / TOKENS / 1e6:>13.1f}"
        print(f"{kind:<18}{work.operators:>10,}{work.flops / TOKENS / 1e9:>8.2f}{sizes}")
    print(f"Operators are for the whole micro-batch. Its peak is {counter.peak / 2**30:.1f} GiB.")
    for name, fused, attention_flops in [
        ("eager", False, FLASH_2_FLOPS),
        ("compiled", True, FLASH_2_FLOPS),
        ("compiled, with FlashAttention-3", True, FLASH_3_FLOPS),
    ]:
        total = sum(seconds(kind, work, fused, attention_flops) for kind, work in counter.work.items())
        print(f"{name}: an estimated {round(TOKENS / total, -2):,.0f} tokens/s")


if __name__ == "__main__":
    main()
