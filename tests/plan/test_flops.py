"""The count of operations behind `mfu`."""

import pytest
import torch
from support import plain
from torch.utils.flop_counter import FlopCounterMode

from rayft import Config
from rayft.model.outline import check_model
from rayft.plan.flops import Flops


def test_flops_are_those_that_torch_counts(model_dir):
    lm = plain.load(model_dir())
    ids = torch.zeros(1, 50, dtype=torch.long)
    shape = check_model(Config(model=model_dir(), train_type="full"), lm.config, 50, []).shape
    with FlopCounterMode(display=False) as counter:
        lm(ids).logits.sum().backward()
    # The stock attention also computes the pairs that it masks.
    used = Flops.of(shape, full=True, peak=989e12).utilization(50, 50, 50 * 50, device_seconds=2)
    assert used == pytest.approx(counter.get_total_flops() / 2 / 989e12, rel=1e-3)
