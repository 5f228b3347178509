"""A run that goes on from a checkpoint, against one that was never broken."""

import json
import shutil
from itertools import islice

import pytest
from support import plain, ranks, tiny
from support.clusters import flags

from rayft.cli import main
from rayft.errors import InputError

TIMING = ("step_seconds", "data_wait_seconds", "peak_memory_bytes", "time")


def stop_after(count):
    def wrap(shares):
        yield from islice(shares, count)
        raise InputError("broken off")

    return wrap


@pytest.fixture
def settings(model_dir, tmp_path):
    dataset = tiny.write_jsonl(tmp_path / "rows.jsonl", [*tiny.UNEQUAL, "{broken"])
    return {"model": model_dir(), "dataset": dataset, "global_batch_size": 4, "learning_rate": 1e-3, "warmup_steps": 2}


def figures(metrics):
    return [{name: value for name, value in line.items() if name not in TIMING} for line in metrics]


@pytest.mark.parametrize("strategy", ["ddp", "zero1", "zero2", "zero3", "fsdp"])
@pytest.mark.parametrize(
    "more", [{"lora_dropout": 0.2}, {"train_type": "full", "torch_dtype": "bf16"}], ids=["lora", "full"]
)
def test_the_same_layout_goes_on_bit_for_bit(settings, tmp_path, strategy, more):
    settings |= more | {"strategy": strategy, "num_workers": 2, "num_train_epochs": 2, "split_dataset_ratio": 0.2}
    wanted = ranks.train(**settings, output_dir=tmp_path / "whole")
    with pytest.raises(InputError, match="broken off"):
        ranks.train(**settings, output_dir=tmp_path / "broken", wrap_shares=stop_after(3))
    assert (tmp_path / "broken/checkpoints/step-000003/checkpoint.json").exists()
    assert figures(ranks.train(**settings, output_dir=tmp_path / "broken")) == figures(wanted)
    for name in ("rejected.jsonl", "model/*.safetensors"):
        whole, broken = (next((tmp_path / run).glob(name)).read_bytes() for run in ("whole", "broken"))
        assert whole == broken != b""


@pytest.mark.parametrize("train_type", ["lora", "full"])
def test_a_checkpoint_moves_between_strategies_and_numbers_of_workers(settings, tmp_path, train_type):
    settings |= {"train_type": train_type, "max_steps": 12, "weight_decay": 0.1}
    wanted = ranks.train(**settings, output_dir=tmp_path / "whole")
    for strategy, workers in [("zero2", 2), ("fsdp", 3), ("zero3", 3), ("ddp", 2), ("zero1", 3)]:
        with pytest.raises(InputError, match="broken off"):
            ranks.train(
                **settings, output_dir=tmp_path, strategy=strategy, num_workers=workers, wrap_shares=stop_after(2)
            )
    metrics = ranks.train(**settings, output_dir=tmp_path)
    plain.assert_same_steps(metrics, wanted)
    assert [line["tokens"] for line in metrics] == [line["tokens"] for line in wanted]
    plain.assert_same_model(
        settings["model"], tmp_path / "model", plain.load_result(settings["model"], tmp_path / "whole/model")
    )


@pytest.mark.parametrize("name", ["optimizer-00001.safetensors", "checkpoint.json", "metrics.jsonl"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(settings, tmp_path, name):
    settings |= {"output_dir": tmp_path, "num_workers": 2, "max_steps": 5, "save_steps": 2}
    wanted, notices = ranks.train(**settings), []
    damaged = tmp_path / "checkpoints/step-000004" / name
    damaged.unlink() if name == "metrics.jsonl" else damaged.write_bytes(damaged.read_bytes()[:-9] + b"123456789")
    metrics = ranks.train(**settings, notices=notices)
    assert figures(metrics) == figures(wanted)
    assert [a["time"] == b["time"] for a, b in zip(metrics, wanted, strict=True)] == [True, True, False, False, False]
    assert "step-000004 is damaged" in notices[0]


def test_a_changed_run_is_refused_by_name_and_a_finished_one_left_alone(settings, tmp_path, capfd):
    output = tmp_path / "out"
    settings |= {"output_dir": output}
    ranks.train(**settings)
    run = json.loads((output / "run.json").read_text()) | {"result": {"steps": 3, "loss": 1.0, "eval_loss": None}}
    (output / "run.json").write_text(json.dumps(run))
    before = {path: path.read_bytes() for path in output.rglob("*") if path.is_file()}

    assert main(["train", *flags(settings | {"strategy": "fsdp", "num_workers": 2})]) == 0
    assert "already finished" in capfd.readouterr().out
    assert main(["train", *flags(settings | {"learning_rate": 0.5})]) == 2
    assert "learning_rate was 0.001, and is now 0.5" in capfd.readouterr().err
    rows = tmp_path / "rows.jsonl"
    rows.write_text(rows.read_text().replace("broken", "BROKEN"))
    assert main(["train", *flags(settings)]) == 2
    assert "dataset was" in capfd.readouterr().err
    assert {path: path.read_bytes() for path in output.rglob("*") if path.is_file()} == before


def test_a_run_never_replaces_the_model_that_it_starts_from(settings, tmp_path, capfd):
    settings |= {"model": shutil.copytree(settings["model"], tmp_path / "out/model"), "output_dir": tmp_path / "out"}
    assert main(["train", *flags(settings), "--overwrite_output_dir"]) == 2
    assert "which it starts from" in capfd.readouterr().err
