"""Peak memory of the loss and its backward pass: 4,096 labels, a vocabulary of 152,064, fp32.

The output layer is frozen. Each loss runs in a new process, and the growth of its resident memory counts.

    python benchmarks/loss_memory.py
"""

import multiprocessing
import resource

import psutil
import torch
from transformers.loss.loss_utils import ForCausalLMLoss

from rayft.model.cross_entropy import LossHead

LABELS = 4096
VOCAB_SIZE = 152_064
HIDDEN_SIZE = 128


def measure(stock: bool) -> tuple[int, float]:
    torch.manual_seed(0)
    layer = torch.nn.Linear(HIDDEN_SIZE, VOCAB_SIZE, bias=False).requires_grad_(False)
    hidden = torch.randn(LABELS, HIDDEN_SIZE, requires_grad=True)
    targets = torch.randint(VOCAB_SIZE, (LABELS,))
    before = psutil.Process().memory_info().rss
    if stock:
        loss = ForCausalLMLoss(layer(hidden), None, VOCAB_SIZE, shift_labels=targets)
    else:
        loss = LossHead(layer, None)(hidden, targets) / LABELS
    loss.backward()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before, loss.item()


if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        stock_bytes, stock_loss = pool.apply(measure, kwds={"stock": True})
        rayft_bytes, rayft_loss = pool.apply(measure, kwds={"stock": False})
    assert abs(rayft_loss / stock_loss - 1) < 1e-5
    print(f"stock {stock_bytes // 2**20:,} MiB, rayft {rayft_bytes // 2**20:,} MiB: 1/{stock_bytes / rayft_bytes:.1f}")
