"""How the ranks write a checkpoint."""

import multiprocessing

import pytest
from safetensors.torch import save_file
from support import ranks, small_run


@pytest.fixture
def settings(model_dir, tmp_path):
    return small_run.settings(model_dir(), tmp_path)


@pytest.mark.parametrize("strategy", ["fsdp", "zero2"])
def test_ranks_write_their_shards_at_the_same_time(settings, monkeypatch, strategy):
    all_writing = multiprocessing.get_context("fork").Barrier(2, timeout=10)

    def save_together(tensors, path):
        all_writing.wait()
        save_file(tensors, path)

    monkeypatch.setattr("rayft.checkpoint.writing.save_file", save_together)
    ranks.train(**settings, strategy=strategy, save_steps=3)
    assert len(list(settings["output_dir"].glob("checkpoints/*/*.safetensors"))) == 4
