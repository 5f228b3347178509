"""Peak memory of the loss and its backward pass: 4,096 labels, 152,064 words, a frozen output layer, fp32.

Each runs in a new process, and the growth of its resident memory counts.

    python benchmarks/loss_memory.py
"""

import multiprocessing
import resource

import psutil
import torch
from transformers.loss.loss_utils import ForCausalLMLoss

from rayft.model.cross_entropy import LossHead

LABELS, VOCABULARY, HIDDEN = 4096, 152_064, 128


def measure(stock: bool) -> tuple[int, float]:
    torch.manual_seed(0)
    layer = torch.nn.Linear(HIDDEN, VOCABULARY, bias=False).requires_grad_(False)
    hidden, targets = torch.randn(LABELS, HIDDEN, requires_grad=True), torch.randint(VOCABULARY, (LABELS,))
    before = psutil.Process().memory_info().rss
    if stock:
        loss = ForCausalLMLoss(layer(hidden), None, VOCABULARY, shift_labels=targets)
    else:
        loss = LossHead(layer, None)(hidden, targets) / LABELS
    loss.backward()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before, loss.item()


if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        (theirs, wanted), (ours, loss) = pool.map(measure, [True, False], chunksize=1)
    assert abs(loss / wanted - 1) < 1e-5
    print(f"stock {theirs >> 20:,} MiB, rayft {ours >> 20:,} MiB: 1/{theirs / ours:.1f}")
