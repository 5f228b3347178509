"""What only the pretend device can show: tensors on the wrong device, and how often the host waits."""

import pytest
import torch
from support import pretend, processes, ranks, tiny
from support.cases import slow

from rayft.plan.accelerators import Hardware, by_name

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="torch has room for only one kind of device")


def add_across_devices(rank):
    return torch.ones(2, device=pretend.NAME) + torch.ones(2)


def reduce_on_the_host(rank):
    torch.distributed.all_reduce(torch.ones(2))


def count_waits(rank):
    values = torch.arange(4.0, device=pretend.NAME)
    pretend.waits.clear()
    (values * 2).sum()
    before = pretend.waits.total()
    values.sum().item()
    values[values > 1]
    values.cpu()
    return before, len(pretend.waits)


@pytest.mark.parametrize(("mistake", "message"), [(add_across_devices, "same device"), (reduce_on_the_host, "cpu")])
def test_a_tensor_on_the_wrong_device_fails(mistake, message):
    with pytest.raises(RuntimeError, match=message):
        processes.on_ranks(1, mistake, device=pretend.NAME)


def test_waits_are_counted():
    assert processes.on_ranks(1, count_waits, device=pretend.NAME) == [(0, 3)]


@pytest.mark.parametrize(
    "settings",
    [
        {"strategy": "ddp", "sequence_parallel_size": 2},
        {"strategy": "zero1", "torch_dtype": "float16"},
        slow({"strategy": "zero2", "train_type": "full"}),
        slow({"strategy": "zero3"}),
        {"strategy": "fsdp", "train_type": "full", "gradient_checkpointing": True},
    ],
    ids=lambda settings: settings["strategy"],
)
def test_waits_do_not_grow_with_the_micro_batches(model_dir, tmp_path, settings):
    """Every example fills a micro-batch. Evaluation has as many as a step."""

    def waits(batch):
        rows = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.pairs([(20, 20)] * batch))
        metrics = ranks.train(
            device=pretend.NAME,
            hardware=Hardware(by_name("A100-80G"), 2),
            model=model_dir(),
            dataset=rows,
            val_dataset=rows,
            output_dir=tmp_path / str(batch),
            global_batch_size=batch,
            max_steps=3,
            max_length=64,
            micro_batch_tokens=64,
            compile=False,
            **settings,
        )
        *_, step, evaluation = metrics
        assert step["step"] == 3 and "eval_loss" in evaluation
        return step["waits"], evaluation["waits"]

    few = waits(2)
    assert all(few)
    assert waits(6) == few
