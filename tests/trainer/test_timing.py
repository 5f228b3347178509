"""The times in metrics.jsonl."""

import time

import torch.distributed as dist
from support import ranks, tiny


def test_a_step_lasts_longer_than_any_rank_waited_for_it(model_dir, tmp_path):
    def late(batches):
        if dist.get_rank():
            time.sleep(1)
        yield from batches

    def wrap(batches):
        if not dist.get_rank():
            time.sleep(2)  # Before its clock starts.
        return late(batches)

    dataset = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.UNEQUAL)
    [step] = ranks.train(
        wrap_batches=wrap, model=model_dir(), dataset=dataset, output_dir=tmp_path / "out", num_workers=2
    )
    assert step["step_seconds"] > step["data_wait_seconds"] > 0.99
